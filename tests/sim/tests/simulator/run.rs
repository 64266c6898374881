//! One seed's run.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use laneway_core::simulation::Simulation;
use laneway_sim::World;

use crate::memory::{Ended, Memory};
use crate::raids::Raided;
use crate::requests::{Kind, Op};
use crate::setup::{Hazards, Setup};
use crate::sides::{self, Side};

/// How many steps a run may take to settle, once the faults have stopped.
const PATIENCE: usize = 100_000;

pub struct Run<'w> {
    pub world: &'w World,
    pub clock: &'w Simulation,
    pub setup: &'w Setup,
    pub rng: Rng,
    /// What may still go wrong, and what has.
    pub hazards: Hazards,
    pub done: Hazards,
    pub sides: [Side; 2],
    pub ops: Vec<Op>,
    /// The numbers of those that have not ended.
    pub pending: Vec<usize>,
    /// What callbacks have reported.
    pub ends: Arc<Mutex<Vec<(usize, Ended)>>>,
    /// Host buffers that have come back, each with its operation.
    pub retired: Vec<(usize, Memory)>,
    /// The buffers of gets that may be under way until their workers end.
    pub lingering: Vec<Memory>,
    pub raided: Vec<Raided>,
    /// An endpoint has been closed, or has failed.
    pub has_any_ended: bool,
    /// Which sides were still connecting at the first loss. Such a side may never learn of the connection that it ended.
    pub were_unmet: [bool; 2],
    /// A message was dropped at its receiver, as the API says that it is.
    pub has_dropped: bool,
    /// How often a worker has been away for longer than a handshake may take.
    pub absences: u8,
    /// The faults have stopped.
    pub is_over: bool,
    /// Accesses are drawn as one run of memory on each side, as most of a burst's are.
    pub is_plain: bool,
    pub is_told: bool,
    /// The time that a step takes.
    tick: Duration,
}

impl Run<'_> {
    /// Polls both sides, and says whether anything happened.
    pub fn step(&mut self) -> bool {
        let mut has_moved = false;
        self.clock.advance(self.tick);
        for side in 0..2 {
            if self.sides[side].nap > 0 {
                self.sides[side].nap -= 1;
                continue;
            }
            let (worker, mut messages) = (self.sides[side].worker.clone(), Vec::new());
            let ends = self.ends.clone();
            let handler = |message| messages.push((message, ends.lock().unwrap().len()));
            has_moved |= worker.progress_with(handler);
            for (message, earlier_ends) in messages {
                self.receive_active(side, message, earlier_ends);
            }
            self.check_bound(side);
            has_moved |= side == 1 && self.answer_door();
            self.collect(side);
        }
        if self.hazards.cancels {
            self.spring_ambushes();
        }
        self.close_raided() || has_moved
    }

    pub fn pending(&self) -> impl Iterator<Item = (usize, &Op)> {
        self.pending.iter().map(|&number| (number, &self.ops[number]))
    }

    /// Steps until nothing is on its way and `is_over`. Time passes ever faster while nothing happens.
    fn settle(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        let mut idle = 0;
        for _ in 0..PATIENCE {
            if self.step() {
                idle = 0;
            } else if !self.world.is_still() {
                self.clock.advance(Duration::from_micros(300));
            } else if is_over(self) && self.world.is_still() && idle > 0 {
                return;
            } else if idle < 400 {
                idle += 1;
                self.clock.advance(Duration::from_millis(idle));
            } else {
                break;
            }
        }
        assert_eq!(self.world.violations(), [""; 0], "violations");
        let pending: Vec<_> = self.pending().map(|(number, op)| (number, op.side, &op.kind)).collect();
        panic!("stuck: {:?} have not arrived, and these are pending: {pending:?}", self.missing().collect::<Vec<_>>());
    }

    fn play(&mut self) {
        // Short and stormy runs spend most of their time connecting and closing.
        let (turns, harm) = [(60, 0.05), (60, 0.25), (30, 0.3), (30, 0.6), (12, 0.7), (12, 0.4)][self.rng.usize(..6)];
        if self.hazards.closes && self.hazards.pauses && self.rng.bool() {
            self.meet_briefly();
        }
        for _ in 0..if self.rng.u8(..30) == 0 { 5 * turns } else { turns } {
            let side = self.rng.usize(..2);
            if self.rng.f32() < harm {
                self.do_harm(side);
                if self.rng.bool() {
                    self.endpoint(side);
                }
            } else {
                self.post_any(side);
            }
            let works = self.pending().find(|(_, op)| op.work.is_some()).map(|(number, _)| number);
            if let Some(number) = works.filter(|_| self.rng.u8(..4) == 0) {
                let fails = self.hazards.refusals && self.rng.u8(..8) == 0;
                self.end_work(number, !fails);
            }
            for _ in 0..[0, 0, 1, 2, 4, 12][self.rng.usize(..6)] {
                self.step();
            }
        }
        self.stop_faults();
        let waits = |op: &Op| matches!(op.kind, Kind::Receive { .. } | Kind::ReceiveLibrary { .. } | Kind::Read);
        let has_drained = |run: &mut Self| !run.take_leftovers() && run.pending().all(|(_, op)| waits(op));
        self.settle(|run| has_drained(run) && run.sides.iter().all(Side::is_connected));

        // Whatever went before, the two can still reach each other.
        let adds = [0, 1].map(|side| {
            let add = self.add(side);
            self.flush(side);
            add
        });
        self.settle(|run| has_drained(run) && run.missing().next().is_none());
        adds.into_iter().for_each(|add| self.check_last_add(add));

        self.done.cancels = true;
        self.pending.clone().into_iter().for_each(|number| self.cancel(number));
        self.settle(|run| run.pending.is_empty());
        self.check_history();
    }
}

pub fn run(seed: u64, is_told: bool) {
    let (clock, mut rng) = (Simulation::start(seed), Rng::with_seed(seed));
    let setup = Setup::draw(&mut rng);
    if is_told {
        println!("{setup:?}");
    }
    if setup.is_tight {
        clock.tighten_bounds();
    }
    let world = World::new(setup.spec.clone());
    let contexts = setup.settings.each_ref().map(|changes| sides::context(&world, changes));
    let sides = [0, 1].map(|side| Side::new(&world, &setup, &mut rng, &contexts, side));
    // After a panic the workers may be in any state, so they must not make progress as they drop.
    let mut run = ManuallyDrop::new(Run {
        world: &world,
        clock: &clock,
        setup: &setup,
        tick: Duration::from_micros([2, 30, 200, 1100][rng.usize(..4)]),
        rng,
        hazards: setup.hazards,
        done: Hazards::default(),
        sides,
        ops: Vec::new(),
        pending: Vec::new(),
        ends: Arc::default(),
        retired: Vec::new(),
        lingering: Vec::new(),
        raided: Vec::new(),
        has_any_ended: false,
        were_unmet: [false; 2],
        has_dropped: false,
        absences: 0,
        is_over: false,
        is_plain: false,
        is_told,
    });
    run.play();
    tell!(run, "{:?}", world.tallies());
    let Run { sides, ends, lingering, .. } = ManuallyDrop::into_inner(run);
    drop((sides.map(Side::end), lingering, contexts));
    assert!(ends.lock().unwrap().is_empty(), "a request has ended twice");
    assert_eq!(world.violations(), [""; 0], "violations");
    assert_eq!(world.leaks(), [""; 0], "leaks");
}
