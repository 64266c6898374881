//! A message's way from its header to its buffer, when one copy out of its frame will not do.

use std::collections::hash_map::Entry;

use super::{Part, Source, Transfers};
use crate::event::Event;
use crate::key::{EndpointKey, FetchKey, RequestKey};
use crate::memory::Data;
use crate::message::{Arrival, Body, Envelope};
use crate::planner::{Buffer, Wish};
use crate::request::{State, Tags};
use crate::wire::{Bytes, Control, Fault, Kind, Rts, Violation};
use crate::{Error, Result};

/// What the receiver knows of a peer's send.
pub(super) struct RemoteSend {
    pub length: usize,
    pub buffer: Buffer,
    pub wish: Option<Wish>,
    /// The name of a link, and the ticket of an early offer there.
    pub offer: Option<(u32, Bytes)>,
    /// Why the sender has given it up.
    pub withdrawn: Option<Box<Error>>,
    pub fetch: FetchKey,
    pub kind: Kind,
}

impl Transfers {
    #[inline]
    pub fn on_rts(
        &mut self,
        key: EndpointKey,
        kind: Kind,
        &Rts { send, length, buffer, wish, offer }: &Rts,
    ) -> Result<(), Violation> {
        let Some(Entry::Vacant(entry)) = self.peer(key).map(|peer| peer.sends.entry(send)) else {
            return Err(Violation("a send has had two RTS packets"));
        };
        let offer = offer.map(|(link, ticket)| (link, Bytes::from_slice(ticket)));
        entry.insert(RemoteSend { length, buffer, wish, offer, withdrawn: None, fetch: FetchKey::default(), kind });
        self.count_remote_sends(key);
        self.endpoints.count_rts(key, length);
        self.endpoints.grant_if_caught_up(key);
        Ok(())
    }

    pub(super) fn count_remote_sends(&mut self, key: EndpointKey) {
        if let Some((activity, peer)) = self.endpoints.activity(key).zip(self.peers.get(key)) {
            activity.remote_sends = peer.sends.len();
        }
    }

    /// Forgets a peer's send, and says whether its sender has yet to be told.
    pub(super) fn take_remote_send(&mut self, key: EndpointKey, send: u64) -> bool {
        let was_known = self.peers.get_mut(key).is_some_and(|peer| peer.sends.remove(&send).is_some());
        self.count_remote_sends(key);
        was_known
    }

    pub fn on_withdraw(&mut self, key: EndpointKey, send: u64, error: Error) {
        let Some(remote) = self.peers.get_mut(key).and_then(|peer| peer.sends.get_mut(&send)) else { return };
        remote.withdrawn = Some(Box::new(error.clone()));
        match (remote.fetch, remote.kind) {
            (fetch, _) if self.fetches.get(fetch).is_some() => self.abort_fetch(fetch, error),
            (_, Kind::TAGGED) => self.events.push(Event::Withdrawn(key, send, Tags::Caller, error)),
            (_, Kind::LIBRARY) => self.events.push(Event::Withdrawn(key, send, Tags::Library, error)),
            _ => {}
        }
    }

    /// Tells a synchronous sender that its message was matched.
    #[inline(always)]
    pub fn acknowledge(&mut self, message: &Envelope) {
        if let Body::Synchronous(send) = message.body {
            self.endpoints.acknowledge_match(message.source.key, send);
        }
    }

    /// Moves as much of a payload as fits into a request's buffer, and ends the request.
    #[inline(never)]
    pub fn receive(&mut self, request: RequestKey, arrival: Box<Arrival>, mut sink: Data) {
        if let Some(slot) = self.requests.get(request) {
            slot.set_message(&arrival.envelope, sink.length);
        }
        if !self.requests.claim_buffer(request, &mut sink) {
            self.requests.set_state(request, State::Parked);
            return drop(self.parked.insert(request, arrival));
        }
        self.acknowledge(&arrival.envelope);
        let length = arrival.envelope.length.min(sink.length);
        if let Some(copied) = self.move_part(request, &arrival, Part { from: 0, sink, at: 0, length }, false) {
            self.requests.finish_receive(request, copied);
        }
        self.store.give(arrival);
    }

    /// Copies a part of a payload now, and returns how that went, or else starts a fetch that will end the request.
    pub fn move_part(
        &mut self,
        request: RequestKey,
        arrival: &Arrival,
        part: Part,
        is_resumable: bool,
    ) -> Option<Result<()>> {
        let bytes = || &arrival.payload().unwrap_or_default()[part.from..][..part.length];
        let (source, from) = match arrival.envelope.body {
            Body::Rendezvous(send) => (Source::Peer(send), part.from),
            _ if part.sink.is_host() => return Some(part.sink.fill(part.at, bytes())),
            _ => (Source::Held(bytes().into()), 0),
        };
        self.start_fetch(arrival.envelope.source.key, source, Part { from, ..part }, request, is_resumable);
        None
    }

    /// The work that a parked receive waited for has ended, or failed.
    pub fn unpark(&mut self, request: RequestKey, result: Result<()>) {
        let Some((arrival, slot)) = self.parked.remove(&request).zip(self.requests.get(request)) else { return };
        let Err(why) = result else { return self.receive(request, arrival, slot.data.get()) };
        self.acknowledge(&arrival.envelope);
        self.decline(arrival, Some(&why));
        self.requests.finish(request, Err(why));
    }

    /// An eager message's sender has been told of success, so only the worker's end drops it.
    pub fn cancel_parked(&mut self, request: RequestKey, why: Error) {
        if why == Error::Closed || self.parked.get(&request).is_some_and(|it| it.envelope.is_rendezvous()) {
            self.unpark(request, Err(why));
        }
    }

    /// Drops a message unread. Its sender succeeds, or if it still waits hears of `error`.
    pub fn decline(&mut self, arrival: Box<Arrival>, error: Option<&Error>) {
        if let Envelope { body: Body::Rendezvous(send), source, .. } = arrival.envelope
            && self.take_remote_send(source.key, send)
        {
            self.endpoints.send_control(source.key, &Control::Ats { send, fault: error.map(Fault::from) });
        }
        self.store.give(arrival);
    }
}
