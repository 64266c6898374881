//! Keeps a forked child from holding its parent's adapters open, and from taking its pinned pages.
//!
//! Queue pairs last as long as any process has their context's descriptor, or a mapping of it. With a child that has
//! either, a dead parent's adapter would go on answering probes.

use std::ffi::CStr;
use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use laneway_plugin_api::{Level, log};

use crate::sys::{IBV_FORK_DISABLED, Library};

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

/// On an old kernel, a parent that writes to a pinned page which it shares with a child moves to a copy that the adapter
/// does not see. There, this has the library keep rings and registered memory from children.
pub(super) fn protect_pinned_pages(library: &Library) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: neither call has arguments, and both may be made at any time.
        let has_failed = unsafe {
            !copies_pinned_pages()
                && library.ibv_is_fork_initialized.is_none_or(|status| status() == IBV_FORK_DISABLED)
                && (library.ibv_fork_init)() != 0
        };
        if has_failed {
            log(Level::WARN, "a fork can break RDMA on this kernel; set RDMAV_FORK_SAFE=1 if this program forks");
        }
    });
}

/// Whether the kernel's release says that a child gets copies. An older one with that change tells the library.
fn copies_pinned_pages() -> bool {
    // SAFETY: zeros are a valid structure, and the call leaves each of its fields a C string.
    let release = unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    };
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map_while(|digits| digits.parse::<u32>().ok());
    numbers.next().zip(numbers.next()) >= Some((5, 12))
}
