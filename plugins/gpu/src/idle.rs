//! Finding a moment at which a context runs nothing.
//!
//! Loading a module, setting a context's flags and closing a mapping wait for all its kernels, and hold up its copies
//! meanwhile, on any thread. If a kernel waits for a message, that is a deadlock. So they are done only while it is idle.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use laneway_plugin_api::system::with_signals_blocked;
use laneway_plugin_api::{Code, Result};

use crate::api::{NOT_READY, NOT_SUPPORTED, Object, UNTIMED_EVENT};
use crate::{Driver, nap};

/// How long a test waits for the context's work to end, and how long after a failed one the next may come.
const PATIENCE: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_secs(1);
const MAX_CONTEXTS: usize = 256;

/// What is known of the current context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    /// It has failed so many tests in a row. The work that failed each, but the last, has ended since.
    Busy(u32),
}

/// The contexts that have failed their last tests, by id: the work that failed it, when, and how many in a row.
pub(crate) struct Failures(Mutex<BTreeMap<u64, (Barrier, Instant, u32)>>);

impl Failures {
    pub const fn new() -> Failures {
        Failures(Mutex::new(BTreeMap::new()))
    }
}

impl Driver {
    /// Whether the current context runs nothing. The test spoils a graph that is being captured there.
    pub fn is_idle(self) -> bool {
        self.activity() == Ok(Activity::Idle)
    }

    /// Tests the current context, unless it failed a test a moment ago, or still runs the work that failed it.
    ///
    /// A test spoils a graph that is being captured in that context, and the driver cannot be asked whether one is.
    pub(crate) fn activity(self) -> Result<Activity> {
        let context = self.vendor().context_id()?;
        let mut failed = self.0.failures.0.lock().unwrap_or_else(PoisonError::into_inner);
        let failures = match failed.get(&context) {
            Some((barrier, when, count)) if when.elapsed() < PAUSE || !barrier.has_passed() => {
                return Ok(Activity::Busy(*count));
            }
            _ => failed.remove(&context).map_or(0, |(_, _, count)| count),
        };
        let barrier = Barrier::new(self)?;
        if wait_until(PATIENCE, || barrier.has_passed()) {
            return Ok(Activity::Idle);
        }
        if failed.len() == MAX_CONTEXTS {
            // The oldest has most likely been destroyed, and its event with it.
            mem::forget(failed.pop_first());
        }
        failed.insert(context, (barrier, Instant::now(), failures.saturating_add(1)));
        Ok(Activity::Busy(failures.saturating_add(1)))
    }
}

/// Blocks until a condition holds, and says whether it came to.
pub fn wait_until(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() >= limit {
            return false;
        }
        thread::sleep(nap(start));
    }
    true
}

/// The end of the work so far on all streams of a context. It is used only while that is current.
enum Barrier {
    Event(Driver, Object),
    /// In HIP, and before CUDA 12.5, there is only a call that blocks.
    Thread(JoinHandle<Result<()>>),
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Barrier {}

impl Barrier {
    fn new(driver: Driver) -> Result<Barrier> {
        let (api, mut event) = (driver.api(), ptr::null_mut());
        let context = driver.vendor().current()?.ok_or_else(|| Code::Failed.because("no context is current"))?;
        if api.record_context.exists() {
            // SAFETY: the first call writes only the event, which is new.
            let (barrier, reply) = unsafe {
                api.create_event(&mut event, UNTIMED_EVENT).check()?;
                (Barrier::Event(driver, event), api.record_context(context, event))
            };
            if reply.status != NOT_SUPPORTED {
                return reply.check().map(|()| barrier);
            }
        }
        // SAFETY: the context was current a moment ago, and its destruction waits for the same work as this.
        let wait = move || unsafe { driver.within(context, || api.wait_for_context().check()) };
        let thread = with_signals_blocked(|| thread::Builder::new().name("laneway-gpu".into()).spawn(wait));
        thread.map(Barrier::Thread).map_err(|cause| Code::Exhausted.while_doing("start a thread", cause))
    }

    /// A context that has faulted runs nothing.
    fn has_passed(&self) -> bool {
        match self {
            // SAFETY: the event's context is current, so it is live.
            Barrier::Event(driver, event) => unsafe { driver.api().query_event(*event) }.status != NOT_READY,
            Barrier::Thread(thread) => thread.is_finished(),
        }
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        if let Barrier::Event(driver, event) = *self {
            // SAFETY: the event's context is current, and it is not used again.
            unsafe { driver.api().destroy_event(event) };
        }
    }
}
