//! All the links of an endpoint. A context's workers share it, since a provider may tie memory to one endpoint.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::mem::{MaybeUninit, take};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::system::{boot, mix, random};
use laneway_plugin_api::abi::{Bytes, MAX_LINKS};
use laneway_plugin_api::{Code, Error, Events, Head, Piece, Posted, Result, Span, Token};
use slab::Slab;

use crate::endpoint::Endpoint;
use crate::link::{DEAD, Link, Phase, TICKS};
use crate::mailbox::{Mailbox, News};
use crate::peers::{Peer, Peers};
use crate::providers::Offer;
use crate::slots::{Purpose, Slot, Slots};
use crate::sys::{FI_EACCES, FI_EAGAIN, fi_rma_iov};
use crate::wire::{Address, Header, Kind};

/// How many completions are taken at once.
const BATCH: usize = 16;
/// The most polls of an endpoint that closes.
const LAST_POLLS: usize = 64;
const AGAIN: isize = -FI_EAGAIN as isize;

/// The endpoint is dropped before the slots.
pub struct Engine {
    pub endpoint: Endpoint,
    pub slots: Slots,
    pub links: Slab<Link>,
    pub mailboxes: Slab<Mailbox>,
    /// Its port is the last one's that was opened.
    pub address: Address,
    peers: Peers,
    /// The names of the links whose messages the provider had no room for.
    stuck: Vec<u64>,
    /// How many receives are to be posted.
    missing_receives: usize,
    tick: Duration,
    next_tick: Instant,
    /// Something has happened since `idle_since`.
    was_active: bool,
    idle_since: Instant,
}

/// A worker in its poll, to which frames go in the slots that they came in.
pub struct Reader<'a, 'e> {
    pub mailbox: usize,
    pub events: &'a mut Events<'e>,
    /// These must stay as they are until its next poll.
    pub lent: &'a mut Vec<Slot>,
}

/// Where a link's news goes.
fn post_to<'a>(mailboxes: &'a mut Slab<Mailbox>, link: &Link) -> impl FnMut(News) + use<'a> {
    let (mailbox, index) = (link.mailbox, link.name as u32 as usize);
    move |news| {
        if let Some(mailbox) = mailbox {
            mailboxes[mailbox].post(index, news);
        }
    }
}

impl Engine {
    pub fn open(offer: &Arc<Offer>, keepalive: Duration) -> Result<Engine> {
        let endpoint = Endpoint::open(offer)?;
        let provider = offer.provider.bytes().fold(offer.address_format.into(), |sum, byte| mix(sum, [byte.into()]));
        let network = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |it| it.st_ino);
        let host = if offer.is_local() { mix(boot(), [if offer.is_shm() { 1 } else { network }]) } else { 0 };
        let (process, now, tick) = (std::process::id().into(), Instant::now(), keepalive / TICKS);
        let address = Address { provider, host, process, secret: random()?, port: 0, name: endpoint.name()? };
        let (slots, links, mailboxes, peers, stuck, was_active) = Default::default();
        let mut engine = Engine {
            endpoint,
            slots,
            links,
            mailboxes,
            address,
            peers,
            stuck,
            missing_receives: offer.receives(),
            tick,
            next_tick: now + tick,
            was_active,
            idle_since: now,
        };
        // So many are sure to be there, and the receives take at most half.
        (0..2).try_for_each(|_| engine.slots.grow(&mut engine.endpoint))?;
        engine.post_receives();
        Ok(engine)
    }

    /// The index of the link with this name.
    #[inline]
    pub fn find(&self, name: u64) -> Option<usize> {
        Some(name as u32 as usize).filter(|&index| self.links.get(index).is_some_and(|link| link.name == name))
    }

    /// Makes a link to a port. With the peer's name for it, this side is the one that accepts.
    pub fn add_link(&mut self, address: Address, remote: Option<u64>, mailbox: Option<usize>) -> Result<usize> {
        if self.links.len() >= MAX_LINKS as usize {
            return Err(Code::Exhausted.because("the device has too many links"));
        }
        let (secret, their_port) = (address.secret, address.port);
        let target = match self.peers.entry(secret) {
            Entry::Occupied(known) => known.get().target,
            Entry::Vacant(new) => new.insert(Peer::new(&self.endpoint, address)?).target,
        };
        let name = random()? << 32 | self.links.vacant_key() as u64;
        let index = self.links.insert(Link::new(name, secret, target, remote));
        (self.links[index].their_port, self.links[index].mailbox) = (their_port, mailbox);
        Ok(index)
    }

    /// Sends the message in `slot`, or gives that back if the provider has no room.
    fn transmit(&mut self, index: usize, slot: Slot) -> Option<Slot> {
        let link = &self.links[index];
        self.was_active = true;
        // Such a link waits to hear that a probe has failed, and the failure of an injected one names no link.
        let may_inject = !(link.is_doubtful() && link.has_accesses());
        let (slot, status) = slot.send(&self.endpoint, link.target, link.name, may_inject).err()?;
        self.take_back(index, slot, status)
    }

    /// Deals with a slot that a send has left here, and gives it back if that must be tried again.
    fn take_back(&mut self, index: usize, slot: Slot, status: isize) -> Option<Slot> {
        if status == AGAIN {
            return Some(slot);
        }
        self.slots.give(slot);
        if status != 0 {
            self.fail(index, status);
        }
        None
    }

    /// The provider has lost a message of this link.
    #[cold]
    fn fail(&mut self, index: usize, status: isize) {
        let link = &mut self.links[index];
        let code = if link.remote.is_some() { Code::LinkDown } else { Code::Unreachable };
        link.drop_out(self.endpoint.offer.error(code, "reach the peer", status));
        self.peers.entry(link.peer).and_modify(|peer| peer.has_failed = true);
    }

    /// Sends a frame that its link has admitted, from a slot that holds the data.
    #[inline(always)]
    pub fn send_frame(&mut self, index: usize, head: Head, mut slot: Slot) {
        let link = &mut self.links[index];
        (*slot.header(), self.was_active) = (link.frame(head, slot.data().len()), true);
        match slot.send(&self.endpoint, link.target, link.name, true) {
            Ok(()) => {}
            Err((slot, 0)) => self.slots.give(slot),
            Err((slot, status)) => {
                self.links[index].held = self.take_back(index, slot, status);
                self.settle(index);
            }
        }
    }

    /// Posts a put or a get, given the provider's address and key for the peer's memory.
    ///
    /// # Safety
    /// The piece's local memory stays valid until the operation ends.
    pub unsafe fn access(
        &mut self,
        index: usize,
        piece: &Piece,
        (addr, key): (u64, u64),
        is_put: bool,
        token: Token,
    ) -> Result<Posted> {
        let descriptor = self.endpoint.descriptor_of((piece.registration as usize).wrapping_sub(1));
        let descriptor = descriptor.ok_or_else(|| Code::Invalid.because("the local memory is not registered"))?;
        let address = std::ptr::with_exposed_provenance_mut(if is_put { piece.source } else { piece.destination } as _);
        let (link, length) = (&mut self.links[index], piece.length as usize);
        self.was_active = true;
        let Some(slot) = link.admits_pending().then(|| self.slots.take(&mut self.endpoint)).flatten() else {
            return Ok(Posted::Busy);
        };
        let lists = (Span { address, length }, descriptor, fi_rma_iov { addr, len: length, key });
        let purpose = Purpose::Access { link: link.name, token };
        // SAFETY: the caller vouches for the memory.
        let Err((slot, status)) = (unsafe { slot.access(&self.endpoint, link.target, lists, is_put, purpose) }) else {
            link.begin_access(token);
            if is_put && link.count_put(length) {
                self.settle(index);
            }
            return Ok(Posted::Pending);
        };
        self.slots.give(slot);
        if status == AGAIN { Ok(Posted::Busy) } else { Err(self.refusal(status)) }
    }

    fn refusal(&self, status: isize) -> Error {
        let code = if status.unsigned_abs() == FI_EACCES as usize { Code::Denied } else { Code::RefusedBuffer };
        self.endpoint.offer.error(code, "reach the peer's memory", status)
    }

    /// Does all that follows from a change to a link: sends what it owes, reports its news, and at last frees it.
    pub fn settle(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.review(post_to(&mut self.mailboxes, link));
        let has_all_gone = self.send_owed(index);
        let link = &mut self.links[index];
        link.review(post_to(&mut self.mailboxes, link));
        if link.is_over() {
            self.links.remove(index);
        } else if (!has_all_gone || link.due().is_some()) && !link.is_stuck && !link.is_doubtful() {
            link.is_stuck = true;
            self.stuck.push(link.name);
        }
    }

    /// Sends the held frame and then the link's other messages, and says whether the provider took all.
    fn send_owed(&mut self, index: usize) -> bool {
        if let Some(slot) = self.links[index].held.take() {
            if self.links[index].phase == Phase::Ended {
                self.slots.give(slot);
            } else if let Some(slot) = self.transmit(index, slot) {
                self.links[index].held = Some(slot);
                return false;
            }
        }
        while let Some(kind) = self.links[index].due() {
            let Some(slot) = self.message(self.links[index].header(kind)) else { return false };
            if let Some(slot) = self.transmit(index, slot) {
                self.slots.give(slot);
                return false;
            }
            self.links[index].has_sent(kind);
        }
        true
    }

    /// A slot with a message that is no frame.
    fn message(&mut self, header: Header) -> Option<Slot> {
        let mut slot = self.slots.take(&mut self.endpoint)?;
        let has_address = matches!(header.kind(), Some(Kind::Hello | Kind::Bye));
        let data = if has_address { self.address.to_bytes() } else { Vec::new() };
        slot.resize(data.len()).copy_from_slice(&data);
        *slot.header() = header;
        Some(slot)
    }

    #[inline]
    fn post_receives(&mut self) {
        while self.missing_receives > 0
            && let Some(slot) = self.slots.take(&mut self.endpoint)
        {
            match slot.receive(&self.endpoint) {
                Ok(()) => self.missing_receives -= 1,
                Err((slot, _)) => return self.slots.give(slot),
            }
        }
    }

    /// Advances the provider and the links, and says whether anything ended. All news goes to the mailboxes.
    pub fn progress(&mut self) -> bool {
        self.progress_for(None)
    }

    /// The same, but a reader takes its frames at once if it has nothing else to read first.
    #[inline(always)]
    pub fn progress_for(&mut self, mut reader: Option<Reader>) -> bool {
        self.post_receives();
        if !self.stuck.is_empty() {
            self.retry();
        }
        let most = reader.as_ref().map_or(BATCH, |reader| reader.events.room().min(BATCH));
        let (mut room, mut has_any) = ([MaybeUninit::uninit(); BATCH], false);
        for (context, outcome) in self.endpoint.completions(&mut room[..most]) {
            (has_any, self.was_active) = (true, true);
            // SAFETY: the context is that of a completion.
            match unsafe { Slot::completed(context) } {
                Some((slot, Purpose::Receive)) => self.on_message(slot, outcome.unwrap_or(0), reader.as_mut()),
                Some((slot, purpose)) => self.on_end(slot, purpose, outcome.err()),
                None => {}
            }
        }
        has_any
    }

    fn retry(&mut self) {
        for name in take(&mut self.stuck) {
            if let Some(index) = self.find(name) {
                self.links[index].is_stuck = false;
                self.settle(index);
            }
        }
    }

    #[inline(always)]
    fn on_message(&mut self, mut slot: Slot, length: usize, reader: Option<&mut Reader>) {
        self.missing_receives += 1;
        let Some(length) = length.checked_sub(size_of::<Header>()) else { return self.slots.give(slot) };
        let (data, header) = (Bytes::new(slot.resize(length)), *slot.header());
        let Some(index) = self.find(header.to) else { return self.on_linkless(slot) };
        let link = &mut self.links[index];
        match reader.filter(|it| link.mailbox == Some(it.mailbox) && self.mailboxes[it.mailbox].news.is_empty()) {
            Some(reader) if link.receive_next(&header, data.length) => {
                // SAFETY: the slot is lent until the next poll.
                unsafe { reader.events.frame(link.id, header.head, data, 0) };
                reader.lent.push(slot);
                if link.is_settled() {
                    return;
                }
            }
            _ => {
                link.receive(&header, slot.data(), post_to(&mut self.mailboxes, link));
                self.slots.give(slot);
            }
        }
        self.settle(index);
    }

    /// A message to the endpoint itself, or to a link that is no more.
    #[cold]
    fn on_linkless(&mut self, mut slot: Slot) {
        let header = *slot.header();
        let sender = (header.to == self.address.secret).then(|| self.address.parse_peer(slot.data()).ok()).flatten();
        self.slots.give(slot);
        match (header.kind(), sender, header.head) {
            (Some(Kind::Hello), Some(sender), Head(port, remote)) => {
                let mailbox = self.mailboxes.iter().find(|(_, it)| it.serial == port).map(|(mailbox, _)| mailbox);
                // If this fails, the peer hears nothing and gives up.
                let Ok(index) = self.add_link(sender, Some(remote), mailbox) else { return };
                match mailbox {
                    Some(mailbox) => self.mailboxes[mailbox].post(index, News::Accepted),
                    None => self.links[index].close(false),
                }
                self.settle(index);
            }
            (Some(Kind::Bye), Some(sender), _) => {
                _ = self.peers.entry(sender.secret).and_modify(|it| it.has_left = true)
            }
            _ => {}
        }
    }

    fn on_end(&mut self, slot: Slot, purpose: Purpose, error: Option<i32>) {
        self.slots.give(slot);
        let (Purpose::Send { link } | Purpose::Access { link, .. }) = purpose else { return };
        let Some(index) = self.find(link) else { return };
        match (purpose, error) {
            (Purpose::Access { token, .. }, _) => {
                let result = error.map_or(Ok(0), |number| Err(self.refusal(number as isize)));
                let link = &mut self.links[index];
                if result.is_ok() {
                    (link.silence, link.saw_access) = (0, true);
                }
                link.end_access(token, result, post_to(&mut self.mailboxes, link));
            }
            (_, Some(number)) => self.fail(index, number as isize),
            (_, None) => return,
        }
        self.settle(index);
    }

    /// Probes silent peers and gives up dead ones, if it is time. Ticks are counted, so a pause here kills nobody.
    pub fn keep_alive(&mut self, now: Instant) {
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + self.tick;
        let mut standings = HashMap::new();
        let busy: HashSet<_> =
            self.links.iter_mut().filter_map(|(_, link)| take(&mut link.saw_access).then_some(link.peer)).collect();
        for index in self.indices(|_| true) {
            let link = &mut self.links[index];
            if busy.contains(&link.peer) {
                link.excuse_silence();
            }
            link.tick();
            let (silence, has_accesses) = standings.entry(link.peer).or_insert((u8::MAX, false));
            (*silence, *has_accesses) = (link.silence.min(*silence), *has_accesses || link.has_accesses());
            self.settle(index);
        }
        let mut gone = HashSet::new();
        self.peers.retain(|secret, peer| {
            let is_gone = match standings.get(secret) {
                _ if peer.has_left => true,
                None => peer.has_failed,
                Some(&(silence, has_accesses)) => {
                    peer.has_failed &= silence > 1;
                    silence >= DEAD && !(has_accesses && peer.may_resume(&self.endpoint.offer))
                }
            };
            gone.extend(is_gone.then_some(*secret));
            !(is_gone && peer.forget(&self.endpoint))
        });
        for index in self.indices(|link| gone.contains(&link.peer)) {
            let code = if self.links[index].remote.is_some() { Code::LinkDown } else { Code::Unreachable };
            self.links[index].abandon(code.because("the peer has closed its device"));
            self.settle(index);
        }
    }

    pub fn indices(&self, wanted: impl Fn(&Link) -> bool) -> Vec<usize> {
        self.links.iter().filter(|(_, link)| wanted(link)).map(|(index, _)| index).collect()
    }

    /// Prepares to wait on the provider's descriptor, and says for how long at most. `None` means that there is work.
    ///
    /// Providers resend by timers and may have no descriptor, so the wait starts short and grows while nothing happens.
    pub fn nap(&mut self, now: Instant) -> Option<Duration> {
        const SHORTEST: Duration = Duration::from_micros(50);
        if take(&mut self.was_active) {
            self.idle_since = now;
        }
        let longest = if self.endpoint.descriptor().is_some() { self.tick } else { Duration::from_millis(2) };
        let nap = (now.saturating_duration_since(self.idle_since) / 4).clamp(SHORTEST, longest);
        self.endpoint.arm().then_some(nap.min(self.next_tick.saturating_duration_since(now)))
    }
}

impl Drop for Engine {
    /// Tells the peers, if that takes no waiting. Any that misses it finds out by its keepalive.
    fn drop(&mut self) {
        // Some may have gone already, and ofi_rxm crashes if it closes a connection that has unread messages.
        (0..LAST_POLLS).any(|_| !self.progress());
        for (secret, peer) in take(&mut self.peers).into_iter().filter(|(_, peer)| !peer.has_left) {
            let slot = self.message(Header::new(Kind::Bye, secret, 0, 0, Head(0, 0)));
            let _ = slot.map(|slot| slot.send(&self.endpoint, peer.target, 0, true));
        }
    }
}
