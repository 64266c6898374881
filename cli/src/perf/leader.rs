//! The side that gives the orders, and times each job.

use std::time::{Duration, Instant};

use anyhow::Result;
use laneway::Settings;

use super::channel::Channel;
use super::cpus::Placement;
use super::figures::Figures;
use super::job::{Job, Side};
use super::session::{Carried, Order, Session, Setup};
use super::{network, ports};

pub struct Leader {
    pub channel: Channel,
    pub placement: Placement,
}

/// How long to measure a job.
#[derive(Clone, Copy)]
pub enum Length {
    Iterations(u64),
    About(Duration),
}

impl Leader {
    /// Runs `work` against the host that listens at `connect`, or else a second process.
    pub fn with<T>(connect: Option<&str>, cpus: &[usize], work: impl FnOnce(&Leader) -> Result<T>) -> Result<T> {
        let Some(address) = connect else { return Leader::with_child(ports::LOOPBACK, cpus, work) };
        let placement = Placement::new(cpus, false)?;
        Leader::over(Channel::over_network(network::connect(address, "perf")?)?, placement, work)
    }

    /// Runs `work` against a second process, which has these `devices`.
    pub fn with_child<T>(devices: &str, cpus: &[usize], work: impl FnOnce(&Leader) -> Result<T>) -> Result<T> {
        let placement = Placement::new(cpus, true)?;
        Leader::over(Channel::to_child(devices, cpus.iter().map(|cpu| format!("--cpus={cpu}")))?, placement, work)
    }

    /// Runs `work` against whichever follower is at the channel's other end.
    pub fn over<T>(channel: Channel, placement: Placement, work: impl FnOnce(&Leader) -> Result<T>) -> Result<T> {
        let leader = Leader { channel, placement };
        leader.channel.conduct(|| work(&leader).and_then(|outcome| leader.channel.say(&Order::Leave).map(|()| outcome)))
    }

    /// Runs `work` on fresh workers at both sides.
    pub fn session<T>(
        &self,
        settings: &Settings,
        setup: &Setup,
        work: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let Leader { channel, placement } = self;
        // A mistake in the settings is then this side's error, and not the follower's.
        let context = setup.open(settings)?;
        channel.say(&Order::Open(setup.clone()))?;
        let mut session = Session::open(channel, Side::Leader, context, setup, placement)?;
        let outcome = channel.or_fail(work(&mut session));
        channel.or_fail(channel.say(&Order::Close));
        session.close().map(|()| outcome)
    }

    /// The bytes of payload that each lane has carried so far: as this side counts them, and then as the other does.
    pub fn carried(&self, session: &Session) -> Result<[Carried; 2]> {
        self.channel.say(&Order::Count)?;
        Ok([session.carried()?, self.channel.hear()?])
    }

    pub fn measure(&self, session: &mut Session, job: Job, length: Length) -> Result<Figures> {
        self.channel.say(&Order::Prepare(job))?;
        session.prepare(job)?;
        let mut play = |count| {
            self.channel.say(&Order::Play(count))?;
            let timings = session.play(count)?;
            Ok(Figures::new(job, count, timings, session.route()?))
        };
        match length {
            Length::Iterations(count) => play(count),
            Length::About(time) => play_for(time, play),
        }
    }
}

/// Plays ever more iterations, until they show how many fill `time` or have all but filled it.
fn play_for(time: Duration, mut play: impl FnMut(u64) -> Result<Figures>) -> Result<Figures> {
    const MOST_GROWTH: f64 = 10.0;
    let mut count = 1;
    loop {
        let start = Instant::now();
        let figures = play(count)?;
        // Checking every byte can take far longer than moving it, and it too must fit in the time.
        let took = if figures.job.check { start.elapsed().as_secs_f64() } else { figures.seconds };
        let growth = time.as_secs_f64() / took;
        // The very first message pays for setting things up, so alone it counts only if it is slow by any measure.
        if growth <= 1.5 && (count > 1 || took > 1.0) {
            return Ok(figures);
        }
        // A run that cannot be the last aims at a fifth of the time.
        let growth = if growth > MOST_GROWTH { (growth / 5.0).min(MOST_GROWTH) } else { growth };
        count = ((count as f64 * growth) as u64).max(count + 1);
    }
}
