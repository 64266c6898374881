//! Runs Laneway and `ucx_perftest` in turn on the same cores, and prints how they compare.

mod allreduce;
mod contenders;
mod line;
mod matching;
mod osu;
mod pairs;
mod process;
mod report;
mod rows;
mod tools;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};

use crate::contenders::Contenders;
use crate::rows::Set;

/// Compare Laneway with UCX, in alternating pairs of runs on the same two cores.
#[derive(Parser)]
struct Options {
    /// The sets of rows to run
    #[arg(default_value = "headline")]
    sets: Vec<Set>,
    /// Only rows whose name has a word that starts with each of these, such as "mm tag_lat". Repeat it for more rows
    #[arg(long, value_name = "WORDS")]
    filter: Vec<String>,
    /// Sizes in bytes for the sweeps, in place of every fourth power of two
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = value_parser!(u64).range(1..))]
    sizes: Vec<u64>,
    /// Pairs of runs to keep for each row
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = value_parser!(u16).range(1..))]
    pairs: u16,
    /// Milliseconds that each run measures
    #[arg(long, value_name = "MS", default_value_t = 150, value_parser = value_parser!(u64).range(1..=10_000))]
    time: u64,
    /// The sender's and the receiver's CPU, then two more for the rows with threads [default: the first free cores]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Where UCX 1.22 is installed [default: $UCX_PREFIX, or else it is installed in target/ucx]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Where Open MPI 5 is installed, with UCC, for allreduce [default: it is installed in target/openmpi]
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// The ranks in allreduce, each on a CPU of its own
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(2..))]
    ranks: u16,
    /// The command to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    laneway: Option<PathBuf>,
    /// A variable for both sides. Those that start with UCX_ or LANEWAY_ are otherwise removed
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Print a JSON object for each row, one a line
    #[arg(long)]
    json: bool,
    /// Print the rows' names, and run nothing
    #[arg(long)]
    list: bool,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if options.sets.contains(&Set::Allreduce) {
        ensure!(options.sets.len() == 1 && !options.list, "allreduce runs by itself, with a row for each of --sizes");
        return allreduce::run(options);
    }
    let is_wanted = |name: &str| rows::passes(name, &options.filter);
    let rows = options.sets.iter().flat_map(|set| set.rows(&options.sizes));
    let rows: Vec<_> = rows.filter(|row| is_wanted(&row.name())).collect();
    let cases = matching::cases().filter(|case| options.sets.contains(&Set::Matching) && is_wanted(&case.join(" ")));
    let cases: Vec<_> = cases.collect();
    ensure!(!rows.is_empty() || !cases.is_empty(), "no row passes the filter; --list shows the rows of a set");
    if options.list {
        let mut names = rows.iter().map(|row| row.name()).chain(cases.iter().map(|case| case.join(" ")));
        return names.try_for_each(report::line);
    }
    if !cases.is_empty() {
        matching::run(&cases, options.json)?;
    }
    if rows.is_empty() {
        return Ok(());
    }
    let cpus = line::choose_cpus(&options.cpus)?;
    let (laneway, ucx) = (tools::laneway(options.laneway.as_deref())?, tools::ucx(options.ucx.as_deref())?);
    let clients = tools::clients(rows.iter().any(rows::Row::is_osu))?;
    let contenders = Contenders { laneway, ucx, clients, cpus, variables: options.env.clone() };
    if let Err(cause) = process::leave_network() {
        eprintln!("warning: no network namespace ({cause:#}), so ucx_perftest listens on every interface as it starts");
    }
    if !options.json {
        report::head(&contenders)?;
    }
    let mut failures = 0;
    for row in &rows {
        let outcome = pairs::compare(&contenders, row, options.pairs.into(), Duration::from_millis(options.time));
        failures += usize::from(outcome.is_err());
        if options.json { report::object(row, &outcome) } else { report::row(row, &outcome) }?;
    }
    ensure!(failures == 0, "{failures} of {} rows did not run", rows.len());
    Ok(())
}
