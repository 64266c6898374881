//! Spreading a long cross-memory copy over cores that are idle. The threads end with the copy.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use laneway_plugin_api::Span;
use laneway_plugin_api::system::with_signals_blocked;

use crate::process::{self, Fault, select};

/// A thread repays its start with this many bytes.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Pinning a span's pages takes as long as copying this many.
const BYTES_PER_SPAN: usize = 4 << 10;
/// A thread that starts late leaves its parts to the others.
const PARTS_PER_THREAD: usize = 4;

pub struct Threads {
    /// How many may be started beside the caller's.
    most: usize,
    /// How many cores the process may use, once that has been asked.
    cores: Option<usize>,
}

/// Lists of one length, which every thread may read.
struct Lists<'a>(&'a [Span], &'a [Span]);

// SAFETY: the threads only hand the addresses to the kernel.
unsafe impl Sync for Lists<'_> {}

/// How many threads of the whole host are running or ready to.
fn running() -> Option<usize> {
    fs::read_to_string("/proc/loadavg").ok()?.split([' ', '/']).nth(3)?.parse().ok()
}

fn overlap(spans: &[Span]) -> bool {
    let mut sorted = spans.to_vec();
    sorted.sort_by_key(|span| span.address);
    sorted.windows(2).any(|pair| pair[0].address.wrapping_add(pair[0].length) > pair[1].address)
}

impl Threads {
    pub fn new(most: usize) -> Threads {
        Threads { most, cores: None }
    }

    /// # Safety
    /// As for [`process::copy`].
    pub unsafe fn copy(
        &mut self,
        pid: libc::pid_t,
        is_put: bool,
        local: &mut [Span],
        remote: &mut [Span],
    ) -> Result<(), Fault> {
        let length = remote.iter().map(|span| span.length).sum::<usize>();
        let helpers =
            match ((length + remote.len() * BYTES_PER_SPAN) / BYTES_PER_THREAD).saturating_sub(1).min(self.most) {
                0 => 0,
                // Two threads that write to one place could leave a mix of their bytes.
                _ if is_put && overlap(remote) => 0,
                wanted => wanted.min(self.idle_cores()),
            };
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match helpers {
                0 => process::copy(pid, is_put, local, remote).map_err(|(_, fault)| fault),
                _ => copy_with(helpers, pid, is_put, &Lists(local, remote), length),
            }
        }
    }

    fn idle_cores(&mut self) -> usize {
        match *self.cores.get_or_insert_with(|| thread::available_parallelism().map_or(1, usize::from)) {
            1 => 0,
            cores => running().map_or(0, |running| cores.saturating_sub(running)),
        }
    }
}

/// # Safety
/// As for [`process::copy`].
unsafe fn copy_with(helpers: usize, pid: libc::pid_t, is_put: bool, lists: &Lists, length: usize) -> Result<(), Fault> {
    let (part, next) = (length.div_ceil((helpers + 1) * PARTS_PER_THREAD), AtomicUsize::new(0));
    let work = || loop {
        let (start, mut local, mut remote) = (next.fetch_add(part, Relaxed), Vec::new(), Vec::new());
        if start >= length {
            return Ok(());
        }
        select(lists.0, start..length.min(start + part), &mut local);
        select(lists.1, start..length.min(start + part), &mut remote);
        // SAFETY: the caller vouches for the memory, and no thread outlives this call.
        unsafe { process::copy(pid, is_put, &mut local, &mut remote) }.map_err(|(_, fault)| fault)?;
    };
    let work = &work;
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("laneway-copy".into()).spawn_scoped(scope, work).ok();
        let started: Vec<_> = with_signals_blocked(|| (0..helpers).map_while(start).collect());
        started.into_iter().fold(work(), |all, helper| all.and(helper.join().unwrap_or(Err(Fault::Buffer))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(memory: &mut [u8], each: usize) -> Vec<Span> {
        memory.chunks_mut(each).map(|it| Span { address: it.as_mut_ptr(), length: it.len() }).collect()
    }

    #[test]
    fn threads_copy_every_byte_or_report_the_fault() {
        let (mut source, pid) = (vec![0; 3_000_001], std::process::id() as libc::pid_t);
        fastrand::Rng::with_seed(1).fill(&mut source);
        for (helpers, is_put) in [(1, false), (3, true), (7, false)] {
            let mut sink = vec![0; source.len()];
            let (from, mut to) = (spans(&mut source, 1001), spans(&mut sink, 70_000));
            let copy = |to: &[Span]| {
                let lists = if is_put { Lists(&from, to) } else { Lists(to, &from) };
                // SAFETY: the spans are those of the two vectors, or else are not mapped.
                unsafe { copy_with(helpers, pid, is_put, &lists, source.len()) }
            };
            assert!(copy(&to).is_ok());
            assert!(sink == source);
            to[20].address = std::ptr::null_mut();
            assert!(matches!(copy(&to), Err(Fault::Buffer)));
        }
        assert!(running() >= Some(1));
    }

    #[test]
    fn overlaps_are_found_in_any_order() {
        let mut memory = [0; 30];
        let mut list = spans(&mut memory, 10);
        list.reverse();
        assert!(!overlap(&list));
        list[2].length += 1;
        assert!(overlap(&list));
    }
}
