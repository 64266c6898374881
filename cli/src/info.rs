//! `laneway info`.

use anyhow::Result;
use laneway::{Capability, DeviceInfo, PluginInfo};
use serde_json::{Value, json};

use crate::output::{self, printable};
use crate::{setup, size};

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let context = laneway::open_with(setup::settings()?)?;
    let (version, path) = (env!("CARGO_PKG_VERSION"), context.settings().plugin_path());
    if options.json {
        let path: Vec<_> = path.iter().map(|folder| folder.to_string_lossy()).collect();
        let plugins: Vec<_> = context.plugins().iter().map(plugin_object).collect();
        return output::json(json!({ "version": version, "plugin_path": path, "plugins": plugins }));
    }
    output::line(format_args!("Laneway {version}"))?;
    for plugin in context.plugins() {
        output::line(format_args!("\n{}   {}", printable(&plugin.name), printable(source(plugin))))?;
        if let Some(problem) = &plugin.problem {
            output::line(format_args!("  unusable: {}", printable(problem)))?;
        }
        plugin.devices.iter().try_for_each(print_device)?;
    }
    Ok(())
}

/// A plugin's file, or that it is built in.
pub fn source(plugin: &PluginInfo) -> String {
    plugin.file.as_ref().map_or("built in".into(), |file| file.display().to_string())
}

fn print_device(device: &DeviceInfo) -> Result<()> {
    if let Some(problem) = &device.problem {
        return output::line(format_args!("  device {}, unusable: {}", printable(&device.name), printable(problem)));
    }
    output::line(format_args!("  device {}", printable(&device.name)))?;
    let head = ["operation", "memory", "sizes", "list", "latency", "overhead", "bandwidth", ""].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(device.capabilities.iter().map(capability_row)).collect();
    output::table(4, "<<<>>>><", &rows)
}

fn capability_row(it: &Capability) -> [String; 8] {
    let needs = [
        (it.flags & Capability::REGISTERED != 0).then(|| "registered memory".into()),
        (it.alignment > 1).then(|| format!("aligned to {}", it.alignment)),
    ];
    [
        it.operation.name().into(),
        format!("{} to {}", it.source, it.destination),
        size::display_range(it.min_size, it.max_size),
        it.max_list.to_string(),
        format!("{:.0} ns", it.latency_ns),
        format!("{:.0} ns", it.overhead_ns),
        format!("{:.1} GB/s", it.bandwidth_gbs),
        needs.into_iter().flatten().collect::<Vec<_>>().join(", "),
    ]
}

fn plugin_object(plugin: &PluginInfo) -> Value {
    let devices = plugin.devices.iter().map(|device| {
        let capabilities: Vec<_> = device.capabilities.iter().map(capability_object).collect();
        json!({ "name": device.name, "problem": device.problem, "capabilities": capabilities })
    });
    json!({ "name": plugin.name, "file": source(plugin), "problem": plugin.problem, "devices": devices.collect::<Vec<_>>() })
}

fn capability_object(it: &Capability) -> Value {
    json!({
        "operation": it.operation.name(),
        "source": it.source.to_string(),
        "destination": it.destination.to_string(),
        "min_size": it.min_size,
        "max_size": size::bound(it.max_size),
        "alignment": it.alignment,
        "max_list": it.max_list,
        "needs_registration": it.flags & Capability::REGISTERED != 0,
        "latency_ns": it.latency_ns,
        "overhead_ns": it.overhead_ns,
        "bandwidth_gbs": it.bandwidth_gbs,
    })
}
