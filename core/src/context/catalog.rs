//! Opening the plugins' devices as the settings allow, and keeping the reason for each that is not used.

use laneway_config::Settings;
use laneway_plugin_api::DeviceFlags;
use laneway_plugin_api::host::Plugin;

use super::loader::Found;
use super::{DeviceInfo, OpenDevice, PluginInfo, costs, device};
use crate::planner::Side;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Catalog {
    pub plugins: Vec<PluginInfo>,
    pub devices: Vec<OpenDevice>,
    pub standby: Vec<Plugin>,
    /// Devices that the setting `devices` leaves out.
    left_out: Vec<OpenDevice>,
}

pub(super) fn open(settings: &Settings, found: Vec<Found>) -> Result<Catalog> {
    let names: Vec<_> = found.iter().map(|it| it.name.as_str()).collect();
    for warning in settings.check_plugins(&names)? {
        log!(warn, "{warning}");
    }
    let mut catalog = Catalog::default();
    for Found { name, file, plugin } in &found {
        let declared = plugin.as_ref().map(Plugin::settings);
        let described = declared.map_or(Ok(Vec::new()), |declared| settings.describe_plugin(name, &declared))?;
        let mut info = PluginInfo {
            name: name.clone(),
            file: file.clone(),
            problem: None,
            devices: Vec::new(),
            settings: described,
        };
        info.problem = match plugin {
            Ok(plugin) => catalog.add(settings, plugin).map(|devices| info.devices = devices).err(),
            Err(problem) => {
                let place = file.as_ref().map_or("built in".into(), |file| format!("{file:?}"));
                let is_replaced = found.iter().any(|other| other.name == *name && other.plugin.is_ok());
                if settings.transports().names(name) && !is_replaced {
                    let text = format!("the setting `transports` asks for the plugin {name} ({place}), but: {problem}");
                    return Err(Error::Settings(text.into()));
                }
                log!(warn, "skipping the plugin {name} ({place}): {problem}");
                Some(problem.clone())
            }
        };
        catalog.plugins.push(info);
    }
    catalog.add_setup_devices(settings);
    Ok(catalog)
}

impl Catalog {
    /// Opens devices to carry set-up, if links need that and no network that connects by address is allowed.
    fn add_setup_devices(&mut self, settings: &Settings) {
        let is_relayed = |device: &OpenDevice| device.model.has(DeviceFlags::RELAYED);
        let connects = |device: &OpenDevice| device.model.has(DeviceFlags::NETWORK) && !is_relayed(device);
        if !self.devices.iter().any(is_relayed) || self.devices.iter().any(connects) {
            return;
        }
        let standby = self.standby.iter().flat_map(|plugin| device::usable(settings, plugin));
        let mut spare: Vec<_> = self.left_out.drain(..).chain(standby).filter(connects).collect();
        let is_named = |device: &OpenDevice| settings.devices().allows(&device.model.name);
        if spare.iter().any(is_named) {
            spare.retain(is_named);
        }
        let room = Side::MAX_DEVICES - self.devices.len();
        self.devices.extend(spare.into_iter().take(room).map(|device| OpenDevice { only_sets_up: true, ..device }));
    }

    /// Opens a plugin's devices, or says why it is of no use.
    fn add(&mut self, settings: &Settings, plugin: &Plugin) -> Result<Vec<DeviceInfo>, String> {
        if !settings.transports().allows(plugin.name()) {
            self.standby.extend(plugin.listens().then(|| plugin.clone()));
            return Err(format!("the setting `transports` ({}) leaves it out", settings.transports()));
        }
        let mut infos = Vec::new();
        for mut device in device::discover(settings, plugin)? {
            let claims = device.capabilities.clone();
            costs::apply(settings, plugin.name(), &device.name, &mut device.capabilities);
            let mut info =
                DeviceInfo { name: device.name.clone(), problem: None, capabilities: device.capabilities.clone() };
            if device.flags.has(DeviceFlags::NETWORK) && !settings.devices().allows(&device.name) {
                info.problem = Some(format!("the setting `devices` ({}) leaves it out", settings.devices()));
                self.left_out.extend(OpenDevice::new(plugin, device, &claims));
            } else if device.flags.has(DeviceFlags::OPT_IN) && !settings.transports().names(plugin.name()) {
                info.problem = Some(format!("it is used only if the setting `transports` names {}", plugin.name()));
            } else if device.flags.has(DeviceFlags::SPARE) && !settings.devices().names(&device.name) {
                info.problem = Some("it is used only if the setting `devices` names it".into());
            } else if self.devices.len() == Side::MAX_DEVICES {
                info.problem =
                    Some(format!("a worker opens at most {} devices; choose with `devices`", Side::MAX_DEVICES));
            } else {
                info.problem = OpenDevice::new(plugin, device, &claims).map(|device| self.devices.push(device)).err();
            }
            infos.push(info);
        }
        Ok(infos)
    }
}
