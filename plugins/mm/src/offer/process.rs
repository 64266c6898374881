//! The process that an offer's copies go to or come from.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use laneway_plugin_api::Span;
use rustix::io::Errno;

use super::MAX_LIST;
use super::slot::{Place, Role};
use super::spans::Spans;
use crate::peer::Peer;
use crate::process::{self, Fault, PROOF_LASTS};
use crate::segment::Notices;

/// How long a process may be without its memory before that is taken for something other than its exit.
const EXIT_TAKES: Duration = Duration::from_secs(1);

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
        match process::read(self.pid, theirs.secret_address.load(Acquire), &mut secret) {
            Ok(()) if secret == [theirs.secret.load(Relaxed)] && !peer.connection.has_exited() => {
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
        if place.count > MAX_LIST as u32 {
            return Err(Fault::Buffer);
        }
        let mut words = vec![0; 2 * place.count as usize];
        process::read(self.pid, place.address, &mut words)?;
        Ok(Spans::Many(words.as_chunks().0.iter().map(|&[address, length]| span(address, length as usize)).collect()))
    }

    /// # Safety
    /// As for [`process::copy`].
    pub unsafe fn copy(&self, role: Role, local: &mut [Span], remote: &mut [Span]) -> Result<(), (usize, Fault)> {
        // SAFETY: the caller vouches for the spans.
        unsafe { process::copy(self.pid, role != Role::Pull, local, remote) }
    }
}
