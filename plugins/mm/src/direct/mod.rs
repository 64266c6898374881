//! Puts and gets on a peer's granted memory, by cross-memory copies.

mod threads;

use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use laneway_local::{Mark, Pass};
use laneway_plugin_api::{Code, Error, Piece, Result, Span};

use self::threads::Threads;
use crate::process::{self, Fault, PROOF_LASTS};

/// A get reads through a gap of up to this length between two pieces, which costs less than pinning pages once more.
const GAP: usize = 2048;

/// A peer's grant, and the process to copy from.
pub struct Attached {
    pass: Pass,
    pid: libc::pid_t,
    proven_at: Mutex<Option<Instant>>,
}

impl Attached {
    /// Fails unless this process may reach the owner's memory.
    pub fn new(pass: Pass) -> Result<Attached> {
        let attached = Attached { pid: pass.owner().0 as libc::pid_t, pass, proven_at: Mutex::new(None) };
        attached.prove(Instant::now()).map(|()| attached)
    }

    /// Makes sure that the pid is still the owner's.
    fn prove(&self, now: Instant) -> Result<()> {
        let mut proven_at = self.proven_at.lock().unwrap_or_else(PoisonError::into_inner);
        if proven_at.is_none_or(|then| now - then >= PROOF_LASTS) {
            let ((_, address, secret), mut found) = (self.pass.owner(), [0]);
            match process::read(self.pid, address, &mut found) {
                Ok(()) if found == [secret] => *proven_at = Some(now),
                Err(fault @ Fault::Forbidden(_)) => return Err(refusal(fault)),
                _ => return Err(refusal(Fault::Vanished)),
            }
        }
        Ok(())
    }
}

fn refusal(fault: Fault) -> Error {
    match fault {
        Fault::Buffer => Code::RefusedBuffer.because("the kernel cannot copy this memory between processes"),
        Fault::Forbidden(errno) => Code::RefusedClasses
            .because(format!("cross-memory copies are forbidden: {errno}; `laneway doctor` tells how to allow them")),
        Fault::Vanished => Code::Unreachable.because("the memory's owner has exited, or is in another pid namespace"),
    }
}

/// The lists of one system call. They are kept, so that steady traffic allocates nothing.
pub struct Copier {
    threads: Threads,
    pid: libc::pid_t,
    local: Vec<Span>,
    remote: Vec<Span>,
    marks: Vec<Mark>,
    /// One region's pieces by offset, each with its local address and its length.
    sorted: Vec<(u64, u64, u64)>,
    /// Where gaps are read to.
    scratch: Vec<u8>,
}

/// The kernel pins pages once for each span, so pieces are sorted and neighbours joined.
fn append(spans: &mut Vec<Span>, address: u64, length: u64) {
    let span = Span { address: ptr::with_exposed_provenance_mut(address as usize), length: length as usize };
    match spans.last_mut() {
        Some(last) if last.address.wrapping_add(last.length) == span.address => last.length += span.length,
        _ => spans.extend((length > 0).then_some(span)),
    }
}

impl Copier {
    pub fn new(most_threads: usize) -> Copier {
        let (pid, local, remote, marks, sorted, scratch) = Default::default();
        Copier { threads: Threads::new(most_threads), pid, local, remote, marks, sorted, scratch }
    }

    /// # Safety
    /// Each piece must name a live [`Attached`] by its address, and its local memory must be valid for the copy.
    pub unsafe fn access(&mut self, pieces: &[Piece], is_put: bool) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        let outcome = unsafe { self.gather(pieces, is_put).and_then(|()| self.copy(is_put)) };
        self.clear();
        outcome
    }

    /// # Safety
    /// As for [`Copier::access`].
    unsafe fn gather(&mut self, pieces: &[Piece], is_put: bool) -> Result<()> {
        let now = Instant::now();
        for run in pieces.chunk_by(|one, other| one.registration == other.registration) {
            // SAFETY: the caller vouches for the attachment.
            let attached = unsafe { &*ptr::with_exposed_provenance::<Attached>(run[0].registration as usize) };
            if attached.pid != self.pid {
                // SAFETY: the caller vouches for the memory.
                unsafe { self.copy(is_put) }?;
                self.clear();
                self.pid = attached.pid;
            }
            self.marks.push(attached.pass.mark()?);
            attached.prove(now)?;
            self.sorted.clear();
            for &Piece { source, destination, length, .. } in run {
                let (local, offset) = if is_put { (source, destination) } else { (destination, source) };
                attached.pass.check(is_put, offset, length)?;
                self.sorted.push((offset, local, length));
            }
            self.sorted.sort_by_key(|&(offset, ..)| offset);
            self.append_sorted(attached.pass.terms().address, is_put);
        }
        Ok(())
    }

    fn append_sorted(&mut self, region: u64, is_put: bool) {
        self.scratch.resize(GAP, 0);
        let (scratch, mut end) = (self.scratch.as_mut_ptr().expose_provenance() as u64, u64::MAX);
        for &(offset, local, length) in &self.sorted {
            let gap = offset.checked_sub(end).filter(|&gap| !is_put && gap <= GAP as u64).unwrap_or(0);
            append(&mut self.local, scratch, gap);
            append(&mut self.local, local, length);
            append(&mut self.remote, region.wrapping_add(offset - gap), gap + length);
            end = offset + length;
        }
    }

    /// # Safety
    /// The local spans must be valid for the copy.
    unsafe fn copy(&mut self, is_put: bool) -> Result<()> {
        // SAFETY: the caller vouches for this side, and the marks keep the other's granted.
        unsafe { self.threads.copy(self.pid, is_put, &mut self.local, &mut self.remote) }.map_err(refusal)
    }

    fn clear(&mut self) {
        self.local.clear();
        self.remote.clear();
        self.marks.clear();
    }
}
