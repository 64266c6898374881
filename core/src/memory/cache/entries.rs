//! The cached registrations, and how each is known to be sound.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::Result;
use laneway_plugin_api::host::Domain;

use super::Registered;
use super::watcher::{Watcher, mappings_of};

const MAX_ENTRIES: usize = 1024;
/// How many entries that start at or before a range are looked at for one that covers it.
const NEIGHBOURS: usize = 8;
const REMEMBERED_MAPPINGS: usize = 32;

/// How the cache learns that an entry has gone stale.
pub(super) enum Proof {
    /// It never does.
    Paging,
    /// From the watcher, or from Laneway's freeing of its own memory.
    Pages,
    /// This engine no longer gives the address this buffer id.
    Buffer(Arc<Domain>, u64),
}

struct Entry {
    registered: Arc<Registered>,
    proof: Proof,
    last_used: u64,
}

/// A domain's address, the rights, and the range's start and end.
type Key = (usize, u32, usize, usize);

#[derive(Default)]
pub(super) struct Entries {
    all: BTreeMap<Key, Entry>,
    bytes: usize,
    lookups: u64,
    /// Laneway's own allocations: their ends, by their starts.
    owned: BTreeMap<usize, usize>,
    /// Started on first use; then absent if that failed.
    watcher: Option<Option<Arc<Watcher>>>,
    /// What [`mappings_of`] has found lately, since asking it is slow, and whether that could be watched.
    mappings: VecDeque<(Range<usize>, bool)>,
}

impl Entries {
    /// `None` means that the range cannot be cached now.
    pub fn find_or_add(
        &mut self,
        (domain, access): (&Arc<Domain>, u32),
        range: Range<usize>,
        proof: Proof,
        limit: usize,
        register: impl FnOnce() -> Result<Arc<Registered>>,
    ) -> Option<Result<Arc<Registered>>> {
        let is_owned = self.owned.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end);
        let needs_watching = matches!(proof, Proof::Pages) && !is_owned;
        if range.len() > limit || (needs_watching && !self.watcher()?.is_settled()) {
            return None;
        }
        self.take_changes();
        self.lookups += 1;
        let key = (Arc::as_ptr(domain).addr(), access, range.start, range.end);
        let before = self.all.range_mut((key.0, access, 0, 0)..=(key.0, access, range.start, usize::MAX));
        let is_it = |(key, entry): &(&Key, &mut Entry)| range.end <= key.3 && entry.proof.id() == proof.id();
        if let Some((_, entry)) = before.rev().take(NEIGHBOURS).find(is_it) {
            entry.last_used = self.lookups;
            return Some(Ok(entry.registered.clone()));
        }
        // Watching comes first, so that no change falls between the two.
        if needs_watching {
            self.watch(&range)?;
        }
        self.remove(&key);
        while self.all.len() == MAX_ENTRIES || self.bytes + range.len() > limit {
            let oldest = *self.all.iter().min_by_key(|(_, entry)| entry.last_used)?.0;
            self.remove(&oldest);
        }
        Some(register().inspect(|registered| {
            self.bytes += range.len();
            self.all.insert(key, Entry { registered: registered.clone(), proof, last_used: self.lookups });
        }))
    }

    fn watcher(&mut self) -> Option<&Watcher> {
        self.watcher.get_or_insert_with(|| Watcher::open().and_then(Watcher::start).ok()).as_deref()
    }

    fn watch(&mut self, range: &Range<usize>) -> Option<()> {
        let holds = |(known, _): &&(Range<usize>, bool)| known.start <= range.start && range.end <= known.end;
        if let Some((whole, was_watched)) = self.mappings.iter().find(holds).cloned() {
            // Part of it may have been mapped anew just before the first watch.
            return was_watched.then(|| self.watcher()?.watch(&whole).ok())?;
        }
        let (whole, is_private) = mappings_of(range).ok()?;
        let is_watched = is_private && self.watcher()?.watch(&whole).is_ok();
        self.mappings.truncate(REMEMBERED_MAPPINGS - 1);
        self.mappings.push_front((whole, is_watched));
        is_watched.then_some(())
    }

    fn remove(&mut self, key: &Key) {
        if self.all.remove(key).is_some() {
            self.bytes -= key.3 - key.2;
        }
    }

    /// Drops entries, and says whether there were any. One that is in use lasts until its holder lets go.
    fn drop_if(&mut self, is_doomed: impl Fn(Range<usize>, &Entry) -> bool) -> bool {
        let before = self.all.len();
        self.all.retain(|&(.., start, end), entry| {
            let stays = !is_doomed(start..end, entry);
            self.bytes -= if stays { 0 } else { end - start };
            stays
        });
        self.all.len() < before
    }

    fn take_changes(&mut self) {
        if let Some(changes) = self.watcher.iter().flatten().find_map(|watcher| watcher.take_changes()) {
            self.mappings.retain(|(mappings, _)| !changes.touch(mappings));
            self.drop_if(|range, entry| matches!(entry.proof, Proof::Pages) && changes.touch(&range));
        }
    }

    pub fn sweep(&mut self) {
        self.take_changes();
        self.mappings.clear();
        self.drop_if(|range, entry| match &entry.proof {
            Proof::Buffer(engine, id) => engine.query(range.start as u64, false).is_none_or(|now| now.buffer_id != *id),
            _ => false,
        });
    }

    pub fn shed(&mut self) -> bool {
        self.drop_if(|_, entry| Arc::strong_count(&entry.registered) == 1)
    }

    pub fn own(&mut self, allocation: Range<usize>) {
        self.owned.insert(allocation.start, allocation.end);
    }

    pub fn disown(&mut self, start: usize) {
        if let Some(end) = self.owned.remove(&start) {
            self.drop_if(|range, _| range.start < end && start < range.end);
        }
    }

    pub fn forget(&mut self, domain: &Arc<Domain>) {
        self.drop_if(|_, entry| Arc::ptr_eq(&entry.registered.domain, domain));
    }
}

impl Proof {
    fn id(&self) -> u64 {
        if let Proof::Buffer(_, id) = self { *id } else { 0 }
    }
}
