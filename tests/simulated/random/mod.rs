//! Random worlds, settings, workloads and faults. Then the faults stop, and everything has to finish.
//!
//! `LANEWAY_TEST_SEEDS` is a count of seeds, or a range such as `17..18`; a single seed prints its story. Timers and
//! the workers' secrets are not seeded, so a failure may need a few tries to come again.

mod checks;
mod faults;
mod setup;
mod workload;

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use fastrand::Rng;
use laneway::{Endpoint, Region, RemoteRegion};
use laneway_sim::Spec;
use setup::Hazards;

use crate::memory::{Ended, Memory, Pending, Place, Shape, noise};
use crate::rig::{Rig, with_unlike_rig};

/// The longest payload of each channel of tags. One more channel carries the puts' notifications.
const CHANNELS: [usize; 3] = [300, 20_000, 150_000];
const NOTICES: u64 = CHANNELS.len() as u64;
const REGION: usize = 400_000;
/// How long a run may go without a request ending, once the faults have stopped.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Send { channel: u64 },
    Receive { channel: u64 },
    SendActive,
    ReceiveActive { send: usize },
    Write,
    Read,
    Put { target: usize, ranges: Vec<Range<u64>> },
    Get { ranges: Vec<Range<u64>> },
    Add,
    Flush,
    Close,
}

/// An operation. Its place in the run's list is its number, which picks its bytes and is part of its tag.
struct Op<'w> {
    side: usize,
    kind: Kind,
    length: usize,
    /// How often its side had started afresh after a loss, and whether any endpoint had ended yet.
    life: usize,
    is_before_any_end: bool,
    request: Option<Pending<'w>>,
    memory: Option<Memory>,
    ended: Option<Ended>,
    /// What a read took from the stream.
    bytes: Vec<u8>,
    /// For a message, whether it arrived; for a put, whether a flush or a close has had its say.
    is_settled: bool,
}

/// Memory that one side has opened to the other.
struct Window {
    region: Region,
    remote: RemoteRegion,
    memory: Memory,
    /// How much of it puts have been given.
    used: u64,
}

struct Side<'w> {
    endpoint: Option<Endpoint<'w>>,
    life: usize,
    /// Steps for which it does not poll.
    nap: usize,
    /// Host memory and device memory, where there is any.
    targets: Vec<Window>,
    origins: Vec<Window>,
    counter: Window,
    /// The last active message from the other side.
    last_active: Option<usize>,
}

struct Run<'w> {
    rig: &'w Rig,
    rng: Rng,
    spec: Spec,
    hazards: Hazards,
    sides: [Side<'w>; 2],
    ops: Vec<Op<'w>>,
    /// Host buffers that have come back, each with its operation.
    retired: Vec<(usize, Memory)>,
    has_any_ended: bool,
    hazards_are_over: bool,
    is_told: bool,
}

impl<'w> Side<'w> {
    fn new(rig: &'w Rig, side: usize, has_devices: bool) -> Side<'w> {
        let window = |memory| {
            let (region, remote) = rig.expose(side, &memory);
            Window { region, remote, memory, used: 0 }
        };
        let places = &[Place::Host, Place::Device(0)][..1 + usize::from(has_devices)];
        let target = |&place| window(Memory::blank(&rig.world, place, Shape::Flat(0), REGION));
        let origin = |&place| window(Memory::holding(&rig.world, place, Shape::Flat(0), noise(0, REGION)));
        let (targets, origins) = (places.iter().map(target).collect(), places.iter().map(origin).collect());
        let counter = window(Memory::holding(&rig.world, Place::Host, Shape::Flat(0), &[0; 8]));
        Side { endpoint: None, life: 0, nap: 0, targets, origins, counter, last_active: None }
    }

    fn is_quiet(&self) -> bool {
        self.targets.iter().chain(&self.origins).all(|window| window.region.is_quiet())
    }
}

impl<'w> Run<'w> {
    fn tell(&self, line: std::fmt::Arguments) {
        if self.is_told {
            println!("{line}");
        }
    }

    fn step(&mut self) {
        for side in 0..2 {
            if self.sides[side].nap > 0 {
                self.sides[side].nap -= 1;
            } else {
                self.rig.workers[side].progress();
                self.receive_active(side);
            }
        }
        assert_eq!(self.rig.world.violations(), [""; 0], "violations");
        self.collect();
    }

    fn pending(&self) -> impl Iterator<Item = (usize, &Op<'w>)> {
        self.ops.iter().enumerate().filter(|(_, op)| op.ended.is_none())
    }

    /// Steps until `is_over` has held for long enough that whatever was on its way has arrived.
    fn settle(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        let (start, mut calm) = (Instant::now(), 0);
        while calm < 60 {
            calm = if is_over(self) { calm + 1 } else { 0 };
            self.step();
            if start.elapsed() > PATIENCE {
                let pending: Vec<_> = self.pending().map(|(number, op)| (number, op.side, &op.kind)).collect();
                panic!(
                    "stuck: {:?} have not arrived, and these are pending: {pending:?}",
                    self.missing().collect::<Vec<_>>()
                );
            }
        }
    }

    fn play(&mut self) {
        // Short and stormy runs spend most of their time connecting and closing.
        let (turns, harm) = [(150, 0.05), (150, 0.2), (150, 0.6), (20, 0.8)][self.rng.usize(..4)];
        for _ in 0..turns {
            let side = self.rng.usize(..2);
            if self.rng.f32() < harm {
                self.do_harm(side);
                if self.rng.bool() {
                    self.endpoint(side);
                }
            } else {
                self.post_any(side);
            }
            for _ in 0..[0, 0, 1, 2, 8][self.rng.usize(..5)] {
                self.step();
            }
        }
        self.stop_faults();

        let waits_for_peer = |op: &Op| matches!(op.kind, Kind::Receive { .. } | Kind::Read);
        let has_drained = |run: &mut Self| !run.take_leftovers() && run.pending().all(|(_, op)| waits_for_peer(op));
        self.settle(has_drained);
        // Whatever went before, the two can still reach each other.
        self.hazards_are_over = true;
        for side in 0..2 {
            self.add(side);
            self.flush(side);
        }
        self.settle(has_drained);
        // Eager payloads may still be on their way into device memory.
        self.settle(|run| !run.take_leftovers() && run.sides.iter().all(Side::is_quiet) && run.has_all_arrived());

        self.hazards.cancels = true;
        self.ops.iter().flat_map(|op| &op.request).for_each(|request| request.cancel());
        self.settle(|run| run.pending().next().is_none());
        self.check_history();
    }
}

fn run(seed: u64, is_told: bool) {
    let mut rng = Rng::with_seed(seed);
    let (spec, hazards) = (setup::spec(&mut rng), Hazards::draw(&mut rng));
    let settings = [setup::settings(&mut rng), setup::settings(&mut rng)];
    if is_told {
        println!("{spec:?}\n{settings:?}\n{hazards:?}");
    }
    with_unlike_rig(spec.clone(), [&settings[0], &settings[1]], |rig| {
        let sides = [0, 1].map(|side| Side::new(rig, side, !spec.engine.is_empty()));
        let (ops, retired) = Default::default();
        let run = Run {
            rig,
            rng,
            spec,
            hazards,
            sides,
            ops,
            retired,
            has_any_ended: false,
            hazards_are_over: false,
            is_told,
        };
        // Dropping requests calls into the workers, which a panic may have left in any state.
        let mut run = std::mem::ManuallyDrop::new(run);
        run.play();
        drop(std::mem::ManuallyDrop::into_inner(run));
    });
}

/// Among them: a relayed link whose set-up lost its way, an offer taken into staging, and a header beyond any credit.
#[test]
fn the_seeds_that_have_found_faults_pass() {
    for seed in [652, 715, 783, 1901, 1929, 2864, 3429, 3696] {
        run(seed, false);
    }
}

#[test]
fn every_request_ends_rightly_whatever_goes_wrong() {
    let seeds = std::env::var("LANEWAY_TEST_SEEDS").unwrap_or("80".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let seeds: Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let is_told = seeds.clone().count() == 1;
    let fails = |&seed: &u64| {
        catch_unwind(|| run(seed, is_told))
            .inspect_err(|_| eprintln!("LANEWAY_TEST_SEEDS={seed}..{}", seed + 1))
            .is_err()
    };
    assert_eq!(seeds.filter(fails).take(20).collect::<Vec<_>>(), [0; 0], "these seeds fail");
}
