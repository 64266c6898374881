//! The endpoint, and the operations on it.

use std::fmt;
use std::ops::Range;

use laneway_plugin_api::Class;
use smallvec::SmallVec;

use super::{Buffer, Message, Probe, RemoteRegion, Request, Sink, Source, Word, Worker};
use crate::endpoint::Operation;
use crate::memory::{Action, Data};
use crate::request::{Started, Tags};
use crate::rma::Initiator;
use crate::wire::{Kind, MAX_HEADER};
use crate::worker::Core;
use crate::{AtomicOp, Counters, EndpointId, Error, Explanation, Result, Selector, am, tag};

/// A worker's way to one peer. It is only a reference: copy it freely, and dropping it closes nothing.
///
/// Messages of each kind arrive in the order in which they were sent. A send that has completed arrives with no
/// further call on this worker, so long as the worker is closed or dropped before the process exits.
#[derive(Clone, Copy)]
pub struct Endpoint<'w> {
    pub(super) worker: &'w Worker,
    pub(super) id: EndpointId,
}

impl<'w> Endpoint<'w> {
    /// A name for it that borrows nothing.
    #[inline]
    pub fn id(self) -> EndpointId {
        self.id
    }

    #[inline(always)]
    fn access<B: Buffer>(
        self,
        buffer: B,
        is_input: bool,
        post: impl FnOnce(Initiator, Data) -> Started,
    ) -> Request<'w, B> {
        let local_region = buffer.region();
        self.worker
            .start(
                buffer,
                is_input,
                #[inline(always)]
                move |Core { transfers, batches, .. }, data| {
                    post(Initiator { transfers, batches, endpoint: self.id, local_region }, data)
                },
            )
            .on(self.id, true)
    }

    /// Sends a tagged message. A large one completes only once it has been received.
    #[inline(always)]
    pub fn send<B: Source>(self, tag: u64, buffer: B) -> Request<'w, B> {
        self.worker.send(self.id, Kind::TAGGED, tag, &[], buffer)
    }

    /// Sends a copy of `bytes`: straight to the lane if they are few and it has room, else through a vector.
    #[inline]
    pub fn send_copy(self, tag: u64, bytes: &[u8]) -> Request<'w, Vec<u8>> {
        match self.worker.send_frame(self.id, Kind::TAGGED, tag, &[], bytes) {
            Some(started) => Request::new(self.worker, started, bytes.len(), false, Vec::new()),
            None => self.send(tag, bytes.to_vec()),
        }
    }

    /// Sends a tagged message that completes only once a receive or a claim has matched it.
    pub fn send_synchronous<B: Source>(self, tag: u64, buffer: B) -> Request<'w, B> {
        let post = |core: &mut Core, data| tag::send_synchronous(&mut core.transfers, self.id, tag, data);
        self.worker.start(buffer, false, post).on(self.id, false)
    }

    /// Receives a tagged message from this peer alone, and fails if the peer dies or closes first.
    #[inline(always)]
    pub fn receive<B: Sink>(self, tags: impl Into<Selector>, buffer: B) -> Request<'w, B> {
        self.worker.receive_from(Tags::Caller, tags.into(), Some(self.id), buffer)
    }

    /// Like [`Worker::probe`], for this peer alone.
    pub fn probe(self, tags: impl Into<Selector>) -> Option<Probe> {
        let tags = tags.into();
        self.worker.core().tags.probe(tags, Some(self.id)).map(Probe::of)
    }

    /// Like [`Worker::claim`], for this peer alone.
    pub fn claim(self, tags: impl Into<Selector>) -> Option<Message<'w>> {
        self.worker.claim_from(tags.into(), Some(self.id))
    }

    /// Sends an active message to the peer's [handler](Worker::set_handler) `id`. The header, at most 1 MiB, is copied.
    #[inline(always)]
    pub fn send_active<B: Source>(self, id: u32, header: &[u8], payload: B) -> Request<'w, B> {
        if header.len() > MAX_HEADER {
            let refused = self.worker.requests.refuse(am::header_too_long(header.len()));
            return self.worker.request(refused, 0, false, payload).on(self.id, false);
        }
        self.worker.send(self.id, Kind::ACTIVE, id.into(), header, payload)
    }

    /// Appends to the endpoint's byte stream.
    #[inline(always)]
    pub fn write<B: Source>(self, buffer: B) -> Request<'w, B> {
        self.worker.send(self.id, Kind::STREAM, 0, &[], buffer)
    }

    /// Receives what has arrived of the peer's stream, once that is at least a byte.
    /// At the stream's end it fails with [`Error::PeerClosed`].
    #[inline(always)]
    pub fn read<B: Sink>(self, buffer: B) -> Request<'w, B> {
        self.worker.start(
            buffer,
            true,
            #[inline(always)]
            |core, sink| core.streams.read(&mut core.transfers, self.id, sink, false),
        )
    }

    /// Receives from the peer's stream until the buffer is full. If it fails, its length says how much it holds.
    #[inline(always)]
    pub fn read_exact<B: Sink>(self, buffer: B) -> Request<'w, B> {
        self.worker.start(
            buffer,
            true,
            #[inline(always)]
            |core, sink| core.streams.read(&mut core.transfers, self.id, sink, true),
        )
    }

    /// How many bytes of the peer's oldest write are still to be read. None are while a read is waiting.
    /// Short writes of different lengths may count as one.
    pub fn readable(self) -> usize {
        let core = self.worker.core();
        core.streams.readable(&core.transfers, self.id)
    }

    /// Writes to the peer's region. It completes when the buffer is free; a [flush](Endpoint::flush) says that the
    /// data is in place, or that the key was revoked.
    #[inline(always)]
    pub fn put<B: Source>(self, region: &RemoteRegion, offset: u64, buffer: B) -> Request<'w, B> {
        self.access(
            buffer,
            false,
            #[inline(always)]
            |it, data| it.put(&region.0, offset, data),
        )
    }

    /// Puts, and gives the peer an empty message with `tag` that it can receive only once the data is in place.
    ///
    /// Such messages count against the peer's `unexpected_limit`, which 65,536 of them may exceed. Past that, the peer
    /// refuses one that no receive waits for, and the put or the next flush fails.
    pub fn put_notify<B: Source>(self, region: &RemoteRegion, offset: u64, buffer: B, tag: u64) -> Request<'w, B> {
        self.access(buffer, false, |it, data| {
            it.post(&region.0, &[(offset, data.length as u64)], Action::Put(data, Some(tag)))
        })
    }

    /// Puts a buffer across up to 65,536 ranges of the region, which together are as long as it.
    pub fn put_list<B: Source>(self, region: &RemoteRegion, ranges: &[Range<u64>], buffer: B) -> Request<'w, B> {
        self.access(buffer, false, |it, data| match pieces(ranges) {
            Ok(pieces) => it.post(&region.0, &pieces, Action::Put(data, None)),
            Err(error) => it.transfers.requests.refuse(error),
        })
    }

    /// Fills a buffer from the peer's region.
    #[inline(always)]
    pub fn get<B: Sink>(self, region: &RemoteRegion, offset: u64, buffer: B) -> Request<'w, B> {
        self.access(
            buffer,
            true,
            #[inline(always)]
            |it, sink| it.get(&region.0, offset, sink),
        )
    }

    /// Fills a buffer from up to 65,536 ranges of the region, which together are as long as it.
    pub fn get_list<B: Sink>(self, region: &RemoteRegion, ranges: &[Range<u64>], buffer: B) -> Request<'w, B> {
        self.access(buffer, true, |it, sink| match pieces(ranges) {
            Ok(pieces) => it.post(&region.0, &pieces, Action::Get(sink)),
            Err(error) => it.transfers.requests.refuse(error),
        })
    }

    /// Applies an atomic to an aligned word of the region. Like a put, it is known to be done after a flush.
    #[inline(always)]
    pub fn atomic<W: Word>(self, region: &RemoteRegion, offset: u64, operation: AtomicOp<W>) -> Request<'w, ()> {
        self.access(
            (),
            false,
            #[inline(always)]
            |it, _| it.atomic(&region.0, operation.at(offset), false),
        )
    }

    /// Applies an atomic, and completes with the word's old [value](crate::Completed::value).
    #[inline(always)]
    pub fn fetch_atomic<W: Word>(self, region: &RemoteRegion, offset: u64, operation: AtomicOp<W>) -> Request<'w, ()> {
        self.access(
            (),
            false,
            #[inline(always)]
            |it, _| it.atomic(&region.0, operation.at(offset), true),
        )
    }

    /// Makes later puts, gets and atomics on this endpoint take effect after earlier ones, whatever lanes they use.
    pub fn fence(self) -> Result<()> {
        self.worker.core().after_burst().fence(self.id)
    }

    /// Completes once earlier puts, gets and atomics have taken effect and earlier messages have reached the peer's
    /// worker. It does not wait for a message to be matched. It reports the first put or atomic that failed
    /// there, and the first failure of any request on it that was dropped or detached.
    pub fn flush(self) -> Request<'w, ()> {
        self.worker.start((), false, |core, _| core.after_burst().flush(self.id)).on(self.id, false)
    }

    /// Completes once the endpoint has its lanes, and fails if it cannot get them. Nothing needs to wait for this.
    pub fn connected(self) -> Request<'w, ()> {
        self.worker.start((), false, |core, _| core.endpoints().post(self.id, 0, Operation::Connected))
    }

    /// Fails, with the endpoint's [error](Endpoint::error), once it has one. It never succeeds.
    pub fn lost(self) -> Request<'w, ()> {
        self.worker.start((), true, |core, _| core.endpoints().await_loss(self.id))
    }

    /// Closes the endpoint, and completes once its operations have, and what they sent no longer depends on this process.
    /// Receives that name it fail at once.
    ///
    /// The peer's receives from this side then fail with [`Error::PeerClosed`]. The peer can go on sending, unless
    /// the two met through a listener.
    pub fn close(self) -> Request<'w, ()> {
        self.worker.start((), false, |core, _| core.after_burst().close(self.id, None))
    }

    /// Closes the endpoint at once. Its requests fail with [`Error::Closed`], and the peer's with [`Error::PeerLost`].
    pub fn abort(self) {
        self.worker.core().after_burst().abort(self.id);
    }

    /// Why the endpoint can no longer send, if that is so.
    pub fn error(self) -> Option<Error> {
        self.worker.core().endpoints().error(self.id)
    }

    /// What the other side passed as it connected to a listener, or accepted. Empty until [connected](Endpoint::connected).
    pub fn private_data(self) -> Vec<u8> {
        self.worker.core().endpoints().find(self.id).map(|it| it.peer.private_data.clone()).unwrap_or_default()
    }

    /// The route that `size` bytes of host memory take now, or took last if the peer has closed.
    pub fn route(self, size: u64) -> Result<String> {
        self.worker.core().endpoints().route(self.id, size)
    }

    /// How a put of `size` bytes of host memory reaches a region now.
    pub fn route_of_put(self, region: &RemoteRegion, size: u64) -> Result<String> {
        let core = &mut *self.worker.core();
        core.batches.route(&mut core.transfers, self.id, &region.0, true, size)
    }

    /// The same for a get.
    pub fn route_of_get(self, region: &RemoteRegion, size: u64) -> Result<String> {
        let core = &mut *self.worker.core();
        core.batches.route(&mut core.transfers, self.id, &region.0, false, size)
    }

    /// Who the peer says that it is, such as `rank 3 (pid 1234 on node7)`. Until it has answered, its worker's number.
    pub fn peer_name(self) -> String {
        self.worker.core().endpoints().peer_name(self.id.key)
    }

    /// The threshold table for sending from one class of memory to another, with what was rejected and why.
    pub fn explain(self, source: Class, destination: Class) -> Result<Explanation> {
        self.worker.core().endpoints().explain(self.id, source, destination)
    }

    /// What the endpoint and each of its lanes have carried.
    pub fn counters(self) -> Result<Counters> {
        let endpoints = &self.worker.core().transfers.endpoints;
        Ok(endpoints.counters_of(endpoints.find(self.id)?))
    }
}

fn pieces(ranges: &[Range<u64>]) -> Result<SmallVec<[(u64, u64); 4]>> {
    if let Some(range) = ranges.iter().find(|range| range.end < range.start) {
        return Err(Error::invalid(format_args!("the range {range:?} ends before it starts")));
    }
    let pieces = ranges.iter().map(|range| (range.start, range.end - range.start));
    // A vector fills several times faster.
    Ok(if ranges.len() <= 4 { pieces.collect() } else { pieces.collect::<Vec<_>>().into() })
}

impl fmt::Debug for Endpoint<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.id, out)
    }
}
