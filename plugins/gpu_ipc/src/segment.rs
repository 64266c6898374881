//! The memory that the two sides of a link share.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use laneway_local::file::{Mapping, growing_file};
use laneway_local::system::failed;
use laneway_plugin_api::Result;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;

use crate::slot::Slot;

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
    /// Set for good once this side has fetched from a GPU that only PCIe joins to its own. The sender copies then.
    pub wants_writes: AtomicU32,
    /// Rises with each message that this side sends, which spares the other a system call to look for them.
    pub messages: AtomicU64,
    /// This side's offers.
    pub slots: [Slot; SLOTS],
}

/// Each side's counts of finished batches and of stops.
pub type Endings = [[u32; 2]; 2];

/// Gives memory to a part of a link's file, so that touching that cannot fault.
pub fn commit(file: &OwnedFd, offset: u64, length: usize) -> Result<()> {
    retry_on_intr(|| fallocate(file, FallocateFlags::empty(), offset, length as u64))
        .map_err(|errno| failed("allocate shared memory", errno))
}

pub struct Segment {
    halves: Mapping,
    /// The other side joins by it, and it goes on with the [lists](crate::lists).
    pub file: Arc<OwnedFd>,
    /// The side that connected has the first half.
    pub has_connected: bool,
}

impl Segment {
    /// Makes the memory for the side that connects.
    pub fn create() -> Result<Segment> {
        let file = growing_file("laneway-gpu-link", SIZE as u64)?;
        commit(&file, 0, SIZE)?;
        Ok(Segment { has_connected: true, ..Segment::join(file)? })
    }

    pub fn join(file: OwnedFd) -> Result<Segment> {
        Ok(Segment { halves: Mapping::new(&file, SIZE)?, file: Arc::new(file), has_connected: false })
    }

    fn half(&self, of_acceptor: bool) -> &Half {
        // SAFETY: the file holds both halves and cannot shrink, and any bytes are valid atomics.
        unsafe { &(*self.halves.base().cast::<[Half; 2]>())[usize::from(of_acceptor)] }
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
