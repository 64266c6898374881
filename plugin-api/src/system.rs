//! What the core and Laneway's own plugins both need of the system. None of it is promised.

use std::mem::MaybeUninit;

/// The most descriptors that the process may open.
pub fn descriptor_limit() -> Option<u64> {
    soft(libc::RLIMIT_NOFILE as _)
}

/// The most bytes that it may lock.
pub fn locked_memory_limit() -> Option<u64> {
    soft(libc::RLIMIT_MEMLOCK as _)
}

/// The length of the longest file that it may write. Passing this raises a fatal signal.
pub fn file_size_limit() -> Option<u64> {
    soft(libc::RLIMIT_FSIZE as _)
}

/// `None` if there is no limit, or if seccomp forbids asking, at which rustix would panic.
fn soft(resource: libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid during the call.
    let is_known = unsafe { libc::getrlimit(resource as _, &mut limit) } == 0;
    (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// Whether the C library's copy may crawl. On AMD's Zen 3, its string instruction runs at a tenth of its speed or less if
/// the destination lies under 32 bytes further into its page than the source.
#[inline(always)]
pub fn copy_crawls(from: *const u8, into: *const u8) -> bool {
    (1..32).contains(&(into.addr().wrapping_sub(from.addr()) % 4096))
}

/// A thread that is started meanwhile takes none of the program's signals.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and with these arguments the calls cannot fail.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let outcome = work();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    outcome
}
