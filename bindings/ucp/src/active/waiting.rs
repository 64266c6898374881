//! Active messages that cannot go to their handler as they arrive. They count against `unexpected_limit`.
//!
//! One waits for its id to get a handler, or for its payload if the handler must have that whole. Later messages from
//! the same peer line up behind one that waits for its payload.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use laneway::{EndpointId, Message};

use super::delivery::Origin;
use crate::descriptor::Descriptor;
use crate::status::Result;
use crate::worker::Worker;

/// How many payloads of one peer are fetched ahead of their turn.
const FETCHED_AHEAD: usize = 16;

enum Held {
    Message(Message<'static>),
    /// With its header, and a place for its payload once that has come or failed to.
    Fetching(Origin, Vec<u8>, Rc<RefCell<Option<Result<Descriptor>>>>),
}

impl Held {
    fn origin(&self) -> Origin {
        match self {
            Held::Message(message) => Origin::of(message),
            Held::Fetching(origin, ..) => *origin,
        }
    }

    fn is_ready(&self) -> bool {
        !matches!(self, Held::Fetching(.., payload) if payload.borrow().is_none())
    }
}

/// Messages by their place in the order of arrival.
type Line = BTreeMap<u64, Held>;

#[derive(Default)]
pub struct Waiting {
    arrived: Cell<u64>,
    /// By id, those that have no handler.
    early: RefCell<HashMap<u16, Line>>,
    /// The ids whose handler has been removed, as at a shutdown. A send that would wait for one fails instead.
    pub(super) retired: RefCell<HashSet<u16>>,
    /// Those whose handler has been set since.
    due: RefCell<Line>,
    /// By peer, those that wait for a payload or behind one. No line is empty.
    lines: RefCell<HashMap<EndpointId, Line>>,
    /// Some are due or in a line, so a new message may have to wait for them.
    is_busy: Cell<bool>,
}

impl Waiting {
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.is_busy.get()
    }

    fn refresh(&self) {
        self.is_busy.set(!self.due.borrow().is_empty() || !self.lines.borrow().is_empty());
    }

    /// An id has got a handler. Says whether any message waits for it.
    pub fn release(&self, id: u16) -> bool {
        let Some(mut early) = self.early.borrow_mut().remove(&id) else { return false };
        self.due.borrow_mut().append(&mut early);
        self.refresh();
        true
    }

    pub fn clear(&self) {
        drop((self.early.take(), self.due.take(), self.lines.take()));
        self.refresh();
    }

    /// The first of a peer's line, unless its payload is still on its way.
    fn pop(&self, source: EndpointId) -> Option<(u64, Held)> {
        let mut lines = self.lines.borrow_mut();
        let line = lines.get_mut(&source)?;
        let first = line.first_entry().filter(|first| first.get().is_ready())?.remove_entry();
        if line.is_empty() {
            lines.remove(&source);
        }
        drop(lines);
        self.refresh();
        Some(first)
    }
}

impl Worker {
    /// Handles the messages whose handler has been set since they came. They precede all that came after them.
    #[inline(always)]
    pub fn handle_due(&'static self) {
        if self.active.waiting.is_busy() {
            self.handle_each_due();
        }
    }

    #[cold]
    fn handle_each_due(&'static self) {
        let waiting = &self.active.waiting;
        loop {
            let Some((place, held)) = waiting.due.borrow_mut().pop_first() else { return waiting.refresh() };
            self.route(place, held);
        }
    }

    /// The general way of a message that has just arrived.
    #[inline(never)]
    pub(super) fn take_in(&'static self, message: Message<'static>) {
        self.handle_due();
        let arrived = &self.active.waiting.arrived;
        self.route(arrived.replace(arrived.get() + 1), Held::Message(message));
    }

    /// Gives a message to its handler, or puts it where it has to wait.
    fn route(&'static self, place: u64, mut held: Held) {
        let (waiting, origin) = (&self.active.waiting, held.origin());
        let source = origin.source.id();
        let Some(handler) = self.active.handler(origin) else {
            let is_retired = waiting.retired.borrow().contains(&origin.id());
            return match held {
                Held::Message(message) if is_retired && message.payload().is_none() => message.refuse(),
                held => drop(waiting.early.borrow_mut().entry(origin.id()).or_default().insert(place, charged(held))),
            };
        };
        let ahead =
            waiting.lines.borrow().get(&source).map_or(0, |line| line.range(..place).take(FETCHED_AHEAD).count());
        held = match held {
            Held::Message(message) if ahead < FETCHED_AHEAD && handler.must_fetch(&message) => self.fetch(message),
            held => held,
        };
        match held {
            held if ahead > 0 || !held.is_ready() => {
                waiting.lines.borrow_mut().entry(source).or_default().insert(place, charged(held));
                waiting.refresh();
            }
            Held::Message(message) => self.deliver(handler, message),
            Held::Fetching(origin, header, payload) => {
                if let Some(Ok(descriptor)) = payload.take() {
                    self.deliver_fetched(handler, origin, &header, descriptor);
                }
            }
        }
    }

    fn fetch(&'static self, message: Message<'static>) -> Held {
        let (origin, header) = (Origin::of(&message), message.header().to_vec());
        let descriptor = match Descriptor::new(message.length(), self.active.alignment) {
            Ok(descriptor) => descriptor,
            Err(failure) => {
                message.refuse();
                return Held::Fetching(origin, header, Rc::new(RefCell::new(Some(Err(failure)))));
            }
        };
        let payload = Rc::new(RefCell::new(None));
        let held = Held::Fetching(origin, header, payload.clone());
        // SAFETY: the callback holds the descriptor until the request has ended.
        message.receive(unsafe { descriptor.raw() }).then(self.later(move |worker, outcome: laneway::Outcome<_>| {
            payload.replace(Some(outcome.map(|_| descriptor).map_err(|failed| failed.error.into())));
            while let Some((place, held)) = worker.active.waiting.pop(origin.source.id()) {
                worker.route(place, held);
                worker.handle_due();
            }
        }));
        held
    }
}

fn charged(mut held: Held) -> Held {
    if let Held::Message(message) = &mut held {
        message.charge();
    }
    held
}
