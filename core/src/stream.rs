//! Byte streams: each write is a segment, and reads take bytes from the segments in order.

use std::collections::VecDeque;

use slotmap::SecondaryMap;

use crate::event::Interceptor;
use crate::inspect::{Census, Entry};
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::{Data, copy};
use crate::message::{Arrival, Body, Incoming};
use crate::request::{Pooled, Started, State};
use crate::rndv::{Part, Source, Transfers};
use crate::{Error, Map, Result};

/// Short writes share a segment of this many bytes, so that holding one costs little more than a copy.
const SHARED: usize = 1024;

struct Read {
    request: RequestKey,
    sink: Data,
    filled: usize,
    wants_all: bool,
}

/// Bytes on their way into the first read.
#[derive(Clone, Copy)]
struct Moving {
    length: usize,
    /// They come from the first segment, and not straight from the link.
    is_from_segment: bool,
}

#[derive(Default)]
struct Stream {
    /// Short writes share a segment. Its `envelope.word` is the length of each, or zero if they differ.
    segments: VecDeque<Box<Arrival>>,
    /// Bytes of the first segment that have been read.
    consumed: usize,
    reads: VecDeque<Read>,
    /// An estimate of how many of the reads behind the first were cancelled, and are still listed.
    cancelled: usize,
    moving: Option<Moving>,
    /// The index of the first segment that may have to be fetched ahead of its read.
    examined: usize,
    /// The request that fetches the next of them.
    prefetch: Option<RequestKey>,
    /// Why that failed, for the read that comes to it.
    failure: Option<Box<Error>>,
}

#[derive(Default)]
pub(crate) struct Streams {
    all: SecondaryMap<EndpointKey, Stream>,
    /// Where segments are being fetched to ahead of their reads, and their lengths. A fetch may outlive its stream.
    prefetches: Map<RequestKey, (Vec<u8>, usize)>,
    /// Segments that a closed stream was fetching from, by that fetch's request. Their writers hear once it has ended.
    discarded: Map<RequestKey, Box<Arrival>>,
    /// A long write is fetched even if no read waits for it.
    pub prefetches_writes: bool,
}

impl Stream {
    /// The first read, if nothing comes before a payload of this length and it all fits there.
    #[inline]
    fn place_for(&mut self, length: usize) -> Option<&mut Read> {
        let is_next = self.segments.is_empty() && self.moving.is_none();
        self.reads.front_mut().filter(|it| is_next && it.sink.is_plain() && it.sink.length - it.filled >= length)
    }

    fn drop_segment(&mut self, transfers: &Transfers) {
        (self.consumed, self.examined) = (0, self.examined.saturating_sub(1));
        if let Some(segment) = self.segments.pop_front() {
            transfers.store.give(segment);
        }
    }

    fn advance(&mut self, transfers: &Transfers, length: usize, is_from_segment: bool) {
        self.reads[0].filled += length;
        if is_from_segment {
            self.consumed += length;
            if self.consumed == self.segments[0].envelope.length {
                self.drop_segment(transfers);
            }
        }
    }

    fn end_read(&mut self, transfers: &Transfers, result: Result<()>) {
        if let Some(read) = self.reads.pop_front() {
            let source = transfers.requests.get(read.request).inspect(|slot| slot.length.set(read.filled));
            if let Some(slot) = source {
                transfers.requests.finish(slot.key(), result);
            }
        }
        while self.cancelled > 0 && self.reads.front().is_some_and(|read| transfers.requests.is_done(read.request)) {
            self.reads.pop_front();
            self.cancelled -= 1;
        }
    }

    /// Moves bytes from segments to reads, and ends the reads that can end.
    fn serve_reads(&mut self, transfers: &mut Transfers, key: EndpointKey) {
        while let Some(read) = self.reads.front_mut().filter(|_| self.moving.is_none()) {
            if !transfers.requests.claim_buffer(read.request, &mut read.sink) {
                return;
            }
            let can_go_on_now = self.segments.front().is_some_and(|segment| !segment.envelope.is_rendezvous());
            if read.filled == read.sink.length || (read.filled > 0 && !read.wants_all && !can_go_on_now) {
                self.end_read(transfers, Ok(()));
            } else if self.prefetch.is_some() && self.examined == 0 {
                return;
            } else if let Some(error) = self.failure.take_if(|_| self.examined == 0) {
                self.drop_segment(transfers);
                self.end_read(transfers, Err(*error));
            } else if let Some(segment) =
                self.segments.front().filter(|_| can_go_on_now || !transfers.endpoints[key].has_failed())
            {
                let length = (segment.envelope.length - self.consumed).min(read.sink.length - read.filled);
                let part = Part { from: self.consumed, sink: read.sink, at: read.filled, length };
                if !can_go_on_now || !read.sink.is_host() {
                    transfers.requests.intercept(read.request, Interceptor::Stream(key));
                }
                match transfers.move_part(read.request, segment, part, true) {
                    Some(Ok(())) => self.advance(transfers, length, true),
                    Some(failure) => self.end_read(transfers, failure),
                    None => self.moving = Some(Moving { length, is_from_segment: true }),
                }
            } else {
                let Some(end) = transfers.endpoints[key].end_of_input() else { return };
                self.end_read(transfers, Err(end));
                transfers.endpoints.on_end_read(key);
            }
        }
    }
}

impl Streams {
    pub fn list_waits(&self, transfers: &Transfers, census: &mut Census) {
        for (key, stream) in &self.all {
            for read in
                stream.reads.iter().filter(|it| matches!(transfers.requests.state(it.request), State::Reading(_)))
            {
                let entry = |request: Pooled| Entry::new(&request, "read", key, "the peer has not written enough");
                let entry = transfers.requests.get(read.request).map(entry);
                if let Some(entry) = entry {
                    census.add_request(Entry { bytes: read.sink.length, ..entry });
                }
            }
            stream.segments.iter().for_each(|segment| census.add_message(segment, "no read has taken it"));
        }
    }

    #[inline]
    fn stream(&mut self, key: EndpointKey) -> Option<&mut Stream> {
        if !self.all.contains_key(key) {
            self.all.insert(key, Stream::default());
        }
        self.all.get_mut(key)
    }

    #[inline(always)]
    pub fn read(&mut self, transfers: &mut Transfers, id: EndpointId, sink: Data, wants_all: bool) -> Started {
        if let Some(stream) = self.all.get_mut(id.key).filter(|it| it.reads.is_empty())
            // Closing an endpoint discards its segments, so one with this handle shows that it is open.
            && let Some(first) = stream.segments.front().filter(|first| first.envelope.source.handle == id.handle)
            && let Some(held) = first.payload().and_then(|payload| payload.get(stream.consumed..))
            && let Some(into) = sink.flat().filter(|_| sink.length <= held.len())
        {
            // SAFETY: the buffer is valid for its length, and the segment has as many bytes.
            unsafe { copy(held.as_ptr(), into, sink.length) };
            stream.consumed += sink.length;
            if sink.length == held.len() {
                stream.drop_segment(transfers);
                self.advance(transfers, id.key);
            }
            return Started::Done(0);
        }
        self.post_read(transfers, id, sink.rebuilt(), wants_all)
    }

    #[inline(never)]
    fn post_read(&mut self, transfers: &mut Transfers, id: EndpointId, sink: Data, wants_all: bool) -> Started {
        let request = transfers.requests.start(State::Reading(id.key), 0);
        request.source.set(id);
        match transfers.endpoints.find(id).ok().and_then(|_| self.stream(id.key)) {
            Some(stream) => stream.reads.push_back(Read { request: request.key(), sink, filled: 0, wants_all }),
            None => transfers.requests.finish(request.key(), Err(Error::Closed)),
        }
        self.advance(transfers, id.key);
        Started::Pending(request)
    }

    /// How many bytes of the oldest write are still to be read.
    pub fn readable(&self, transfers: &Transfers, id: EndpointId) -> usize {
        let stream = self.all.get(id.key).filter(|stream| stream.reads.is_empty() && transfers.endpoints.has(id));
        let Some((first, consumed)) = stream.and_then(|it| Some((it.segments.front()?.envelope, it.consumed))) else {
            return 0;
        };
        let write = if first.word > 0 { first.word as usize } else { first.length };
        (write - consumed % write).min(first.length - consumed)
    }

    #[inline(always)]
    pub fn on_message(&mut self, transfers: &mut Transfers, message: Incoming) {
        let (key, length, is_eager) =
            (message.envelope.source.key, message.envelope.length, !message.envelope.is_rendezvous());
        let stream = self.all.get_mut(key).filter(|_| is_eager && length > 0);
        let Some(stream) = stream else { return self.append(transfers, message.rebuilt(), 0) };
        if let Some(read) = stream.place_for(length).filter(|read| message.copy_into(&read.sink, read.filled)) {
            read.filled += length;
            self.advance(transfers, key);
        } else if let Some(last) =
            stream.segments.back_mut().filter(|it| !it.envelope.is_rendezvous() && stream.reads.is_empty())
            && message.append_to(last, &transfers.store)
        {
            if last.envelope.word != length as u64 {
                last.envelope.word = 0;
            }
        } else {
            return self.append(transfers, message.rebuilt(), SHARED);
        }
        message.release(&transfers.store);
    }

    #[inline(never)]
    fn append(&mut self, transfers: &mut Transfers, message: Incoming, room: usize) {
        let mut segment = message.hold(&transfers.store, room);
        let (key, length) = (segment.envelope.source.key, segment.envelope.length);
        (segment.envelope.word, segment.since) = (length as u64, transfers.requests.now.get());
        match transfers.endpoints.get(key).map(|endpoint| endpoint.is_abandoned()) {
            // Its writer's own close may be waiting for it.
            Some(true) => transfers.decline(segment, Some(&Error::Closed)),
            Some(false) if length > 0 => {
                if let Some(stream) = self.stream(key) {
                    stream.segments.push_back(segment);
                }
                self.advance(transfers, key);
            }
            _ => transfers.decline(segment, None),
        }
    }

    /// The read that waits for a write of several frames, if all of that can land in its buffer.
    pub fn place(
        &mut self,
        transfers: &Transfers,
        key: EndpointKey,
        length: usize,
    ) -> Option<(RequestKey, Data, usize)> {
        let stream = self.all.get_mut(key)?;
        let place = stream.place_for(length).map(|read| (read.request, read.sink, read.filled))?;
        transfers.requests.intercept(place.0, Interceptor::Stream(key));
        stream.moving = Some(Moving { length, is_from_segment: false });
        Some(place)
    }

    /// Takes whatever steps a stream can.
    #[inline(never)]
    pub fn advance(&mut self, transfers: &mut Transfers, key: EndpointKey) {
        let Some(stream) = self.all.get_mut(key).filter(|_| transfers.endpoints.get(key).is_some()) else { return };
        stream.serve_reads(transfers, key);
        let has_stream = !stream.segments.is_empty() || !stream.reads.is_empty();
        if let Some(activity) = transfers.endpoints.activity(key) {
            activity.has_stream = has_stream;
        }
        if self.prefetches_writes && has_stream {
            self.prefetch(transfers, key, false);
        }
    }

    /// Starts to fetch the first segment if its bytes wait at the writer.
    pub fn prefetch_first(&mut self, transfers: &mut Transfers, id: EndpointId) {
        let first = self.all.get(id.key).and_then(|stream| stream.segments.front());
        if first.is_some_and(|it| it.envelope.is_rendezvous()) && transfers.endpoints.has(id) {
            self.prefetch(transfers, id.key, true);
        }
    }

    /// Whether a read would have to wait for that.
    pub fn is_prefetching_first(&self, id: EndpointId) -> bool {
        self.all.get(id.key).is_some_and(|stream| stream.prefetch.is_some() && stream.examined == 0)
    }

    /// Starts to fetch the next rendezvous segment that no read waits for, so that its write can end. Unless it is
    /// `forced`, it has to fit under the cap.
    fn prefetch(&mut self, transfers: &mut Transfers, key: EndpointKey, forced: bool) -> Option<()> {
        let is_free = |it: &&mut Stream| it.prefetch.is_none() && it.failure.is_none() && it.reads.is_empty();
        let stream = self.all.get_mut(key).filter(is_free).filter(|_| !transfers.endpoints[key].has_failed())?;
        let (segment, send) = loop {
            let segment = stream.segments.get_mut(stream.examined)?;
            let Body::Rendezvous(send) = segment.envelope.body else {
                stream.examined += 1;
                continue;
            };
            break (segment, send);
        };
        let from = if stream.examined == 0 { stream.consumed } else { 0 };
        let (length, mut bytes) = (segment.envelope.length - from, Vec::new());
        if !forced && length as u64 > transfers.endpoints.free_room() {
            return None;
        }
        bytes.try_reserve_exact(length).ok()?;
        transfers.store.charge(segment, length as u64);
        // SAFETY: the vector has the room, and is kept until the fetch has ended.
        let sink = unsafe { Data::host(bytes.as_mut_ptr(), length) };
        let request = *stream.prefetch.insert(transfers.requests.start_internal(Some(Interceptor::Stream(key))));
        self.prefetches.insert(request, (bytes, length));
        transfers.start_fetch(key, Source::Peer(send), Part { from, sink, at: 0, length }, request, false);
        Some(())
    }

    /// Bytes that were on their way into a read, or ahead of one, are in place or never will be.
    pub fn on_moved(&mut self, transfers: &mut Transfers, key: EndpointKey, request: RequestKey, result: Result<()>) {
        let prefetched = self.prefetches.remove(&request);
        let is_its =
            |it: &&mut Stream| it.prefetch == Some(request) || it.reads.front().is_some_and(|it| it.request == request);
        let Some(stream) = self.all.get_mut(key).filter(is_its) else {
            self.discarded
                .remove(&request)
                .into_iter()
                .for_each(|segment| transfers.decline(segment, Some(&Error::Closed)));
            return transfers.requests.finish(request, Err(Error::Closed));
        };
        if let Some((mut bytes, length)) = prefetched {
            transfers.requests.finish(request, Ok(()));
            let (at, _) = (stream.examined, stream.prefetch.take());
            match result {
                Ok(()) => {
                    // SAFETY: the fetch has filled this much of the vector's room.
                    unsafe { bytes.set_len(length) };
                    stream.segments[at].set_payload(bytes);
                    stream.segments[at].envelope.word = length as u64;
                    stream.consumed = if at == 0 { 0 } else { stream.consumed };
                }
                // A write that was cancelled before any of it was read leaves no gap.
                Err(Error::CancelledByPeer) if stream.segments[at].envelope.length == length => {
                    if let Some(segment) = stream.segments.remove(at) {
                        transfers.store.give(segment);
                    }
                }
                Err(error) => stream.failure = Some(Box::new(error)),
            }
        } else if let Some(Moving { length, is_from_segment }) = stream.moving.take() {
            let was_rendezvous = is_from_segment && stream.segments[0].envelope.is_rendezvous();
            transfers.requests.set_state(request, State::Reading(key));
            match result {
                Ok(()) => stream.advance(transfers, length, is_from_segment),
                Err(Error::CancelledByPeer) if was_rendezvous && stream.consumed == 0 => stream.drop_segment(transfers),
                Err(error) => {
                    // After a cancelled read the bytes are still to be had.
                    if was_rendezvous && !matches!(error, Error::Cancelled | Error::TimedOut) {
                        stream.drop_segment(transfers);
                    }
                    stream.end_read(transfers, Err(error));
                }
            }
        }
        self.advance(transfers, key);
    }

    pub fn cancel(&mut self, transfers: &mut Transfers, key: EndpointKey, request: RequestKey, why: Error) {
        let Some(stream) = self.all.get_mut(key) else { return transfers.requests.finish(request, Err(why)) };
        if stream.reads.front().is_some_and(|first| first.request == request) {
            stream.end_read(transfers, Err(why));
            return self.advance(transfers, key);
        }
        // Its entry is dropped later, with others.
        transfers.requests.finish(request, Err(why));
        stream.cancelled += 1;
        if stream.cancelled * 2 > stream.reads.len() {
            stream.reads.retain(|read| !transfers.requests.is_done(read.request));
            stream.cancelled = 0;
        }
    }

    /// Nothing will read an endpoint's stream. Returns its reads, which are to be cancelled.
    pub fn discard(&mut self, transfers: &mut Transfers, key: EndpointKey) -> Vec<RequestKey> {
        let Some(Stream { segments, reads, moving, examined, prefetch, .. }) = self.all.remove(key) else {
            return Vec::new();
        };
        if let Some(activity) = transfers.endpoints.activity(key) {
            activity.has_stream = false;
        }
        let reader = reads.front().filter(|_| moving.is_some_and(|it| it.is_from_segment));
        for (at, segment) in segments.into_iter().enumerate() {
            match reader.map(|read| read.request).filter(|_| at == 0).or(prefetch.filter(|_| at == examined)) {
                Some(request) => drop(self.discarded.insert(request, segment)),
                None => transfers.decline(segment, Some(&Error::Closed)),
            }
        }
        reads.into_iter().map(|read| read.request).collect()
    }
}
