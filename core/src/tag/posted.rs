//! Receives that wait for a message.

use slotmap::{DefaultKey, SlotMap};

use super::{NEAR, Pattern, Selector};
use crate::Map;
use crate::collections::{Chains, List};
use crate::request::{Op, RawRequest};

/// A mask, and whether the receive names its peer. A message is looked up once for each that is in use.
type Form = (u64, bool);

fn form_of(pattern: Pattern) -> Form {
    (pattern.selector.mask, pattern.origin != Pattern::ANYONE)
}

#[derive(Default)]
pub(super) struct Posted {
    /// The newest receives, in order. All in the index are older.
    recent: List<RawRequest>,
    /// With how many receives in the index have each.
    forms: Vec<(Form, usize)>,
    /// Each with its place in the order of posting.
    indexed: SlotMap<DefaultKey, (u64, Op)>,
    next_place: u64,
    by_address: Map<usize, DefaultKey>,
    by_pattern: Chains<Pattern, DefaultKey>,
    by_origin: Chains<u64, DefaultKey>,
}

impl Posted {
    #[inline]
    pub fn push(&self, op: Op) {
        self.recent.push(op);
    }

    /// Takes the oldest receive that matches, if it `suits` and a short search finds it. The error says whether a long one might.
    #[inline(always)]
    pub fn take_near(&mut self, tag: u64, origin: u64, suits: impl Fn(Op) -> bool) -> Result<Op, bool> {
        if !self.forms.is_empty() {
            return Err(true);
        }
        self.recent.take(NEAR, |op| Pattern::load(op).matches(tag, origin), suits)
    }

    /// The same, wherever it is.
    #[inline(never)]
    pub fn take_far(&mut self, tag: u64, origin: u64, suits: impl Fn(Op) -> bool) -> Option<Op> {
        let mut found = self.look_up(tag, origin);
        if found.is_none() {
            match self.recent.take(NEAR, |op| Pattern::load(op).matches(tag, origin), &suits) {
                Err(true) => self.index_recent(),
                found => return found.ok(),
            }
            found = self.look_up(tag, origin);
        }
        found.filter(|&op| suits(op)).inspect(|&op| _ = self.unindex(op))
    }

    pub fn iter(&self) -> impl Iterator<Item = Op> {
        self.indexed.values().map(|&(_, op)| op).chain(self.recent.iter())
    }

    /// Whether any receive matches.
    pub fn awaits(&mut self, tag: u64, origin: u64) -> bool {
        self.index_recent();
        self.look_up(tag, origin).is_some()
    }

    fn look_up(&self, tag: u64, origin: u64) -> Option<Op> {
        let oldest_of_form = |&((mask, names_peer), _): &(Form, usize)| {
            let origin = if names_peer { origin } else { Pattern::ANYONE };
            self.indexed.get(self.by_pattern.iter(&Pattern { selector: Selector::masked(tag, mask), origin }).next()?)
        };
        self.forms.iter().filter_map(oldest_of_form).min_by_key(|(place, _)| place).map(|&(_, op)| op)
    }

    fn index_recent(&mut self) {
        while let Some(op) = self.recent.pop() {
            self.next_place += 1;
            let (key, pattern) = (self.indexed.insert((self.next_place, op)), Pattern::load(op));
            self.by_address.insert(op.as_ptr().addr(), key);
            self.by_pattern.push(pattern, key);
            if pattern.origin != Pattern::ANYONE {
                self.by_origin.push(pattern.origin, key);
            }
            match self.forms.iter_mut().find(|(form, _)| *form == form_of(pattern)) {
                Some((_, count)) => *count += 1,
                None => self.forms.push((form_of(pattern), 1)),
            }
        }
    }

    /// Says whether it was in the index.
    fn unindex(&mut self, op: Op) -> bool {
        let (Some(key), pattern) = (self.by_address.remove(&op.as_ptr().addr()), Pattern::load(op)) else {
            return false;
        };
        self.indexed.remove(key);
        self.by_pattern.remove(pattern, key);
        if pattern.origin != Pattern::ANYONE {
            self.by_origin.remove(pattern.origin, key);
        }
        self.forms.retain_mut(|(form, count)| {
            *count -= usize::from(*form == form_of(pattern));
            *count > 0
        });
        true
    }

    pub fn remove(&mut self, op: Op) {
        if !self.unindex(op) && self.recent.take(NEAR, |other| other == op, |_| true).is_err() {
            self.index_recent();
            self.unindex(op);
        }
    }

    /// Takes every receive that names `origin` and is `wanted`.
    pub fn take_from(&mut self, origin: u64, wanted: impl Fn(Op) -> bool) -> Vec<Op> {
        self.index_recent();
        let taken: Vec<_> =
            self.by_origin.iter(&origin).map(|key| self.indexed[key].1).filter(|&op| wanted(op)).collect();
        taken.iter().for_each(|&op| _ = self.unindex(op));
        taken
    }
}
