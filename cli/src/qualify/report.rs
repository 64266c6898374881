//! The verdicts, and the report as text or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use laneway_measure::numbers::figure;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::host::{Host, Port};
use super::inventory::Candidate;
use crate::output::{self, printable};
use crate::perf::figures::Figures;
use crate::size;

/// Plugins by name, each with some of its checks.
pub type Findings = Vec<(String, Vec<Check>)>;

/// Stands for a plugin's name, above the checks that concern every one.
pub const ALL_PLUGINS: &str = "(all)";
/// The most letters of one line of text. The JSON has them all.
const LONGEST_LINE: usize = 600;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Untried,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    pub verdict: Verdict,
    pub reason: String,
    pub figures: Vec<Figure>,
}

impl Check {
    pub fn passed(check: &str, reason: impl Into<String>) -> Check {
        Check { check: check.into(), verdict: Verdict::Passed, reason: reason.into(), figures: Vec::new() }
    }

    pub fn failed(check: &str, reason: impl Into<String>) -> Check {
        Check { verdict: Verdict::Failed, ..Check::passed(check, reason) }
    }

    pub fn untried(check: &str, reason: impl Into<String>) -> Check {
        Check { verdict: Verdict::Untried, ..Check::passed(check, reason) }
    }

    pub fn has_failed(&self) -> bool {
        self.verdict == Verdict::Failed
    }

    /// Shows it as progress.
    pub fn noted(self, plugin: &str) -> Check {
        output::note(tame(format_args!("{plugin}: {self}")));
        self
    }
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let verdict = ["passed", "FAILED", "not tried"][self.verdict as usize];
        // The library's errors go on in indented lines.
        let reason: Vec<_> = self.reason.lines().map(str::trim).collect();
        write!(out, "{verdict:<10} {:<31} {}", self.check, reason.join(" | "))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    test: String,
    size: u64,
    route: String,
    latency_us: f64,
    rate_mps: f64,
    bandwidth_gbs: f64,
    #[serde(skip)]
    is_ping_pong: bool,
}

impl From<Figures> for Figure {
    fn from(Figures { job, route, latency_us, rate_mps, bandwidth_gbs, .. }: Figures) -> Figure {
        let (test, size, is_ping_pong) = (job.test.to_string(), job.size as u64, job.test.is_ping_pong());
        Figure { test, size, route, latency_us, rate_mps, bandwidth_gbs, is_ping_pong }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (value, unit) = match self.size {
            _ if self.is_ping_pong => (self.latency_us, "µs"),
            ..1024 => (self.rate_mps, "M/s"),
            _ => (self.bandwidth_gbs, "GB/s"),
        };
        write!(out, "{} {}: {} {unit}", self.test, size::display(self.size), figure(value))
    }
}

#[derive(Default, Serialize)]
struct Plugin {
    /// Only a candidate on this host has one.
    file: Option<String>,
    checks: Vec<Check>,
}

impl Plugin {
    fn is_idle(&self) -> bool {
        self.checks.iter().all(|it| it.verdict == Verdict::Untried)
    }
}

pub struct Report {
    is_quick: bool,
    is_local: bool,
    host: Host,
    peer: Option<Host>,
    plugins: BTreeMap<String, Plugin>,
    /// Whether any plugin got so far as to join two processes.
    has_tried: bool,
}

impl Report {
    pub fn new(is_quick: bool, is_local: bool, host: Host) -> Report {
        Report { is_quick, is_local, host, peer: None, plugins: BTreeMap::new(), has_tried: false }
    }

    pub fn extend(&mut self, findings: Findings) {
        findings.into_iter().for_each(|(name, checks)| self.plugins.entry(name).or_default().checks.extend(checks));
    }

    /// Adds the other host, and what it found, unless that only repeats why a plugin is not tried here either.
    pub fn add_peer(&mut self, host: Host, mut findings: Findings) {
        findings.retain(|(name, theirs)| {
            let ours = self.plugins.get(name).map_or(&[][..], |it| &it.checks);
            !matches!((ours, &theirs[..]), ([ours], [theirs]) if ours.reason == theirs.reason && !theirs.has_failed())
        });
        for (name, checks) in
            findings.iter_mut().filter(|(_, checks)| checks.iter().any(|it| it.verdict == Verdict::Passed))
        {
            if !self.plugins.contains_key(name) {
                checks.push(Check::untried("transfers", "this side does not offer it"));
            }
        }
        self.peer = Some(host);
        self.extend(findings);
    }

    pub fn add_trials(&mut self, candidate: &Candidate, checks: Vec<Check>) {
        self.has_tried |= checks.iter().any(|it| it.verdict != Verdict::Untried);
        let plugin = self.plugins.entry(candidate.name.clone()).or_default();
        plugin.file = Some(candidate.source.clone());
        plugin.checks.extend(checks);
    }

    fn counts(&self) -> [usize; 3] {
        let checks = || self.plugins.values().flat_map(|it| &it.checks);
        [Verdict::Passed, Verdict::Failed, Verdict::Untried]
            .map(|wanted| checks().filter(|it| it.verdict == wanted).count())
    }

    /// Fails unless something was tried, and nothing failed.
    pub fn conclude(&self) -> Result<()> {
        let [_, failed, _] = self.counts();
        ensure!(failed == 0, "{failed} of the checks failed");
        ensure!(self.has_tried, "no transfer could be tried: no RDMA plugin has a usable port at both sides");
        Ok(())
    }

    pub fn print(&self, is_json: bool) -> Result<()> {
        let ([passed, failed, untried], outcome) = (self.counts(), self.conclude());
        if is_json {
            return output::json(json!({
                "qualified": outcome.is_ok(),
                "passed": passed,
                "failed": failed,
                "untried": untried,
                "quick": self.is_quick,
                "host": self.host,
                "peer": self.peer,
                "plugins": self.plugins,
            }));
        }
        let between = if self.is_local { "between two processes on one host" } else { "with a listener" };
        let mut lines = vec![format!("laneway qualify{}, {between}", if self.is_quick { " --quick" } else { "" })];
        lines.extend(describe("This host", &self.host));
        lines.extend(self.peer.iter().flat_map(|peer| describe("The peer", peer)));
        let (idle, tried): (Vec<_>, Vec<_>) = self.plugins.iter().partition(|(_, plugin)| plugin.is_idle());
        for (name, Plugin { file, checks }) in tried {
            lines.push(String::new());
            lines.push(format!("Plugin {name}   {}", file.as_deref().unwrap_or_default()));
            lines.extend(checks.iter().map(|check| format!("  {check}")));
        }
        if !idle.is_empty() {
            lines.extend([String::new(), "Other plugins".into()]);
        }
        for (name, Plugin { checks, .. }) in idle {
            lines.extend(
                checks.iter().map(|it| format!("  {}", Check::untried(&format!("{} of {name}", it.check), &it.reason))),
            );
        }
        let verdict =
            outcome.map_or_else(|why| format!("NOT QUALIFIED: {why}"), |()| "Qualified, as far as tried".into());
        lines.extend([String::new(), format!("{verdict}. {passed} passed, {failed} failed, {untried} not tried.")]);
        lines.iter().try_for_each(|line| output::line(tame(line.trim_end())))
    }
}

fn describe(title: &str, host: &Host) -> Vec<String> {
    let port = |Port { name, model, firmware, link_layer, state, rate }: &Port| {
        format!("{name}, {model}, firmware {firmware}, {link_layer}, {state}, {rate}")
    };
    let facts = [
        ("Laneway", vec![host.laneway.clone()]),
        ("kernel", vec![host.kernel.clone()]),
        ("software", host.software.clone()),
        ("locked memory", vec![host.locked_memory.clone()]),
        ("device memory", host.memory.iter().cloned().collect()),
        ("RDMA port", host.ports.iter().map(port).collect()),
        ("setting", host.settings.clone()),
    ];
    let rows = facts.into_iter().flat_map(|(label, values)| {
        let values = if values.is_empty() { vec!["none".into()] } else { values };
        values.into_iter().map(move |value| format!("  {label:<15}{value}"))
    });
    [String::new(), title.into()].into_iter().chain(rows).collect()
}

/// One line of bounded length, whatever the peer or a plugin put into it. Each line starts with this command's words.
fn tame(text: impl fmt::Display) -> String {
    let text = printable(text);
    text.char_indices().nth(LONGEST_LINE).map_or(text.clone(), |(at, _)| format!("{}...", &text[..at]))
}
