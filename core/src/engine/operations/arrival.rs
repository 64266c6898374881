//! A message's way from its header to its buffer, whichever operation it belongs to.

use super::synchronous::ID;
use crate::engine::connection::cost_of;
use crate::engine::link::Target;
use crate::engine::transfer::Source;
use crate::engine::{EndpointId, EndpointKey, Engine, LinkKey, RequestKey, Status};
use crate::memory::{Data, Served};
use crate::request::State;
use crate::wire::{Announcement, Bytes, Control, Fault, Header, Kind, Violation};
use crate::{Error, Result};

/// A message at its receiver.
#[repr(C)]
pub(crate) struct Arrival {
    node: crate::request::Node,
    pub source: EndpointId,
    pub word: u64,
    /// The payload's length.
    pub length: usize,
    /// The header, and then the payload if it is held.
    pub(in crate::engine) bytes: Bytes,
    pub(in crate::engine) header: u32,
    pub(super) kind: Kind,
    pub(in crate::engine) body: Body,
    /// What it takes of the worker's cap.
    pub(in crate::engine) charge: u64,
}

// SAFETY: its node is in use only while the worker's queue owns it.
unsafe impl Send for Arrival {}
// SAFETY: as above.
unsafe impl Sync for Arrival {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Body {
    Eager,
    /// Eager, and the send with this id waits to hear that it was matched.
    Synchronous([u8; ID]),
    /// The send with this id has the payload.
    Announced(u64),
}

impl Arrival {
    #[inline]
    pub(in crate::engine) fn eager(source: EndpointId, kind: Kind, word: u64, length: usize, bytes: Bytes) -> Arrival {
        Arrival { node: Default::default(), source, word, length, bytes, header: 0, kind, body: Body::Eager, charge: 0 }
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header as usize]
    }

    /// The payload, unless it waits at the sender.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        (!self.is_announced()).then(|| &self.bytes[self.header as usize..])
    }

    #[inline]
    pub fn is_announced(&self) -> bool {
        matches!(self.body, Body::Announced(_))
    }

    #[inline]
    pub fn is_on_heap(&self) -> bool {
        self.bytes.spilled()
    }

    #[cold]
    pub(super) fn blank() -> Box<Arrival> {
        Box::new(Arrival::eager(EndpointId::default(), Kind::ACTIVE, 0, 0, Bytes::new()))
    }

    /// Makes it an active message, whose bytes are to be replaced.
    #[inline(always)]
    pub(super) fn refill(&mut self, source: EndpointId, id: u64, header: usize, length: usize) {
        (self.source, self.word, self.length, self.header, self.kind, self.body) =
            (source, id, length, header as u32, Kind::ACTIVE, Body::Eager);
    }

    /// Moves it out, and leaves an empty eager message.
    #[inline]
    pub fn take(&mut self) -> Arrival {
        std::mem::replace(self, Arrival::eager(self.source, self.kind, self.word, 0, Bytes::new()))
    }

    pub fn status(&self) -> Status {
        Status { length: self.length, word: self.word, source: self.source }
    }
}

/// What a payload completes once it is in place.
pub(in crate::engine) enum Goal {
    /// A receive or a get, whose message had this length.
    Receive(RequestKey, usize),
    /// Part of a stream's first receive.
    Stream(RequestKey),
    /// The send with this id, which is a stream's segment that is to be held in this vector.
    Segment(u64, Vec<u8>),
    /// A put.
    Region {
        #[expect(dead_code, reason = "it is held, never read")]
        served: Served,
        notify: Option<u64>,
        /// The next flush reports a failure.
        is_eager: bool,
        /// The probe that waits for it, if it is placed only after later packets have been read.
        probe: Option<u64>,
        /// Its share of the peer's window, while a transfer places it.
        cost: u64,
    },
}

impl Goal {
    pub fn request(&self) -> Option<RequestKey> {
        match *self {
            Goal::Receive(request, _) | Goal::Stream(request) => Some(request),
            Goal::Segment(..) | Goal::Region { .. } => None,
        }
    }

    pub fn window_cost(&self) -> u64 {
        if let Goal::Region { cost, .. } = *self { cost } else { 0 }
    }
}

impl Engine {
    /// Takes a message's header, and says where its payload goes if that follows.
    pub(in crate::engine) fn on_message(
        &mut self,
        link: LinkKey,
        key: EndpointKey,
        header: Header,
        prefix: Bytes,
    ) -> Result<Option<(Target, Data, usize)>, Violation> {
        let connection = &mut self.connections[key];
        let (source, kind) = (connection.id, header.kind.base());
        connection.received.messages += 1;
        if header.kind.has(Kind::ANNOUNCED) {
            if header.payload > 0 {
                return Err(Violation("an announcement has a payload"));
            }
            let (announcement, own) = Announcement::read(&prefix)?;
            let grant_is_due = kind.needs_credit() && connection.debit(own.len())?;
            self.on_announcement(key, kind, &announcement)?;
            let bytes = if own.is_empty() { Bytes::new() } else { Bytes::from_slice(own) };
            let eager = Arrival::eager(source, kind, header.word, announcement.length, bytes);
            let (body, charge) = (Body::Announced(announcement.send), cost_of(own.len()));
            self.room.hold(charge);
            self.arrive(Arrival { header: own.len() as u32, body, charge, ..eager });
            if grant_is_due {
                self.grant(key);
            }
            return Ok(None);
        }
        let mut arrival = Arrival::eager(source, kind, header.word, header.payload, prefix);
        if header.kind == Kind::SYNCHRONOUS {
            let id = arrival.bytes[..].try_into().map_err(|_| Violation("a synchronous message has no id"))?;
            (arrival.kind, arrival.bytes, arrival.body) = (Kind::TAGGED, Bytes::new(), Body::Synchronous(id));
        }
        if header.payload as u64 > self.side.eager_limit {
            return Err(Violation("an eager message is longer than the limit"));
        }
        arrival.header = arrival.bytes.len() as u32;
        connection.received.eager_bytes += header.payload as u64;
        let grant_is_due = arrival.kind.needs_credit() && connection.debit(header.prefix + header.payload)?;

        let landing = match self.find_place(&arrival) {
            Ok(Some((sink, offset, goal))) => {
                goal.request().inspect(|&request| self.requests.set_state(request, State::Landing(link)));
                (Target::Direct(arrival, goal), sink, offset)
            }
            Ok(None) => {
                let (bytes, sink) = self.hold(&mut arrival);
                (Target::Held(arrival, bytes), sink, 0)
            }
            Err(error) => {
                self.decline(arrival, Some(&error));
                (Target::Void, Data::EMPTY, 0)
            }
        };
        if grant_is_due {
            self.grant(key);
        }
        Ok(Some(landing))
    }

    /// A plain buffer that waits for all of an eager payload, if there is one.
    fn find_place(&mut self, arrival: &Arrival) -> Result<Option<(Data, usize, Goal)>> {
        let suits = |sink: &Data| sink.is_plain() && sink.length >= arrival.length;
        let receive = match arrival.kind {
            Kind::TAGGED | Kind::LIBRARY => self
                .queues(arrival.kind)
                .0
                .take(arrival.word, arrival.source.origin, |it| suits(&it.sink))
                .map(|it| (it.request, it.sink)),
            Kind::REPLY => self.take_get(arrival, suits).map(|sink| (RequestKey(arrival.word), sink)),
            Kind::STREAM => return Ok(self.stream_place(arrival)),
            Kind::PUT => return self.put_place(arrival).map(|(sink, goal)| sink.is_plain().then_some((sink, 0, goal))),
            _ => None,
        };
        Ok(receive.map(|(request, sink)| (sink, 0, self.aim(request, arrival, &sink))))
    }

    /// Makes room to hold an eager payload. Returns the header with that room behind it, and the room itself.
    pub(in crate::engine) fn hold(&mut self, arrival: &mut Arrival) -> (Vec<u8>, Data) {
        let mut bytes = self.spares.take_heap(arrival.bytes.len() + arrival.length);
        bytes.extend_from_slice(&arrival.bytes);
        arrival.charge = cost_of(bytes.len() + arrival.length);
        self.room.hold(arrival.charge);
        // SAFETY: the room lies within the vector's capacity, and the landing holds the vector.
        let room = unsafe { Data::host(bytes.as_mut_ptr().add(bytes.len()), arrival.length) };
        (bytes, room)
    }

    /// Hands a message that is held or announced to its operation.
    pub(in crate::engine) fn arrive(&mut self, arrival: Arrival) {
        match arrival.kind {
            Kind::TAGGED | Kind::LIBRARY => self.match_or_keep(arrival),
            Kind::ACTIVE => self.queue_active(arrival),
            Kind::STREAM => self.append_to_stream(arrival),
            Kind::PUT => match self.put_place(&arrival) {
                Ok((sink, goal)) => self.deliver(arrival, sink, goal),
                Err(error) => self.decline(arrival, Some(&error)),
            },
            _ => match self.take_get(&arrival, |_| true) {
                Some(sink) => self.receive_into(RequestKey(arrival.word), arrival, sink),
                None => self.decline(arrival, Some(&Error::Cancelled)),
            },
        }
    }

    fn aim(&mut self, request: RequestKey, arrival: &Arrival, sink: &Data) -> Goal {
        let word = if arrival.kind == Kind::REPLY { 0 } else { arrival.word };
        let status = Status { length: arrival.length.min(sink.length), word, source: arrival.source };
        self.requests.get(request).inspect(|it| it.set_status(status));
        self.requests.get(request).inspect(|it| _ = self.requests.adopt(it.op()));
        Goal::Receive(request, arrival.length)
    }

    pub(super) fn receive_into(&mut self, request: RequestKey, arrival: Arrival, mut sink: Data) {
        let goal = self.aim(request, &arrival, &sink);
        if !self.requests.claim_buffer(request, &mut sink) {
            return self.park(request, arrival);
        }
        self.deliver(arrival, sink, goal);
    }

    /// Receives a message that the user has claimed.
    pub fn receive_claimed(&mut self, arrival: Arrival, sink: Data) -> crate::request::Pooled {
        let request = self.requests.start(State::Detached, 0);
        self.receive_into(request.key(), arrival, sink);
        self.settle();
        request
    }

    /// Moves as much of a payload as fits into `sink`, now or by a transfer.
    fn deliver(&mut self, arrival: Arrival, sink: Data, mut goal: Goal) {
        let (key, length) = (arrival.source.key, arrival.length.min(sink.length));
        self.acknowledge(&arrival);
        match (arrival.body, arrival.payload()) {
            (Body::Announced(send), _) => self.start_fetch(key, Source::Peer(send), 0, (sink, 0), length, goal),
            (_, Some(payload)) if !sink.is_host() => {
                self.delay_flushes(key, &mut goal);
                self.start_fetch(key, Source::Held(payload[..length].into()), 0, (sink, 0), length, goal);
            }
            (_, payload) => {
                let filled = sink.fill(0, &payload.unwrap_or_default()[..length]);
                self.reach(key, goal, length, filled);
            }
        }
        self.recycle(arrival);
    }

    /// Tells a synchronous sender that its message was matched.
    #[inline]
    pub(in crate::engine) fn acknowledge(&mut self, arrival: &Arrival) {
        if let Body::Synchronous(id) = arrival.body {
            self.tell_of_matches(arrival.source.key, &[id]);
        }
    }

    #[inline]
    pub fn recycle(&mut self, arrival: Arrival) {
        self.room.release(arrival.charge);
        self.spares.give(arrival.bytes);
    }

    /// Takes a message out of the worker's cap: it is the user's now.
    #[inline]
    pub(super) fn hand_over(&mut self, mut arrival: Arrival) -> Arrival {
        self.acknowledge(&arrival);
        self.room.release(std::mem::take(&mut arrival.charge));
        if !arrival.is_announced() {
            arrival.body = Body::Eager;
        }
        arrival
    }

    /// Drops a message unread. Its sender succeeds, or hears of `error`.
    pub(in crate::engine) fn decline(&mut self, arrival: Arrival, error: Option<&Error>) {
        let key = arrival.source.key;
        if let Some(connection) = self.connections.get_mut(key) {
            match (arrival.body, error) {
                (Body::Announced(send), _) if connection.announced.remove(&send).is_some() => {
                    self.tell(key, &Control::Finish { send, fault: error.map(Fault::from) });
                }
                (Body::Eager, Some(error)) if arrival.kind == Kind::PUT => connection.order.blame_peer(None, error),
                _ => {}
            }
        }
        self.recycle(arrival);
    }

    pub fn refuse_claimed(&mut self, arrival: Arrival) {
        self.decline(arrival, Some(&Error::Cancelled));
        self.settle();
    }

    /// Drops a message that the user has claimed.
    pub fn discard(&mut self, arrival: Arrival) {
        self.decline(arrival, None);
        self.settle();
    }

    /// `length` bytes are in place, or will never be.
    pub(in crate::engine) fn reach(&mut self, key: EndpointKey, goal: Goal, length: usize, result: Result<()>) {
        match goal {
            Goal::Receive(request, whole) if result.is_ok() && whole > length => {
                self.requests.finish(request, Err(Error::Truncated { length: whole, capacity: length }));
            }
            Goal::Receive(request, _) => {
                if result.is_err() {
                    self.requests.get(request).into_iter().for_each(|it| it.length.set(0));
                }
                self.requests.finish(request, result);
            }
            Goal::Stream(request) => self.stream_has_moved(key, request, length, result),
            Goal::Segment(send, bytes) => self.segment_has_come(key, send, bytes, length, result),
            Goal::Region { notify, is_eager, probe, .. } => self.put_has_landed(key, notify, is_eager, probe, result),
        }
    }
}
