//! A port's doorbell: a bitmap, shared with all its peers, of the unwatched links that need a look.

use std::iter;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use laneway_local::file::{Mapping, sealed_file};
use laneway_plugin_api::Result;

use crate::atomic::AtomicU64;
use crate::memory::{Apart, Atomics, Pages, Shared};

/// Links whose numbers differ by a multiple of this share a bit.
pub const BITS: usize = 64 * 64;

#[repr(C)]
struct Bitmap {
    /// A bit for each word that has one set.
    summary: Apart<AtomicU64>,
    /// Only the owner changes this, so a peer that stops halfway cannot keep another from waking it.
    asleep: Apart<AtomicU64>,
    words: [AtomicU64; 64],
}

// SAFETY: every field is atomic.
unsafe impl Atomics for Bitmap {}

/// This port's doorbell, or a peer's.
pub struct Doorbell(Shared<Bitmap>);

impl Doorbell {
    /// Makes a doorbell, and the file by which peers open it.
    pub fn create() -> Result<(Doorbell, OwnedFd)> {
        let file = sealed_file("laneway-doorbell", size_of::<Bitmap>())?;
        Ok((Doorbell::open(&file)?, file))
    }

    pub fn open(file: impl AsFd) -> Result<Doorbell> {
        let mapping = Arc::new(Mapping::new(file, size_of::<Bitmap>())?);
        Pages::at(&mapping, 0..size_of::<Bitmap>()).populate()?;
        Ok(Doorbell(Shared::at(&mapping, 0)))
    }

    /// Sets a link's bit, and tells whether the owner must be woken to see it.
    pub fn ring(&self, link: u64) -> bool {
        let word = link as usize / 64 % 64;
        self.0.words[word].fetch_or(1 << (link % 64), SeqCst);
        self.0.summary.0.fetch_or(1 << word, SeqCst);
        self.0.asleep.0.load(SeqCst) != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.summary.0.load(Relaxed) != 0
    }

    /// Clears the bits that are set, and yields them.
    pub fn take(&self) -> impl Iterator<Item = usize> {
        let words = ones(self.0.summary.0.swap(0, SeqCst));
        words.flat_map(|word| ones(self.0.words[word].swap(0, SeqCst)).map(move |bit| word * 64 + bit))
    }

    /// Asks to be woken, unless the doorbell has rung already. Either this sees a ring, or that ring sees this.
    pub fn fall_asleep(&self) -> bool {
        self.0.asleep.0.store(1, SeqCst);
        let silent = self.0.summary.0.load(SeqCst) == 0;
        if !silent {
            self.wake_up();
        }
        silent
    }

    pub fn wake_up(&self) {
        if self.0.asleep.0.load(Relaxed) != 0 {
            self.0.asleep.0.store(0, Relaxed);
        }
    }
}

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}
