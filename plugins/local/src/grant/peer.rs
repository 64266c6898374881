//! Using another process's grants.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use laneway_plugin_api::{Code, Error, Key, Registration, Result};
use rustix::fs::OFlags;
use rustix::mm::{Advice, madvise};

use super::{DEPARTED, Entry, PEERS, Table, Terms, VERSION, file_name};
use crate::file::{has_closed, lock, open_theirs};
use crate::identity;
use crate::system::{boot, decode, failed, random};

/// A table that this process has mapped, and has a number in.
struct Joined {
    /// A forked child lacks the mapping.
    table: ManuallyDrop<Table>,
    /// The owner's pid, its descriptor of the table, and the table's name.
    origin: [u64; 3],
    peer: u64,
    /// The identity of the process that joined.
    process: u64,
    owner: (u32, u64, u64),
    /// How many marks this side has on each entry.
    counts: Mutex<Vec<u32>>,
}

impl Joined {
    fn new([pid, descriptor, name, entries]: [u64; 4]) -> Result<Joined> {
        let unseen = |cause: Error| match cause.code() {
            Code::Denied => Code::Unreachable.because("the memory's owner has exited, or is not in this /proc"),
            _ => cause,
        };
        let (process, first) = (identity::own()?, random()? % PEERS);
        let file = open_theirs(pid, descriptor, &file_name(name), OFlags::RDWR).map_err(unseen)?;
        let table = Table::map(&file, entries as usize)?;
        // SAFETY: the mapping is this table's own. A child that had it would keep the lock after this process has died.
        unsafe { madvise(table.0.base().cast(), table.0.length(), Advice::LinuxDontFork) }
            .map_err(|errno| failed("keep shared memory from children", errno))?;
        let header = &table.entries()[0];
        let (identity, Terms { address, length, note: [own_pid, ..], .. }) =
            (header.stamp.load(SeqCst), header.terms());
        if length != entries {
            return Err(damaged());
        }
        let peer = (first..first + PEERS).map(|at| at % PEERS).find(|&peer| lock(&file, peer, 1, true).is_ok());
        let peer = peer.ok_or_else(|| Code::Exhausted.because(format!("{PEERS} other peers reach this memory")))?;
        let (present, bit) = header.mark(peer);
        if present.fetch_or(bit, SeqCst) & bit != 0 {
            // The last to have this number has died, but its device may still be copying.
            for entry in table.entries()[1..].iter().filter(|entry| entry.mark(peer).0.load(SeqCst) & bit != 0) {
                let (word, departed) = entry.mark(DEPARTED);
                word.fetch_or(departed, SeqCst);
                entry.mark(peer).0.fetch_and(!bit, SeqCst);
            }
        }
        let (owner, counts) = ((own_pid as u32, address, identity), Mutex::new(vec![0; entries as usize]));
        Ok(Joined { table: ManuallyDrop::new(table), origin: [pid, descriptor, name], peer, process, owner, counts })
    }

    /// None in a forked child.
    #[inline]
    fn entry(&self, index: usize) -> Option<&Entry> {
        identity::is_own(self.process).then(|| &self.table.entries()[index])
    }

    fn counts(&self) -> MutexGuard<'_, Vec<u32>> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if let Some((present, bit)) = self.entry(0).map(|header| header.mark(self.peer)) {
            present.fetch_and(!bit, SeqCst);
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.table) };
        }
    }
}

fn damaged() -> Error {
    Code::Invalid.because("the key is damaged, or of another release")
}

fn revoked() -> Error {
    Code::Denied.because("the key was revoked")
}

/// The tables that one domain uses.
#[derive(Default)]
pub struct Passes(Mutex<HashMap<[u64; 4], Weak<Joined>>>);

impl Passes {
    /// Reads the key of a grant. It fails as denied only if that is known to be revoked.
    pub fn open(&self, key: &Key) -> Result<Pass> {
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
        let joined = match known.get(&table).and_then(Weak::upgrade).filter(|it| identity::is_own(it.process)) {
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
        if [before, after] == [stamp; 2] { Ok(Pass { joined, index, stamp, terms }) } else { Err(revoked()) }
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

    /// The owner's pid in its own namespace, and the address and value of a word that only the owner has there.
    pub fn owner(&self) -> (u32, u64, u64) {
        self.joined.owner
    }

    /// Whether the owner has exited, which revokes nothing. It costs a system call.
    pub fn is_orphaned(&self) -> bool {
        let [pid, descriptor, name] = self.joined.origin;
        has_closed(pid, descriptor, &file_name(name))
    }

    /// Whether the grant still holds for this process. Only a [mark](Pass::mark) keeps it so.
    pub fn is_live(&self) -> bool {
        self.joined.entry(self.index).is_some_and(|entry| entry.stamp.load(SeqCst) == self.stamp)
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

    /// Keeps the owner from ending the grant while the result lives. It fails if that has begun to, and in a forked child.
    pub fn mark(&self) -> Result<Mark> {
        let inherited = || Code::Unreachable.because("a forked child cannot use its parent's attachment");
        let (word, bit) = self.joined.entry(self.index).ok_or_else(inherited)?.mark(self.joined.peer);
        // Tries that are bound to fail must not keep the owner waiting.
        if !self.is_live() {
            return Err(revoked());
        }
        let mut counts = self.joined.counts();
        counts[self.index] += 1;
        word.fetch_or(bit, SeqCst);
        drop(counts);
        let mark = Mark { joined: self.joined.clone(), index: self.index };
        if self.is_live() { Ok(mark) } else { Err(revoked()) }
    }
}

/// Tells a grant's owner that a copy is under way. A forked child's copy of it means nothing.
pub struct Mark {
    joined: Arc<Joined>,
    index: usize,
}

impl Drop for Mark {
    fn drop(&mut self) {
        let Some(entry) = self.joined.entry(self.index) else { return };
        let mut counts = self.joined.counts();
        counts[self.index] -= 1;
        if counts[self.index] == 0 {
            let (word, bit) = entry.mark(self.joined.peer);
            word.fetch_and(!bit, SeqCst);
        }
    }
}
