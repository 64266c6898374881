//! Grants: memory that another process on this host reaches with no help from its owner, until that revokes it.
//!
//! The owner keeps an entry for each grant in a table in shared memory. A peer sets its bit in the entry before a copy,
//! and then checks the entry's stamp. The owner wipes the stamp, and then checks the bits. So either the peer sees that the
//! grant is revoked, or the owner sees the copy and waits for its end.
//!
//! A peer's number in a table is that of a byte which it has locked through its mapping. The kernel drops the lock as
//! the peer exits, which tells the owner that a bit will never be cleared. Whoever takes that number next hands the bits
//! on to a number that nobody locks.

mod owner;
mod peer;

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use laneway_plugin_api::Result;
pub use owner::Grants;
pub use peer::{Mark, Pass, Passes};

use crate::file::Mapping;

/// Covers the key and the table.
const VERSION: u64 = 1;
/// How many words a plugin may add to the terms.
pub const NOTE: usize = 13;
const MARK_WORDS: usize = 15;
/// How many contexts can use one table at once.
const PEERS: u64 = 64 * MARK_WORDS as u64 - 1;
/// Stands for dead peers whose numbers are in use again. It is the last, so an owner that reads the marks in order cannot
/// miss one that is being handed on.
const DEPARTED: u64 = PEERS;

/// What a grant gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The memory's first byte, in its owner.
    pub address: u64,
    /// Its length.
    pub length: u64,
    /// The rights, as in a [`Registration`](laneway_plugin_api::Registration).
    pub access: u32,
    /// What else the plugin needs to reach it.
    pub note: [u64; NOTE],
}

/// The first entry describes the table: its stamp is the owner's identity, and its terms are that number's address in
/// the owner, the count of entries, and the owner's pid. Its marks are the peers that have come and not left in good order.
#[repr(C)]
struct Entry {
    /// Random, and zero unless the grant holds.
    stamp: AtomicU64,
    marks: [AtomicU64; MARK_WORDS],
    terms: [AtomicU64; 3 + NOTE],
}

impl Entry {
    fn terms(&self) -> Terms {
        let [address, length, access, note @ ..] = self.terms.each_ref().map(|word| word.load(Relaxed));
        Terms { address, length, access: access as u32, note }
    }

    fn set_terms(&self, Terms { address, length, access, note }: Terms) {
        let words = [address, length, access.into()].into_iter().chain(note);
        self.terms.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }

    /// A peer's word, and its bit there.
    fn mark(&self, peer: u64) -> (&AtomicU64, u64) {
        (&self.marks[peer as usize / 64], 1 << (peer % 64))
    }
}

struct Table(Mapping);

impl Table {
    fn map(file: impl AsFd, entries: usize) -> Result<Table> {
        Mapping::new(file, entries * size_of::<Entry>()).map(Table)
    }

    fn entries(&self) -> &[Entry] {
        // SAFETY: the mapping is aligned to a page and cannot shrink, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.0.base().cast(), self.0.length() / size_of::<Entry>()) }
    }
}

fn file_name(name: u64) -> String {
    format!("laneway-grants-{name:016x}")
}
