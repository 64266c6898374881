//! Requests: where each one is, and its one completion.
//!
//! A posted receive is linked into the tag queues, and needs nothing more if a short message matches it. Any other
//! request is held by its key, so that a module which still names one that has ended finds nothing.

mod deadlines;
mod op;
mod pool;
mod upcalls;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use deadlines::Deadlines;
pub(crate) use op::Status;
pub use op::{Done, Op, RawRequest};
use pool::{Outlet, Pool};
pub(crate) use pool::{Pooled, Slot};
pub(crate) use upcalls::Upcall;
use upcalls::Upcalls;

use crate::clock::Time;
use crate::event::{Event, Events, Interceptor};
use crate::key::{BatchKey, EndpointKey, FetchKey, JobKey, LinkKey, RequestKey, SendKey};
use crate::memory::Data;
use crate::node::Node;
pub(crate) use crate::node::{Stage, Tags, Watcher};
use crate::{Error, Result};

/// Stands for the number of the next flush to start.
pub(crate) const NEXT_FLUSH: u64 = u64::MAX;

/// How a post went.
#[derive(Clone, Copy)]
pub(crate) enum Started {
    /// It succeeded at once, with an atomic's old value or zero.
    Done(u64),
    Pending(Pooled),
}

/// Who holds a request, which is who must let go of it when it is cancelled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Done,
    /// It has no buffer in use, so it can end at any time.
    Detached,
    /// It ends by itself, within a time limit, and cannot be cancelled.
    Committed,
    /// It ends with a copy of this side's own, and keeps its place among the upcalls however long that takes.
    Watching,
    /// Among the posted receives.
    Posted(Tags),
    /// In an endpoint's queue, with nothing sent.
    Queued(EndpointKey),
    /// The same, for a message that has left before its endpoint was open.
    SentEarly(EndpointKey),
    /// In a packet on its way out.
    Leaving(LinkKey),
    /// An eager payload is arriving in its buffer.
    Landing(LinkKey),
    Sending(SendKey),
    Fetching(FetchKey),
    /// Among a stream's reads.
    Reading(EndpointKey),
    /// A get, an atomic or an eager synchronous send, until its answer.
    Unanswered(EndpointKey),
    /// A put or a get that is this member of a batch.
    Batched(BatchKey, u32),
    /// A copy, a reduction or a wait.
    Working(JobKey),
    /// A receive that has its message, and waits for the caller's work on a device.
    Parked,
}

/// A worker's requests. Every module shares them.
pub(crate) struct Requests {
    pool: Pool,
    upcalls: Upcalls,
    deadlines: Deadlines,
    /// How many have a buffer that a scope lent.
    loans: Cell<usize>,
    /// The worker's last tick.
    pub now: Cell<Time>,
    events: Rc<Events>,
}

impl Requests {
    pub fn new(random: u32, events: Rc<Events>) -> Requests {
        let (upcalls, deadlines, loans, now) = Default::default();
        Requests { pool: Pool::new(random), upcalls, deadlines, loans, now, events }
    }

    /// The most requests that the pool has held at once.
    pub fn peak(&self) -> usize {
        self.pool.len()
    }

    /// A request for a receive, to be posted or ended at once.
    #[inline]
    pub fn take(&self) -> Pooled {
        self.pool.take()
    }

    /// A request of the user's, on `length` bytes.
    #[inline]
    pub fn start(&self, state: State, length: usize) -> Pooled {
        let slot = self.pool.take();
        slot.set_status(Status { length, ..Status::default() });
        slot.data.set(Data::EMPTY.of_unknown_class());
        slot.node.stage.set(Stage::Pending);
        slot.state.set(state);
        slot.since.set(self.now.get());
        slot
    }

    /// A request that a module makes for itself.
    pub fn start_internal(&self, interceptor: Option<Interceptor>) -> RequestKey {
        let slot = self.start(State::Detached, 0);
        slot.outlet.set(Outlet::Nowhere);
        slot.interceptor.set(interceptor);
        slot.key()
    }

    /// Makes a request that was just started one that nobody collects.
    pub fn disown(&self, started: Started) {
        if let Started::Pending(slot) = started {
            slot.outlet.set(Outlet::Nowhere);
        }
    }

    /// A request that has ended already.
    #[cold]
    pub fn ended(&self, status: Status, result: Result<()>) -> Pooled {
        let slot = self.start(State::Detached, 0);
        slot.set_status(status);
        self.finish(slot.key(), result);
        slot
    }

    #[cold]
    pub fn refuse(&self, error: Error) -> Started {
        Started::Pending(self.ended(Status::default(), Err(error)))
    }

    /// The key of a receive that has left the tag queues, and goes on in other modules.
    pub fn adopt(&self, op: Op) -> RequestKey {
        op.node.stage.set(Stage::Pending);
        match self.pool.find(op.key()) {
            Some(slot) => {
                slot.state.set(State::Detached);
                slot.since.set(self.now.get());
            }
            None => self.hand_over(self.start(State::Detached, 0), op),
        }
        op.key()
    }

    /// Has a request of the pool's, which nobody watches, end in a binding's own.
    #[inline]
    pub fn hand_over(&self, slot: Pooled, op: Op) {
        if slot.is_done() {
            return self.pass_outcome(slot, op);
        }
        slot.outlet.set(Outlet::Binding(op));
        op.node.stage.set(Stage::Pending);
        op.key.set(slot.key());
    }

    fn pass_outcome(&self, slot: Pooled, op: Op) {
        let sender = slot.sender.get().filter(|_| slot.has_error());
        let (mut status, error) = self.collect(slot);
        if let Some((key, _)) = sender {
            status.source.key = key;
        }
        op.set_status(status);
        op.error.set(error);
        self.complete(op);
    }

    /// A request that has not been collected.
    #[inline]
    pub fn find(&self, key: RequestKey) -> Option<Pooled> {
        self.pool.find(key)
    }

    /// A request that has not ended.
    #[inline]
    pub fn get(&self, key: RequestKey) -> Option<Pooled> {
        self.pool.find(key).filter(|slot| !slot.is_done())
    }

    pub fn is_done(&self, key: RequestKey) -> bool {
        self.get(key).is_none()
    }

    pub fn state(&self, key: RequestKey) -> State {
        self.get(key).map_or(State::Done, |slot| match slot.stage() {
            Stage::Posted(tags) => State::Posted(tags),
            _ => slot.state.get(),
        })
    }

    /// Hands a request to another holder, which is told of a cancel that the last could not carry out.
    #[inline]
    pub fn set_state(&self, key: RequestKey, state: State) {
        let Some(slot) = self.get(key) else { return };
        slot.state.set(state);
        if let Some(cancel) = slot.cancel.take() {
            self.repeat_cancel(key, *cancel);
        }
    }

    #[cold]
    fn repeat_cancel(&self, key: RequestKey, (cancelled, why): (RequestKey, Error)) {
        if cancelled == key {
            self.events.push(Event::Cancel(key, why));
        }
    }

    /// Keeps the cancel of a request whose current step has to end first, in case another step follows.
    pub fn keep_cancel(&self, key: RequestKey, why: Error) {
        if let Some(slot) = self.get(key) {
            slot.cancel.set(Some(Box::new((key, why))));
        }
    }

    /// Sets an atomic's old value.
    pub fn set_word(&self, key: RequestKey, word: u64) {
        if let Some(slot) = self.get(key) {
            slot.word.set(word);
        }
    }

    /// The requests that have not ended and are `wanted`.
    pub fn select(&self, wanted: impl Fn(Pooled) -> bool) -> Vec<RequestKey> {
        self.pool.select(|slot| !slot.is_done() && wanted(slot)).into_iter().map(|slot| slot.key()).collect()
    }

    /// The requests that a module holds by their key.
    pub fn pending(&self) -> impl Iterator<Item = Pooled> {
        self.pool.select(|slot| slot.stage() == Stage::Pending).into_iter()
    }

    /// The unfinished sends and remote accesses on an endpoint.
    pub fn sent_on(&self, endpoint: EndpointKey) -> Vec<RequestKey> {
        self.select(|slot| slot.sender.get().is_some_and(|(sender, _)| sender == endpoint))
    }

    /// The requests that a task awaits.
    pub fn tasks(&self) -> Vec<RequestKey> {
        self.pool.select(|slot| slot.watcher() == Watcher::Task).into_iter().map(|slot| slot.key()).collect()
    }

    /// Says whether a request's buffer may be touched. One that waited for the caller's work is put in place first.
    #[inline]
    pub fn claim_buffer(&self, key: RequestKey, data: &mut Data) -> bool {
        if data.has_unknown_class() {
            *data = self.get(key).map(|slot| slot.data.get()).filter(|it| !it.has_unknown_class()).unwrap_or(*data);
        }
        !data.has_unknown_class()
    }

    /// Has a module hear of the end of a request's current step, in place of the user.
    pub fn intercept(&self, key: RequestKey, interceptor: Interceptor) {
        if let Some(slot) = self.get(key) {
            slot.interceptor.set(Some(interceptor));
        }
    }

    pub fn is_intercepted(&self, key: RequestKey) -> bool {
        self.get(key).is_some_and(|slot| slot.interceptor.get().is_some())
    }

    /// Has a flush wait for a request, unless one does already. `enter` gives its number.
    pub fn hold_up_flush(&self, key: RequestKey, endpoint: EndpointKey, enter: impl FnOnce() -> u64) {
        if let Some(slot) = self.get(key).filter(|slot| slot.flush.get().is_none()) {
            slot.flush.set(Some((endpoint, enter())));
        }
    }

    /// The number of the flush that waits for a request.
    pub fn flush_of(&self, key: RequestKey) -> Option<u64> {
        self.get(key)?.flush.get().map(|(_, number)| number)
    }

    /// Ends a request whose outcome is in place.
    #[inline(always)]
    pub fn complete(&self, op: Op) {
        op.node.stage.set(Stage::Done);
        if op.watcher() == Watcher::Failure && !op.has_error() && self.upcalls() == 0 {
            op.flag().store(0, Ordering::Release);
        } else {
            self.queue(op);
        }
    }

    /// Ends a request by its key. Only the first call for each has any effect.
    pub fn finish(&self, key: RequestKey, result: Result<()>) {
        let Some(slot) = self.get(key) else { return };
        if let Some(interceptor) = slot.interceptor.take() {
            slot.state.set(State::Committed);
            return self.events.push(Event::Finished(interceptor, key, result));
        }
        if let Err(error) = result {
            slot.error.set(Some(Box::new(error)));
        }
        if slot.is_unobserved.take() {
            self.report_unobserved(slot, false);
        }
        if let Some((endpoint, flush)) = slot.flush.take() {
            self.events.push(Event::AccessEnded(endpoint, flush));
        }
        match slot.outlet.take() {
            Outlet::Slot => self.complete(slot.op()),
            Outlet::Nowhere => drop(self.collect(slot)),
            Outlet::Binding(op) => self.pass_outcome(slot, op),
        }
    }

    /// The same for a receive, whose buffer holds nothing if it fails.
    pub fn finish_receive(&self, key: RequestKey, result: Result<()>) {
        if let Some(slot) = self.get(key).filter(|_| result.is_err()) {
            slot.length.set(0);
        }
        self.finish(key, result);
    }

    /// Ends a receive that has matched nothing, and is in no queue.
    pub fn fail_receive(&self, op: Op, error: Error) {
        op.set_status(Status::default());
        op.error.set(Some(Box::new(error)));
        self.complete(op);
    }

    /// Like [`Requests::finish`], for a put or an atomic. Nobody need wait for one, so the flush that follows it reports its failure too.
    pub fn finish_put(&self, key: RequestKey, result: Result<()>) {
        if let Some((slot, (endpoint, _))) = self.get(key).and_then(|slot| Some((slot, slot.flush.get()?))) {
            self.attribute(slot, endpoint, true);
            slot.is_unobserved.set(true);
        }
        self.finish(key, result);
    }

    /// Notes which endpoint's flush is to report a request's failure, should nobody look at the request itself.
    #[inline]
    pub fn attribute(&self, slot: Pooled, endpoint: EndpointKey, is_access: bool) {
        slot.sender.set(Some((endpoint, is_access)));
    }

    /// Nobody will look at a request's outcome, so a failure has to fail the next flush.
    #[inline]
    pub fn leave_unobserved(&self, slot: Pooled) {
        if slot.is_done() {
            self.report_unobserved(slot, true)
        } else {
            slot.is_unobserved.set(slot.sender.get().is_some())
        }
    }

    /// Clears a request's mark of being unobserved, and returns it. If it was set, the caller reports a failure to the next flush.
    pub fn take_unobserved(&self, key: RequestKey) -> bool {
        self.get(key).is_some_and(|slot| slot.is_unobserved.take())
    }

    /// Frees the state of a binding's own request without completing it. Its batch must no longer need it.
    #[inline]
    pub fn discard(&self, slot: Pooled) {
        slot.is_unobserved.set(false);
        slot.outlet.take();
        self.pool.give(slot);
    }

    /// The same as [`Requests::leave_unobserved`] for a binding's own send, which may have failed since its binding last heard of it.
    pub fn leave_send_unobserved(&self, op: Op) {
        if let Some(slot) = self.find(op.key()) {
            self.leave_unobserved(slot);
        } else if let Some(error) = op.error.take() {
            let endpoint = op.source.get().key;
            self.events.push(Event::Unobserved { endpoint, flush: None, is_access: false, error: *error });
        }
    }

    /// Never touches a binding's own request again, unless that has ended already.
    pub fn forget_bindings(&self) {
        self.cancel_reservations();
        for slot in self.pool.select(|slot| matches!(slot.outlet.get(), Outlet::Binding(_))) {
            slot.outlet.set(Outlet::Nowhere);
        }
    }

    fn report_unobserved(&self, slot: Pooled, has_ended_before: bool) {
        let error = slot.error.take();
        if let Some((error, (endpoint, is_access))) = error.as_deref().cloned().zip(slot.sender.take()) {
            let flush =
                slot.flush.get().map(|(_, number)| number).or((has_ended_before && is_access).then_some(NEXT_FLUSH));
            self.events.push(Event::Unobserved { endpoint, flush, is_access, error });
        }
        slot.error.set(error);
    }

    /// Frees a request that is done and not watched, and returns its outcome.
    #[inline]
    pub fn collect(&self, slot: Pooled) -> (Status, Option<Box<Error>>) {
        if slot.scope.get() != 0 {
            slot.scope.set(0);
            self.loans.set(self.loans.get() - 1);
        }
        self.pool.give(slot);
        slot.take_outcome()
    }

    #[inline]
    pub fn lend(&self, slot: Pooled, scope: u64) {
        slot.scope.set(scope);
        self.loans.set(self.loans.get() + 1);
    }

    /// The unfinished requests whose buffer `scope` lent.
    pub fn loans(&self, scope: u64) -> Vec<RequestKey> {
        if self.loans.get() == 0 { Vec::new() } else { self.select(|slot| slot.scope.get() == scope) }
    }
}
