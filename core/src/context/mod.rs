//! The context: the settings, the plugins and their devices, shared by workers.

mod adapters;
mod catalog;
mod costs;
mod device;
mod info;
mod loader;
mod registration;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

pub(crate) use device::OpenDevice;
pub use info::{DeviceInfo, PluginInfo};
use laneway_config::Settings;
use laneway_plugin_api::DeviceFlags;
use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::host::Plugin;

use crate::clock::{MILLISECOND, Time};
use crate::memory::{Cache, CacheLimits, Engines, Regions};
use crate::planner::Policy;
use crate::{Rejection, Result};

/// The loaded plugins and their devices. Cheap to clone, and shared by threads.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    /// For messages, and for puts and the replies to gets.
    pub policy: Policy,
    pub access_policy: Policy,
    pub devices: Vec<OpenDevice>,
    pub engines: Engines,
    pub regions: Regions,
    pub cache_limits: CacheLimits,
    next_sweep: AtomicU64,
    plugins: Vec<PluginInfo>,
    /// Transports that may not carry data, but can set up a connection through a listener.
    standby: Vec<Plugin>,
    standby_device: OnceLock<Option<OpenDevice>>,
    /// Each warning, with its first reason.
    warned: Mutex<BTreeMap<String, String>>,
}

impl Context {
    /// Loads the plugins on the settings' plugin path, then those of `built_in` that the path lacks.
    ///
    /// # Safety
    /// Each of `built_in` must keep the plugin ABI.
    #[doc(hidden)]
    pub unsafe fn with_plugins(settings: Settings, built_in: &[Entry]) -> Result<Context> {
        // SAFETY: the caller vouches for the built-in plugins, and the operator for those on the path.
        let found = unsafe { loader::find(settings.plugin_path(), built_in) };
        let catalog::Catalog { plugins, devices, standby, .. } = catalog::open(&settings, found)?;
        let cache_limits = registration::limits(&devices, &settings);
        let policy = Policy {
            route: settings.route().cloned(),
            rendezvous_threshold: settings.rendezvous_threshold(),
            local_rendezvous_threshold: settings.local_rendezvous_threshold(),
            prefer_eager: settings.prefer_eager(),
            costs: settings.costs().to_vec(),
            staging_memory: settings.staging_memory().map(String::from),
            max_rails: settings.max_rails(),
        };
        let mut access_policy = Policy { prefer_eager: 0, ..policy.clone() };
        if !settings.steer_accesses() {
            access_policy =
                Policy { route: None, rendezvous_threshold: None, local_rendezvous_threshold: None, ..access_policy };
        }
        let (regions, next_sweep, standby_device, warned) = Default::default();
        Ok(Context(Arc::new(Shared {
            settings,
            policy,
            access_policy,
            engines: Engines(devices.iter().filter(|it| !it.model.is_transport).map(|it| it.domain.clone()).collect()),
            devices,
            regions,
            cache_limits,
            next_sweep,
            plugins,
            standby,
            standby_device,
            warned,
        })))
    }

    /// Every plugin that was found, usable or not.
    pub fn plugins(&self) -> &[PluginInfo] {
        &self.0.plugins
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }
}

impl Shared {
    /// The plugins and devices that are not in use, and why.
    pub fn unused(&self) -> Vec<Rejection> {
        let mut unused = Vec::new();
        for plugin in &self.plugins {
            unused.extend(plugin.problem.iter().map(|problem| Rejection::new(&plugin.name, problem)));
            for device in &plugin.devices {
                let name = format!("{}/{}", plugin.name, device.name);
                unused.extend(device.problem.iter().map(|problem| Rejection::new(&name, problem)));
            }
        }
        unused
    }

    /// Logs a fall to a slower path, the first time that it happens in this context.
    pub fn warn_once(&self, what: &str, reason: &dyn Display) {
        const MOST_WARNINGS: usize = 256;
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.len() < MOST_WARNINGS && !warned.contains_key(what) {
            warned.insert(what.into(), reason.to_string());
            drop(warned);
            log!(warn, "{what}: {reason}");
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        warned.iter().map(|(what, reason)| format!("{what}: {reason}")).collect()
    }

    /// Every so often, has the calling worker drop the registrations that have gone stale, and the regions that linger.
    pub fn sweep(&self, now: Time) {
        const BETWEEN_SWEEPS: Time = 100 * MILLISECOND;
        if now >= self.next_sweep.load(Ordering::Relaxed) {
            self.next_sweep.store(now + BETWEEN_SWEEPS, Ordering::Relaxed);
            self.regions.sweep();
            if self.cache_limits.is_on {
                Cache::sweep();
            }
        }
    }

    /// A device to listen and dial on when no transport that may carry data can.
    pub fn standby_device(&self) -> Option<&OpenDevice> {
        // Its port's own address is never given out, so let that be one that only this host can reach.
        let devices = self.standby.iter().flat_map(|plugin| device::usable(&self.settings, plugin));
        let open = || devices.min_by_key(|device| !device.model.has(DeviceFlags::SAME_HOST));
        self.standby_device.get_or_init(open).as_ref()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.devices.iter().filter(|_| self.cache_limits.is_on).for_each(|device| Cache::forget(&device.domain));
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Context").field("plugins", &self.0.plugins).finish_non_exhaustive()
    }
}
