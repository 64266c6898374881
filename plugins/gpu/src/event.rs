//! Points in a stream's work, to poll for.

use std::ptr;

use laneway_plugin_api::{Code, Result};

use crate::Gpu;
use crate::api::{NO_CAPTURE, Object, UNTIMED_EVENT};
use crate::stream::Stream;

/// Happens once certain work on a GPU has finished.
#[derive(Debug)]
pub struct Event {
    /// Lends its context for destroying the event, which may belong to another.
    gpu: &'static Gpu,
    event: Object,
    /// A stream that was made for it. HIP would wait for that to end before destroying it.
    stream: Option<Stream>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    /// Follows the work so far on a stream of the caller's. The default streams are those of the thread's context,
    /// or of `gpu` if it has none.
    ///
    /// # Safety
    /// `stream` is a live stream of the GPU's vendor.
    pub unsafe fn after_stream(gpu: &'static Gpu, stream: u64) -> Result<Event> {
        let (stream, driver) = (ptr::with_exposed_provenance_mut(stream as usize), gpu.driver());
        // SAFETY: the caller vouches for the stream, which keeps its context live.
        unsafe {
            driver.within(driver.vendor().current()?.unwrap_or(gpu.context()), || {
                let mut capture = NO_CAPTURE;
                // An event recorded there would be part of the graph, and asking after it would spoil that.
                gpu.api().capture_status(stream, &mut capture).check()?;
                if capture != NO_CAPTURE {
                    return Err(Code::Invalid.because("the stream is being captured; post after the graph's launch"));
                }
                driver.within(driver.vendor().context_of(stream)?, || Event::record(gpu, stream))
            })
        }
    }

    /// Follows the work before an event of the caller's, which may then be recorded again or destroyed.
    ///
    /// # Safety
    /// `event` is a live event of the GPU's vendor.
    pub unsafe fn after_event(gpu: &'static Gpu, event: u64) -> Result<Event> {
        let stream = Stream::with_priority(gpu, gpu.driver().profile().waiting_priority)?;
        // SAFETY: the caller vouches for the event.
        let wait = || unsafe { stream.wait_for(ptr::with_exposed_provenance_mut(event as usize)) };
        let mut end = gpu.enter(|| wait().and_then(|()| stream.record()))?;
        end.stream = Some(stream);
        Ok(end)
    }

    /// # Safety
    /// The stream is live, and its context is current.
    pub(crate) unsafe fn record(gpu: &'static Gpu, stream: Object) -> Result<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: the event is new, and the caller vouches for the stream.
        unsafe {
            gpu.api().create_event(&mut event, UNTIMED_EVENT).check()?;
            let made = Event { gpu, event, stream: None };
            gpu.api().record_event(event, stream).check().map(|()| made)
        }
    }

    pub(crate) fn raw(&self) -> Object {
        self.event
    }

    /// Whether the work has finished. After an error none of it runs any more.
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.gpu.driver().beside_captures(|| unsafe { self.gpu.api().query_event(self.event) }).is_finished()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and not used again.
        self.gpu.release(|| unsafe { self.gpu.api().destroy_event(self.event).check() });
    }
}
