//! The side that decides what is tried, and writes the report.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use laneway::Class;

use super::child::Seat;
use super::host::Host;
use super::link::{Event, Link, Message, Welcome};
use super::report::{ALL_PLUGINS, Check, Findings, Report};
use super::steps::{Step, TRANSFERS};
use super::trial::Trial;
use super::{Options, Side, conformance};
use crate::output;
use crate::perf::job::Test;
use crate::perf::kinds::Kinds;

/// The rest of a plugin's checks would each wait out the same fault.
const MOST_FAILURES: usize = 3;
const LOST: &str = "the other side was lost";

pub fn lead(side: Side, mut link: Link) -> Result<Report> {
    let Side { options, inventory, .. } = side;
    let mut report = Report::new(options.quick, options.connect.is_none(), inventory.host.clone());
    report.extend(inventory.findings.clone());
    report.extend(conformance::run(side)?);
    output::progress("waiting for the other side to finish its conformance");
    let Welcome { host, plugins, findings } = match welcome(&mut link) {
        Ok(welcome) => welcome,
        Err(error) => {
            report.extend(vec![(ALL_PLUGINS.into(), vec![lost(&error)])]);
            inventory.candidates.iter().for_each(|it| report.add_trials(it, vec![Check::untried("transfers", LOST)]));
            return Ok(report);
        }
    };
    let memory = device_memory(&inventory.host, &host);
    if options.connect.is_some() {
        report.add_peer(host, of_peer(findings));
    }
    let mut link = Ok(link);
    for candidate in &inventory.candidates {
        let [seat, _] = inventory.seats(candidate);
        let checks = match &link {
            _ if !plugins.contains(&seat.plugin) => {
                vec![Check::untried("transfers", "the other side does not offer it")]
            }
            Err(_) => vec![Check::untried("transfers", LOST)],
            Ok(_) => try_plugin(&mut link, &seat, memory, options),
        };
        report.add_trials(candidate, checks);
    }
    // A peer that has gone by now has failed a check already, or was not needed.
    let _ = link.map(|link| link.say(&Message::Leave { has_passed: report.conclude().is_ok() }));
    Ok(report)
}

fn welcome(link: &mut Link) -> Result<Welcome> {
    match link.next(None)? {
        Some(Event::Peer(Message::Welcome(welcome))) => Ok(*welcome),
        _ => bail!("the other side is out of step"),
    }
}

fn lost(error: &anyhow::Error) -> Check {
    Check::failed("the other side", format!("{error:#}"))
}

fn of_peer(mut findings: Findings) -> Findings {
    findings.iter_mut().flat_map(|(_, checks)| checks).for_each(|it| it.check = format!("peer's {}", it.check));
    findings
}

/// Device memory at each side that has some.
fn device_memory(ours: &Host, theirs: &Host) -> Option<Kinds> {
    let class =
        |host: &Host| host.memory.as_ref().and_then(|it| it.parse().ok()).map_or(Class::HOST, |Kinds(it)| it[0]);
    Some(Kinds([class(ours), class(theirs)])).filter(|kinds| !kinds.are_host())
}

/// Holds trials until each step has a verdict. One that fails takes its processes with it, so the next has new ones.
fn try_plugin(link: &mut Result<Link, ()>, seat: &Seat, memory: Option<Kinds>, options: &Options) -> Vec<Check> {
    let (mut left, mut checks) = (plan(memory), Vec::<Check>::new());
    let mut obstacle = None;
    while let (Ok(open), false, None) = (link.as_mut(), left.is_empty(), obstacle) {
        let length = left.iter().position(|&step| step == Step::Close).map_or(left.len(), |at| at + 1);
        let steps: Vec<_> = [Step::Connect].into_iter().chain(left.iter().copied().take(length)).collect();
        let held = Trial::hold(open, seat, &steps, options, |step, check| {
            if step != Step::Connect {
                left.pop_front();
            } else if check.has_failed() {
                obstacle = Some("the two sides did not connect");
            } else if !checks.is_empty() {
                return;
            }
            checks.push(check.noted(&seat.plugin));
        });
        if let Err(error) = held {
            checks.push(lost(&error).noted(&seat.plugin));
            (*link, obstacle) = (Err(()), Some(LOST));
        } else if checks.iter().filter(|it| it.has_failed()).count() >= MOST_FAILURES {
            obstacle = obstacle.or(Some("too many checks had failed"));
        }
    }
    checks.extend(left.iter().map(|step| Check::untried(&step.name(), obstacle.unwrap_or_default())));
    checks.push(match memory {
        Some(_) => Check::untried("atomics, device memory", "`perf` has atomics on host memory only"),
        None => Check::untried("device memory", "neither side has a usable GPU"),
    });
    checks
}

/// The steps in order. The kill comes after the close, and so has a trial to itself.
fn plan(device: Option<Kinds>) -> VecDeque<Step> {
    let on = |memory: Kinds| {
        let tests = TRANSFERS.into_iter().map(|it| it.1).filter(move |&test| test != Test::Fadd || memory.are_host());
        tests.map(move |test| Step::Transfer(test, memory)).chain([Step::Speed(memory)])
    };
    [Kinds([Class::HOST; 2])].into_iter().chain(device).flat_map(on).chain([Step::Close, Step::Kill]).collect()
}
