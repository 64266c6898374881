//! `laneway perf`. The `leader` goes through a `plan`, and gives orders over a `channel` to the `follower`: a child
//! process, or the command on another host. Each holds a `session`, and both play their halves of the same `round`.

pub mod channel;
pub mod cpus;
pub mod figures;
pub mod follower;
pub mod job;
pub mod kinds;
pub mod leader;
pub mod lines;
mod loops;
pub mod memory;
mod messages;
mod mistakes;
pub mod network;
pub mod pattern;
mod plan;
pub mod ports;
mod remote;
pub mod report;
mod round;
pub mod session;
mod stopwatch;

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

use self::channel::Channel;
use self::cpus::Placement;
use self::job::{MAX_PIECES, MAX_THREADS, MAX_WINDOW, Test};
use self::kinds::Kinds;
use self::leader::Leader;
use self::mistakes::{CollectiveFlags, TestName};
use self::plan::Plan;
use self::ports::Ports;
use crate::{setup, size};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(subcommand_value_name = "COLLECTIVE", subcommand_help_heading = "Collectives")]
pub struct Options {
    #[command(subcommand)]
    collective: Option<crate::collective::Command>,
    /// The test [default: tag_lat and tag_bw, over mm and then tcp]
    #[arg(value_parser = TestName)]
    test: Option<Test>,
    /// The plugins that may be used, such as mm, tcp or ^mm
    #[arg(long, value_name = "LIST", alias = "transports")]
    transport: Option<String>,
    /// On one host, the RDMA port for both sides, or this side's and then the other's [default: the first usable]
    #[arg(long, value_name = "PORT[,PORT]", conflicts_with_all = ["listen", "connect"])]
    device: Option<Ports>,
    /// The buffers' memory, such as cuda or cuda:1; or this side's and then the other's, as in host,cuda
    #[arg(long, value_name = "KIND[,KIND]", default_value = "host")]
    memory: Kinds,
    /// Sizes such as 8, 64k or 1MiB, with commas between them; a range such as 8..1M doubles
    #[arg(long, value_name = "N|A..B", value_parser = size::parse_list)]
    size: Option<size::Sizes>,
    /// The most operations under way at once [default: ucx_perftest's, 32 for tag_bw]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_WINDOW as i64))]
    window: Option<u32>,
    /// How many pieces each buffer of sgl_bw has
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_PIECES as i64))]
    pieces: u32,
    /// How long to measure each size
    #[arg(long, value_name = "TIME", default_value = "150ms", value_parser = size::parse_time)]
    time: Duration,
    /// Measure this many iterations of each size on each thread, after a tenth as many to warm up
    #[arg(long, short = 'n', value_name = "N", conflicts_with = "time", value_parser = value_parser!(u64).range(1..1 << 48))]
    iterations: Option<u64>,
    /// Threads in each process, each with its own worker
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_THREADS as i64))]
    threads: u32,
    /// The CPUs to pin to: the first half for this side, the rest for the other [default: the first free cores]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Sleep on the worker's descriptor whenever there is nothing to do, instead of spinning
    #[arg(long)]
    sleep: bool,
    /// Verify every byte of every message, not only of the last
    #[arg(long)]
    check: bool,
    /// Read every byte of each message as it arrives, on the clock, as an application would
    #[arg(long)]
    read: bool,
    /// Give messages their buffers in turn from this much memory, such as 256M to outgrow the caches
    #[arg(long, value_name = "SIZE", conflicts_with = "check", value_parser = laneway_config::forms::size)]
    rotate: Option<u64>,
    /// Print a JSON object for each test and size, one a line
    #[arg(long)]
    json: bool,
    /// Serve one run for another host, on an address such as 0.0.0.0:7477. That host picks the test
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against the host that listens on this address
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Be the second process, with the channel on standard input, and these for the setting `devices`.
    #[arg(long, hide = true)]
    follow: Option<String>,
    /// Have the second process read UCX's settings, as the client with this prefix does.
    #[arg(long, hide = true, requires = "follow")]
    follow_ucx: Option<String>,
    #[command(flatten)]
    misplaced: CollectiveFlags,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(collective) = &options.collective {
        return crate::collective::run(collective);
    }
    options.misplaced.refuse()?;
    let mut settings = match &options.follow_ucx {
        Some(prefix) => crate::explain::ucx::settings(prefix)?.0,
        None => setup::settings()?,
    };
    let transports = options.transport.as_deref();
    if let Some(devices) = &options.follow {
        settings.set("devices", devices)?;
        let placement = Placement::new(&options.cpus, true)?;
        return follower::follow(&Channel::to_parent()?, &settings, transports, &placement);
    }
    if let Some(address) = &options.listen {
        let placement = Placement::new(&options.cpus, false)?;
        laneway::open_with(setup::with_transports(&settings, transports)?)?;
        let channel = Channel::over_network(network::accept(network::listen(address)?, None)?)?;
        return follower::follow(&channel, &settings, transports, &placement);
    }
    if options.connect.is_some() {
        let plan = Plan::new(options, &settings)?;
        return Leader::with(options.connect.as_deref(), &options.cpus, |leader| plan.lead(leader));
    }
    let [ours, theirs] = ports::devices(&setup::with_transports(&settings, transports)?, options.device.as_ref())?;
    settings.set("devices", &ours)?;
    let plan = Plan::new(options, &settings)?;
    Leader::with_child(&theirs, &options.cpus, |leader| plan.lead(leader))
}
