//! The part of a file that one allocation has: its bytes, and then three words of its owner's.
//!
//! No other allocation ever gets that part, so an old key or mapping cannot reach a newer one. A peer locks the extent
//! through the open file that it maps. The kernel keeps that file, and so the lock, for as long as the mapping, with no
//! descriptor. The memory is given back once the extent is freed and nobody has a lock.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use laneway_local::file::{is_unlocked, lock};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, Result, pread, retry_on_intr};
use rustix::param::page_size;

/// The [`Word::State`] of an extent that its owner has freed.
pub const FREED: u64 = u64::from_le_bytes(*b"lw freed");

#[derive(Clone, Copy)]
pub enum Word {
    /// The stamp of the key for reading alone, or zero while there is none.
    ReadStamp,
    /// The same for the key that allows writing.
    WriteStamp,
    State,
}

impl Word {
    pub fn stamp_for(is_writable: bool) -> Word {
        if is_writable { Word::WriteStamp } else { Word::ReadStamp }
    }
}

/// Its offset is that of a page, and its end is far from overflow.
#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: u64,
    /// The allocation's bytes.
    pub length: u64,
}

impl Extent {
    /// Where a word is, from the extent's start.
    pub fn place_of(self, word: Word) -> u64 {
        self.length + 8 * word as u64
    }

    /// All its bytes, in whole pages.
    pub fn size(self) -> u64 {
        (self.place_of(Word::State) + 8).next_multiple_of(page_size() as u64)
    }

    pub fn end(self) -> u64 {
        self.offset + self.size()
    }

    /// Reads a word without giving its page memory. Beyond the file's end it is zero.
    pub fn read(self, file: BorrowedFd<'_>, word: Word) -> Result<u64> {
        // This side has just taken or dropped its lock. It pairs with the fence in `reclaim`.
        fence(SeqCst);
        let mut bytes = [0; 8];
        retry_on_intr(|| pread(file, &mut bytes, self.offset + self.place_of(word)))?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Gives it its pages. On many kernels any signal undoes the whole call, so under a profiler's timer a long one
    /// would never succeed.
    pub fn reserve(self, file: BorrowedFd<'_>) -> Result<()> {
        let (mut at, mut step) = (self.offset, self.size());
        while at < self.end() {
            let length = step.min(self.end() - at);
            match fallocate(file, FallocateFlags::empty(), at, length) {
                Ok(()) => at += length,
                Err(Errno::INTR) => step = (length / 2).max(4096),
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }

    /// Keeps its memory for as long as `file` is open or mapped.
    pub fn hold(self, file: BorrowedFd<'_>) -> Result<()> {
        lock(file, self.offset, self.size(), false)
    }

    /// Gives back the memory of a freed extent unless somebody holds it, and tells whether it did.
    pub fn reclaim(self, file: BorrowedFd<'_>) -> bool {
        // Either this sees a peer's lock, or that peer's next read sees what the owner wrote as it freed the extent.
        fence(SeqCst);
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        is_unlocked(file, self.offset, self.size())
            && retry_on_intr(|| fallocate(file, hole, self.offset, self.size())).is_ok()
    }
}
