//! Using another process's grants.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use laneway_plugin_api::{Code, Error, Key, Registration, Result};
use rustix::fs::OFlags;

use super::{Entry, PEERS, Table, Terms, VERSION, file_name};
use crate::file::{has_closed, lock, open_theirs, stale};
use crate::system::{boot, decode, random};

/// A table that this process has mapped, and has a number in.
struct Joined {
    table: Table,
    /// The owner's pid, its descriptor of the table, and the table's name.
    origin: [u64; 3],
    peer: u64,
    process: u32,
    /// How many marks this side has on each entry.
    counts: Mutex<Vec<u32>>,
}

impl Joined {
    fn new([pid, descriptor, name, entries]: [u64; 4]) -> Result<Joined> {
        let unseen = |cause: Error| Code::Unreachable.because(cause.text().to_owned());
        let file = open_theirs(pid, descriptor, &file_name(name), OFlags::RDWR).map_err(unseen)?;
        let (table, first) = (Table::map(&file, entries as usize)?, random()? % PEERS);
        let peer = (first..first + PEERS).map(|at| at % PEERS).find(|&peer| lock(&file, peer, 1, true).is_ok());
        let peer = peer.ok_or_else(|| Code::Exhausted.because(format!("{PEERS} other peers reach this memory")))?;
        let (present, bit) = table.entries()[0].mark(peer);
        if present.fetch_or(bit, SeqCst) & bit != 0 {
            // The last to have this number has died.
            let left = table.entries()[1..].iter().map(|entry| entry.mark(peer).0);
            left.filter(|word| word.load(SeqCst) & bit != 0).for_each(|word| _ = word.fetch_and(!bit, SeqCst));
        }
        let (origin, counts) = ([pid, descriptor, name], Mutex::new(vec![0; entries as usize]));
        Ok(Joined { table, origin, peer, process: std::process::id(), counts })
    }

    fn counts(&self) -> MutexGuard<'_, Vec<u32>> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let (present, bit) = self.table.entries()[0].mark(self.peer);
            present.fetch_and(!bit, SeqCst);
        }
    }
}

/// The tables that one domain uses.
#[derive(Default)]
pub struct Passes(Mutex<HashMap<[u64; 4], Weak<Joined>>>);

impl Passes {
    /// Reads the key of a grant. It fails as denied only if that is known to be revoked.
    pub fn open(&self, key: &Key) -> Result<Pass> {
        let damaged = || Code::Invalid.because("the key is damaged, or of another release");
        let Some([VERSION, host, pid, descriptor, name, entries, index, stamp]) = decode(key.as_bytes()) else {
            return Err(damaged());
        };
        if host != boot() {
            return Err(Code::Unsupported.because("the key is from another host"));
        }
        if !(1..entries).contains(&index) || entries > u32::MAX.into() || stamp == 0 {
            return Err(damaged());
        }
        let (table, mut known) =
            ([pid, descriptor, name, entries], self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let joined = match known.get(&table).and_then(Weak::upgrade).filter(|it| it.process == std::process::id()) {
            Some(joined) => joined,
            None => {
                let joined = Arc::new(Joined::new(table)?);
                known.retain(|_, it| it.strong_count() > 0);
                known.insert(table, Arc::downgrade(&joined));
                joined
            }
        };
        let (index, entry) = (index as usize, &joined.table.entries()[index as usize]);
        // The terms are read between two looks at the stamp, so they are this grant's.
        let (before, terms, (), after) =
            (entry.stamp.load(SeqCst), entry.terms(), fence(Acquire), entry.stamp.load(SeqCst));
        if [before, after] == [stamp; 2] { Ok(Pass { joined, index, stamp, terms }) } else { Err(stale()) }
    }
}

/// A peer's grant.
pub struct Pass {
    joined: Arc<Joined>,
    index: usize,
    stamp: u64,
    terms: Terms,
}

impl Pass {
    /// What it gives.
    #[inline]
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    fn entry(&self) -> &Entry {
        &self.joined.table.entries()[self.index]
    }

    /// The owner's pid in its own namespace, and the address and value of a word that only the owner has there.
    pub fn owner(&self) -> (u32, u64, u64) {
        let header = &self.joined.table.entries()[0];
        let Terms { address, note: [pid, ..], .. } = header.terms();
        (pid as u32, address, header.stamp.load(SeqCst))
    }

    /// Whether the owner has exited, which revokes nothing. It costs a system call.
    pub fn is_orphaned(&self) -> bool {
        let [pid, descriptor, name] = self.joined.origin;
        has_closed(pid, descriptor, &file_name(name))
    }

    /// Whether the grant still holds. Only a [mark](Pass::mark) keeps it so.
    pub fn is_live(&self) -> bool {
        self.entry().stamp.load(SeqCst) == self.stamp
    }

    /// Fails unless the terms allow a put or a get of these bytes.
    #[inline]
    pub fn check(&self, is_put: bool, offset: u64, length: u64) -> Result<()> {
        let right = if is_put { Registration::WRITE } else { Registration::READ };
        if self.terms.access & right != 0 && offset.checked_add(length).is_some_and(|end| end <= self.terms.length) {
            return Ok(());
        }
        Err(Code::Denied.because("the key does not allow this access"))
    }

    /// Keeps the owner from ending the grant while the result lives. It fails if that has begun to.
    pub fn mark(&self) -> Result<Mark> {
        let mut counts = self.joined.counts();
        counts[self.index] += 1;
        let (word, bit) = self.entry().mark(self.joined.peer);
        word.fetch_or(bit, SeqCst);
        drop(counts);
        let mark = Mark { joined: self.joined.clone(), index: self.index };
        if self.is_live() { Ok(mark) } else { Err(Code::Denied.because("the key was revoked")) }
    }
}

/// Tells a grant's owner that a copy is under way.
pub struct Mark {
    joined: Arc<Joined>,
    index: usize,
}

impl Drop for Mark {
    fn drop(&mut self) {
        let mut counts = self.joined.counts();
        counts[self.index] -= 1;
        if counts[self.index] == 0 {
            let (word, bit) = self.joined.table.entries()[self.index].mark(self.joined.peer);
            word.fetch_and(!bit, SeqCst);
        }
    }
}
