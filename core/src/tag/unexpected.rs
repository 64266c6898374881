//! Messages that wait for a receive.

use std::collections::VecDeque;

use slotmap::{DefaultKey, SlotMap};

use super::{NEAR, Pattern};
use crate::Map;
use crate::collections::Chains;
use crate::key::EndpointKey;
use crate::message::{Arrival, Body, Envelope};

#[derive(Default)]
pub(super) struct Unexpected {
    /// The newest messages, in order. All in the index are older.
    recent: VecDeque<Box<Arrival>>,
    indexed: SlotMap<DefaultKey, Box<Arrival>>,
    in_order: Chains<(), DefaultKey>,
    by_tag: Chains<u64, DefaultKey>,
    by_tag_and_origin: Chains<(u64, u64), DefaultKey>,
    by_send: Map<(EndpointKey, u64), DefaultKey>,
}

enum Place {
    Recent(usize),
    Indexed(DefaultKey),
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
    pub fn push(&mut self, arrival: Box<Arrival>) {
        self.recent.push_back(arrival);
    }

    /// The oldest message that matches. With a mask, this looks at every older one.
    #[inline]
    fn find(&mut self, pattern: &Pattern) -> Option<Place> {
        if !self.indexed.is_empty()
            && let Some(key) = self.look_up(pattern)
        {
            return Some(Place::Indexed(key));
        }
        let reach = if pattern.selector.mask == u64::MAX { NEAR } else { usize::MAX };
        let at =
            self.recent.iter().take(reach).position(|it| pattern.matches(it.envelope.word, it.envelope.source.origin));
        if at.is_some() || self.recent.len() <= reach {
            return at.map(Place::Recent);
        }
        self.index_recent();
        self.look_up(pattern).map(Place::Indexed)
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
        while let Some(arrival) = self.recent.pop_front() {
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

    pub fn peek(&mut self, pattern: &Pattern) -> Option<&Arrival> {
        Some(match self.find(pattern)? {
            Place::Recent(at) => &self.recent[at],
            Place::Indexed(key) => &self.indexed[key],
        })
    }

    #[inline]
    pub fn take(&mut self, pattern: &Pattern) -> Option<Box<Arrival>> {
        match self.find(pattern)? {
            Place::Recent(0) => self.recent.pop_front(),
            Place::Recent(at) => self.recent.remove(at),
            Place::Indexed(key) => self.unindex(key),
        }
    }

    /// Takes the message of a rendezvous send.
    pub fn take_send(&mut self, send: (EndpointKey, u64)) -> Option<Box<Arrival>> {
        self.index_recent();
        self.unindex(*self.by_send.get(&send)?)
    }

    pub fn take_all(&mut self, wanted: impl Fn(&Arrival) -> bool) -> Vec<Box<Arrival>> {
        self.index_recent();
        let keys: Vec<_> = self.in_order.iter(&()).filter(|&key| wanted(&self.indexed[key])).collect();
        keys.into_iter().filter_map(|key| self.unindex(key)).collect()
    }
}
