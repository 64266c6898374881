//! Offers: the two calls, and the short way of a payload that is on offer, whole, before it is asked for.
//!
//! Such an early offer's ticket rides in the RTS. If the receiver's route agrees, it fetches that at once, and
//! neither side makes a piece. If anything fails, the receiver goes the general way, and its first RTR recalls the offer.

use laneway_plugin_api::{self as plugin, Capability, Class, Key, Operation, Posted};

use super::Transfers;
use super::exposure::{fitting, plugin_key};
use super::hops::Hops;
use super::refusal::Refusal;
use crate::key::{CallKey, FetchKey, LinkKey, SendKey};
use crate::memory::Data;
use crate::planner::{End, Lane, Route};
use crate::transport::{Called, Purpose};

/// The most payloads on offer before they are matched, on any link and on one that takes many. The rest of its room is for
/// those that are asked for.
const EARLY_OFFERS: [usize; 2] = [64, 2048 - 128];

/// A range of a buffer: where it begins, and its length.
pub(super) type Slice<'a> = (&'a Data, usize, usize);

impl Transfers {
    /// Puts memory on offer and fills in the `ticket`, unless the link is busy. The memory must outlast the call.
    #[inline]
    pub(super) fn offer(
        &mut self,
        (link, purpose): (LinkKey, Purpose),
        (from, to): (&Class, &Class),
        (data, offset, length): Slice,
        ticket: &mut Key,
    ) -> Result<Option<CallKey>, Refusal> {
        data.with_spans(offset, length, |spans| {
            fitting(self.endpoints.transport.port_of(link), Operation::OFFER, (*from, *to), spans)?;
            let called = self.endpoints.transport.call(link, purpose, |plugin, id, token| {
                // SAFETY: a send keeps its buffer, and a piece its block, until the call ends.
                let made = unsafe { plugin.offer(id, spans, from, token) }?;
                Ok(made.map(|made| *ticket = made).map_or(Posted::Busy, |()| Posted::Pending))
            });
            Ok(if let Called::Pending(call) = called.map_err(Refusal::by_lane)? { Some(call) } else { None })
        })
    }

    /// Has an offer copied into memory, which must outlast the call.
    #[inline]
    pub(super) fn take_offer(
        &mut self,
        (link, purpose): (LinkKey, Purpose),
        (from, to): (&Class, &Class),
        (data, offset, length): Slice,
        ticket: &[u8],
    ) -> Result<Called, Refusal> {
        let ticket = plugin_key(ticket)?;
        data.with_spans(offset, length, |spans| {
            fitting(self.endpoints.transport.port_of(link), Operation::OFFER, (*from, *to), spans)?;
            // SAFETY: a fetch keeps its buffer, and a piece its block, until the call ends.
            let fetch =
                |plugin: &mut plugin::host::Port, id, token| unsafe { plugin.fetch(id, &ticket, spans, to, token) };
            self.endpoints.transport.call(link, purpose, fetch).map_err(Refusal::by_lane)
        })
    }

    /// Says whether the memory of an offer or its fetch is back at once. If not, the call's end follows.
    pub(super) fn recall(&mut self, link: LinkKey, call: CallKey) -> bool {
        let id = self.endpoints.transport.get(link).map(|link| link.id);
        id.and_then(|id| self.endpoints.transport.ports.recall(call, id)).is_some()
    }

    /// Puts a send's payload on offer on a lane, and returns the link's name.
    #[inline]
    pub(super) fn offer_early(&mut self, key: SendKey, lane: Lane, landing: &Class, ticket: &mut Key) -> Option<u32> {
        let send = &self.sends[key];
        let (endpoint, data, class) = (send.endpoint, send.data, send.class);
        let claims = &self.endpoints.transport.ports[lane.sender.into()].model.capabilities;
        let takes_many = claims.iter().any(|it| it.flags & Capability::MANY_OFFERS != 0);
        if self.peer(endpoint)?.early_offers >= EARLY_OFFERS[usize::from(takes_many)] {
            return None;
        }
        let (link, name) = self.endpoints.link_on(endpoint, lane, End::Sender)?;
        match self.offer((link, Purpose::EarlyOffer(key)), (&class, landing), (&data, 0, data.length), ticket) {
            Ok(call) => self.sends[key].early = Some((link, call?)),
            Err(refusal) => {
                self.on_refusal_at_sender(endpoint, link, &Hops::offer(Some(lane), (class, *landing)), &refusal);
                return None;
            }
        }
        self.peers[endpoint].early_offers += 1;
        Some(name)
    }

    pub(super) fn recall_early_offer(&mut self, key: SendKey) {
        if self.sends.get(key).and_then(|send| send.early).is_some_and(|(link, call)| self.recall(link, call)) {
            self.end_early_offer(key, false);
        }
    }

    /// After a failure the receiver, which has had the same outcome, asks for the payload in another way.
    pub fn end_early_offer(&mut self, key: SendKey, was_fetched: bool) {
        let Some(send) = self.sends.get_mut(key) else { return };
        let Some((link, _)) = send.early.take() else { return };
        if was_fetched {
            send.outcome = Some(Ok(()));
            let lane = self.endpoints.transport.get(link).and_then(|link| link.lane());
            self.endpoints.count_piece(send.endpoint, lane, false, send.data.length);
        }
        if let Some(peer) = self.peers.get_mut(send.endpoint) {
            peer.early_offers -= 1;
        }
        self.conclude_send(key);
    }

    /// Fetches an early offer on the link called `name`, and says whether the route was for that.
    #[inline]
    pub(super) fn fetch_early(&mut self, key: FetchKey, name: u32, ticket: &[u8]) -> bool {
        let fetch = &self.fetches[key];
        let (endpoint, sink, at, length) = (fetch.endpoint, fetch.sink, fetch.at, fetch.length);
        let query = fetch.query();
        let routed =
            self.endpoints.with_route(endpoint, &query, length, |route| route.and_then(Route::lane_of_whole_offer));
        let is_routed = |&link: &LinkKey| {
            let link = &self.endpoints.transport[link];
            link.is_ready() && routed.is_some_and(|lane| link.lane() == Some(lane.reversed()))
        };
        let Some(link) = self.endpoints.link_named(endpoint, name, End::Receiver).filter(is_routed) else {
            return false;
        };
        let classes = (&query.1.class, &query.2.class);
        match self.take_offer((link, Purpose::EarlyFetch(key)), classes, (&sink, at, length), ticket) {
            Ok(Called::Pending(call)) => self.fetches[key].early = Some((link, call)),
            Ok(Called::Done) => self.has_fetched_early(key, link, false),
            Ok(Called::Busy) => return false,
            Err(refusal) => self.early_fetch_is_refused(key, link, refusal),
        }
        true
    }

    pub fn on_early_fetch_call(&mut self, key: FetchKey, result: plugin::Result<()>) {
        let Some((link, _)) = self.fetches.get_mut(key).and_then(|fetch| fetch.early.take()) else { return };
        match result {
            Ok(()) => self.has_fetched_early(key, link, true),
            Err(cause) => self.early_fetch_is_refused(key, link, Refusal::by_lane(cause)),
        }
    }

    #[inline]
    fn has_fetched_early(&mut self, key: FetchKey, link: LinkKey, may_batch_ats: bool) {
        let (fetch, lane) = (&self.fetches[key], self.endpoints.transport[link].lane());
        self.endpoints.count_piece(fetch.endpoint, lane, true, fetch.length);
        self.conclude_fetch(key, Ok(()), may_batch_ats);
    }

    /// It becomes a piece, to be refused like any other.
    #[cold]
    fn early_fetch_is_refused(&mut self, key: FetchKey, link: LinkKey, refusal: Refusal) {
        let fetch = &self.fetches[key];
        let hops = Hops::offer(self.endpoints.transport[link].lane().map(Lane::reversed), fetch.classes());
        let piece = self.add_fetch_piece(key, 0..fetch.length, hops, link, None);
        self.on_refusal_at_receiver(piece, End::Receiver, refusal);
        self.schedule(key);
    }

    /// Its memory is back with nothing promised of it. The caller then schedules the fetch.
    pub(super) fn lose_early_fetch(&mut self, key: FetchKey) {
        if let Some(fetch) = self.fetches.get_mut(key).filter(|fetch| fetch.early.is_some()) {
            fetch.early = None;
            let length = fetch.length;
            fetch.schedule().miss(0..length);
        }
    }
}
