//! The `laneway` command: what is installed, which route a message takes, and how fast it goes.

mod collective;
mod config;
mod conform;
mod doctor;
mod explain;
mod info;
mod inspect;
mod manual;
mod map;
mod output;
mod perf;
mod qualify;
mod run;
mod setup;
mod size;
mod system;
mod tune;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Inspect and measure Laneway, a kernel-bypass data plane.
///
/// Settings come from laneway.toml and LANEWAY_* variables, as for any program that uses the library.
#[derive(Parser)]
#[command(name = "laneway", version)]
enum Command {
    /// List the plugins, their devices and what they can do
    Info(info::Options),
    /// Print every setting and where it came from, or check a file
    Config(config::Options),
    /// Try what usually goes wrong, here or between two hosts, and give the remedies
    Doctor(doctor::Options),
    /// Show the route for each size of message, and what was rejected and why
    Explain(explain::Options),
    /// Measure latency, bandwidth and message rate between two processes
    Perf(Box<perf::Options>),
    /// Run a program that was built for UCX, such as mpirun, on Laneway
    Run(run::Options),
    /// Watch every process on this host that uses Laneway, and its traffic with each peer
    Top(inspect::top::Options),
    /// Say what a process waits for, and which messages nobody has received
    Why(inspect::why::Options),
    /// Measure the real costs of this machine's lanes, and print them as settings
    Tune(tune::Options),
    /// Hold a plugin to the contract of each capability that it claims
    Conform(conform::Options),
    /// Put every RDMA plugin to the test on real adapters, and write a report
    Qualify(Box<qualify::Options>),
    /// Write the manual pages and the shell completions
    #[command(hide = true)]
    Manual(manual::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Info(options) => info::run(&options),
        Command::Config(options) => config::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Perf(options) => perf::run(&options),
        Command::Run(options) => return run::run(&options),
        Command::Top(options) => inspect::top::run(&options),
        Command::Why(options) => inspect::why::run(&options),
        Command::Tune(options) => tune::run(&options),
        Command::Conform(options) => conform::run(&options),
        Command::Qualify(options) => qualify::run(&options),
        Command::Manual(options) => manual::run(&options, Command::command()),
    };
    outcome.map_or_else(|error| output::report(&error).into(), |()| ExitCode::SUCCESS)
}
