//! One side's context, with a worker for each thread, and the orders that both sides carry out on it.

use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use laneway::{Class, Context, EndpointId, Explanation, Settings, Worker};
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::cpus::{self, Placement};
use super::job::{Job, MAX_THREADS, Side};
use super::loops::{Driver, Idle};
use super::memory;
use super::round::{self, Card, Player, Timing};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);

/// Lanes, each with the bytes of payload that it has carried.
pub type Carried = Vec<(String, u64)>;

/// What the leader tells the follower, and then does itself.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Open(Setup),
    Prepare(Job),
    Play(u64),
    Count,
    Close,
    Leave,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub transports: Option<String>,
    pub threads: usize,
    pub sleep: bool,
    pub forced: Option<Forced>,
}

impl Setup {
    pub fn open(&self, settings: &Settings) -> Result<Context> {
        let mut settings = crate::setup::with_transports(settings, self.transports.as_deref())?;
        self.forced.iter().try_for_each(|forced| forced.apply(&mut settings))?;
        Ok(laneway::open_with(settings)?)
    }
}

/// A route that both sides keep to, in place of whatever their settings force. The default is the planner's choice.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Forced {
    pub operation: Option<String>,
    pub is_eager: Option<bool>,
}

impl Forced {
    pub fn apply(&self, settings: &mut Settings) -> Result<()> {
        let threshold = self.is_eager.map_or("auto", |is_eager| if is_eager { "inf" } else { "0" });
        settings.set("route", self.operation.as_deref().unwrap_or("auto"))?;
        settings.set("rendezvous_threshold", threshold)?.set("local_rendezvous_threshold", "same")?;
        Ok(())
    }
}

struct Seat {
    worker: Worker,
    peer: EndpointId,
    cpu: usize,
    player: Option<Player>,
}

pub struct Session<'c> {
    pub context: Context,
    channel: &'c Channel,
    side: Side,
    idle: Idle,
    seats: Vec<Seat>,
}

impl<'c> Session<'c> {
    /// Connects each thread's worker to its partner.
    pub fn open(
        channel: &'c Channel,
        side: Side,
        context: Context,
        setup: &Setup,
        placement: &Placement,
    ) -> Result<Session<'c>> {
        ensure!((1..=MAX_THREADS).contains(&setup.threads), "cannot run {} threads", setup.threads);
        let cpus = placement.of(side, setup.threads);
        cpus::pin(cpus[0])?;
        let workers = cpus.iter().map(|_| context.worker()).collect::<Result<Vec<_>, _>>()?;
        let addresses = swap(channel, workers.iter().map(|worker| worker.address().to_string()).collect())?;
        let mut seats = Vec::new();
        for ((worker, address), cpu) in workers.into_iter().zip(addresses).zip(cpus) {
            let peer = channel.or_fail(address.parse().and_then(|it| worker.connect(&it)).map_err(Into::into)).id();
            seats.push(Seat { worker, peer, cpu, player: None });
        }
        let idle = match (setup.sleep, placement.is_crowded(side, setup.threads)) {
            (true, _) => Idle::Sleep,
            (false, true) => Idle::Yield,
            (false, false) => Idle::Spin,
        };
        let mut session = Session { context, channel, side, idle, seats };
        session.on_each_thread(|driver, _| {
            driver.finish(driver.peer.connected().timeout(CONNECT_LIMIT)).context("cannot connect the workers")?;
            round::barrier(driver)
        });
        Ok(session)
    }

    /// Makes a job's buffers, and tells the other side of them.
    pub fn prepare(&mut self, job: Job) -> Result<()> {
        job.validate().map_err(|why| anyhow!("the other side asked for a test beyond the limits: {why}"))?;
        self.seats.iter_mut().for_each(|seat| seat.player = None);
        // The leader goes first, so that on one host the follower sees what memory is left.
        let their_cards = (self.side == Side::Follower).then(|| self.channel.hear()).transpose()?;
        let (sends, receives) = Player::directions(job.test, self.side);
        let buffers = self.seats.len() * job.slots() * (usize::from(sends) + usize::from(receives));
        memory::ensure_available(job.size.saturating_mul(buffers))?;
        let mut players = Vec::new();
        for (thread, seat) in self.seats.iter().enumerate() {
            // Memory comes from the node of the CPU that first touches it.
            cpus::pin(seat.cpu)?;
            players.push(Player::new(&self.context, job, self.side, thread)?);
        }
        self.channel.say(&players.iter().map(Player::card).collect::<Vec<_>>())?;
        let their_cards: Vec<Card> = their_cards.map_or_else(|| self.channel.hear(), Ok)?;
        for ((seat, mut player), card) in self.seats.iter_mut().zip(players).zip(their_cards) {
            player.accept_card(&self.context, &card)?;
            seat.player = Some(player);
        }
        Ok(())
    }

    /// Runs the job on every thread, and returns once both sides have verified their data.
    pub fn play(&mut self, count: u64) -> Result<Vec<Timing>> {
        ensure!((1..1 << 48).contains(&count), "cannot run {count} iterations");
        let threads = Barrier::new(self.seats.len());
        let timings = self.on_each_thread(|driver, player| {
            player.context("no test was prepared")?.play(driver, count, || _ = threads.wait())
        });
        swap(self.channel, vec![()])?;
        Ok(timings)
    }

    /// The route that the job took.
    pub fn route(&self) -> Result<String> {
        let Seat { worker, peer, player, .. } = &self.seats[0];
        player.as_ref().context("no test was prepared")?.route(Driver {
            worker,
            peer: worker.endpoint(*peer),
            idle: self.idle,
        })
    }

    /// The threshold table for host memory.
    pub fn explain(&self) -> Result<Explanation> {
        let Seat { worker, peer, .. } = &self.seats[0];
        Ok(worker.endpoint(*peer).explain(Class::HOST, Class::HOST)?)
    }

    /// What the first thread has counted.
    pub fn carried(&self) -> Result<Carried> {
        let Seat { worker, peer, .. } = &self.seats[0];
        let lanes = worker.endpoint(*peer).counters()?.lanes.into_iter();
        Ok(lanes.map(|it| (it.lane, it.sent_bytes + it.received_bytes)).collect())
    }

    /// Waits for the first thread's endpoint to fail, and returns why it did, or that the time is up.
    pub fn wait_for_loss(&self, limit: Duration) -> Result<()> {
        let Seat { worker, peer, .. } = &self.seats[0];
        let driver = Driver { worker, peer: worker.endpoint(*peer), idle: self.idle };
        driver.finish(driver.peer.lost().timeout(limit))
    }

    pub fn close(self) -> Result<()> {
        self.seats.into_iter().try_for_each(|seat| seat.worker.close()).context("cannot close a worker")
    }

    fn on_each_thread<T: Send>(&mut self, work: impl Fn(Driver, Option<&mut Player>) -> Result<T> + Sync) -> Vec<T> {
        let Session { channel, idle, .. } = *self;
        let run = &|Seat { worker, peer, cpu, player }: &mut Seat| {
            let driver = Driver { worker, peer: worker.endpoint(*peer), idle };
            channel.or_fail(cpus::pin(*cpu).and_then(|()| work(driver, player.as_mut())))
        };
        if let [only] = &mut self.seats[..] {
            return vec![run(only)];
        }
        std::thread::scope(|scope| {
            let start = |seat| std::thread::Builder::new().spawn_scoped(scope, move || run(seat));
            let threads =
                self.seats.iter_mut().map(|seat| channel.or_fail(start(seat).context("cannot start a thread")));
            let threads: Vec<_> = threads.collect();
            threads.into_iter().map(|thread| channel.or_fail(thread.join().ok().context("a thread panicked"))).collect()
        })
    }
}

/// Gives the other side a list, and takes one as long from it.
fn swap<T: Serialize + serde::de::DeserializeOwned>(channel: &Channel, ours: Vec<T>) -> Result<Vec<T>> {
    channel.say(&ours)?;
    let theirs: Vec<T> = channel.hear()?;
    ensure!(theirs.len() == ours.len(), "the other side is out of step");
    Ok(theirs)
}
