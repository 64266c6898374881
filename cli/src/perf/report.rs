//! The figures, as a table or as JSON.

use anyhow::Result;
use laneway::{Context, PluginInfo};
use laneway_measure::numbers::figure;
use serde_json::{Map, json};

use super::Options;
use super::cpus::{self, Placement};
use super::figures::Figures;
use super::job::{Side, Test};
use crate::output::{self, printable};
use crate::{info, size};

pub struct Report<'a> {
    options: &'a Options,
    tests: &'a [Test],
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, tests: &'a [Test]) -> Report<'a> {
        Report { options, tests }
    }

    /// Says what is measured, and between what.
    pub fn introduce(&self, placement: &Placement) -> Result<()> {
        let options = self.options;
        note_debug_build();
        if options.json {
            return Ok(());
        }
        let tests =
            self.tests.iter().map(|test| match options.window.map_or(test.default_window(), |it| it as usize) {
                _ if test.is_ping_pong() => test.to_string(),
                window if *test == Test::SglBw => format!("{test} (window {window}, {} pieces)", options.pieces),
                window => format!("{test} (window {window})"),
            });
        let threads = options.threads as usize;
        let [ours, theirs] = [Side::Leader, Side::Follower].map(|side| cpus::list(&placement.of(side, threads)));
        let mut text = tests.collect::<Vec<_>>().join(" and ");
        text += &match &options.connect {
            Some(address) => format!(" from CPU {ours} to {}", printable(address)),
            None => format!(" between two processes, on CPU {ours} and CPU {theirs}"),
        };
        if !options.memory.are_host() {
            text += &format!(", with {} and {} memory", options.memory.0[0], options.memory.0[1]);
        }
        if options.read {
            text += ", reading every byte";
        }
        if let Some(bytes) = options.rotate {
            text += &format!(", rotating through {} of buffers", size::display(bytes));
        }
        if threads > 1 {
            text += &format!(", {threads} threads each");
        }
        if options.sleep {
            text += ", sleeping when idle";
        } else if placement.is_crowded(Side::Leader, threads) {
            text += ", taking turns on a shared CPU";
        }
        output::line(text)
    }

    /// Starts a table, with the files that its plugins came from.
    pub fn head(&self, context: &Context, transports: Option<&str>) -> Result<()> {
        if self.options.json {
            return Ok(());
        }
        output::line("")?;
        let sources: Vec<_> = in_use(context).map(|it| [it.name.clone(), info::source(it)]).collect();
        if sources.is_empty() {
            output::line(printable(transports.unwrap_or("all")))?;
        }
        output::table(0, "<<", &sources)?;
        let time = if self.tests[0].is_ping_pong() { "latency" } else { "each" };
        columns(["size", time, "p99", "bandwidth", "rate"], "route")?;
        columns(["", "µs", "µs", "GB/s", "M msg/s"], "")
    }

    /// Prints one size. With two tests, latency is the first one's, and bandwidth and rate are the second's.
    pub fn row(&self, context: &Context, row: &[Figures]) -> Result<()> {
        if self.options.json {
            return row.iter().try_for_each(|figures| self.object(context, figures));
        }
        let (Some(first), Some(last)) = (row.first(), row.last()) else { return Ok(()) };
        let size = size::display(first.job.size as u64);
        let [latency, p99, bandwidth, rate] =
            [first.latency_us, first.p99_us, last.bandwidth_gbs, last.rate_mps].map(figure);
        columns([&size, &latency, &p99, &bandwidth, &rate], &printable(&last.route))
    }

    fn object(&self, context: &Context, figures: &Figures) -> Result<()> {
        let plugins: Map<_, _> = in_use(context).map(|it| (it.name.clone(), info::source(it).into())).collect();
        output::json(json!({
            "test": figures.job.test.to_string(),
            "size": figures.job.size,
            "memory": figures.job.memory.0.map(|class| class.to_string()),
            "route": figures.route,
            "latency_us": figures.latency_us,
            "p99_us": figures.p99_us,
            "bandwidth_gbs": figures.bandwidth_gbs,
            "rate_mps": figures.rate_mps,
            "iterations": figures.iterations,
            "seconds": figures.seconds,
            "window": figures.job.window,
            "threads": self.options.threads,
            "plugins": plugins,
        }))
    }

    pub fn conclude(&self) -> Result<()> {
        match (self.options.json, self.options.check) {
            (true, _) => Ok(()),
            (false, true) => output::line("\nData checked: every byte of every message."),
            (false, false) => output::line("\nData checked: the last message of every run. --check verifies them all."),
        }
    }
}

fn in_use(context: &Context) -> impl Iterator<Item = &PluginInfo> {
    context.plugins().iter().filter(|plugin| plugin.problem.is_none())
}

fn columns([size, latency, p99, bandwidth, rate]: [&str; 5], route: &str) -> Result<()> {
    output::line(format!("{size:>10} {latency:>11} {p99:>11} {bandwidth:>11} {rate:>11}    {route}").trim_end())
}

pub fn note_debug_build() {
    if cfg!(debug_assertions) {
        output::note("note: this is a debug build; for true figures, build with --release");
    }
}
