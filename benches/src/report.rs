//! The comparisons, on a terminal.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use laneway_measure::numbers::figure;

use crate::contenders::Contenders;
use crate::records::Record;

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "missed" }
}

fn columns([name, rival, ours, theirs, unit, speed_up, range, line_ns, pairs, target, rest]: [&str; 11]) -> Result<()> {
    let figures = format!("{name:<28} {rival:<16} {ours:>8} {theirs:>8} {unit:<4} {speed_up:>8}  {range:<12}");
    line(format!("{figures} {line_ns:>7} {pairs:>5} {target:>6} {rest}").trim_end())
}

pub fn head(contenders: &Contenders) -> Result<()> {
    let Contenders { laneway, cpus, variables, .. } = contenders;
    line(format_args!("{} on CPUs {} and {}. Above 1x, Laneway is the faster.", laneway.display(), cpus[0], cpus[1]))?;
    variables.iter().try_for_each(|(name, value)| line(format_args!("with {name}={value}")))?;
    line("")?;
    columns(["row", "rival", "Laneway", "rival", "", "speed-up", "range", "line ns", "pairs", "target", ""])
}

/// A record with fewer pairs than were `wanted` gets no verdict.
pub fn record(name: &str, it: &Record, wanted: usize) -> Result<()> {
    let verdict = match it.target {
        _ if it.pairs < wanted => "too few pairs",
        Some(_) => verdict(!it.misses_target()),
        None => "",
    };
    columns([
        name,
        &it.rival,
        &figure(it.ours),
        &figure(it.theirs),
        &it.unit,
        &format!("{}x", speed_up(it.speed_up)),
        &format!("{} to {}", speed_up(it.least), speed_up(it.most)),
        &it.line_ns.to_string(),
        &it.pairs.to_string(),
        &it.target.map(speed_up).unwrap_or_default(),
        &format!("{verdict:<6} {}", it.settings),
    ])
}

pub fn speed_up(ratio: f64) -> String {
    if ratio < 1.0 { format!("{ratio:.2}") } else { figure(ratio) }
}
