//! The fast path of receiving: a run of messages of one kind from one link, each whole in its frame.
//!
//! The link and the connection are looked up, and the counts kept, once for the run. A message that needs anything
//! unusual ends it, and takes the general way. Each kind has a function of its own, so that its loop fits in registers.

use laneway_plugin_api::Span;
use laneway_plugin_api::abi::Event;

use super::Arrival;
use super::synchronous::ID;
use crate::engine::connection::{Room, cost_of};
use crate::engine::matching::{Posted, Queues, Receive, Unexpected};
use crate::engine::progress::BATCH;
use crate::engine::{EndpointId, EndpointKey, Engine, Status};
use crate::memory::{Spares, copy};
use crate::request::Requests;
use crate::request::Tags;
use crate::wire::{Bytes, Header, Kind};

/// A whole message in a frame. It exists only while that is readable.
#[derive(Clone, Copy)]
struct Frame {
    word: u64,
    /// The prefix and the payload.
    data: Span,
    prefix: usize,
}

impl Frame {
    #[inline(always)]
    fn payload(self) -> Span {
        Span { address: self.data.address.wrapping_add(self.prefix), length: self.data.length - self.prefix }
    }
}

impl Requests {
    #[inline(always)]
    pub fn finish_plainly(&self, key: crate::key::RequestKey, fill: impl FnOnce() -> Status) -> bool {
        self.get(key).map(|slot| (slot.set_status(fill()), self.complete(slot.op()))).is_some()
    }
}

/// How many messages a run had, and their bytes of prefix and payload.
type Taken = (usize, usize);

/// Gives each message at the start of `events` to `take` until it declines. All have the first one's link, and this
/// kind and length of prefix.
///
/// # Safety
/// The frames' data must be readable.
#[inline(always)]
unsafe fn take_run(
    events: &[Event],
    (kind, prefix): (Kind, usize),
    credit: u64,
    mut take: impl FnMut(Frame) -> bool,
) -> Taken {
    let Some(&Event { link, .. }) = events.first() else { return (0, 0) };
    let (mut left, mut rest) = (credit, events);
    while let [event, others @ ..] = rest {
        let (data, word) = (Span { address: event.data.data.cast_mut(), length: event.data.length }, event.head.1);
        let Some(payload) = data.length.checked_sub(prefix) else { break };
        let Some(left_after) = left.checked_sub(cost_of(data.length)) else { break };
        let is_whole = event.kind == Event::FRAME
            && event.link == link
            && event.value == 0
            && event.head == Header { kind, prefix, payload, word }.to_head();
        if !is_whole || !take(Frame { word, data, prefix }) {
            break;
        }
        (left, rest) = (left_after, others);
    }
    let count = events.len() - rest.len();
    (count, (credit - left - count as u64 * cost_of(0)) as usize)
}

#[inline(always)]
fn hold(arrival: &mut Arrival, spares: &mut Spares, room: &mut Room, Frame { data, .. }: Frame) {
    arrival.charge = cost_of(data.length);
    room.hold(arrival.charge);
    // SAFETY: a frame is readable.
    unsafe { spares.fill(&mut arrival.bytes, data) };
}

/// Gives a message to the oldest receive, if that matches and a copy is all that it takes.
#[inline(always)]
fn match_in_turn(posted: &mut Posted, requests: &Requests, peer: &EndpointId, frame: Frame) -> bool {
    let Some(receive) = posted.first_if_matching(frame.word, peer.origin) else { return false };
    let payload = frame.payload();
    if receive.sink.length < payload.length {
        return false;
    }
    let (request, Some(sink)) = (receive.request, receive.sink.flat()) else { return false };
    requests.finish_plainly(
        request,
        #[inline(always)]
        || {
            posted.drop_first();
            // SAFETY: the buffer is long enough and still the request's, and a frame is readable.
            unsafe { copy(payload.address, sink, payload.length) };
            Status { length: payload.length, word: frame.word, source: *peer }
        },
    )
}

/// The same for any receive.
fn match_out_of_turn(posted: &mut Posted, requests: &Requests, peer: EndpointId, frame: Frame) -> bool {
    let payload = frame.payload();
    let status = Status { length: payload.length, word: frame.word, source: peer };
    let ends = |it: &Receive| {
        it.sink.is_plain() && it.sink.length >= payload.length && requests.finish_plainly(it.request, || status)
    };
    let Some(receive) = posted.take(frame.word, peer.origin, ends) else { return false };
    // SAFETY: the buffer is long enough, its user cannot have seen the request end, and a frame is readable.
    unsafe { receive.sink.write(0, payload) };
    true
}

#[inline(always)]
fn keep(unexpected: &mut Unexpected, spares: &mut Spares, room: &mut Room, from: (EndpointId, Kind), frame: Frame) {
    let arrival = Arrival::eager(from.0, from.1, frame.word, frame.data.length, Bytes::new());
    if let Some(arrival) = unexpected.push_eager(arrival) {
        hold(arrival, spares, room, frame);
    }
}

impl Engine {
    /// Takes as many of a port's first events as the fast path can, and returns how many.
    ///
    /// # Safety
    /// The frames' data must be readable, here and in each kind's function.
    #[inline(always)]
    pub(in crate::engine) unsafe fn receive_run(&mut self, port: usize, events: &[Event]) -> usize {
        let Some(first) = events.first().filter(|first| first.kind == Event::FRAME) else { return 0 };
        let Some(key) = self.between_messages(self.ports.link(port, first.link)) else { return 0 };
        let Header { kind, prefix, .. } = Header::from_head(first.head);
        // SAFETY: the caller vouches for the data.
        unsafe {
            if kind == Kind::TAGGED
                && let taken @ 1.. = self.expected_run(key, events)
            {
                return taken;
            }
            match kind {
                Kind::TAGGED | Kind::LIBRARY => self.tagged_run(key, (kind, prefix), events),
                Kind::ACTIVE => self.active_run(key, prefix, events),
                Kind::STREAM => self.stream_run(key, events),
                Kind::SYNCHRONOUS => self.synchronous_run(key, events),
                _ => 0,
            }
        }
    }

    /// Tagged messages that match the receives in the order of their posting.
    #[inline(always)]
    unsafe fn expected_run(&mut self, key: EndpointKey, events: &[Event]) -> usize {
        let Engine { connections, matching: [Queues { posted, .. }, _], requests, .. } = self;
        let Some(connection) = connections.get_mut(key) else { return 0 };
        // SAFETY: the caller vouches for the data.
        let taken = unsafe {
            take_run(
                events,
                (Kind::TAGGED, 0),
                connection.allowance.left(),
                #[inline(always)]
                |frame| match_in_turn(posted, requests, &connection.id, frame),
            )
        };
        let is_due = connection.count_run(taken, 0);
        self.end_run(key, taken, is_due)
    }

    /// Tagged messages that match in any order, or not yet.
    #[inline(never)]
    unsafe fn tagged_run(&mut self, key: EndpointKey, (kind, prefix): (Kind, usize), events: &[Event]) -> usize {
        let Engine { connections, matching, requests, spares, room, .. } = self;
        let Queues { posted, unexpected } = &mut matching[Tags::of(kind) as usize];
        let Some(connection) = connections.get_mut(key) else { return 0 };
        let peer = connection.id;
        let take = |frame: Frame| {
            if match_in_turn(posted, requests, &peer, frame) {
                return true;
            }
            if !posted.lacks(frame.word, peer.origin) {
                return match_out_of_turn(posted, requests, peer, frame);
            }
            // One that names a group may have to be dropped.
            if prefix == 0 {
                keep(unexpected, spares, room, (peer, kind), frame);
            }
            prefix == 0
        };
        // SAFETY: the caller vouches for the data.
        let taken = unsafe { take_run(events, (kind, prefix), connection.allowance.left(), take) };
        let is_due = connection.count_run(taken, prefix);
        self.end_run(key, taken, is_due)
    }

    /// Synchronous messages that match in turn. Their sender hears of them all at once.
    #[inline(never)]
    unsafe fn synchronous_run(&mut self, key: EndpointKey, events: &[Event]) -> usize {
        let Engine { connections, matching: [Queues { posted, .. }, _], requests, .. } = self;
        let Some(connection) = connections.get_mut(key) else { return 0 };
        let mut ids = [[0; ID]; BATCH];
        let mut places = ids.iter_mut();
        let take = |frame: Frame| {
            // SAFETY: a frame is readable, and its prefix is an id.
            places.next().map(|id| *id = unsafe { frame.data.address.cast::<[u8; ID]>().read() }).is_some()
                && match_in_turn(posted, requests, &connection.id, frame)
        };
        // SAFETY: the caller vouches for the data.
        let taken = unsafe { take_run(events, (Kind::SYNCHRONOUS, ID), connection.allowance.left(), take) };
        let is_due = connection.count_run(taken, ID);
        self.tell_of_matches(key, &ids[..taken.0]);
        self.end_run(key, taken, is_due)
    }

    #[inline(never)]
    unsafe fn stream_run(&mut self, key: EndpointKey, events: &[Event]) -> usize {
        let Engine { connections, requests, spares, room, .. } = self;
        let Some(connection) = connections.get_mut(key) else { return 0 };
        let (peer, credit, stream) = (connection.id, connection.allowance.left(), &mut connection.stream);
        // SAFETY: the caller vouches for the data.
        let taken = unsafe {
            take_run(
                events,
                (Kind::STREAM, 0),
                credit,
                #[inline(always)]
                |Frame { data, .. }| {
                    stream.take_whole(requests, peer, data) || stream.hold_whole(spares, room, peer, data)
                },
            )
        };
        let is_due = connection.count_run(taken, 0);
        self.end_run(key, taken, is_due)
    }

    /// Active messages whose headers have one length.
    #[inline(never)]
    unsafe fn active_run(&mut self, key: EndpointKey, header: usize, events: &[Event]) -> usize {
        let Engine { connections, boxes, requests, spares, room, .. } = self;
        let Some(connection) = connections.get_mut(key) else { return 0 };
        // SAFETY: the caller vouches for the data.
        let taken = unsafe {
            take_run(
                events,
                (Kind::ACTIVE, header),
                connection.allowance.left(),
                #[inline(always)]
                |frame| {
                    let mut arrival = boxes.take();
                    arrival.refill(connection.id, frame.word, header, frame.payload().length);
                    hold(&mut arrival, spares, room, frame);
                    requests.queue_active(arrival);
                    true
                },
            )
        };
        let is_due = connection.count_run(taken, header);
        self.end_run(key, taken, is_due)
    }

    #[inline(always)]
    fn end_run(&mut self, key: EndpointKey, (count, _): Taken, grant_is_due: bool) -> usize {
        if grant_is_due {
            self.grant(key);
        }
        count
    }
}
