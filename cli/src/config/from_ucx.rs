//! `laneway config --from-ucx`.

use anyhow::Result;
use laneway::Context;
use laneway_config::ucx::{Config, Entry};
use serde_json::{Map, Value, json};

use super::Listing;
use crate::output::{self, printable};
use crate::setup;

pub fn run(prefix: Option<&str>, as_json: bool) -> Result<()> {
    let config = Config::read(prefix, None).map_err(laneway::Error::from)?;
    let settings = config.settings_alone().map_err(laneway::Error::from)?;
    let in_force = laneway::Settings::load().unwrap_or_default();
    let context = setup::open(&setup::with_plugins_of(settings.clone(), &in_force))?;

    let mut listing = Listing::new(&settings, &context).without_defaults();
    let mut missing = Vec::new();
    if let Some(transports) = listing.tables[0].1.iter_mut().find(|it| it.name == "transports") {
        (transports.value, missing) = installed(&transports.value, &context);
    }
    let entries = config.entries();
    if as_json {
        let mut object = listing.object();
        object["ucx"] = entries.iter().map(entry_object).collect();
        object["missing_plugins"] = missing.into();
        return output::json(object);
    }
    if entries.is_empty() {
        return output::line("# No UCX_* variable is set, and no ucx.conf in $HOME or $UCX_CONFIG_DIR sets one.");
    }
    entries.iter().try_for_each(|entry| output::line(format_args!("# {}", printable(entry))))?;
    if !missing.is_empty() {
        output::line(format_args!("# Left out of transports, as no plugin here has the name: {}", missing.join(", ")))?;
    }
    output::line("")?;
    listing.print()
}

/// A list of transports without the names that a Laneway file may not hold here, and those names.
fn installed(list: &str, context: &Context) -> (String, Vec<String>) {
    let is_here = |item: &&str| {
        let name = item.trim_start_matches('^');
        matches!(name, "all" | "*") || context.plugins().iter().any(|plugin| plugin.name == name)
    };
    let (kept, missing): (Vec<_>, Vec<_>) = list.split(',').partition(is_here);
    let allows_some = |items: &[&str]| items.iter().any(|item| !item.starts_with('^'));
    let list = if allows_some(&missing) && !allows_some(&kept) {
        "^all".into()
    } else if kept.is_empty() {
        "all".into()
    } else {
        kept.join(",")
    };
    (list, missing.iter().map(|item| item.trim_start_matches('^').into()).collect())
}

fn entry_object(entry: &Entry) -> Value {
    let settings: Map<_, _> =
        entry.settings.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    json!({ "name": entry.name, "value": entry.value, "origin": entry.origin, "settings": settings, "note": entry.note })
}
