//! A stream of asynchronous copies.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUstream, CUstream_flags};
use laneway_plugin_api::{Piece, Result};

use crate::driver::{call, is_finished};
use crate::kernel::Kernel;
use crate::{Event, Gpu};

/// The kernel's one parameter: the source, destination and length of each piece.
type List = [[u64; 3]; PIECES_PER_LAUNCH];
const PIECES_PER_LAUNCH: usize = 170;
/// A longer piece is worth a call of its own.
const LONGEST_GATHERED: u64 = 1 << 20;
const BYTES_PER_BLOCK: u64 = 16 << 10;

/// How long to sleep before looking again at work that began at `since`: a quarter of its age, within limits.
///
/// The driver's only way to wake a sleeper is a callback, which needs a thread and stalls its stream.
pub fn nap(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(1))
}

/// A stream of the current context that does not wait for the default one.
pub(crate) fn new_stream() -> Result<CUstream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the call writes only the handle.
    unsafe { call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }.map(|()| stream)
}

/// Copies in order on one GPU. Dropping it waits for them.
#[derive(Debug)]
pub struct Copier {
    gpu: &'static Gpu,
    stream: CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Copier {}

impl Copier {
    /// Opens a stream on `gpu`.
    pub fn new(gpu: &'static Gpu) -> Result<Copier> {
        gpu.enter(new_stream).map(|stream| Copier { gpu, stream })
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Starts copies, and returns the event of their end. After an error, none is under way.
    ///
    /// # Safety
    /// The memory stays valid until the copies end. If `may_gather`, this GPU's kernels can reach all of it.
    pub unsafe fn copy(&self, pieces: &[Piece], may_gather: bool) -> Result<Event> {
        // SAFETY: the caller vouches for the memory, and the stream's context is current.
        self.submit(|stream| unsafe { self.start(pieces, may_gather).and_then(|()| Event::record(self.gpu, stream)) })
    }

    /// Starts copies, at whose end the GPU stores `value` in `flag`. After an error, none is under way.
    ///
    /// # Safety
    /// As for [`Copier::copy`], and the flag lasts as long too.
    pub unsafe fn copy_and_signal(&self, pieces: &[Piece], may_gather: bool, flag: &Flag, value: u32) -> Result<()> {
        let mut address = 0;
        // SAFETY: the caller vouches for the memory and the flag, and the stream's context is current.
        self.submit(|stream| unsafe {
            call!(cuMemHostGetDevicePointer_v2(&mut address, flag.word.cast(), 0))?;
            self.start(pieces, may_gather)?;
            call!(cuStreamWriteValue32_v2(stream, address, value, 0))
        })
    }

    /// Fails if the GPU has faulted, after which none of its copies runs any more.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the stream is live.
        is_finished("cuStreamQuery", unsafe { sys::cuStreamQuery(self.stream) }).map(drop)
    }

    /// Runs `work` on the stream with its context current. If it fails, what it has started is waited for.
    pub(crate) fn submit<T>(&self, work: impl FnOnce(CUstream) -> Result<T>) -> Result<T> {
        // SAFETY: the stream is live. If the wait fails too, the context is dead and runs nothing.
        self.gpu.enter(|| work(self.stream).inspect_err(|_| drop(unsafe { call!(cuStreamSynchronize(self.stream)) })))
    }

    /// # Safety
    /// As for [`Copier::copy`], with the context current.
    unsafe fn start(&self, pieces: &[Piece], may_gather: bool) -> Result<()> {
        let (mut short, mut singles): (Vec<&Piece>, Vec<&Piece>) =
            pieces.iter().partition(|piece| may_gather && piece.length <= LONGEST_GATHERED);
        match (short.len() > 1).then(|| self.gpu.copy_kernel()).flatten() {
            // SAFETY: the caller vouches for the memory.
            Some(kernel) => short.chunks(PIECES_PER_LAUNCH).try_for_each(|it| unsafe { self.launch(kernel, it) })?,
            None => singles.append(&mut short),
        }
        // SAFETY: as above.
        singles.iter().try_for_each(|piece| unsafe {
            call!(cuMemcpyAsync(piece.destination, piece.source, piece.length as usize, self.stream))
        })
    }

    /// # Safety
    /// As for [`Copier::start`].
    unsafe fn launch(&self, kernel: Kernel, pieces: &[&Piece]) -> Result<()> {
        let mut list: List = [[0; 3]; PIECES_PER_LAUNCH];
        for (entry, piece) in list.iter_mut().zip(pieces) {
            *entry = [piece.source, piece.destination, piece.length];
        }
        let longest = pieces.iter().map(|piece| piece.length).fold(1, u64::max);
        // SAFETY: the list is the kernel's parameter, and the caller vouches for the memory.
        unsafe { kernel.launch((pieces.len() as u32, longest.div_ceil(BYTES_PER_BLOCK) as u32), self.stream, &list) }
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
        let (word, flags) = (word.as_ptr(), sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the caller vouches for the word.
        gpu.enter(|| unsafe { call!(cuMemHostRegister_v2(word.cast(), size_of::<u32>(), flags)) })?;
        Ok(Flag { gpu, word })
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        // SAFETY: `new` registered the word.
        self.gpu.release(|| unsafe { call!(cuMemHostUnregister(self.word.cast())) });
    }
}
