//! Tagged messages.

use super::{Arrival, Body};
use crate::Error;
use crate::engine::connection::Message;
use crate::engine::matching::{Pattern, Posted, Queues, Receive, Unexpected};
use crate::engine::{EndpointId, EndpointKey, Engine, Selector, Started, Status};
use crate::memory::{Data, copy};
use crate::request::State;
use crate::request::{Pooled, Tags};
use crate::wire::{Bytes, Kind};

impl Pattern {
    #[inline]
    fn of(selector: Selector, from: Option<EndpointId>) -> Pattern {
        Pattern { selector, origin: from.map_or(Pattern::ANYONE, |id| id.origin) }
    }
}

impl Engine {
    /// Sends a message that has no header.
    #[inline(always)]
    pub(super) fn send_plain(&mut self, id: EndpointId, kind: Kind, word: u64, data: Data) -> Started {
        match data.with_bytes(
            #[inline(always)]
            |bytes| self.send_at_once(id, kind, word, bytes),
        ) {
            Some(Some(started)) => started,
            _ => self.queue_plain(id, kind, word, data.rebuilt()),
        }
    }

    #[cold]
    #[inline(never)]
    fn queue_plain(&mut self, id: EndpointId, kind: Kind, word: u64, data: Data) -> Started {
        self.post_message(id, Message::new(kind, word, Bytes::new(), data))
    }

    #[inline(always)]
    pub fn send(&mut self, id: EndpointId, tags: Tags, tag: u64, data: Data) -> Started {
        self.send_plain(id, tags.kind(), tag, data)
    }

    /// Sends a library's message that belongs to a group.
    pub fn send_in_group(&mut self, id: EndpointId, group: u64, tag: u64, data: Data) -> Started {
        self.send_with_header(id, Kind::LIBRARY, tag, &group.to_le_bytes(), data)
    }

    /// Drops a group's messages that no receive waits for: those that are held, and those that come later.
    pub fn retire_group(&mut self, group: u64) {
        const REMEMBERED: usize = 1024;
        if self.retired_groups.contains(&group) {
            return;
        }
        self.retired_groups.truncate(REMEMBERED - 1);
        self.retired_groups.push_front(group);
        for arrival in
            self.matching[Tags::Library as usize].unexpected.take_all(|it| it.header() == group.to_le_bytes())
        {
            self.decline(arrival, Some(&Error::Cancelled));
        }
        self.settle();
    }

    /// Sends a message only if it can be copied out at once.
    #[inline]
    pub fn send_copy(&mut self, id: EndpointId, tag: u64, bytes: &[u8]) -> Option<Started> {
        self.send_at_once(id, Kind::TAGGED, tag, bytes)
    }

    #[inline(always)]
    pub fn receive(&mut self, tags: Tags, selector: Selector, from: Option<EndpointId>, sink: Data) -> Pooled {
        let pattern = Pattern::of(selector, from);
        if !self.matching[tags as usize].unexpected.is_empty()
            && let Some(request) = self.receive_unexpected(tags, pattern, sink.rebuilt())
        {
            return request;
        }
        if let Some(Err(error)) = from.map(|id| self.expect_from(id)) {
            return self.requests.ended(Status::default(), Err(error));
        }
        let request = self.requests.start(State::Detached, 0);
        request.set_posted(tags);
        self.matching[tags as usize].posted.push(Receive { pattern, request: request.key(), sink });
        request
    }

    #[inline(never)]
    fn receive_unexpected(&mut self, tags: Tags, pattern: Pattern, sink: Data) -> Option<Pooled> {
        let unexpected = &mut self.matching[tags as usize].unexpected;
        if let Some(arrival) = unexpected.first_if_matching(&pattern)
            && let Some(into) = sink.flat().filter(|_| sink.length >= arrival.length)
        {
            // SAFETY: a message with no key is held whole, with no header, and the buffer is long enough.
            unsafe { copy(arrival.bytes.as_ptr(), into, arrival.length) };
            let request = self.requests.ended(arrival.status(), Ok(()));
            self.room.release(arrival.charge);
            if arrival.is_on_heap() {
                self.spares.give(std::mem::take(&mut arrival.bytes));
            }
            unexpected.drop_first();
            return Some(request);
        }
        self.receive_any_unexpected(tags, pattern, sink)
    }

    #[inline(never)]
    fn receive_any_unexpected(&mut self, tags: Tags, pattern: Pattern, sink: Data) -> Option<Pooled> {
        let arrival = self.matching[tags as usize].unexpected.take(&pattern)?;
        Some(self.receive_claimed(arrival, sink))
    }

    /// Where messages of this kind are matched.
    #[inline]
    pub(in crate::engine) fn queues(&mut self, kind: Kind) -> (&mut Posted, &mut Unexpected) {
        let Queues { posted, unexpected } = &mut self.matching[Tags::of(kind) as usize];
        (posted, unexpected)
    }

    #[inline]
    fn expect_from(&mut self, id: EndpointId) -> crate::Result<()> {
        let connection = self.connection(id)?;
        connection.end_of_input().map_or(Ok(()), Err).map(|()| connection.was_named = true)
    }

    /// Fails the receives that name this connection's peer.
    pub(in crate::engine) fn fail_receives(&mut self, key: EndpointKey, error: &Error) {
        let connection = &mut self.connections[key];
        if std::mem::take(&mut connection.was_named) {
            let origin = connection.id.origin;
            for request in self.matching.each_mut().map(|queues| queues.posted.take_from(origin)).concat() {
                self.requests.finish(request, Err(error.clone()));
            }
        }
    }

    pub fn probe(&mut self, selector: Selector, from: Option<EndpointId>) -> Option<Status> {
        let unexpected = &mut self.matching[Tags::Caller as usize].unexpected;
        let key = unexpected.find(&Pattern::of(selector, from))?;
        unexpected.get(key).map(Arrival::status)
    }

    pub fn claim(&mut self, selector: Selector, from: Option<EndpointId>) -> Option<Arrival> {
        let arrival = self.matching[Tags::Caller as usize].unexpected.take(&Pattern::of(selector, from))?;
        let arrival = self.hand_over(arrival);
        self.settle();
        Some(arrival)
    }

    pub(super) fn match_or_keep(&mut self, arrival: Arrival) {
        if let Some(receive) = self.queues(arrival.kind).0.take(arrival.word, arrival.source.origin, |_| true) {
            return self.receive_into(receive.request, arrival, receive.sink);
        }
        let group = arrival.header().try_into().map(u64::from_le_bytes);
        if arrival.kind == Kind::LIBRARY && group.is_ok_and(|group| self.retired_groups.contains(&group)) {
            return self.decline(arrival, Some(&Error::Cancelled));
        }
        let (connection, body) = (arrival.source.key, arrival.body);
        let key = self.queues(arrival.kind).1.push(arrival);
        if let Body::Announced(send) = body
            && let Some(announced) = self.connections.get_mut(connection).and_then(|it| it.announced.get_mut(&send))
        {
            announced.unexpected = key;
        }
    }
}
