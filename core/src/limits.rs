//! The process's limits on resources, and the core's own bounds.

pub(crate) use laneway_plugin_api::limits::{descriptors, file_size, locked_memory};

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
