//! Copying many pieces in one launch. `kernels/copy.cu` has the same layouts.

use std::slice;

use cudarc::driver::sys::CUstream;
use laneway_plugin_api::{Piece, Result, Span};

use crate::kernel::{CopyKernels, Kernel};
use crate::{Event, Gpu};

/// The most pieces that one launch takes. More need further launches, of a list each.
pub const TABLE: usize = 1 << 15;
const LIST: usize = 170;
const FEW: usize = 32;
/// A longer piece is worth a call of its own.
pub(crate) const LONGEST: u64 = 1 << 20;
/// A block copies this much in one step. It takes up to four steps once there are blocks enough to fill a GPU.
const STEP: u64 = 4 << 10;
const ENOUGH_BLOCKS: u64 = 1024;

/// A source, a destination and a length.
type Entry = [u64; 3];

/// One stream's means of gathering, made on first use. It must outlive that stream's work.
#[derive(Debug)]
pub(crate) struct Gatherer {
    gpu: &'static Gpu,
    table: Option<Span>,
    /// The end of the last launch that reads the table.
    table_is_free: Option<Event>,
}

impl Gatherer {
    pub fn new(gpu: &'static Gpu) -> Gatherer {
        Gatherer { gpu, table: None, table_is_free: None }
    }

    /// Starts copying pieces.
    ///
    /// # Safety
    /// The GPU's kernels reach the memory, which stays valid until the copies end. The stream is this gatherer's, and
    /// its context is current.
    pub unsafe fn start(&mut self, kernels: CopyKernels, stream: CUstream, mut pieces: &[Piece]) -> Result<()> {
        // Two lists cost about as much as a table.
        if pieces.len() > 2 * LIST
            && let Some(table) = self.free_table()
        {
            let grid = fill(table, &mut pieces);
            // SAFETY: the table is not touched again until the event, and the caller vouches for the rest.
            unsafe {
                kernels.table.launch(grid, stream, &table.as_ptr())?;
                self.table_is_free = Some(Event::record(self.gpu, stream)?);
            }
        }
        // SAFETY: each kernel takes a list of that length, and the caller vouches for the rest.
        unsafe {
            while pieces.len() > FEW {
                launch::<LIST>(kernels.list, stream, &mut pieces)?;
            }
            if pieces.is_empty() { Ok(()) } else { launch::<FEW>(kernels.few, stream, &mut pieces) }
        }
    }

    fn free_table(&mut self) -> Option<&mut [Entry]> {
        if self.table_is_free.as_ref().is_some_and(|event| event.has_happened() != Ok(true)) {
            return None;
        }
        self.table = self.table.or_else(|| self.gpu.allocate_pinned(TABLE * size_of::<Entry>()).ok());
        // SAFETY: the memory is aligned and that long, any bytes are entries, and no launch reads it now.
        self.table.map(|table| unsafe { slice::from_raw_parts_mut(table.address.cast(), TABLE) })
    }
}

/// # Safety
/// As for [`Gatherer::start`], and the kernel takes a list of `N`.
unsafe fn launch<const N: usize>(kernel: Kernel, stream: CUstream, pieces: &mut &[Piece]) -> Result<()> {
    let mut list = [Entry::default(); N];
    // SAFETY: the caller vouches for it all.
    unsafe { kernel.launch(fill(&mut list, pieces), stream, &list) }
}

/// Takes as many pieces as there is room for. The grid has a column for each, and rows to suit their mean length.
fn fill(room: &mut [Entry], pieces: &mut &[Piece]) -> (u32, u32) {
    let (taken, mut bytes) = (pieces.split_off(..room.len().min(pieces.len())).unwrap_or_default(), 0);
    for (entry, piece) in room.iter_mut().zip(taken) {
        *entry = [piece.source, piece.destination, piece.length];
        bytes += piece.length;
    }
    let columns = taken.len().max(1) as u64;
    let steps = (bytes / columns).div_ceil(STEP);
    (columns as u32, (ENOUGH_BLOCKS / columns).clamp(steps.div_ceil(4), steps).max(1) as u32)
}

impl Drop for Gatherer {
    fn drop(&mut self) {
        // SAFETY: the table came from this GPU, and the stream's work has ended.
        self.table.inspect(|&table| unsafe { self.gpu.free_pinned(table) });
    }
}
