//! `laneway doctor`. `host` looks at this host; `trials` and `network` send real messages to an `echo` in a second
//! process, here or on another host.

mod echo;
mod finding;
mod gpus;
mod host;
mod network;
mod second;
mod trials;

use std::time::Duration;

use anyhow::Result;
use laneway::Settings;

use self::finding::{Finding, Report};
use crate::{setup, size};

#[derive(clap::Args)]
pub struct Options {
    /// Answer one doctor on another host, on an address such as 0.0.0.0:7477
    #[arg(long, value_name = "ADDR", group = "role")]
    listen: Option<String>,
    /// Check the way to the host that listens on this address
    #[arg(long, value_name = "ADDR", group = "role")]
    connect: Option<String>,
    /// How long each step may take
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = size::parse_time)]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Be the second process, and print the worker's address.
    #[arg(long, hide = true, group = "role")]
    echo: bool,
}

pub fn run(options: &Options) -> Result<()> {
    // Keeps the sums of deadlines far from overflow.
    let limit = options.timeout.min(Duration::from_secs(86_400));
    if options.echo {
        return second::serve(&settings()?, limit);
    }
    let mut report = Report::new(options.json);
    match (&options.listen, &options.connect) {
        (Some(address), _) => network::listen(&mut report, &settings()?, address, limit)?,
        (_, Some(address)) => network::connect(&mut report, &settings()?, address, limit)?,
        _ => examine(&mut report, limit)?,
    }
    report.conclude()
}

/// The operator's. What the library would warn of is told as findings, so it logs only if asked for more than that.
fn settings() -> Result<Settings> {
    let mut settings = Settings::load().map_err(laneway::Error::from)?;
    if !matches!(settings.log(), "warn" | "error") {
        setup::start_logging(&settings);
    }
    settings.set("close_timeout", "1s")?;
    Ok(settings)
}

fn examine(report: &mut Report, limit: Duration) -> Result<()> {
    let opened = settings().and_then(|settings| Ok((setup::open(&settings)?, settings)));
    let (context, settings) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let remedy = "Correct that, and run the doctor again. Until then no program can start Laneway.";
            return report.add(Finding::problem("settings", format!("{error:#}"), remedy));
        }
    };
    host::examine(report, &context)?;
    trials::examine(report, &context, &settings, limit)?;
    gpus::examine(report, &context, &settings, limit)
}
