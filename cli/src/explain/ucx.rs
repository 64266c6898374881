//! The settings that a program has under `laneway run`.

use anyhow::Result;
use laneway::Settings;
use laneway_config::ucx::Config;

use crate::setup;

/// Laneway's settings over those that UCX's client with this prefix would read, and the names of UCX's that have an
/// effect. The prefix may be empty. Like [`setup::settings`], it starts logging.
pub fn settings(prefix: &str) -> Result<(Settings, Vec<String>)> {
    let own = setup::settings()?;
    let config = Config::read(Some(prefix), None).map_err(laneway::Error::from)?;
    let effective = config.entries().into_iter().filter(|entry| !entry.settings.is_empty());
    let mut names: Vec<_> = effective.map(|entry| entry.name).collect();
    if names.is_empty() {
        return Ok((own, names));
    }
    names.sort_unstable();
    Ok((setup::with_plugins_of(config.settings().map_err(laneway::Error::from)?, &own), names))
}
