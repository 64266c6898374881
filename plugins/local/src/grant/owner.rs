//! Granting and revoking.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use laneway_plugin_api::{Key, Registration, Result};

use super::{DEPARTED, Entry, NOTE, Table, Terms, VERSION, file_name};
use crate::file::{is_unlocked, listed_pid, sealed_file};
use crate::identity;
use crate::system::{boot, encode, random};

/// Each further table is four times as long as the last, so that any number of grants takes few descriptors.
const FIRST_TABLE: usize = 256;

struct Owned {
    table: Table,
    file: OwnedFd,
    name: u64,
    /// The identity of the process that made it.
    process: u64,
    listed_pid: u64,
    /// Entries that are free again, and how many have ever been used.
    free: Vec<usize>,
    used: usize,
}

impl Owned {
    fn new(entries: usize) -> Result<Owned> {
        let (name, process) = (random()?, identity::own()?);
        let file = sealed_file(&file_name(name), entries * size_of::<Entry>())?;
        let table = Table::map(&file, entries)?;
        let (header, note) = (&table.entries()[0], [std::process::id().into(); NOTE]);
        header.set_terms(Terms { address: identity::address(), length: entries as u64, access: 0, note });
        header.stamp.store(process, SeqCst);
        Ok(Owned { table, file, name, process, listed_pid: listed_pid(), free: Vec::new(), used: 1 })
    }

    fn has_room(&self) -> bool {
        !self.free.is_empty() || self.used < self.table.entries().len()
    }
}

impl Drop for Owned {
    /// Peers keep their mappings, so a grant that was left would hold for good.
    fn drop(&mut self) {
        if identity::is_own(self.process) {
            self.table.entries()[1..self.used].iter().for_each(|entry| entry.stamp.store(0, SeqCst));
        }
    }
}

#[derive(Default)]
struct State {
    tables: Vec<Owned>,
    /// Since when a revoked grant has been held by the dead alone.
    orphaned: HashMap<u64, Instant>,
}

/// What one domain has granted.
pub struct Grants {
    state: Mutex<State>,
    afterlife: Duration,
}

impl Grants {
    /// A peer's copy is taken to go on for up to `afterlife` once that peer has exited, as a device's may.
    pub fn new(afterlife: Duration) -> Grants {
        Grants { state: Mutex::default(), afterlife }
    }

    /// Gives whoever has the result's key these terms.
    pub fn grant(&self, terms: Terms) -> Result<Registration> {
        let (stamp, process) = (random()?.max(1), identity::own()?);
        let tables = &mut self.state.lock().unwrap_or_else(PoisonError::into_inner).tables;
        let own = || tables.iter().enumerate().filter(|(_, it)| it.process == process);
        let number = own().find(|(_, it)| it.has_room()).map_or(tables.len(), |(number, _)| number);
        if number == tables.len() {
            let entries = FIRST_TABLE << (2 * own().count());
            tables.push(Owned::new(entries)?);
        }
        let owned = &mut tables[number];
        let index = owned.free.pop().unwrap_or(owned.used);
        owned.used = owned.used.max(index + 1);
        let entries = owned.table.entries();
        // A peer that reads these terms by an older key then finds that key's stamp gone.
        fence(Release);
        entries[index].set_terms(terms);
        entries[index].stamp.store(stamp, SeqCst);
        let (descriptor, count, index) = (owned.file.as_raw_fd() as u64, entries.len() as u64, index as u64);
        let key = encode(&[VERSION, boot(), owned.listed_pid, descriptor, owned.name, count, index, stamp]);
        Ok(Registration { handle: (number as u64) << 32 | index, key: Key::new(&key).unwrap_or(Key::EMPTY) })
    }

    /// See [`Domain::revoke`](laneway_plugin_api::Domain::revoke). A forked child leaves its parent's grants be.
    pub fn revoke(&self, handle: u64) -> bool {
        let State { tables, orphaned } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (owned, index) = (tables.get_mut((handle >> 32) as usize), handle as u32 as usize);
        let Some(owned) = owned.filter(|it| identity::is_own(it.process) && (1..it.used).contains(&index)) else {
            return true;
        };
        let entry = &owned.table.entries()[index];
        entry.stamp.store(0, SeqCst);
        let marks = entry.marks.each_ref().map(|word| word.load(SeqCst));
        if marks.iter().any(|&word| word != 0) {
            let mut holders = (0..=DEPARTED).filter(|&peer| marks[peer as usize / 64] >> (peer % 64) & 1 != 0);
            if !holders.all(|peer| is_unlocked(&owned.file, peer, 1))
                || orphaned.entry(handle).or_insert_with(Instant::now).elapsed() < self.afterlife
            {
                return false;
            }
            entry.marks.iter().for_each(|word| word.store(0, SeqCst));
        }
        orphaned.remove(&handle);
        owned.free.push(index);
        true
    }
}
