//! Copies to and from the peer's address space.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use laneway_plugin_api::Span;
use rustix::io::Errno;

use super::MAX_LIST;
use super::slot::{Place, Role};
use super::spans::{Spans, advance};
use crate::peer::Peer;
use crate::segment::Notices;
use crate::system::last_errno;

/// How long a proven pid is trusted: far less than the kernel takes to come round to the same number.
const PROOF_LASTS: Duration = Duration::from_millis(10);
/// How long a process may be without its memory before that is taken for something other than its exit.
const EXIT_TAKES: Duration = Duration::from_secs(1);

/// Why a copy stopped.
#[derive(Clone, Copy)]
pub enum Fault {
    /// This memory cannot be reached.
    Buffer,
    /// No memory of the peer can.
    Forbidden(Errno),
    /// The peer seems to be exiting, which its link will report.
    Vanished,
}

/// What is known about the peer's process.
#[derive(Default)]
pub struct Process {
    pid: libc::pid_t,
    proven_at: Option<Instant>,
    vanished_at: Option<Instant>,
}

impl Process {
    /// Makes sure that the pid is still the peer's, by reading the peer's secret from it.
    pub fn prove(&mut self, peer: &Peer, theirs: &Notices, now: Instant) -> Result<(), Fault> {
        if self.proven_at.is_some_and(|then| now - then < PROOF_LASTS) {
            return Ok(());
        }
        self.pid = peer.pid().ok_or(Fault::Forbidden(Errno::SRCH))?;
        let mut secret = [0u64];
        match self.read(theirs.secret_address.load(Acquire), &mut secret) {
            Ok(()) if secret == [theirs.secret.load(Relaxed)] && !peer.has_exited() => {
                (self.proven_at, self.vanished_at) = (Some(now), None);
                Ok(())
            }
            Err(Fault::Forbidden(errno)) => Err(Fault::Forbidden(errno)),
            _ if now - *self.vanished_at.get_or_insert(now) > EXIT_TAKES => Err(Fault::Forbidden(Errno::SRCH)),
            _ => Err(Fault::Vanished),
        }
    }

    /// The peer's spans for a message of `length` bytes.
    pub fn spans(&self, place: Place, length: usize) -> Result<Spans, Fault> {
        let span = |address: u64, length| Span { address: ptr::without_provenance_mut(address as usize), length };
        if place.count == 1 {
            return Ok(Spans::One(span(place.address, length)));
        }
        if place.count > MAX_LIST as u64 {
            return Err(Fault::Buffer);
        }
        let mut words = vec![0; 2 * place.count as usize];
        self.read(place.address, &mut words)?;
        Ok(Spans::Many(words.as_chunks().0.iter().map(|&[address, length]| span(address, length as usize)).collect()))
    }

    fn read(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        let local = Span { address: into.as_mut_ptr().cast(), length: size_of_val(into) };
        let remote = Span { address: ptr::without_provenance_mut(address as usize), ..local };
        // SAFETY: the local span is `into`, for which any bytes are valid.
        unsafe { self.copy(Role::Pull, &mut [local], &mut [remote]) }.map_err(|(_, fault)| fault)
    }

    /// Copies between two lists of one length. A failure gives the bytes that were copied before it.
    ///
    /// # Safety
    /// To pull, the local spans must be this plugin's to write. To push, the remote ones must be.
    pub unsafe fn copy(
        &self,
        role: Role,
        mut local: &mut [Span],
        mut remote: &mut [Span],
    ) -> Result<(), (usize, Fault)> {
        let call = if role == Role::Pull { libc::process_vm_readv } else { libc::process_vm_writev };
        let count = |list: &[Span]| list.len().min(libc::UIO_MAXIOV as usize) as libc::c_ulong;
        let mut copied = 0;
        while !local.is_empty() {
            // SAFETY: a span is laid out as an `iovec`, the kernel checks the addresses, and the caller vouches for
            // what is written.
            let moved = unsafe {
                call(self.pid, local.as_ptr().cast(), count(local), remote.as_ptr().cast(), count(remote), 0)
            };
            let moved = match usize::try_from(moved).map_err(|_| last_errno()) {
                Ok(0) | Err(Errno::FAULT | Errno::NOMEM | Errno::INVAL) => return Err((copied, Fault::Buffer)),
                Ok(moved) => moved,
                Err(Errno::INTR) => 0,
                Err(Errno::SRCH) => return Err((copied, Fault::Vanished)),
                Err(errno) => return Err((copied, Fault::Forbidden(errno))),
            };
            (local, remote, copied) = (advance(local, moved), advance(remote, moved), copied + moved);
        }
        Ok(())
    }
}
