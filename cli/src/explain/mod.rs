//! `laneway explain`.

mod plot;
pub mod ucx;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use clap::builder::TypedValueParser;
use laneway::{Access, Class, Context, Explanation, Measurement, Settings, Threshold};
use serde_json::{Value, json};

use crate::map::{self, Place};
use crate::output::{self, printable};
use crate::perf::channel::Channel;
use crate::perf::cpus::Placement;
use crate::perf::job::{Job, Test};
use crate::perf::kinds::Kinds;
use crate::perf::leader::{Leader, Length};
use crate::perf::ports::LOOPBACK;
use crate::perf::session::Setup;
use crate::{setup, size};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// The sizes that `--measure` sends, as powers of two, and how many of each: enough for the trials to end.
const MEASURED_SIZES: std::ops::RangeInclusive<u32> = 15..=19;
const MEASURED_MESSAGES: u64 = 2048;

#[derive(clap::Args)]
pub struct Options {
    /// The plugins that may be used, such as mm, tcp or ^mm
    #[arg(long, value_name = "LIST", alias = "transports")]
    transport: Option<String>,
    /// The buffers' memory, such as cuda or cuda:1; or the sender's and then the receiver's, as in host,cuda
    #[arg(long, value_name = "KIND[,KIND]", default_value = "host")]
    memory: Kinds,
    /// First run this test of `laneway perf` at several sizes, and show what its routes cost [default: tag_lat]
    #[arg(long, value_name = "TEST", num_args = 0..=1, default_missing_value = "tag_lat", conflicts_with = "memory")]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(["tag_lat", "tag_bw", "tag_bibw"])
        .try_map(|name| Test::from_str(&name, false)))]
    measure: Option<Test>,
    /// Ignore UCX_* variables and ucx.conf, as a program on Laneway's own API does
    #[arg(long)]
    native: bool,
    /// Read UCX's settings as the client with this prefix does, such as MPI
    #[arg(long, value_name = "NAME", conflicts_with = "native")]
    prefix: Option<String>,
    /// Also draw each route's cost by size in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let prefix = (!options.native).then(|| options.prefix.as_deref().unwrap_or_default());
    let (settings, from_ucx) = prefix.map_or_else(|| Ok((setup::settings()?, Vec::new())), ucx::settings)?;
    let mut settings = setup::with_transports(&settings, options.transport.as_deref())?;
    let allowed = settings.devices().clone();
    if allowed.to_string() == "all" {
        settings.set("devices", LOOPBACK)?;
    }
    let context = laneway::open_with(settings.clone())?;
    let [source, destination] = options.memory.0.map(|kind| class_of(&context, kind));
    let (source, destination) = (source?, destination?);
    let mut explanation = match options.measure {
        Some(test) => measure(&settings, options.transport.clone(), prefix, test)?,
        None => explain(&context, source, destination)?,
    };
    if !from_ucx.is_empty() {
        let names = from_ucx.join(", ");
        explanation
            .notes
            .push(format!("this counts {names}, as `laneway run` does; --native leaves UCX's settings out"));
    }
    let title = &format!("From {source} memory to {destination} memory, between two workers on this host");
    if let Some(file) = &options.svg {
        std::fs::write(file, plot::draw(&explanation, title)).with_context(|| format!("cannot write {file:?}"))?;
    }
    let places = map::places(&context, &allowed);
    if options.json { output::json(object(&explanation, &places)) } else { print(&explanation, &places, title) }
}

/// Routes depend on what the driver says of an allocation, such as whether it can be exported.
fn class_of(context: &Context, kind: Class) -> Result<Class> {
    if kind.is_host() {
        return Ok(kind);
    }
    let region = context.allocate_on(kind, 1, Access::ALL);
    let advice = || format!("--memory: there is no {kind} memory here; `laneway info` lists the memory engines");
    Ok(context.class_of(region.with_context(advice)?.as_ptr()))
}

/// The table for host memory with these settings.
pub fn between_workers(settings: &Settings) -> Result<Explanation> {
    explain(&laneway::open_with(settings.clone())?, Class::HOST, Class::HOST)
}

/// Connects two workers, since only trying shows which lanes come up.
fn explain(context: &Context, source: Class, destination: Class) -> Result<Explanation> {
    let (ours, theirs) = (context.worker()?, context.worker()?);
    let endpoint = ours.connect(&theirs.address())?;
    let (connected, start) = (endpoint.connected(), Instant::now());
    while !connected.is_done() {
        ensure!(
            start.elapsed() < CONNECT_LIMIT,
            "two workers of this process did not connect within {CONNECT_LIMIT:?}"
        );
        theirs.progress();
        ours.wait(Some(Duration::ZERO));
    }
    connected.wait().map_err(laneway::Error::from)?;
    let explanation = endpoint.explain(source, destination)?;
    endpoint.abort();
    Ok(explanation)
}

/// The table between two processes, once they have run a test. Given a prefix, the second reads UCX's settings too.
fn measure(settings: &Settings, transports: Option<String>, prefix: Option<&str>, test: Test) -> Result<Explanation> {
    let setup = Setup { transports, threads: 1, sleep: false, forced: None };
    let placement = Placement::new(&[], true)?;
    let channel = Channel::to_child(LOOPBACK, prefix.map(|prefix| format!("--follow-ucx={prefix}")))?;
    Leader::over(channel, placement, |leader| {
        leader.session(settings, &setup, |session| {
            for power in MEASURED_SIZES {
                leader.measure(session, Job::plain(test, 1 << power), Length::Iterations(MEASURED_MESSAGES))?;
            }
            session.explain()
        })
    })
}

fn print(explanation: &Explanation, places: &[Place], title: &str) -> Result<()> {
    output::line(title)?;
    output::line(format_args!("Control lane: {}\n", printable(&explanation.control_lane)))?;
    let head = ["sizes", "route", "fixed cost", "bandwidth"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(explanation.thresholds.iter().map(row)).collect();
    output::table(2, "<<>>", &rows)?;
    if !explanation.measured.is_empty() {
        output::line("\nMeasured, from one send to the next")?;
        let head = ["size", "route", "claimed", "measured", ""].map(String::from);
        let rows: Vec<_> = [head].into_iter().chain(explanation.measured.iter().map(measured_row)).collect();
        output::table(2, "><>><", &rows)?;
    }
    if !places.is_empty() {
        output::line("\nNearest adapters")?;
        output::table(2, "<<<", &Vec::from_iter(places.iter().map(Place::row)))?;
    }
    if !explanation.rejected.is_empty() {
        output::line("\nRejected")?;
        let rows: Vec<_> = explanation.rejected.iter().map(|it| [it.candidate.clone(), it.reason.clone()]).collect();
        output::table(2, "<<", &rows)?;
    }
    explanation.notes.iter().try_for_each(|note| output::line(format_args!("\nNote: {}", printable(note))))
}

fn row(it: &Threshold) -> [String; 4] {
    let sizes = size::display_range(it.first, it.last);
    match &it.route {
        Some(route) => {
            [sizes, route.clone(), format!("{:.0} ns", it.fixed_ns), format!("{:.1} GB/s", it.bandwidth_gbs)]
        }
        None => [sizes, "none".into(), String::new(), String::new()],
    }
}

fn measured_row(it: &Measurement) -> [String; 5] {
    let [claimed, measured] = [it.claimed_ns, it.measured_ns].map(|time| format!("{time:.0} ns"));
    [size::display(it.size), it.route.clone(), claimed, measured, if it.is_chosen { "chosen" } else { "" }.into()]
}

fn object(explanation: &Explanation, places: &[Place]) -> Value {
    let row = |it: &Threshold| {
        json!({
            "first": it.first,
            "last": size::bound(it.last),
            "route": it.route,
            "fixed_ns": it.fixed_ns,
            "bandwidth_gbs": it.bandwidth_gbs,
        })
    };
    let measured = explanation.measured.iter().map(|it| {
        json!({
            "first": it.first,
            "last": size::bound(it.last),
            "route": it.route,
            "size": it.size,
            "claimed_ns": it.claimed_ns,
            "measured_ns": it.measured_ns,
            "is_chosen": it.is_chosen,
        })
    });
    let rejected = explanation.rejected.iter().map(|it| json!({ "candidate": it.candidate, "reason": it.reason }));
    json!({
        "control_lane": explanation.control_lane,
        "thresholds": explanation.thresholds.iter().map(row).collect::<Vec<_>>(),
        "routes": explanation.routes.iter().map(row).collect::<Vec<_>>(),
        "rejected": rejected.collect::<Vec<_>>(),
        "notes": explanation.notes,
        "nearest": places,
        "measured": measured.collect::<Vec<_>>(),
    })
}
