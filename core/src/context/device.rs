//! Discovering a plugin's devices, and checking what they claim.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use laneway_config::Settings;
use laneway_plugin_api::host::{Domain, Logger, Plugin};
use laneway_plugin_api::{Capability, Device, Level, Operation};

use crate::planner::DeviceModel;

/// A device on which workers open ports.
pub(crate) struct OpenDevice {
    pub model: DeviceModel,
    pub domain: Arc<Domain>,
    pub poll_ns: u32,
    pub listens: bool,
    /// The settings leave it out, but relayed links need it to carry their set-up.
    pub only_sets_up: bool,
    /// Some worker could not open its port, as happens when locked memory runs out.
    pub lacks_a_port: AtomicBool,
}

impl OpenDevice {
    /// Fails with the reason why the device is of no use. `claims` are its capabilities before any stored cost.
    pub(super) fn new(
        plugin: &Plugin,
        device: Device<Arc<Domain>>,
        claims: &[Capability],
    ) -> Result<OpenDevice, String> {
        let Device { name, domain, flags, poll_ns, capabilities, staging, .. } = device;
        let (domain, is_transport) = (domain?, plugin.is_transport());
        let (plugin_name, claimed) = (plugin.name().into(), Vec::new());
        let mut model =
            DeviceModel { plugin: plugin_name, name, is_transport, flags: flags.0, capabilities, claimed, staging };
        model.claimed.extend(claims.iter().filter(|_| claims != model.capabilities));
        if !model.is_sane() {
            return Err("its name or capabilities are out of range; report this to the plugin's authors".into());
        }
        if is_transport && model.on_host(Operation::FRAMES).is_none() {
            return Err("it claims no frames, which every transport needs for its handshake".into());
        }
        let (only_sets_up, lacks_a_port) = Default::default();
        Ok(OpenDevice { model, domain, poll_ns, listens: plugin.listens(), only_sets_up, lacks_a_port })
    }
}

/// A plugin's devices, or why it has none.
pub(super) fn discover(settings: &Settings, plugin: &Plugin) -> Result<Vec<Device<Arc<Domain>>>, String> {
    let values = settings.plugin_values(plugin.name(), &plugin.settings()).map_err(|error| error.to_string())?;
    let plugin = plugin.named(settings.transports().names(plugin.name()));
    let devices = plugin.discover::<Tracing>(&values).map_err(|cause| cause.to_string())?;
    if devices.is_empty() { Err("it has no device here".into()) } else { Ok(devices) }
}

/// The devices of a plugin that work, whatever the settings allow.
pub(super) fn usable(settings: &Settings, plugin: &Plugin) -> impl Iterator<Item = OpenDevice> {
    discover(settings, plugin).into_iter().flatten().filter_map(|device| OpenDevice::new(plugin, device, &[]).ok())
}

struct Tracing;

impl Logger for Tracing {
    fn log(level: Level, text: &str) {
        match level {
            Level::DEBUG => log!(debug, target: "laneway::plugin", "{text}"),
            Level::INFO => log!(info, target: "laneway::plugin", "{text}"),
            _ => log!(warn, target: "laneway::plugin", "{text}"),
        }
    }
}
