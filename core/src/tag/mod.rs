//! Tagged messages, matched in MPI's order: a message takes the oldest receive that matches it, and a receive the oldest
//! message.
//!
//! Both queues are searched from the front, and build a hash index only when that misses for long, so that matching an
//! exact tag costs the same among a hundred entries as among a million.

mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use std::collections::VecDeque;

use pattern::Pattern;
pub use pattern::Selector;
use posted::Posted;
use unexpected::Unexpected;

use crate::Error;
use crate::clock::Time;
use crate::endpoint::Answer;
use crate::inspect::{Census, Entry};
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::Data;
use crate::message::{Arrival, Body, Envelope, Incoming};
use crate::request::{Op, Started, State, Status, Tags};
use crate::rndv::Transfers;
use crate::wire::Kind;

/// How many entries a search looks at before it turns to the index.
const NEAR: usize = 32;
/// How many retired groups are remembered.
const RETIRED: usize = 1024;

#[derive(Default)]
pub(crate) struct Matcher {
    /// For the caller's tags and for libraries', whose standing receives so stay out of the caller's way.
    posted: [Posted; 2],
    unexpected: [Unexpected; 2],
    /// A receive has named its peer at some time.
    has_named: bool,
    /// The newest groups whose library messages nobody will receive.
    retired_groups: VecDeque<u64>,
    /// The worker's last tick. This copy spares a receive a look at the requests.
    pub now: Time,
}

/// Sends a message that ends only once it is matched.
///
/// An eager one leads its payload with its request's key, which the receiver sends back. A rendezvous needs no more.
pub(crate) fn send_synchronous(transfers: &mut Transfers, id: EndpointId, tag: u64, data: Data) -> Started {
    let request = transfers.requests.start(State::Detached, data.length);
    let header = request.key().0.to_le_bytes();
    let Some(frame) = transfers.endpoints.send_joined(id, Kind::SYNCHRONOUS, tag, &header, &data) else {
        // The message gets a new request, whose key takes this one's place in the header.
        transfers.requests.collect(request);
        return transfers.send(id, Kind::SYNCHRONOUS, tag, &header, data);
    };
    // The lane has its own copy, so only the match is waited for.
    transfers.requests.disown(frame);
    transfers.endpoints.await_answer(id.key, request.key(), Answer::Match(tag));
    Started::Pending(request)
}

/// Gives a message to the receive that it has matched.
#[inline(always)]
fn deliver(transfers: &mut Transfers, op: Op, message: Incoming) {
    let Envelope { length, word, source, .. } = message.envelope;
    op.set_status(Status { length, word, source });
    if message.copy_into(&op.data.get(), 0) {
        transfers.requests.complete(op);
        transfers.acknowledge(&message.envelope);
        message.release(&transfers.store);
    } else {
        deliver_slowly(transfers, op, message.rebuilt());
    }
}

#[cold]
#[inline(never)]
fn deliver_slowly(transfers: &mut Transfers, op: Op, message: Incoming) {
    transfers.receive(transfers.requests.adopt(op), message.hold(&transfers.store, 0), op.data.get());
}

impl Matcher {
    /// Posts a receive from anyone, unless a message may be waiting for it. Says whether it did.
    #[inline(always)]
    pub fn try_post(&self, op: Op, tags: Tags) -> bool {
        let is_clear = self.unexpected[tags as usize].is_empty();
        if is_clear {
            op.set_posted(tags, self.now);
            self.posted[tags as usize].push(op);
        }
        is_clear
    }

    /// Gives a new receive a message that waits for it, or the reason why none will come, or else posts it.
    #[inline(always)]
    pub fn receive(&mut self, transfers: &mut Transfers, op: Op, tags: Tags, is_named: bool) {
        if let Some(arrival) = self.unexpected[tags as usize].take(Pattern::load(op)) {
            return deliver(transfers, op, Incoming::held(arrival));
        }
        if is_named {
            self.has_named = true;
            if let Some(error) = transfers.endpoints.find(op.source.get()).map_or_else(Some, |it| it.end_of_input()) {
                return transfers.requests.fail_receive(op, error);
            }
        }
        op.set_posted(tags, self.now);
        self.posted[tags as usize].push(op);
    }

    #[inline(always)]
    pub fn on_message(&mut self, transfers: &mut Transfers, tags: Tags, message: Incoming) {
        match self.posted[tags as usize].take_near(message.envelope.word, message.envelope.source.origin, |_| true) {
            Ok(op) => deliver(transfers, op, message),
            Err(false) if tags == Tags::Caller => {
                self.unexpected[tags as usize].push(message.hold(&transfers.store, 0), self.now)
            }
            Err(_) => self.search_or_keep(transfers, tags, message.rebuilt()),
        }
    }

    #[inline(never)]
    fn search_or_keep(&mut self, transfers: &mut Transfers, tags: Tags, message: Incoming) {
        let Envelope { word, source, .. } = message.envelope;
        if let Some(op) = self.posted[tags as usize].take_far(word, source.origin, |_| true) {
            return deliver(transfers, op, message);
        }
        let arrival = message.hold(&transfers.store, 0);
        let is_retired = |group| self.retired_groups.contains(&u64::from_le_bytes(group));
        if tags == Tags::Library && arrival.header().try_into().is_ok_and(is_retired) {
            return transfers.decline(arrival, Some(&Error::Cancelled));
        }
        self.unexpected[tags as usize].push(arrival, self.now);
    }

    /// The receive that waits for a message of several frames, if all of that can land in its buffer.
    pub fn place(
        &mut self,
        transfers: &Transfers,
        tags: Tags,
        message: &Envelope,
    ) -> Option<(RequestKey, Data, usize)> {
        let suits = |op: Op| op.data.get().can_take(message.length);
        let op = self.posted[tags as usize].take_far(message.word, message.source.origin, suits)?;
        let request = transfers.requests.adopt(op);
        transfers.requests.get(request)?.set_message(message, message.length);
        Some((request, op.data.get(), 0))
    }

    /// Whether a receive of the caller's matches.
    pub fn awaits(&mut self, tag: u64, origin: u64) -> bool {
        self.posted[Tags::Caller as usize].awaits(tag, origin)
    }

    pub fn probe(&mut self, selector: Selector, from: Option<EndpointId>) -> Option<Envelope> {
        self.unexpected[Tags::Caller as usize].peek(Pattern::of(selector, from))
    }

    pub fn claim(
        &mut self,
        transfers: &mut Transfers,
        selector: Selector,
        from: Option<EndpointId>,
    ) -> Option<Box<Arrival>> {
        let mut arrival = self.unexpected[Tags::Caller as usize].take(Pattern::of(selector, from))?;
        transfers.acknowledge(&arrival.envelope);
        if !arrival.envelope.is_rendezvous() {
            arrival.envelope.body = Body::Eager;
        }
        Some(arrival)
    }

    /// Ends a receive that nothing has matched.
    pub fn cancel(&mut self, transfers: &Transfers, op: Op, tags: Tags, why: Error) {
        self.posted[tags as usize].remove(op);
        transfers.requests.fail_receive(op, why);
    }

    /// Fails the receives that name an endpoint's peer, but not those that a newer endpoint to the same peer has posted.
    pub fn fail_receives(&mut self, transfers: &Transfers, id: EndpointId, error: &Error) {
        let is_affected = |op: Op| {
            let key = op.source.get().key;
            key == id.key || transfers.endpoints.get(key).is_none()
        };
        for posted in self.posted.iter_mut().filter(|_| self.has_named) {
            for op in posted.take_from(id.origin, is_affected) {
                transfers.requests.fail_receive(op, error.clone());
            }
        }
    }

    /// Forgets the caller's receives, and never touches them again.
    pub fn forget_receives(&mut self) {
        self.posted[Tags::Caller as usize] = Posted::default();
    }

    pub fn on_withdrawn(&mut self, transfers: &mut Transfers, tags: Tags, send: (EndpointKey, u64), error: &Error) {
        if let Some(arrival) = self.unexpected[tags as usize].take_send(send) {
            transfers.decline(arrival, Some(error));
        }
    }

    pub fn list_waits(&self, census: &mut Census) {
        for (posted, kind) in self.posted.iter().zip([Kind::TAGGED, Kind::LIBRARY]) {
            // A library's receives from anyone stand for as long as its groups do.
            for op in posted.iter().filter(|op| kind == Kind::TAGGED || op.source.get().origin != Pattern::ANYONE) {
                let entry = Entry::receive(&op, kind, op.source.get().key, "no message has matched it");
                census.add_request(Entry { mask: Some(op.mask.get()), bytes: op.data.get().length, ..entry });
            }
        }
        self.unexpected.iter().for_each(|all| all.for_each(|it| census.add_message(it, "no receive has matched it")));
    }

    /// How many of the caller's messages nobody has received, and the oldest.
    pub fn unreceived(&self) -> Option<(usize, Envelope)> {
        let mut found = None;
        self.unexpected[Tags::Caller as usize].for_each(|it| found.get_or_insert((0, it.envelope)).0 += 1);
        found
    }

    /// Drops a group's messages that no receive waits for: those that are held, and those that come later.
    pub fn retire_group(&mut self, transfers: &mut Transfers, group: u64) {
        if !self.retired_groups.contains(&group) {
            self.retired_groups.truncate(RETIRED - 1);
            self.retired_groups.push_front(group);
            let held = self.unexpected[Tags::Library as usize].take_all(|it| it.header() == group.to_le_bytes());
            held.for_each(|arrival| transfers.decline(arrival, Some(&Error::Cancelled)));
        }
    }
}
