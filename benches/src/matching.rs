//! Counting the instructions that match one message, with callgrind and the `matching` example.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use crate::report::{line, verdict};
use crate::{process, tools};

const FEW: u32 = 10;
const MANY: u32 = 100_000;
/// As many as the long queue holds, so that work which the library puts off until a match is charged once to each entry.
const MATCHES: u32 = MANY;
const TARGET: f64 = 3.0;
const LIMIT: Duration = Duration::from_secs(180);

/// The example's first arguments: the queue, the order and the tags.
pub type Case = [&'static str; 3];

pub fn cases() -> impl Iterator<Item = Case> {
    let orders = ["posted", "unexpected"].into_iter().flat_map(|queue| [(queue, "random"), (queue, "reverse")]);
    orders.flat_map(|(queue, order)| ["plain", "high", "middle"].map(|tags| [queue, order, tags]))
}

pub fn run(cases: &[Case], json: bool) -> Result<()> {
    let example = tools::build(&["--package", "laneway-benches", "--example", "matching"])?;
    if !json {
        line(format_args!(
            "{:<28} {:>9} {:>13} {:>7}  target",
            "instructions a match", "among 10", "among 100,000", "ratio"
        ))?;
    }
    for case in cases {
        let (name, few, many) = (case.join(" "), count(&example, case, FEW)?, count(&example, case, MANY)?);
        let (ratio, verdict) = (many / few, verdict(many / few <= TARGET));
        if json {
            line(json!({ "row": name, "few": few, "many": many, "ratio": ratio, "target": TARGET, "verdict": verdict }))
        } else {
            line(format_args!("{name:<28} {few:>9.0} {many:>13.0} {ratio:>6.2}x  ≤ {TARGET}     {verdict}"))
        }?;
    }
    Ok(())
}

fn count(example: &Path, case: &Case, queued: u32) -> Result<f64> {
    let profile = tempfile::NamedTempFile::new()?;
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--toggle-collect=matching::counted*"]);
    valgrind.arg(format!("--callgrind-out-file={}", profile.path().display()));
    process::output(valgrind.arg(example).args(case).args([queued, MATCHES].map(|it| it.to_string())), LIMIT)?;
    let profile = std::fs::read_to_string(profile.path())?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals:")?.trim().parse::<f64>().ok());
    Ok(total.filter(|&total| total > 0.0).context("callgrind counted nothing")? / f64::from(MATCHES))
}
