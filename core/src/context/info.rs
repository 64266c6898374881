//! What a context tells of its plugins.

use std::path::PathBuf;

use laneway_config::SettingInfo;
use laneway_plugin_api::Capability;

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
