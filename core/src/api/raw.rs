//! The layer that bindings post through: buffers of no type, and requests in the binding's own memory. It is hidden.

use std::rc::Rc;

pub use laneway_plugin_api::Posted;

use super::buffer::sealed::Buffer;
use super::{Endpoint, Outcome, Region, Request, RequestId, Sink, Source, Worker, request};
use crate::device::Work;
use crate::endpoint::Outbound;
use crate::key::RequestKey;
use crate::memory::Data;
pub use crate::request::{Op, RawRequest};
use crate::request::{Pooled, Stage, Started, State, Tags, Watcher};
use crate::wire::Kind;
use crate::{EndpointId, Error, Result, Selector};

/// The description of a buffer of any type, so that a binding needs one copy of each operation.
#[derive(Clone, Copy)]
pub struct Untyped(Data, Option<Work>, u64);

/// What keeps the memory of an [`Untyped`] valid, if anything has to.
pub type Owner = Option<Box<dyn Send>>;

impl Untyped {
    /// # Safety
    /// The buffer must outlive every request that uses the result, though it may move.
    #[inline(always)]
    pub unsafe fn of(buffer: &mut impl super::Buffer) -> Result<Untyped> {
        buffer.describe_after().map(|(data, work)| Untyped(data, work, buffer.region()))
    }

    /// Memory that the CPU can touch.
    ///
    /// # Safety
    /// As for [`Raw::new`](crate::Raw::new). The address must not be null, nor the length above `isize::MAX`.
    #[inline(always)]
    pub unsafe fn host(address: *const u8, length: usize) -> Untyped {
        // SAFETY: the caller vouches for the memory.
        Untyped(unsafe { Data::host(address, length) }, None, 0)
    }
}

// SAFETY: its maker keeps the memory valid.
unsafe impl Buffer for Untyped {
    #[inline(always)]
    fn flat(&mut self) -> Option<Data> {
        (self.1.is_none() && !self.0.has_unknown_class()).then_some(self.0)
    }

    fn describe(&mut self) -> Result<Data> {
        Ok(self.0)
    }

    fn describe_after(&mut self) -> Result<(Data, Option<Work>)> {
        Ok((self.0, self.1))
    }

    #[inline(always)]
    fn region(&self) -> u64 {
        self.2
    }

    fn outlast(self) -> Box<dyn Send> {
        Box::new(())
    }
}

impl Source for Untyped {}
impl Sink for Untyped {}

/// A kind of message, with its word.
#[derive(Clone, Copy)]
pub enum Outgoing {
    /// With its tag.
    Tagged(u64),
    /// With its handler's id.
    Active(u32),
    /// A write to the stream.
    Stream,
}

impl Outgoing {
    #[inline(always)]
    fn split(self) -> (Kind, u64) {
        match self {
            Outgoing::Tagged(tag) => (Kind::TAGGED, tag),
            Outgoing::Active(id) => (Kind::ACTIVE, id.into()),
            Outgoing::Stream => (Kind::STREAM, 0),
        }
    }
}

/// An endpoint's way for short messages, which needs no look-up.
pub struct Direct<'w>(Endpoint<'w>, Rc<Outbound>);

impl<'w> Direct<'w> {
    /// The way to an endpoint. It is shut for good if that has been closed.
    pub fn to(endpoint: Endpoint<'w>) -> Direct<'w> {
        Direct(
            endpoint,
            endpoint.worker.core().endpoints().find(endpoint.id).map(|it| it.outbound()).unwrap_or_default(),
        )
    }

    /// Sends a copy of `bytes`, only if that can go as one frame at once.
    ///
    /// # Safety
    /// No subscriber to the log may use the worker. The endpoint must not have been closed since this was made.
    #[inline(always)]
    pub unsafe fn try_send(&self, message: Outgoing, bytes: &[u8]) -> Posted {
        let (kind, word) = message.split();
        // SAFETY: the core is not in use, and the caller vouches that nothing can enter it during the plugin's call.
        if self.0.worker.is_reentered() { Posted::Busy } else { unsafe { self.1.send(kind, word, 0, bytes) } }
    }

    /// Sends a message of any length. Only an active one may have a header.
    #[inline(always)]
    pub fn send<B: Source>(&self, message: Outgoing, header: &[u8], buffer: B) -> Request<'w, B> {
        match (message, message.split()) {
            (Outgoing::Active(id), _) if !header.is_empty() => self.0.send_active(id, header, buffer),
            (_, (kind, word)) => self.0.worker.send(self.0.id, kind, word, &[], buffer),
        }
    }

    /// The request of the send that has just been answered as pending.
    pub fn pending(&self, length: usize) -> Request<'w, ()> {
        let Endpoint { worker, id } = self.0;
        Request::new(worker, Started::Pending(worker.await_frame(id.key, length)), 0, false, ())
    }
}

impl RawRequest {
    /// Makes it a receive from anyone, into a buffer that waits for no work.
    #[inline(always)]
    pub fn receive(self, tags: Selector, sink: Untyped) -> RawRequest {
        tags.ask(&self, EndpointId::default(), sink.0);
        self
    }

    /// How it has ended. An error is given only once.
    #[inline(always)]
    pub fn outcome(&self) -> Outcome<()> {
        request::outcome((), self.take_outcome())
    }
}

/// The `done` function of a request that waits to be [resumed](Worker::resume).
unsafe fn drop_owner(op: Op, _: *const ()) {
    // SAFETY: only `Request::suspend` names this function, for a slot that it has given an owner.
    drop(unsafe { Pooled::unwatch::<(Owner, bool)>(op.cast()) });
}

#[doc(hidden)]
impl<B: super::Buffer + Copy> Request<'_, B> {
    /// Has it end in `op`, whose `done` function is then called in its turn.
    ///
    /// # Safety
    /// It must be no tagged receive that still waits for its message. `op` must be new.
    #[inline(always)]
    pub unsafe fn hand_over(self, op: Op) {
        op.watch(false);
        self.worker.requests.hand_over(self.into_slot().1, op);
    }

    /// If this send or remote access fails, or has failed, so does the next flush of its endpoint.
    #[inline(always)]
    pub fn leave_unobserved(&self) {
        match self.slot() {
            // The worker has to dispatch the failure.
            Some(slot) if slot.is_done() => self.worker.core().requests.leave_unobserved(slot),
            Some(slot) => self.worker.requests.leave_unobserved(slot),
            None => {}
        }
    }

    /// The same request, with an id even if it has ended already.
    #[inline(always)]
    pub fn with_id(self) -> Self {
        let (worker, is_input, (buffer, slot)) = (self.worker, self.is_input(), self.into_slot());
        Request::new(worker, Started::Pending(slot), 0, is_input, buffer)
    }

    /// Leaves it with its worker, and returns the word by which to [resume](Worker::resume) it.
    #[inline(always)]
    pub fn suspend(self, owner: Owner) -> u64 {
        let (is_input, (_, slot)) = (self.is_input(), self.into_slot());
        // SAFETY: `drop_owner` and `resume` take this pair.
        unsafe { slot.watch(Watcher::Holder, drop_owner, (owner, is_input)) };
        slot.key().0
    }
}

#[doc(hidden)]
impl RequestId {
    /// Its plain word, which is zero if it names nothing.
    #[inline]
    pub fn word(self) -> u64 {
        self.0.0
    }
}

#[doc(hidden)]
impl Worker {
    /// The user's request that a word names and, if it is [suspended](Request::suspend), whether it is done.
    #[inline]
    pub fn look_up(&self, word: u64) -> Option<(RequestId, Option<bool>)> {
        let slot = self.requests.find(RequestKey(word)).filter(|slot| slot.is_users())?;
        Some((RequestId(slot.key()), (slot.watcher() == Watcher::Holder).then(|| slot.is_done())))
    }

    /// Takes a suspended request back. The owner must outlive it.
    #[inline]
    pub fn resume(&self, word: u64) -> Option<(Request<'_, ()>, Owner)> {
        let slot = self.requests.find(RequestKey(word)).filter(|slot| slot.watcher() == Watcher::Holder)?;
        // SAFETY: only `suspend` makes a holder, with this pair.
        let (owner, is_input) = unsafe { slot.unwatch() };
        Some((Request::new(self, Started::Pending(slot), 0, is_input, ()), owner))
    }

    /// Posts a [receive](RawRequest::receive) that is [watched](RawRequest::watch), if that needs no search.
    ///
    /// # Safety
    /// `op` must be new, and its buffer [classified](Worker::classify).
    #[inline(always)]
    pub unsafe fn post_at_once(&self, op: Op) -> bool {
        self.try_post(op, Tags::Caller)
    }

    /// Posts it in any case, and says whether it has ended. It is then no longer watched.
    ///
    /// # Safety
    /// As for [`Worker::post_at_once`].
    #[inline(always)]
    pub unsafe fn post(&self, op: Op) -> bool {
        let (only_on_failure, core) = (op.watcher() == Watcher::Failure, &mut *self.core());
        op.ignore();
        core.tags.receive(&mut core.transfers, op, Tags::Caller, false);
        core.devices().0.note_matched(op.key(), op.data.get());
        core.finish_call();
        if !op.is_done() {
            op.watch(only_on_failure);
        }
        op.is_done()
    }

    /// The same buffer, once the memory engines have been asked about it if they must be.
    #[inline(always)]
    pub fn classify(&self, buffer: Untyped) -> Result<Untyped> {
        if !buffer.0.has_unknown_class() {
            return Ok(buffer);
        }
        let mut core = self.core();
        let (devices, transport) = core.devices();
        let (data, allocation) = devices.classify(transport, buffer.0)?;
        devices.note_buffer(RequestKey::NONE, data, allocation);
        Ok(Untyped(data, buffer.1, buffer.2))
    }

    /// Memory of a region, if it lies within that. Its class and its registrations are then the region's.
    ///
    /// # Safety
    /// As for [`Raw::new`](crate::Raw::new).
    #[inline(always)]
    pub unsafe fn within(&self, region: &Region, address: *const u8, length: usize) -> Option<Untyped> {
        let (key, offset) = (&region.exposed.key, address.addr().checked_sub(region.as_ptr().addr())?);
        offset.checked_add(length).filter(|&end| end <= region.length())?;
        // SAFETY: the caller vouches for the memory.
        let data = unsafe { Data::host(address, length) };
        let class = match self.last_region.get() {
            (id, class) if id == key.id => class,
            _ => self.class_of_region(region)?,
        };
        Some(Untyped(data.of_class_index(class), None, key.id))
    }

    #[inline(never)]
    fn class_of_region(&self, region: &Region) -> Option<u32> {
        let key = &region.exposed.key;
        let class = self.core().endpoints().transport.classes.assign(Data::EMPTY, key.class).ok()?.class_index();
        self.last_region.set((key.id, class));
        Some(class)
    }

    /// Forgets a binding's own put or get if that can go on without it, and says whether it did. Nothing is called for it.
    #[inline]
    pub fn forget_access(&self, op: Op) -> bool {
        let Some(slot) = self.requests.get(op.key()).filter(|_| !op.is_queued() && !self.is_reentered()) else {
            return false;
        };
        let State::Batched(batch, _) = slot.state() else { return false };
        self.core().batches.disown(batch);
        self.requests.discard(slot);
        true
    }

    /// Has a request's `done` function called in its turn.
    ///
    /// # Safety
    /// It must be new, or have ended within its [post](Worker::post).
    pub unsafe fn call_in_turn(&self, op: Op) {
        op.watch(false);
        self.requests.queue(op);
    }

    /// Like [`Worker::retract`], for a binding's own request. Nothing is called for it.
    pub fn retract_op(&self, op: Op) -> bool {
        let is_posted = op.stage() == Stage::Posted(Tags::Caller);
        if is_posted {
            op.ignore();
            let core = &mut *self.core();
            core.tags.cancel(&core.transfers, op, Tags::Caller, Error::Cancelled);
        }
        is_posted
    }

    /// Has the next flush report the failure of a binding's own send. Its `done` function may then find no error.
    pub fn leave_send_unobserved(&self, op: Op) {
        self.core().requests.leave_send_unobserved(op);
    }

    /// Forgets the unfinished requests, whose memory may be gone. Every tagged receive must be a binding's own.
    pub fn forget_requests(&self) {
        self.core().tags.forget_receives();
        self.requests.forget_bindings();
    }
}
