//! Laneway's own streams.

use std::ptr;
use std::time::{Duration, Instant};

use laneway_plugin_api::Result;

use crate::api::{NON_BLOCKING_STREAM, Object};
use crate::{Event, Gpu};

/// How long to sleep before looking again at work that began at `since`: a quarter of its age, within limits.
///
/// The driver's only way to wake a sleeper is a callback, which needs a thread and stalls its stream.
pub fn nap(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(1))
}

/// A stream that does not wait for the default one. Dropping it may wait for its work, or let that go on.
#[derive(Debug)]
pub(crate) struct Stream {
    pub gpu: &'static Gpu,
    raw: Object,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    /// It has the highest priority, so that its kernels pass the caller's blocks that have yet to start.
    pub fn new(gpu: &'static Gpu) -> Result<Stream> {
        Stream::with_priority(gpu, -100)
    }

    pub fn with_priority(gpu: &'static Gpu, priority: i32) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes only the handle. The driver clamps the priority to its range.
        gpu.enter(|| unsafe { gpu.api().create_stream(&mut raw, NON_BLOCKING_STREAM, priority) }.check())?;
        Ok(Stream { gpu, raw })
    }

    pub fn raw(&self) -> Object {
        self.raw
    }

    /// The event of the end of the work so far. It fails unless the GPU's context is current.
    pub fn record(&self) -> Result<Event> {
        // SAFETY: the stream is live.
        unsafe { Event::record(self.gpu, self.raw) }
    }

    /// Makes its later work wait for an event.
    ///
    /// # Safety
    /// The event is live, and the GPU's context is current.
    pub unsafe fn wait_for(&self, event: Object) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the rest.
        unsafe { self.gpu.api().wait_for_event(self.raw, event, 0) }.check()
    }

    /// Whether all its work has finished. After an error none of it runs any more.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.gpu.driver().beside_captures(|| unsafe { self.gpu.api().query_stream(self.raw) }).is_finished()
    }

    /// Blocks until none of its work runs. If the wait fails, the context is dead and runs nothing.
    pub fn wait(&self) {
        // SAFETY: the stream is live.
        self.gpu.release(|| unsafe { self.gpu.api().wait_for_stream(self.raw).check() });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and not used again.
        self.gpu.release(|| unsafe { self.gpu.api().destroy_stream(self.raw).check() });
    }
}
