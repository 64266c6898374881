//! The queue in which an operation waits its turn, and the choice between eager and rendezvous when that has come.

use laneway_plugin_api::{Class, Operation as Hop};

use super::{Answer, Endpoint, Endpoints, Phase, cost_of_pieces};
use crate::event::Event;
use crate::key::{BatchKey, EndpointId, EndpointKey, RequestKey};
use crate::memory::{Data, OneSided};
use crate::message::cost_of;
use crate::planner::{Buffer, Goal, Lane, Route, Wish};
use crate::request::{Started, State};
use crate::transport::{Owner, Packet};
use crate::wire::{Bytes, Kind};
use crate::{Error, Result};

pub(crate) struct Message {
    pub kind: Kind,
    pub word: u64,
    pub header: Bytes,
    pub data: Data,
    /// A put's: the class of its region, and how many pieces it has there.
    pub destination: Option<(Class, usize)>,
}

impl Message {
    pub fn new(kind: Kind, word: u64, header: Bytes, data: Data) -> Message {
        Message { kind, word, header, data, destination: None }
    }

    /// The header that follows its RTS. Going by rendezvous is all that a synchronous message asks.
    pub fn rts_header(&self) -> &[u8] {
        if self.kind == Kind::SYNCHRONOUS { &[] } else { &self.header }
    }
}

pub(crate) enum Operation {
    Message(Message),
    Access(Box<OneSided<'static>>),
    /// Several puts or gets that go as one.
    Batch(BatchKey),
    Fence,
    Flush,
    /// Ends once the endpoint is open.
    Connected,
    /// Ends once all before it has left.
    Marker,
}

/// How a message travels.
#[derive(Clone, Copy)]
pub(crate) enum Way {
    Eager {
        as_bulk: bool,
    },
    Rendezvous {
        /// The lane on which to offer its payload at once.
        offer: Option<Lane>,
        wish: Option<Wish>,
    },
}

impl Way {
    /// The receiver chooses everything.
    pub const RENDEZVOUS: Way = Way::Rendezvous { offer: None, wish: None };

    #[inline]
    pub(super) fn of(route: &Route, wish: Option<Wish>) -> Way {
        if route.eager {
            Way::Eager { as_bulk: route.operation == Hop::BULK }
        } else {
            Way::Rendezvous { offer: route.lane_of_whole_offer(), wish }
        }
    }
}

impl Endpoint {
    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether the next to be taken out of its queue is certain to be an access.
    pub fn has_access_next(&self) -> bool {
        self.cancelled == 0 && matches!(self.queue.front(), Some((_, Operation::Access(_))))
    }
}

impl Endpoints {
    /// Queues an operation on `length` bytes.
    #[inline(never)]
    pub fn post(&mut self, id: EndpointId, length: usize, operation: Operation) -> Started {
        if let Some(error) = self.error(id) {
            return self.requests.refuse(error);
        }
        let request = self.requests.start(State::Queued(id.key), length);
        self.enqueue(id.key, request.key(), operation);
        Started::Pending(request)
    }

    pub fn enqueue(&mut self, key: EndpointKey, request: RequestKey, operation: Operation) {
        let endpoint = &mut self.all[key];
        endpoint.order.fences_queued += usize::from(matches!(operation, Operation::Fence));
        endpoint.queue.push_back((request, operation));
        self.events.push(Event::Queued(key));
    }

    /// Accesses are being held, which no message may pass. They may have an `entry` in the queue.
    pub fn hold_back(&mut self, key: EndpointKey, entry: Option<(RequestKey, Operation)>) {
        let endpoint = &mut self.all[key];
        endpoint.queue.extend(entry);
        endpoint.held += 1;
        endpoint.outbound.short_below.set(0);
    }

    pub fn stop_holding(&mut self, key: EndpointKey) {
        if let Some(endpoint) = self.all.get_mut(key) {
            endpoint.held -= 1;
        }
    }

    /// Has the worker look at an endpoint's queue before the current call returns, even if it is still connecting.
    pub fn resume(&mut self, key: EndpointKey) {
        self.events.push(Event::Resumed(key));
    }

    /// Returns an operation that has to wait to the front of the queue.
    pub fn put_back(&mut self, key: EndpointKey, request: RequestKey, operation: Operation) {
        self.all[key].queue.push_front((request, operation));
    }

    /// Takes the first operation that was not cancelled.
    pub fn dequeue(&mut self, key: EndpointKey) -> Option<(RequestKey, Operation)> {
        let endpoint = self.all.get_mut(key)?;
        loop {
            let entry = endpoint.queue.pop_front()?;
            if is_live(&self.requests, &entry) {
                return Some(entry);
            }
            endpoint.cancelled -= 1;
        }
    }

    /// Runs an endpoint's queue until something has to wait, or up to a message or an access, which it takes out.
    ///
    /// While it is connecting, that is only as far as the peer may have no part in it.
    pub fn next_operation(&mut self, key: EndpointKey) -> Option<(RequestKey, Operation)> {
        let endpoint = self.all.get(key).filter(|it| matches!(it.phase, Phase::Open | Phase::Connecting))?;
        let (control, is_open) = (endpoint.control, !endpoint.is_connecting());
        if is_open {
            self.reopen(key);
        }
        while self.all[key].has_queue() {
            if is_open {
                self.transport.write(control);
                self.transport.get(control).filter(|link| !link.is_blocked && link.is_open())?;
            }
            let (request, operation) = self.dequeue(key)?;
            let is_local = match operation {
                Operation::Access(_) | Operation::Batch(_) | Operation::Fence => true,
                Operation::Flush => !self.flush_needs_peer(&self.all[key]),
                _ => false,
            };
            match operation {
                _ if !is_open && !is_local => {
                    self.put_back(key, request, operation);
                    return None;
                }
                Operation::Message(_) | Operation::Access(_) | Operation::Batch(_) => {
                    return Some((request, operation));
                }
                Operation::Fence if self.pass_fence(key) => {}
                Operation::Flush if self.enter_window(key, cost_of(0)) => self.start_flush(key, Some(request)),
                Operation::Connected => self.requests.finish(request, Ok(())),
                Operation::Marker => {
                    self.requests.set_state(request, State::Leaving(control));
                    self.transport.send(control, Packet::marker(Owner::Request(request)));
                }
                Operation::Fence | Operation::Flush => {
                    self.put_back(key, request, operation);
                    break;
                }
            }
        }
        None
    }

    /// Looks a message up in the threshold table. `None` means that it has to wait, for credit or for the window.
    pub fn choose_way(&mut self, key: EndpointKey, message: &Message) -> Option<Way> {
        let (source, length) = (self.transport.classes.buffer(&message.data), message.data.length);
        // Until the receiver knows better, its buffer is taken to be like the sender's.
        let destination = Buffer::of(message.destination.map_or(source.class, |(class, _)| class));
        let query = (Goal::Send, source, destination, message.kind.is_access());
        let way = self.measured_way(key, message).unwrap_or_else(|| {
            self.with_route(key, &query, length, |route| route.map_or(Way::RENDEZVOUS, |route| Way::of(route, None)))
        });
        if !message.kind.needs_credit() {
            // An eager put to host memory is in place as it arrives, and leaves nothing at its target.
            let cost = match (way, message.destination) {
                (Way::Rendezvous { .. }, Some((_, pieces))) => cost_of_pieces(pieces),
                (_, Some((class, pieces))) if !class.is_host() => cost_of_pieces(pieces) + length as u64,
                _ => 0,
            };
            return self.enter_window(key, cost).then_some(way);
        }
        let (whole, header) = (cost_of(message.header.len() + length), cost_of(message.rts_header().len()));
        let (way, cost) = match way {
            Way::Eager { .. } if self.all[key].may_be_eager(whole) => (way, whole),
            Way::Eager { .. } => (Way::RENDEZVOUS, header),
            Way::Rendezvous { .. } => (way, header),
        };
        self.has_credit(key, cost, header).then_some(way)
    }

    /// Counts a message that leaves, and takes its credit.
    #[inline]
    pub fn count_sent(&mut self, key: EndpointKey, request: RequestKey, message: &Message, way: Way) {
        let (endpoint, length) = (&mut self.all[key], message.data.length);
        let (eager, header) =
            if let Way::Eager { .. } = way { (length, message.header.len()) } else { (0, message.rts_header().len()) };
        endpoint.outbound.sent.count(eager);
        endpoint.outbound.sent.count_rendezvous(length - eager);
        if message.kind.needs_credit() {
            endpoint.outbound.credit.update(|credit| credit - cost_of(header + eager));
        }
        match (way, message.destination) {
            (Way::Eager { .. }, Some((class, _))) => self.note_access(key, None, class.is_host()),
            (Way::Rendezvous { .. }, Some(_)) => self.note_access(key, Some(request), false),
            (_, None) => {}
        }
        self.time_message(key, request, message);
    }

    pub fn send_eager(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        message: Message,
        as_bulk: bool,
        may_hold: bool,
    ) {
        let (control, &Message { kind, word, data, .. }) = (self.all[key].control, &message);
        let (packet, state) = if kind == Kind::SYNCHRONOUS {
            // It has a copy of the payload, so its request can end at any time.
            (Packet::new(kind, word, request.0.to_le_bytes()[..].into()).carrying_copy(data), None)
        } else {
            let packet = Packet::new(kind, word, message.header.clone()).owned_by(Owner::Request(request));
            (packet.carrying(data, 0, data.length), Some(State::Leaving(control)))
        };
        let packet = match packet {
            Ok(packet) => packet.bulk_if(as_bulk).held_if(may_hold),
            Err(error) => return self.requests.finish(request, Err(error)),
        };
        self.count_sent(key, request, &message, Way::Eager { as_bulk });
        match state {
            Some(state) => self.requests.set_state(request, state),
            None => self.await_answer(key, request, Answer::Match(word)),
        }
        self.transport.send(control, packet);
    }

    /// Ends a queued operation. Its entry is dropped later, with others.
    pub fn end_queued(&mut self, key: EndpointKey, request: RequestKey, result: Result<()>) {
        self.requests.finish(request, result);
        let Some(endpoint) = self.all.get_mut(key) else { return };
        endpoint.cancelled += 1;
        if endpoint.cancelled * 2 > endpoint.queue.len() {
            endpoint.queue.retain(|entry| is_live(&self.requests, entry));
            endpoint.cancelled = 0;
        }
        self.wake(key);
    }

    pub(super) fn fail_queue(&mut self, key: EndpointKey, error: &Error) {
        let endpoint = &mut self.all[key];
        (endpoint.cancelled, endpoint.order.fences_queued) = (0, 0);
        for entry in std::mem::take(&mut endpoint.queue).into_iter().filter(|entry| is_live(&self.requests, entry)) {
            self.requests.finish(entry.0, Err(error.clone()));
        }
        self.wake(key);
    }
}

fn is_live(requests: &crate::request::Requests, (request, operation): &(RequestKey, Operation)) -> bool {
    matches!(operation, Operation::Fence) || matches!(requests.state(*request), State::Queued(_) | State::SentEarly(_))
}
