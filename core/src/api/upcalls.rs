//! Running user code, in the order of its causes. A callback, a waker and a token are each a request's `done` function.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::task::Waker;

use super::buffer::sealed::Buffer;
use super::request::outcome;
use super::{Message, Outcome, RequestId, Worker};
use crate::Error;
use crate::request::{Op, Pooled, Stage, Status, Tags, Upcall, Watcher};

/// The stack that a callback has at least, if it runs within another's wait.
const STACK_FOR_A_CALLBACK: usize = 512 << 10;
/// How much stack is added when less is left.
const STACK_SEGMENT: usize = 8 << 20;

/// Marks a worker as running upcalls, and puts back what it found.
struct Nesting<'w>(&'w Cell<bool>, bool);

impl Drop for Nesting<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// The `done` function of a request that was watched with an `F`.
unsafe fn call<F: FnOnce(&Worker, Pooled)>(op: Op, worker: *const ()) {
    // SAFETY: only `Worker::watch` names this function, for a slot that it has given an `F`. The worker is the slot's own.
    let (slot, function, worker) =
        unsafe { (op.cast(), Pooled::unwatch::<F>(op.cast()), worker.cast::<Worker>().as_ref()) };
    if let Some(worker) = worker {
        function(worker, slot);
    }
}

/// The `done` function of a request that was given a token, which stays in the slot until it is asked for.
unsafe fn keep_token(op: Op, worker: *const ()) {
    // SAFETY: only `Worker::report` names this function, for a slot that it has given a token.
    unsafe {
        match worker.cast::<Worker>().as_ref() {
            Some(worker) => worker.tokens.push(op.cast()),
            None => drop(Pooled::unwatch::<NonZeroU64>(op.cast())),
        }
    }
}

impl Worker {
    /// Has `function` called in its turn, once a request that is not watched yet has ended.
    #[inline(always)]
    fn watch<F: FnOnce(&Worker, Pooled) + Send + 'static>(&self, slot: Pooled, watcher: Watcher, function: F) {
        // SAFETY: `call` takes an `F`, which borrows nothing and may change threads.
        unsafe { slot.watch(watcher, call::<F>, function) };
        self.queue_if_done(slot);
    }

    #[inline(always)]
    fn queue_if_done(&self, slot: Pooled) {
        if slot.is_done() {
            self.requests.queue(slot.op());
            self.wake_driver();
        }
    }

    #[inline(always)]
    pub(super) fn call_back(
        &self,
        slot: Pooled,
        watcher: Watcher,
        callback: impl FnOnce(&Worker, (Status, Option<Box<Error>>)) + Send + 'static,
    ) {
        self.watch(slot, watcher, move |worker, slot| callback(worker, worker.requests.collect(slot)));
    }

    #[inline(always)]
    pub(super) fn report(&self, slot: Pooled, token: NonZeroU64) {
        // SAFETY: `keep_token` and `next_report` take a token.
        unsafe { slot.watch(Watcher::Token, keep_token, token) };
        self.queue_if_done(slot);
    }

    /// [Cancels](crate::Request::cancel) a request of this worker's.
    pub fn cancel(&self, request: RequestId) {
        self.core().cancel(request.0, Error::Cancelled);
    }

    /// Takes back a tagged receive that no message has matched, as MPI cancels, and says whether it was one.
    ///
    /// Its callback or token is dropped unused, and a request that is still held, on any thread, fails with
    /// [`Error::Cancelled`]. Any other request goes on.
    pub fn retract(&self, request: RequestId) -> bool {
        let is_posted = |slot: &Pooled| slot.stage() == Stage::Posted(Tags::Caller);
        let Some(slot) = self.requests.get(request.0).filter(is_posted) else { return false };
        self.cancel(request);
        if slot.watcher() >= Watcher::Token {
            slot.drop_watcher();
            self.requests.collect(slot);
        }
        true
    }

    /// The oldest token whose [request](crate::Request::report) has ended. Take them all after each step of progress:
    /// the worker does not sleep while any is left.
    ///
    /// A callback or a handler finds here the tokens of all requests that ended before its own cause.
    #[inline]
    pub fn next_report(&self) -> Option<(NonZeroU64, Outcome<()>)> {
        let slot = self.tokens.pop().or_else(|| self.requests.next_token())?;
        // SAFETY: both queues give only slots that hold a token.
        Some((unsafe { slot.unwatch() }, outcome((), self.requests.collect(slot))))
    }

    /// A request was dropped. If it is not done, its buffer is kept until it is.
    #[inline(never)]
    pub(super) fn let_go<B: Buffer>(&self, slot: Pooled, cancels: bool, buffer: B) {
        if self.is_reentered() {
            return std::mem::forget(buffer);
        }
        slot.drop_watcher();
        if !cancels {
            self.core().requests.leave_unobserved(slot);
        } else if !slot.is_done() && self.is_own() {
            self.cancel(RequestId(slot.key()));
        }
        if slot.is_done() {
            self.requests.collect(slot);
        } else {
            let buffer = buffer.outlast();
            self.call_back(slot, Watcher::Callback, move |_, _| drop(buffer));
        }
    }

    /// Says whether a request is done, and no longer watched. If it is not, the task will be woken.
    pub(super) fn poll_request(&self, slot: Pooled, waker: &Waker) -> bool {
        slot.drop_watcher();
        if self.drivers.get() == 0 && !slot.is_done() {
            self.progress();
        }
        match self.drivers.get() {
            _ if slot.is_done() => return true,
            0 => waker.wake_by_ref(),
            _ => self.watch(slot, Watcher::Task, {
                let waker = waker.clone();
                move |_, _| waker.wake()
            }),
        }
        false
    }

    /// A driver has gone, so the tasks that slept may have to poll for themselves.
    pub(super) fn wake_tasks(&self) {
        for key in self.requests.tasks() {
            self.requests
                .find(key)
                .filter(|slot| slot.watcher() == Watcher::Task)
                .inspect(|slot| self.call_done(slot.op()));
        }
    }

    #[inline(always)]
    fn call_done(&self, op: Op) {
        // SAFETY: the function came with the request, which is this worker's.
        unsafe { op.done()(op, std::ptr::from_ref(self).cast()) }
    }

    /// Runs what was due when it was called. What that causes waits for the next call, so that this one ends.
    ///
    /// A callback that waits runs the next, which may wait in turn. Holding those back could deadlock the first, so the
    /// stack grows instead.
    #[inline(always)]
    pub(super) fn run_upcalls<'w>(&'w self, mut handler: impl FnMut(Message<'w>)) {
        let nesting = Nesting(&self.is_in_upcall, self.is_in_upcall.replace(true));
        if nesting.1 { self.run_nested(&mut handler) } else { self.run_due(handler) }
    }

    #[cold]
    #[inline(never)]
    fn run_nested<'w>(&'w self, handler: &mut dyn FnMut(Message<'w>)) {
        stacker::maybe_grow(STACK_FOR_A_CALLBACK, STACK_SEGMENT, || self.run_due(handler));
    }

    #[inline(never)]
    fn answer_signal(&self) {
        // Running commands clears the signal that a backlog has given, and a command may wait for its handler.
        self.handle_backlogs();
        self.run_commands();
    }

    #[inline(always)]
    fn run_due<'w>(&'w self, mut handler: impl FnMut(Message<'w>)) {
        if self.commands.has_work() {
            self.answer_signal();
        }
        let mut due = self.requests.upcalls();
        loop {
            if self.handlers.has_ready() {
                self.handle_backlogs();
            }
            if due == 0 {
                return;
            }
            due -= 1;
            match self.requests.next_upcall() {
                Some(Upcall::Done(op)) => self.call_done(op),
                Some(Upcall::Active(arrival)) => handler(Message::new(self, arrival)),
                Some(Upcall::Skipped) => {}
                None => return,
            }
        }
    }
}
