//! Finding a moment at which a context runs nothing.
//!
//! Loading a module, setting a context's flags and closing a mapping wait for all its kernels, and hold up its copies
//! meanwhile, on any thread. If a kernel waits for a message, that is a deadlock. So they are done only while it is idle.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use cudarc::driver::sys::{CUevent, CUevent_flags};
use laneway_plugin_api::{Code, Result};

use crate::api::{self, NOT_READY, NOT_SUPPORTED};
use crate::driver::{call, check};
use crate::gpu::{context_id, within};
use crate::nap;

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

/// Tests the current context, unless it failed a test a moment ago, or still runs the work that failed it.
///
/// A test spoils a graph that is being captured in that context, and the driver cannot be asked whether one is.
pub(crate) fn activity() -> Result<Activity> {
    static FAILED: Mutex<BTreeMap<u64, (Barrier, Instant, u32)>> = Mutex::new(BTreeMap::new());
    let (context, mut failed) = (context_id()?, FAILED.lock().unwrap_or_else(PoisonError::into_inner));
    let failures = match failed.get(&context) {
        Some((barrier, when, count)) if when.elapsed() < PAUSE || !barrier.has_passed() => {
            return Ok(Activity::Busy(*count));
        }
        _ => failed.remove(&context).map_or(0, |(_, _, count)| count),
    };
    let barrier = Barrier::new()?;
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

/// Blocks until a condition holds, and says whether it came to.
pub(crate) fn wait_until(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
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
    Event(CUevent),
    /// Before CUDA 12.5 there is only a call that blocks.
    Thread(JoinHandle<Result<()>>),
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Barrier {}

impl Barrier {
    fn new() -> Result<Barrier> {
        let (mut context, mut event) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call writes only its variable, and the event is new.
        let (barrier, status) = unsafe {
            call!(cuCtxGetCurrent(&mut context))?;
            call!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            (Barrier::Event(event), api::cuCtxRecordEvent(context, event))
        };
        if status != NOT_SUPPORTED {
            return check("cuCtxRecordEvent", status).map(|()| barrier);
        }
        let context = context.expose_provenance();
        // SAFETY: the context was current a moment ago, and its destruction waits for the same work as this.
        let wait = move || unsafe { within(ptr::with_exposed_provenance_mut(context), || call!(cuCtxSynchronize())) };
        let thread = thread::Builder::new().name("laneway-cuda".into()).spawn(wait);
        thread.map(Barrier::Thread).map_err(|cause| Code::Exhausted.while_doing("start a thread", cause))
    }

    /// A context that has faulted runs nothing.
    fn has_passed(&self) -> bool {
        match self {
            // SAFETY: the event's context is current, so it is live.
            Barrier::Event(event) => (unsafe { api::cuEventQuery(*event) }) != NOT_READY,
            Barrier::Thread(thread) => thread.is_finished(),
        }
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        if let Barrier::Event(event) = *self {
            // SAFETY: the event's context is current, and it is not used again.
            unsafe { api::cuEventDestroy_v2(event) };
        }
    }
}
