//! Waiting for a worker: by spinning, on its descriptor, or in an executor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use super::Worker;
use crate::clock::{self, MICROSECOND, MILLISECOND, Time};
use crate::transport::Sleeper;
use crate::{Error, Result};

/// How long a wait spins before it sleeps: a few times what sleeping and waking cost.
const SPIN: Time = 200 * MICROSECOND;
/// How long arming looks for an answer just after traffic: about what it takes to wake a peer.
const LINGER: Time = 40 * MICROSECOND;

impl Worker {
    /// Makes progress until anything happens, spinning briefly and then sleeping. False means that `limit` passed.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        self.progress_until(limit.map_or(clock::NEVER, clock::after), |moved| moved)
    }

    /// Makes progress until `is_over`, which is told whether the last step moved, or until `deadline`.
    #[inline]
    pub(in crate::api) fn progress_until(&self, deadline: Time, is_over: impl FnMut(bool) -> bool) -> bool {
        self.step_until(deadline, || self.progress(), || self.arm_now(), is_over)
    }

    /// The same, running no user code.
    pub(in crate::api) fn progress_quietly_until(&self, deadline: Time, mut is_over: impl FnMut() -> bool) {
        if !is_over() {
            self.step_until(deadline, || self.core().progress(), || self.core().arm(), |_| is_over());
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
        let mut core = self.core();
        let sleeper = core.ports().sleeper()?;
        let (doorbell, epoll) = (sleeper.doorbell.clone(), sleeper.epoll.clone());
        core.inspector.set_doorbell(doorbell.0.as_fd());
        self.commands.install_doorbell(doorbell);
        Ok(self.descriptor.get_or_init(|| epoll))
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
        self.arm_unless(|| false)
    }

    /// The same, but it answers false as soon as the worker `is_wanted` for something else.
    #[doc(hidden)]
    pub fn arm_unless(&self, is_wanted: impl Fn() -> bool) -> Result<bool> {
        if (self.was_busy.replace(false) && self.linger(&is_wanted)) || is_wanted() {
            return Ok(false);
        }
        self.arm_now()
    }

    fn linger(&self, is_wanted: impl Fn() -> bool) -> bool {
        let ends = clock::now() + LINGER;
        while !self.commands.has_work() && !is_wanted() && clock::now() < ends {
            if (0..8).any(|_| self.core().progress()) {
                // The next step reports it, for a caller that looks at its requests only then.
                self.commands.signal();
                self.was_busy.set(true);
                return true;
            }
        }
        false
    }

    fn arm_now(&self) -> Result<bool> {
        self.shared_descriptor()?;
        let is_idle = || self.requests.upcalls() == 0 && self.tokens.first().is_none();
        Ok(self.core().arm()? && is_idle() && self.commands.arm())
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
                // Another driver may be asleep, and has to arm again for the flag to be true of it.
                if self.0.drivers.get() > 0 {
                    self.0.commands.ring();
                }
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
    pub(in crate::api) fn wake_driver(&self) {
        if self.driver_sleeps.get() {
            self.driver_sleeps.set(false);
            self.commands.ring();
        }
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
