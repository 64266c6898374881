//! Running a schedule: starting its steps in order, as those that they wait for end.
//!
//! All the `unsafe` here rests on three facts. A run's areas are valid until it ends; it ends only once none of its
//! requests is under way; and a schedule keeps within its areas, and never has a step write what another is using.

use std::sync::Arc;

use laneway::{Buffer, Outcome, Raw, Reduce, Request, RequestId, Worker};

use super::arithmetic::{self, Operands};
use super::scratch::Scratch;
use super::{Site, State};
use crate::schedule::{Action, Schedule, Span, WINDOW};
use crate::{Error, Result};

pub(crate) type Callback = Box<dyn FnOnce(&Worker, Result<()>) + Send>;

/// A collective under way, or a place for one.
#[derive(Default)]
pub(super) struct Run {
    /// Present until it is collected.
    pub schedule: Option<Arc<Schedule>>,
    /// Its place among the group's collectives.
    pub number: u64,
    tag: u64,
    /// The address of each [`Area`](crate::schedule::Area).
    areas: [usize; 3],
    /// How many steps have started, and the set of those that are under way.
    pub next: usize,
    busy: u64,
    /// By bit, the step and its request.
    requests: Vec<(usize, RequestId)>,
    /// A step has failed, and it waits to hear whose fault that is.
    is_stuck: bool,
    pub scratch: Scratch,
    /// Requests to cancel as it ends: its deadline, and the one that its task sleeps on.
    pub alarms: [Option<RequestId>; 2],
    pub callback: Option<Callback>,
    pub result: Option<Result<()>>,
}

impl Run {
    #[inline]
    pub fn begin(&mut self, schedule: Arc<Schedule>, number: u64, tag: u64, areas: [*mut u8; 3]) {
        if self.requests.len() < schedule.steps.len().min(WINDOW) {
            self.requests.resize(schedule.steps.len().min(WINDOW), Default::default());
        }
        (self.schedule, self.number, self.tag) = (Some(schedule), number, tag);
        (self.areas, self.next, self.is_stuck) = (areas.map(|area| area.expose_provenance()), 0, false);
    }

    /// Its schedule, until it ends.
    #[inline]
    pub fn running(&self) -> Option<&Arc<Schedule>> {
        self.schedule.as_ref().filter(|_| self.result.is_none())
    }

    #[inline]
    fn address(&self, span: Span) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.areas[span.area as usize] + span.start)
    }

    /// The tag of its messages from a rank.
    #[inline]
    fn tag_from(&self, rank: usize) -> u64 {
        self.tag.wrapping_add((rank as u64) << 47)
    }

    pub fn under_way(&self) -> impl Iterator<Item = (Action, RequestId)> {
        let busy = self.requests.iter().enumerate().filter(|(bit, _)| self.busy & (1 << bit) != 0);
        busy.filter_map(|(_, &(step, request))| Some((self.schedule.as_ref()?.steps[step].action, request)))
    }
}

impl State {
    /// Starts as many of a run's steps as can be, and ends it after the last.
    pub(super) fn advance(&mut self, site: Site, at: usize) {
        loop {
            let run = &mut self.runs[at];
            let Some(schedule) = run.running() else { return };
            let is_halted = run.is_stuck || self.failure.is_some();
            match schedule.steps.get(run.next) {
                Some(step) if run.busy & step.after == 0 && !is_halted => {
                    let (action, step) = (step.action, run.next);
                    run.next += 1;
                    self.take_step(site, at, step, action);
                }
                _ if run.busy != 0 || (run.is_stuck && self.failure.is_none()) => return,
                rest => {
                    let is_whole = rest.is_none() && !run.is_stuck;
                    let result = self.failure.clone().filter(|_| !is_whole).map_or(Ok(()), Err);
                    return self.end(site, at, result);
                }
            }
        }
    }

    #[inline]
    fn end(&mut self, site: Site, at: usize, result: Result<()>) {
        let run = &mut self.runs[at];
        run.result = Some(result);
        std::mem::take(&mut run.alarms).into_iter().flatten().for_each(|alarm| site.worker.cancel(alarm));
        self.due.extend(run.callback.is_some().then_some(at));
        self.active -= 1;
    }

    #[inline]
    fn take_step(&mut self, site: Site, at: usize, step: usize, action: Action) {
        let (run, worker) = (&self.runs[at], site.worker);
        let Some(call) = run.schedule.as_ref().map(|schedule| &schedule.call) else { return };
        let raw = |span: Span| {
            let describe = if call.is_on_device && span.length > 0 { Raw::new } else { Raw::host };
            // SAFETY: see the top of the file.
            unsafe { describe(run.address(span), span.length) }
        };
        let reduce = call.reduce().unwrap_or(Reduce::Sum);
        match action {
            Action::Send { to, from } => match self.peers.endpoint(worker, to) {
                Ok(peer) => self.follow(site, at, step, peer.send_library(run.tag_from(self.rank), raw(from))),
                Err(cause) => self.step_has_failed(site, at, action, &cause),
            },
            Action::Receive { from, into } => match self.peers.endpoint(worker, from) {
                Ok(peer) => self.follow(site, at, step, peer.receive_library(run.tag_from(from), raw(into))),
                // The peer may have done its part and left, before this rank had any need to connect.
                Err(cause) => {
                    match Some(worker.receive_library(run.tag_from(from), raw(into))).filter(Request::is_done) {
                        Some(arrived) => self.follow(site, at, step, arrived),
                        None => self.step_has_failed(site, at, action, &cause),
                    }
                }
            },
            Action::Copy { from, into } if call.is_on_device => {
                self.follow(site, at, step, worker.copy(raw(from), raw(into)));
            }
            Action::Combine { left, right, into } if call.is_on_device => {
                self.follow(site, at, step, worker.reduce(reduce, call.element, raw(left), raw(right), raw(into)));
            }
            // SAFETY: see the top of the file.
            Action::Copy { from, into } => unsafe { run.address(into).copy_from(run.address(from), into.length) },
            Action::Combine { left, right, into } => {
                let count = into.length >> call.element.width().trailing_zeros();
                let operands =
                    Operands { left: run.address(left), right: run.address(right), into: run.address(into), count };
                // SAFETY: see the top of the file. Spans begin at whole elements of aligned areas.
                if !unsafe { arithmetic::combine(reduce, call.element, operands) } {
                    let cause = format!("this version of the collectives cannot compute {reduce:?}");
                    self.step_has_failed(site, at, action, &laneway::Error::Invalid(cause.into()));
                }
            }
        }
    }

    /// Sees a step's request to its end.
    #[inline]
    fn follow<B: Buffer + Send + 'static>(&mut self, site: Site, at: usize, step: usize, request: Request<B>) {
        if request.is_done() {
            return self.check(site, at, step, request.wait());
        }
        let (run, executor, bit) = (&mut self.runs[at], site.executor.clone(), step % WINDOW);
        run.requests[bit] = (step, request.id());
        run.busy |= 1 << bit;
        request.then(move |worker, outcome| {
            executor.react(worker, |state, site| {
                state.runs[at].busy &= !(1 << bit);
                state.check(site, at, step, outcome);
                state.advance(site, at);
            });
        });
    }

    #[inline]
    fn check<B>(&mut self, site: Site, at: usize, step: usize, outcome: Outcome<B>) {
        let Some(schedule) = &self.runs[at].schedule else { return };
        let action = schedule.steps[step].action;
        let cause = match (outcome, action) {
            // A message that is too short is as wrong as one that is too long, and is reported alike.
            (Ok(done), Action::Receive { into, .. }) if done.length != into.length => {
                laneway::Error::Truncated { length: done.length, capacity: into.length }
            }
            (Ok(_), _) => return,
            (Err(failed), _) => failed.error,
        };
        self.step_has_failed(site, at, action, &cause);
    }

    #[cold]
    fn step_has_failed(&mut self, site: Site, at: usize, action: Action, cause: &laneway::Error) {
        self.runs[at].is_stuck = true;
        let error = match (action, cause) {
            (Action::Receive { from, .. }, laneway::Error::Truncated { length, capacity }) => Error::mismatch([
                (from, &format_args!("sent {length} bytes to rank {}", self.rank)),
                (self.rank, &format_args!("expected {capacity} bytes from rank {from}")),
            ]),
            (Action::Send { to: peer, .. } | Action::Receive { from: peer, .. }, _) => {
                return self.suspect(site, peer, cause);
            }
            (Action::Copy { .. }, _) => Error::failed(self.rank, format_args!("cannot copy: {cause}")),
            (Action::Combine { .. }, _) => Error::failed(self.rank, format_args!("cannot reduce: {cause}")),
        };
        self.fail(site, &error);
    }
}
