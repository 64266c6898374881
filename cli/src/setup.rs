//! The settings with which the command opens the library, and which plugins then serve.

use std::path::PathBuf;

use anyhow::Result;
use laneway::{Context, Operation, PluginInfo, Settings};
use tracing_subscriber::filter::LevelFilter;

use crate::output::Usage;

/// Loads the operator's settings, adds the command's own plugin folders, and starts logging.
pub fn settings() -> Result<Settings> {
    operators_settings().map(with_own_plugins)
}

/// Loads the operator's settings as they are, and starts logging.
pub fn operators_settings() -> Result<Settings> {
    let settings = Settings::load().map_err(laneway::Error::from)?;
    start_logging(&settings);
    Ok(settings)
}

pub fn start_logging(settings: &Settings) {
    let level = settings.log().parse().unwrap_or(LevelFilter::WARN);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).log_internal_errors(false).init();
}

/// Opens a context with settings that lack the command's own plugin folders.
pub fn open(settings: &Settings) -> Result<Context> {
    Ok(laneway::open_with(with_own_plugins(settings.clone()))?)
}

/// The settings, with the plugin path of `other` after their own.
pub fn with_plugins_of(mut settings: Settings, other: &Settings) -> Settings {
    settings.extend_plugin_path(other.plugin_path().iter().cloned());
    settings
}

fn with_own_plugins(mut settings: Settings) -> Settings {
    settings.extend_plugin_path(own_folders());
    settings
}

/// Cargo builds a plugin into `deps/`, and only some builds copy it up beside the command. So `deps/` comes first:
/// it is never the older of the two.
fn own_folders() -> Vec<PathBuf> {
    let Some(folder) = std::env::current_exe().ok().and_then(|file| file.parent().map(PathBuf::from)) else {
        return Vec::new();
    };
    let candidates = ["deps", ".", "../lib/laneway"].into_iter();
    candidates.filter_map(|path| folder.join(path).canonicalize().ok()).filter(|path| path.is_dir()).collect()
}

/// The settings with `--transport` in place of `transports`.
pub fn with_transports(settings: &Settings, list: Option<&str>) -> Result<Settings> {
    let mut settings = settings.clone();
    if let Some(list) = list {
        settings.set("transports", list).map_err(|error| Usage(format!("--transport: {error}")))?;
    }
    Ok(settings)
}

/// Whether a plugin has a usable device.
pub fn is_in_use(plugin: &PluginInfo) -> bool {
    plugin.devices.iter().any(|device| device.problem.is_none())
}

/// Whether a device of the plugin is in use and has this operation.
pub fn can(plugin: &PluginInfo, operation: Operation) -> bool {
    let usable = plugin.devices.iter().filter(|device| device.problem.is_none());
    usable.flat_map(|device| &device.capabilities).any(|it| it.operation == operation)
}

/// Whether a plugin is in use and carries host memory between processes. Those for GPUs do so only to set links up.
pub fn joins_processes(plugin: &PluginInfo) -> bool {
    !matches!(plugin.name.as_str(), "self" | "cuda_ipc" | "rocm_ipc") && can(plugin, Operation::FRAMES)
}
