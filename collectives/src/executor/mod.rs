//! The executor: one rank's state in a group. It moves in callbacks, and so in any call that polls the worker.

mod arithmetic;
mod peers;
mod run;
mod scratch;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway::{Address, Element, Worker};
use peers::Peers;
pub(crate) use run::Callback;
use run::Run;
use watch::Watch;

use crate::buffer::Memory;
use crate::call::{Call, Kind};
use crate::schedule::{Costs, Policy, Schedule};
use crate::{Error, ErrorKind, Result};

/// The most collectives that a group has under way or uncollected.
const MOST_RUNS: usize = 4096;
/// How many schedules a group remembers.
const REMEMBERED: usize = 32;

/// The lock is only for the compiler, since callbacks must be `Send`. No user code runs under it but log subscribers.
#[derive(Clone)]
pub(crate) struct Executor(Arc<Mutex<State>>);

pub(crate) struct State {
    /// Random, and the same on every rank. All the group's tags are made from it.
    id: u64,
    rank: usize,
    pub peers: Peers,
    policy: Policy,
    /// Each with its first tag, the most recently used first.
    schedules: Vec<(Arc<Schedule>, u64)>,
    /// How many collectives have been started.
    started: u64,
    runs: Vec<Run>,
    free: Vec<usize>,
    /// How many runs have not ended.
    active: usize,
    /// Runs that have ended, and whose callback is yet to be called.
    due: Vec<usize>,
    watch: Watch,
    pub failure: Option<Error>,
}

impl Executor {
    pub fn new(worker: &Worker, id: u64, rank: usize, members: Vec<Address>) -> Executor {
        let executor = Executor(Arc::new(Mutex::new(State {
            id,
            rank,
            peers: Peers::new(members),
            policy: Policy::new(Costs::default(), worker.context().settings()),
            schedules: Vec::new(),
            started: 0,
            runs: Vec::new(),
            free: Vec::new(),
            active: 0,
            due: Vec::new(),
            watch: Watch::default(),
            failure: None,
        })));
        executor.lock().listen(executor.on(worker));
        executor
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn on<'a>(&'a self, worker: &'a Worker) -> Site<'a> {
        Site { executor: self, worker }
    }

    /// The body of each of its callbacks: changes the state, and then calls the user's callbacks that are due.
    #[inline]
    fn react(&self, worker: &Worker, change: impl FnOnce(&mut State, Site)) {
        let mut state = self.lock();
        change(&mut state, self.on(worker));
        while let Some(run) = state.due.pop() {
            let (callback, result) = (state.runs[run].callback.take(), state.collect(run));
            drop(state);
            callback.zip(result).into_iter().for_each(|(callback, result)| callback(worker, result));
            state = self.lock();
        }
    }
}

/// What the state needs to post a request whose callback finds it again.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    executor: &'a Executor,
    worker: &'a Worker,
}

impl State {
    pub fn set_costs(&mut self, costs: Costs) {
        self.policy.costs = costs;
        self.schedules.clear();
    }

    /// An id that no other group has, and that all ranks get if they ask at the same point with the same `color`.
    pub fn child_id(&self, color: u64) -> u64 {
        crate::hash(self.id, [self.started, color].into_iter().flat_map(u64::to_le_bytes))
    }

    /// Starts a collective, and returns its run. A call that is refused fails the group, whose other ranks wait for it.
    ///
    /// # Safety
    /// The memories must stay valid, and be left alone, until the run has ended.
    #[inline]
    pub unsafe fn start(&mut self, site: Site, kind: Kind, element: Element, memories: [Memory; 2]) -> Result<usize> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        let run = self.prepare(site.worker, kind, element, memories).inspect_err(|error| self.fail(site, error))?;
        self.started += 1;
        self.active += 1;
        self.advance(site, run);
        self.keep_watch(site);
        Ok(run)
    }

    #[inline]
    fn prepare(&mut self, worker: &Worker, kind: Kind, element: Element, memories: [Memory; 2]) -> Result<usize> {
        let rank = self.rank;
        let refuse =
            |why: &str| Error::new(ErrorKind::Invalid, [rank], format!("rank {rank} made a wrong call: {why}"));
        let device = Memory::check(memories, element.width(), worker.context()).map_err(refuse)?;
        let (lengths, is_in_place) = (memories.map(|memory| memory.count), memories[0] == memories[1]);
        let call = Call { kind, element, lengths, is_in_place, is_on_device: device.is_some() };
        match self.schedules.iter().position(|(schedule, _)| schedule.call == call) {
            Some(0) => {}
            Some(at) => self.schedules[..=at].rotate_right(1),
            None => {
                let schedule = Schedule::new(call, rank, self.peers.len(), &self.policy).map_err(|why| refuse(&why))?;
                tracing::debug!("rank {rank} has planned {} in {} steps", schedule.title, schedule.steps.len());
                let tag = crate::hash(self.id, schedule.title.bytes());
                self.schedules.truncate(REMEMBERED - 1);
                self.schedules.insert(0, (Arc::new(schedule), tag));
            }
        }
        if self.free.is_empty() {
            if self.runs.len() == MOST_RUNS {
                return Err(refuse(&format!("{MOST_RUNS} collectives are under way already; wait for some first")));
            }
            self.free.push(self.runs.len());
            self.runs.push(Run::default());
        }
        let (at, (schedule, tag)) = (self.free[self.free.len() - 1], &self.schedules[0]);
        let scratch = self.runs[at].scratch.reserve(worker.context(), device, schedule.scratch);
        let areas = [memories[0].address, memories[1].address, scratch.map_err(|cause| Error::failed(rank, cause))?];
        self.runs[at].begin(schedule.clone(), self.started, tag.wrapping_add(self.started), areas);
        self.free.pop();
        Ok(at)
    }

    #[inline]
    pub fn is_done(&self, run: usize) -> bool {
        self.runs[run].result.is_some()
    }

    pub fn algorithm(&self, run: usize) -> Option<String> {
        self.runs[run].schedule.as_ref().map(|schedule| schedule.algorithm.clone())
    }

    /// Frees a run if it has ended, and returns its result.
    #[inline]
    pub fn collect(&mut self, run: usize) -> Option<Result<()>> {
        let result = self.runs[run].result.take()?;
        self.runs[run].schedule = None;
        self.runs[run].scratch.trim(run);
        self.free.push(run);
        Some(result)
    }

    /// Has a run that has not ended collected when it does.
    pub fn call_back(&mut self, run: usize, callback: Callback) {
        self.runs[run].callback = Some(callback);
    }
}
