//! A queue for each label that has entries, threaded through a slot map so that any entry leaves in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use slotmap::{Key, SecondaryMap};

use crate::Map;

/// A pair is a queue's first and last entry, or an entry's two neighbours. Null keys stand for none.
pub(crate) struct Chains<L, K: Key> {
    ends: Map<L, (K, K)>,
    neighbours: SecondaryMap<K, (K, K)>,
}

impl<L, K: Key> Default for Chains<L, K> {
    fn default() -> Self {
        Chains { ends: Map::default(), neighbours: SecondaryMap::new() }
    }
}

impl<L: Hash + Eq, K: Key> Chains<L, K> {
    pub fn push(&mut self, label: L, key: K) {
        let (first, last) = self.ends.entry(label).or_default();
        self.neighbours.insert(key, (*last, K::null()));
        *self.neighbours.get_mut(std::mem::replace(last, key)).map_or(first, |before| &mut before.1) = key;
    }

    /// Takes an entry out, if it is in a queue.
    pub fn remove(&mut self, label: L, key: K) {
        if let (Some((before, after)), Entry::Occupied(mut ends)) =
            (self.neighbours.remove(key), self.ends.entry(label))
        {
            *self.neighbours.get_mut(before).map_or(&mut ends.get_mut().0, |before| &mut before.1) = after;
            *self.neighbours.get_mut(after).map_or(&mut ends.get_mut().1, |after| &mut after.0) = before;
            if ends.get().0.is_null() {
                ends.remove();
            }
        }
    }

    pub fn iter(&self, label: &L) -> impl Iterator<Item = K> + use<'_, L, K> {
        let first = self.ends.get(label).map(|ends| ends.0);
        std::iter::successors(first, |&key| Some(self.neighbours[key].1).filter(|after| !after.is_null()))
    }
}
