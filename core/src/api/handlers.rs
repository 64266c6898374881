//! Giving active messages to their handlers, in order. A handler that makes progress is never entered again.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::{Message, Worker};
use crate::Map;
use crate::collections::Ptr;
use crate::inspect::Census;
use crate::message::Arrival;

pub(super) type Handler = Box<dyn for<'w> FnMut(&'w Worker, Message<'w>) + Send>;

type Recent = Option<(u64, Ptr<Entry>)>;

/// The handler of one id.
#[derive(Default)]
struct Entry {
    /// Absent while it runs, unless it is replaced meanwhile.
    handler: Cell<Option<Handler>>,
    is_running: Cell<bool>,
    /// The running handler has been replaced or removed, and is not to be put back.
    is_replaced: Cell<bool>,
    /// Messages that found no handler, or found it running, each with its place in the order of arrival.
    backlog: RefCell<VecDeque<(u64, Box<Arrival>)>>,
}

#[derive(Default)]
pub(super) struct Handlers {
    /// It owns the entries.
    by_id: Rc<RefCell<Map<u64, Ptr<Entry>>>>,
    /// How many entries there may be before those that are unused are freed.
    sweep_at: Cell<usize>,
    /// The last that was used of the ids with each remainder.
    recent: [Cell<Recent>; 32],
    /// Those whose backlog may have a handler to go to, by the place of its first message.
    ready: RefCell<BTreeMap<u64, Ptr<Entry>>>,
    has_ready: Cell<bool>,
    /// How many messages have had to wait.
    places: Cell<u64>,
}

impl Handlers {
    #[inline]
    pub fn has_ready(&self) -> bool {
        self.has_ready.get()
    }

    #[inline(always)]
    fn entry(&self, id: u64) -> Ptr<Entry> {
        match self.recent[id as usize % self.recent.len()].get() {
            Some((known, entry)) if known == id => entry,
            _ => self.look_up(id),
        }
    }

    /// A function that lists the messages in the backlogs.
    pub fn lister(&self) -> impl Fn(&mut Census) + use<> {
        let by_id = self.by_id.clone();
        move |census| {
            for entry in by_id.borrow().values() {
                let stage =
                    if entry.is_running.get() { "its handler has not returned" } else { "its id has no handler" };
                entry.backlog.borrow().iter().for_each(|(_, message)| census.add_message(message, stage));
            }
        }
    }

    #[cold]
    fn look_up(&self, id: u64) -> Ptr<Entry> {
        if self.by_id.borrow().len() > self.sweep_at.get() {
            self.free_unused();
        }
        let entry = *self.by_id.borrow_mut().entry(id).or_insert_with(|| Ptr::from_box(Box::default()));
        self.recent[id as usize % self.recent.len()].set(Some((id, entry)));
        entry
    }

    fn free_unused(&self) {
        let mut by_id = self.by_id.borrow_mut();
        self.recent.iter().for_each(|recent| recent.set(None));
        self.ready.borrow_mut().retain(|_, entry| entry.is_used());
        for (_, entry) in by_id.extract_if(|_, entry| !entry.is_used()) {
            // SAFETY: it came from a box. No list names it now, and a caller keeps an entry only while its handler runs.
            drop(unsafe { entry.into_box() });
        }
        self.sweep_at.set(2 * by_id.len() + self.recent.len());
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the worker that could use it is gone.
        self.by_id.take().into_values().for_each(|entry| drop(unsafe { entry.into_box() }));
    }
}

/// A handler out of its entry. It goes back even if it panics.
struct Running<'w>(&'w Worker, Ptr<Entry>, ManuallyDrop<Handler>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Running<'_> {
    #[inline(always)]
    fn end(&mut self) {
        let Running(worker, entry, handler) = self;
        // SAFETY: this is called once, in place of a drop or by that.
        let handler = unsafe { ManuallyDrop::take(handler) };
        entry.is_running.set(false);
        if !entry.is_replaced.take() {
            entry.handler.set(Some(handler));
        }
        if entry.backlog.try_borrow_mut().is_ok_and(|backlog| !backlog.is_empty()) {
            worker.release_backlog(*entry);
        }
    }
}

impl Worker {
    pub(super) fn replace_handler(&self, id: u32, handler: Option<Handler>) {
        let entry = self.handlers.entry(id.into());
        entry.is_replaced.set(entry.is_running.get());
        self.release_backlog(entry);
        entry.handler.set(handler);
    }

    #[cold]
    fn release_backlog(&self, entry: Ptr<Entry>) {
        if let Some(&(place, _)) = entry.backlog.borrow().front() {
            self.handlers.ready.borrow_mut().insert(place, entry);
            self.handlers.has_ready.set(true);
            self.commands.signal();
        }
    }

    /// Handles the messages that have waited and now can be, oldest first.
    #[cold]
    pub(super) fn handle_backlogs(&self) {
        loop {
            let Some((place, entry)) = self.handlers.ready.borrow_mut().pop_first() else {
                return self.handlers.has_ready.set(false);
            };
            let mut backlog = entry.backlog.borrow_mut();
            if backlog.front().is_some_and(|&(first, _)| first == place)
                && let Some(handler) = entry.check_out()
                && let Some((_, arrival)) = backlog.pop_front()
            {
                drop(backlog);
                // The handler may wait for what a later one does.
                if !self.handlers.ready.borrow().is_empty() {
                    self.commands.signal();
                }
                self.run_handler(entry, handler, Message::new(self, arrival));
            }
        }
    }

    #[inline(always)]
    pub(super) fn handle_active(&self, message: Message) {
        let entry = self.handlers.entry(message.tag());
        match entry.check_out() {
            Some(handler) => self.run_handler(entry, handler, message),
            None => self.add_to_backlog(entry, message),
        }
    }

    #[cold]
    fn add_to_backlog(&self, entry: Ptr<Entry>, mut message: Message) {
        let place = self.handlers.places.replace(self.handlers.places.get() + 1);
        message.charge();
        let mut arrival = message.into_arrival();
        arrival.since = self.requests.now.get();
        entry.backlog.borrow_mut().push_back((place, arrival));
    }

    #[inline(always)]
    fn run_handler(&self, entry: Ptr<Entry>, handler: Handler, message: Message) {
        let mut running = Running(self, entry, ManuallyDrop::new(handler));
        (running.2)(self, message);
        ManuallyDrop::new(running).end();
    }
}

impl Entry {
    fn is_used(&self) -> bool {
        // SAFETY: nothing else refers to the cell's contents during the look.
        unsafe { &*self.handler.as_ptr() }.is_some() || self.is_running.get() || !self.backlog.borrow().is_empty()
    }

    /// Takes the handler out, if there is one that is free.
    #[inline]
    fn check_out(&self) -> Option<Handler> {
        if self.is_running.get() { None } else { self.handler.take().inspect(|_| self.is_running.set(true)) }
    }
}
