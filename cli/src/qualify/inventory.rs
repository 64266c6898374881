//! Which plugins this host can put to the test, and on which ports.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use laneway::Settings;
use laneway_config::NameList;

use super::Options;
use super::child::{Seat, Task};
use super::host::Host;
use super::link::{Event, Link};
use super::report::{ALL_PLUGINS, Check, Findings};
use crate::conform::{self, Survey, Unsurveyed};
use crate::output::{self, Usage};
use crate::perf::lines::Line;
use crate::perf::ports::{self, Ports};

pub struct Inventory {
    pub host: Host,
    pub candidates: Vec<Candidate>,
    /// Why other plugins are no candidates.
    pub findings: Findings,
    engines: Vec<String>,
}

/// An RDMA plugin that has a usable port.
pub struct Candidate {
    pub name: String,
    pub source: String,
    pub ports: Vec<String>,
    /// The leader's port and the follower's, if both are on this host.
    pair: Option<[String; 2]>,
}

impl Inventory {
    pub fn take(options: &Options, settings: &Settings, chosen: &NameList) -> Result<Inventory> {
        let (mut candidates, mut findings, mut engines, mut software) = (vec![], vec![], vec![], vec![]);
        let names = conform::names(settings);
        if !names.iter().any(|name| chosen.allows(name)) {
            bail!(Usage(format!("--transport: it leaves no plugin; there are {}", names.join(", "))));
        }
        for name in names {
            output::progress(format_args!("looking at {name}"));
            let check = match conform::Options::of(&name, options.timeout).survey(settings)? {
                Ok(survey) if !survey.is_transport => {
                    engines.push(name);
                    continue;
                }
                _ if !chosen.allows(&name) => continue,
                Ok(survey) if !survey.devices.iter().any(|it| it.is_rdma) => continue,
                Ok(survey) => {
                    software.extend(survey.libraries.iter().cloned());
                    match Candidate::new(options, settings, survey).map(|it| candidates.push(it)) {
                        Ok(()) => continue,
                        Err(why) => Check::untried("devices", why),
                    }
                }
                Err(Unsurveyed::Refused(why)) => Check::untried("devices", why),
                Err(Unsurveyed::Broken(why)) => Check::failed("devices", why),
            };
            findings.push((name, vec![check]));
        }
        let mut host = describe(&engines, options.timeout).unwrap_or_else(|error| {
            findings.push((ALL_PLUGINS.into(), vec![Check::failed("settings and memory", format!("{error:#}"))]));
            engines.clear();
            Host::bare()
        });
        host.software.extend(software);
        host.software.sort();
        host.software.dedup();
        Ok(Inventory { host, candidates, findings, engines })
    }

    /// What the leader of a plugin's trials may use, and what the follower may.
    pub fn seats(&self, candidate: &Candidate) -> [Seat; 2] {
        [0, 1].map(|side| Seat {
            plugin: candidate.name.clone(),
            engines: self.engines.clone(),
            devices: candidate.pair.as_ref().map(|pair| ports::with_loopback(&pair[side])),
        })
    }
}

impl Candidate {
    fn new(options: &Options, settings: &Settings, survey: Survey) -> Result<Candidate, String> {
        let Survey { name, source, devices, .. } = survey;
        if options.listen.is_some() || options.connect.is_some() {
            return Ok(Candidate { name, source, ports: ports::usable(&devices, settings.devices())?, pair: None });
        }
        let pair = Ports::or_allowed(options.device.as_ref(), settings).choose(&devices)?;
        let mut ports = pair.to_vec();
        ports.dedup();
        Ok(Candidate { name, source, ports, pair: Some(pair) })
    }
}

fn describe(engines: &[String], timeout: Duration) -> Result<Host> {
    let deadline = Instant::now() + timeout;
    let mut link = Link::alone(deadline + timeout);
    link.start(&Task::Describe(engines.to_vec()))?;
    match link.next(Some(deadline))? {
        Some(Event::Child(Line::Say(host))) => Ok(serde_json::from_value(host)?),
        Some(Event::Child(Line::Failed(why))) => bail!("{why}"),
        Some(Event::ChildEnded(Some(how))) => bail!("the process that loads all plugins {how}"),
        _ => bail!("the process that loads all plugins did not answer within {timeout:?}"),
    }
}
