//! Running a schedule: starting its steps in order, as those that they wait for end.

use std::collections::BTreeSet;
use std::rc::Rc;

use laneway::{RequestId, Worker};

use super::flag::Flag;
use super::programs::Program;
use super::scratch::Scratch;
use super::steps::{Cursor, Setting};
use super::{Site, State};
use crate::schedule::Action;
use crate::{Error, Result};

pub(super) type Callback = Box<dyn FnOnce(&Worker, Result<()>) + Send>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits for the segment.
    Queued,
    Running,
    /// It starts no more steps, and fails once the group has and its requests have ended.
    Halted,
    #[default]
    Succeeded,
    Failed,
}

/// A collective under way, or a place for one.
#[derive(Default)]
pub(super) struct Run {
    pub stage: Stage,
    /// Present until it is collected.
    pub program: Option<Rc<Program>>,
    /// Its place among the group's collectives.
    pub number: u64,
    /// Somebody has waited for it, or polled it.
    pub is_watched: bool,
    pub cursor: Cursor,
    pub scratch: Scratch,
    /// Requests to cancel as it ends: its deadline, and the one that its task sleeps on.
    pub timers: [Option<RequestId>; 2],
    pub callback: Option<Callback>,
}

impl Run {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !matches!(self.stage, Stage::Succeeded | Stage::Failed)
    }

    pub fn halt(&mut self) {
        if self.is_active() {
            self.stage = Stage::Halted;
        }
    }

    /// The flag at which it has stopped, if it has.
    #[inline(always)]
    pub fn stop(&self) -> Option<Flag> {
        let step = self.program.as_ref()?.schedule.steps.get(self.cursor.next)?;
        self.cursor.stop(&step.action).filter(|_| self.stage == Stage::Running && step.after & self.cursor.busy == 0)
    }

    /// The ranks with which it has a request under way.
    pub fn awaited(&self) -> Vec<usize> {
        self.under_way().filter_map(|(action, _)| action.peer()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn under_way(&self) -> impl Iterator<Item = (Action, RequestId)> {
        let action = |step: usize| Some(self.program.as_ref()?.schedule.steps[step].action);
        self.cursor.under_way().filter_map(move |(step, request)| Some((action(step)?, request)))
    }
}

impl State {
    /// Starts as many of a run's steps as can be, and ends it after the last. The segment then passes to the next run.
    pub(super) fn advance(&mut self, site: Site, mut at: usize) {
        while self.take_steps(site, at) && self.conclude(site, at) {
            let next = self.segment.as_mut().and_then(|segment| segment.leave(at));
            let Some(next) = next.filter(|_| self.failure.is_none()) else { return };
            (self.runs[next].stage, at) = (Stage::Running, next);
        }
    }

    /// Has a run go on to its end whether or not anybody waits for it.
    #[inline]
    pub(super) fn release(&mut self, site: Site, at: usize) {
        let run = &mut self.runs[at];
        if std::mem::take(&mut run.cursor.may_stop) && run.stage == Stage::Running {
            self.advance(site, at);
        }
    }

    /// The other ranks need a run's later turns, so it may stop at flags only if it is watched before the worker is polled.
    #[inline(never)]
    pub(super) fn release_unless_watched(&mut self, site: Site, at: usize) {
        let executor = site.executor.clone();
        self.runs[at].is_watched = false;
        site.worker.ready().then(move |worker, _| {
            executor.react(worker, |state, site| {
                if !state.runs[at].is_watched {
                    state.release(site, at);
                }
            });
        });
    }

    /// Says whether the run is left with nothing under way, and nothing that it could start.
    #[inline(always)]
    fn take_steps(&mut self, site: Site, at: usize) -> bool {
        let Run { stage, program: Some(program), cursor, .. } = &mut self.runs[at] else { return false };
        if *stage == Stage::Running {
            let (peers, mapping) = (&mut self.peers, &mut self.mapping);
            let mut setting = Setting { site, peers, mapping, program, group: self.id, rank: self.rank, at };
            while let Some(step) = program.schedule.steps.get(cursor.next).filter(|it| it.after & cursor.busy == 0) {
                if cursor.pass_raised_flags(&program.schedule.steps) {
                    continue;
                }
                if cursor.stop(&step.action).is_some_and(|flag| !flag.is_raised()) {
                    return false;
                }
                if let Err(cause) = cursor.take_step(&mut setting, &step.action) {
                    let step = cursor.next - 1;
                    self.step_has_failed(site, at, step, &cause);
                    return false;
                }
            }
        }
        cursor.busy == 0
    }

    /// Ends an idle run, and says so, unless it waits for the segment or for the group's failure.
    #[inline(always)]
    fn conclude(&mut self, site: Site, at: usize) -> bool {
        let run = &mut self.runs[at];
        // Only a run that has failed can find a peer's device still at work. Each tick looks again.
        if run.cursor.has_opened_buffers && run.is_active() && !self.mapping.close() {
            return false;
        }
        run.stage = match run.stage {
            Stage::Running => Stage::Succeeded,
            Stage::Halted if self.failure.is_some() => Stage::Failed,
            _ => return false,
        };
        self.active -= 1;
        for timer in run.timers.iter_mut().filter(|timer| timer.is_some()) {
            site.worker.cancel(timer.take().unwrap_or_default());
        }
        if run.callback.is_some() {
            self.due.push_back(at);
            // The caller may be a wait for another run, where no callback can be made.
            let executor = site.executor.clone();
            site.worker.ready().then(move |worker, _| executor.call_back(worker));
        }
        true
    }

    #[cold]
    pub(super) fn step_has_failed(&mut self, site: Site, at: usize, step: usize, cause: &laneway::Error) {
        let (rank, run) = (self.rank, &mut self.runs[at]);
        run.halt();
        let Some(action) = run.program.as_ref().map(|program| program.schedule.steps[step].action) else { return };
        match (action, action.peer(), cause) {
            (
                Action::Receive { from, .. } | Action::Take { from, .. },
                _,
                laneway::Error::Truncated { length, capacity },
            ) => {
                let sent = format!("sent {length} bytes to rank {rank}");
                let expected = format!("expected {capacity} bytes from rank {from}");
                self.fail(site, &Error::mismatch([(from, &sent), (rank, &expected)]));
            }
            (_, Some(peer), _) => self.suspect(site, peer, cause),
            (Action::Mapped(_), _, laneway::Error::Denied(_) | laneway::Error::PeerLost(_)) => {
                self.miss_buffer(site, cause)
            }
            (Action::Copy { .. }, ..) => self.fail(site, &Error::failed(rank, format_args!("cannot copy: {cause}"))),
            _ => self.fail(site, &Error::failed(rank, format_args!("cannot reduce: {cause}"))),
        }
        self.advance(site, at);
    }
}
