//! Laneway's own streams.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUstream, CUstream_flags};
use laneway_plugin_api::Result;

use crate::driver::{beside_captures, call, is_finished};
use crate::{Event, Gpu, api};

/// How long to sleep before looking again at work that began at `since`: a quarter of its age, within limits.
///
/// The driver's only way to wake a sleeper is a callback, which needs a thread and stalls its stream.
pub fn nap(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(1))
}

/// A stream that does not wait for the default one. It has the highest priority, so that its kernels pass the caller's
/// blocks that have yet to start. Its work goes on after it is dropped.
#[derive(Debug)]
pub(crate) struct Stream {
    pub gpu: &'static Gpu,
    raw: CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Stream> {
        let (mut raw, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the call writes only the handle. The driver clamps the priority to its range.
        gpu.enter(|| unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, -100)) })?;
        Ok(Stream { gpu, raw })
    }

    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// The event of the end of the work so far. It fails unless the GPU's context is current.
    pub fn record(&self) -> Result<Event> {
        // SAFETY: the stream is live.
        unsafe { Event::record(self.gpu, self.raw) }
    }

    /// Whether all its work has finished. After an error none of it runs any more.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        is_finished("cuStreamQuery", beside_captures(|| unsafe { api::cuStreamQuery(self.raw) }))
    }

    /// Blocks until none of its work runs. If the wait fails, the context is dead and runs nothing.
    pub fn wait(&self) {
        // SAFETY: the stream is live.
        self.gpu.release(|| unsafe { call!(cuStreamSynchronize(self.raw)) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and not used again.
        self.gpu.release(|| unsafe { call!(cuStreamDestroy_v2(self.raw)) });
    }
}
