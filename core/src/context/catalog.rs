//! Opening the plugins' devices as the settings allow, and keeping the reason for each that is not used.

use std::path::PathBuf;
use std::sync::Arc;

use laneway_config::{Declared, Kind, SettingInfo, Settings};
use laneway_plugin_api::host::{Domain, Logger, Plugin};
use laneway_plugin_api::{Capability, Device, DeviceFlags, Level, Operation, Setting, SettingKind, Value};

use super::costs;
use super::loader::Found;
use crate::address::Contact;
use crate::planner::DeviceModel;
use crate::{Error, Result};

/// A plugin that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginInfo {
    /// Its name.
    pub name: String,
    /// Its library, unless it is built in.
    pub file: Option<PathBuf>,
    /// Why it is not used, if it is not.
    pub problem: Option<String>,
    /// Its devices.
    pub devices: Vec<DeviceInfo>,
    /// The settings that it declares, with their values.
    pub settings: Vec<SettingInfo>,
}

/// A device of a plugin.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name.
    pub name: String,
    /// Why it is not used, if it is not.
    pub problem: Option<String>,
    /// What it can do.
    pub capabilities: Vec<Capability>,
}

/// A device on which workers open ports.
#[derive(Clone)]
pub(crate) struct OpenDevice {
    pub model: DeviceModel,
    pub domain: Arc<Domain>,
    pub poll_ns: u32,
    pub listens: bool,
    /// The settings leave it out, but relayed links need it to carry their set-up.
    pub only_sets_up: bool,
}

#[derive(Default)]
pub(super) struct Catalog {
    pub plugins: Vec<PluginInfo>,
    pub devices: Vec<OpenDevice>,
    pub standby: Vec<Plugin>,
    /// Devices that the setting `devices` leaves out.
    left_out: Vec<OpenDevice>,
}

struct Tracing;

impl Logger for Tracing {
    fn log(level: Level, text: &str) {
        match level {
            Level::DEBUG => tracing::debug!(target: "laneway::plugin", "{text}"),
            Level::INFO => tracing::info!(target: "laneway::plugin", "{text}"),
            _ => tracing::warn!(target: "laneway::plugin", "{text}"),
        }
    }
}

pub(super) fn open(settings: &Settings, found: Vec<Found>) -> Result<Catalog> {
    let names: Vec<_> = found.iter().map(|it| it.name.as_str()).collect();
    for warning in settings.check_plugins(&names)? {
        tracing::warn!("{warning}");
    }
    let mut catalog = Catalog::default();
    for Found { name, file, plugin } in &found {
        let (devices, described) = (Vec::new(), plugin.as_ref().map_or(Ok(Vec::new()), |it| describe(settings, it))?);
        let mut info =
            PluginInfo { name: name.clone(), file: file.clone(), problem: None, devices, settings: described };
        info.problem = match plugin {
            Ok(plugin) => catalog.add(settings, plugin, &mut info.devices)?,
            Err(problem) => {
                let place = file.as_ref().map_or("built in".into(), |file| format!("{file:?}"));
                let is_replaced = found.iter().any(|other| other.name == *name && other.plugin.is_ok());
                if settings.transports().names(name) && !is_replaced {
                    let text = format!("the setting `transports` asks for the plugin {name} ({place}), but: {problem}");
                    return Err(Error::Settings(text.into()));
                }
                tracing::warn!("skipping the plugin {name} ({place}): {problem}");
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
        let standby = self.standby.iter().flat_map(|plugin| usable_devices(settings, plugin));
        let mut spare: Vec<_> = self.left_out.drain(..).chain(standby).filter(connects).collect();
        let is_named = |device: &OpenDevice| settings.devices().allows(&device.model.name);
        if spare.iter().any(is_named) {
            spare.retain(is_named);
        }
        let room = Contact::MAX_PORTS - self.devices.len();
        self.devices.extend(spare.into_iter().take(room).map(|device| OpenDevice { only_sets_up: true, ..device }));
    }
    /// Opens a plugin's devices, and returns why it is of no use, if it is not.
    fn add(&mut self, settings: &Settings, plugin: &Plugin, infos: &mut Vec<DeviceInfo>) -> Result<Option<String>> {
        let values = values(settings, plugin)?;
        if !settings.transports().allows(plugin.name()) {
            self.standby.extend(plugin.listens().then(|| plugin.clone()));
            return Ok(Some(format!("the setting `transports` ({}) leaves it out", settings.transports())));
        }
        let devices = match plugin.discover::<Tracing>(&values) {
            Ok(devices) if devices.is_empty() => return Ok(Some("it has no device here".into())),
            Ok(devices) => devices,
            Err(cause) => return Ok(Some(cause.to_string())),
        };
        for mut device in devices {
            costs::apply(settings, plugin.name(), &device.name, &mut device.capabilities);
            let mut info =
                DeviceInfo { name: device.name.clone(), problem: None, capabilities: device.capabilities.clone() };
            if device.flags.has(DeviceFlags::NETWORK) && !settings.devices().allows(&device.name) {
                info.problem = Some(format!("the setting `devices` ({}) leaves it out", settings.devices()));
                self.left_out.extend(check(plugin, device));
            } else if device.flags.has(DeviceFlags::OPT_IN) && !settings.transports().names(plugin.name()) {
                info.problem = Some(format!("it is used only if the setting `transports` names {}", plugin.name()));
            } else if self.devices.len() == Contact::MAX_PORTS {
                info.problem =
                    Some(format!("a worker opens at most {} devices; choose with `devices`", Contact::MAX_PORTS));
            } else {
                info.problem = check(plugin, device).map(|device| self.devices.push(device)).err();
            }
            infos.push(info);
        }
        Ok(None)
    }
}

/// The devices of a plugin that work, whatever the settings allow.
pub(super) fn usable_devices(settings: &Settings, plugin: &Plugin) -> Vec<OpenDevice> {
    let devices = values(settings, plugin).ok().and_then(|values| plugin.discover::<Tracing>(&values).ok());
    devices.into_iter().flatten().filter_map(|device| check(plugin, device).ok()).collect()
}

fn check(plugin: &Plugin, device: Device<Arc<Domain>>) -> Result<OpenDevice, String> {
    let Device { name, domain, flags, poll_ns, capabilities, staging, .. } = device;
    let is_transport = plugin.is_transport();
    let model = DeviceModel { plugin: plugin.name().into(), name, is_transport, flags: flags.0, capabilities, staging };
    let domain = domain?;
    if !model.is_sane() {
        return Err("its name or capabilities are out of range; report this to the plugin's authors".into());
    }
    if is_transport && model.on_host(Operation::FRAMES).is_none() {
        return Err("it claims no frames, which every transport needs for its handshake".into());
    }
    Ok(OpenDevice { model, domain, poll_ns, listens: plugin.listens(), only_sets_up: false })
}

fn values(settings: &Settings, plugin: &Plugin) -> Result<Vec<Value>> {
    let values = settings.plugin_values(plugin.name(), &declared(&plugin.settings()))?;
    Ok(values.into_iter().map(|it| Value { number: it.number, last: it.last, text: it.text }).collect())
}

fn describe(settings: &Settings, plugin: &Plugin) -> Result<Vec<SettingInfo>> {
    let own = plugin.settings();
    let mut infos = settings.describe_plugin(plugin.name(), &declared(&own))?;
    infos.iter_mut().zip(own.iter()).for_each(|(info, setting)| info.help = setting.help.to_string());
    Ok(infos)
}

fn declared(settings: &[Setting]) -> Vec<Declared<'_>> {
    let kind = |kind| match kind {
        SettingKind::Switch => Kind::Switch,
        SettingKind::Count => Kind::Count,
        SettingKind::Size => Kind::Size,
        SettingKind::Duration => Kind::Duration,
        SettingKind::Ports => Kind::Ports,
        _ => Kind::Text,
    };
    settings.iter().map(|it| Declared { name: &it.name, kind: kind(it.kind), default: &it.default }).collect()
}
