//! A port's links, and whose turn it is.
//!
//! A link is found ready through the epoll set, so idle links cost nothing. The few busiest are hot instead: out of
//! the set, and read at every poll. That spares each message a system call here and a wake-up at the sender.

use std::collections::VecDeque;
use std::time::Instant;

use laneway_plugin_api::abi::MAX_LINKS;
use laneway_plugin_api::{Code, Events, LinkId, Result};
use slab::Slab;

use crate::link::{Link, Served, Shared, Turn, ended};

const MOST_HOT: usize = 2;
/// The turns with input, since the worker last slept, that make a link hot.
const WARM_UP: u32 = 16;
/// The polls without input after which a link's warmth is forgotten.
const COOL_DOWN: u64 = 4096;
/// The fewest events in a turn, so that a crowd of busy links does not cost a system call for each event.
const SMALLEST_TURN: usize = 4;

struct Entry {
    link: Link,
    is_ready: bool,
    is_sending: bool,
    is_hot: bool,
    warmth: u32,
    /// The poll at which input last arrived.
    last_active: u64,
}

pub struct Links {
    pub shared: Shared,
    /// Empty for a link that the latest poll reported down, whose number is not yet free.
    entries: Slab<Option<Entry>>,
    /// Those numbers.
    down: Vec<LinkId>,
    /// Links that wait for a turn.
    ready: VecDeque<LinkId>,
    /// Links that were sent on since the last release.
    sending: Vec<LinkId>,
    hot: Vec<LinkId>,
    /// The poll after which the worker last slept.
    last_slept: u64,
    /// No link is [due](Link::due) before this.
    pub due: Option<Instant>,
}

impl Links {
    pub fn new(shared: Shared) -> Links {
        let ((entries, down, ready, sending), hot) = (Default::default(), Vec::with_capacity(MOST_HOT));
        Links { shared, entries, down, ready, sending, hot, last_slept: 0, due: None }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_hot(&self) -> bool {
        !self.hot.is_empty()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Fails if there is no number for another link.
    pub fn check_room(&self) -> Result<()> {
        if self.entries.len() < MAX_LINKS as usize {
            return Ok(());
        }
        Err(Code::Exhausted.because(format!("a port is limited to {MAX_LINKS} links; close some")))
    }

    pub fn insert(&mut self, link: Link) -> LinkId {
        let entry = Entry { link, is_ready: false, is_sending: false, is_hot: false, warmth: 0, last_active: 0 };
        let id = self.entries.insert(Some(entry)) as LinkId;
        self.settle(id);
        id
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Result<(&mut Link, &mut Shared)> {
        Ok((&mut entry(&mut self.entries, id).ok_or_else(ended)?.link, &mut self.shared))
    }

    /// Has a link served at the next poll that has room for it.
    #[inline]
    pub fn wake(&mut self, id: LinkId) {
        if let Some(entry) = entry(&mut self.entries, id).filter(|entry| !entry.is_ready) {
            entry.is_ready = true;
            self.ready.push_back(id);
        }
    }

    /// Gets a link for a call that may leave it with output, something to report, or a buffer to return.
    #[inline]
    pub fn get_to_send(&mut self, id: LinkId) -> Result<(&mut Link, &mut Shared)> {
        let entry = entry(&mut self.entries, id).ok_or_else(ended)?;
        if !entry.is_sending {
            entry.is_sending = true;
            self.sending.push(id);
        }
        Ok((&mut entry.link, &mut self.shared))
    }

    /// Writes all that was held back.
    #[inline]
    pub fn release(&mut self) {
        while let Some(id) = self.sending.pop() {
            if let Some(entry) = entry(&mut self.entries, id) {
                entry.is_sending = false;
                entry.link.write();
                entry.link.release_outbox(&mut self.shared);
                self.settle(id);
            }
        }
    }

    /// Continues a link's output, now that its socket has room.
    pub fn write(&mut self, id: LinkId) {
        if let Some(entry) = entry(&mut self.entries, id) {
            entry.link.write();
        }
    }

    /// Makes sure that the link gets a turn when it next needs one.
    #[inline]
    fn settle(&mut self, id: LinkId) {
        let Some(entry) = entry(&mut self.entries, id) else { return };
        entry.link.watch(id.into(), entry.is_hot, &self.shared.epoll);
        if let Some(due) = entry.link.due() {
            self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        }
        if entry.link.has_news() {
            self.wake(id);
        }
    }

    /// Frees what the last poll's events referred to, and moves output along.
    #[inline]
    pub fn begin_poll(&mut self) {
        self.shared.begin_poll();
        while let Some(id) = self.down.pop() {
            self.entries.remove(id as usize);
        }
        for at in 0..self.hot.len() {
            let id = self.hot[at];
            if let Some(entry) = entry(&mut self.entries, id).filter(|entry| !entry.is_sending) {
                entry.link.write();
            }
            self.wake(id);
        }
        self.release();
    }

    /// Gives each ready link at most one turn, in order, for as long as there is room.
    #[inline]
    pub fn serve(&mut self, events: &mut Events) {
        for waiting in (1..=self.ready.len()).rev() {
            let room = events.room();
            let Some(id) = self.ready.front().copied().filter(|_| room > 0) else { break };
            self.ready.pop_front();
            let Some(entry) = entry(&mut self.entries, id) else { continue };
            entry.is_ready = false;
            let others = room.saturating_sub((room / waiting).max(SMALLEST_TURN));
            let served = entry.link.serve(&mut Turn { link: id, events, others }, &mut self.shared);
            self.adjust_warmth(id, served);
            self.settle(id);
            match served {
                Served::Idle | Served::Active => {}
                Served::Unfinished => self.wake(id),
                Served::Down => {
                    self.entries[id as usize] = None;
                    self.down.push(id);
                }
            }
        }
    }

    #[inline]
    fn adjust_warmth(&mut self, id: LinkId, served: Served) {
        let Some(entry) = entry(&mut self.entries, id) else { return };
        if self.shared.polls - entry.last_active > COOL_DOWN || entry.last_active <= self.last_slept {
            entry.warmth = 0;
        }
        if served != Served::Idle {
            (entry.warmth, entry.last_active) = (entry.warmth.saturating_add(1), self.shared.polls);
        }
        match (entry.is_hot, entry.warmth >= WARM_UP && entry.link.is_open()) {
            (false, true) if self.hot.len() < MOST_HOT => self.hot.push(id),
            (true, false) => self.hot.retain(|&hot| hot != id),
            _ => return,
        }
        entry.is_hot = !entry.is_hot;
    }

    /// Puts every link into the epoll set, so that the worker can sleep on it.
    pub fn cool(&mut self) {
        self.last_slept = self.shared.polls;
        while let Some(id) = self.hot.pop() {
            if let Some(entry) = entry(&mut self.entries, id) {
                entry.is_hot = false;
            }
            self.settle(id);
        }
    }

    /// Wakes the links that are due, and, if `examine`, those that turn out to be cut.
    pub fn sweep(&mut self, now: Instant, examine: bool) {
        self.due = None;
        for (id, entry) in self.entries.iter_mut().filter_map(|(id, entry)| Some((id, entry.as_mut()?))) {
            if examine {
                entry.link.examine(&self.shared.keepalive);
            }
            let due = entry.link.due();
            self.due = self.due.into_iter().chain(due.filter(|&due| due > now)).min();
            if (due.is_some_and(|due| due <= now) || entry.link.has_news()) && !entry.is_ready {
                entry.is_ready = true;
                self.ready.push_back(id as LinkId);
            }
        }
    }
}

#[inline]
fn entry(entries: &mut Slab<Option<Entry>>, id: LinkId) -> Option<&mut Entry> {
    entries.get_mut(id as usize)?.as_mut()
}
