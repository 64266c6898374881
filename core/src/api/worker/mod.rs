//! The worker.

mod closing;
mod waiting;

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use rustix::process::{Pid, getpid};

use super::buffer::sealed::Buffer;
use super::handle::Mailbox;
use super::handlers::Handlers;
use super::upcalls::Upcalls;
use super::{Endpoint, Handle, Message, Probe, Request, Sink};

use crate::engine::{Engine, Started, Tags};
use crate::memory::Data;
use crate::{Address, Context, EndpointId, Error, Result, Selector};

/// One thread's way to its peers. Nothing happens, no message arrives and no callback runs, except in a call on it.
///
/// A worker can move to another thread but not be shared; other threads post through a [`Handle`]. Dropping it gives
/// up its unfinished requests, and waits until the sends that it reported complete no longer depend on this process.
// Threads' workers often lie side by side in a vector, where they must not share a cache line.
#[repr(align(128))]
pub struct Worker {
    /// Leaked if dropping it could do harm.
    engine: ManuallyDrop<RefCell<Engine>>,
    /// Leaked with it, since it holds the buffers of requests that were let go.
    pub(super) upcalls: ManuallyDrop<RefCell<Upcalls>>,
    pub(super) handlers: Handlers,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) context: Context,
    descriptor: OnceLock<Arc<OwnedFd>>,
    /// How many tasks are in [`Worker::drive`], and whether one of them is asleep.
    pub(super) drivers: Cell<usize>,
    driver_sleeps: Cell<bool>,
    /// A step has moved since the last arm.
    was_busy: Cell<bool>,
    /// A callback or a handler is running.
    pub(super) is_in_upcall: Cell<bool>,
    /// Reports have been taken out of the engine's order, and come first.
    pub(super) has_older_reports: Cell<bool>,
    process: Pid,
}

impl Worker {
    pub(crate) fn new(context: Context) -> Result<Worker> {
        Ok(Worker {
            engine: ManuallyDrop::new(RefCell::new(Engine::new(context.clone())?)),
            upcalls: ManuallyDrop::default(),
            handlers: Handlers::default(),
            mailbox: Arc::default(),
            context,
            descriptor: OnceLock::new(),
            drivers: Cell::new(0),
            driver_sleeps: Cell::new(false),
            was_busy: Cell::new(false),
            is_in_upcall: Cell::new(false),
            has_older_reports: Cell::new(false),
            process: getpid(),
        })
    }

    /// No user code runs while this is held, except pack, unpack and log subscribers, whose panics are caught.
    #[inline(always)]
    pub(super) fn engine(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
    }

    /// Whether the caller is a pack function or a log subscriber, which the engine itself has called.
    pub(super) fn is_reentered(&self) -> bool {
        self.engine.try_borrow_mut().is_err()
    }

    /// Starts an operation on a buffer.
    #[inline(always)]
    pub(super) fn start<B: Buffer>(
        &self,
        mut buffer: B,
        is_input: bool,
        post: impl FnOnce(&mut Engine, Data) -> Started,
    ) -> Request<'_, B> {
        let is_ours = self.scope_of(&buffer).is_ok();
        let (started, length, buffer) = match buffer.flat().filter(|_| is_ours) {
            Some(data) => (post(&mut self.engine(), data), data.length, buffer),
            None => self.start_any(buffer, post),
        };
        Request::new(self, started, length, is_input, buffer)
    }

    /// Starts an operation that sends to a peer or accesses its memory. Its failure is never lost, even if it is dropped.
    #[inline(always)]
    pub(super) fn start_on<B: Buffer>(
        &self,
        (endpoint, is_access): (EndpointId, bool),
        buffer: B,
        is_input: bool,
        post: impl FnOnce(&mut Engine, Data) -> Started,
    ) -> Request<'_, B> {
        let request = self.start(buffer, is_input, post);
        if let Some(key) = request.key() {
            self.engine().attribute(key, endpoint.connection, is_access);
        }
        request
    }

    #[inline(never)]
    fn start_any<B: Buffer>(
        &self,
        mut buffer: B,
        post: impl FnOnce(&mut Engine, Data) -> Started,
    ) -> (Started, usize, B) {
        let described = self.scope_of(&buffer).and_then(|_| buffer.describe_after());
        let mut engine = self.engine();
        match described {
            Ok((data, work)) => (engine.post_on(data, work, post), data.length, buffer),
            Err(error) => (engine.refuse(error), 0, buffer),
        }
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

    #[cfg(feature = "simulation")]
    pub(crate) fn held(&self) -> u64 {
        self.engine().held()
    }

    /// The context that made it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What a peer needs to connect to this worker.
    pub fn address(&self) -> Address {
        Address(self.engine().contact().clone())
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
        let tags = tags.into();
        self.start(
            buffer,
            true,
            #[inline(always)]
            |engine, sink| Started::from(engine.receive(Tags::Caller, tags, None, sink)),
        )
    }

    /// Looks at the message that a receive would match now, if one has arrived.
    pub fn probe(&self, tags: impl Into<Selector>) -> Option<Probe> {
        let tags = tags.into();
        self.engine().probe(tags, None).map(Probe::of)
    }

    /// Takes the message that a receive would match now, so that nothing else can.
    pub fn claim(&self, tags: impl Into<Selector>) -> Option<Message<'_>> {
        self.claim_from(tags.into(), None)
    }

    pub(super) fn claim_from(&self, tags: Selector, from: Option<EndpointId>) -> Option<Message<'_>> {
        let arrival = self.engine().claim(tags, from)?;
        self.disturb();
        Some(Message::new(self, Box::new(arrival)))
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
        self.start((), false, |engine, _| engine.flush_all())
    }

    /// A handle through which other threads post to this worker.
    pub fn handle(&self) -> Handle {
        Handle(self.mailbox.clone())
    }

    /// Polls once, runs the handlers and callbacks that are due, and says whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        self.step(Engine::has_calls, || self.run_upcalls())
    }

    /// The same for a runtime that dispatches by itself: every active message goes to `handler`, whatever its id.
    #[inline]
    pub fn progress_with<'w>(&'w self, handler: impl FnMut(Message<'w>)) -> bool {
        self.step(Engine::has_calls, || self.run_upcalls_with(handler))
    }

    #[inline(always)]
    pub(super) fn step(&self, must_run: impl FnOnce(&Engine) -> bool, run_upcalls: impl FnOnce()) -> bool {
        let mut engine = self.engine();
        let moved = engine.progress();
        let (has_upcalls, has_mail) = (engine.upcalls() > 0, self.mailbox.has_mail() | self.handlers.has_ready());
        let must_run = has_mail || (has_upcalls && must_run(&engine));
        drop(engine);
        if must_run {
            run_upcalls();
        }
        self.disturb();
        if moved {
            self.was_busy.set(true);
        }
        moved | has_upcalls | has_mail | self.has_older_reports.get()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Worker").field(&self.address()).finish()
    }
}
