//! The process's limits on resources. They serve Laneway's own crates, and are not promised.

/// The most descriptors that it may open.
pub fn descriptors() -> Option<u64> {
    soft(libc::RLIMIT_NOFILE as _)
}

/// The most bytes that it may lock.
pub fn locked_memory() -> Option<u64> {
    soft(libc::RLIMIT_MEMLOCK as _)
}

/// The length of the longest file that it may write. Passing this raises a fatal signal.
pub fn file_size() -> Option<u64> {
    soft(libc::RLIMIT_FSIZE as _)
}

/// `None` if there is no limit, or if seccomp forbids asking, at which rustix would panic.
fn soft(resource: libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid during the call.
    let is_known = unsafe { libc::getrlimit(resource as _, &mut limit) } == 0;
    (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
