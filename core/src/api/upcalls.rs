//! Running user code: callbacks, wakers, handlers, and what other threads post.

use std::num::NonZeroU64;
use std::task::Waker;

use slotmap::SecondaryMap;

use super::buffer::sealed::Buffer;
use super::request::outcome;
use super::{Message, Outcome, RequestId, Worker};
use crate::Error;
use crate::engine::{RequestKey, Status};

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
    /// Its callback or token is dropped unused. Any other request goes on.
    pub fn retract(&self, request: RequestId) -> bool {
        let is_retracted = self.engine().retract(request.0);
        let watcher = is_retracted.then(|| self.upcalls.borrow_mut().watchers.remove(request.0));
        if let Some(Some(Watcher::Task(waker))) = watcher {
            waker.wake();
        }
        is_retracted
    }

    /// The oldest token whose [request](crate::Request::report) has ended. Take them all after each step of progress:
    /// the worker does not sleep while any is left.
    #[inline(always)]
    pub fn next_report(&self) -> Option<(NonZeroU64, Outcome<()>)> {
        let mut engine = self.engine();
        let (key, token) = engine.next_report()?;
        Some((token, outcome((), engine.collect(key))))
    }

    /// A request was dropped. If it is not done, its buffer is kept until it is.
    #[inline(never)]
    pub(super) fn let_go<B: Buffer>(&self, key: RequestKey, cancels: bool, buffer: B) {
        if self.is_reentered() {
            return std::mem::forget(buffer);
        }
        if cancels && !self.engine().is_done(key) && self.is_own() {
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

    /// Runs what was due when it was called. What that causes waits for the next call, so that this one ends.
    #[inline(never)]
    pub(super) fn run_upcalls(&self) {
        let mut active = self.run_callbacks();
        while active > 0 {
            let Some(id) = self.engine().next_active_id() else { break };
            self.handle_active(id, &mut active);
        }
    }

    /// The same, with one handler for every active message.
    #[inline(always)]
    pub(super) fn run_upcalls_with<'w>(&'w self, mut handler: impl FnMut(Message<'w>)) {
        let (ended, active) = self.engine().upcall_counts();
        for _ in 0..if ended > 0 || self.mailbox.has_mail() { self.run_callbacks() } else { active } {
            let Some(arrival) = self.engine().next_of_any_id() else { break };
            handler(Message::new(self, arrival));
        }
    }

    /// Runs all but the handlers, and returns how many active messages were due.
    #[inline(never)]
    fn run_callbacks(&self) -> usize {
        if self.mailbox.has_mail() {
            self.mailbox.deliver(Some(self));
            self.handle_backlogs();
        }
        let (ended, active) = self.engine().upcall_counts();
        for _ in 0..ended {
            let Some(key) = self.engine().next_ended() else { break };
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
        active
    }
}
