//! Descriptors that a forked child does not share.
//!
//! A child that kept its parent's sockets would hide the parent's death from peers, and one that used them, or the
//! parent's epoll set, would damage the parent's links. So in a child, each is replaced by an unconnected socket.
//! Closing them would not do: their owners would later close whatever had taken the numbers.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::io::{Errno, Result};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

/// Locked while a descriptor is opened or closed, and across a fork, so that a child finds it exact.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread forks. With no destructor, this is usable even while the thread exits.
    static FORKING: Cell<Option<ManuallyDrop<Open>>> = const { Cell::new(None) };
}

/// An open descriptor that only this process can use.
pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Takes the descriptor that `open` makes, which must be close-on-exec.
    pub fn new(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Descriptor> {
        static HANDLERS: OnceLock<libc::c_int> = OnceLock::new();
        // SAFETY: the handlers are plain functions of a library that is never unloaded.
        let install = || unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        if *HANDLERS.get_or_init(install) != 0 {
            return Err(Errno::NOMEM);
        }
        let mut all = lock();
        let descriptor = open()?;
        all.insert(descriptor.as_raw_fd());
        Ok(Descriptor(ManuallyDrop::new(descriptor)))
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut all = lock();
        all.remove(&self.0.as_raw_fd());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

fn lock() -> Open {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut all) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // The numbers are the child's affair from here on. The set is leaked because freeing is not safe in a handler.
    let inherited = ManuallyDrop::new(std::mem::take(&mut *all));
    let Some(&first) = inherited.first() else { return };
    // SAFETY: these calls are async-signal-safe, and touch only descriptors of this module, whose numbers stay open.
    unsafe {
        // Closing one first leaves room for the stand-in even in a full table.
        libc::close(first);
        let stand_in = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for &number in inherited.iter().filter(|&&number| number != stand_in) {
            libc::dup3(stand_in, number, libc::O_CLOEXEC);
        }
        if stand_in != first {
            libc::close(stand_in);
        }
    }
}
