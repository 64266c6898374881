//! Messages that wait for a receive.

use std::collections::VecDeque;

use slotmap::{Key, SlotMap};

use super::{NEAR, Pattern};
use crate::collections::{Chains, Pair, Threads};
use crate::engine::{Arrival, UnexpectedKey};

#[derive(Default)]
pub(in crate::engine) struct Unexpected {
    /// The newest messages, for as long as nothing needs a key for them. All the others are older.
    recent: VecDeque<Arrival>,
    /// Each with whether it is in the index.
    messages: SlotMap<UnexpectedKey, (Arrival, bool)>,
    /// The order of arrival.
    order: Threads<UnexpectedKey>,
    ends: Pair<UnexpectedKey>,
    /// This and all after it are not in the index.
    first_unindexed: UnexpectedKey,
    /// By tag and origin, and by tag alone.
    by_both: Chains<(u64, u64), UnexpectedKey>,
    by_tag: Chains<u64, UnexpectedKey>,
}

impl Unexpected {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.len() | self.messages.len() == 0
    }

    /// Adds an eager message, and returns it to be filled in place.
    #[inline(always)]
    pub fn push_eager(&mut self, arrival: Arrival) -> Option<&mut Arrival> {
        self.recent.push_back(arrival);
        self.recent.back_mut()
    }

    /// The oldest message, if it matches and has no key.
    #[inline(always)]
    pub fn first_if_matching(&mut self, pattern: &Pattern) -> Option<&mut Arrival> {
        self.recent.front_mut().filter(|it| self.messages.is_empty() && pattern.matches(it.word, it.source.origin))
    }

    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.recent.pop_front();
    }

    fn give_keys(&mut self) {
        while let Some(arrival) = self.recent.pop_front() {
            self.insert(arrival);
        }
    }

    pub fn push(&mut self, arrival: Arrival) -> UnexpectedKey {
        self.give_keys();
        self.insert(arrival)
    }

    fn insert(&mut self, arrival: Arrival) -> UnexpectedKey {
        let key = self.messages.insert((arrival, false));
        self.order.push(&mut self.ends, key);
        if self.first_unindexed.is_null() {
            self.first_unindexed = key;
        }
        key
    }

    /// The oldest message that matches. With a mask, this looks at every older one.
    pub fn find(&mut self, pattern: &Pattern) -> Option<UnexpectedKey> {
        self.give_keys();
        let is_exact = pattern.selector.mask == u64::MAX;
        let reach = if is_exact { NEAR } else { usize::MAX };
        let matches =
            |&key: &UnexpectedKey| pattern.matches(self.messages[key].0.word, self.messages[key].0.source.origin);
        let near = self.order.from(self.ends.first).take(reach).find(matches);
        if near.is_some() || self.messages.len() <= reach {
            return near;
        }
        for key in self.order.from(std::mem::take(&mut self.first_unindexed)) {
            let (arrival, is_indexed) = &mut self.messages[key];
            *is_indexed = true;
            self.by_both.push((arrival.word, arrival.source.origin), key);
            self.by_tag.push(arrival.word, key);
        }
        match pattern.origin {
            Pattern::ANYONE => self.by_tag.iter(&pattern.selector.tag).next(),
            origin => self.by_both.iter(&(pattern.selector.tag, origin)).next(),
        }
    }

    pub fn take(&mut self, pattern: &Pattern) -> Option<Arrival> {
        self.find(pattern).and_then(|key| self.remove(key))
    }

    /// Takes the messages that were [pushed](Unexpected::push) and are `wanted`.
    pub fn take_all(&mut self, wanted: impl Fn(&Arrival) -> bool) -> Vec<Arrival> {
        let keys: Vec<_> = self.order.from(self.ends.first).filter(|&key| wanted(&self.messages[key].0)).collect();
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    pub fn get(&self, key: UnexpectedKey) -> Option<&Arrival> {
        self.messages.get(key).map(|(arrival, _)| arrival)
    }

    pub fn remove(&mut self, key: UnexpectedKey) -> Option<Arrival> {
        let (arrival, is_indexed) = self.messages.remove(key)?;
        if is_indexed {
            self.by_both.remove((arrival.word, arrival.source.origin), key);
            self.by_tag.remove(arrival.word, key);
        } else if self.first_unindexed == key {
            self.first_unindexed = self.order.from(key).nth(1).unwrap_or_default();
        }
        self.order.remove(&mut self.ends, key);
        Some(arrival)
    }
}
