//! `laneway conform` on each port of each candidate, in a line or two.

use std::time::Duration;

use anyhow::Result;
use laneway_conformance::CASES;

use super::Side;
use super::report::{Check, Findings};
use crate::conform::{self, Mark};

/// `conform`'s own wait for one event.
const PATIENCE: Duration = Duration::from_secs(10);
const QUICK_CASES: [&str; 4] = [
    "claims_make_sense",
    "frames_of_every_size_arrive_in_order",
    "puts_are_visible_after_a_flush",
    "atomics_return_the_old_value",
];

pub fn run(side: Side) -> Result<Findings> {
    let mut findings = Vec::new();
    for candidate in &side.inventory.candidates {
        let mut checks = Vec::new();
        for port in &candidate.ports {
            checks.extend(try_port(side, &candidate.name, port)?.into_iter().map(|it| it.noted(&candidate.name)));
        }
        findings.push((candidate.name.clone(), checks));
    }
    Ok(findings)
}

fn try_port(Side { options, settings, .. }: Side, plugin: &str, port: &str) -> Result<Vec<Check>> {
    let cases: Vec<_> = (0..CASES.len()).filter(|&at| !options.quick || QUICK_CASES.contains(&CASES[at].0)).collect();
    let name = format!("conformance of {port}");
    let (mut checks, mut untried, mut passed, mut judged) = (Vec::new(), Vec::new(), 0, 0);
    let conform = conform::Options::of(plugin, options.timeout.min(PATIENCE));
    let is_complete = conform.try_cases(settings, port, &cases, |case, mark, why| {
        judged += 1;
        match mark {
            Mark::Passed => passed += 1,
            Mark::NotApplicable => {}
            Mark::Untried => untried.push(format!("{case}: {why}")),
            Mark::Failed | Mark::Crashed | Mark::Hung => checks.push(Check::failed(&name, format!("{case}: {why}"))),
        }
        Ok(())
    })?;
    if checks.is_empty() && passed > 0 {
        let others = judged - passed - untried.len();
        checks.push(Check::passed(&name, format!("{passed} cases passed, {others} do not apply")));
    }
    if judged < CASES.len() {
        let cause = if is_complete { "--quick leaves them out" } else { "too many had failed" };
        untried.push(format!("{} other cases: {cause}", CASES.len() - judged));
    }
    checks.extend(untried.into_iter().map(|why| Check::untried(&name, why)));
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_quick_case_exists() {
        assert_eq!(CASES.iter().filter(|(name, _)| QUICK_CASES.contains(name)).count(), QUICK_CASES.len());
    }
}
