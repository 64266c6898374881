//! Giving active messages to their handlers, in order. A handler that makes progress is never entered again.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use super::{Message, Worker};
use crate::Map;
use crate::engine::Arrival;

pub(super) type Handler = Box<dyn for<'w> FnMut(&'w Worker, Message<'w>) + Send>;

/// The active messages of one id.
#[derive(Default)]
struct Inbox {
    /// Absent while it runs.
    handler: Option<Handler>,
    is_running: bool,
    /// The running handler has been replaced or removed, and is not to be put back.
    is_replaced: bool,
    /// Messages that found no handler, or found it running, each with its place in the order of arrival.
    backlog: VecDeque<(u64, Box<Arrival>)>,
}

#[derive(Default)]
pub(super) struct Handlers {
    inboxes: RefCell<Map<u64, Inbox>>,
    /// The ids whose backlog may have a handler to go to, by the place of its first message.
    ready: RefCell<BTreeMap<u64, u64>>,
    has_ready: Cell<bool>,
    /// Counts changes to inboxes, so that a run of messages need not look at its own after each. It also numbers the
    /// messages that have to wait.
    changes: Cell<u64>,
}

impl Handlers {
    #[inline(always)]
    pub fn has_ready(&self) -> bool {
        self.has_ready.get()
    }

    fn change(&self) -> u64 {
        self.changes.replace(self.changes.get() + 1)
    }

    /// Lists an inbox whose handler is free, if it has a backlog.
    fn offer(&self, id: u64, inbox: &Inbox) {
        if let Some(&(place, _)) = inbox.backlog.front() {
            self.ready.borrow_mut().insert(place, id);
            self.has_ready.set(true);
        }
    }
}

/// A handler out of its inbox. It goes back even if it panics.
struct Running<'w> {
    worker: &'w Worker,
    id: u64,
    handler: Option<Handler>,
}

impl<'w> Running<'w> {
    #[inline(always)]
    fn call(&mut self, message: Message<'w>) {
        if let Some(handler) = &mut self.handler {
            handler(self.worker, message);
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let handlers = &self.worker.handlers;
        if let Some(inbox) = handlers.inboxes.borrow_mut().get_mut(&self.id) {
            inbox.is_running = false;
            if !std::mem::take(&mut inbox.is_replaced) {
                inbox.handler = self.handler.take();
            }
            handlers.offer(self.id, inbox);
        }
        if std::thread::panicking() {
            self.worker.mailbox.knock();
        }
    }
}

impl Worker {
    pub(super) fn replace_handler(&self, id: u32, handler: Option<Handler>) {
        let mut inboxes = self.handlers.inboxes.borrow_mut();
        let inbox = inboxes.entry(id.into()).or_default();
        let _earlier = std::mem::replace(&mut inbox.handler, handler);
        inbox.is_replaced = inbox.is_running;
        if !inbox.backlog.is_empty() {
            self.handlers.offer(id.into(), inbox);
            // This wakes a sleeper.
            self.mailbox.knock();
        }
        self.handlers.change();
        // Dropping the earlier handler runs user code.
        drop(inboxes);
    }

    /// Handles the messages that have waited and now can be, oldest first.
    #[cold]
    pub(super) fn handle_backlogs(&self) {
        loop {
            let Some((place, id)) = self.handlers.ready.borrow_mut().pop_first() else {
                return self.handlers.has_ready.set(false);
            };
            let mut inboxes = self.handlers.inboxes.borrow_mut();
            let is_next = |inbox: &&mut Inbox| inbox.backlog.front().is_some_and(|&(first, _)| first == place);
            if let Some(inbox) = inboxes.get_mut(&id).filter(is_next)
                && let Some(mut running) = self.check_out(id, inbox)
                && let Some((_, arrival)) = inbox.backlog.pop_front()
            {
                drop(inboxes);
                running.call(self.hand_over(arrival));
            }
        }
    }

    /// Takes an inbox's handler out, if it has one that is free.
    fn check_out(&self, id: u64, inbox: &mut Inbox) -> Option<Running<'_>> {
        let handler = inbox.handler.take_if(|_| !inbox.is_running)?;
        inbox.is_running = true;
        Some(Running { worker: self, id, handler: Some(handler) })
    }

    /// Handles a message, and then the engine's next upcalls while they are messages with its id and any are `due`.
    pub(super) fn handle_active(&self, arrival: Box<Arrival>, due: &mut usize) {
        let (id, mut inboxes) = (arrival.word, self.handlers.inboxes.borrow_mut());
        let inbox = inboxes.entry(id).or_default();
        let Some(mut running) = self.check_out(id, inbox) else {
            return inbox.backlog.push_back((self.handlers.change(), arrival));
        };
        drop(inboxes);
        let changes = self.handlers.changes.get();
        running.call(self.hand_over(arrival));
        while *due > 0 && self.handlers.changes.get() == changes {
            let Some(next) = self.engine().next_active(|next| next == id) else { return };
            *due -= 1;
            running.call(Message::new(self, next));
        }
    }
}
