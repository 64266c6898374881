//! Copying many pieces in one launch, which can be revoked. `kernels/copy.cu` has the same layouts.

use std::slice;
use std::sync::Arc;

use laneway_plugin_api::{Code, Piece, Result, Span};

use crate::api::UNTIL_EQUAL;
use crate::copier::Signal;
use crate::kernel::{CopyKernels, Guard, Kernel};
use crate::stream::Stream;
use crate::{Gpu, Path};

/// The most pieces that one launch takes. More need further launches, of a list each.
pub const TABLE: usize = 1 << 15;
const LIST: usize = 169;
const FEW: usize = 32;
/// A longer piece is worth a call of its own, or several columns of a grid.
pub(crate) const LONGEST: u64 = 1 << 20;
/// A block copies this much in one step. It takes up to 32 steps once there are blocks enough to fill a GPU.
const STEP: u64 = 4 << 10;
const MOST_STEPS: u64 = 32;
const ENOUGH_BLOCKS: u64 = 1024;
const MOST_ROWS: u64 = 65_535;

/// A source, a destination and a length.
type Entry = [u64; 3];

#[repr(C)]
struct Launch {
    guard: u64,
    flag: u64,
    epoch: u32,
    value: u32,
    is_local: u64,
}

#[repr(C)]
struct List<const N: usize>(Launch, [Entry; N]);

#[repr(C)]
struct Table {
    launch: Launch,
    entries: u64,
    count: u32,
    /// How many pieces each column takes.
    share: u32,
}

/// A stream for the kernels that copy. Nothing that others wait for follows them there, as they may never start.
#[derive(Debug)]
pub(crate) struct Gatherer {
    pub stream: Stream,
    kernels: Arc<CopyKernels>,
    /// It is lost if a revocation fails, since its state is not known then.
    guard: Option<Guard>,
    table: Option<Span>,
    /// A launch that was revoked may still be in the way of the next.
    may_be_blocked: bool,
}

impl Gatherer {
    /// Gives `None` while the kernels are not loaded. The context must be current.
    pub fn new(gpu: &'static Gpu) -> Result<Option<Gatherer>> {
        let Some(kernels) = gpu.copy_kernels() else { return Ok(None) };
        let stream = Stream::new(gpu)?;
        Ok(Some(Gatherer { stream, kernels, guard: None, table: None, may_be_blocked: false }))
    }

    /// Whether a launch now would be the only one on the stream.
    pub fn is_ready(&mut self) -> bool {
        self.guard = self.guard.or_else(|| self.kernels.take_guard());
        self.may_be_blocked = self.may_be_blocked && self.stream.is_idle() != Ok(true);
        self.guard.is_some() && !self.may_be_blocked
    }

    /// Starts copying pieces, at whose end the kernel gives the `signal`.
    ///
    /// # Safety
    /// The gatherer is ready, its earlier launches have ended or been revoked, and its context is current. The GPU's
    /// kernels reach the memory, which stays valid until the same holds for these launches.
    pub unsafe fn start(&mut self, pieces: &[Piece], path: Path, signal: Option<Signal>) -> Result<()> {
        let aliases = self.stream.gpu.aliases();
        let translated = if path == Path::WithinGpu { None } else { aliases.pieces(pieces) };
        let pieces = translated.as_deref().unwrap_or(pieces);
        let cut = cut_evenly(pieces);
        let mut pieces = cut.as_deref().unwrap_or(pieces);
        let Guard { address: guard, epoch } =
            self.guard.ok_or_else(|| Code::Failed.because("the kernel has no guard"))?;
        let launch = |rest: &[Piece]| {
            let Signal { address: flag, value, .. } = signal.filter(|_| rest.is_empty()).unwrap_or_default();
            Launch { guard, flag, epoch, value, is_local: (path == Path::WithinGpu).into() }
        };
        if pieces.len() > LIST && self.table.is_none() {
            self.table = self.stream.gpu.allocate_pinned(TABLE * size_of::<Entry>()).ok();
        }
        if let Some(table) = self.table.filter(|_| pieces.len() > LIST) {
            // SAFETY: the memory is aligned and that long, any bytes are entries, and no launch reads it now.
            let entries = unsafe { slice::from_raw_parts_mut(table.address.cast(), TABLE) };
            let sizes = fill(entries, &mut pieces);
            let share = sizes.count.div_ceil(ENOUGH_BLOCKS).min(MOST_STEPS * STEP / sizes.longest.max(1)).max(1);
            let (entries, count) = (aliases.address(table.address.addr() as u64), sizes.count as u32);
            let table = Table { launch: launch(pieces), entries, count, share: share as u32 };
            // SAFETY: that is the kernel's parameter, and the caller vouches for the rest.
            unsafe { self.kernels.table.launch(sizes.grid(share), &self.stream, &table) }?;
        }
        while !pieces.is_empty() {
            // SAFETY: each kernel takes a list of that length, and the caller vouches for the rest.
            unsafe {
                match pieces.len() {
                    ..=FEW => self.launch_list::<FEW>(self.kernels.few, &mut pieces, launch),
                    _ => self.launch_list::<LIST>(self.kernels.list, &mut pieces, launch),
                }
            }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Gatherer::start`], and the kernel takes a list of `N`.
    unsafe fn launch_list<const N: usize>(
        &self,
        kernel: Kernel,
        pieces: &mut &[Piece],
        launch: impl Fn(&[Piece]) -> Launch,
    ) -> Result<()> {
        let mut entries = [Entry::default(); N];
        let grid = fill(&mut entries, pieces).grid(1);
        // SAFETY: the caller vouches for it all.
        unsafe { kernel.launch(grid, &self.stream, &List(launch(pieces), entries)) }
    }

    /// Revokes the launches so far. Once `other` has done the work that this gives it, they touch nothing more but the
    /// guard. The context must be current. If this fails, or streams need room on the GPU, the launches have
    /// been waited for instead.
    pub fn revoke(&mut self, other: &Stream) -> Result<()> {
        if !other.gpu.driver().profile().works_when_full {
            self.stream.wait();
            return Ok(());
        }
        let Some(Guard { address, epoch }) = self.guard.take() else { return Ok(()) };
        let (epoch, api, other) = (epoch.wrapping_add(1), other.gpu.api(), other.raw());
        // SAFETY: the stream is live, and the words are the guard's.
        let issue = || unsafe {
            api.store_value(other, address + Guard::EPOCH, epoch, 0).check()?;
            api.wait_for_value(other, address + Guard::ACTIVE, 0, UNTIL_EQUAL).check()?;
            api.store_value(other, address + Guard::FINISHED, 0, 0).check()
        };
        issue().inspect_err(|_| self.stream.wait())?;
        (self.guard, self.may_be_blocked) = (Some(Guard { address, epoch }), true);
        Ok(())
    }
}

impl Drop for Gatherer {
    fn drop(&mut self) {
        self.guard.inspect(|&guard| self.kernels.return_guard(guard));
        // SAFETY: the table came from this GPU, and the launches have ended or been revoked.
        self.table.inspect(|&table| unsafe { self.stream.gpu.free_pinned(table) });
    }
}

/// All columns have as many blocks, so a piece that is far longer than the others is cut up.
fn cut_evenly(pieces: &[Piece]) -> Option<Vec<Piece>> {
    let sizes = Sizes::of(pieces);
    let part = (sizes.total / ENOUGH_BLOCKS).next_multiple_of(STEP).max(LONGEST);
    let parts = |&whole: &Piece| {
        (0..whole.length).step_by(part as usize).map(move |at| Piece {
            source: whole.source + at,
            destination: whole.destination + at,
            length: part.min(whole.length - at),
            ..whole
        })
    };
    (sizes.longest > part.max(2 * sizes.mean())).then(|| pieces.iter().flat_map(parts).collect())
}

/// Takes as many pieces as there is room for.
fn fill(room: &mut [Entry], pieces: &mut &[Piece]) -> Sizes {
    let taken = pieces.split_off(..room.len().min(pieces.len())).unwrap_or_default();
    room.iter_mut().zip(taken).for_each(|(entry, it)| *entry = [it.source, it.destination, it.length]);
    Sizes::of(taken)
}

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub count: u64,
    pub total: u64,
    pub longest: u64,
}

impl Sizes {
    pub fn of(pieces: &[Piece]) -> Sizes {
        let add = |(total, longest): (u64, u64), it: &Piece| (total.saturating_add(it.length), longest.max(it.length));
        let (total, longest) = pieces.iter().fold((0, 0), add);
        Sizes { count: pieces.len() as u64, total, longest }
    }

    fn mean(self) -> u64 {
        self.total / self.count.max(1)
    }

    /// A column for each `share` of pieces, and rows to suit their mean length.
    fn grid(self, share: u64) -> (u32, u32) {
        let (columns, steps) = (self.count.div_ceil(share).max(1), self.mean().div_ceil(STEP));
        let rows = (ENOUGH_BLOCKS / columns).clamp(steps.div_ceil(MOST_STEPS), steps);
        (columns as u32, rows.clamp(1, MOST_ROWS) as u32)
    }
}
