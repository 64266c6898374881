//! The flag of a rank's slot in the segment. It saves a message whenever its reader has time to look.
//!
//! One word holds a stamp, which says what the slot was last filled for, and a bit for each rank that has asked for a
//! message instead. Asking and raising are atomic on that word, so a rank gets a message exactly if it expects one.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::schedule::MOST_SLOTS;

const ASKERS: u64 = (1 << MOST_SLOTS) - 1;

#[derive(Clone, Copy)]
pub(super) struct Flag {
    word: *mut u64,
    stamp: u64,
}

impl Flag {
    /// The stamp is made from the run's tag, so ranks whose calls differ never take each other's data. It differs
    /// for each of the run's turns.
    ///
    /// # Safety
    /// `slot` must be one of a segment that stays mapped while the flag is used.
    #[inline(always)]
    pub unsafe fn new(slot: *mut u8, tag: u64, turn: usize) -> Flag {
        Flag { word: slot.cast(), stamp: tag.wrapping_add((turn as u64) << 30) << MOST_SLOTS }
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the slot is mapped and aligned, and its first word is only ever used as a flag.
        unsafe { AtomicU64::from_ptr(self.word) }
    }

    /// Returns the set of ranks that have asked.
    #[inline(always)]
    pub fn raise(&self) -> u64 {
        self.word().swap(self.stamp, AcqRel) & ASKERS
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.word().load(Acquire) & !ASKERS == self.stamp
    }

    /// Has its owner send `rank` a message as it raises it. False means that it has been raised already.
    pub fn ask(&self, rank: usize) -> bool {
        let asking = |word| (word & !ASKERS != self.stamp).then_some(word | 1 << rank);
        self.word().fetch_update(AcqRel, Acquire, asking).is_ok()
    }
}
