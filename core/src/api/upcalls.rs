//! Running user code: callbacks, wakers, handlers, and what other threads post.

use std::collections::VecDeque;
use std::task::Waker;

use slotmap::SecondaryMap;

use super::buffer::sealed::Buffer;
use super::{Message, Worker};
use crate::engine::{Arrival, RequestKey, Status};
use crate::{Error, Map};

pub(super) type Callback = Box<dyn FnOnce(&Worker, (Status, Option<Error>)) + Send>;
pub(super) type Handler = Box<dyn for<'w> FnMut(&'w Worker, Message<'w>) + Send>;

/// What waits for a request to end.
pub(super) enum Watcher {
    Callback(Callback),
    Task(Waker),
    /// The buffer of a request that was dropped.
    Orphan(#[expect(dead_code, reason = "it is held, never read")] Box<dyn Send>),
}

/// The active messages of one id.
#[derive(Default)]
struct Inbox {
    /// Absent while it runs.
    handler: Option<Handler>,
    is_running: bool,
    /// Counts the changes of handler, so that one that replaces itself is not put back.
    changes: u64,
    /// Messages that found no handler, or found it running.
    backlog: VecDeque<Arrival>,
}

#[derive(Default)]
pub(super) struct Upcalls {
    watchers: SecondaryMap<RequestKey, Watcher>,
    inboxes: Map<u64, Inbox>,
    /// Ids that have been given a handler since their messages were set aside.
    reopened: Vec<u64>,
}

impl Upcalls {
    /// Leaks every buffer that a request still holds.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.watchers));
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

    pub(super) fn cancel(&self, key: RequestKey) {
        self.engine().cancel(key, Error::Cancelled);
        self.disturb();
    }

    /// A request was dropped. If it is not done, its buffer is kept until it is.
    #[inline(never)]
    pub(super) fn let_go<B: Buffer>(&self, key: RequestKey, cancels: bool, buffer: B) {
        if cancels && !self.engine().is_done(key) && self.is_own() {
            self.cancel(key);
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

    pub(super) fn replace_handler(&self, id: u32, handler: Option<Handler>) {
        let mut upcalls = self.upcalls.borrow_mut();
        let inbox = upcalls.inboxes.entry(id.into()).or_default();
        let earlier = std::mem::replace(&mut inbox.handler, handler);
        inbox.changes += 1;
        if !inbox.backlog.is_empty() {
            upcalls.reopened.push(id.into());
            self.mailbox.knock();
        }
        drop(upcalls);
        drop(earlier);
    }

    /// Runs what was due when it was called. What that causes waits for the next call, so that this one ends.
    #[inline(never)]
    pub(super) fn run_upcalls(&self) {
        if self.mailbox.has_mail() {
            self.mailbox.deliver(Some(self));
            let reopened = self.upcalls.borrow().reopened.len();
            for _ in 0..reopened {
                let Some(id) = self.upcalls.borrow_mut().reopened.pop() else { break };
                self.handle_active(id, None);
            }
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
        for _ in 0..active {
            let Some(arrival) = self.engine().next_active() else { break };
            self.handle_active(arrival.word, Some(arrival));
        }
    }

    /// Gives an id's messages to its handler, in order. A handler that makes progress is never entered again.
    #[inline]
    fn handle_active(&self, id: u64, mut newest: Option<Arrival>) {
        /// Puts the handler back, even if it panics.
        struct Running<'w>(&'w Worker, u64, u64, Option<Handler>, &'w std::cell::Cell<bool>);

        impl Drop for Running<'_> {
            #[inline]
            fn drop(&mut self) {
                let Running(worker, id, changes, handler, has_backlog) = self;
                let Upcalls { inboxes, reopened, .. } = &mut *worker.upcalls.borrow_mut();
                if let Some(inbox) = inboxes.get_mut(id) {
                    inbox.is_running = false;
                    has_backlog.set(!inbox.backlog.is_empty());
                    if (has_backlog.get() || !reopened.is_empty()) && std::thread::panicking() {
                        reopened.push(*id);
                        worker.mailbox.knock();
                    }
                    if inbox.changes == *changes {
                        inbox.handler = handler.take();
                    }
                }
            }
        }

        let has_backlog = std::cell::Cell::new(true);
        while has_backlog.get() {
            let mut upcalls = self.upcalls.borrow_mut();
            let inbox = upcalls.inboxes.entry(id).or_default();
            let can_run = inbox.handler.is_some() && !inbox.is_running;
            if !can_run || !inbox.backlog.is_empty() {
                inbox.backlog.extend(newest.take());
            }
            let Some(mut arrival) = can_run.then(|| newest.take().or_else(|| inbox.backlog.pop_front())).flatten()
            else {
                return;
            };
            inbox.is_running = true;
            let mut running = Running(self, id, inbox.changes, inbox.handler.take(), &has_backlog);
            drop(upcalls);
            self.engine().hand_over_active(&mut arrival);
            if let Some(handler) = &mut running.3 {
                handler(self, Message::new(self, arrival));
            }
        }
    }
}
