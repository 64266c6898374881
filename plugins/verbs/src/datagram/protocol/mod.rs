//! The reliability of a port's links, as logic that owns no adapter and no clock.
//!
//! Frames are cut into numbered segments, which wait in ordinary memory at both ends. So a data path's buffers are
//! never held by a peer that does not poll. This file finds the link for each call, datagram and deadline.

#![forbid(unsafe_code)]

mod inbox;
mod link;
mod outbox;
mod resets;
mod retries;
#[cfg(test)]
mod tests;
mod unroutable;
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

pub(super) use inbox::Frame;
use laneway_plugin_api::{Code, Error, Head, LinkId, Posted, Result, Token};
use link::{Link, Role};
use resets::Resets;
use unroutable::Unroutable;
pub(super) use wire::Contact;
use wire::{HEADER, Header, Kind};

const HEAD: usize = size_of::<Head>();
/// The most data in a frame: what fills two of the longest datagrams.
pub(super) const MAX_FRAME: usize = 2 * (4096 - HEADER) - HEAD;
/// How many segments a link may have unread, which is also how many a report has bits for.
pub(super) const WINDOW: u64 = 64;
const MAX_LINKS: usize = 1 << 16;
/// The most datagrams that one call takes in.
const BATCH: usize = 64;
/// How soon a data path that had no room is tried again.
const FULL_WAIT: Duration = Duration::from_micros(100);

/// Sends and receives datagrams, which may be lost, repeated or reordered. One that was damaged on its way is lost.
pub(super) trait DataPath {
    /// The way to one peer.
    type Route: Clone;

    /// What peers make their routes from.
    fn address(&self) -> &[u8];

    /// The way to an address, and the longest datagram that it takes: 256 bytes or more. `None` means that this port is
    /// down for now. A search that fails may block for a second.
    fn route(&mut self, address: &[u8]) -> Result<Option<(Self::Route, usize)>>;

    /// Sends a copy of both parts as one datagram. False means that there is no room just now.
    fn send(&mut self, to: &Self::Route, header: &[u8], body: &[u8]) -> bool;

    /// The next datagram that has arrived.
    fn receive(&mut self) -> Option<&[u8]>;
}

/// What a link has to tell its user.
#[derive(Debug)]
pub(super) enum Event {
    Up,
    Accepted,
    Frame(Frame),
    Flushed(Token),
    /// A frame that was refused would now be taken.
    Room,
    Down(Error),
}

/// What [`Links::receive`] has found.
#[derive(PartialEq, Eq)]
enum Intake {
    Nothing,
    Datagram,
    /// A request from an address with no route. Finding that out may have kept the other links waiting.
    Unroutable,
}

/// A link, and where it stands in the lists of [`Links`].
struct Slot<R> {
    link: Link<R>,
    /// Never later than the link's deadline. It is moved only to bring it forward, which few datagrams do.
    timer: Option<Instant>,
    is_in_news: bool,
    is_in_backlog: bool,
}

/// A port's links.
pub(super) struct Links<P: DataPath> {
    slots: Vec<Option<Slot<P::Route>>>,
    free: Vec<LinkId>,
    /// Reported down, and free at the next [`Links::reuse_numbers`].
    retired: Vec<LinkId>,
    by_key: BTreeMap<u64, LinkId>,
    /// The peers' keys of the links that were accepted, by which a repeated request is known.
    accepted: BTreeMap<u64, LinkId>,
    timers: BTreeSet<(Instant, LinkId)>,
    /// The links that may have events, and those that may have datagrams to send.
    news: VecDeque<LinkId>,
    backlog: VecDeque<LinkId>,
    resets: Resets<P::Route>,
    unroutable: Unroutable,
    keepalive: Duration,
    /// Keys are drawn from these random bits and a count.
    seed: (u128, u64),
    secret: u64,
    pub path: P,
}

impl<P: DataPath> Links<P> {
    pub fn new(path: P, keepalive: Duration, seed: u128) -> Links<P> {
        let mut links = Links {
            slots: Vec::new(),
            free: Vec::new(),
            retired: Vec::new(),
            by_key: BTreeMap::new(),
            accepted: BTreeMap::new(),
            timers: BTreeSet::new(),
            news: VecDeque::new(),
            backlog: VecDeque::new(),
            resets: Resets::new(),
            unroutable: Unroutable::new(keepalive),
            keepalive,
            seed: (seed, 0),
            secret: 0,
            path,
        };
        links.secret = links.new_key();
        links
    }

    fn new_key(&mut self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.seed.1 += 1;
        self.seed.hash(&mut hasher);
        hasher.finish()
    }

    pub fn contact(&self) -> Contact<'_> {
        Contact { secret: self.secret, path: self.path.address() }
    }

    pub fn count(&self) -> usize {
        self.by_key.len()
    }

    /// Starts a link. Without a route, it searches for one whenever it would ask the peer again.
    pub fn connect(&mut self, route: Option<(P::Route, usize)>, to: &Contact, now: Instant) -> Result<LinkId> {
        let id = self.add(Role::Connects { to, route }, now)?;
        self.transmit();
        Ok(id)
    }

    fn add(&mut self, role: Role<P::Route>, now: Instant) -> Result<LinkId> {
        if self.free.is_empty() && self.slots.len() < MAX_LINKS {
            self.free.push(self.slots.len() as LinkId);
            self.slots.push(None);
        }
        let id = self.free.pop().ok_or_else(|| Code::Exhausted.because("the port has too many links"))?;
        let link = Link::new(self.new_key(), role, self.keepalive, now);
        self.by_key.insert(link.key, id);
        self.accepted.extend(link.peer_key().map(|key| (key, id)));
        self.slots[id as usize] = Some(Slot { link, timer: None, is_in_news: false, is_in_backlog: false });
        self.change(id, now, |_| id)
    }

    fn remove(&mut self, id: LinkId) {
        let Some(Slot { link, timer, .. }) = self.slots[id as usize].take() else { return };
        self.by_key.remove(&link.key);
        link.peer_key().filter(|key| self.accepted.get(key) == Some(&id)).map(|key| self.accepted.remove(&key));
        timer.map(|timer| self.timers.remove(&(timer, id)));
    }

    /// Does something to a link, and then puts it in the lists where it belongs.
    fn change<T>(&mut self, id: LinkId, now: Instant, work: impl FnOnce(&mut Link<P::Route>) -> T) -> Result<T> {
        let slot = self.slots.get_mut(id as usize).and_then(Option::as_mut);
        let slot = slot.ok_or_else(|| Code::LinkDown.because("the link has ended"))?;
        let outcome = work(&mut slot.link);
        if slot.link.is_stillborn() {
            self.remove(id);
            self.free.push(id);
            return Ok(outcome);
        }
        if let Some((header, route)) = slot.link.take_reset() {
            self.resets.add(&mut self.path, route, header, now);
        }
        if let Some(deadline) = slot.link.deadline().filter(|&new| slot.timer.is_none_or(|old| new < old)) {
            slot.timer.replace(deadline).map(|old| self.timers.remove(&(old, id)));
            self.timers.insert((deadline, id));
        }
        if slot.link.has_event() && !std::mem::replace(&mut slot.is_in_news, true) {
            self.news.push_back(id);
        }
        if !std::mem::replace(&mut slot.is_in_backlog, true) {
            self.backlog.push_back(id);
        }
        Ok(outcome)
    }

    /// A user's call on a link, whose datagrams leave at once.
    fn call<T>(&mut self, id: LinkId, now: Instant, work: impl FnOnce(&mut Link<P::Route>) -> Result<T>) -> Result<T> {
        let outcome = self.change(id, now, work)?;
        self.transmit();
        outcome
    }

    /// Whether a frame with that much data would be taken. It then is, unless the link ends first.
    pub fn admits(&mut self, id: LinkId, length: usize, now: Instant) -> Result<bool> {
        self.call(id, now, |link| link.admits(length, now))
    }

    /// Takes a frame with at most [`MAX_FRAME`] bytes of data, or answers busy.
    pub fn send(&mut self, id: LinkId, head: Head, data: &[u8], now: Instant) -> Result<Posted> {
        self.call(id, now, |link| link.send(head, data, now))
    }

    pub fn flush(&mut self, id: LinkId, token: Token, now: Instant) -> Result<Posted> {
        self.call(id, now, |link| link.flush(token))
    }

    pub fn close(&mut self, id: LinkId, graceful: bool, now: Instant) {
        // A link that has gone needs no closing.
        let _ = self.change(id, now, |link| link.close(graceful));
        self.transmit();
    }

    pub fn end_all(&mut self, why: &Error, now: Instant) {
        (0..self.slots.len() as LinkId).for_each(|id| _ = self.change(id, now, |link| link.end(why.clone())));
    }

    /// Sends the next resets now, for a port that is closing. False means that none was left.
    pub fn hurry_resets(&mut self) -> bool {
        self.resets.deadline().map(|due| self.resets.keep_time(&mut self.path, due)).is_some()
    }

    /// Takes in datagrams, acts on deadlines and sends what is due. False means that more datagrams may be waiting.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.unroutable.keep_time(now);
        let last = (0..BATCH).map(|_| self.receive(now)).find(|intake| *intake != Intake::Datagram);
        while let Some(&(due, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.remove(&(due, id));
            let Some(slot) = &mut self.slots[id as usize] else { continue };
            slot.timer = None;
            let was_quick = slot.link.find_route(&mut self.path);
            let _ = self.change(id, now, |link| link.keep_time(now));
            if !was_quick {
                break;
            }
        }
        self.resets.keep_time(&mut self.path, now);
        self.transmit();
        last == Some(Intake::Nothing)
    }

    /// Takes in one datagram, if there is one. One that bears no key of this port is dropped, and is not answered.
    fn receive(&mut self, now: Instant) -> Intake {
        let Some(datagram) = self.path.receive() else { return Intake::Nothing };
        let Some((header, body)) = Header::parse(datagram) else { return Intake::Datagram };
        if let Some(&id) = self.by_key.get(&header.to) {
            self.slots[id as usize].iter_mut().for_each(|slot| slot.link.receive(header, body, now));
            let _ = self.change(id, now, |_| ());
        } else if (header.kind, header.to) == (Kind::Connect, self.secret)
            && !self.accepted.contains_key(&header.number)
            && !self.unroutable.has(body, now)
        {
            // Unless a link is added, the peer asks again until it gives up.
            let address = body.to_vec();
            match self.path.route(&address) {
                Ok(Some(route)) => _ = self.add(Role::Accepts { peer_key: header.number, route }, now),
                Ok(None) => {}
                Err(_) => {
                    self.unroutable.add(address);
                    return Intake::Unroutable;
                }
            }
        }
        Intake::Datagram
    }

    /// Lets the links send in turn, until the data path has no room.
    pub fn transmit(&mut self) {
        while let Some(id) = self.backlog.pop_front() {
            let Some(slot) = self.slots[id as usize].as_mut().filter(|slot| slot.is_in_backlog) else { continue };
            if !slot.link.transmit(&mut self.path) {
                return self.backlog.push_back(id);
            }
            slot.is_in_backlog = false;
        }
    }

    /// When [`Links::advance`] is due even if no datagram arrives.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let when_full = (!self.backlog.is_empty()).then(|| now + FULL_WAIT);
        [self.timers.first().map(|&(due, _)| due), self.resets.deadline(), when_full].into_iter().flatten().min()
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// Whether only a datagram or a deadline can give it something to do.
    pub fn is_idle(&self) -> bool {
        self.news.is_empty() && self.backlog.is_empty() && self.retired.is_empty()
    }

    /// Takes an event from each link in turn. [`Links::transmit`] then returns the credit for the frames.
    pub fn next_event(&mut self, now: Instant) -> Option<(LinkId, Event)> {
        while let Some(id) = self.news.pop_front() {
            let Some(slot) = &mut self.slots[id as usize] else { continue };
            slot.is_in_news = false;
            let event = slot.link.next_event(now);
            if let Some(Event::Down(_)) = event {
                self.remove(id);
                self.retired.push(id);
            }
            let _ = self.change(id, now, |_| ());
            if let Some(event) = event {
                return Some((id, event));
            }
        }
        None
    }

    /// Frees the numbers of the links that were reported down.
    pub fn reuse_numbers(&mut self) {
        self.free.append(&mut self.retired);
    }
}
