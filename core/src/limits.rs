//! The process's limits on resources.

/// Whether a simulation has shrunk the core's own bounds.
#[inline]
pub(crate) fn is_tight() -> bool {
    #[cfg(feature = "simulation")]
    return crate::simulation::is_tight();
    #[cfg(not(feature = "simulation"))]
    false
}

pub(crate) fn is_simulated() -> bool {
    #[cfg(feature = "simulation")]
    return crate::simulation::coarse().is_some();
    #[cfg(not(feature = "simulation"))]
    false
}

/// A bound of the core's own.
pub(crate) fn bound(usual: u64) -> u64 {
    if is_tight() { usual >> 12 } else { usual }
}

/// The most descriptors that it may open.
pub(crate) fn descriptors() -> Option<u64> {
    soft(libc::RLIMIT_NOFILE as _)
}

/// The most bytes that it may lock.
pub(crate) fn locked_memory() -> Option<u64> {
    soft(libc::RLIMIT_MEMLOCK as _)
}

/// The length of the longest file that it may write.
pub(crate) fn file_size() -> Option<u64> {
    soft(libc::RLIMIT_FSIZE as _)
}

/// `None` if there is no limit, or if seccomp forbids asking, at which rustix would panic.
fn soft(resource: libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid during the call.
    let is_known = unsafe { libc::getrlimit(resource as _, &mut limit) } == 0;
    (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
