//! `laneway config --check`.

use std::path::Path;

use anyhow::{Result, bail};
use laneway::{Context, Settings};

use super::Listing;
use crate::output::{self, Usage, printable};
use crate::setup;

pub fn run(file: &Path, as_json: bool) -> Result<()> {
    let mut settings = Settings::default();
    settings.read_file(file).map_err(laneway::Error::from)?;

    // The settings in force only say where plugins are. They may be broken by this very file.
    let in_force = Settings::load().unwrap_or_default();
    let context = setup::open(&setup::with_plugins_of(settings.clone(), &in_force))?;
    let plain = setup::open(&setup::with_plugins_of(Settings::default(), context.settings()))?;
    for (plugin, before) in context.plugins().iter().zip(plain.plugins()) {
        // A plugin judges its own values as it looks for devices.
        let is_new = before.problem.is_none() && settings.transports().allows(&plugin.name);
        if let Some(problem) = plugin.problem.as_ref().filter(|_| is_new) {
            bail!(Usage(format!("{}: with this file, {} does not start: {problem}", file.display(), plugin.name)));
        }
    }
    settings.check_strictly(&names(&context)).map_err(laneway::Error::from)?;

    let (listing, warnings) = (Listing::new(&settings, &context).without_defaults(), warnings(&context)?);
    if as_json {
        let mut object = listing.object();
        object["warnings"] = warnings.into();
        return output::json(object);
    }
    listing.print()?;
    warnings.iter().for_each(|warning| output::note(format_args!("warning: {}", printable(warning))));
    let verdict = if warnings.is_empty() { "is valid" } else { "opens, but may not do here what it is meant to" };
    output::note(format_args!("{} {verdict}", printable(file.display())));
    Ok(())
}

/// What is no error in a context's settings, but is probably not meant.
pub fn warnings(context: &Context) -> Result<Vec<String>> {
    let (settings, plugins) = (context.settings(), context.plugins());
    let mut warnings = settings.check_plugins(&names(context)).map_err(laneway::Error::from)?;
    let folders = settings.plugin_path().iter().filter(|folder| !folder.is_dir());
    warnings.extend(folders.map(|folder| format!("{folder:?} is in plugin_path, but is no folder here")));

    let devices = || plugins.iter().flat_map(|plugin| &plugin.devices);
    let is_left_out = |problem: &str| problem.contains("`devices`");
    let matches_one = devices().any(|it| settings.devices().names(&it.name)) || settings.devices().allows("");
    if !matches_one && devices().any(|it| it.problem.as_deref().is_some_and(is_left_out)) {
        warnings.push(format!("devices ({}) matches no network device here", settings.devices()));
    }
    if !plugins.iter().any(setup::is_in_use) {
        warnings.push("no plugin that these settings allow has a usable device here".into());
    }
    Ok(warnings)
}

fn names(context: &Context) -> Vec<&str> {
    context.plugins().iter().map(|plugin| plugin.name.as_str()).collect()
}
