//! Counting the instructions that match one message, with callgrind and the `matching` example.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use laneway_measure::numbers::rounded;

use crate::records::{self, Record};
use crate::report::{line, verdict};
use crate::sets::Set;
use crate::{Options, process, tools};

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

pub fn run(cases: &[Case], options: &Options) -> Result<()> {
    let example = match &options.laneway {
        Some(laneway) => tools::find(&laneway.with_file_name("examples/matching"))?,
        None => tools::build(&["--package", "laneway-benches", "--example", "matching"])?,
    };
    if !options.json {
        line(format_args!(
            "{:<28} {:>9} {:>13} {:>7}  target",
            "instructions a match", "among 10", "among 100,000", "ratio"
        ))?;
    }
    for case in cases {
        let (name, few, many) = (case.join(" "), count(&example, case, FEW)?, count(&example, case, MANY)?);
        let (ratio, record) = (many / few, record(case, few, many));
        if options.json {
            line(serde_json::to_string(&record)?)?;
        } else {
            let verdict = verdict(!record.misses_target());
            line(format_args!("{name:<28} {few:>9.0} {many:>13.0} {ratio:>6.2}x  ≤ {TARGET}     {verdict}"))?;
        }
        records::keep(options.save.as_deref(), record)?;
    }
    Ok(())
}

/// The long queue, with the short one for its rival.
fn record([queue, order, tags]: &Case, few: f64, many: f64) -> Record {
    let speed_up = rounded(few / many);
    Record {
        set: Set::Matching.word(),
        test: (*queue).into(),
        size: MANY.into(),
        variant: format!("{order}-{tags}"),
        rival: "short-queue".into(),
        unit: "instructions".into(),
        ours: many.round(),
        theirs: few.round(),
        speed_up,
        least: speed_up,
        most: speed_up,
        target: Some(rounded(TARGET.recip())),
        ..Record::default()
    }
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
