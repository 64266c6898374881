//! One thread's half of a job, in rounds: fill the buffers, run a timed loop, verify the buffers.
//!
//! Usually all messages share a buffer and one round has them all. With `--check` each has its own, so there are many
//! short rounds. The timed loop is the same.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use laneway::{Context, RemoteRegion};

use super::job::{Job, Side, Test};
use super::loops::{self, Burst, Driver, Exchange, Idle};
use super::memory::{self, Buffer};
use super::messages::{Active, Ends, Stream, Tagged};
use super::remote::{Initiator, Notified, Watched};
use super::stopwatch::Stopwatch;

const BARRIER_TAG: u64 = 0xba22;
const SPOILED_EVERY: usize = 1024;
const MAX_SAMPLES: usize = 1 << 20;

/// What a thread measured.
#[derive(Default)]
pub struct Timing {
    pub elapsed: Duration,
    /// Seconds for one message, one way.
    pub samples: Vec<f64>,
}

pub struct Player {
    job: Job,
    side: Side,
    outgoing: Buffer,
    incoming: Buffer,
    region: Option<RemoteRegion>,
    watch: Stopwatch,
    /// Moves on alike at both sides, so that no two messages have the same pattern.
    seed: u64,
}

impl Player {
    pub fn new(context: &Context, job: Job, side: Side, thread: usize) -> Result<Player> {
        let (sends, receives) = Player::directions(job.test, side);
        let buffer = |is_used| match is_used {
            true => Buffer::new(job.size, job.slots(), job.test.is_one_sided().then_some(context)),
            false => Buffer::new(0, 1, None),
        };
        let (outgoing, incoming, seed) = (buffer(sends)?, buffer(receives)?, ((thread as u64) << 56) + 1);
        Ok(Player { job, side, outgoing, incoming, region: None, watch: Stopwatch::new(), seed })
    }

    /// Whether data leaves a side, and whether data reaches it.
    pub fn directions(test: Test, side: Side) -> (bool, bool) {
        let leads = side == Side::Leader;
        match test {
            _ if test.is_ping_pong() => (true, true),
            Test::Fadd => (false, true),
            Test::Get => (!leads, leads),
            _ => (leads, !leads),
        }
    }

    /// The key of the memory that the other side accesses, or nothing.
    pub fn key(&self) -> Vec<u8> {
        if self.job.test == Test::Get { self.outgoing.key() } else { self.incoming.key() }
    }

    pub fn accept_key(&mut self, context: &Context, key: &[u8]) -> Result<()> {
        self.region = (!key.is_empty()).then(|| context.unpack(key)).transpose()?;
        Ok(())
    }

    /// The way that the job's data goes.
    pub fn route(&self, driver: Driver) -> Result<String> {
        if self.region.as_ref().is_some_and(|region| region.mapped().is_some()) {
            return Ok("mapped memory".into());
        }
        Ok(driver.peer.route(self.job.size as u64)?)
    }

    /// Runs `count` iterations, after a warm-up unless checking. `align` returns once all of this side's threads have called it.
    pub fn play(&mut self, driver: Driver, count: u64, align: impl Fn()) -> Result<Timing> {
        let mut timing = Timing::default();
        if self.job.check {
            let slots = self.job.slots() as u64;
            for first in (0..count).step_by(slots as usize) {
                let count = slots.min(count - first);
                self.fill(count);
                self.run(driver, count, &align, &mut timing)?;
                self.verify(count)?;
            }
        } else {
            self.fill(count);
            if count >= 10 {
                self.run(driver, count / 10, &align, &mut Timing::default())?;
                // Or what the warm-up left would pass for the data of the timed run.
                self.incoming.bytes(0).iter_mut().step_by(SPOILED_EVERY).for_each(|byte| *byte = !*byte);
            }
            self.run(driver, count, &align, &mut timing)?;
            self.verify(count)?;
        }
        Ok(timing)
    }

    /// The messages of a round that have a slot of their own.
    fn distinct(&self, count: u64) -> std::ops::Range<u64> {
        0..if self.job.check { count } else { 1 }
    }

    fn seed(&self, sender: Side, message: u64) -> u64 {
        2 * (self.seed + message) + u64::from(sender == Side::Leader)
    }

    fn fill(&mut self, count: u64) {
        self.seed += self.job.slots() as u64;
        for message in self.distinct(count) {
            let seed = self.seed(self.side, message);
            memory::fill(self.outgoing.bytes(message), seed);
        }
    }

    fn verify(&mut self, count: u64) -> Result<()> {
        let Job { test, size, .. } = self.job;
        if test == Test::Fadd {
            return self.verify_sums(count);
        }
        let sender = if self.side == Side::Leader { Side::Follower } else { Side::Leader };
        for message in self.distinct(count) {
            let seed = self.seed(sender, message);
            let bytes = self.incoming.bytes(message);
            // The last byte of a watched put has been seen to be right already.
            let length = bytes.len() - usize::from(test == Test::PutLat);
            if let Some(offset) = memory::first_wrong(&bytes[..length], seed) {
                bail!("wrong data: byte {offset} of a message of {size} bytes is not what was sent");
            }
        }
        Ok(())
    }

    fn verify_sums(&mut self, count: u64) -> Result<()> {
        let (messages, mask) = (self.distinct(count), u64::MAX >> (64 - 8 * self.job.size));
        let mut word = |at| self.incoming.bytes(at).iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        if self.side == Side::Follower {
            ensure!(word(0) == count & mask, "wrong data: {count} additions of one came to {}", word(0));
        } else if self.job.check {
            let mut old: Vec<_> = messages.clone().map(word).collect();
            old.sort_unstable();
            ensure!(old.into_iter().eq(messages), "wrong data: fetch-and-add skipped or repeated a value");
        }
        Ok(())
    }

    /// One timed loop. The clock runs until the other side says that it has everything.
    fn run(&mut self, driver: Driver, count: u64, align: &impl Fn(), timing: &mut Timing) -> Result<()> {
        let Job { test, window, check, .. } = self.job;
        for message in self.distinct(count) {
            match test {
                Test::PutLat => self.incoming.slots().store_last_byte(message, 0),
                Test::Fadd => self.incoming.bytes(message).fill(0),
                _ => {}
            }
        }
        let ends = Ends { driver, outgoing: self.outgoing.slots(), incoming: self.incoming.slots() };
        let burst = Burst::new(count, window);
        let active = matches!(test, Test::AmLat | Test::AmBw)
            .then(|| Active::new(ends, window, if check { 0 } else { count - 1 }));
        align();
        barrier(driver)?;
        self.watch.start();
        match (test, active) {
            (_, Some(active)) => self.exchange(driver, active, burst)?,
            (Test::TagLat | Test::TagBw, _) => self.exchange(driver, Tagged(ends), burst)?,
            (Test::StreamLat | Test::StreamBw, _) => self.exchange(driver, Stream(ends), burst)?,
            _ => self.access(ends, burst)?,
        }
        barrier(driver)?;
        let (elapsed, laps) = self.watch.stop();
        timing.elapsed += elapsed;
        if timing.samples.len() < MAX_SAMPLES {
            let whole = (laps.len() == 0).then(|| elapsed.as_secs_f64() / count as f64);
            let messages = if test.is_ping_pong() { 2.0 } else { burst.batch as f64 };
            timing.samples.extend(laps.map(|lap| lap / messages).chain(whole));
        }
        Ok(())
    }

    fn exchange<'w>(&mut self, driver: Driver<'w>, mut way: impl Exchange<'w>, burst: Burst) -> Result<()> {
        match (self.side, self.job.test.is_ping_pong()) {
            (Side::Leader, true) => loops::ping(driver, way, burst.count, &mut self.watch),
            (Side::Follower, true) => loops::pong(driver, way, burst.count),
            (Side::Leader, false) => burst.issue(driver, &mut self.watch, move |at| way.send(at), |_, _| ()),
            (Side::Follower, false) => burst.absorb(way),
        }
    }

    fn access(&mut self, ends: Ends, burst: Burst) -> Result<()> {
        let (Job { test, size, pieces, .. }, driver) = (self.job, ends.driver);
        if self.side == Side::Follower && test != Test::PutLat {
            // The target only makes progress, which it does in the closing barrier.
            return Ok(());
        }
        let region = self.region.take().context("the other side sent no key")?;
        let initiator = Initiator { ends, region: &region, burst, watch: &mut self.watch };
        match test {
            Test::PutLat if driver.idle == Idle::Sleep => self.exchange(driver, Notified(ends, &region), burst),
            Test::PutLat => self.exchange(driver, Watched(ends, &region), burst),
            Test::Get => initiator.get(),
            Test::Fadd if size == 4 => initiator.fetch_add::<u32>(),
            Test::Fadd => initiator.fetch_add::<u64>(),
            Test::SglBw => initiator.put_lists(pieces),
            _ => initiator.put(),
        }?;
        self.region = Some(region);
        driver.finish(driver.peer.flush())
    }
}

/// Returns once the other side has reached its own.
pub fn barrier(driver: Driver) -> Result<()> {
    let arrived = driver.peer.receive(BARRIER_TAG, ());
    driver.finish(driver.peer.send(BARRIER_TAG, ()))?;
    driver.finish(arrived)
}
