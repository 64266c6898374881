//! How much the registration cache may keep for a context.

use std::collections::BTreeSet;

use laneway_config::Settings;
use laneway_plugin_api::{Capability, DeviceFlags};

use super::OpenDevice;
use crate::memory::{Cache, CacheLimits};

pub(super) fn limits(devices: &[OpenDevice], settings: &Settings) -> CacheLimits {
    let registers = |it: &Capability| it.flags & Capability::REGISTERED != 0;
    let adapters = || devices.iter().map(|device| &device.model).filter(|it| it.capabilities.iter().any(registers));
    // A striped buffer is registered with each rail, and the kernel counts it each time.
    let rails = adapters().map(|it| &it.name).collect::<BTreeSet<_>>().len().min(settings.max_rails()) as u64;
    if rails == 0 || settings.registration_cache() == 0 {
        return CacheLimits::default();
    }
    // The program needs locked memory too.
    let lockable = laneway_plugin_api::system::locked_memory_limit().filter(|_| !rustix::process::geteuid().is_root());
    let locked = settings.registration_cache().saturating_mul(rails).min(lockable.map_or(u64::MAX, |bytes| bytes / 2));
    let watcher = Cache::can_watch();
    if let (Err(cause), true) = (&watcher, adapters().any(|it| !it.has(DeviceFlags::ON_DEMAND))) {
        log!(
            warn,
            "host memory is registered anew for each transfer, or copied, since userfaultfd is refused: {cause}"
        );
    }
    CacheLimits { is_on: true, can_watch: watcher.is_ok(), locked, longest: locked / rails }
}
