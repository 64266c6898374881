//! The core's own bounds, which a simulation can shrink.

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
