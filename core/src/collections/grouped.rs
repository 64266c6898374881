//! A slot map whose entries each belong to a link or an endpoint, whose end must find them without a search.

use std::ops::{Index, IndexMut};

use slotmap::{Key, SecondaryMap, SlotMap};

struct Entry<G, K, V> {
    value: V,
    group: G,
    /// Its neighbours in the group. Null keys stand for none.
    older: K,
    newer: K,
}

/// An entry may outlive its group, or have the null key for one. It is then found by its own key alone.
pub(crate) struct Grouped<G: Key, K: Key, V> {
    entries: SlotMap<K, Entry<G, K, V>>,
    newest: SecondaryMap<G, K>,
}

impl<G: Key, K: Key, V> Default for Grouped<G, K, V> {
    fn default() -> Self {
        Grouped { entries: SlotMap::default(), newest: SecondaryMap::new() }
    }
}

impl<G: Key, K: Key, V> Grouped<G, K, V> {
    #[inline]
    pub fn insert(&mut self, group: G, value: V) -> K {
        self.insert_with_key(group, |_| value)
    }

    #[inline]
    pub fn insert_with_key(&mut self, group: G, value: impl FnOnce(K) -> V) -> K {
        let older = self.newest.get(group).copied().unwrap_or_default();
        let key = self.entries.insert_with_key(|key| Entry { value: value(key), group, older, newer: K::null() });
        self.newest.insert(group, key);
        if let Some(older) = self.entries.get_mut(older) {
            older.newer = key;
        }
        key
    }

    #[inline]
    pub fn remove(&mut self, key: K) -> Option<V> {
        let Entry { value, group, older, newer } = self.entries.remove(key)?;
        if let Some(older) = self.entries.get_mut(older) {
            older.newer = newer;
        }
        if let Some(link) = self.entries.get_mut(newer).map(|newer| &mut newer.older).or(self.newest.get_mut(group)) {
            *link = older;
        }
        Some(value)
    }

    #[inline]
    pub fn get(&self, key: K) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        self.entries.get_mut(key).map(|entry| &mut entry.value)
    }

    /// A group's entries, oldest first.
    pub fn of(&self, group: G) -> Vec<K> {
        let (mut keys, mut key) = (Vec::new(), self.newest.get(group).copied().unwrap_or_default());
        while let Some(entry) = self.entries.get(key) {
            keys.push(std::mem::replace(&mut key, entry.older));
        }
        keys.reverse();
        keys
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl<G: Key, K: Key, V> Index<K> for Grouped<G, K, V> {
    type Output = V;

    #[inline]
    fn index(&self, key: K) -> &V {
        &self.entries[key].value
    }
}

impl<G: Key, K: Key, V> IndexMut<K> for Grouped<G, K, V> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut V {
        &mut self.entries[key].value
    }
}

#[cfg(test)]
mod tests {
    use slotmap::DefaultKey;

    use super::*;

    #[test]
    fn a_group_lists_its_own_entries_in_order_as_groups_and_entries_come_and_go() {
        let (mut random, mut live) = (fastrand::Rng::with_seed(1), SlotMap::<DefaultKey, ()>::new());
        let mut groups = [(); 4].map(|()| live.insert(()));
        let (mut grouped, mut model) = (Grouped::<_, DefaultKey, _>::default(), Vec::new());
        for value in 0..5000 {
            let group = &mut groups[random.usize(..4)];
            match random.u8(..20) {
                0 => *group = live.remove(*group).map(|()| live.insert(())).unwrap(),
                1..9 => model.push((*group, grouped.insert(*group, value), value)),
                _ if model.is_empty() => assert!(grouped.is_empty()),
                _ => {
                    let (_, key, value) = model.remove(random.usize(..model.len()));
                    assert_eq!(grouped.remove(key), Some(value));
                }
            }
            for group in groups {
                let own: Vec<_> = model.iter().filter(|it| it.0 == group).map(|it| it.1).collect();
                assert_eq!(grouped.of(group), own);
            }
        }
    }
}
