//! The checks of a trial, as the leading child does them with `perf`'s jobs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use laneway::Error;
use serde::{Deserialize, Serialize};

use super::child::Seat;
use super::report::Figure;
use crate::perf::channel::Channel;
use crate::perf::figures::Figures;
use crate::perf::job::{Job, Test};
use crate::perf::kinds::Kinds;
use crate::perf::leader::{Leader, Length};
use crate::perf::session::{Carried, Session, Setup};
use crate::{setup, size};

/// Each kind of transfer, and the test that makes it.
pub const TRANSFERS: [(&str, Test); 6] = [
    ("tagged", Test::TagBibw),
    ("active", Test::AmBw),
    ("stream", Test::StreamBw),
    ("put", Test::PutBw),
    ("get", Test::Get),
    ("atomics", Test::Fadd),
];
const KEEPALIVE: &str = "keepalive";
const QUICK_KEEPALIVE: Duration = Duration::from_secs(3);
/// For a plugin that has no such setting.
const USUAL_KEEPALIVE: Duration = Duration::from_secs(10);
/// A death is noticed within twice the keepalive, and an adapter may stretch its timers by four.
const STRETCH: u32 = 8;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Connect,
    Transfer(Test, Kinds),
    Speed(Kinds),
    /// The parent judges this one, by how both children end.
    Close,
    Kill,
}

impl Step {
    pub fn name(self) -> String {
        let place = |memory: Kinds| if memory.are_host() { "host" } else { "device" };
        match self {
            Step::Connect => "connect".into(),
            Step::Transfer(test, memory) => {
                let kind = TRANSFERS.iter().find(|it| it.1 == test).map_or("transfer", |it| it.0);
                format!("{kind}, {} memory", place(memory))
            }
            Step::Speed(memory) => format!("speed, {} memory", place(memory)),
            Step::Close => "close".into(),
            Step::Kill => "kill".into(),
        }
    }
}

/// What the leading child tells its parent, among the orders for the follower. A failure ends the child instead.
#[derive(Serialize, Deserialize)]
pub enum Told {
    Passed(String, Vec<Figure>),
    /// Kill the follower, answer when it is dead, and then allow this much more time.
    KillFollower(Duration),
}

pub fn lead(channel: Channel, seat: &Seat, steps: &[Step], is_quick: bool) -> Result<()> {
    let mut settings = seat.settings()?;
    let setup = Setup { transports: Some(seat.transports()), threads: 1, sleep: false, forced: None };
    Leader::over(channel, seat.placement()?, |leader| {
        if is_quick && steps.contains(&Step::Kill) {
            let unopened = laneway::open_with(setup::with_transports(&settings, Some("^all"))?)?;
            if keepalive(&unopened, &seat.plugin).is_some_and(|it| it > QUICK_KEEPALIVE) {
                settings.set(&format!("{}.{KEEPALIVE}", seat.plugin), &format!("{QUICK_KEEPALIVE:?}"))?;
            }
        }
        leader.session(&settings, &setup, |session| {
            let mut runner = Runner { leader, session, plugin: &seat.plugin, is_quick };
            steps.iter().try_for_each(|&step| {
                let told = match step {
                    Step::Connect => runner.connect(),
                    Step::Transfer(test, memory) => runner.transfer(test, memory),
                    Step::Speed(memory) => runner.speed(memory),
                    Step::Kill => runner.kill(),
                    Step::Close => return Ok(()),
                };
                leader.channel.say(&told?)
            })
        })
    })
}

fn keepalive(context: &laneway::Context, plugin: &str) -> Option<Duration> {
    let mut settings = context.plugins().iter().filter(|it| it.name == plugin).flat_map(|it| &it.settings);
    size::parse_time(&settings.find(|it| it.name == KEEPALIVE)?.value).ok()
}

struct Runner<'a, 'c> {
    leader: &'a Leader,
    session: &'a mut Session<'c>,
    plugin: &'a str,
    is_quick: bool,
}

impl Runner<'_, '_> {
    fn connect(&self) -> Result<Told> {
        let lane = self.session.explain()?.control_lane;
        ensure!(is_of(self.plugin, &lane), "{lane} carries the messages, in place of {}", self.plugin);
        Ok(Told::Passed(format!("by {lane}"), Vec::new()))
    }

    fn transfer(&mut self, test: Test, memory: Kinds) -> Result<Told> {
        // Sizes, each with a count. The long runs of short messages use up a link's credit and wrap its rings.
        let runs: &[(usize, u64)] = match (test, self.is_quick) {
            (Test::Fadd, true) => &[(4, 20), (8, 20)],
            (Test::Fadd, false) => &[(4, 2000), (8, 2000)],
            (_, true) => &[(8, 20), (256 << 10, 2)],
            (_, false) => &[(8, 2000), (8 << 10, 500), (4 << 20, 4)],
        };
        let (mut sizes, mut lanes, mut route) = (Vec::new(), Vec::new(), String::new());
        for &(size, count) in runs {
            let window = test.default_window().min(count as usize);
            let job = Job { check: true, window, memory, ..Job::plain(test, size) };
            let (figures, carriers) = self.measure(job, Length::Iterations(count))?;
            lanes.extend(carriers);
            route = figures.route;
            sizes.push(size::display(size as u64));
        }
        lanes.sort();
        lanes.dedup();
        let mut reason = format!("{} checked, by {}", sizes.join(", "), lanes.join(" + "));
        if !memory.are_host() {
            // The route shows whether the adapter reached the GPU, or the bytes were staged.
            reason += &format!(", between {} and {}; the largest as {route}", memory.0[0], memory.0[1]);
        }
        Ok(Told::Passed(reason, Vec::new()))
    }

    fn speed(&mut self, memory: Kinds) -> Result<Told> {
        let (large, time) = if self.is_quick { (64 << 10, 30) } else { (1 << 20, 500) };
        let (mut figures, mut texts) = (Vec::new(), Vec::new());
        for (test, size) in [(Test::TagLat, 8), (Test::TagBw, 8), (Test::TagBw, large), (Test::PutBw, large)] {
            let job = Job { memory, ..Job::plain(test, size) };
            let figure = Figure::from(self.measure(job, Length::About(Duration::from_millis(time)))?.0);
            texts.push(figure.to_string());
            figures.push(figure);
        }
        Ok(Told::Passed(texts.join(", "), figures))
    }

    /// Runs a job, and returns its figures and the plugin's lanes that carried it.
    fn measure(&mut self, job: Job, length: Length) -> Result<(Figures, Vec<String>)> {
        let mut measure = || {
            let before = self.leader.carried(self.session)?;
            let figures = self.leader.measure(self.session, job, length)?;
            let after = self.leader.carried(self.session)?;
            // An atomic's word is no payload. It goes by the control lane, which has been seen to be the plugin's.
            let payload = if job.test == Test::Fadd { 0 } else { job.size as u64 * figures.iterations };
            let mut lanes = carriers(self.plugin, payload, &before, &after)?;
            if lanes.is_empty() {
                lanes.push(self.session.explain()?.control_lane);
            }
            anyhow::Ok((figures, lanes))
        };
        measure().with_context(|| format!("{} at {}", job.test, size::display(job.size as u64)))
    }

    /// The parents keep the follower's death from the channel, so only the library can tell of it.
    fn kill(&mut self) -> Result<Told> {
        self.measure(Job::plain(Test::TagLat, 8), Length::Iterations(2))?;
        let keepalive = keepalive(&self.session.context, self.plugin).unwrap_or(USUAL_KEEPALIVE);
        let limit = keepalive * STRETCH;
        self.leader.channel.say(&Told::KillFollower(limit))?;
        self.leader.channel.hear::<()>()?;
        let start = Instant::now();
        let error = self.session.wait_for_loss(limit).err().context("the wait for the peer's loss succeeded")?;
        let took = start.elapsed().as_secs_f64();
        match error.downcast_ref() {
            Some(Error::PeerLost(_)) => {
                Ok(Told::Passed(format!("noticed in {took:.1} s, with a keepalive of {keepalive:?}"), Vec::new()))
            }
            Some(Error::TimedOut) => bail!("not noticed within {limit:?}, with a keepalive of {keepalive:?}"),
            _ => Err(anyhow!("it was not told as a lost peer, but as: {error}")),
        }
    }
}

fn is_of(plugin: &str, lane: &str) -> bool {
    lane.split_once('/').is_some_and(|(owner, _)| owner == plugin)
}

/// The lanes whose counts grew, as this side names them. All must be the plugin's, and account for the payload.
fn carriers(plugin: &str, payload: u64, before: &[Carried; 2], after: &[Carried; 2]) -> Result<Vec<String>> {
    let (mut lanes, mut total) = ([Vec::new(), Vec::new()], 0u64);
    for side in 0..2 {
        let before: BTreeMap<_, _> = before[side].iter().cloned().collect();
        for (lane, bytes) in &after[side] {
            let more = bytes.saturating_sub(before.get(lane).copied().unwrap_or(0));
            ensure!(more == 0 || is_of(plugin, lane), "{lane} carried {more} bytes, in place of {plugin}");
            lanes[side].extend((more > 0).then(|| lane.clone()));
            total = total.saturating_add(more);
        }
    }
    ensure!(total >= payload, "the lanes of {plugin} account for only {total} of {payload} bytes");
    let [ours, _] = lanes;
    Ok(ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_plugins_own_lanes_may_carry_and_they_must_carry_all() {
        let counts = |ours: u64, lane: &str, theirs: u64| [vec![("rc/a".into(), ours)], vec![(lane.into(), theirs)]];
        let judge = |lane, theirs| carriers("rc", 100, &counts(500, lane, 7), &counts(540, lane, theirs));
        assert_eq!(judge("rc/b", 67).unwrap(), ["rc/a"]);
        assert!(judge("rc/b", 66).unwrap_err().to_string().contains("only 99 of 100"));
        assert!(judge("tcp/lo", 67).unwrap_err().to_string().contains("tcp/lo carried 60"));
        assert!(judge("rc_other/b", 67).is_err());
    }
}
