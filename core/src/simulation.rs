//! A virtual clock, and secrets and map orders that follow from a seed, for Laneway's own tests.
//!
//! The feature `simulation` only adds this module. Nothing changes, even in a build that has the feature by accident,
//! except on a thread that holds a [`Simulation`].

use std::cell::Cell;
use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::time::Duration;

use foldhash::SharedSeed;
use foldhash::fast::{FoldHasher, SeedableRandomState};

/// Nanoseconds.
type Time = u64;

const MILLISECOND: Time = 1_000_000;

/// What reading the precise clock costs, so that a loop which waits for a deadline reaches it.
const READING: Time = 5_000;

thread_local! {
    static SEED: Cell<Option<u64>> = const { Cell::new(None) };
    static TIME: Cell<Time> = const { Cell::new(0) };
    static SECRETS: Cell<u64> = const { Cell::new(0) };
    static IS_TIGHT: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, what the core does on this thread follows from the seed and the calls.
pub struct Simulation(PhantomData<*const ()>);

impl Simulation {
    /// Starts one. Workers that it is to drive must be made after it, and dropped before it.
    pub fn start(seed: u64) -> Simulation {
        SEED.set(Some(seed));
        TIME.set(1000 * MILLISECOND);
        SECRETS.set(0);
        Simulation(PhantomData)
    }

    /// Shrinks the bounds on what a peer can have a worker hold, and the trials of routes, so that a short run reaches them.
    pub fn tighten_bounds(&self) {
        IS_TIGHT.set(true);
    }

    /// Lets time pass.
    pub fn advance(&self, time: Duration) {
        TIME.set(TIME.get() + time.as_nanos() as Time);
    }

    /// The time on the virtual clock.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(TIME.get())
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        SEED.set(None);
        IS_TIGHT.set(false);
    }
}

pub(crate) fn is_tight() -> bool {
    IS_TIGHT.get()
}

pub(crate) fn now() -> Option<Time> {
    SEED.get().map(|_| TIME.replace(TIME.get() + READING))
}

#[inline]
pub(crate) fn coarse() -> Option<Time> {
    SEED.get().map(|_| TIME.get() - TIME.get() % MILLISECOND)
}

pub(crate) fn secret() -> Option<u64> {
    let seeded = foldhash::quality::FixedState::with_seed(SEED.get()?);
    Some(seeded.hash_one(SECRETS.replace(SECRETS.get() + 1)).max(1))
}

#[derive(Clone)]
pub(crate) struct RandomState(SeedableRandomState);

impl Default for RandomState {
    fn default() -> RandomState {
        let seeded = |seed| SeedableRandomState::with_seed(seed, SharedSeed::global_fixed());
        RandomState(SEED.get().map_or_else(SeedableRandomState::random, seeded))
    }
}

impl BuildHasher for RandomState {
    type Hasher = FoldHasher<'static>;

    #[inline]
    fn build_hasher(&self) -> FoldHasher<'static> {
        self.0.build_hasher()
    }
}
