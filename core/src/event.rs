//! How a module tells those above it of something: it queues an event, now or for a time, and the worker dispatches it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};

use crate::clock::Time;
use crate::key::{BatchKey, EndpointKey, FetchPieceKey, LinkKey, RequestKey, SendPieceKey};
use crate::memory::OneSided;
use crate::message::Arrival;
use crate::node::Tags;
use crate::{Error, Map, Result};

pub(crate) enum Event {
    /// A request that a module had intercepted would have ended. That module now goes on with it, or ends it.
    Finished(Interceptor, RequestKey, Result<()>),
    /// A remote access has ended that the flush with this number waits for.
    AccessEnded(EndpointKey, u64),
    /// A request has failed, and nobody will look at it.
    Unobserved {
        endpoint: EndpointKey,
        flush: Option<u64>,
        is_access: bool,
        error: Error,
    },
    /// A request is to be cancelled, whichever module has it.
    Cancel(RequestKey, Error),
    /// The caller's work that a request waited for has ended, or failed.
    WorkEnded(RequestKey, Result<()>),

    /// A message of several frames is in the buffer of its request, or else is held whole.
    Landed(Box<Arrival>, Option<RequestKey>),
    PieceLanded(FetchPieceKey),
    /// The packet that carried a piece has left, or never will.
    PieceSent(SendPieceKey),
    /// An adapter has turned a put or a get down.
    AccessRefused(EndpointKey, RequestKey, Box<OneSided<'static>>),

    /// The user has added an operation to an endpoint's queue.
    Queued(EndpointKey),
    /// Its queue may be able to go on.
    Resumed(EndpointKey),
    LanesChanged(EndpointKey),
    /// The user has closed an endpoint.
    Released(EndpointKey),
    /// Its peer has.
    PeerClosed(EndpointKey),
    /// Its rendezvous sends will never be received.
    SendsGivenUp(EndpointKey, Error),
    /// Its links have ended by agreement, and it needs new ones.
    Reconnect(EndpointKey),
    /// It has failed, with something under way or not.
    Failed {
        endpoint: EndpointKey,
        error: Error,
        was_idle: bool,
    },
    /// It has failed, and a read has reached the end of its stream.
    StreamEnded(EndpointKey),
    /// It has failed, and nobody has a use for it.
    Removed(EndpointKey),

    /// The sender has given up a rendezvous message with this id, which may be among the unexpected ones.
    Withdrawn(EndpointKey, u64, Tags, Error),
}

/// A module that has more to do when a request's current step ends.
#[derive(Clone, Copy)]
pub(crate) enum Interceptor {
    /// It is one endpoint's part of this flush of a whole worker.
    Flush(EndpointKey, RequestKey),
    /// It moves bytes of this endpoint's stream.
    Stream(EndpointKey),
    /// It carries this batch of puts or gets.
    Batch(BatchKey),
    /// It is a step of a staged batch.
    Staged,
    /// It serves a peer's put or get.
    Target,
    /// It passes a peer's atomic on to an adapter.
    Relay,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    /// The next candidate's turn, or the end of waiting for a better one.
    Wireup(EndpointKey),
    /// A link has been silent for too long.
    Link(LinkKey),
    /// A round of waiting for the pieces on a rail has ended.
    Rail(LinkKey),
    /// A close waits no longer for unmatched sends.
    Close(EndpointKey),
}

#[derive(Default)]
pub(crate) struct Events {
    /// The one word that says whether the worker has anything to dispatch or to write.
    is_due: Cell<bool>,
    queue: RefCell<VecDeque<Event>>,
    timers: RefCell<BTreeSet<(Time, Timer)>>,
    times: RefCell<Map<Timer, Time>>,
}

impl Events {
    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_due.get()
    }

    #[inline]
    pub fn set_due(&self, is_due: bool) {
        self.is_due.set(is_due);
    }

    #[inline(never)]
    pub fn push(&self, event: Event) {
        self.queue.borrow_mut().push_back(event);
        self.is_due.set(true);
    }

    #[inline]
    pub fn pop(&self) -> Option<Event> {
        self.queue.borrow_mut().pop_front()
    }

    /// Sets, moves or stops a timer.
    pub fn set_timer(&self, timer: Timer, time: Option<Time>) {
        let (mut by_time, mut times) = (self.timers.borrow_mut(), self.times.borrow_mut());
        if let Some(old) = times.remove(&timer) {
            by_time.remove(&(old, timer));
        }
        if let Some(time) = time {
            times.insert(timer, time);
            by_time.insert((time, timer));
        }
    }

    pub fn next_timer(&self) -> Option<(Time, Timer)> {
        self.timers.borrow().first().copied()
    }

    pub fn take_expired(&self, now: Time) -> Option<Timer> {
        let (_, timer) = self.next_timer().filter(|&(time, _)| time <= now)?;
        self.set_timer(timer, None);
        Some(timer)
    }
}
