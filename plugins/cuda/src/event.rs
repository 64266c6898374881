//! Points in a stream's work, to poll for.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstreamCaptureStatus};
use laneway_plugin_api::{Code, Result};

use crate::driver::{beside_captures, call, is_finished};
use crate::gpu::within;
use crate::stream::Stream;
use crate::{Gpu, api};

const NO_CAPTURE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

/// Happens once certain work on a GPU has finished.
#[derive(Debug)]
pub struct Event {
    /// Lends its context for destroying the event, which may belong to another.
    gpu: &'static Gpu,
    event: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    /// Follows the work so far on a stream of the caller's. The default streams are those of the thread's context,
    /// or of `gpu` if it has none.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`.
    pub unsafe fn after_stream(gpu: &'static Gpu, stream: u64) -> Result<Event> {
        let (stream, mut current) = (ptr::with_exposed_provenance_mut(stream as usize), ptr::null_mut());
        // SAFETY: the caller vouches for the stream, which keeps its context live.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            within(if current.is_null() { gpu.context() } else { current }, || {
                let (mut owner, mut capture) = (ptr::null_mut(), NO_CAPTURE);
                // An event recorded there would be part of the graph, and asking after it would spoil that.
                call!(cuStreamIsCapturing(stream, &mut capture))?;
                if capture != NO_CAPTURE {
                    return Err(Code::Invalid.because("the stream is being captured; post after the graph's launch"));
                }
                call!(cuStreamGetCtx(stream, &mut owner))?;
                within(owner, || Event::record(gpu, stream))
            })
        }
    }

    /// Follows the work before an event of the caller's, which may then be recorded again or destroyed.
    ///
    /// # Safety
    /// `event` is a live `CUevent`.
    pub unsafe fn after_event(gpu: &'static Gpu, event: u64) -> Result<Event> {
        let stream = Stream::new(gpu)?;
        // SAFETY: the caller vouches for the event.
        gpu.enter(|| unsafe {
            call!(cuStreamWaitEvent(stream.raw(), ptr::with_exposed_provenance_mut(event as usize), 0))?;
            stream.record()
        })
    }

    /// # Safety
    /// The stream is live, and its context is current.
    pub(crate) unsafe fn record(gpu: &'static Gpu, stream: CUstream) -> Result<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: the event is new, and the caller vouches for the stream.
        unsafe {
            call!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let made = Event { gpu, event };
            call!(cuEventRecord(event, stream)).map(|()| made)
        }
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.event
    }

    /// Whether the work has finished. After an error none of it runs any more.
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        is_finished("cuEventQuery", beside_captures(|| unsafe { api::cuEventQuery(self.event) }))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and not used again.
        self.gpu.release(|| unsafe { call!(cuEventDestroy_v2(self.event)) });
    }
}
