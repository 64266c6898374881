//! Lists of pieces in shared memory, since either side may be the one that copies them.
//!
//! The segment's file goes on with a window for each list that a side has under way. A window takes memory only as far as it has been
//! written, and the one that was freed last is used next, so the file holds little more than the lists under way.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use laneway_local::file::{Mapping, grow};
use laneway_plugin_api::{Code, Result};

use crate::segment::{SLOTS, commit};

/// An address and a length. With a length of zero, the id of the allocation that the next entries lie in.
pub type Entry = [u64; 2];

/// The most pieces in a list. A window has room for an id before each.
pub const MAX_LIST: usize = 1 << 15;
const WINDOW: usize = 2 * MAX_LIST * size_of::<Entry>();
/// One for each offer and each fetch that a side can have under way.
const WINDOWS: usize = 2 * SLOTS;

struct Window {
    mapping: Mapping,
    /// How many bytes have been given memory.
    committed: usize,
}

pub struct Lists {
    file: Arc<OwnedFd>,
    has_connected: bool,
    /// Both sides', in turn.
    mapped: Vec<Option<Window>>,
    /// This side's that have been used and are free, and how many have been used.
    free: Vec<u16>,
    used: u16,
}

impl Lists {
    pub fn new(file: Arc<OwnedFd>, has_connected: bool) -> Lists {
        Lists { file, has_connected, mapped: Vec::new(), free: Vec::new(), used: 0 }
    }

    /// Puts a list in a window, which is taken until it is [freed](Lists::free).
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
        if usize::from(number) >= WINDOWS || length > WINDOW {
            return Err(Code::RefusedBuffer.because("the list has too many pieces"));
        }
        // The first window holds the segment.
        let offset = ((index + 1) * WINDOW) as u64;
        self.mapped.resize_with(self.mapped.len().max(index + 1), || None);
        let window = match &mut self.mapped[index] {
            Some(window) => window,
            none => {
                if is_ours {
                    // It fails if the peer has just made the file longer still.
                    let lengthen = || grow(&self.file, offset + WINDOW as u64);
                    lengthen().or_else(|_| lengthen())?;
                }
                none.insert(Window { mapping: Mapping::part(&self.file, offset, WINDOW, is_ours)?, committed: 0 })
            }
        };
        if is_ours && length > window.committed {
            commit(&self.file, offset, length)?;
            window.committed = length;
        }
        // SAFETY: the words lie within the mapping, whose file cannot shrink, and any bytes are valid atomics.
        Ok(unsafe { std::slice::from_raw_parts(window.mapping.base().cast(), 2 * count) })
    }
}
