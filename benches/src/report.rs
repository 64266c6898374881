//! The comparisons, as a table or as JSON.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use serde_json::json;

use crate::contenders::Contenders;
use crate::pairs::{self, Comparison};
use crate::rows::Row;

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "missed" }
}

fn columns([name, laneway, ucx, unit, ratio, spread, line_ns, pairs, target, verdict]: [&str; 10]) -> Result<()> {
    let figures = format!("{name:<30} {laneway:>8} {ucx:>8} {unit:<4} {ratio:>7}  {spread:<13}");
    line(format!("{figures} {line_ns:>7} {pairs:>12}  {target:<7} {verdict}").trim_end())
}

pub fn head(contenders: &Contenders) -> Result<()> {
    let Contenders { laneway, ucx, cpus, variables, .. } = contenders;
    line(format_args!("{} against {}, on CPUs {} and {}", laneway.display(), ucx.display(), cpus[0], cpus[1]))?;
    variables.iter().try_for_each(|(name, value)| line(format_args!("with {name}={value}")))?;
    line("")?;
    columns(["row", "Laneway", "UCX", "", "ratio", "spread", "line ns", "kept/dropped", "target", ""])
}

pub fn row(row: &Row, outcome: &Result<Comparison>) -> Result<()> {
    let comparison = match outcome {
        Ok(Comparison { kept, dropped, .. }) if kept.is_empty() => {
            return line(format_args!("{:<30} the cores moved during all {dropped} pairs", row.name()));
        }
        Ok(comparison) => comparison,
        Err(error) => return line(format_args!("{:<30} failed: {error:#}", row.name())),
    };
    let [least, ratio, most] = comparison.ratios();
    columns([
        &row.name(),
        &figure(comparison.median(|pair| pair.laneway)),
        &figure(comparison.median(|pair| pair.ucx)),
        pairs::measure(row).0,
        &format!("{ratio:.2}x"),
        &format!("{least:.2} to {most:.2}"),
        &format!("{:.0}", comparison.median(|pair| pair.line_ns)),
        &format!("{}/{}", comparison.kept.len(), comparison.dropped),
        &format!("{} {}", if row.is_latency() { '≤' } else { '≥' }, row.target),
        comparison.doubt.unwrap_or(verdict(row.is_met_by(ratio))),
    ])
}

pub fn object(row: &Row, outcome: &Result<Comparison>) -> Result<()> {
    let comparison = match outcome {
        Ok(comparison) => comparison,
        Err(error) => return line(json!({ "row": row.name(), "error": format!("{error:#}") })),
    };
    let [least, ratio, most] = comparison.ratios();
    let kept = comparison.kept.iter().map(|it| json!({ "laneway": it.laneway, "ucx": it.ucx, "line_ns": it.line_ns }));
    line(json!({
        "row": row.name(),
        "transport": row.transport,
        "test": row.test,
        "size": row.size,
        "unit": pairs::measure(row).0,
        "laneway": comparison.median(|pair| pair.laneway),
        "ucx": comparison.median(|pair| pair.ucx),
        "ratio": ratio,
        "least_ratio": least,
        "most_ratio": most,
        "line_ns": comparison.median(|pair| pair.line_ns),
        "kept": comparison.kept.len(),
        "dropped": comparison.dropped,
        "target": row.target,
        "verdict": comparison.doubt.unwrap_or(verdict(row.is_met_by(ratio))),
        "pairs": kept.collect::<Vec<_>>(),
    }))
}

/// Three significant digits or more.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}
