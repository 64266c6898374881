//! The memory that the two sides of a link share.

use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use laneway_plugin_api::{Code, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::slot::Slot;
use crate::socket::failed;

pub const SLOTS: usize = 256;
const SIZE: usize = size_of::<[Half; 2]>();

/// What one side tells the other. Every field is atomic, so nothing that the peer writes is unsound to read.
#[repr(C)]
pub struct Half {
    /// The number of this side's last batch that has ended, as have all before it. Its GPU writes this.
    pub finished: AtomicU32,
    /// Set when this side sleeps with offers out. The other side clears it when it fetches one, and wakes this one.
    pub is_asleep: AtomicU32,
    /// Rises whenever this side has recalled or failed a transfer, which the other then looks for.
    pub stops: AtomicU32,
    /// Rises with each message that this side sends, which spares the other a system call to look for them.
    pub mail: AtomicU64,
    /// This side's offers.
    pub slots: [Slot; SLOTS],
}

/// Each side's counts of finished batches and of stops.
pub type Endings = [[u32; 2]; 2];

/// A part of a file, mapped.
pub struct View {
    address: *mut u8,
    length: usize,
}

// SAFETY: the memory is only used as atomics, and stays mapped while this lives.
unsafe impl Send for View {}

impl View {
    pub fn map(file: &OwnedFd, offset: u64, length: usize) -> Result<View> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address.
        let address = unsafe { mm::mmap(ptr::null_mut(), length, rights, MapFlags::SHARED, file, offset) };
        Ok(View { address: address.map_err(failed("map shared memory"))?.cast(), length })
    }

    pub fn address(&self) -> *mut u8 {
        self.address
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is this view's own, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.address.cast(), self.length) };
    }
}

pub struct Board {
    halves: View,
    /// The side that connected has the first half.
    pub has_connected: bool,
}

impl Board {
    /// Makes the memory for the side that connects, and the file by which the other side joins.
    pub fn create() -> Result<(Board, OwnedFd)> {
        let create = || {
            let file = fs::memfd_create("laneway-cuda-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, SIZE as u64))?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
        };
        let file = create().map_err(failed("make shared memory"))?;
        Ok((Board::map(&file, true)?, file))
    }

    pub fn join(file: &OwnedFd) -> Result<Board> {
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !is_sealed || !fs::fstat(file).is_ok_and(|about| about.st_size as u64 >= SIZE as u64) {
            return Err(Code::Invalid.because("the peer's shared memory is too small, or may shrink"));
        }
        Board::map(file, false)
    }

    fn map(file: &OwnedFd, has_connected: bool) -> Result<Board> {
        Ok(Board { halves: View::map(file, 0, SIZE)?, has_connected })
    }

    fn half(&self, of_acceptor: bool) -> &Half {
        // SAFETY: the file holds both halves and cannot shrink, and any bytes are valid atomics.
        unsafe { &(*self.halves.address().cast::<[Half; 2]>())[usize::from(of_acceptor)] }
    }

    pub fn ours(&self) -> &Half {
        self.half(!self.has_connected)
    }

    pub fn theirs(&self) -> &Half {
        self.half(self.has_connected)
    }

    /// Follows a step that has ended a transfer early.
    pub fn note_stop(&self) {
        self.ours().stops.fetch_add(1, SeqCst);
    }

    /// Changes after any transfer has ended. Looking at the slots only then leaves their cache lines with their writers.
    pub fn endings(&self) -> Endings {
        [self.ours(), self.theirs()].map(|half| [&half.finished, &half.stops].map(|count| count.load(SeqCst)))
    }
}
