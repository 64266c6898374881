//! The fast path of receiving: a run of messages from one link, each with no header and whole in its frame.
//!
//! The link and the connection are looked up, and the counts kept, once for the run. A message that needs anything
//! unusual ends it, and takes the general way.

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::{LinkId, Span};

use super::Arrival;
use crate::engine::connection::{Room, cost_of};
use crate::engine::link::append;
use crate::engine::matching::{Posted, Receive, Unexpected};
use crate::engine::requests::Requests;
use crate::engine::{ConnectionKey, EndpointId, Engine, Status};
use crate::memory::{Spares, copy};
use crate::wire::{Bytes, Header, Kind};

/// Gives each message at the start of `events` to `take` until it declines, and returns how many messages and bytes it took.
#[inline(always)]
fn take_run(
    events: &[Event],
    link: LinkId,
    kind: Kind,
    mut credit: u64,
    mut take: impl FnMut(u64, Span) -> bool,
) -> (usize, usize) {
    let mut bytes = 0;
    for (count, event) in events.iter().enumerate() {
        let data = Span { address: event.data.data.cast_mut(), length: event.data.length };
        let is_whole = event.kind == Event::FRAME
            && event.link == link
            && event.value == 0
            && Header::from_head(event.head) == Header { kind, prefix: 0, payload: data.length, word: event.head.1 };
        if !is_whole || cost_of(data.length) > credit || !take(event.head.1, data) {
            return (count, bytes);
        }
        credit -= cost_of(data.length);
        bytes += data.length;
    }
    (events.len(), bytes)
}

/// # Safety
/// `data` must be readable.
#[inline(always)]
unsafe fn hold(arrival: &mut Arrival, spares: &mut Spares, room: &mut Room, data: Span) {
    spares.make_room(&mut arrival.bytes, data.length);
    // SAFETY: the caller vouches for the data.
    unsafe { append(&mut arrival.bytes, data) };
    arrival.charge = cost_of(data.length);
    room.hold(arrival.charge);
}

/// # Safety
/// `data` must be readable.
#[inline(never)]
unsafe fn keep_unexpected(
    unexpected: &mut Unexpected,
    spares: &mut Spares,
    room: &mut Room,
    (peer, kind): (EndpointId, Kind),
    tag: u64,
    data: Span,
) -> bool {
    let arrival = unexpected.push_eager(Arrival::eager(peer, kind, tag, data.length, Bytes::new()));
    // SAFETY: the caller vouches for the data.
    arrival.map(|arrival| unsafe { hold(arrival, spares, room, data) }).is_some()
}

/// Gives a message to a receive that is not the first, if a copy is all that it takes.
///
/// # Safety
/// `data` must be readable.
#[inline(never)]
unsafe fn match_out_of_turn(
    posted: &mut Posted,
    requests: &mut Requests,
    peer: EndpointId,
    tag: u64,
    data: Span,
) -> bool {
    let status = Status { length: data.length, word: tag, peer };
    let ends = |it: &Receive| {
        it.sink.is_plain() && it.sink.length >= data.length && requests.finish_plainly(it.request, status)
    };
    let Some(receive) = posted.take(tag, peer.origin, ends) else { return false };
    // SAFETY: the buffer is long enough, its user cannot have seen the request end, and the data is readable.
    unsafe { receive.sink.write(0, data) };
    true
}

impl Engine {
    /// Takes as many of the first events as the fast path can, and returns how many. They are frames of `link`, on
    /// which the connection's messages arrive, and which is between packets.
    ///
    /// # Safety
    /// The frames' data must be readable.
    #[inline(always)]
    pub(in crate::engine) unsafe fn receive_run(
        &mut self,
        key: ConnectionKey,
        link: LinkId,
        kind: Kind,
        events: &[Event],
    ) -> usize {
        let Engine { connections, posted, unexpected, library, requests, active, spares, room, .. } = self;
        let Some(connection) = connections.get_mut(key) else { return 0 };
        let (peer, credit) = (connection.id, connection.allowance.left());
        let (count, bytes) = match kind {
            Kind::TAGGED => take_run(
                events,
                link,
                Kind::TAGGED,
                credit,
                #[inline(always)]
                |tag, data| {
                    let Some(receive) = posted.first_if_matching(tag, peer.origin) else {
                        // SAFETY: the caller vouches for the data.
                        return unsafe {
                            if posted.is_empty() {
                                keep_unexpected(unexpected, spares, room, (peer, kind), tag, data)
                            } else {
                                match_out_of_turn(posted, requests, peer, tag, data)
                            }
                        };
                    };
                    let Some(sink) = receive.sink.flat().filter(|_| receive.sink.length >= data.length) else {
                        return false;
                    };
                    if !requests.finish_plainly(receive.request, Status { length: data.length, word: tag, peer }) {
                        return false;
                    }
                    // SAFETY: the buffer is long enough, its user cannot have seen the request end, and the data is readable.
                    unsafe { copy(data.address, sink, data.length) };
                    posted.drop_first();
                    true
                },
            ),
            Kind::LIBRARY => take_run(events, link, Kind::LIBRARY, credit, |tag, data| {
                // SAFETY: the caller vouches for the data.
                unsafe {
                    match_out_of_turn(&mut library.0, requests, peer, tag, data)
                        || library.0.lacks(tag, peer.origin)
                            && keep_unexpected(&mut library.1, spares, room, (peer, kind), tag, data)
                }
            }),
            Kind::STREAM => take_run(
                events,
                link,
                Kind::STREAM,
                credit,
                #[inline(always)]
                |_, data| {
                    // SAFETY: the caller vouches for the data.
                    unsafe {
                        connection.stream.take_whole(requests, peer, data)
                            || connection.stream.hold_whole(spares, room, peer, data)
                    }
                },
            ),
            Kind::ACTIVE => take_run(
                events,
                link,
                Kind::ACTIVE,
                credit,
                #[inline(always)]
                |id, data| {
                    active.push(
                        #[inline(always)]
                        |arrival| {
                            arrival.refill(peer, id, data.length);
                            // SAFETY: the caller vouches for the data.
                            unsafe { hold(arrival, spares, room, data) };
                        },
                    );
                    true
                },
            ),
            _ => return 0,
        };
        connection.received.messages += count as u64;
        connection.received.eager_bytes += bytes as u64;
        if connection.debit(count, bytes) == Ok(true) {
            self.grant(key);
        }
        count
    }
}
