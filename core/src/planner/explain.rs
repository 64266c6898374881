//! A threshold table in words.

use std::collections::HashSet;
use std::fmt::Write;

use super::route::Rail;
use super::search::Why;
use super::{End, Hop, Lane, Part, Problem, Route, Stage, Table};
use crate::Error;

/// An endpoint's threshold table, with what was rejected and why.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Explanation {
    /// The lane that carries every message's header.
    pub control_lane: String,
    /// The table, which covers every size. For long messages it is the first guess, which `measured` may overrule.
    pub thresholds: Vec<Threshold>,
    /// Every route that competed for the table, with the sizes that it can carry.
    pub routes: Vec<Threshold>,
    /// What the table does not use.
    pub rejected: Vec<Rejection>,
    /// Where a setting could not be followed.
    pub notes: Vec<String>,
    /// The routes that have been timed on this worker's messages to alike peers.
    pub measured: Vec<Measurement>,
}

/// What a route was last seen to cost, beside what the table claims.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The least size of the messages that were timed together, in bytes.
    pub first: u64,
    /// The greatest size.
    pub last: u64,
    /// The route.
    pub route: String,
    /// The mean size.
    pub size: u64,
    /// The estimated cost of one message of that size, in nanoseconds.
    pub claimed_ns: f64,
    /// The time from one such send to the next, with all that the program did in between.
    pub measured_ns: f64,
    /// Whether these sizes now take this route.
    pub is_chosen: bool,
}

/// A route and its cost for a range of sizes, such as one row of a threshold table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Threshold {
    /// The least size, in bytes.
    pub first: u64,
    /// The greatest size.
    pub last: u64,
    /// The route, unless none carries these sizes.
    pub route: Option<String>,
    /// The route's estimated cost before its first byte, in nanoseconds.
    pub fixed_ns: f64,
    /// Its estimated bandwidth, in 10^9 bytes per second.
    pub bandwidth_gbs: f64,
}

/// A device, lane, hop or route that is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// What it is.
    pub candidate: String,
    /// Why it is not used.
    pub reason: String,
}

impl Rejection {
    pub(crate) fn new(candidate: impl Into<String>, reason: impl Into<String>) -> Rejection {
        Rejection { candidate: candidate.into(), reason: reason.into() }
    }

    /// One indented line for each, to end an error's text.
    pub(crate) fn list(rejections: &[Rejection]) -> String {
        rejections.iter().fold(String::new(), |mut text, it| {
            let _ = write!(text, "\n  {}: {}", it.candidate, it.reason);
            text
        })
    }
}

impl Problem<'_> {
    pub fn explain(&self) -> Explanation {
        let (routes, mut rejected) = self.search_with_rejections();
        let table = Table::envelope(self, &routes);
        let mut thresholds: Vec<Threshold> = Vec::new();
        let mut notes = Vec::new();
        for (at, (first, route)) in table.rows.iter().enumerate() {
            let (first, last) = (*first, table.rows.get(at + 1).map_or(u64::MAX, |next| next.0 - 1));
            let cost = route.as_ref().map(|route| route.cost).unwrap_or_default();
            let name = route.as_ref().map(|route| self.route_name(route));
            let unmet = route.iter().flat_map(|route| {
                let wishes = self.unmet_settings(route, first).chain(self.unmet_settings(route, last));
                wishes.map(|setting| (setting, self.route_name(route)))
            });
            for (setting, name) in unmet {
                let note =
                    format!("the setting `{setting}` cannot be followed for {}: {name} serves", sizes(first, last));
                if !notes.contains(&note) {
                    notes.push(note);
                }
            }
            let bandwidth_gbs = if route.is_some() { cost.per_byte.recip() } else { 0.0 };
            thresholds.push(Threshold { first, last, route: name, fixed_ns: cost.fixed, bandwidth_gbs });
        }
        for route in &routes {
            let name = self.route_name(route);
            if !thresholds.iter().any(|row| row.route.as_ref() == Some(&name))
                && !rejected.iter().any(|it| it.candidate == name)
            {
                let reason = match self.unmet_settings(route, route.last).next() {
                    Some(setting) => format!("the setting `{setting}` prefers another route"),
                    None => "another route is as cheap or cheaper at every size".into(),
                };
                rejected.push(Rejection::new(name, reason));
            }
        }
        let line = |route: &Route| Threshold {
            first: route.first,
            last: route.last,
            route: Some(self.route_name(route)),
            fixed_ns: route.cost.fixed,
            bandwidth_gbs: route.cost.per_byte.recip(),
        };
        let routes = routes.iter().map(line).collect();
        let control_lane = self.lane_name(self.control);
        Explanation { control_lane, thresholds, routes, rejected, notes, measured: Vec::new() }
    }

    /// The error for a size that no route carries.
    pub fn no_route(&self, size: u64) -> Error {
        let (routes, mut rejected) = self.search_with_rejections();
        let limits = |route: &Route| format!("it carries only {}", sizes(route.first, route.last));
        rejected.extend(routes.iter().map(|route| Rejection::new(self.route_name(route), limits(route))));
        let (from, to) = (self.source.class, self.destination.class);
        for (end, class) in [(End::Sender, from), (End::Receiver, to)] {
            if !class.is_host() && self.side(end).devices.iter().all(|device| device.is_transport) {
                rejected.push(Rejection::new(format!("staging {class}"), format!("{} has no memory engine", who(end))));
            }
        }
        Error::NoRoute(format!("{size} bytes from {from} to {to}:{}", Rejection::list(&rejected)).into())
    }

    fn search_with_rejections(&self) -> (Vec<Route>, Vec<Rejection>) {
        let (mut rejected, mut seen) = (Vec::new(), HashSet::new());
        let routes = self.routes(&mut |what, why| {
            if !seen.insert(what) {
                return;
            }
            let reason: String = match why {
                Why::Disabled(reason) => reason.into(),
                Why::Classes(end) => format!("{} cannot do this between these kinds of memory", who(end)),
                Why::Scattered => "it cannot take a packed or finely scattered buffer".into(),
                Why::Unstoppable => "a put could still land after its link has ended".into(),
                Why::SharedDevice => {
                    "the two sides would take turns on one device; `staging_memory` overrules this".into()
                }
                Why::Limits => "no size is within the limits of all its hops".into(),
            };
            rejected.push(Rejection::new(self.name(what), reason));
        });
        (routes, rejected)
    }

    pub fn name(&self, what: Part) -> String {
        match what {
            Part::Lane(lane) => self.lane_name(lane),
            Part::Hop(Hop::Cross { lane, operation, from, to }) => {
                format!("{} {} from {from} to {to}", self.lane_name(lane), operation.name())
            }
            Part::Hop(Hop::Copy { end, device, from, to }) => {
                let plugin = self.device(end, device).map_or("?", |it| &it.plugin);
                format!("{plugin} copy from {from} to {to} at {}", who(end))
            }
        }
    }

    fn lane_name(&self, lane: Lane) -> String {
        match (self.device(End::Sender, lane.sender), self.device(End::Receiver, lane.receiver)) {
            (Some(ours), Some(theirs)) => Lane::name(&ours.plugin, &ours.name, &theirs.name),
            _ => "?".into(),
        }
    }

    /// Such as `eager mm/memory frames`, or `rendezvous gpu to host+pinned > tcp/a + tcp/b bulk`.
    pub fn route_name(&self, route: &Route) -> String {
        let engine = |end, stage: Stage| self.device(end, stage.device).map_or("?", |it| &it.plugin);
        let lanes = route.rails.chunk_by(|_, next| next.is_twin);
        let links = |rails: &[Rail]| self.lane_name(rails[0].lane) + if rails.len() > 1 { " twice" } else { "" };
        let lanes: Vec<_> = lanes.map(links).collect();
        let hops = [
            route.stage_out.map(|stage| format!("{} to {}", engine(End::Sender, stage), stage.class)),
            (!lanes.is_empty()).then(|| format!("{} {}", lanes.join(" + "), route.operation.name())),
            route.stage_in.map(|stage| format!("{} from {}", engine(End::Receiver, stage), stage.class)),
        ];
        let hops: Vec<_> = hops.into_iter().flatten().collect();
        format!("{} {}", if route.eager { "eager" } else { "rendezvous" }, hops.join(" > "))
    }
}

impl Lane {
    pub fn name(plugin: &str, ours: &str, theirs: &str) -> String {
        if ours == theirs { format!("{plugin}/{ours}") } else { format!("{plugin}/{ours}->{theirs}") }
    }
}

fn who(end: End) -> &'static str {
    match end {
        End::Sender => "the sender",
        End::Receiver => "the receiver",
    }
}

fn sizes(first: u64, last: u64) -> String {
    if last == u64::MAX { format!("{first} bytes and more") } else { format!("{first} to {last} bytes") }
}
