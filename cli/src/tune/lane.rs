//! One lane, the ways to send on it, and timing them in turns.

use anyhow::{Context, Result, ensure};
use laneway::{Explanation, Settings, Threshold};

use super::Options;
use crate::output;
use crate::perf::job::{Job, Test};
use crate::perf::leader::{Leader, Length};
use crate::perf::session::{Forced, Setup};

/// Times are unsteady if the middle half of one figure's rounds spreads by more than this factor.
const WIDEST_SPREAD: f64 = 1.5;
/// The host is busy if this thread has waited for its CPU for more than this part of the time.
const MOST_WAITING: f64 = 0.1;

/// An operation, used eagerly or by rendezvous.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way {
    pub is_eager: bool,
    pub operation: String,
}

impl Way {
    /// The way of a route that uses this lane alone.
    pub fn of(route: &Threshold, lane: &str) -> Option<Way> {
        let (protocol, rest) = route.route.as_ref()?.split_once(' ')?;
        let operation = rest.strip_prefix(lane)?.strip_prefix(' ').filter(|rest| !rest.contains(' '))?;
        Some(Way { is_eager: protocol == "eager", operation: operation.into() })
    }
}

/// One figure to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    pub test: Test,
    pub size: u64,
}

/// The nanoseconds that one message took in each round.
pub struct Series {
    /// `None` is the planner's own choice.
    pub way: Option<Way>,
    pub probe: Probe,
    pub route: String,
    pub rounds: Vec<f64>,
}

pub struct Lane<'m> {
    leader: &'m Leader,
    options: &'m Options,
    /// Such as `mm/memory`, or `tcp/eth0->eth1`.
    pub name: String,
    pub plugin: String,
    pub device: String,
    /// The operator's settings, narrowed to this lane and with no route forced.
    pub settings: Settings,
    /// The table with the costs in force.
    pub automatic: Explanation,
    /// Every route, with eager ones as long as the peer takes them.
    routes: Vec<Threshold>,
}

impl<'m> Lane<'m> {
    /// The control lane that these transports give.
    pub fn find(leader: &'m Leader, options: &'m Options, settings: &Settings, transports: &str) -> Result<Lane<'m>> {
        let explain =
            |settings: &Settings, forced| leader.session(settings, &setup(settings, forced), |it| it.explain());
        let mut settings = settings.clone();
        Forced::default().apply(settings.set("transports", transports)?)?;
        let name = explain(&settings, Forced::default())?.control_lane;
        let (plugin, devices) = name.split_once('/').with_context(|| format!("the lane {name} names no device"))?;
        let (plugin, device) = (plugin.to_owned(), devices.split("->").next().unwrap_or(devices).to_owned());
        settings.set("transports", &plugin)?.set("devices", &device)?;
        let automatic = explain(&settings, Forced::default())?;
        let routes = explain(&settings, Forced { operation: None, is_eager: Some(true) })?.routes;
        Ok(Lane { leader, options, name, plugin, device, settings, automatic, routes })
    }

    /// Eager frames, which every lane has, come first.
    pub fn ways(&self) -> Vec<Way> {
        let mut ways: Vec<_> = self.routes.iter().filter_map(|route| Way::of(route, &self.name)).collect();
        ways.sort_by_key(|way| (way.operation != "frames", way.operation.clone(), !way.is_eager));
        ways.dedup();
        ways
    }

    /// Takes each figure by each way that carries its size. The ways take turns, so that a machine whose speed drifts
    /// favours none. A way that the system turns down, so that another route serves, yields nothing.
    pub fn time(&self, ways: &[Option<Way>], probes: &[Probe]) -> Result<Vec<Series>> {
        let (mut all, rounds) = (Vec::<Series>::new(), self.options.rounds);
        for round in 0..rounds as usize {
            output::progress(format_args!("{}: round {} of {rounds}", output::printable(&self.name), round + 1));
            for way in ways.iter().cycle().skip(round % ways.len().max(1)).take(ways.len()) {
                for (probe, nanoseconds, route) in self.time_once(way.as_ref(), probes)? {
                    match all.iter_mut().find(|it| (&it.way, it.probe) == (way, probe)) {
                        Some(series) => series.rounds.push(nanoseconds),
                        None => all.push(Series { way: way.clone(), probe, route, rounds: vec![nanoseconds] }),
                    }
                }
            }
        }
        Ok(all)
    }

    /// Fails if the times say more of the host's other work than of the lane.
    pub fn check_steady(&self, series: &[Series]) -> Result<()> {
        if self.options.force {
            return Ok(());
        }
        let (unsteady, all) = (series.iter().filter(|it| is_unsteady(&it.rounds)).count(), series.len());
        let (waiting, remedy) = (part_spent_waiting().unwrap_or(0.0), "tune on an idle host, or pass --force");
        ensure!(waiting <= MOST_WAITING, "other work took {:.0}% of this side's CPU; {remedy}", 100.0 * waiting);
        ensure!(3 * unsteady <= all, "{unsteady} of {all} times on {} varied too much; {remedy}", self.name);
        Ok(())
    }

    fn time_once(&self, way: Option<&Way>, probes: &[Probe]) -> Result<Vec<(Probe, f64, String)>> {
        let forced = Forced { operation: way.map(|it| it.operation.clone()), is_eager: way.map(|it| it.is_eager) };
        let carries = |rows: &[Threshold], size| {
            let mut rows = rows.iter().filter(|row| (row.first..=row.last).contains(&size));
            way.is_none() || rows.any(|row| Way::of(row, &self.name).as_ref() == way)
        };
        self.leader.session(&self.settings, &setup(&self.settings, forced), |session| {
            let mut figures = Vec::new();
            for &probe in probes.iter().filter(|probe| carries(&self.routes, probe.size)) {
                let job = Job::plain(probe.test, probe.size as usize);
                let it = self.leader.measure(session, job, Length::About(self.options.time))?;
                let microseconds = if probe.test.is_ping_pong() { it.latency_us } else { it.rate_mps.recip() };
                figures.push((probe, 1e3 * microseconds, it.route));
            }
            let table = session.explain()?.thresholds;
            figures.retain(|(probe, ..)| carries(&table, probe.size));
            Ok(figures)
        })
    }
}

/// Whether the middle half of some times spreads widely.
fn is_unsteady(rounds: &[f64]) -> bool {
    let (mut sorted, quarter) = (rounds.to_vec(), rounds.len() / 4);
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() - 1 - quarter] > WIDEST_SPREAD * sorted[quarter]
}

/// How much of the time that this thread was ready to run it has waited for a CPU.
fn part_spent_waiting() -> Option<f64> {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    let mut times = text.split(' ').map(|it| it.parse::<f64>().ok());
    let (ran, waited) = (times.next()??, times.next()??);
    Some(waited / (ran + waited).max(1.0))
}

fn setup(settings: &Settings, forced: Forced) -> Setup {
    Setup { transports: Some(settings.transports().to_string()), threads: 1, sleep: false, forced: Some(forced) }
}
