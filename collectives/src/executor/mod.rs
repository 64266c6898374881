//! The executor: one rank's state in a group. It moves in callbacks, and so in any call that polls the worker.
//!
//! A call finds its [program](programs) and becomes a [run], whose [steps] are requests, or work on the CPU.
//! [`watch`] looks for runs that cannot end, and [`notices`] tells the other ranks.

mod arithmetic;
mod flag;
mod mapped;
mod notices;
mod peers;
mod programs;
mod run;
mod scratch;
mod segment;
mod steps;
mod timers;
mod waiting;
mod watch;

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;

use laneway::{Element, Worker};
use mapped::Mapping;
use notices::Notices;
use peers::Peers;
use programs::Programs;
use run::{Callback, Run, Stage};
pub(crate) use segment::Segment;
use watch::Watch;

use crate::buffer::Memory;
use crate::call::{Call, Kind};
use crate::schedule::{Costs, Hosts, Policy};
use crate::{Error, ErrorKind, Member, Result};

/// The most collectives that a group has under way or uncollected.
const MOST_RUNS: usize = 4096;

/// No user code runs while it is borrowed, except log subscribers.
#[derive(Clone)]
pub(crate) struct Executor(Rc<RefCell<State>>);

// SAFETY: every clone is held by one worker's callbacks or by a group, which borrows that worker and so cannot leave
// its thread. The worker moves only once it is not borrowed, and takes all the clones with it. A lock instead would
// make each send wait for its stores to reach the peer's cache.
unsafe impl Send for Executor {}

pub(crate) struct State {
    /// Random, and the same on every rank. All the group's tags are made from it.
    id: u64,
    rank: usize,
    pub peers: Peers,
    programs: Programs,
    segment: Option<Segment>,
    mapping: Mapping,
    /// How many collectives have been started.
    started: u64,
    runs: Vec<Run>,
    free: Vec<usize>,
    /// How many runs have not ended.
    active: usize,
    /// Runs that have ended, and whose callback is yet to be called.
    due: VecDeque<usize>,
    watch: Watch,
    notices: Notices,
    pub failure: Option<Error>,
}

impl Executor {
    pub fn new(worker: &Worker, id: u64, rank: usize, members: Vec<Member>) -> Executor {
        let hosts = Hosts::new(members.iter().map(Member::host));
        let executor = Executor(Rc::new(RefCell::new(State {
            id,
            rank,
            programs: Programs::new(id, Policy::new(worker.context().settings(), hosts)),
            peers: Peers::new(members),
            segment: None,
            mapping: Mapping::default(),
            started: 0,
            runs: Vec::new(),
            free: Vec::new(),
            active: 0,
            due: VecDeque::new(),
            watch: Watch::default(),
            notices: Notices::default(),
            failure: None,
        })));
        executor.state().listen(executor.on(worker));
        executor
    }

    #[inline]
    pub fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }

    #[inline]
    pub fn on<'a>(&'a self, worker: &'a Worker) -> Site<'a> {
        Site { executor: self, worker }
    }

    /// The body of each of its callbacks: changes the state, and then calls the user's callbacks that are due.
    #[inline(always)]
    fn react(&self, worker: &Worker, change: impl FnOnce(&mut State, Site)) {
        let mut state = self.state();
        change(&mut state, self.on(worker));
        if !state.due.is_empty() {
            drop(state);
            self.call_back(worker);
        }
    }

    fn call_back(&self, worker: &Worker) {
        loop {
            let mut state = self.state();
            let Some(run) = state.due.pop_front() else { return };
            let due = state.runs[run].callback.take().zip(state.collect(run));
            drop(state);
            due.into_iter().for_each(|(callback, result)| callback(worker, result));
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
    /// Takes on what the ranks have agreed. A segment that it has already stays, since runs may be using that.
    pub fn equip(&mut self, costs: Costs, segment: Option<Segment>) {
        self.segment = self.segment.take().or(segment);
        (self.programs.policy.costs, self.programs.policy.has_segment) = (costs, self.segment.is_some());
        self.programs.forget();
    }

    pub fn hosts(&self) -> Rc<Hosts> {
        self.programs.policy.hosts.clone()
    }

    /// An id that no other group has, and that all ranks get if they ask at the same point with the same `color`.
    pub fn child_id(&self, color: u64) -> u64 {
        crate::hash(self.id, [self.started, color].into_iter().flat_map(u64::to_le_bytes))
    }

    /// Starts a collective, and returns its run. A call that is refused fails the group, whose other ranks wait for it.
    ///
    /// # Safety
    /// The memories must stay valid, and be left alone, until the run has ended.
    #[inline(always)]
    pub unsafe fn start(&mut self, site: Site, kind: Kind, element: Element, memories: [Memory; 2]) -> Result<usize> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        let at = self.prepare(site.worker, kind, element, memories).inspect_err(|error| self.fail(site, error))?;
        self.started += 1;
        self.active += 1;
        if self.runs[at].stage == Stage::Running {
            self.advance(site, at);
        } else if let Some(&before) = self.segment.as_ref().and_then(|segment| segment.queue.iter().nth_back(1)) {
            // Other ranks wait for this run, and so now for the one before it.
            self.release(site, before);
        }
        if self.runs[at].is_active() && self.runs[at].program.as_ref().is_some_and(|it| it.schedule.is_needed_late) {
            self.release_unless_watched(site, at);
        }
        self.keep_watch(site);
        Ok(at)
    }

    #[inline(always)]
    fn prepare(&mut self, worker: &Worker, kind: Kind, element: Element, memories: [Memory; 2]) -> Result<usize> {
        let device = Memory::check(memories, element.width(), worker.context()).map_err(|why| self.refusal(why))?;
        let [input, output] = memories;
        let (lengths, is_in_place) = ([input.count, output.count], input == output);
        let (is_on_device, rank, size) = (device.is_some(), self.rank, self.peers.len());
        let call = Call { kind, element, lengths, is_in_place, is_on_device, rank, size };
        let program = self.programs.get(call).map_err(|why| self.refusal(&why))?;
        let at = match self.free.pop() {
            Some(at) => at,
            None => self.add_run()?,
        };
        let (run, schedule) = (&mut self.runs[at], &program.schedule);
        let scratch = run.scratch.reserve(worker.context(), device, schedule.scratch);
        let scratch = scratch.map_err(|cause| Error::failed(self.rank, cause))?;
        run.cursor.areas[..3].copy_from_slice(&[input.address, output.address, scratch]);
        run.stage = Stage::Running;
        if schedule.turns > 0
            && let Some(segment) = &mut self.segment
        {
            run.stage = if segment.queue.is_empty() { Stage::Running } else { Stage::Queued };
            run.cursor.areas[3..].copy_from_slice(&segment.book(at, schedule.turns));
        }
        run.cursor.rewind(&program, self.started);
        (run.number, run.program) = (self.started, Some(program));
        Ok(at)
    }

    #[cold]
    fn add_run(&mut self) -> Result<usize> {
        if self.runs.len() == MOST_RUNS {
            return Err(self.refusal(&format!("{MOST_RUNS} collectives are under way already; wait for some first")));
        }
        self.runs.push(Run::default());
        Ok(self.runs.len() - 1)
    }

    #[cold]
    fn refusal(&self, why: &str) -> Error {
        Error::new(ErrorKind::Invalid, [self.rank], format_args!("rank {} made a wrong call: {why}", self.rank))
    }

    /// Says whether a run has ended, and sees that it goes on by itself if not.
    #[inline]
    pub fn test(&mut self, site: Site, run: usize) -> bool {
        self.release(site, run);
        !self.runs[run].is_active()
    }

    /// The same for a caller that will ask again at once, and so can watch the flags itself.
    #[inline]
    pub fn poll(&mut self, site: Site, run: usize) -> bool {
        if self.watch_flag(run).is_some_and(|flag| flag.is_raised()) {
            self.advance(site, run);
        }
        !self.runs[run].is_active()
    }

    /// Has a run stop at flags again, unless a later one waits for it. Returns the flag at which it has stopped.
    #[inline(always)]
    fn watch_flag(&mut self, at: usize) -> Option<flag::Flag> {
        let run = &mut self.runs[at];
        run.cursor.may_stop |= self.segment.as_ref().is_some_and(|segment| segment.queue.back() == Some(&at));
        run.is_watched = true;
        run.stop()
    }

    pub fn algorithm(&self, run: usize) -> Option<String> {
        self.runs[run].program.as_ref().map(|program| program.schedule.algorithm.clone())
    }

    /// Frees a run if it has ended, and returns its result.
    #[inline(always)]
    pub fn collect(&mut self, at: usize) -> Option<Result<()>> {
        let run = self.runs.get_mut(at).filter(|run| !run.is_active())?;
        run.program = None;
        run.scratch.trim(at);
        self.free.push(at);
        Some(if run.stage == Stage::Succeeded { Ok(()) } else { self.failure.clone().map_or(Ok(()), Err) })
    }

    /// Has a run that has not ended collected when it does.
    pub fn call_back(&mut self, run: usize, callback: Callback) {
        self.runs[run].callback = Some(callback);
    }
}
