//! A peer is killed with many requests pending. It polls only when told to, so that it dies at each step in turn.

use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use laneway::{AtomicOp, Endpoint, Error, Region, RemoteRegion, Request, Source, Worker};
use laneway_testing::pair::{pattern, worker};
use laneway_testing::sandbox::{Child, Line, alone};

use crate::rig::*;

const PENDING: usize = 10_000;
const BOUND: Duration = Duration::from_secs(1);
/// The victim answers this many messages of each kind, which are long enough to take several pieces.
const ANSWERED: usize = 2;
const LONG: usize = 2 * MIB;
const SHORTEST_RENDEZVOUS: usize = 4096;
const TAG: u64 = 1;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Eager,
    Rendezvous,
    Synchronous,
    Active,
    Write,
    Receive,
    Read,
    Put,
    PutNotify,
    Get,
    FetchAtomic,
    Flush,
}

use Kind::*;

const KINDS: [Kind; 12] =
    [Eager, Rendezvous, Synchronous, Active, Write, Receive, Read, Put, PutNotify, Get, FetchAtomic, Flush];

/// The outcomes of requests, as their callbacks report them.
struct Outcomes {
    sender: Sender<Option<Error>>,
    receiver: Receiver<Option<Error>>,
    pending: usize,
    successes: usize,
}

impl Outcomes {
    fn new() -> Outcomes {
        let (sender, receiver) = channel();
        Outcomes { sender, receiver, pending: 0, successes: 0 }
    }

    fn watch<B: Source + Send + 'static>(&mut self, request: Request<B>) {
        let sender = self.sender.clone();
        self.pending += 1;
        request.then(move |_, outcome| _ = sender.send(outcome.err().map(Error::from)));
    }

    fn post(&mut self, kind: Kind, number: usize, to: Endpoint, buffer: &Region, remote: &RemoteRegion) {
        let data = buffer.slice(0..if number < ANSWERED { LONG } else { SHORTEST_RENDEZVOUS }).unwrap();
        match kind {
            Eager => self.watch(to.send(TAG, buffer.slice(0..1000).unwrap())),
            Rendezvous => self.watch(to.send(TAG, data)),
            Synchronous => self.watch(to.send_synchronous(TAG, "short")),
            Active => self.watch(to.send_active(0, b"header", data)),
            Write => self.watch(to.write(data)),
            Receive => self.watch(to.receive(TAG, data)),
            Read => self.watch(to.read_exact(data)),
            Put => self.watch(to.put(remote, 0, data)),
            PutNotify => self.watch(to.put_notify(remote, 0, data, TAG)),
            Get => self.watch(to.get(remote, 0, data)),
            FetchAtomic => self.watch(to.fetch_atomic(remote, 0, AtomicOp::Add(1_u64))),
            Flush if number.is_multiple_of(2) => self.watch(to.atomic(remote, 0, AtomicOp::Add(1_u64))),
            Flush => self.watch(to.flush()),
        }
    }

    /// Has the victim killed, and requires that every request ends in time.
    fn outlive(&mut self, victim: &Child, worker: &Worker, sleeps: bool) {
        let killed = OnceLock::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(if sleeps { 3 } else { 0 }));
                victim.kill();
                killed.get_or_init(Instant::now);
            });
            let (queued_before, mut taken) = (time_queued(), Duration::ZERO);
            while self.pending > 0 {
                if !worker.progress() && sleeps && worker.arm().unwrap() {
                    sleep_on_descriptor(worker, 2 * BOUND);
                }
                for error in self.receiver.try_iter() {
                    assert!(matches!(error, None | Some(Error::PeerLost(_) | Error::Unreachable(_))), "{error:?}");
                    self.pending -= 1;
                    self.successes += usize::from(error.is_none());
                }
                taken = killed.get().map_or(taken, |at| at.elapsed().saturating_sub(time_queued() - queued_before));
                assert!(taken < BOUND, "{} requests are left {taken:?} after the kill", self.pending);
            }
            println!("  all had ended after {taken:?}");
        });
    }
}

/// How long this thread has waited for a core, which on a loaded machine is not Laneway's doing.
fn time_queued() -> Duration {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(figures.split(' ').nth(1).map_or(0, |figure| figure.parse().unwrap()))
}

fn sleep_on_descriptor(worker: &Worker, limit: Duration) {
    let mut watched = libc::pollfd { fd: worker.descriptor().unwrap().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the list has the one entry.
    unsafe { libc::poll(&mut watched, 1, limit.as_millis() as i32) };
}

/// Polls every port once.
fn step(worker: &Worker) {
    worker.arm().unwrap();
    worker.progress();
}

/// Takes its part in the first messages of every protocol, a step each time that it is told to.
fn be_the_victim(worker: &Worker, survivor: Endpoint, line: &mut Line) {
    let region = open_buffer(worker, vec![0; LONG]);
    let data = region.slice(0..LONG).unwrap();
    line.say(&region.key());
    line.hear();
    for _ in 0..ANSWERED {
        survivor.receive(TAG, data.clone()).detach();
        survivor.read_exact(data.clone()).detach();
        survivor.send(TAG, data.clone()).detach();
        survivor.write(data.clone()).detach();
    }
    worker.set_handler(0, move |_, message| message.receive(data.clone()).detach());
    loop {
        step(worker);
        line.say(b"stepped");
        line.hear();
    }
}

fn take_turns(worker: &Worker, victim: &mut Child, turns: usize) {
    for _ in 0..turns {
        victim.line.say(b"step");
        victim.line.hear();
        step(worker);
    }
}

/// Runs `trials` on one worker, which must afterwards still reach a bystander that had requests pending all along.
fn survive(transport: Changes, trials: impl FnOnce(&Worker, Changes)) {
    let threshold = SHORTEST_RENDEZVOUS.to_string();
    let changes = [transport, &[("rendezvous_threshold", &threshold)]].concat();
    let survivor = worker(&changes);
    let (mut bystander, endpoint) = connected_peer(&survivor, &changes, |worker, endpoint, line| {
        line.hear();
        receive_pattern(worker, 2, LONG);
        send_pattern(endpoint, 3, 8);
        send_pattern(endpoint, 4, 8);
        echo(worker);
    });
    let send = endpoint.send(2, pattern(2, LONG));
    let receives = [endpoint.receive(3, vec![0; 8]), survivor.receive(4, vec![0; 8])];
    trials(&survivor, &changes);
    bystander.line.say(b"go on");
    end(send).unwrap();
    receives.into_iter().for_each(|receive| assert_eq!(end(receive).unwrap().source, endpoint.id()));
    try_out(&survivor, endpoint);
    bystander.join();
}

fn kill_in_each_protocol(survivor: &Worker, changes: Changes) {
    let (buffer, is_direct) =
        (open_buffer(survivor, vec![1; LONG]), changes.starts_with(MM) && !changes.starts_with(MM_BY_FRAMES));
    for (place, kind) in KINDS.into_iter().enumerate() {
        for turns in 0..4 {
            let sleeps = (place + turns).is_multiple_of(2);
            println!("{kind:?} after {turns} turns, sleeping: {sleeps}");
            let (mut victim, endpoint) = connected_peer(survivor, changes, be_the_victim);
            let remote = survivor.context().open_remote(&victim.line.hear()).unwrap();
            let mut outcomes = Outcomes::new();
            (0..PENDING).for_each(|number| outcomes.post(kind, number, endpoint, &buffer, &remote));
            outcomes.watch(endpoint.receive(!TAG, ()));
            take_turns(survivor, &mut victim, turns);
            outcomes.outlive(&victim, survivor, sleeps);

            let most_successes = match kind {
                Rendezvous | Synchronous | Receive | Read | FetchAtomic if turns == 0 => 0,
                Get if turns == 0 && !is_direct => 0,
                Rendezvous | Synchronous | Receive | Read => ANSWERED,
                _ => PENDING,
            };
            assert!(outcomes.successes <= most_successes, "{} requests succeeded", outcomes.successes);
            assert!(matches!(end(endpoint.send(TAG, "late")).unwrap_err().error, Error::PeerLost(_)));
            drop(end(endpoint.close()));
            assert!(buffer.is_quiet(), "a buffer was not handed back");
        }
    }
}

#[test]
fn a_kill_in_any_protocol_fails_every_request_on_mm() {
    alone(|| survive(MM, kill_in_each_protocol));
}

#[test]
fn a_kill_in_any_protocol_fails_every_request_on_mm_by_frames() {
    alone(|| survive(MM_BY_FRAMES, kill_in_each_protocol));
}

#[test]
fn a_kill_in_any_protocol_fails_every_request_on_tcp() {
    alone(|| survive(TCP, kill_in_each_protocol));
}

fn kill_while_connecting(survivor: &Worker, changes: Changes) {
    let (buffer, address) = (open_buffer(survivor, vec![1; LONG]), survivor.address());
    for (turns, sleeps) in (0..5).flat_map(|turns| [(turns, false), (turns, true)]) {
        println!("{changes:?} after {turns} turns, sleeping: {sleeps}");
        let (mut victim, theirs) =
            spawn(changes, |worker, line| be_the_victim(worker, worker.connect(&address).unwrap(), line));
        let remote = survivor.context().open_remote(&victim.line.hear()).unwrap();
        let endpoint = survivor.connect(&theirs).unwrap();
        let mut outcomes = Outcomes::new();
        outcomes.watch(endpoint.connected());
        for (number, &kind) in KINDS.iter().cycle().take(PENDING).enumerate() {
            outcomes.post(kind, number / KINDS.len(), endpoint, &buffer, &remote);
        }
        take_turns(survivor, &mut victim, turns);
        outcomes.outlive(&victim, survivor, sleeps);
        assert!(outcomes.successes < PENDING && endpoint.error().is_some());
        drop(end(endpoint.close()));
    }
}

#[test]
fn a_kill_at_any_step_of_connecting_fails_every_request() {
    alone(|| [MM, TCP, &[]].into_iter().for_each(|transport| survive(transport, kill_while_connecting)));
}

fn kill_while_closing(survivor: &Worker, changes: Changes) {
    for sleeps in [false, true] {
        let (victim, endpoint) = connected_peer(survivor, changes, |_, _, line| drop(line.hear()));
        let mut outcomes = Outcomes::new();
        (0..PENDING).for_each(|_| outcomes.watch(endpoint.send_synchronous(TAG, ())));
        outcomes.watch(endpoint.close());
        outcomes.outlive(&victim, survivor, sleeps);
        assert!(outcomes.successes <= 1);
    }
}

#[test]
fn a_kill_ends_a_graceful_close() {
    alone(|| [MM, TCP].into_iter().for_each(|transport| survive(transport, kill_while_closing)));
}

fn kill_with_messages_claimed(survivor: &Worker, changes: Changes) {
    let (victim, endpoint) = connected_peer(survivor, changes, |worker, endpoint, line| {
        let data = open_buffer(worker, vec![1; LONG]).slice(0..LONG).unwrap();
        (0..PENDING).for_each(|_| endpoint.send(TAG, data.clone()).detach());
        end(endpoint.send(!TAG, ())).unwrap();
        line.hear();
    });
    end(endpoint.receive(!TAG, ())).unwrap();
    let buffer = open_buffer(survivor, vec![0; LONG]);
    let mut claimed: Vec<_> = (0..PENDING).map(|_| survivor.claim(TAG).unwrap()).collect();
    let mut outcomes = Outcomes::new();
    for message in claimed.drain(2..) {
        outcomes.watch(message.receive(buffer.slice(0..LONG).unwrap()));
    }
    outcomes.outlive(&victim, survivor, false);
    assert!(outcomes.successes < PENDING / 2);
    let late = end(claimed.remove(0).receive(vec![0; LONG])).unwrap_err();
    assert!(matches!(late.error, Error::PeerLost(_)), "{late:?}");
}

#[test]
fn a_kill_fails_the_receives_of_claimed_messages() {
    alone(|| [MM, TCP].into_iter().for_each(|transport| survive(transport, kill_with_messages_claimed)));
}
