//! `laneway perf allreduce`, and the other collectives. This process is rank 0, and starts the rest.

mod data;
mod measure;
mod ranks;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::value_parser;
use laneway_collectives::Group;
use laneway_measure::numbers::figure;
use serde_json::json;

use self::measure::{Figures, measure};
use self::ranks::Children;
use crate::output::{self, Usage};
use crate::perf::cpus::{self, Placement};
use crate::perf::kinds::Kinds;
use crate::perf::ports::LOOPBACK;
use crate::perf::report::note_debug_build;
use crate::{setup, size};

const MAX_RANKS: u32 = 1024;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Every rank waits for all
    Barrier(Options),
    /// Rank 0 sends a buffer to all
    #[command(alias = "bcast")]
    Broadcast(Options),
    /// Rank 0 gets the sum of all ranks' buffers
    Reduce(Options),
    /// Every rank gets the sum of all ranks' buffers
    #[command(aliases = ["all_reduce", "all-reduce"])]
    Allreduce(Options),
    /// Each rank gets one block of that sum
    #[command(aliases = ["reducescatter", "reduce-scatter"])]
    ReduceScatter(Options),
    /// Every rank gets a block from each
    #[command(aliases = ["all_gather", "all-gather"])]
    Allgather(Options),
    /// Every rank sends a different block to each
    #[command(aliases = ["alltoall", "all-to-all"])]
    AllToAll(Options),
    /// Rank 0 gets a block from each
    Gather(Options),
    /// Rank 0 sends a different block to each
    Scatter(Options),
}

#[derive(clap::Args)]
pub struct Options {
    /// How many processes to run on this host
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: u32,
    /// Be one of the ranks that srun, mpiexec or torchrun started, on any hosts
    #[arg(long, conflicts_with_all = ["ranks", "cpus"])]
    launched: bool,
    /// The bytes of f32 in the buffer, or in each of its blocks, such as 8, 64k or 8..1M
    #[arg(long, value_name = "N|A..B", default_value = "8,1k,64k,1M,16M", value_parser = size::parse_list)]
    size: size::Sizes,
    /// The buffers' memory, such as cuda; or that of even and then of odd ranks, as in cuda:0,cuda:1
    #[arg(long, value_name = "KIND[,KIND]", default_value = "host")]
    memory: Kinds,
    /// Use one buffer as both input and output
    #[arg(long)]
    in_place: bool,
    /// The plugins that may be used, such as mm, tcp or ^mm
    #[arg(long, value_name = "LIST", alias = "transports")]
    transport: Option<String>,
    /// How long to measure each size
    #[arg(long, value_name = "TIME", default_value = "150ms", value_parser = size::parse_time)]
    time: Duration,
    /// Measure this many iterations of each size, after a tenth as many to warm up
    #[arg(long, short = 'n', value_name = "N", conflicts_with = "time", value_parser = value_parser!(u64).range(1..1 << 48))]
    iterations: Option<u64>,
    /// The CPUs to pin the ranks to, in turn [default: the first free cores]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Verify the result of every iteration, not only of one. Each is then timed by itself, after a barrier
    #[arg(long)]
    check: bool,
    /// Print a JSON object for each size, one a line
    #[arg(long)]
    json: bool,
}

impl Command {
    fn parts(&self) -> (&'static str, &Options) {
        match self {
            Command::Barrier(options) => ("barrier", options),
            Command::Broadcast(options) => ("broadcast", options),
            Command::Reduce(options) => ("reduce", options),
            Command::Allreduce(options) => ("allreduce", options),
            Command::ReduceScatter(options) => ("reduce_scatter", options),
            Command::Allgather(options) => ("allgather", options),
            Command::AllToAll(options) => ("all_to_all", options),
            Command::Gather(options) => ("gather", options),
            Command::Scatter(options) => ("scatter", options),
        }
    }

    fn options(&self) -> &Options {
        self.parts().1
    }
}

pub fn run(command: &Command) -> Result<()> {
    let options = command.options();
    if let Some(size) = options.size.iter().find(|size| !size.is_multiple_of(size_of::<f32>())) {
        bail!(Usage(format!("--size: {size} bytes are not a whole number of f32")));
    }
    let mut settings = setup::with_transports(&setup::settings()?, options.transport.as_deref())?;
    if !options.launched {
        settings.set("devices", LOOPBACK)?;
    }
    let worker = laneway::open_with(settings)?.worker()?;
    if options.launched {
        return report(command, &Group::from_env(&worker)?);
    }
    let (placement, size) = (Placement::new(&options.cpus, true)?, options.ranks as usize);
    if let Some((address, rank)) = ranks::own_place() {
        cpus::pin(placement.of_rank(rank))?;
        return report(command, &Group::join(&worker, &address, rank, size)?);
    }
    let listener = worker.listen("127.0.0.1:0")?;
    let children = Children::start(listener.address(), size)?;
    cpus::pin(placement.of_rank(0))?;
    report(command, &Group::host(&worker, listener, size)?)?;
    worker.close()?;
    children.finish()
}

fn report(command: &Command, group: &Group) -> Result<()> {
    let ((name, options), is_first) = (command.parts(), group.rank() == 0);
    let is_table = is_first && !options.json;
    let columns = |[size, time, bandwidth]: [&str; 3], algorithm: &str| {
        output::line(format!("{size:>10} {time:>11} {bandwidth:>11}    {algorithm}").trim_end())
    };
    if is_first {
        note_debug_build();
    }
    if is_table {
        output::line(format_args!("{name} among {} ranks, on {} memory\n", group.size(), options.memory.0[0]))?;
        columns(["size", "each", "bandwidth"], "algorithm")?;
        columns(["", "µs", "GB/s"], "")?;
    }
    for &size in if matches!(command, Command::Barrier(_)) { &[0][..] } else { &options.size } {
        let Figures { iterations, seconds, algorithm } =
            measure(command, group, size).inspect_err(|error| group.abort(error))?;
        let each = seconds / iterations as f64;
        let (latency_us, bandwidth_gbs) = (each * 1e6, size as f64 / each / 1e9);
        if is_table {
            columns([&size::display(size as u64), &figure(latency_us), &figure(bandwidth_gbs)], &algorithm)?;
        } else if is_first {
            output::json(json!({
                "test": name,
                "size": size,
                "ranks": group.size(),
                "memory": options.memory.0[0].to_string(),
                "algorithm": algorithm,
                "latency_us": latency_us,
                "bandwidth_gbs": bandwidth_gbs,
                "iterations": iterations,
                "seconds": seconds,
            }))?;
        }
    }
    let when = if options.check { "in every iteration" } else { "once for each size" };
    if is_table { output::line(format_args!("\nData checked: every element on every rank, {when}.")) } else { Ok(()) }
}
