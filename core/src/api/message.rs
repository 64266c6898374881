//! Messages that have arrived but have no buffer yet: claimed tagged ones, and active ones.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::commands::Commands;
use super::{Endpoint, Request, Sink, Worker};
use crate::message::{Arrival, Envelope};
use crate::request::{Started, State};
use crate::{EndpointId, Error, Result};

/// A tagged message that has arrived, and is still to be matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probe {
    /// Its tag.
    pub tag: u64,
    /// Its length.
    pub length: usize,
    /// Where it came from.
    pub source: EndpointId,
}

impl Probe {
    pub(super) fn of(Envelope { word, length, source, .. }: Envelope) -> Probe {
        Probe { tag: word, length, source }
    }
}

/// A claimed or an active message. Dropping it discards its payload, and its sender succeeds.
pub struct Message<'w> {
    worker: &'w Worker,
    /// Taken only as this is dropped.
    arrival: ManuallyDrop<Box<Arrival>>,
}

impl<'w> Message<'w> {
    #[inline]
    pub(super) fn into_arrival(self) -> Box<Arrival> {
        // SAFETY: the message is not dropped, so this is the box's last use.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).arrival) }
    }

    #[inline]
    pub(super) fn new(worker: &'w Worker, mut arrival: Box<Arrival>) -> Message<'w> {
        worker.store.uncharge(&mut arrival);
        Message { worker, arrival: ManuallyDrop::new(arrival) }
    }

    /// Its tag, or its handler's id.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.arrival.envelope.word
    }

    /// The endpoint that it came by, on which to reply.
    #[inline]
    pub fn source(&self) -> Endpoint<'w> {
        self.worker.endpoint(self.arrival.envelope.source)
    }

    /// An active message's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.arrival.header()
    }

    /// The length of its payload.
    #[inline]
    pub fn length(&self) -> usize {
        self.arrival.envelope.length
    }

    /// Its payload, unless that waits at the sender until it is [received](Message::receive), as a large one does.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.arrival.payload()
    }

    /// Receives its payload, wherever that is, into a buffer.
    pub fn receive<B: Sink>(self, buffer: B) -> Request<'w, B> {
        // If the buffer is refused, the message is dropped only once the core is free.
        let (worker, mut message) = (self.worker, Some(self));
        worker.start(buffer, true, |core, sink| {
            let request = core.requests.start(State::Detached, 0);
            if let Some(it) = message.take() {
                core.transfers.receive(request.key(), it.into_arrival(), sink);
            }
            Started::Pending(request)
        })
    }

    /// Counts it against `unexpected_limit` again, for a binding that holds it until it has a handler.
    #[doc(hidden)]
    pub fn charge(&mut self) {
        self.worker.store.recharge(&mut self.arrival);
    }

    /// Drops it, and fails its send if that still waits.
    #[doc(hidden)]
    pub fn refuse(self) {
        self.worker.discard(self.into_arrival(), Some(&Error::Cancelled));
    }

    /// Frees it from its borrow of the worker, so that a handler can put it aside.
    pub fn keep(mut self) -> KeptMessage {
        self.worker.store.uncharge(&mut self.arrival);
        KeptMessage { commands: self.worker.commands.clone(), arrival: Some(self.into_arrival()) }
    }
}

impl Drop for Message<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the box's last use.
        let arrival = unsafe { ManuallyDrop::take(&mut self.arrival) };
        if arrival.envelope.is_rendezvous() {
            self.worker.discard(arrival, None)
        } else {
            self.worker.store.give(arrival)
        }
    }
}

impl Worker {
    #[inline(never)]
    fn discard(&self, arrival: Box<Arrival>, error: Option<&Error>) {
        if self.is_own() {
            self.core().transfers.decline(arrival, error);
        }
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Message").field("tag", &self.tag()).field("length", &self.length()).finish_non_exhaustive()
    }
}

/// A [`Message`] that was put aside. It can be stored, and sent to another thread.
pub struct KeptMessage {
    commands: Arc<Commands>,
    /// Taken only as this is consumed.
    arrival: Option<Box<Arrival>>,
}

impl KeptMessage {
    /// The message again. This fails, and discards it, on any worker but the one that it came to.
    pub fn resume(mut self, worker: &Worker) -> Result<Message<'_>> {
        let arrival = self.arrival.take_if(|_| Arc::ptr_eq(&self.commands, &worker.commands));
        arrival.map(|it| Message::new(worker, it)).ok_or_else(|| Error::invalid("the message came to another worker"))
    }
}

impl Drop for KeptMessage {
    fn drop(&mut self) {
        if let Some(arrival) = self.arrival.take().filter(|arrival| arrival.envelope.is_rendezvous()) {
            self.commands.post::<(), _>(move |worker, _| drop(worker.map(|worker| Message::new(worker, arrival))));
        }
    }
}

impl fmt::Debug for KeptMessage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("KeptMessage")
            .field("length", &self.arrival.as_ref().map_or(0, |it| it.envelope.length))
            .finish_non_exhaustive()
    }
}
