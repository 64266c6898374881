//! Running a schedule: starting its steps in order, as those that they wait for end.
//!
//! All the `unsafe` here rests on three facts. A run's areas are valid until it ends; it ends only once none of its
//! requests is under way; and a schedule keeps within its areas, and never has a step write what another is using.

use std::rc::Rc;

use laneway::{Buffer, Outcome, Raw, Reduce, Request, RequestId, Worker};

use super::arithmetic::{self, Operands};
use super::peers::Peers;
use super::scratch::Scratch;
use super::{Site, State};
use crate::call::Call;
use crate::schedule::{Action, Schedule, Span, WINDOW};
use crate::{Error, Result};

pub(crate) type Callback = Box<dyn FnOnce(&Worker, Result<()>) + Send>;

/// How a step went. Boxed, so that success is one word.
type Stepped = Result<(), Box<laneway::Error>>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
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
    pub schedule: Option<Rc<Schedule>>,
    /// Its place among the group's collectives.
    pub number: u64,
    pub cursor: Cursor,
    pub scratch: Scratch,
    /// Requests to cancel as it ends: its deadline, and the one that its task sleeps on.
    pub alarms: [Option<RequestId>; 2],
    pub callback: Option<Callback>,
}

/// Where a run is in its schedule.
#[derive(Default)]
pub(super) struct Cursor {
    tag: u64,
    /// The address of each [`Area`](crate::schedule::Area).
    areas: [usize; 3],
    /// How many steps have started, and the set of those that are under way.
    pub next: usize,
    busy: u64,
    /// By bit, the step and its request.
    requests: Vec<(usize, RequestId)>,
}

impl Run {
    #[inline(always)]
    pub fn begin(&mut self, schedule: &Rc<Schedule>, number: u64, tag: u64, [input, output, scratch]: [*mut u8; 3]) {
        let (cursor, bits) = (&mut self.cursor, schedule.steps.len().min(WINDOW));
        if cursor.requests.len() < bits {
            cursor.requests.resize(bits, Default::default());
        }
        cursor.areas = [input.expose_provenance(), output.expose_provenance(), scratch.expose_provenance()];
        (cursor.tag, cursor.next) = (tag, 0);
        (self.stage, self.schedule, self.number) = (Stage::Running, Some(schedule.clone()), number);
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Halted)
    }

    pub fn halt(&mut self) {
        if self.is_active() {
            self.stage = Stage::Halted;
        }
    }

    pub fn under_way(&self) -> impl Iterator<Item = (Action, RequestId)> {
        let busy = self.cursor.requests.iter().enumerate().filter(|(bit, _)| self.cursor.busy & (1 << bit) != 0);
        busy.filter_map(|(_, &(step, request))| Some((self.schedule.as_ref()?.steps[step].action, request)))
    }
}

/// A run's view of its group.
struct Setting<'a> {
    site: Site<'a>,
    peers: &'a mut Peers,
    call: &'a Call,
    rank: usize,
    /// Which run it is.
    at: usize,
}

impl Cursor {
    #[inline(always)]
    fn address(&self, span: Span) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.areas[span.area as usize] + span.start)
    }

    #[inline(always)]
    fn raw(&self, call: &Call, span: Span) -> Raw {
        let (address, length) = (self.address(span), span.length);
        // SAFETY: see the top of the file.
        unsafe { if call.is_on_device { Raw::new(address, length) } else { Raw::host(address, length) } }
    }

    /// The tag of its messages from a rank.
    #[inline(always)]
    fn tag_from(&self, rank: usize) -> u64 {
        self.tag.wrapping_add((rank as u64) << 47)
    }

    /// Starts the step that `next` has just passed.
    #[inline(always)]
    fn take_step(&mut self, setting: &mut Setting, action: &Action) -> Stepped {
        let (worker, call) = (setting.site.worker, setting.call);
        match *action {
            Action::Send { to, from } => {
                let peer = setting.peers.endpoint(worker, to)?;
                self.follow(setting, from, peer.send_library(self.tag_from(setting.rank), self.raw(call, from)))
            }
            Action::Receive { from, into } => match setting.peers.endpoint(worker, from) {
                Ok(peer) => self.follow(setting, into, peer.receive_library(self.tag_from(from), self.raw(call, into))),
                Err(cause) => self.receive_bequest(setting, from, into, cause),
            },
            Action::Copy { .. } | Action::Combine { .. } if call.is_on_device => self.use_device(setting, action),
            Action::Copy { from, into } => {
                // SAFETY: see the top of the file.
                unsafe { self.address(into).copy_from(self.address(from), into.length) };
                Ok(())
            }
            Action::Combine { left, right, into } => {
                let (left, right, length) = (self.address(left), self.address(right), into.length);
                let operands = Operands { left, right, into: self.address(into), length };
                // SAFETY: see the top of the file. Spans begin at whole elements of aligned areas.
                match call.reduce().is_some_and(|it| unsafe { arithmetic::combine(it, call.element, &operands) }) {
                    true => Ok(()),
                    false => Err(laneway::Error::Invalid("the collectives do not know this reduction".into()).into()),
                }
            }
        }
    }

    /// A peer that cannot be reached may have done its part and left, before this rank had any need to connect.
    #[cold]
    fn receive_bequest(&mut self, setting: &Setting, from: usize, into: Span, cause: laneway::Error) -> Stepped {
        let request = setting.site.worker.receive_library(self.tag_from(from), self.raw(setting.call, into));
        if request.is_done() { self.follow(setting, into, request) } else { Err(cause.into()) }
    }

    #[inline(never)]
    fn use_device(&mut self, setting: &Setting, action: &Action) -> Stepped {
        let (worker, call) = (setting.site.worker, setting.call);
        match *action {
            Action::Copy { from, into } => {
                self.follow(setting, into, worker.copy(self.raw(call, from), self.raw(call, into)))
            }
            Action::Combine { left, right, into } => {
                let [left, right, result] = [left, right, into].map(|span| self.raw(call, span));
                let reduce = call.reduce().unwrap_or(Reduce::Sum);
                self.follow(setting, into, worker.reduce(reduce, call.element, left, right, result))
            }
            Action::Send { .. } | Action::Receive { .. } => Ok(()),
        }
    }

    /// Sees to its end the request of the newest step, which must move all of `span`.
    #[inline(always)]
    fn follow<B: Buffer + Send + 'static>(&mut self, setting: &Setting, span: Span, request: Request<B>) -> Stepped {
        let (length, at, step) = (span.length, setting.at, self.next - 1);
        if request.is_done() {
            return check(request.wait(), length);
        }
        let executor = setting.site.executor.clone();
        self.requests[step % WINDOW] = (step, request.id());
        self.busy |= 1 << (step % WINDOW);
        request.then(move |worker, outcome| {
            executor.react(worker, |state, site| {
                state.runs[at].cursor.busy &= !(1 << (step % WINDOW));
                match check(outcome, length) {
                    Ok(()) => state.advance(site, at),
                    Err(cause) => state.step_has_failed(site, at, step, &cause),
                }
            });
        });
        Ok(())
    }
}

/// A message that is too short is as wrong as one that is too long, and is reported alike.
#[inline(always)]
fn check<B>(outcome: Outcome<B>, capacity: usize) -> Stepped {
    match outcome {
        Ok(done) if done.length == capacity => Ok(()),
        Ok(done) => Err(laneway::Error::Truncated { length: done.length, capacity }.into()),
        Err(failed) => Err(failed.error.into()),
    }
}

impl State {
    /// Starts as many of a run's steps as can be, and ends it after the last.
    pub(super) fn advance(&mut self, site: Site, at: usize) {
        let Run { stage, schedule: Some(schedule), cursor, alarms, callback, .. } = &mut self.runs[at] else { return };
        if *stage == Stage::Running {
            let mut setting = Setting { site, peers: &mut self.peers, call: &schedule.call, rank: self.rank, at };
            while let Some(step) = schedule.steps.get(cursor.next).filter(|step| step.after & cursor.busy == 0) {
                cursor.next += 1;
                if let Err(cause) = cursor.take_step(&mut setting, &step.action) {
                    let step = cursor.next - 1;
                    return self.step_has_failed(site, at, step, &cause);
                }
            }
        }
        *stage = match *stage {
            _ if cursor.busy != 0 => return,
            Stage::Running => Stage::Succeeded,
            Stage::Halted if self.failure.is_some() => Stage::Failed,
            _ => return,
        };
        for alarm in alarms.iter_mut().filter(|alarm| alarm.is_some()) {
            site.worker.cancel(alarm.take().unwrap_or_default());
        }
        if callback.is_some() {
            self.due.push(at);
        }
        self.active -= 1;
    }

    #[cold]
    fn step_has_failed(&mut self, site: Site, at: usize, step: usize, cause: &laneway::Error) {
        let (rank, run) = (self.rank, &mut self.runs[at]);
        run.halt();
        match (run.schedule.as_ref().map(|schedule| schedule.steps[step].action), cause) {
            (Some(Action::Receive { from, .. }), laneway::Error::Truncated { length, capacity }) => {
                let sent = format!("sent {length} bytes to rank {rank}");
                let expected = format!("expected {capacity} bytes from rank {from}");
                self.fail(site, &Error::mismatch([(from, &sent), (rank, &expected)]));
            }
            (Some(Action::Send { to: peer, .. } | Action::Receive { from: peer, .. }), _) => {
                self.suspect(site, peer, cause)
            }
            (Some(Action::Copy { .. }), _) => {
                self.fail(site, &Error::failed(rank, format_args!("cannot copy: {cause}")))
            }
            _ => self.fail(site, &Error::failed(rank, format_args!("cannot reduce: {cause}"))),
        }
        self.advance(site, at);
    }
}
