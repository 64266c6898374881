//! `laneway config`.

mod check;
mod from_ucx;
mod reference;

use std::path::PathBuf;

use anyhow::Result;
use laneway::{Context, SettingInfo, Settings};
use laneway_config::Cost;
use serde_json::{Value, json};

pub use self::check::warnings;
use crate::output::{self, printable};
use crate::setup;

#[derive(clap::Args)]
pub struct Options {
    /// Check a file by itself, and print what it sets
    #[arg(long, value_name = "FILE", group = "mode")]
    check: Option<PathBuf>,
    /// Print UCX_* variables and ucx.conf as a Laneway file
    #[arg(long, group = "mode")]
    from_ucx: bool,
    /// Read UCX's settings as the client with this prefix does, such as MPI
    #[arg(long, value_name = "NAME", requires = "from_ucx")]
    prefix: Option<String>,
    /// Print the reference page of the settings, in Markdown
    #[arg(long, group = "mode", conflicts_with = "json")]
    reference: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    match &options.check {
        Some(file) => check::run(file, options.json),
        None if options.from_ucx => from_ucx::run(options.prefix.as_deref(), options.json),
        None if options.reference => reference::run(),
        None => {
            let settings = setup::operators_settings()?;
            let listing = Listing::new(&settings, &setup::open(&settings)?);
            if options.json { output::json(listing.object()) } else { listing.print() }
        }
    }
}

/// A line for each setting that differs from its default, and for each cost. A secret's line hides its value.
pub fn changed(settings: &Settings, context: &Context) -> Vec<String> {
    let Listing { tables, costs } = Listing::new(settings, context);
    let lines = tables.iter().flat_map(|(plugin, settings)| {
        let changed = settings.iter().filter(|it| it.value != it.default);
        changed.map(move |it| format!("{} = {}", full_name(plugin.as_deref(), it), it.value))
    });
    lines.chain(costs.iter().map(|cost| cost.to_string().trim_end().replace('\n', " "))).collect()
}

fn full_name(plugin: Option<&str>, setting: &SettingInfo) -> String {
    plugin.map_or(setting.name.clone(), |plugin| format!("{plugin}.{}", setting.name))
}

/// Settings as a file holds them.
struct Listing {
    /// The core's, whose table has no name, and then each plugin's.
    tables: Vec<(Option<String>, Vec<SettingInfo>)>,
    costs: Vec<Cost>,
}

impl Listing {
    /// The context's own settings have the command's folders on their plugin path, so it gives only the plugins'.
    fn new(settings: &Settings, context: &Context) -> Listing {
        let plugins = context.plugins().iter().map(|plugin| (Some(plugin.name.clone()), plugin.settings.clone()));
        let tables = [(None, settings.describe())].into_iter().chain(plugins).collect();
        Listing { tables, costs: settings.costs().to_vec() }
    }

    fn without_defaults(mut self) -> Listing {
        self.tables.iter_mut().for_each(|(_, settings)| settings.retain(|it| it.origin.is_some()));
        self
    }

    fn print(&self) -> Result<()> {
        for (plugin, settings) in self.tables.iter().filter(|(_, settings)| !settings.is_empty()) {
            if let Some(plugin) = plugin {
                output::line(format_args!("\n[{}]", printable(plugin)))?;
            }
            for setting in settings {
                let origin = printable(setting.origin.as_deref().unwrap_or("default"));
                output::line(format_args!("{:<40} # {origin}", setting.to_string()))?;
            }
        }
        self.costs.iter().try_for_each(|cost| {
            output::line(format_args!("\n# {}\n{}", printable(cost.origin()), cost.to_string().trim_end()))
        })
    }

    fn object(&self) -> Value {
        let settings = self.tables.iter().flat_map(|(plugin, settings)| {
            settings.iter().map(move |it| {
                let name = full_name(plugin.as_deref(), it);
                json!({ "name": name, "value": it.value, "default": it.default, "origin": it.origin })
            })
        });
        json!({ "settings": settings.collect::<Vec<_>>(), "costs": self.costs.iter().map(cost_object).collect::<Vec<_>>() })
    }
}

pub fn cost_object(cost: &Cost) -> Value {
    json!({
        "plugin": cost.plugin,
        "device": cost.device.to_string(),
        "operation": cost.operation,
        "source": cost.source,
        "destination": cost.destination,
        "latency_ns": cost.latency_ns,
        "overhead_ns": cost.overhead_ns,
        "bandwidth_gbs": cost.bandwidth_gbs,
        "eager_limit": cost.eager_limit,
        "origin": cost.origin(),
    })
}
