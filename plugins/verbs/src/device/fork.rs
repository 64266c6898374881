//! Keeps a forked child from holding its parent's adapters open.
//!
//! Queue pairs last as long as any process has their context's descriptor, or a mapping of it. With a child that has
//! either, a dead parent's adapter would go on answering probes.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

const NONE: RawFd = -1;

/// The descriptors of the open contexts. A handler must take no lock, so this has a fixed size.
static OPEN: [AtomicI32; 256] = [const { AtomicI32::new(NONE) }; 256];

/// A context's descriptor, which no child inherits while this lives.
pub(super) struct Uninherited {
    slot: Option<&'static AtomicI32>,
    process: u32,
}

impl Uninherited {
    pub fn new(descriptor: RawFd) -> Uninherited {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions of a library that is never unloaded.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_child)) });
        let slot = OPEN.iter().find(|slot| slot.compare_exchange(NONE, descriptor, SeqCst, SeqCst).is_ok());
        Uninherited { slot, process: std::process::id() }
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        self.slot.filter(|_| self.process == std::process::id()).into_iter().for_each(|slot| slot.store(NONE, SeqCst));
    }
}

/// Drivers map rings and doorbells without telling where, so look for them.
extern "C" fn before_fork() {
    if OPEN.iter().all(|slot| slot.load(SeqCst) == NONE) {
        return;
    }
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" /dev/infiniband/uverbs")) {
        let mut bounds = line.split(['-', ' ']).map_while(|digits| usize::from_str_radix(digits, 16).ok());
        if let Some((start, end)) = bounds.next().zip(bounds.next()) {
            // SAFETY: this changes nothing in this process, and a child cannot use its parent's queues.
            unsafe { libc::madvise(std::ptr::without_provenance_mut(start), end - start, libc::MADV_DONTFORK) };
        }
    }
}

extern "C" fn in_child() {
    for descriptor in OPEN.iter().map(|slot| slot.swap(NONE, SeqCst)).filter(|&descriptor| descriptor != NONE) {
        // SAFETY: a child never uses or closes a context that it inherited.
        unsafe { libc::close(descriptor) };
    }
}
