//! The layout of the memory that the two sides of a link share. Only its first 8 KiB are always in use.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use laneway_local::file::{Mapping, sealed_file};
use laneway_local::system::random;
use laneway_plugin_api::{LinkId, Result};

use crate::atomic::AtomicU64;
use crate::memory::{Apart, Atomics, Pages, Shared};
use crate::offer::Slots;
use crate::ring::{LARGE, SMALL};

/// What is given back separately starts at a multiple of the largest page size.
const STRIDE: usize = 64 << 10;
/// A side's notices and its small ring.
const LEAD: usize = size_of::<Notices>() + SMALL.size;
const SLOTS: usize = STRIDE;
const SLOTS_STRIDE: usize = size_of::<Slots>().next_multiple_of(STRIDE);
const LARGE_RINGS: usize = SLOTS + 2 * SLOTS_STRIDE;
const SIZE: usize = LARGE_RINGS + 2 * LARGE.size;

/// What one side tells the other.
#[repr(C)]
pub struct Notices {
    /// Set while this side does not poll the link. The other side then clears it, and rings the doorbell.
    pub unwatched: Apart<AtomicU64>,
    /// Set when this side sleeps for lack of room. The other side clears it when it makes some, and wakes this one.
    pub wants_room: Apart<AtomicU64>,
    /// How far this side has finished with the other's small and large ring.
    pub consumed: Apart<[AtomicU64; 2]>,
    /// Rises when this side has changed an offer's slot.
    pub changes: Apart<AtomicU64>,
    /// The accepting side's is the link's [`ReplyLine`](crate::ring::ReplyLine).
    pub reply: Apart<[AtomicU64; 8]>,
    /// This side's number for the link, which picks the bit in its doorbell.
    pub link: AtomicU64,
    /// Set once this side has the other's doorbell.
    pub has_doorbell: AtomicU64,
    /// A random number. Reading it at `secret_address` in a process proves that process to be this side.
    pub secret: AtomicU64,
    pub secret_address: AtomicU64,
}

// SAFETY: every field is atomic.
unsafe impl Atomics for Notices {}

/// One side of a link, and what it sends.
#[derive(Clone)]
pub struct Half {
    mapping: Arc<Mapping>,
    index: usize,
}

impl Half {
    pub fn notices(&self) -> Shared<Notices> {
        Shared::at(&self.mapping, self.index * LEAD)
    }

    pub fn small_ring(&self) -> Pages {
        Pages::at(&self.mapping, self.index * LEAD + size_of::<Notices>()..(self.index + 1) * LEAD)
    }

    pub fn large_ring(&self) -> Pages {
        let start = LARGE_RINGS + self.index * LARGE.size;
        Pages::at(&self.mapping, start..start + LARGE.size)
    }

    pub fn slots(&self) -> Shared<Slots> {
        Shared::at(&self.mapping, SLOTS + self.index * SLOTS_STRIDE)
    }

    pub fn slot_pages(&self) -> Pages {
        let start = SLOTS + self.index * SLOTS_STRIDE;
        Pages::at(&self.mapping, start..start + size_of::<Slots>())
    }
}

/// One side's view of a link's memory.
pub struct Segment {
    pub ours: Half,
    pub theirs: Half,
}

impl Segment {
    /// Makes the memory for the side that connects, and the file by which the other side joins.
    pub fn create(link: LinkId) -> Result<(Segment, OwnedFd)> {
        let file = sealed_file("laneway-link", SIZE)?;
        Ok((Segment::map(&file, 0, link)?, file))
    }

    pub fn join(file: impl AsFd, link: LinkId) -> Result<Segment> {
        Segment::map(file, 1, link)
    }

    fn map(file: impl AsFd, index: usize, link: LinkId) -> Result<Segment> {
        let mapping = Arc::new(Mapping::new(file, SIZE)?);
        Pages::at(&mapping, 0..2 * LEAD).populate()?;
        let (ours, theirs) = (Half { mapping: mapping.clone(), index }, Half { mapping, index: 1 - index });
        let notices = ours.notices();
        notices.link.store(link.into(), Relaxed);
        notices.secret.store(random()?, Relaxed);
        notices.secret_address.store(notices.secret.as_ptr().addr() as u64, Release);
        Ok(Segment { ours, theirs })
    }
}
