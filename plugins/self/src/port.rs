//! A worker's port, which holds both ends of each of its links.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{
    Armed, Class, Code, Error, Events, Head, Key, LinkId, Port, Posted, Result, Span, Token, Transport,
};
use slab::Slab;

use crate::inbox::Inbox;
use crate::offers::Offers;

const MAX_LINKS: usize = 1 << 16;

pub(crate) struct LoopbackPort {
    address: [u8; 16],
    links: Slab<Link>,
    /// The links that have something to report, each once.
    ready: VecDeque<usize>,
    /// The links that the last poll reported down. Its frames may still point into them.
    ended: Vec<usize>,
    /// How many have been made.
    offers: u64,
}

#[derive(Default)]
struct Link {
    /// The other end, until either is closed.
    peer: Option<usize>,
    /// The link's first event, until it is reported.
    opening: Option<Opening>,
    closed_here: bool,
    /// Whether it is in `ready`, or has been reported down.
    listed: bool,
    inbox: Inbox,
    offers: Offers,
}

enum Opening {
    Connected,
    Accepted,
}

impl LoopbackPort {
    pub(crate) fn new() -> LoopbackPort {
        // The hasher's keys are random and differ for each port; the process id tells a forked child from its parent.
        let keys = RandomState::new();
        let [high, low] = [0, 1].map(|half| u128::from(keys.hash_one((std::process::id(), half))));
        let address = (high << 64 | low).to_le_bytes();
        LoopbackPort { address, links: Slab::new(), ready: VecDeque::new(), ended: Vec::new(), offers: 0 }
    }

    /// The other end of an open link.
    fn peer_of(&mut self, link: LinkId) -> Result<(usize, &mut Link)> {
        let peer = self.links.get(link as usize).and_then(|link| link.peer).ok_or_else(closed)?;
        Ok((peer, self.links.get_mut(peer).ok_or_else(closed)?))
    }

    fn mark_ready(&mut self, at: usize) {
        if let Some(link) = self.links.get_mut(at).filter(|link| !link.listed) {
            link.listed = true;
            self.ready.push_back(at);
        }
    }

    /// Reports as much of one link as fits.
    fn report(&mut self, at: usize, events: &mut Events<'_>) {
        let Some(link) = self.links.get_mut(at) else { return };
        let id = at as LinkId;
        match link.opening.take() {
            Some(Opening::Connected) => events.link_up(id),
            Some(Opening::Accepted) => events.accepted(id, 0, "this worker"),
            None => {}
        }
        if link.closed_here {
            link.inbox = Inbox::default();
        }
        let fetched = &mut link.offers.fetched;
        fetched.drain(..fetched.len().min(events.room())).for_each(|token| events.completion(token, Ok(0)));
        link.inbox.turn();
        while events.room() > 0
            && let Some((head, data)) = link.inbox.take()
        {
            // SAFETY: an inbox is turned or dropped only by a later poll, since each visits a link once.
            unsafe { events.frame(id, head, Bytes::new(data), 0) };
        }
        if events.room() == 0 || !link.inbox.is_empty() {
            self.ready.push_back(at);
        } else if link.peer.is_some() {
            link.listed = false;
        } else {
            events.link_down(id, &closed());
            self.ended.push(at);
        }
    }
}

fn closed() -> Error {
    Code::LinkDown.because("this worker closed the link to itself")
}

impl Port for LoopbackPort {
    fn poll(&mut self, events: &mut Events<'_>, _thorough: bool) {
        while let Some(at) = self.ended.pop() {
            self.links.try_remove(at);
        }
        for _ in 0..self.ready.len() {
            let Some(at) = (events.room() > 0).then(|| self.ready.pop_front()).flatten() else { break };
            self.report(at, events);
        }
    }

    #[inline(always)]
    fn try_poll(&mut self, _: &mut Events<'_>) -> bool {
        self.ready.is_empty() && self.ended.is_empty()
    }

    fn arm(&mut self) -> Armed {
        if self.ready.is_empty() { Armed::Asleep(None) } else { Armed::Busy }
    }
}

impl Transport for LoopbackPort {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        if address == self.address { Ok(()) } else { Err(Code::Unreachable.because("the peer is another worker")) }
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.reaches(address)?;
        if self.links.len() + 2 > MAX_LINKS {
            return Err(Code::Exhausted.because("the worker has too many links to itself; close some endpoints"));
        }
        let near = self.links.insert(Link { opening: Some(Opening::Connected), ..Link::default() });
        let far = self.links.insert(Link { opening: Some(Opening::Accepted), peer: Some(near), ..Link::default() });
        self.links[near].peer = Some(far);
        self.mark_ready(near);
        self.mark_ready(far);
        Ok(near as LinkId)
    }

    /// Every frame taken is already in the other end's inbox, so both kinds of close deliver them all.
    fn close(&mut self, link: LinkId, _graceful: bool) {
        let Some(near) = self.links.get_mut(link as usize) else { return };
        near.closed_here = true;
        let Some(far) = near.peer.take() else { return };
        near.offers.close();
        self.links[far].peer = None;
        self.links[far].offers.close();
        self.mark_ready(link as usize);
        self.mark_ready(far);
    }

    #[inline(always)]
    fn try_send(&mut self, link: LinkId, head: Head, data: &[u8]) -> bool {
        let Some(at) = self.links.get(link as usize).and_then(|link| link.peer) else { return false };
        let Some(peer) = self.links.get_mut(at) else { return false };
        let Some(room) = peer.inbox.try_add(head, data.len()) else { return false };
        room.copy_from_slice(data);
        if !std::mem::replace(&mut peer.listed, true) {
            self.ready.push_back(at);
        }
        true
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        Ok(self.peer_of(link)?.1.inbox.reserve(wanted))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _may_hold: bool) -> Result<Posted> {
        let (at, peer) = self.peer_of(link)?;
        peer.inbox.commit(head, length).ok_or_else(|| Code::Invalid.because("more was committed than reserved"))?;
        self.mark_ready(at);
        Ok(Posted::Done)
    }

    unsafe fn offer(&mut self, link: LinkId, from: &[Span], _: &Class, token: Token) -> Result<Option<Key>> {
        self.peer_of(link)?;
        self.offers += 1;
        Ok(self.links[link as usize].offers.add(self.offers, from, token))
    }

    unsafe fn fetch(&mut self, link: LinkId, ticket: &Key, into: &[Span], _: &Class, _: Token) -> Result<Posted> {
        let (at, peer) = self.peer_of(link)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { peer.offers.fetch(ticket, into) }?;
        self.mark_ready(at);
        Ok(Posted::Done)
    }

    fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        self.links.get_mut(link as usize)?.offers.recall(token).then_some(0)
    }
}
