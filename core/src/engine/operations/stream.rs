//! Byte streams: each send is a segment, and receives take bytes from the segments in order.

use std::collections::VecDeque;

use laneway_plugin_api::Span;

use super::{Arrival, Body, Goal};
use crate::engine::connection::{Connection, Room, cost_of};
use crate::engine::link::append;
use crate::engine::transfer::Source;
use crate::engine::{EndpointId, EndpointKey, Engine, RequestKey, Started, Status};
use crate::memory::{Data, Spares, copy};
use crate::request::{Requests, State};
use crate::wire::{Bytes, Kind};
use crate::{Error, Result};

struct Receive {
    request: RequestKey,
    sink: Data,
    filled: usize,
    wants_all: bool,
}

#[derive(Default)]
pub(in crate::engine) struct Stream {
    segments: VecDeque<Arrival>,
    /// Bytes of the first segment that have been received.
    consumed: usize,
    receives: VecDeque<Receive>,
    /// Bytes are on their way into the first receive: from the link, or else from the first segment.
    moving: Option<Moving>,
    /// A transfer that ends as it starts must not pump in turn, or many would overflow the stack.
    is_pumping: bool,
    /// How many of the first segments need not be fetched ahead of their reads, or have been.
    examined: u32,
    /// The next of them is being fetched.
    is_prefetching: bool,
    /// Why that failed, for the read that comes to it.
    failure: Option<Box<Error>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Moving {
    FromLink,
    FromSegment,
}

impl Stream {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.receives.is_empty()
    }

    /// The first receive, if nothing comes before a payload of this length and it all fits there.
    #[inline(always)]
    fn place_for(&mut self, length: usize) -> Option<&mut Receive> {
        let is_next = self.segments.is_empty() && self.moving.is_none();
        self.receives.front_mut().filter(|it| is_next && it.sink.is_plain() && it.sink.length - it.filled >= length)
    }

    /// Holds a payload that no receive waits for. Short ones share a segment, so that each costs little more than a copy.
    /// While they have one length, that is the segment's word.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(super) unsafe fn hold_whole(
        &mut self,
        spares: &mut Spares,
        room: &mut Room,
        peer: EndpointId,
        data: Span,
    ) -> bool {
        if !self.receives.is_empty() || data.length == 0 {
            return false;
        }
        let has_room =
            |last: &Arrival| last.body == Body::Eager && last.bytes.capacity() - last.bytes.len() >= data.length;
        if !self.segments.back().is_some_and(has_room) {
            self.add_segment(spares, peer, data.length);
        }
        let Some(last) = self.segments.back_mut() else { return false };
        let is_alike = last.length == 0 || last.word == data.length as u64;
        last.word = if is_alike { data.length as u64 } else { 0 };
        // SAFETY: the caller vouches for the data.
        unsafe { append(&mut last.bytes, data) };
        (last.length, last.charge) = (last.length + data.length, last.charge + cost_of(data.length));
        room.hold(cost_of(data.length));
        true
    }

    #[inline(never)]
    fn add_segment(&mut self, spares: &mut Spares, peer: EndpointId, length: usize) {
        const SHARED: usize = 1024;
        let mut segment = Arrival::eager(peer, Kind::STREAM, 0, 0, Bytes::new());
        spares.make_room(&mut segment.bytes, length.max(SHARED));
        self.segments.push_back(segment);
    }

    /// Fills a buffer from the first segment if that is held and long enough, and says whether the segment is used up.
    #[inline(always)]
    fn read_at_once(&mut self, sink: &Data) -> Option<bool> {
        let held = self.segments.front().filter(|_| self.receives.is_empty())?.payload()?;
        let (bytes, into) = (held.get(self.consumed..)?.get(..sink.length)?, sink.flat()?);
        // SAFETY: the buffer is valid for its length, which is that of the bytes.
        unsafe { copy(bytes.as_ptr(), into, bytes.len()) };
        self.consumed += bytes.len();
        Some(self.consumed == held.len())
    }

    /// Puts a payload into the first receive, unless that needs more than a copy.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(super) unsafe fn take_whole(&mut self, requests: &Requests, peer: EndpointId, data: Span) -> bool {
        // An empty receive behind this one would have to end with it.
        let has_empty = self.receives.get(1).is_some_and(|next| next.sink.length == 0);
        let Some(receive) = self.place_for(data.length).filter(|_| data.length > 0 && !has_empty) else { return false };
        let Some(sink) = receive.sink.flat() else { return false };
        let (at, length) = (receive.filled, receive.filled + data.length);
        if length < receive.sink.length && receive.wants_all {
            receive.filled = length;
        } else if requests.finish_plainly(receive.request, || Status { length, word: 0, source: peer }) {
            self.receives.pop_front();
        } else {
            return false;
        }
        // SAFETY: the buffer has room, its user cannot have seen the request end, and the caller vouches for the data.
        unsafe { copy(data.address, sink.add(at), data.length) };
        true
    }
}

impl Engine {
    #[inline(always)]
    pub fn send_stream(&mut self, id: EndpointId, data: Data) -> Started {
        self.send_plain(id, Kind::STREAM, 0, data)
    }

    #[inline(always)]
    pub fn receive_stream(&mut self, id: EndpointId, sink: Data, wants_all: bool) -> Started {
        if let Some(is_used_up) = self.connection(id).ok().and_then(
            #[inline(always)]
            |it| it.stream.read_at_once(&sink),
        ) {
            if is_used_up {
                self.drop_segment(id.key);
            }
            return Started::Done(0);
        }
        let request = self.requests.start(State::Reading(id.key), 0).key();
        self.requests.get(request).inspect(|it| it.source.set(id));
        match self.connection(id) {
            Ok(connection) => {
                connection.stream.receives.push_back(Receive { request, sink, filled: 0, wants_all });
                if !connection.stream.segments.is_empty() || sink.length == 0 || connection.end_of_input().is_some() {
                    self.pump_stream(id.key);
                    self.settle();
                }
            }
            Err(error) => self.requests.finish(request, Err(error)),
        }
        self.started(request)
    }

    pub fn readable(&mut self, id: EndpointId) -> usize {
        let stream = self.connection(id).ok().map(|it| &it.stream).filter(|stream| stream.receives.is_empty());
        let Some((first, consumed)) = stream.and_then(|it| Some((it.segments.front()?, it.consumed))) else { return 0 };
        let write = Some(first.word as usize).filter(|&write| write > 0).unwrap_or(first.length);
        (write - consumed % write).min(first.length - consumed)
    }

    pub(super) fn stream_place(&mut self, arrival: &Arrival) -> Option<(Data, usize, Goal)> {
        let stream = &mut self.connections[arrival.source.key].stream;
        let place = stream.place_for(arrival.length).map(|it| (it.sink, it.filled, Goal::Stream(it.request)))?;
        stream.moving = Some(Moving::FromLink);
        Some(place)
    }

    pub(super) fn append_to_stream(&mut self, mut arrival: Arrival) {
        let key = arrival.source.key;
        arrival.word = arrival.length as u64;
        match self.connections.get_mut(key) {
            // Its writer's own close may be waiting for it.
            Some(connection) if connection.is_abandoned() => return self.decline(arrival, Some(&Error::Closed)),
            Some(connection) if arrival.length > 0 => connection.stream.segments.push_back(arrival),
            _ => return self.decline(arrival, None),
        }
        self.pump_stream(key);
    }

    /// Moves bytes from segments to receives, and ends the receives that can end.
    pub(in crate::engine) fn pump_stream(&mut self, key: EndpointKey) {
        let set_pumping = |engine: &mut Engine, is_pumping| {
            engine.connections.get_mut(key).map(|it| std::mem::replace(&mut it.stream.is_pumping, is_pumping))
        };
        if set_pumping(self, true) == Some(false) {
            self.serve_stream_receives(key);
            while self.prefetches_streams && self.prefetch(key, false) {
                self.serve_stream_receives(key);
            }
            set_pumping(self, false);
        }
    }

    fn serve_stream_receives(&mut self, key: EndpointKey) {
        while let Some(connection) = self.connections.get_mut(key) {
            let end = connection.end_of_input();
            let has_failed = connection.has_failed();
            let stream = &mut connection.stream;
            let Some(receive) = stream.receives.front_mut().filter(|_| stream.moving.is_none()) else { return };
            if !self.requests.claim_buffer(receive.request, &mut receive.sink) {
                return;
            }
            let can_go_on_now = stream.segments.front().is_some_and(|segment| !segment.is_announced());
            if receive.filled == receive.sink.length || (receive.filled > 0 && !receive.wants_all && !can_go_on_now) {
                self.end_stream_receive(key, Ok(()));
                continue;
            }
            if stream.is_prefetching && stream.examined == 0 {
                return;
            }
            if let Some(error) = stream.failure.take_if(|_| stream.examined == 0) {
                self.drop_segment(key);
                self.end_stream_receive(key, Err(*error));
                continue;
            }
            let segment = stream.segments.front();
            let Some(segment) = segment.filter(|it| !(has_failed && it.is_announced())) else {
                let Some(end) = end else { return };
                self.end_stream_receive(key, Err(end));
                continue;
            };
            let (from, place) = (stream.consumed, (receive.sink, receive.filled));
            let length = (segment.length - from).min(receive.sink.length - receive.filled);
            let source = match (segment.body, segment.payload().map(|payload| &payload[from..from + length])) {
                (Body::Announced(send), _) => Source::Peer(send),
                (_, Some(bytes)) if !receive.sink.is_host() => Source::Held(bytes.into()),
                (_, bytes) => {
                    let filled = receive.sink.fill(receive.filled, bytes.unwrap_or_default());
                    match filled {
                        Ok(()) => self.advance_stream(key, length, Moving::FromSegment),
                        Err(error) => self.end_stream_receive(key, Err(error)),
                    }
                    continue;
                }
            };
            let (from, goal) = (if segment.is_announced() { from } else { 0 }, Goal::Stream(receive.request));
            stream.moving = Some(Moving::FromSegment);
            self.start_fetch(key, source, from, place, length, goal);
        }
    }

    /// Starts to fetch the first segment if its bytes wait at the writer, and says whether a read would have to wait.
    pub fn prefetch_first(&mut self, id: EndpointId) -> bool {
        let is_away =
            |it: &mut Connection| it.stream.segments.front().is_some_and(Arrival::is_announced) && !it.has_failed();
        if self.connection(id).is_ok_and(is_away) {
            self.prefetch(id.key, true);
            self.settle();
        }
        self.connection(id).is_ok_and(|it| it.stream.is_prefetching && it.stream.examined == 0)
    }

    /// Starts to fetch the next announced segment that no read waits for, so that its write can end. Unless it is
    /// `forced`, it has to fit under the cap. Says whether it started.
    fn prefetch(&mut self, key: EndpointKey, forced: bool) -> bool {
        let Some(Connection { stream, .. }) = self.connections.get_mut(key).filter(|it| !it.has_failed()) else {
            return false;
        };
        if stream.is_prefetching || stream.failure.is_some() || stream.moving.is_some() || !stream.receives.is_empty() {
            return false;
        }
        let (send, from, length) = loop {
            let Some(segment) = stream.segments.get(stream.examined as usize) else { return false };
            if let Body::Announced(send) = segment.body {
                let from = if stream.examined == 0 { stream.consumed } else { 0 };
                break (send, from, segment.length - from);
            }
            stream.examined += 1;
        };
        let mut bytes = Vec::new();
        if !(forced || length as u64 <= self.room.free()) || bytes.try_reserve_exact(length).is_err() {
            return false;
        }
        stream.is_prefetching = true;
        stream.segments[stream.examined as usize].charge += length as u64;
        self.room.hold(length as u64);
        // SAFETY: the vector has the room, and the fetch's goal holds it.
        let sink = unsafe { Data::host(bytes.as_mut_ptr(), length) };
        self.start_fetch(key, Source::Peer(send), from, (sink, 0), length, Goal::Segment(send, bytes));
        true
    }

    pub(super) fn segment_has_come(
        &mut self,
        key: EndpointKey,
        send: u64,
        mut bytes: Vec<u8>,
        length: usize,
        result: Result<()>,
    ) {
        let Some(Connection { stream, .. }) = self.connections.get_mut(key).filter(|it| it.stream.is_prefetching)
        else {
            return;
        };
        let at = stream.examined as usize;
        let Some(segment) = stream.segments.get_mut(at).filter(|it| it.body == Body::Announced(send)) else { return };
        let is_untouched = segment.length == length;
        stream.is_prefetching = false;
        match result {
            Ok(()) => {
                // SAFETY: the fetch has filled this much of the vector's room.
                unsafe { bytes.set_len(length) };
                (segment.body, segment.length, segment.word) = (Body::Eager, length, length as u64);
                segment.bytes = Bytes::from_vec(bytes);
                stream.consumed = if at == 0 { 0 } else { stream.consumed };
            }
            // A send that was cancelled before any of it was received leaves no gap.
            Err(Error::CancelledByPeer) if is_untouched => {
                stream.segments.remove(at).into_iter().for_each(|segment| self.recycle(segment));
            }
            Err(error) => stream.failure = Some(Box::new(error)),
        }
        self.pump_stream(key);
    }

    fn advance_stream(&mut self, key: EndpointKey, length: usize, moved: Moving) {
        let stream = &mut self.connections[key].stream;
        stream.receives[0].filled += length;
        if moved == Moving::FromSegment {
            stream.consumed += length;
            if stream.consumed == stream.segments[0].length {
                self.drop_segment(key);
            }
        }
    }

    fn drop_segment(&mut self, key: EndpointKey) {
        let stream = &mut self.connections[key].stream;
        (stream.consumed, stream.examined) = (0, stream.examined.saturating_sub(1));
        if let Some(segment) = stream.segments.pop_front() {
            self.recycle(segment);
        }
    }

    fn end_stream_receive(&mut self, key: EndpointKey, result: Result<()>) {
        if let Some(receive) = self.connections[key].stream.receives.pop_front() {
            self.requests.get(receive.request).into_iter().for_each(|it| it.length.set(receive.filled));
            self.requests.finish(receive.request, result);
        }
    }

    pub(super) fn stream_has_moved(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        length: usize,
        result: Result<()>,
    ) {
        let stream = self.connections.get_mut(key).map(|connection| &mut connection.stream);
        let Some(stream) = stream.filter(|stream| stream.receives.front().is_some_and(|it| it.request == request))
        else {
            return self.requests.finish(request, Err(Error::Closed));
        };
        let Some(moved) = stream.moving.take() else { return };
        let was_announced = moved == Moving::FromSegment && stream.segments[0].is_announced();
        let is_untouched = stream.consumed == 0;
        self.requests.set_state(request, State::Reading(key));
        match result {
            Ok(()) => self.advance_stream(key, length, moved),
            // A send that was cancelled before any of it was received leaves no gap.
            Err(Error::CancelledByPeer) if was_announced && is_untouched => self.drop_segment(key),
            Err(error) => {
                // After a cancelled receive the bytes are still to be had.
                if was_announced && !matches!(error, Error::Cancelled | Error::TimedOut) {
                    self.drop_segment(key);
                }
                self.end_stream_receive(key, Err(error));
            }
        }
        self.pump_stream(key);
    }

    pub(in crate::engine) fn cancel_stream_receive(&mut self, key: EndpointKey, request: RequestKey, why: Error) {
        let receives = self.connections.get_mut(key).map(|connection| &mut connection.stream.receives);
        if let Some(receive) = receives.and_then(|all| all.remove(all.iter().position(|it| it.request == request)?)) {
            self.requests.get(request).into_iter().for_each(|it| it.length.set(receive.filled));
        }
        self.requests.finish(request, Err(why));
        self.pump_stream(key);
    }

    /// The user has closed the endpoint, so nothing will read its stream.
    pub(in crate::engine) fn discard_stream(&mut self, key: EndpointKey) {
        let Stream { mut segments, receives, moving, examined, is_prefetching, failure, .. } =
            std::mem::take(&mut self.connections[key].stream);
        if (is_prefetching || failure.is_some())
            && let Some(segment) = segments.remove(examined as usize)
        {
            self.recycle(segment);
        }
        if moving == Some(Moving::FromSegment)
            && let Some(segment) = segments.pop_front()
        {
            // The end of its transfer tells its sender.
            if let Body::Announced(send) = segment.body
                && let Some(announced) = self.connections[key].announced.get_mut(&send)
            {
                announced.is_discarded = true;
            }
            self.recycle(segment);
        }
        for segment in segments {
            self.decline(segment, Some(&Error::Closed));
        }
        for receive in receives {
            self.cancel(receive.request, Error::Closed);
        }
    }
}
