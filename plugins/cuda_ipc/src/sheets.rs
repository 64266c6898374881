//! Lists of pieces in shared memory, since either side may be the one that copies them.
//!
//! The board's file goes on with a window for each sheet of each side. A sheet takes memory only as far as it has been
//! written, and the one that was freed last is used next, so the file holds little more than the lists under way.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use laneway_plugin_api::{Code, Result};
use rustix::fs::{self, FallocateFlags};
use rustix::io::retry_on_intr;

use crate::board::{SLOTS, View};
use crate::socket::failed;

/// An address and a length. With a length of zero, the id of the allocation that the next entries lie in.
pub type Entry = [u64; 2];

/// The most pieces in a list. A sheet has room for an id before each.
pub const MAX_LIST: usize = 1 << 15;
const WINDOW: usize = 2 * MAX_LIST * size_of::<Entry>();
/// One for each offer and each fetch that a side can have under way.
const SHEETS: usize = 2 * SLOTS;

struct Sheet {
    view: View,
    /// How many bytes are known to exist in the file.
    backed: usize,
}

pub struct Sheets {
    file: OwnedFd,
    has_connected: bool,
    /// Both sides', in turn.
    mapped: Vec<Option<Sheet>>,
    /// This side's that have been used and are free, and how many have been used.
    free: Vec<u16>,
    used: u16,
}

impl Sheets {
    pub fn new(file: OwnedFd, has_connected: bool) -> Sheets {
        Sheets { file, has_connected, mapped: Vec::new(), free: Vec::new(), used: 0 }
    }

    /// Puts a list on a sheet, which is taken until it is [freed](Sheets::free).
    pub fn write(&mut self, entries: &[Entry]) -> Result<u16> {
        let number = self.free.last().copied().unwrap_or(self.used);
        let words = self.words(number, true, entries.len())?;
        // SAFETY: there is room, a shared reference may write atomics, and the peer does not read them yet.
        unsafe { words.as_ptr().cast_mut().cast::<Entry>().copy_from_nonoverlapping(entries.as_ptr(), entries.len()) };
        self.used += u16::from(self.free.pop().is_none());
        Ok(number)
    }

    pub fn free(&mut self, number: u16) {
        self.free.push(number);
    }

    /// A list of the peer's.
    pub fn read(&mut self, number: u16, count: usize) -> Result<&[[AtomicU64; 2]]> {
        Ok(self.words(number, false, count)?.as_chunks().0)
    }

    fn words(&mut self, number: u16, is_ours: bool, count: usize) -> Result<&[AtomicU64]> {
        let (index, length) =
            (2 * usize::from(number) + usize::from(is_ours == self.has_connected), count * size_of::<Entry>());
        if usize::from(number) >= SHEETS || length > WINDOW {
            return Err(Code::RefusedBuffer.because("the list has too many pieces"));
        }
        // The first window holds the board.
        let offset = ((index + 1) * WINDOW) as u64;
        self.mapped.resize_with(self.mapped.len().max(index + 1), || None);
        let sheet = match &mut self.mapped[index] {
            Some(sheet) => sheet,
            none => none.insert(Sheet { view: View::map(&self.file, offset, WINDOW)?, backed: 0 }),
        };
        if length > sheet.backed {
            // The file cannot shrink, so touching what it has held cannot fault.
            if is_ours {
                retry_on_intr(|| fs::fallocate(&self.file, FallocateFlags::empty(), offset, length as u64))
                    .map_err(failed("grow shared memory"))?;
            } else if !fs::fstat(&self.file).is_ok_and(|about| about.st_size as u64 >= offset + length as u64) {
                return Err(Code::Invalid.because("the peer's list lies beyond its shared memory"));
            }
            sheet.backed = length;
        }
        // SAFETY: the words lie within the view and the file, and any bytes are valid atomics.
        Ok(unsafe { std::slice::from_raw_parts(sheet.view.address().cast(), 2 * count) })
    }
}
