//! Runs Laneway and its peers in turn on the same cores, and prints how they compare.

mod contenders;
mod drivers;
mod kv;
mod line;
mod matching;
mod mpi;
mod osu;
mod pairs;
mod perftest;
mod process;
mod publish;
mod records;
mod report;
mod rows;
mod sets;
mod tools;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, value_parser};

use crate::contenders::Contenders;
use crate::pairs::Contest;
use crate::records::Record;
use crate::rows::{Contender, Row};
use crate::sets::Set;

/// Compare Laneway with its peers, in pairs of runs on the same cores.
#[derive(Parser)]
struct Options {
    /// The sets of rows to run
    #[arg(default_value = "headline")]
    sets: Vec<Set>,
    /// Only where the row or the rival has a word that starts with each of these, such as "mm tag_lat ucx". Repeat it for more
    #[arg(long, value_name = "WORDS")]
    filter: Vec<String>,
    /// Sizes in bytes for the sweeps, and for realistic, parallel, allreduce, kv and providers
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = value_parser!(u64).range(1..))]
    sizes: Vec<u64>,
    /// Pairs of runs to keep for each row and rival
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = value_parser!(u16).range(1..))]
    pairs: u16,
    /// Milliseconds that each run measures
    #[arg(long, value_name = "MS", default_value_t = 150, value_parser = value_parser!(u64).range(1..=10_000))]
    time: u64,
    /// The sender's and the receiver's CPU, then those of further pairs [default: the first free cores]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Where UCX 1.22 is installed [default: $UCX_PREFIX, or else it is installed in target/ucx]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Where Open MPI 5 is installed, with UCC [default: it is installed in target/openmpi]
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// Where libfabric 2.6 is installed [default: it is installed in target/libfabric]
    #[arg(long, value_name = "PREFIX")]
    libfabric: Option<PathBuf>,
    /// A Python with NIXL, and with PyTorch for rows on a GPU [default: one for host memory is installed in target/clients]
    #[arg(long, value_name = "FILE")]
    python: Option<PathBuf>,
    /// The ranks in allreduce, mpi and libucc, each on a CPU of its own
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(2..))]
    ranks: u16,
    /// The command to measure, with its libraries and the examples of this package beside it [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    laneway: Option<PathBuf>,
    /// A variable for every contender. The libraries' own are otherwise removed
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Print a JSON object for each row, one a line
    #[arg(long)]
    json: bool,
    /// Keep the figures in this CSV file, in place of those that it has for the same rows
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Make the manual's plots and tables from the files in benches/figures, and run nothing
    #[arg(long, exclusive = true)]
    publish: bool,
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
    if options.publish {
        return publish::run();
    }
    let is_wanted = |name: &str| rows::passes(name, &options.filter);
    let cpus = line::choose_cpus(&options.cpus)?;
    let mut rows = Vec::new();
    for &set in &options.sets {
        for mut row in set.rows(&options.sizes, cpus.len(), options.ranks.into()) {
            let name = row.name();
            row.rivals.retain(|(rival, _)| is_wanted(&format!("{name} {}", rival.word())));
            rows.extend((!row.rivals.is_empty()).then_some((set, row)));
        }
    }
    let cases = matching::cases().filter(|case| options.sets.contains(&Set::Matching) && is_wanted(&case.join(" ")));
    let cases: Vec<_> = cases.collect();
    ensure!(!rows.is_empty() || !cases.is_empty(), "no row passes the filter; --list shows the rows of a set");
    if options.list {
        let rivals = |row: &Row| row.rivals.iter().map(|(rival, _)| rival.word()).collect::<Vec<_>>().join(" ");
        let names = rows.iter().map(|(_, row)| format!("{:<28} {}", row.name(), rivals(row)));
        return names.chain(cases.iter().map(|case| case.join(" "))).try_for_each(report::line);
    }
    if !cases.is_empty() {
        matching::run(&cases, options)?;
    }
    if rows.is_empty() { Ok(()) } else { compare(options, &rows, cpus) }
}

fn compare(options: &Options, rows: &[(Set, Row)], cpus: Vec<usize>) -> Result<()> {
    let contenders = &Contenders::gather(options, &rows.iter().map(|(_, row)| row).collect::<Vec<_>>(), cpus)?;
    process::leave_network().context("the peers listen on every interface, so they run only in a network namespace")?;
    if let Some((_, row)) = rows.iter().find(|(_, row)| row.has_rival(Contender::Ucc)) {
        contenders.check_ucc(row)?;
    }
    if !options.json {
        report::head(contenders)?;
    }
    let (wanted, time, mut failures) = (options.pairs.into(), Duration::from_millis(options.time), 0);
    for (set, row) in rows {
        let outcomes = Contest { contenders, row, time }.compare(wanted);
        let outcomes = outcomes.unwrap_or_else(|error| row.rivals.iter().map(|_| Err(anyhow!("{error:#}"))).collect());
        for (&rival, outcome) in row.rivals.iter().zip(outcomes) {
            let problem = match outcome.map(|comparison| Record::new(*set, row, rival, &comparison)) {
                Ok(record) if record.pairs > 0 => {
                    match options.json {
                        true => report::line(serde_json::to_string(&record)?)?,
                        false => report::record(&row.name(), &record, wanted)?,
                    }
                    records::keep(options.save.as_deref(), record)?;
                    continue;
                }
                Ok(_) => "the cores moved during every pair".into(),
                Err(error) => format!("{error:#}"),
            };
            eprintln!("{:<28} {:<16} failed: {problem}", row.name(), rival.0.word());
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} comparisons gave no figure");
    Ok(())
}
