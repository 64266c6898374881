//! Telling the planner what registering really costs.

use laneway_plugin_api::{Capability, DeviceFlags};

use super::OpenDevice;
use crate::memory::Cache;

/// A lookup that finds its registration.
const HIT_NS: f64 = 300.0;

/// Lowers the costs of the registrations that the cache will keep, and returns the most bytes that it may hold.
pub(super) fn price(devices: &mut [OpenDevice], setting: u64) -> usize {
    let registers = |it: &Capability| it.flags & Capability::REGISTERED != 0;
    if setting == 0 || !devices.iter().any(|device| device.model.capabilities.iter().any(registers)) {
        return 0;
    }
    let (limit, watcher) = (Cache::limit(setting), Cache::can_watch());
    let mut is_slower = false;
    for model in devices.iter_mut().map(|device| &mut device.model) {
        let keeps_host_memory = watcher.is_ok() || model.has(DeviceFlags::ON_DEMAND);
        for it in model.capabilities.iter_mut().chain(&mut model.claimed).filter(|it| registers(it)) {
            if keeps_host_memory || !(it.source.is_host() || it.destination.is_host()) {
                (it.registration_ns, it.registration_ns_per_byte) = (it.registration_ns.min(HIT_NS), 0.0);
            } else {
                is_slower = true;
            }
        }
    }
    if let (true, Err(cause)) = (is_slower, watcher) {
        log!(
            warn,
            "host memory is registered anew for each transfer, or copied, since userfaultfd is refused: {cause}"
        );
    }
    limit
}
