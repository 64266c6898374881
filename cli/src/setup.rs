//! The settings with which the command opens the library.

use std::path::PathBuf;

use anyhow::Result;
use laneway::Settings;
use tracing_subscriber::filter::LevelFilter;

use crate::output::Usage;

/// Loads the operator's settings, adds the command's own plugin folders, and starts logging.
pub fn settings() -> Result<Settings> {
    let mut settings = Settings::load().map_err(laneway::Error::from)?;
    let level = settings.log().parse().unwrap_or(LevelFilter::WARN);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).log_internal_errors(false).init();

    // The setting is text with colons, so a folder whose name does not fit in it cannot be added.
    let as_text = |folder: &PathBuf| folder.to_str().filter(|text| !text.contains(':')).map(String::from);
    if let Some(mut path) = settings.plugin_path().iter().map(as_text).collect::<Option<Vec<_>>>() {
        path.extend(own_folders().iter().filter_map(as_text));
        settings.set("plugin_path", &path.join(":"))?;
    }
    Ok(settings)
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
