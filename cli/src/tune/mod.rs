//! `laneway tune`. It leads the second process of `laneway perf` through each route of a lane, and `fit` turns the
//! times into costs.

mod fit;
mod lane;
mod verify;

use std::time::Duration;

use anyhow::{Result, ensure};
use laneway::{Context, Settings};
use laneway_config::Cost;
use serde_json::json;

use self::lane::Lane;
use crate::output::{self, printable};
use crate::perf::job::Side;
use crate::perf::leader::Leader;
use crate::perf::ports::LOOPBACK;
use crate::{config, explain, setup, size};

#[derive(clap::Args)]
#[command(after_help = "\
To put the costs in force, append them to the settings of each host:
  laneway tune >> ~/.config/laneway/laneway.toml")]
pub struct Options {
    /// Measure the one lane that these plugins give, such as tcp [default: each lane within this host]
    #[arg(long, value_name = "LIST", alias = "transports")]
    transport: Option<String>,
    /// Measure the lane to a host that runs `laneway perf --listen`
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Write no costs, but compare the automatic route with every forced one, at each threshold
    #[arg(long)]
    verify: bool,
    /// Write the costs even if the host is busy or the times are unsteady
    #[arg(long)]
    force: bool,
    /// How long to measure each route at each size, in each round
    #[arg(long, value_name = "TIME", default_value = "6ms", value_parser = size::parse_time)]
    time: Duration,
    /// How often to measure everything, in turns. The median counts
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The CPUs to pin this side and the other to [default: the first free cores]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let mut settings = setup::with_transports(&setup::settings()?, options.transport.as_deref())?;
    if options.connect.is_none() {
        settings.set("devices", LOOPBACK)?;
    }
    let lists = transport_lists(options, &laneway::open_with(settings.clone())?);
    ensure!(!lists.is_empty(), "no transport here reaches another process; `laneway info` says why");
    Leader::with(options.connect.as_deref(), &options.cpus, |leader| {
        let doubts = doubts(leader);
        doubts.iter().for_each(|doubt| output::note(format_args!("warning: {doubt}")));
        let lanes =
            lists.iter().map(|list| Lane::find(leader, options, &settings, list)).collect::<Result<Vec<_>>>()?;
        if options.verify {
            return verify::run(&lanes, options);
        }
        let mut costs = Vec::new();
        for lane in &lanes {
            let found = fit::costs(lane)?;
            let route = |row: &laneway::Threshold| row.route.clone().unwrap_or("none".into());
            for row in explain::between_workers(&with_costs(&lane.settings, &found)?)?.thresholds {
                output::note(format_args!(
                    "{:<24} {}",
                    size::display_range(row.first, row.last),
                    printable(route(&row))
                ));
            }
            costs.extend(found);
        }
        print(&costs, &doubts, options)
    })
}

/// The `transports` that give each lane to measure.
fn transport_lists(options: &Options, context: &Context) -> Vec<String> {
    if options.transport.is_some() || options.connect.is_some() {
        return vec![context.settings().transports().to_string()];
    }
    context.plugins().iter().filter(|it| setup::joins_processes(it)).map(|plugin| plugin.name.clone()).collect()
}

/// Why the figures may not be this machine's.
fn doubts(leader: &Leader) -> Vec<&'static str> {
    let doubts = [
        (cfg!(debug_assertions), "this is a debug build, which is far slower; build with --release"),
        (
            leader.placement.is_crowded(Side::Leader, 1),
            "the two processes share a CPU, which is far slower; give them two",
        ),
    ];
    doubts.into_iter().filter_map(|(holds, doubt)| holds.then_some(doubt)).collect()
}

fn with_costs(settings: &Settings, costs: &[Cost]) -> Result<Settings> {
    let mut settings = settings.clone();
    for cost in costs {
        settings.add_cost(cost.clone())?;
    }
    Ok(settings)
}

/// The text starts with a line end, so that it can be appended to a file that lacks its last.
fn print(costs: &[Cost], doubts: &[&str], options: &Options) -> Result<()> {
    if options.json {
        return output::json(
            json!({ "costs": costs.iter().map(config::cost_object).collect::<Vec<_>>(), "warnings": doubts }),
        );
    }
    let peer = options.connect.as_ref().map_or("within one host".into(), |it| format!("against {}", printable(it)));
    output::line(format_args!("\n# Measured by laneway tune {}, {peer}.", env!("CARGO_PKG_VERSION")))?;
    doubts.iter().try_for_each(|doubt| output::line(format_args!("# Warning: {doubt}.")))?;
    costs.iter().try_for_each(|cost| output::line(format_args!("\n{}", cost.to_string().trim_end())))
}
