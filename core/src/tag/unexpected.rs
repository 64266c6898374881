//! Messages that wait for a receive.

use std::cell::Cell;

use slotmap::{DefaultKey, SlotMap};

use super::{NEAR, Pattern};
use crate::Map;
use crate::clock::Time;
use crate::collections::{BoxList, Chains};
use crate::key::EndpointKey;
use crate::message::{Arrival, Body, Envelope};

#[derive(Default)]
pub(super) struct Unexpected {
    /// The newest messages, in order. All in the index are older.
    recent: BoxList<Arrival>,
    indexed: SlotMap<DefaultKey, Box<Arrival>>,
    in_order: Chains<(), DefaultKey>,
    by_tag: Chains<u64, DefaultKey>,
    by_tag_and_origin: Chains<(u64, u64), DefaultKey>,
    by_send: Map<(EndpointKey, u64), DefaultKey>,
}

fn send_of(message: &Envelope) -> Option<(EndpointKey, u64)> {
    if let Body::Rendezvous(send) = message.body { Some((message.source.key, send)) } else { None }
}

impl Unexpected {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.indexed.is_empty()
    }

    #[inline]
    pub fn push(&mut self, mut arrival: Box<Arrival>, now: Time) {
        arrival.since = now;
        self.recent.push(arrival);
    }

    /// Visits each, the oldest first.
    pub fn for_each(&self, mut visit: impl FnMut(&Arrival)) {
        self.in_order.iter(&()).for_each(|key| visit(&self.indexed[key]));
        self.recent.for_each(visit);
    }

    /// Takes the oldest message that matches.
    #[inline(always)]
    pub fn take(&mut self, pattern: Pattern) -> Option<Box<Arrival>> {
        if self.indexed.is_empty() {
            match self.recent.take(NEAR, |it| pattern.matches(it.envelope.word, it.envelope.source.origin), |_| true) {
                Err(true) => {}
                found => return found.ok(),
            }
        }
        self.take_far(pattern, |_| true)
    }

    pub fn peek(&mut self, pattern: Pattern) -> Option<Envelope> {
        let found = Cell::new(None);
        self.take_far(pattern, |it| {
            found.set(Some(it.envelope));
            false
        });
        found.get()
    }

    /// Takes it wherever it is, if it `suits`. With a mask, this looks at every older one.
    #[inline(never)]
    fn take_far(&mut self, pattern: Pattern, suits: impl Fn(&Arrival) -> bool) -> Option<Box<Arrival>> {
        let mut found = if self.indexed.is_empty() { None } else { self.look_up(&pattern) };
        if found.is_none() {
            let reach = if pattern.selector.mask == u64::MAX { NEAR } else { usize::MAX };
            match self.recent.take(reach, |it| pattern.matches(it.envelope.word, it.envelope.source.origin), &suits) {
                Err(true) => self.index_recent(),
                found => return found.ok(),
            }
            found = self.look_up(&pattern);
        }
        self.unindex(found.filter(|&key| suits(&self.indexed[key]))?)
    }

    fn look_up(&self, pattern: &Pattern) -> Option<DefaultKey> {
        match (pattern.selector.mask, pattern.origin) {
            (u64::MAX, Pattern::ANYONE) => self.by_tag.iter(&pattern.selector.tag).next(),
            (u64::MAX, origin) => self.by_tag_and_origin.iter(&(pattern.selector.tag, origin)).next(),
            _ => self.in_order.iter(&()).find(|&key| {
                pattern.matches(self.indexed[key].envelope.word, self.indexed[key].envelope.source.origin)
            }),
        }
    }

    fn index_recent(&mut self) {
        while let Some(arrival) = self.recent.pop() {
            let (message, key) = (arrival.envelope, self.indexed.insert(arrival));
            self.in_order.push((), key);
            self.by_tag.push(message.word, key);
            self.by_tag_and_origin.push((message.word, message.source.origin), key);
            self.by_send.extend(send_of(&message).map(|send| (send, key)));
        }
    }

    fn unindex(&mut self, key: DefaultKey) -> Option<Box<Arrival>> {
        let message = self.indexed.get(key)?.envelope;
        self.in_order.remove((), key);
        self.by_tag.remove(message.word, key);
        self.by_tag_and_origin.remove((message.word, message.source.origin), key);
        send_of(&message).map(|send| self.by_send.remove(&send));
        self.indexed.remove(key)
    }

    /// Takes the message of a rendezvous send.
    pub fn take_send(&mut self, send: (EndpointKey, u64)) -> Option<Box<Arrival>> {
        self.index_recent();
        self.unindex(*self.by_send.get(&send)?)
    }

    pub fn take_all(&mut self, wanted: impl Fn(&Arrival) -> bool) -> impl Iterator<Item = Box<Arrival>> {
        self.index_recent();
        let keys: Vec<_> = self.in_order.iter(&()).filter(|&key| wanted(&self.indexed[key])).collect();
        keys.into_iter().filter_map(|key| self.unindex(key))
    }
}
