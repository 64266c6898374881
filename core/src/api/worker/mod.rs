//! The worker.

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::process::{Pid, getpid};

use super::buffer::sealed::Buffer;
use super::handle::Mailbox;
use super::handlers::Handlers;
use super::upcalls::Upcalls;
use super::{Endpoint, Handle, Message, Probe, Request, Sink};
use crate::clock::{self, MICROSECOND, MILLISECOND, Time};
use crate::engine::{Engine, Sleeper, Started, Tags};
use crate::memory::Data;
use crate::{Address, Context, EndpointId, Error, Result, Selector};

/// How long a wait spins before it sleeps: a few times what sleeping and waking cost.
const SPIN: Time = 200 * MICROSECOND;
/// How long arming looks for an answer just after traffic: about what it takes to wake a peer.
const LINGER: Time = 40 * MICROSECOND;

/// The least time that links get to end by force, since a worker whose links have not must be leaked.
const ABORT: Duration = Duration::from_secs(1);

/// One thread's way to its peers. Nothing happens, no message arrives and no callback runs, except in a call on it.
///
/// A worker can move to another thread but not be shared; other threads post through a [`Handle`]. Dropping it gives
/// up its unfinished requests, and waits until the sends that it reported complete no longer depend on this process.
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
        let id = self.engine().connect(&address.0)?;
        self.disturb();
        Ok(self.endpoint(id))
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
        self.step(|| self.run_upcalls())
    }

    /// The same for a runtime that dispatches by itself: every active message goes to `handler`, whatever its id.
    #[inline]
    pub fn progress_with<'w>(&'w self, handler: impl FnMut(Message<'w>)) -> bool {
        self.step(|| self.run_upcalls_with(handler))
    }

    #[inline(always)]
    fn step(&self, run_upcalls: impl FnOnce()) -> bool {
        let mut engine = self.engine();
        let moved = engine.progress() || engine.has_reports();
        let has_upcalls = engine.upcalls() > 0 || self.mailbox.has_mail();
        drop(engine);
        if has_upcalls {
            run_upcalls();
        }
        self.disturb();
        if moved {
            self.was_busy.set(true);
        }
        moved | has_upcalls
    }

    /// Makes progress until anything happens, spinning briefly and then sleeping. False means that `limit` passed.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        self.progress_until(limit.map_or(clock::NEVER, clock::after), |moved| moved)
    }

    /// Makes progress until `is_over`, which is told whether the last step moved, or until `deadline`.
    #[inline]
    pub(super) fn progress_until(&self, deadline: Time, is_over: impl FnMut(bool) -> bool) -> bool {
        self.step_until(deadline, || self.progress(), || self.arm_now(), is_over)
    }

    /// The same, running no user code.
    pub(super) fn progress_quietly_until(&self, deadline: Time, mut is_over: impl FnMut() -> bool) {
        if !is_over() {
            self.step_until(deadline, || self.engine().progress(), || self.engine().arm(), |_| is_over());
            self.disturb();
        }
    }

    #[inline]
    fn step_until(
        &self,
        deadline: Time,
        step: impl Fn() -> bool,
        arm: impl Fn() -> Result<bool>,
        mut is_over: impl FnMut(bool) -> bool,
    ) -> bool {
        // Reading the clock costs several empty polls.
        const POLLS_PER_READING: u32 = 64;
        let mut quiet_since = None;
        loop {
            for _ in 0..POLLS_PER_READING {
                let moved = step();
                if is_over(moved) {
                    return true;
                }
                quiet_since = quiet_since.filter(|_| !moved);
            }
            let now = clock::now();
            if now >= deadline {
                return false;
            }
            if now - *quiet_since.get_or_insert(now) >= SPIN {
                match arm().and_then(|is_armed| Ok(is_armed.then_some(self.shared_descriptor()?))) {
                    Ok(Some(descriptor)) => Sleeper::sleep(descriptor, deadline),
                    Ok(None) => quiet_since = None,
                    // With no descriptor to be had, napping is the next best thing.
                    Err(_) => std::thread::sleep(Duration::from_nanos(MILLISECOND)),
                }
            }
        }
    }

    fn shared_descriptor(&self) -> Result<&OwnedFd> {
        if let Some(descriptor) = self.descriptor.get() {
            return Ok(descriptor);
        }
        let mut engine = self.engine();
        let sleeper = engine.sleeper()?;
        self.mailbox.install_bell(sleeper.bell.clone());
        Ok(self.descriptor.get_or_init(|| sleeper.epoll.clone()))
    }

    /// The descriptor to sleep on after [`Worker::arm`]: wait until it is readable, and never read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.shared_descriptor().map(AsFd::as_fd)
    }

    /// Prepares to sleep on the [descriptor](Worker::descriptor). False means that there is work: make progress first.
    ///
    /// After true, the descriptor turns readable for whatever needs [`Worker::progress`], so long as nothing else is
    /// called on the worker in between.
    ///
    /// Just after traffic, this first polls for up to 40 µs, so that two peers in a quick exchange need not wake each other.
    pub fn arm(&self) -> Result<bool> {
        if self.was_busy.replace(false) && self.linger() {
            return Ok(false);
        }
        self.arm_now()
    }

    fn linger(&self) -> bool {
        let ends = clock::now() + LINGER;
        while !self.mailbox.has_mail() && clock::now() < ends {
            if (0..8).any(|_| self.engine().progress()) {
                // The next step reports it, for a caller that looks at its requests only then.
                self.mailbox.knock();
                self.was_busy.set(true);
                return true;
            }
        }
        false
    }

    fn arm_now(&self) -> Result<bool> {
        self.shared_descriptor()?;
        let mut engine = self.engine();
        Ok(engine.arm()? && engine.upcalls() == 0 && !engine.has_reports() && self.mailbox.arm())
    }

    /// Makes progress for the tasks that await this worker's requests, so that they and it can sleep.
    ///
    /// `readable` waits, in the executor's own way, until the [descriptor](Worker::descriptor) is readable.
    /// This returns only if that fails. Drop it to stop.
    pub async fn drive(&self, mut readable: impl AsyncFnMut() -> std::io::Result<()>) -> Error {
        struct Driving<'w>(&'w Worker);

        impl Drop for Driving<'_> {
            fn drop(&mut self) {
                self.0.drivers.set(self.0.drivers.get() - 1);
                self.0.driver_sleeps.set(false);
                self.0.wake_tasks();
            }
        }

        self.drivers.set(self.drivers.get() + 1);
        let _driving = Driving(self);
        loop {
            self.driver_sleeps.set(false);
            let slept = match if self.progress() { Ok(false) } else { self.arm_now() } {
                Ok(true) => {
                    self.driver_sleeps.set(true);
                    readable().await.map_err(|cause| Error::system("wait for the worker's descriptor", cause))
                }
                Ok(false) => {
                    yield_now().await;
                    Ok(())
                }
                Err(error) => Err(error),
            };
            if let Err(error) = slept {
                return error;
            }
        }
    }

    /// Wakes a sleeping driver, since another task has changed what it was armed for.
    #[inline(always)]
    pub(super) fn disturb(&self) {
        if self.driver_sleeps.get() {
            self.driver_sleeps.set(false);
            self.mailbox.ring();
        }
    }

    /// Waits for the operations under way, such as detached sends, and then ends as dropping does.
    ///
    /// Both steps together take at most the setting `close_timeout`; past that, this fails with [`Error::TimedOut`].
    pub fn close(self) -> Result<()> {
        let deadline = clock::after(self.context.settings().close_timeout());
        let is_idle = !self.is_own() || self.progress_until(deadline, |_| !self.engine().has_work());
        if self.leave(deadline) && is_idle { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Whether this is the process that made it, and not a forked child.
    pub(super) fn is_own(&self) -> bool {
        self.process == getpid()
    }

    /// Ends every link, and says whether all that they took was delivered by `deadline`.
    fn leave(&self, deadline: Time) -> bool {
        if !self.is_own() || self.engine().is_leaving() {
            return true;
        }
        self.mailbox.close();
        self.engine().leave();
        let is_quiet = |_| self.engine().is_quiet();
        let has_delivered = self.progress_until(deadline, is_quiet);
        if !has_delivered {
            log!(warn, "a worker closed before its peers had taken all that it sent; `close_timeout` sets the wait");
            self.engine().abort_links();
            self.progress_until(clock::after(self.context.settings().close_timeout().max(ABORT)), is_quiet);
        }
        // A callback that posts again, whatever its outcome, must not keep the worker alive.
        self.run_upcalls();
        has_delivered
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.leave(clock::after(self.context.settings().close_timeout()));
        // A forked child must leave its parent's links alone, and a peer that is stopped in mid-copy its buffers.
        if self.is_own() && self.engine().is_quiet() {
            // SAFETY: this is the last use of both.
            unsafe {
                ManuallyDrop::drop(&mut self.engine);
                ManuallyDrop::drop(&mut self.upcalls);
            }
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Worker").field(&self.address()).finish()
    }
}

/// Lets the executor's other tasks run.
async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return std::task::Poll::Ready(());
        }
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}
