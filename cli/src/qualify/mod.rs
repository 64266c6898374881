//! `laneway qualify`. Each side takes an `inventory` of its plugins and runs their `conformance`. Then the `lead`ing side
//! holds each `trial`, in which a `child` at each side does the `steps` as `perf`'s leader and follower. Their parents,
//! which run no plugin's code, pass on what they say over one `link`. So a crash or a hang ends only its trial.

mod child;
mod conformance;
mod host;
mod inventory;
mod lead;
mod link;
mod report;
mod serve;
mod steps;
mod trial;

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use laneway::Settings;

use self::inventory::Inventory;
use self::link::Link;
use self::report::Report;
use crate::perf::network;
use crate::perf::ports::Ports;
use crate::{output, setup, size};

#[derive(clap::Args)]
pub struct Options {
    /// Serve one run for another host, on an address such as 0.0.0.0:7477. That host writes the report
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "json"])]
    listen: Option<String>,
    /// Qualify against the host that listens on this address [default: a second process on this host]
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// The plugins to qualify, such as a,b or ^c
    #[arg(long, value_name = "LIST", default_value = "all", alias = "transports")]
    transport: String,
    /// On one host, the RDMA port for both sides, or this side's and then the other's [default: the first usable]
    #[arg(long, value_name = "PORT[,PORT]", conflicts_with_all = ["listen", "connect"])]
    device: Option<Ports>,
    /// Run a few cases of conformance, move fewer bytes, and shorten the keepalive for the kill
    #[arg(long)]
    quick: bool,
    /// How long each check may take
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = size::parse_time)]
    timeout: Duration,
    /// How long to stay with the other side in all, the wait for it included
    #[arg(long, value_name = "TIME", default_value = "60m", value_parser = size::parse_time)]
    limit: Duration,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Be a child with this task, and with the parent on standard input.
    #[arg(long, hide = true)]
    task: Option<String>,
}

/// What one side works from.
#[derive(Clone, Copy)]
struct Side<'a> {
    options: &'a Options,
    settings: &'a Settings,
    inventory: &'a Inventory,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(task) = &options.task {
        return child::run(serde_json::from_str(task)?);
    }
    let (settings, end) = (setup::settings()?, Instant::now() + options.limit);
    let chosen = setup::with_transports(&settings, Some(&options.transport))?;
    let listener = options.listen.as_deref().map(network::listen).transpose()?;
    let inventory = Inventory::take(options, &settings, chosen.transports())?;
    let side = Side { options, settings: &settings, inventory: &inventory };
    let report = match (listener, &options.connect) {
        (Some(listener), _) => return listen(side, listener, end),
        (_, Some(address)) => {
            lead::lead(side, Link::open(network::connect(address, "qualify")?, options.timeout, end)?)
        }
        _ => on_this_host(side, end),
    }?;
    report.print(options.json)?;
    report.conclude()
}

fn listen(side: Side, listener: TcpListener, end: Instant) -> Result<()> {
    let (link, findings) = std::thread::scope(|scope| {
        // This runs once, whether or not anybody comes: a visitor has no say in it.
        let conformance = std::thread::Builder::new().spawn_scoped(scope, || conformance::run(side))?;
        let socket = network::accept(listener, Some(end.saturating_duration_since(Instant::now())))?;
        let link = Link::open(socket, side.options.timeout, end)?;
        anyhow::Ok((link, conformance.join().ok().context("a thread panicked")??))
    })?;
    let has_passed = serve::serve(side, link, &findings)?;
    let is_sound = findings.iter().all(|(_, checks)| !checks.iter().any(report::Check::has_failed));
    ensure!(has_passed && is_sound, "not qualified; the other host has the report");
    output::line("Qualified. The other host has the report.")
}

fn on_this_host(side: Side, end: Instant) -> Result<Report> {
    let (ours, theirs) = UnixStream::pair().context("cannot make a socket pair")?;
    let timeout = side.options.timeout;
    std::thread::scope(|scope| {
        // If this half fails, the other loses its link, and says so in the report.
        let serve = move || serve::serve(side, Link::open(theirs, timeout, end)?, &[]);
        std::thread::Builder::new().spawn_scoped(scope, serve)?;
        lead::lead(side, Link::open(ours, timeout, end)?)
    })
}
