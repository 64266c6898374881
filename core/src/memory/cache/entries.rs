//! The cached registrations, and how each is known to be sound.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::host::Domain;

use super::Registered;
use super::watcher::{Watcher, mappings_of};

/// An adapter has room for millions.
const MAX_ENTRIES: usize = 1 << 17;
/// How many entries that start at or before a range are looked at for one that covers it.
const NEIGHBOURS: usize = 8;
/// How many mappings and refusals are remembered.
const REMEMBERED: usize = 32;

/// Refusals are forgotten once in this many sweeps, since their cause may pass.
const REFUSAL_SWEEPS: u32 = 50;

/// How the cache learns that an entry has gone stale.
#[derive(Clone)]
pub(super) enum Invalidation {
    /// It never does.
    Paging,
    /// From the watcher, or from Laneway's freeing of its own memory. Only such memory is locked.
    Pages,
    /// This engine no longer gives the address this buffer id.
    Buffer(Arc<Domain>, u64),
}

/// A registration that is wanted.
#[derive(Clone)]
pub(super) struct Wanted<'a> {
    pub domain: &'a Arc<Domain>,
    pub access: u32,
    pub range: Range<usize>,
    pub invalidation: Invalidation,
}

pub(super) enum Lookup {
    Found(Arc<Registered>),
    /// It can be [added](Entries::add) once it is made.
    Missing,
    CannotKeep,
}

struct Entry {
    registered: Arc<Registered>,
    invalidation: Invalidation,
    last_used: u64,
}

/// A domain's address, the rights, and the [kind](Invalidation::kind) of invalidation.
type BucketKey = (usize, u32, u8);

/// The entries with one key, by their starts and ends.
#[derive(Default)]
struct Bucket {
    entries: BTreeMap<(usize, usize), Entry>,
    /// None has ever been longer.
    longest: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Entries {
    buckets: BTreeMap<BucketKey, Bucket>,
    lookups: u64,
    /// What a domain would not register lately. To ask again can take as long as to succeed.
    refused: VecDeque<(BucketKey, Range<usize>, u64)>,
    sweeps: u32,
    /// Laneway's own allocations: their ends, by their starts.
    owned: BTreeMap<usize, usize>,
    /// Started on first use; then absent if that failed.
    watcher: Option<Option<Arc<Watcher>>>,
    /// What [`mappings_of`] has found lately, since asking it is slow, and whether that could be watched.
    mappings: VecDeque<(Range<usize>, bool)>,
}

impl Invalidation {
    const PAGES: u8 = 1;
    const BUFFER: u8 = 2;

    fn kind(&self) -> u8 {
        match self {
            Invalidation::Paging => 0,
            Invalidation::Pages => Invalidation::PAGES,
            Invalidation::Buffer(..) => Invalidation::BUFFER,
        }
    }

    fn id(&self) -> u64 {
        if let Invalidation::Buffer(_, id) = self { *id } else { 0 }
    }
}

impl Wanted<'_> {
    fn bucket_key(&self) -> BucketKey {
        (Arc::as_ptr(self.domain).addr(), self.access, self.invalidation.kind())
    }

    fn as_refusal(&self) -> (BucketKey, Range<usize>, u64) {
        (self.bucket_key(), self.range.clone(), self.invalidation.id())
    }
}

impl Bucket {
    /// One that is in use lasts until its holder lets go.
    fn drop_if(&mut self, should_evict: impl Fn(usize, &Entry) -> bool) {
        self.entries.retain(|&(start, end), entry| {
            let stays = !should_evict(start, entry);
            self.bytes -= if stays { 0 } else { end - start };
            stays
        });
    }

    fn drop_touched(&mut self, range: &Range<usize>) {
        let near = self.entries.range((range.start.saturating_sub(self.longest), 0)..(range.end.max(range.start), 0));
        for key in near.map(|(&key, _)| key).filter(|&(_, end)| range.start < end).collect::<Vec<_>>() {
            self.entries.remove(&key);
            self.bytes -= key.1 - key.0;
        }
    }
}

impl Entries {
    /// On a miss, it makes room within `limit` locked bytes.
    pub fn find(&mut self, wanted: &Wanted, limit: usize) -> Lookup {
        let (range, is_locked) = (&wanted.range, matches!(wanted.invalidation, Invalidation::Pages));
        let is_owned = self.owned.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end);
        let needs_watching = is_locked && !is_owned;
        if needs_watching && !self.watcher().is_some_and(Watcher::is_settled) {
            return Lookup::CannotKeep;
        }
        self.take_changes();
        self.lookups += 1;
        let bucket = self.buckets.get_mut(&wanted.bucket_key());
        let before = bucket.into_iter().flat_map(|bucket| bucket.entries.range_mut(..=(range.start, usize::MAX)).rev());
        let mut covering = before.take(NEIGHBOURS).filter(|((_, end), _)| range.end <= *end);
        if let Some((_, entry)) = covering.find(|(_, entry)| entry.invalidation.id() == wanted.invalidation.id()) {
            entry.last_used = self.lookups;
            return Lookup::Found(entry.registered.clone());
        }
        // Watching comes first, so that no change falls between the two.
        if self.refused.contains(&wanted.as_refusal()) || (needs_watching && self.watch(range).is_none()) {
            return Lookup::CannotKeep;
        }
        self.make_room(if is_locked { limit.saturating_sub(range.len()) } else { usize::MAX });
        Lookup::Missing
    }

    pub fn add(&mut self, wanted: Wanted, registered: Arc<Registered>) {
        let (bucket, Wanted { range, invalidation, .. }) =
            (self.buckets.entry(wanted.bucket_key()).or_default(), wanted);
        if bucket
            .entries
            .insert((range.start, range.end), Entry { registered, invalidation, last_used: self.lookups })
            .is_none()
        {
            (bucket.bytes, bucket.longest) = (bucket.bytes + range.len(), bucket.longest.max(range.len()));
        }
    }

    pub fn note_refusal(&mut self, wanted: &Wanted) {
        self.refused.truncate(REMEMBERED - 1);
        self.refused.push_front(wanted.as_refusal());
    }

    fn of_kind(&mut self, kind: u8) -> impl Iterator<Item = &mut Bucket> {
        self.buckets.iter_mut().filter(move |(bucket_key, _)| bucket_key.2 == kind).map(|(_, bucket)| bucket)
    }

    /// Drops the least recently used until at most `most` bytes are locked, and there is room for an entry.
    fn make_room(&mut self, most: usize) {
        let mut excess =
            self.of_kind(Invalidation::PAGES).map(|bucket| bucket.bytes).sum::<usize>().saturating_sub(most);
        let is_full = self.buckets.values().map(|bucket| bucket.entries.len()).sum::<usize>() >= MAX_ENTRIES;
        if excess == 0 && !is_full {
            return;
        }
        let buckets = || self.buckets.iter().filter(|(bucket_key, _)| is_full || bucket_key.2 == Invalidation::PAGES);
        let age = |(&(start, end), entry): (&(usize, usize), &Entry)| {
            (entry.last_used, if matches!(entry.invalidation, Invalidation::Pages) { end - start } else { 0 })
        };
        let mut ages: Vec<_> = buckets().flat_map(|(_, bucket)| bucket.entries.iter().map(age)).collect();
        ages.sort_unstable();
        // A share goes at once, so that a miss does not cost a look at every entry.
        let is_enough = |&(dropped, &(_, bytes)): &(usize, &(u64, usize))| {
            excess = excess.saturating_sub(bytes);
            excess == 0 && dropped >= ages.len() / 32
        };
        let newest = ages.iter().enumerate().find(is_enough).map_or(u64::MAX, |(_, &(last_used, _))| last_used);
        let buckets = self.buckets.iter_mut().filter(|(bucket_key, _)| is_full || bucket_key.2 == Invalidation::PAGES);
        buckets.for_each(|(_, bucket)| bucket.drop_if(|_, entry| entry.last_used <= newest));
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
        self.mappings.truncate(REMEMBERED - 1);
        self.mappings.push_front((whole, is_watched));
        is_watched.then_some(())
    }

    fn take_changes(&mut self) {
        let changes = self.watcher.iter().flatten().find_map(|watcher| watcher.take_changes());
        for range in changes.iter().flat_map(|changes| changes.ranges()) {
            self.mappings.retain(|(known, _)| known.end <= range.start || range.end <= known.start);
            self.of_kind(Invalidation::PAGES).for_each(|bucket| bucket.drop_touched(&range));
        }
    }

    pub fn sweep(&mut self) {
        self.take_changes();
        self.mappings.clear();
        self.sweeps = (self.sweeps + 1) % REFUSAL_SWEEPS;
        if self.sweeps == 0 {
            self.refused.clear();
        }
        let is_freed = |start: usize, entry: &Entry| match &entry.invalidation {
            Invalidation::Buffer(engine, id) => {
                engine.query(start as u64, false).is_none_or(|now| now.buffer_id != *id)
            }
            _ => false,
        };
        self.of_kind(Invalidation::BUFFER).for_each(|bucket| bucket.drop_if(is_freed));
    }

    /// Drops all that is not in use, and says whether there was any.
    pub fn evict_unused(&mut self) -> bool {
        self.buckets.values_mut().fold(false, |has_dropped, bucket| {
            let before = bucket.entries.len();
            bucket.drop_if(|_, entry| Arc::strong_count(&entry.registered) == 1);
            has_dropped || bucket.entries.len() < before
        })
    }

    pub fn own(&mut self, allocation: Range<usize>) {
        // What was mapped there before may have gone so lately that the watcher has yet to say so.
        self.of_kind(Invalidation::PAGES).for_each(|bucket| bucket.drop_touched(&allocation));
        self.owned.insert(allocation.start, allocation.end);
    }

    pub fn disown(&mut self, start: usize) {
        if let Some(end) = self.owned.remove(&start) {
            self.buckets.values_mut().for_each(|bucket| bucket.drop_touched(&(start..end)));
        }
    }

    pub fn forget(&mut self, domain: &Arc<Domain>) {
        self.buckets.retain(|bucket_key, _| bucket_key.0 != Arc::as_ptr(domain).addr());
        self.refused.retain(|(bucket_key, ..)| bucket_key.0 != Arc::as_ptr(domain).addr());
    }
}
