//! A stream of asynchronous copies.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUstream, CUstream_flags};
use laneway_plugin_api::{Piece, Result, Span};

use crate::driver::{beside_captures, call, is_finished};
use crate::gather::{Gatherer, LONGEST};
use crate::{Event, Gpu};

/// How long to sleep before looking again at work that began at `since`: a quarter of its age, within limits.
///
/// The driver's only way to wake a sleeper is a callback, which needs a thread and stalls its stream.
pub fn nap(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(1))
}

/// A stream of the current context that does not wait for the default one. It has the highest priority, so that its
/// kernels pass the caller's blocks that have yet to start.
pub(crate) fn new_stream() -> Result<CUstream> {
    let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
    // SAFETY: the call writes only the handle. The driver clamps the priority to its range.
    unsafe { call!(cuStreamCreateWithPriority(&mut stream, flags, -100)) }.map(|()| stream)
}

/// Copies in order on one GPU. Dropping it waits for them.
#[derive(Debug)]
pub struct Copier {
    gpu: &'static Gpu,
    pub(crate) stream: CUstream,
    gatherer: Gatherer,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Copier {}

impl Copier {
    /// Opens a stream on `gpu`.
    pub fn new(gpu: &'static Gpu) -> Result<Copier> {
        gpu.enter(new_stream).map(|stream| Copier { gpu, stream, gatherer: Gatherer::new(gpu) })
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Starts copies, and returns the event of their end. After an error, none is under way.
    ///
    /// # Safety
    /// The memory stays valid until the copies end. If `may_gather`, this GPU's kernels can reach all of it.
    pub unsafe fn copy(&mut self, pieces: &[Piece], may_gather: bool) -> Result<Event> {
        // SAFETY: the caller vouches for the memory, and the stream's context is current.
        self.submit(|it| unsafe { it.start(pieces, may_gather).and_then(|()| it.record()) })
    }

    /// Starts copies, at whose end the GPU stores `value` in `flag`. After an error, none is under way.
    ///
    /// # Safety
    /// As for [`Copier::copy`], and the flag lasts as long too.
    pub unsafe fn copy_and_signal(
        &mut self,
        pieces: &[Piece],
        may_gather: bool,
        flag: &Flag,
        value: u32,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the memory and the flag, and the stream's context is current.
        self.submit(|it| unsafe {
            it.start(pieces, may_gather)?;
            call!(cuStreamWriteValue32_v2(it.stream, flag.word as u64, value, 0))
        })
    }

    /// Fails if the GPU has faulted, after which none of its copies runs any more.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the stream is live.
        is_finished("cuStreamQuery", beside_captures(|| unsafe { sys::cuStreamQuery(self.stream) })).map(drop)
    }

    /// Runs `work` with the stream's context current. If it fails, what it has started is waited for.
    pub(crate) fn submit<T>(&mut self, work: impl FnOnce(&mut Copier) -> Result<T>) -> Result<T> {
        let (gpu, stream) = (self.gpu, self.stream);
        // SAFETY: the stream is live. If the wait fails too, the context is dead and runs nothing.
        gpu.enter(|| work(self).inspect_err(|_| drop(unsafe { call!(cuStreamSynchronize(stream)) })))
    }

    /// The event of the end of the work so far.
    ///
    /// # Safety
    /// The context is current.
    pub(crate) unsafe fn record(&self) -> Result<Event> {
        // SAFETY: the stream is live, and the caller vouches for its context.
        unsafe { Event::record(self.gpu, self.stream) }
    }

    /// # Safety
    /// As for [`Copier::copy`], with the context current.
    unsafe fn start(&mut self, pieces: &[Piece], may_gather: bool) -> Result<()> {
        let is_short = |piece: &Piece| piece.length <= LONGEST;
        let kernels =
            (may_gather && pieces.iter().filter(|it| is_short(it)).nth(1).is_some()).then(|| self.gpu.copy_kernels());
        // SAFETY: the caller vouches for the memory and the context.
        unsafe {
            let alone = |it: &Piece| call!(cuMemcpyAsync(it.destination, it.source, it.length as usize, self.stream));
            match kernels.flatten() {
                None => pieces.iter().try_for_each(alone),
                Some(kernels) if pieces.iter().all(is_short) => self.gatherer.start(kernels, self.stream, pieces),
                Some(kernels) => {
                    let (short, long): (Vec<_>, Vec<_>) = pieces.iter().copied().partition(is_short);
                    long.iter().try_for_each(alone)?;
                    self.gatherer.start(kernels, self.stream, &short)
                }
            }
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and not used again.
        self.gpu
            .release(|| unsafe { call!(cuStreamSynchronize(self.stream)).and(call!(cuStreamDestroy_v2(self.stream))) });
    }
}

/// A word of host memory that any GPU can write, so that another process sees a copy end with no help from this one.
#[derive(Debug)]
pub struct Flag {
    gpu: &'static Gpu,
    word: *mut u32,
}

// SAFETY: the word is only handed to the driver.
unsafe impl Send for Flag {}

impl Flag {
    /// Pins the word's page.
    ///
    /// # Safety
    /// The word outlives the flag, and nothing else in its page is pinned.
    pub unsafe fn new(gpu: &'static Gpu, word: &AtomicU32) -> Result<Flag> {
        let word = word.as_ptr();
        // SAFETY: the caller vouches for the word.
        unsafe { gpu.pin(Span { address: word.cast(), length: size_of::<u32>() }) }?;
        Ok(Flag { gpu, word })
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        // SAFETY: `new` pinned the word.
        unsafe { self.gpu.unpin(self.word.cast()) };
    }
}
