//! Timing chosen routes against the follower, for `laneway tune`.

use std::time::Duration;

use anyhow::Result;
use laneway::{Class, Explanation, Settings};
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::cpus::Placement;
pub use super::job::Test;
use super::job::{Job, Side};
use super::kinds::Kinds;
use super::session::{Order, Session, Setup};
use super::{leader, network};

/// A route that both sides keep to, in place of whatever their settings force. The default is the planner's choice.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Forced {
    pub operation: Option<String>,
    pub is_eager: Option<bool>,
}

impl Forced {
    pub fn applied_to(&self, settings: &Settings) -> Result<Settings> {
        let mut settings = settings.clone();
        let threshold = self.is_eager.map_or("auto", |is_eager| if is_eager { "inf" } else { "0" });
        settings.set("route", self.operation.as_deref().unwrap_or("auto"))?;
        settings.set("rendezvous_threshold", threshold)?.set("local_rendezvous_threshold", "same")?;
        Ok(settings)
    }
}

pub struct Meter {
    channel: Channel,
    placement: Placement,
    time: Duration,
}

impl Meter {
    /// Runs `work` against the host that listens at `connect`, or else a second process. Each figure takes about `time`.
    pub fn with(
        connect: Option<&str>,
        cpus: &[usize],
        time: Duration,
        work: impl FnOnce(&Meter) -> Result<()>,
    ) -> Result<()> {
        let placement = Placement::new(cpus, connect.is_none())?;
        let channel = match connect {
            Some(address) => Channel::over_network(network::connect(address)?)?,
            None => Channel::to_child(cpus)?,
        };
        let meter = Meter { channel, placement, time };
        meter.channel.conduct(|| work(&meter).and_then(|()| meter.channel.say(&Order::Leave)))
    }

    pub fn is_crowded(&self) -> bool {
        self.placement.is_crowded(Side::Leader, 1)
    }

    /// Runs `work` on a fresh pair of workers.
    pub fn session<T>(
        &self,
        settings: &Settings,
        forced: Forced,
        work: impl FnOnce(&mut Timer) -> Result<T>,
    ) -> Result<T> {
        let Meter { channel, placement, .. } = self;
        let context = laneway::open_with(forced.applied_to(settings)?)?;
        let transports = Some(settings.transports().to_string());
        let setup = Setup { transports, threads: 1, sleep: false, forced: Some(forced) };
        channel.say(&Order::Open(setup.clone()))?;
        let mut timer =
            Timer { meter: self, session: Session::open(channel, Side::Leader, context, &setup, placement)? };
        let outcome = channel.or_fail(work(&mut timer));
        channel.or_fail(channel.say(&Order::Close));
        timer.session.close().map(|()| outcome)
    }
}

pub struct Timer<'m> {
    meter: &'m Meter,
    session: Session<'m>,
}

impl Timer<'_> {
    /// The nanoseconds for one message: the median of half a round trip, or the mean in a stream.
    pub fn time(&mut self, test: Test, size: u64) -> Result<f64> {
        let (channel, window, memory) = (&self.meter.channel, test.default_window(), Kinds([Class::HOST; 2]));
        let job = Job { test, size: size as usize, window, pieces: 1, check: false, memory };
        channel.say(&Order::Prepare(job))?;
        self.session.prepare(job)?;
        let play = |count| channel.say(&Order::Play(count)).and_then(|()| self.session.play(count));
        let (count, mut timings) = leader::play_for(self.meter.time, false, play)?;
        let mut timing = timings.pop().unwrap_or_default();
        timing.samples.sort_unstable_by(f64::total_cmp);
        let median = timing.samples.get(timing.samples.len() / 2).filter(|_| test.is_ping_pong());
        Ok(1e9 * median.copied().unwrap_or(timing.elapsed.as_secs_f64() / count as f64))
    }

    /// The route of what was timed last.
    pub fn route(&self) -> Result<String> {
        self.session.route()
    }

    pub fn explain(&self) -> Result<Explanation> {
        self.session.explain()
    }
}
