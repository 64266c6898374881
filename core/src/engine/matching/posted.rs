//! Receives that wait for a message.

use slotmap::{DefaultKey, SlotMap};

use super::{NEAR, Pattern, Selector};
use crate::collections::Chains;
use crate::engine::RequestKey;
use crate::engine::fifo::Fifo;
use crate::memory::Data;

#[derive(Clone, Copy)]
pub(in crate::engine) struct Receive {
    pub pattern: Pattern,
    pub request: RequestKey,
    pub sink: Data,
}

/// A mask, and whether the receive names its peer. A message is looked up once for each that is in use.
type Form = (u64, bool);

#[derive(Default)]
pub(in crate::engine) struct Posted {
    /// The newest receives, in order. All in the index are older.
    recent: Fifo<Receive>,
    /// Each with its place in the order of posting.
    indexed: SlotMap<DefaultKey, (u64, Receive)>,
    keys: crate::Map<RequestKey, DefaultKey>,
    chains: Chains<Pattern, DefaultKey>,
    /// Those of the index that name a peer.
    by_origin: Chains<u64, DefaultKey>,
    /// With how many receives have each.
    forms: Vec<(Form, usize)>,
    next_place: u64,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, receive: Receive) {
        self.recent.push(receive);
    }

    /// The oldest receive, if it matches and is not in the index.
    #[inline(always)]
    pub fn first_if_matching(&self, tag: u64, origin: u64) -> Option<&Receive> {
        self.recent.first().filter(|first| self.forms.is_empty() && first.pattern.matches(tag, origin))
    }

    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.recent.drop_first();
    }

    /// Takes the oldest receive that matches, if it `suits`.
    pub fn take(&mut self, tag: u64, origin: u64, suits: impl FnOnce(&Receive) -> bool) -> Option<Receive> {
        let mut found = if self.forms.is_empty() { None } else { self.look_up(tag, origin) };
        if found.is_none() {
            let recent = self.recent.as_slice();
            if let Some(at) = recent.iter().take(NEAR).position(|it| it.pattern.matches(tag, origin)) {
                return suits(&recent[at]).then(|| self.recent.remove(at));
            }
            if recent.len() > NEAR {
                self.index_recent();
                found = self.look_up(tag, origin);
            }
        }
        self.unindex(found.filter(suits)?.request)
    }

    /// Whether any receive matches.
    pub fn awaits(&mut self, tag: u64, origin: u64) -> bool {
        self.index_recent();
        self.look_up(tag, origin).is_some()
    }

    /// Whether a glance shows that no receive matches.
    #[inline]
    pub fn lacks(&self, tag: u64, origin: u64) -> bool {
        let recent = self.recent.as_slice();
        self.forms.is_empty() && recent.len() <= NEAR && !recent.iter().any(|it| it.pattern.matches(tag, origin))
    }

    fn look_up(&self, tag: u64, origin: u64) -> Option<Receive> {
        let oldest_of_form = |&((mask, names_peer), _): &(Form, usize)| {
            let origin = if names_peer { origin } else { Pattern::ANYONE };
            self.indexed.get(self.chains.iter(&Pattern { selector: Selector::masked(tag, mask), origin }).next()?)
        };
        self.forms.iter().filter_map(oldest_of_form).min_by_key(|(place, _)| place).map(|&(_, receive)| receive)
    }

    fn index_recent(&mut self) {
        while let Some(receive) = self.recent.pop() {
            self.next_place += 1;
            let key = self.indexed.insert((self.next_place, receive));
            self.keys.insert(receive.request, key);
            self.chains.push(receive.pattern, key);
            if receive.pattern.origin != Pattern::ANYONE {
                self.by_origin.push(receive.pattern.origin, key);
            }
            match self.forms.iter_mut().find(|(form, _)| *form == receive.form()) {
                Some((_, count)) => *count += 1,
                None => self.forms.push((receive.form(), 1)),
            }
        }
    }

    fn unindex(&mut self, request: RequestKey) -> Option<Receive> {
        let request = self.keys.remove(&request)?;
        let (_, receive) = self.indexed.remove(request)?;
        self.chains.remove(receive.pattern, request);
        if receive.pattern.origin != Pattern::ANYONE {
            self.by_origin.remove(receive.pattern.origin, request);
        }
        let at = self.forms.iter().position(|(form, _)| *form == receive.form())?;
        self.forms[at].1 -= 1;
        if self.forms[at].1 == 0 {
            self.forms.swap_remove(at);
        }
        Some(receive)
    }

    pub fn remove(&mut self, request: RequestKey) {
        if let Some(at) = self.recent.as_slice().iter().take(NEAR).position(|it| it.request == request) {
            self.recent.remove(at);
        } else if self.unindex(request).is_none() {
            self.index_recent();
            self.unindex(request);
        }
    }

    /// Takes every receive that names `origin`.
    pub fn take_from(&mut self, origin: u64) -> Vec<RequestKey> {
        if self.recent.as_slice().len() > NEAR {
            self.index_recent();
        }
        let recent = self.recent.as_slice().iter().filter(|it| it.pattern.origin == origin).map(|it| it.request);
        let taken: Vec<_> = self.by_origin.iter(&origin).map(|key| self.indexed[key].1.request).chain(recent).collect();
        taken.iter().for_each(|&request| self.remove(request));
        taken
    }
}

impl Default for Receive {
    fn default() -> Receive {
        let pattern = Pattern { selector: Selector::ANY, origin: Pattern::ANYONE };
        Receive { pattern, request: RequestKey::default(), sink: Data::EMPTY }
    }
}

impl Receive {
    fn form(&self) -> Form {
        (self.pattern.selector.mask, self.pattern.origin != Pattern::ANYONE)
    }
}
