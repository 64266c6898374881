//! What the doctor finds, printed as it goes.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use crate::output::{self, printable};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// There is nothing of this kind here to check.
    Absent,
    /// Programs run, but slower, or only up to some scale.
    Warning,
    /// Some programs cannot run.
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    check: String,
    verdict: Verdict,
    found: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, found: impl ToString) -> Finding {
        Finding { check: check.into(), verdict: Verdict::Ok, found: found.to_string(), remedy: None }
    }

    pub fn absent(check: &str, found: impl ToString) -> Finding {
        Finding { verdict: Verdict::Absent, ..Finding::ok(check, found) }
    }

    pub fn warning(check: &str, found: impl ToString, remedy: &str) -> Finding {
        Finding { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..Finding::ok(check, found) }
    }

    pub fn problem(check: &str, found: impl ToString, remedy: &str) -> Finding {
        Finding { verdict: Verdict::Problem, ..Finding::warning(check, found, remedy) }
    }

    fn print(&self) -> Result<()> {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Absent => "-",
            Verdict::Warning => "WARNING",
            Verdict::Problem => "PROBLEM",
        };
        let mut head = format!("{verdict:<8} {}", printable(&self.check));
        let remedy = self.remedy.iter().map(|remedy| format!("Remedy: {remedy}"));
        for line in self.found.lines().map(String::from).chain(remedy).flat_map(|line| wrap(&printable(line))) {
            output::line(format_args!("{:<28} {line}", std::mem::take(&mut head)))?;
        }
        Ok(())
    }
}

/// Cuts text at spaces, so that its lines fit a terminal beside their head.
fn wrap(text: &str) -> Vec<String> {
    const WIDTH: usize = 90;
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}

pub struct Report {
    findings: Vec<Finding>,
    as_json: bool,
}

impl Report {
    pub fn new(as_json: bool) -> Report {
        Report { findings: Vec::new(), as_json }
    }

    pub fn add(&mut self, finding: Finding) -> Result<()> {
        if !self.as_json {
            finding.print()?;
        }
        self.findings.push(finding);
        Ok(())
    }

    /// Fails if there was a problem.
    pub fn conclude(self) -> Result<()> {
        if self.as_json {
            output::json(json!({ "findings": self.findings }))?;
        }
        let mut failed: Vec<_> =
            self.findings.iter().filter(|it| it.verdict == Verdict::Problem).map(|it| &*it.check).collect();
        failed.dedup();
        ensure!(failed.is_empty(), "the doctor found a problem with: {}", failed.join(", "));
        Ok(())
    }
}
