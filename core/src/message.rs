//! A message at its receiver: while its frame is readable, and once it is held.

use std::cell::Cell;

use laneway_plugin_api::Span;

use crate::clock::Time;
use crate::collections::{BoxList, Linked, Next};
use crate::key::EndpointId;
use crate::memory::{Data, copy};
use crate::node::Node;
use crate::wire::{Bytes, Kind};

/// What holding a message costs beyond its bytes.
pub(crate) const OVERHEAD: u64 = 160;
/// The most that idle arrivals cost together.
const MOST_IDLE: u64 = 8 << 20;

#[inline]
pub(crate) const fn cost_of(bytes: usize) -> u64 {
    bytes as u64 + OVERHEAD
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Body {
    Eager,
    /// Eager, and the send with this id waits to hear that it was matched.
    Synchronous(u64),
    /// The send with this id has the payload.
    Rendezvous(u64),
}

/// All of a message but its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub source: EndpointId,
    pub word: u64,
    /// The payload's length.
    pub length: usize,
    pub body: Body,
    pub kind: Kind,
}

impl Envelope {
    #[inline]
    pub fn eager(source: EndpointId, kind: Kind, word: u64, length: usize) -> Envelope {
        Envelope { source, word, length, body: Body::Eager, kind }
    }

    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        matches!(self.body, Body::Rendezvous(_))
    }
}

/// A message that has just come. Its bytes are only ever copied, since a peer may be changing them.
pub(crate) struct Incoming {
    pub envelope: Envelope,
    header: Span,
    payload: Span,
    /// What has the bytes, if they are held already.
    held: Option<Box<Arrival>>,
}

impl Incoming {
    /// # Safety
    /// Both spans must be readable while the result lives. The payload must be whole, or empty if it is not here.
    #[inline(always)]
    pub unsafe fn new(envelope: Envelope, header: Span, payload: Span) -> Incoming {
        Incoming { envelope, header, payload, held: None }
    }

    #[inline(always)]
    pub fn held(arrival: Box<Arrival>) -> Incoming {
        let (header, payload) = (span_of(arrival.header()), span_of(arrival.payload().unwrap_or_default()));
        Incoming { envelope: arrival.envelope, header, payload, held: Some(arrival) }
    }

    /// A copy made field by field. Handing that to a call off the short path lets the original stay in registers.
    #[inline(always)]
    pub fn rebuilt(self) -> Incoming {
        let Envelope { source: EndpointId { key, handle, origin }, word, length, body, kind } = self.envelope;
        let envelope = Envelope { source: EndpointId { key, handle, origin }, word, length, body, kind };
        Incoming { envelope, header: self.header, payload: self.payload, held: self.held }
    }

    pub fn header(&self) -> Bytes {
        let mut bytes = Bytes::from_elem(0, self.header.length);
        // SAFETY: the header is readable, and the bytes have its length.
        unsafe { copy(self.header.address, bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    /// Copies the payload to an offset of a buffer, if it is here, fits, and needs no more than that. Says whether it did.
    #[inline(always)]
    pub fn copy_into(&self, sink: &Data, offset: usize) -> bool {
        // SAFETY: the payload is readable, and fits.
        !self.envelope.is_rendezvous()
            && self.payload.length <= sink.length - offset
            && unsafe { sink.try_write(offset, self.payload) }
    }

    /// Appends the payload to a held one, if that has room, and says whether it had.
    #[inline(always)]
    pub fn append_to(&self, arrival: &mut Arrival, store: &Store) -> bool {
        let has_room = arrival.bytes.capacity() - arrival.bytes.len() >= self.payload.length;
        if has_room {
            // SAFETY: the payload is readable, and there is room.
            unsafe { arrival.append(self.payload) };
            arrival.envelope.length += self.payload.length;
            store.charge(arrival, cost_of(self.payload.length));
        }
        has_room
    }

    /// Keeps it beyond its frame, with room for at least `room` bytes.
    #[inline(always)]
    pub fn hold(self, store: &Store, room: usize) -> Box<Arrival> {
        if let Some(arrival) = self.held {
            return arrival;
        }
        let length = self.header.length + self.payload.length;
        let mut arrival = store.take(length.max(room));
        (arrival.envelope, arrival.header) = (self.envelope, self.header.length as u32);
        // SAFETY: both are readable, and there is room.
        unsafe {
            if self.header.length > 0 {
                arrival.append(self.header);
            }
            arrival.append(self.payload);
        }
        store.charge(&mut arrival, cost_of(length));
        arrival
    }

    /// Nothing more is needed of it.
    #[inline(always)]
    pub fn release(self, store: &Store) {
        if let Some(arrival) = self.held {
            store.give(arrival);
        }
    }
}

#[inline]
pub(crate) fn span_of(bytes: &[u8]) -> Span {
    Span { address: bytes.as_ptr().cast_mut(), length: bytes.len() }
}

/// A message that is held.
#[repr(C)]
pub(crate) struct Arrival {
    node: Node,
    pub envelope: Envelope,
    /// The header, and then the payload if it is here.
    bytes: Vec<u8>,
    /// What it takes of the worker's cap.
    charge: u64,
    header: u32,
    /// The worker's last tick before it began to wait for the user.
    pub since: Time,
}

// SAFETY: its node is in use only while a list of its worker's owns it.
unsafe impl Send for Arrival {}
// SAFETY: as above.
unsafe impl Sync for Arrival {}

impl Linked for Arrival {
    #[inline]
    fn next(&self) -> &Next {
        &self.node.next
    }
}

impl Arrival {
    #[inline]
    pub fn header(&self) -> &[u8] {
        // SAFETY: the bytes begin with the whole header.
        unsafe { self.bytes.get_unchecked(..self.header as usize) }
    }

    pub fn charge(&self) -> u64 {
        self.charge
    }

    /// The payload, unless it waits at the sender.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        // SAFETY: as above.
        (!self.envelope.is_rendezvous()).then(|| unsafe { self.bytes.get_unchecked(self.header as usize..) })
    }

    #[inline(always)]
    unsafe fn append(&mut self, data: Span) {
        // SAFETY: the caller vouches that the data is readable, and that there is room.
        unsafe {
            copy(data.address, self.bytes.as_mut_ptr().add(self.bytes.len()), data.length);
            self.bytes.set_len(self.bytes.len() + data.length);
        }
    }

    /// Its payload has filled the [room](Store::make_room) that was made for it.
    ///
    /// # Safety
    /// That must be so.
    pub unsafe fn set_filled(&mut self) {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.bytes.set_len(self.header as usize + self.envelope.length) };
    }

    /// Makes it an eager message with this payload, and no header.
    pub fn set_payload(&mut self, payload: Vec<u8>) {
        (self.envelope.body, self.envelope.length, self.header) = (Body::Eager, payload.len(), 0);
        self.bytes = payload;
    }
}

/// Counts what a worker holds, and keeps used arrivals so that steady traffic allocates nothing.
pub(crate) struct Store {
    held: Cell<u64>,
    /// By the power of two at or below their room, so that a reused one is less than twice too large.
    idle: [BoxList<Arrival>; 64],
    /// Those with the least room, which most messages need.
    least: BoxList<Arrival>,
    idle_cost: Cell<u64>,
}

impl Store {
    const LEAST_ROOM: usize = 40;

    pub fn new() -> Store {
        Store {
            held: Cell::new(0),
            idle: std::array::from_fn(|_| BoxList::default()),
            least: BoxList::default(),
            idle_cost: Cell::new(0),
        }
    }

    pub fn held(&self) -> u64 {
        self.held.get()
    }

    #[inline]
    pub fn charge(&self, arrival: &mut Arrival, cost: u64) {
        arrival.charge += cost;
        self.held.set(self.held.get() + cost);
    }

    /// Counts a message that was handed to the user against the cap again.
    pub fn recharge(&self, arrival: &mut Arrival) {
        self.uncharge(arrival);
        self.charge(arrival, cost_of(arrival.bytes.len()));
    }

    #[inline]
    pub fn uncharge(&self, arrival: &mut Arrival) {
        self.held.set(self.held.get() - std::mem::take(&mut arrival.charge));
    }

    /// An empty arrival, whose envelope and header are still to be set.
    #[inline(always)]
    fn take(&self, room: usize) -> Box<Arrival> {
        if room <= Store::LEAST_ROOM
            && let Some(idle) = self.least.pop()
        {
            self.idle_cost.set(self.idle_cost.get() - cost_of(Store::LEAST_ROOM));
            return idle;
        }
        self.take_larger(room.max(Store::LEAST_ROOM))
    }

    #[inline(never)]
    fn take_larger(&self, room: usize) -> Box<Arrival> {
        let idle = self.idle[room.ilog2() as usize].pop();
        match idle.inspect(|idle| self.idle_cost.set(self.idle_cost.get() - cost_of(idle.bytes.capacity()))) {
            Some(idle) if idle.bytes.capacity() >= room => idle,
            _ => Store::allocate(room),
        }
    }

    #[cold]
    fn allocate(room: usize) -> Box<Arrival> {
        let (envelope, bytes) = (Envelope::eager(EndpointId::default(), Kind::TAGGED, 0, 0), Vec::with_capacity(room));
        Box::new(Arrival { node: Node::default(), envelope, bytes, charge: 0, header: 0, since: 0 })
    }

    #[inline(always)]
    pub fn give(&self, mut arrival: Box<Arrival>) {
        if arrival.charge > 0 {
            self.uncharge(&mut arrival);
        }
        let idle_cost = self.idle_cost.get() + cost_of(arrival.bytes.capacity());
        if idle_cost <= MOST_IDLE {
            self.idle_cost.set(idle_cost);
            arrival.bytes.clear();
            match arrival.bytes.capacity() {
                Store::LEAST_ROOM => self.least.push_front(arrival),
                room => self.idle[(room | 1).ilog2() as usize].push_front(arrival),
            }
        }
    }

    /// Gives an arrival that has only its header room for its payload, which stays in place as long as it does.
    pub fn make_room(&self, arrival: &mut Arrival) -> Data {
        let length = arrival.envelope.length;
        let mut other = self.take(arrival.bytes.len() + length);
        other.bytes.extend_from_slice(&arrival.bytes);
        std::mem::swap(&mut other.bytes, &mut arrival.bytes);
        self.give(other);
        self.charge(arrival, length as u64);
        // SAFETY: the room lies within the vector's capacity.
        unsafe { Data::host(arrival.bytes.as_mut_ptr().add(arrival.bytes.len()), length) }
    }
}
