//! Batches of copies, which never depend on a kernel starting.
//!
//! A kernel is the fast way to copy many pieces, or within a GPU, but a full GPU cannot start one. So the copy engines
//! serve until the kernels are loaded, and take over a batch whose kernel is overdue, once that has been revoked.
//! Where a vendor's streams need room on the GPU for that too, the kernel is left to start when it can.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use laneway_plugin_api::{Piece, Result, Span};

use crate::engines::Engines;
use crate::gather::{Gatherer, LONGEST, Sizes};
use crate::{Event, Gpu};

/// A kernel is overdue after this, which is longer than another process's turn on the GPU, and then the time that the
/// copy engines would have taken.
const PATIENCE: Duration = Duration::from_millis(5);
const NANOSECONDS_PER_PIECE: u64 = 3000;
const BYTES_PER_NANOSECOND: u64 = 5;

/// What a batch's pieces lie between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The GPU's memory, and memory that its kernels do not reach.
    Unmapped,
    /// The GPU's memory, and pinned memory or another GPU's that its kernels reach.
    Mapped,
    /// Two places in the GPU's memory.
    WithinGpu,
}

impl Path {
    /// Whether a kernel is the best way to copy any of `pieces`.
    pub fn wants_kernel(self, pieces: &[Piece]) -> bool {
        match self {
            Path::Unmapped => false,
            Path::Mapped => pieces.iter().filter(|piece| piece.length <= LONGEST).nth(1).is_some(),
            Path::WithinGpu => !pieces.is_empty(),
        }
    }
}

/// A value for the GPU to store in a [`Flag`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signal {
    /// Where the CPU finds the flag, and where the GPU does.
    word: usize,
    pub address: u64,
    pub value: u32,
}

#[derive(Debug)]
enum Stage {
    /// A kernel has it, which is overdue at this time, once that has been worked out.
    Launched(Option<Instant>),
    /// The kernel can no longer touch it after this event.
    Revoking(Event),
    OnEngines,
}

#[derive(Debug)]
struct Batch {
    stage: Stage,
    path: Path,
    /// Its end shows by the signal, or else by the event.
    signal: Option<Signal>,
    end: Option<Event>,
}

impl Batch {
    fn has_ended(&self) -> Result<bool> {
        match (self.signal, &self.stage, &self.end) {
            // SAFETY: the flag outlives the batch.
            (Some(Signal { word, value, .. }), ..) => unsafe {
                Ok(AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(word)).load(SeqCst) == value)
            },
            // A revoked kernel ends too, having copied nothing.
            (None, Stage::Revoking(_), _) | (None, _, None) => Ok(false),
            (None, _, Some(end)) => end.has_happened(),
        }
    }
}

/// Copies on one GPU. After it is dropped, none of its copies touches memory.
#[derive(Debug)]
pub struct Copier {
    /// Dropped first: that waits for a revocation, before which the gatherer must not go.
    engines: Engines,
    gatherer: Option<Gatherer>,
    /// There is one at a time. Where streams share a queue in the hardware, a kernel behind one that cannot start
    /// would hold up the copy engines too.
    batch: Option<Batch>,
    /// Those of its pieces that a kernel was given.
    pieces: Vec<Piece>,
}

// SAFETY: the pinned memory is the copier's own.
unsafe impl Send for Copier {}

impl Copier {
    /// Opens a stream on `gpu`.
    pub fn new(gpu: &'static Gpu) -> Result<Copier> {
        Ok(Copier { engines: Engines::new(gpu)?, gatherer: None, batch: None, pieces: Vec::new() })
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.engines.stream.gpu
    }

    /// Has the copy engines make copies beside any batch, and returns the event of their end. After an error, none of
    /// them is under way.
    ///
    /// # Safety
    /// The memory stays valid until the copies end.
    pub unsafe fn copy_by_engines(&mut self, pieces: &[Piece], path: Path) -> Result<Event> {
        let (gpu, engines) = (self.gpu(), &mut self.engines);
        // SAFETY: the caller vouches for the memory.
        gpu.enter(|| unsafe { engines.copy(pieces, path) }.and_then(|()| engines.stream.record()))
            .inspect_err(|_| engines.stream.wait())
    }

    /// Starts a batch, and empties `pieces`. At its end the GPU stores the value in the flag, if one is given. After an
    /// error, none of it is under way.
    ///
    /// # Safety
    /// No batch is under way, and the flag holds another value. It and the memory, which lies on `path`, stay valid
    /// until [`Copier::advance`] has reported the end or the copier is dropped.
    pub unsafe fn start(&mut self, pieces: &mut Vec<Piece>, path: Path, flag: Option<(&Flag, u32)>) -> Result<()> {
        let signal =
            flag.map(|(flag, value)| Signal { word: flag.word.expose_provenance(), address: flag.on_device, value });
        self.pieces.clear();
        mem::swap(&mut self.pieces, pieces);
        // SAFETY: the caller vouches for it all.
        self.submit(|copier| unsafe { copier.launch(path, signal) })
    }

    /// Says whether the batch has ended, and has the copy engines take it over if that is due. After an error none of
    /// it is under way. Only a `thorough` look is sure to find that the GPU has faulted.
    pub fn advance(&mut self, thorough: bool) -> Result<bool> {
        let outcome = self.look(thorough);
        if outcome != Ok(false) {
            self.batch = None;
        }
        outcome
    }

    fn look(&mut self, thorough: bool) -> Result<bool> {
        let Some(batch) = &mut self.batch else { return Ok(true) };
        // The end is looked for after the revocation: once a kernel has signalled it, the peer may reuse its buffer.
        let is_revoked = match &batch.stage {
            Stage::Revoking(revoked) if !revoked.has_happened()? => return Ok(false),
            stage => matches!(stage, Stage::Revoking(_)),
        };
        if batch.has_ended()? {
            return Ok(true);
        }
        let (path, signal) = (batch.path, batch.signal);
        let can_take_over = self.engines.stream.gpu.driver().profile().works_when_full;
        match &mut batch.stage {
            // SAFETY: `start` was promised the memory until the end is reported, which nobody has seen.
            _ if is_revoked => self.submit(|copier| unsafe { copier.give_to_engines(path, signal) })?,
            Stage::Launched(due) if can_take_over => {
                let now = Instant::now();
                if now >= *due.get_or_insert_with(|| now + patience_for(&self.pieces)) {
                    self.submit(Copier::revoke)?;
                }
            }
            _ if !thorough || signal.is_none() => {}
            Stage::Launched(_) => _ = self.gatherer.as_ref().map(|it| it.stream.is_idle()).transpose()?,
            _ => _ = self.engines.stream.is_idle()?,
        }
        Ok(false)
    }

    /// Runs `work` with the context current. If it fails, what it has started is stopped or waited for.
    fn submit(&mut self, work: impl FnOnce(&mut Copier) -> Result<()>) -> Result<()> {
        self.gpu().enter(|| work(self)).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        if let Some(Batch { stage: Stage::Launched(_), .. }) = self.batch.take()
            && let Some(gatherer) = &mut self.gatherer
        {
            self.engines.stream.gpu.release(|| gatherer.revoke(&self.engines.stream));
        }
        self.engines.stream.wait();
    }

    /// # Safety
    /// As for [`Copier::start`], with the context current.
    unsafe fn launch(&mut self, path: Path, signal: Option<Signal>) -> Result<()> {
        let wants_kernel = path.wants_kernel(&self.pieces);
        if wants_kernel && self.gatherer.is_none() {
            self.gatherer = Gatherer::new(self.gpu())?;
        }
        let ready = self.gatherer.as_mut().and_then(|it| (wants_kernel && it.is_ready()).then_some(it));
        // SAFETY: the caller vouches for the memory and the context.
        let Some(gatherer) = ready else { return unsafe { self.give_to_engines(path, signal) } };
        let is_long = |piece: &Piece| path == Path::Mapped && piece.length > LONGEST;
        if self.pieces.iter().any(is_long) {
            let long: Vec<_> = self.pieces.extract_if(.., |piece| is_long(piece)).collect();
            // SAFETY: as above, and the event is live.
            unsafe {
                self.engines.copy(&long, path)?;
                gatherer.stream.wait_for(self.engines.stream.record()?.raw())?;
            }
        }
        let batch = self.batch.insert(Batch { stage: Stage::Launched(None), path, signal, end: None });
        // SAFETY: the gatherer is ready and no other batch is under way, and the caller vouches for the rest.
        unsafe { gatherer.start(&self.pieces, path, signal) }?;
        batch.end = signal.is_none().then(|| gatherer.stream.record()).transpose()?;
        Ok(())
    }

    fn revoke(&mut self) -> Result<()> {
        if let (Some(batch), Some(gatherer)) = (&mut self.batch, &mut self.gatherer) {
            gatherer.revoke(&self.engines.stream)?;
            batch.stage = Stage::Revoking(self.engines.stream.record()?);
        }
        Ok(())
    }

    /// # Safety
    /// The memory and the flag are still as [`Copier::start`] was promised, and the context is current.
    unsafe fn give_to_engines(&mut self, path: Path, signal: Option<Signal>) -> Result<()> {
        // SAFETY: the caller vouches for it all.
        unsafe {
            self.engines.copy(&self.pieces, path)?;
            if let Some(Signal { address, value, .. }) = signal {
                self.gpu().api().store_value(self.engines.stream.raw(), address, value, 0).check()?;
            }
        }
        let end = signal.is_none().then(|| self.engines.stream.record()).transpose()?;
        self.batch = Some(Batch { stage: Stage::OnEngines, path, signal, end });
        Ok(())
    }
}

fn patience_for(pieces: &[Piece]) -> Duration {
    let Sizes { count, total, .. } = Sizes::of(pieces);
    PATIENCE + Duration::from_nanos(count * NANOSECONDS_PER_PIECE + total / BYTES_PER_NANOSECOND)
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A word of host memory that any GPU can write, so that another process sees a copy end with no help from this one.
#[derive(Debug)]
pub struct Flag {
    gpu: &'static Gpu,
    word: *mut u32,
    on_device: u64,
    /// The word was allocated for it.
    is_owner: bool,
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
        Ok(Flag::of(gpu, word, false))
    }

    /// A word of its own, which holds zero. Reading it costs far less than asking the driver about an event.
    pub fn allocate(gpu: &'static Gpu) -> Result<Flag> {
        gpu.allocate_pinned(size_of::<u32>()).map(|word| Flag::of(gpu, word.address.cast(), true))
    }

    fn of(gpu: &'static Gpu, word: *mut u32, is_owner: bool) -> Flag {
        Flag { gpu, word, on_device: gpu.aliases().address(word.addr() as u64), is_owner }
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        let word = Span { address: self.word.cast(), length: size_of::<u32>() };
        // SAFETY: the word was allocated or pinned for this flag.
        unsafe { if self.is_owner { self.gpu.free_pinned(word) } else { self.gpu.unpin(word.address) } };
    }
}
