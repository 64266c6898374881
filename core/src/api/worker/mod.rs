//! The worker.

mod closing;
mod waiting;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use laneway_plugin_api::Posted;
use rustix::process::{Pid, getpid};

use super::buffer::sealed::Buffer;
use super::commands::{Command, Commands};
use super::handlers::Handlers;
use super::{Endpoint, Handle, Message, Probe, Request, Sink};
use crate::collections::List;
use crate::device::HostRanges;
use crate::key::EndpointKey;
use crate::memory::Data;
use crate::message::Store;
use crate::request::{Op, Pooled, Requests, Slot, Started, State, Tags};
use crate::wire::Kind;
use crate::worker::Core;
use crate::{Address, Context, EndpointId, Error, Result, Selector};

/// One thread's way to its peers. Nothing happens, no message arrives and no callback runs, except in a call on it.
///
/// A worker can move to another thread but not be shared; other threads post through a [`Handle`]. Dropping it gives
/// up its unfinished requests, and waits until the sends that it reported complete no longer depend on this process.
// Threads' workers often lie side by side in a vector, where they must not share a cache line.
#[repr(align(128))]
pub struct Worker {
    /// Leaked if dropping it could do harm, and with it the buffers of the requests that were let go.
    core: ManuallyDrop<RefCell<Core>>,
    pub(super) requests: Rc<Requests>,
    pub(super) store: Rc<Store>,
    /// Requests whose token is due. They are older than any among the upcalls.
    pub(super) tokens: List<Slot>,
    pub(super) handlers: Handlers,
    host: HostRanges,
    /// The id of the last region that held a buffer, and the number of its class.
    pub(super) last_region: Cell<(u64, u32)>,
    pub(super) commands: Arc<Commands>,
    /// Those that it has taken from there and not yet run, in order.
    pub(super) taken_commands: RefCell<VecDeque<Command>>,
    /// A copy of the flag there, whose cache line other threads keep taking.
    pub(super) has_refused_commands: Cell<bool>,
    pub(super) context: Context,
    descriptor: OnceLock<Arc<OwnedFd>>,
    /// How many tasks are in [`Worker::drive`], and whether one of them is asleep.
    pub(super) drivers: Cell<usize>,
    driver_sleeps: Cell<bool>,
    /// A step has moved since the last arm.
    was_busy: Cell<bool>,
    /// A callback or a handler is running.
    pub(super) is_in_upcall: Cell<bool>,
    process: Pid,
}

// SAFETY: all that its modules share, and all that its requests point to, moves with it. What users have given it is `Send`.
unsafe impl Send for Worker {}

/// The core, borrowed for one call. What that call has left to do is done as it is dropped.
pub(super) struct Borrowed<'w>(&'w Worker, RefMut<'w, Core>);

impl Deref for Borrowed<'_> {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        &self.1
    }
}

impl DerefMut for Borrowed<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.1
    }
}

impl Drop for Borrowed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.1.finish_call();
        self.0.wake_driver();
    }
}

impl Context {
    /// Makes a worker, with a port on every usable device.
    pub fn worker(&self) -> Result<Worker> {
        let context = self.clone();
        let (mut core, handlers) = (Core::new(context.clone())?, Handlers::default());
        core.inspector.list_unhandled = Box::new(handlers.lister());
        Ok(Worker {
            requests: core.requests.clone(),
            store: core.transfers.store.clone(),
            core: ManuallyDrop::new(RefCell::new(core)),
            tokens: List::default(),
            handlers,
            host: HostRanges::new(context.0.engines.clone()),
            last_region: Cell::default(),
            commands: Arc::default(),
            taken_commands: RefCell::default(),
            has_refused_commands: Cell::new(false),
            context,
            descriptor: OnceLock::new(),
            drivers: Cell::new(0),
            driver_sleeps: Cell::new(false),
            was_busy: Cell::new(false),
            is_in_upcall: Cell::new(false),
            process: getpid(),
        })
    }
}

#[cfg(feature = "simulation")]
impl crate::simulation::Simulation {
    /// What a worker holds against its `unexpected_limit`.
    pub fn held_by(&self, worker: &Worker) -> u64 {
        worker.store.held()
    }
}

impl Worker {
    /// No user code runs while this is held, except pack, unpack and log subscribers, whose panics are caught.
    #[inline(always)]
    pub(super) fn core(&self) -> Borrowed<'_> {
        Borrowed(self, self.core.borrow_mut())
    }

    /// Whether the caller is a pack function or a log subscriber, which the core itself has called.
    #[inline(always)]
    pub(super) fn is_reentered(&self) -> bool {
        self.core.try_borrow_mut().is_err()
    }

    /// Starts an operation on a buffer.
    #[inline(always)]
    pub(super) fn start<B: Buffer>(
        &self,
        mut buffer: B,
        is_input: bool,
        post: impl FnOnce(&mut Core, Data) -> Started,
    ) -> Request<'_, B> {
        let Some(data) = self.plain(&mut buffer) else { return self.start_any(buffer, is_input, post) };
        let started = post(&mut self.core(), data);
        self.request(started, data.length, is_input, buffer)
    }

    /// A buffer's description, if that needs no more than a look.
    #[inline(always)]
    fn plain(&self, buffer: &mut impl Buffer) -> Option<Data> {
        let is_host = |data: &Data| data.flat().is_some_and(|address| self.is_host(address));
        buffer.flat().or_else(|| buffer.flat_if_host().filter(is_host)).filter(|_| self.scope_of(buffer).is_ok())
    }

    /// Whether a quick look shows this to be host memory.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_host(&self, address: *const u8) -> bool {
        self.is_known_host(address) || self.ask_if_host(address)
    }

    /// Whether this is known to be host memory, with no call. It is never so for the null address.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_known_host(&self, address: *const u8) -> bool {
        self.host.latest_holds(address)
    }

    /// Asks the memory engines whether an address is host memory. If the last buffer was on a device it answers false
    /// without asking, since the core remembers that allocation.
    #[doc(hidden)]
    #[inline(never)]
    pub fn ask_if_host(&self, address: *const u8) -> bool {
        self.host.others_hold(address)
            || (self.core.try_borrow_mut().is_ok_and(|mut core| !core.devices().0.last_was_on_device())
                && self.host.ask(address))
    }

    /// The request of an operation that was just posted.
    #[inline(always)]
    pub(super) fn request<B: Buffer>(
        &self,
        started: Started,
        length: usize,
        is_input: bool,
        buffer: B,
    ) -> Request<'_, B> {
        if let (Started::Pending(slot), Some((_, scope))) = (started, buffer.loan()) {
            self.requests.lend(slot, scope);
        }
        Request::new(self, started, length, is_input, buffer)
    }

    /// A request that ends only when it is cancelled, or with [`Error::TimedOut`] after `limit`.
    #[doc(hidden)]
    pub fn timer(&self, limit: Option<Duration>) -> Request<'_, ()> {
        let timer = self.request(Started::Pending(self.requests.start(State::Detached, 0)), 0, true, ());
        if let Some(limit) = limit { timer.timeout(limit) } else { timer }
    }

    /// A request that has succeeded already. Its callback runs in the next step of progress, after those that are due.
    #[doc(hidden)]
    pub fn ready(&self) -> Request<'_, ()> {
        self.request(Started::Done(0), 0, false, ())
    }

    /// Starts an operation on a buffer of any shape and class.
    #[inline(always)]
    fn start_any<B: Buffer>(
        &self,
        buffer: B,
        is_input: bool,
        post: impl FnOnce(&mut Core, Data) -> Started,
    ) -> Request<'_, B> {
        #[cold]
        #[inline(never)]
        fn start<B: Buffer>(
            worker: &Worker,
            mut buffer: B,
            post: impl FnOnce(&mut Core, Data) -> Started,
        ) -> (Started, usize, B) {
            match worker.scope_of(&buffer).and_then(|_| buffer.describe_after()) {
                Ok((data, work)) => (worker.core().post_on(data, work, post), data.length, buffer),
                Err(error) => (worker.requests.refuse(error), 0, buffer),
            }
        }
        let (started, length, buffer) = start(self, buffer, post);
        self.request(started, length, is_input, buffer)
    }

    /// The scope that lent a buffer, which must be one of this worker's.
    #[inline(always)]
    pub(super) fn scope_of(&self, buffer: &impl Buffer) -> Result<Option<u64>> {
        match buffer.loan() {
            Some((worker, _)) if !std::ptr::eq(worker, self) => {
                Err(Error::invalid("the buffer was lent to another worker"))
            }
            loan => Ok(loan.map(|(_, scope)| scope)),
        }
    }

    /// The context that made it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What a peer needs to connect to this worker.
    pub fn address(&self) -> Address {
        Address(self.core().endpoints().contact().clone())
    }

    /// Returns the endpoint to a worker, which may be this one. It never blocks: operations queue until a lane is up.
    ///
    /// Two workers have one endpoint to each other, whichever connects and however often. This fails if no transport
    /// can even try; if trying fails, the endpoint's operations do, with [`Error::Unreachable`].
    pub fn connect(&self, address: &Address) -> Result<Endpoint<'_>> {
        self.connect_channel(address, 0)
    }

    /// The endpoint with this id, such as the source of a message. If it has ended, its operations fail.
    #[inline]
    pub fn endpoint(&self, id: EndpointId) -> Endpoint<'_> {
        Endpoint { worker: self, id }
    }

    /// Receives a tagged message from any peer.
    #[inline(always)]
    pub fn receive<B: Sink>(&self, tags: impl Into<Selector>, buffer: B) -> Request<'_, B> {
        self.receive_from(Tags::Caller, tags.into(), None, buffer)
    }

    #[inline(always)]
    pub(super) fn receive_from<B: Sink>(
        &self,
        tags: Tags,
        selector: Selector,
        from: Option<EndpointId>,
        mut buffer: B,
    ) -> Request<'_, B> {
        let post = |core: &mut Core, sink| {
            let request = core.requests.take();
            selector.ask(&request, from.unwrap_or_default(), sink);
            core.tags.receive(&mut core.transfers, request.op(), tags, from.is_some());
            Started::Pending(request)
        };
        let Some(sink) = self.plain(&mut buffer) else { return self.start_any(buffer, true, post) };
        let request = self.requests.take();
        selector.ask(&request, from.unwrap_or_default(), sink);
        self.post_receive(request.op(), tags, from.is_some());
        self.request(Started::Pending(request), 0, true, buffer)
    }

    #[inline(always)]
    fn post_receive(&self, op: Op, tags: Tags, is_named: bool) {
        #[inline(never)]
        fn post(worker: &Worker, op: Op, tags: Tags, is_named: bool) {
            let core = &mut *worker.core();
            core.tags.receive(&mut core.transfers, op, tags, is_named);
        }
        if is_named || !self.try_post(op, tags) {
            post(self, op, tags, is_named);
        }
    }

    /// Posts a receive from anyone, unless a message may be waiting for it. Says whether it did.
    #[inline(always)]
    pub(super) fn try_post(&self, op: Op, tags: Tags) -> bool {
        // SAFETY: nothing changes the core during the call, which runs no other code.
        unsafe { self.core.try_borrow_unguarded() }.is_ok_and(|core| core.tags.try_post(op, tags))
    }

    /// Sends a message as one frame, if nothing stands in its way. That leaves a call nothing to do.
    #[inline(always)]
    pub(super) fn send_frame(
        &self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        bytes: &[u8],
    ) -> Option<Started> {
        let posted = match header {
            [] => self.core.borrow_mut().endpoints().send_frame(id, kind, word, 0, bytes),
            _ => self.core.borrow_mut().endpoints().send_with_header(id, kind, word, header, bytes),
        };
        match posted {
            Posted::Done => Some(Started::Done(0)),
            Posted::Pending => Some(Started::Pending(self.await_frame(id.key, bytes.len()))),
            Posted::Busy => None,
        }
    }

    #[inline(never)]
    pub(super) fn await_frame(&self, endpoint: EndpointKey, length: usize) -> Pooled {
        let request = self.core().endpoints().await_frame(endpoint, length);
        self.requests.attribute(request, endpoint, false);
        request
    }

    /// Sends a message of any kind.
    #[inline(always)]
    pub(super) fn send<B: Buffer>(
        &self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        mut buffer: B,
    ) -> Request<'_, B> {
        if let Some(data) = self.plain(&mut buffer)
            && let Some(started) = data.as_bytes().and_then(
                #[inline(always)]
                |bytes| self.send_frame(id, kind, word, header, bytes),
            )
        {
            return self.request(started, data.length, false, buffer);
        }
        self.start_any(buffer, false, move |core, data| core.transfers.send(id, kind, word, header, data)).on(id, false)
    }

    /// Looks at the message that a receive would match now, if one has arrived.
    pub fn probe(&self, tags: impl Into<Selector>) -> Option<Probe> {
        let tags = tags.into();
        self.core().tags.probe(tags, None).map(Probe::of)
    }

    /// Takes the message that a receive would match now, so that nothing else can.
    pub fn claim(&self, tags: impl Into<Selector>) -> Option<Message<'_>> {
        self.claim_from(tags.into(), None)
    }

    pub(super) fn claim_from(&self, tags: Selector, from: Option<EndpointId>) -> Option<Message<'_>> {
        let core = &mut *self.core();
        core.tags.claim(&mut core.transfers, tags, from).map(|arrival| Message::new(self, arrival))
    }

    /// Sets the handler of the active messages with this id. Until it has one, an id's messages wait.
    ///
    /// The handler runs in [`Worker::progress`] and may use the worker freely, even to wait.
    pub fn set_handler(&self, id: u32, handler: impl for<'w> FnMut(&'w Worker, Message<'w>) + Send + 'static) {
        self.replace_handler(id, Some(Box::new(handler)));
    }

    /// Removes an id's handler.
    pub fn remove_handler(&self, id: u32) {
        self.replace_handler(id, None);
    }

    /// [Flushes](Endpoint::flush) every endpoint.
    pub fn flush(&self) -> Request<'_, ()> {
        self.start((), false, |core, _| core.after_burst().flush_all())
    }

    /// A handle through which other threads post to this worker.
    pub fn handle(&self) -> Handle {
        Handle(self.commands.clone())
    }

    /// Polls once, runs the handlers and callbacks that are due, and says whether anything happened.
    #[inline(never)]
    pub fn progress(&self) -> bool {
        self.progress_with(
            #[inline(always)]
            |message| self.handle_active(message),
        )
    }

    /// The same for a runtime that dispatches by itself: every active message goes to `handler`, whatever its id.
    #[inline(always)]
    pub fn progress_with<'w>(&'w self, handler: impl FnMut(Message<'w>)) -> bool {
        let step = self.core.borrow_mut().step();
        // Arming makes the next step a slow one.
        if let Some(moved) = step {
            self.wake_driver();
            self.was_busy.set(self.was_busy.get() | moved);
        }
        if self.requests.upcalls() > 0 || self.commands.has_work() {
            self.run_upcalls(handler);
            return true;
        }
        step == Some(true) || self.tokens.first().is_some()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Worker").field(&self.address()).finish()
    }
}
