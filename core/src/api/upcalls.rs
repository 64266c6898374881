//! Running user code, in the order of its causes: callbacks, wakers, handlers, and what other threads post.

use std::cell::Cell;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::task::Waker;

use slotmap::SecondaryMap;

use super::buffer::sealed::Buffer;
use super::request::outcome;
use super::{Message, Outcome, RequestId, Worker};
use crate::Error;
use crate::engine::{Arrival, RequestKey, Status, Upcall};

/// The stack that a callback has at least, if it runs within another's wait.
const STACK_FOR_A_CALLBACK: usize = 512 << 10;
/// How much stack is added when less is left.
const STACK_SEGMENT: usize = 8 << 20;

pub(super) type Callback = Box<dyn FnOnce(&Worker, (Status, Option<Error>)) + Send>;

/// What waits for a request to end.
pub(super) enum Watcher {
    Callback(Callback),
    Task(Waker),
    /// The buffer of a request that was dropped.
    Orphan(#[expect(dead_code, reason = "it is held, never read")] Box<dyn Send>),
}

#[derive(Default)]
pub(super) struct Upcalls {
    watchers: SecondaryMap<RequestKey, Watcher>,
    /// Reports that came before a callback or a handler that has run. They are older than any in the engine.
    reports: VecDeque<(RequestKey, NonZeroU64)>,
}

/// Marks a worker as running upcalls, and puts back what it found.
struct Nesting<'w>(&'w Cell<bool>, bool);

impl Drop for Nesting<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

impl Worker {
    fn watch(&self, key: RequestKey, watcher: Watcher) {
        let earlier = self.upcalls.borrow_mut().watchers.insert(key, watcher);
        if earlier.is_none() {
            self.engine().watch(key);
        }
    }

    pub(super) fn call_back(&self, key: RequestKey, callback: Callback) {
        self.watch(key, Watcher::Callback(callback));
        self.disturb();
    }

    /// [Cancels](crate::Request::cancel) a request of this worker's.
    pub fn cancel(&self, request: RequestId) {
        self.engine().cancel(request.0, Error::Cancelled);
        self.disturb();
    }

    /// Takes back a tagged receive that no message has matched, as MPI cancels, and says whether it was one.
    ///
    /// Its callback or token is dropped unused, and a request that is still held fails with [`Error::Cancelled`]. Any
    /// other request goes on.
    pub fn retract(&self, request: RequestId) -> bool {
        if !self.engine().retract(request.0) {
            return false;
        }
        let watcher = self.upcalls.borrow_mut().watchers.remove(request.0);
        match watcher {
            Some(Watcher::Task(waker)) => waker.wake(),
            Some(Watcher::Callback(_) | Watcher::Orphan(_)) => drop(self.engine().collect(request.0)),
            None => {}
        }
        true
    }

    /// The oldest token whose [request](crate::Request::report) has ended. Take them all after each step of progress:
    /// the worker does not sleep while any is left.
    ///
    /// A callback or a handler finds here the tokens of all requests that ended before its own cause.
    #[inline(always)]
    pub fn next_report(&self) -> Option<(NonZeroU64, Outcome<()>)> {
        let mut engine = self.engine();
        let (key, token) = if self.has_older_reports.get() { self.older_report() } else { engine.next_report() }?;
        Some((token, outcome((), engine.collect(key))))
    }

    #[cold]
    fn older_report(&self) -> Option<(RequestKey, NonZeroU64)> {
        let reports = &mut self.upcalls.borrow_mut().reports;
        self.has_older_reports.set(reports.len() > 1);
        reports.pop_front()
    }

    fn keep_report(&self, key: RequestKey, token: NonZeroU64) {
        self.upcalls.borrow_mut().reports.push_back((key, token));
        self.has_older_reports.set(true);
    }

    /// A request was dropped. If it is not done, its buffer is kept until it is.
    #[inline(never)]
    pub(super) fn let_go<B: Buffer>(&self, key: RequestKey, cancels: bool, buffer: B) {
        if self.is_reentered() {
            return std::mem::forget(buffer);
        }
        if !cancels {
            self.engine().forsake(key);
        } else if !self.engine().is_done(key) && self.is_own() {
            self.cancel(RequestId(key));
        }
        if self.engine().is_done(key) {
            self.engine().collect(key);
        } else {
            self.watch(key, Watcher::Orphan(buffer.outlast()));
        }
    }

    /// Says whether a request is done. If it is not, the task will be woken.
    pub(super) fn poll_request(&self, key: RequestKey, waker: &Waker) -> bool {
        if self.drivers.get() == 0 && !self.engine().is_done(key) {
            self.progress();
        }
        let is_done = self.engine().is_done(key);
        match self.drivers.get() {
            _ if is_done => {}
            0 => waker.wake_by_ref(),
            _ => self.watch(key, Watcher::Task(waker.clone())),
        }
        is_done
    }

    /// The last driver has gone, so the tasks that slept must poll for themselves.
    pub(super) fn wake_tasks(&self) {
        let upcalls = self.upcalls.borrow();
        let tasks: Vec<_> = upcalls
            .watchers
            .values()
            .filter_map(|it| if let Watcher::Task(waker) = it { Some(waker.clone()) } else { None })
            .collect();
        drop(upcalls);
        tasks.into_iter().for_each(Waker::wake);
    }

    /// Runs the upcalls that are due, with each active message going to the handler of its id.
    #[inline(never)]
    pub(super) fn run_upcalls(&self) {
        self.dispatch(|arrival, due| self.handle_active(arrival, due), |key, token, _| self.keep_report(key, token));
    }

    /// The same, with one handler for every active message.
    #[inline(always)]
    pub(super) fn run_upcalls_with<'w>(&'w self, mut handler: impl FnMut(Message<'w>)) {
        self.dispatch(|arrival, _| handler(self.hand_over(arrival)), |key, token, _| self.keep_report(key, token));
    }

    /// The same, and with one function for every token.
    #[inline(always)]
    pub(super) fn run_upcalls_and_reports<'w>(
        &'w self,
        mut handler: impl FnMut(Message<'w>),
        mut report: impl FnMut(NonZeroU64, Outcome<()>),
    ) {
        self.dispatch(
            #[inline(always)]
            move |arrival, due| {
                let mut message = self.hand_over(arrival);
                loop {
                    handler(message);
                    let Some(next) = self.engine().next_active(|_| *due > 0) else { return };
                    (message, *due) = (Message::new(self, next), *due - 1);
                }
            },
            #[inline(always)]
            move |mut key, mut token, due| {
                let mut engine = self.engine();
                loop {
                    let ended = engine.collect(key);
                    drop(engine);
                    report(token, outcome((), ended));
                    engine = self.engine();
                    let Some(next) = (*due > 0).then(|| engine.next_report()).flatten() else { return };
                    ((key, token), *due) = (next, *due - 1);
                }
            },
        );
    }

    #[inline(always)]
    pub(super) fn hand_over(&self, arrival: Box<Arrival>) -> Message<'_> {
        Message::new(self, self.engine().hand_over_active(arrival))
    }

    /// Runs what was due when it was called. What that causes waits for the next call, so that this one ends.
    ///
    /// A callback that waits runs the next, which may wait in turn. Holding those back could deadlock the first, so the
    /// stack grows instead.
    #[inline(always)]
    fn dispatch(
        &self,
        active: impl FnMut(Box<Arrival>, &mut usize),
        report: impl FnMut(RequestKey, NonZeroU64, &mut usize),
    ) {
        let nesting = Nesting(&self.is_in_upcall, self.is_in_upcall.replace(true));
        if nesting.1 {
            self.dispatch_nested(active, report);
        } else {
            self.dispatch_here(active, report);
        }
    }

    #[cold]
    #[inline(never)]
    fn dispatch_nested(
        &self,
        active: impl FnMut(Box<Arrival>, &mut usize),
        report: impl FnMut(RequestKey, NonZeroU64, &mut usize),
    ) {
        stacker::maybe_grow(STACK_FOR_A_CALLBACK, STACK_SEGMENT, || self.dispatch_here(active, report));
    }

    #[inline(always)]
    fn dispatch_here(
        &self,
        mut active: impl FnMut(Box<Arrival>, &mut usize),
        mut report: impl FnMut(RequestKey, NonZeroU64, &mut usize),
    ) {
        if self.mailbox.has_mail() {
            self.mailbox.deliver(Some(self));
        }
        let mut due = self.engine().upcalls();
        loop {
            if self.handlers.has_ready() {
                self.handle_backlogs();
            }
            if due == 0 {
                return;
            }
            due -= 1;
            let upcall = self.engine().next_upcall();
            match upcall {
                Some(Upcall::Report(key, token)) => report(key, token, &mut due),
                Some(Upcall::Active(arrival)) => active(arrival, &mut due),
                Some(Upcall::Ended(key)) => self.tell_watcher(key),
                None => return,
            }
        }
    }

    #[inline(never)]
    fn tell_watcher(&self, key: RequestKey) {
        let watcher = self.upcalls.borrow_mut().watchers.remove(key);
        match watcher {
            Some(Watcher::Callback(callback)) => {
                let ended = self.engine().collect(key);
                callback(self, ended);
            }
            Some(Watcher::Task(waker)) => waker.wake(),
            Some(Watcher::Orphan(_)) => drop(self.engine().collect(key)),
            None => {}
        }
    }
}
