//! One thread's half of a job, in rounds: fill the buffers, run a timed loop, verify the buffers.
//!
//! Usually all messages share a buffer and one round has them all. With `--check` each has its own, so there are many
//! short rounds. The timed loop is the same.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use laneway::{Class, Context, RemoteRegion};

use super::job::{Job, Side, Test};
use super::loops::{self, Burst, Driver, Exchange, Idle};
use super::memory::Buffer;
use super::messages::{Active, Ends, Reading, Stream, Tagged};
use super::pattern;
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

/// What one side tells the other of its buffers.
pub type Card = (Class, Vec<u8>);

pub struct Player {
    job: Job,
    side: Side,
    outgoing: Buffer,
    incoming: Buffer,
    region: Option<RemoteRegion>,
    /// The classes of the two sides' buffers, this one's first.
    classes: [Class; 2],
    watch: Stopwatch,
    /// Moves on alike at both sides, so that no two messages have the same pattern.
    seed: u64,
}

impl Player {
    pub fn new(context: &Context, job: Job, side: Side, thread: usize) -> Result<Player> {
        let (sends, receives) = Player::directions(job.test, side);
        let buffer = |is_used| match is_used {
            true if !job.memory_of(side).is_host() => {
                Buffer::on_device(job.size, job.slots(), context, job.memory_of(side))
            }
            true => Buffer::new(job.size, job.slots(), job.test.is_one_sided().then_some(context)),
            false => Buffer::new(0, 1, None),
        };
        let (outgoing, incoming, seed) = (buffer(sends)?, buffer(receives)?, ((thread as u64) << 56) + 1);
        let classes = [if sends { &outgoing } else { &incoming }.class(context), Class::HOST];
        Ok(Player { job, side, outgoing, incoming, region: None, classes, watch: Stopwatch::new(), seed })
    }

    /// Whether data leaves a side, and whether data reaches it.
    pub fn directions(test: Test, side: Side) -> (bool, bool) {
        let leads = side == Side::Leader;
        match test {
            _ if test.ways() > 1.0 => (true, true),
            Test::Fadd => (false, true),
            Test::Get => (!leads, leads),
            _ => (leads, !leads),
        }
    }

    /// The class of this side's buffers, and the key of the one that the other side accesses, or nothing.
    pub fn card(&self) -> Card {
        let accessed = if self.job.test == Test::Get { &self.outgoing } else { &self.incoming };
        (self.classes[0], if self.job.test.is_one_sided() { accessed.key() } else { Vec::new() })
    }

    pub fn accept_card(&mut self, context: &Context, (class, key): &Card) -> Result<()> {
        (self.classes[1], self.region) = (*class, (!key.is_empty()).then(|| context.open_remote(key)).transpose()?);
        Ok(())
    }

    /// The way that the job's data goes.
    pub fn route(&self, driver: Driver) -> Result<String> {
        let ([ours, theirs], size) = (self.classes, self.job.size as u64);
        if !self.job.memory.are_host() {
            let (from, to) = if self.job.test == Test::Get { (theirs, ours) } else { (ours, theirs) };
            let row = driver.peer.explain(from, to)?.thresholds.into_iter().find(|row| size <= row.last);
            return row.and_then(|row| row.route).context("no route is left for this size");
        }
        if self.region.as_ref().is_some_and(|region| region.mapped().is_some()) {
            return Ok("mapped memory".into());
        }
        Ok(driver.peer.route(size)?)
    }

    /// Runs `count` iterations, after a warm-up unless checking. `align` returns once all of this side's threads have called it.
    pub fn play(&mut self, driver: Driver, count: u64, align: impl Fn()) -> Result<Timing> {
        let mut timing = Timing::default();
        if self.job.check {
            let slots = self.job.slots() as u64;
            for first in (0..count).step_by(slots as usize) {
                let count = slots.min(count - first);
                self.fill(driver, count)?;
                self.run(driver, count, &align, &mut timing)?;
                self.verify(driver, count)?;
            }
        } else {
            self.fill(driver, count)?;
            if count >= 10 {
                self.run(driver, count / 10, &align, &mut Timing::default())?;
                // Or what the warm-up left would pass for the data of the timed run.
                self.spoil(driver, count)?;
            }
            self.run(driver, count, &align, &mut timing)?;
            self.verify(driver, count)?;
        }
        Ok(timing)
    }

    /// The messages of a round that have a slot of their own.
    fn distinct(&self, count: u64) -> std::ops::Range<u64> {
        0..count.min(self.job.slots() as u64)
    }

    fn seed(&self, sender: Side, message: u64) -> u64 {
        2 * (self.seed + message) + u64::from(sender == Side::Leader)
    }

    fn fill(&mut self, driver: Driver, count: u64) -> Result<()> {
        self.seed += self.job.slots() as u64;
        for message in self.distinct(count) {
            let seed = self.seed(self.side, message);
            pattern::fill(self.outgoing.bytes(message), seed);
        }
        self.outgoing.upload(driver)
    }

    fn spoil(&mut self, driver: Driver, count: u64) -> Result<()> {
        self.incoming.download(driver)?;
        for message in self.distinct(count) {
            self.incoming.bytes(message).iter_mut().step_by(SPOILED_EVERY).for_each(|byte| *byte = !*byte);
        }
        self.incoming.upload(driver)
    }

    fn verify(&mut self, driver: Driver, count: u64) -> Result<()> {
        self.incoming.download(driver)?;
        let Job { test, size, .. } = self.job;
        if test == Test::Fadd {
            return self.verify_sums(count);
        }
        let sender = if self.side == Side::Leader { Side::Follower } else { Side::Leader };
        for message in self.distinct(count) {
            let seed = self.seed(sender, message);
            let bytes = self.incoming.bytes(message);
            // The last byte of a watched put has been seen to be right already.
            let length = bytes.len() - usize::from(test == Test::PutLat && self.job.memory.are_host());
            if let Some(offset) = pattern::first_wrong(&bytes[..length], seed) {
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
        let Job { test, window, check, read, memory, .. } = self.job;
        for message in self.distinct(count) {
            match test {
                Test::PutLat if memory.are_host() => self.incoming.slots().store_last_byte(message, 0),
                Test::Fadd => self.incoming.bytes(message).fill(0),
                _ => {}
            }
        }
        let ends = Ends { driver, outgoing: self.outgoing.slots(), incoming: self.incoming.slots() };
        let burst = Burst::new(count, window);
        let active = test
            .is_active()
            .then(|| Active::new(ends, window, if check || !memory.are_host() { 0 } else { count - 1 }));
        align();
        barrier(driver)?;
        self.watch.start();
        match (test, active) {
            (_, Some(active)) => self.exchange(driver, active, burst)?,
            _ if read => self.exchange(driver, Reading(Tagged(ends)), burst)?,
            (Test::TagLat | Test::TagBw | Test::TagBibw, _) => self.exchange(driver, Tagged(ends), burst)?,
            (Test::StreamLat | Test::StreamBw, _) => self.exchange(driver, Stream(ends), burst)?,
            _ => self.access(ends, burst)?,
        }
        barrier(driver)?;
        let (elapsed, laps) = self.watch.stop();
        timing.elapsed += elapsed;
        if timing.samples.len() < MAX_SAMPLES {
            let whole = (laps.len() == 0).then(|| elapsed.as_secs_f64() / count as f64);
            let messages = test.ways() * if test.is_ping_pong() { 1.0 } else { burst.batch as f64 };
            timing.samples.extend(laps.map(|lap| lap / messages).chain(whole));
        }
        Ok(())
    }

    fn exchange<'w>(&mut self, driver: Driver<'w>, mut way: impl Exchange<'w>, burst: Burst) -> Result<()> {
        match (self.side, self.job.test.is_ping_pong()) {
            _ if self.job.test == Test::TagBibw => burst.swap(driver, &mut self.watch, way),
            (Side::Leader, true) => loops::ping(driver, way, burst.count, &mut self.watch),
            (Side::Follower, true) => loops::pong(driver, way, burst.count),
            (Side::Leader, false) => burst.issue(driver, &mut self.watch, move |at| way.send(at), |_, _| ()),
            (Side::Follower, false) => burst.absorb(way),
        }
    }

    fn access(&mut self, ends: Ends, burst: Burst) -> Result<()> {
        let (Job { test, size, pieces, memory, .. }, driver) = (self.job, ends.driver);
        if self.side == Side::Follower && test != Test::PutLat {
            // The target only makes progress, which it does in the closing barrier.
            return Ok(());
        }
        let region = self.region.take().context("the other side sent no key")?;
        let initiator = Initiator { ends, region: &region, burst, watch: &mut self.watch };
        match test {
            Test::PutLat if driver.idle == Idle::Sleep || !memory.are_host() => {
                self.exchange(driver, Notified(ends, &region), burst)
            }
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
