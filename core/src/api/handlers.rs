//! Giving active messages to their handlers, in order. A handler that makes progress is never entered again.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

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
    /// Messages that found no handler, or found it running.
    backlog: VecDeque<Box<Arrival>>,
}

#[derive(Default)]
pub(super) struct Handlers {
    inboxes: RefCell<Map<u64, Inbox>>,
    /// Ids whose backlog may have a handler to go to.
    reopened: RefCell<Vec<u64>>,
    /// Counts changes to inboxes, so that a run of messages need not look at its own after each.
    changes: Cell<u64>,
}

/// A handler out of its inbox. It goes back even if it panics.
struct Running<'w> {
    worker: &'w Worker,
    id: u64,
    handler: Option<Handler>,
}

impl Running<'_> {
    #[inline(always)]
    fn call(&mut self, arrival: Box<Arrival>) {
        if let Some(handler) = &mut self.handler {
            handler(self.worker, Message::new(self.worker, arrival));
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if let Some(inbox) = self.worker.handlers.inboxes.borrow_mut().get_mut(&self.id) {
            inbox.is_running = false;
            if !std::mem::take(&mut inbox.is_replaced) {
                inbox.handler = self.handler.take();
            }
        }
        if std::thread::panicking() {
            self.worker.reopen(self.id);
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
            self.reopen(id.into());
        }
        self.handlers.changes.update(|changes| changes + 1);
        // Dropping the earlier handler runs user code.
        drop(inboxes);
    }

    fn reopen(&self, id: u64) {
        self.handlers.reopened.borrow_mut().push(id);
        self.mailbox.knock();
    }

    pub(super) fn handle_backlogs(&self) {
        let reopened = self.handlers.reopened.borrow().len();
        for _ in 0..reopened {
            let Some(id) = self.handlers.reopened.borrow_mut().pop() else { break };
            self.handle_active(id, &mut 0);
        }
    }

    /// Takes an id's handler out, with the oldest message of its backlog.
    fn check_out(&self, id: u64) -> Option<(Running<'_>, Option<Box<Arrival>>)> {
        let mut inboxes = self.handlers.inboxes.borrow_mut();
        let inbox = inboxes.get_mut(&id).filter(|inbox| inbox.handler.is_some() && !inbox.is_running)?;
        inbox.is_running = true;
        Some((Running { worker: self, id, handler: inbox.handler.take() }, inbox.backlog.pop_front()))
    }

    /// Handles an id's backlog, and then the engine's next messages while they have this id and any are `due`.
    pub(super) fn handle_active(&self, id: u64, due: &mut usize) {
        while let Some((mut running, oldest)) = self.check_out(id) {
            if let Some(arrival) = oldest {
                let arrival = self.engine().hand_over_active(arrival);
                running.call(arrival);
                continue;
            }
            let changes = self.handlers.changes.get();
            while self.handlers.changes.get() == changes {
                let mut engine = self.engine();
                let Some(arrival) = (*due > 0).then(|| engine.next_active(id)).flatten() else { return };
                let arrival = engine.hand_over_active(arrival);
                drop(engine);
                *due -= 1;
                running.call(arrival);
            }
        }
        while let Some(arrival) = (*due > 0).then(|| self.engine().next_active(id)).flatten() {
            *due -= 1;
            self.handlers.inboxes.borrow_mut().entry(id).or_default().backlog.push_back(arrival);
            self.handlers.changes.update(|changes| changes + 1);
        }
    }
}
