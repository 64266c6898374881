//! Doubly linked queues, threaded through a slot map so that any entry leaves in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use slotmap::{Key, SecondaryMap};

use crate::Map;

/// A queue's two ends, or an entry's two neighbours. Null keys stand for none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pair<K> {
    pub first: K,
    pub last: K,
}

/// The neighbours of the entries of any number of queues.
#[derive(Default)]
pub(crate) struct Threads<K: Key>(SecondaryMap<K, Pair<K>>);

impl<K: Key> Threads<K> {
    #[inline]
    pub fn push(&mut self, ends: &mut Pair<K>, key: K) {
        self.0.insert(key, Pair { first: ends.last, last: K::null() });
        *self.0.get_mut(ends.last).map_or(&mut ends.first, |before| &mut before.last) = key;
        ends.last = key;
    }

    #[inline]
    pub fn remove(&mut self, ends: &mut Pair<K>, key: K) {
        let Some(Pair { first: before, last: after }) = self.0.remove(key) else { return };
        *self.0.get_mut(before).map_or(&mut ends.first, |before| &mut before.last) = after;
        *self.0.get_mut(after).map_or(&mut ends.last, |after| &mut after.first) = before;
    }

    /// The entries from `key` to the end of its queue.
    #[inline]
    pub fn from(&self, mut key: K) -> impl Iterator<Item = K> {
        std::iter::from_fn(move || self.0.get(key).map(|links| std::mem::replace(&mut key, links.last)))
    }
}

/// A queue for each label that has entries.
pub(crate) struct Chains<L, K: Key> {
    ends: Map<L, Pair<K>>,
    threads: Threads<K>,
}

impl<L, K: Key> Default for Chains<L, K> {
    fn default() -> Self {
        Chains { ends: Map::default(), threads: Threads(SecondaryMap::new()) }
    }
}

impl<L: Hash + Eq, K: Key> Chains<L, K> {
    pub fn push(&mut self, label: L, key: K) {
        self.threads.push(self.ends.entry(label).or_default(), key);
    }

    pub fn remove(&mut self, label: L, key: K) {
        if let Entry::Occupied(mut ends) = self.ends.entry(label) {
            self.threads.remove(ends.get_mut(), key);
            if ends.get().first.is_null() {
                ends.remove();
            }
        }
    }

    pub fn iter(&self, label: &L) -> impl Iterator<Item = K> + use<'_, L, K> {
        self.threads.from(self.ends.get(label).map_or(K::null(), |ends| ends.first))
    }
}
