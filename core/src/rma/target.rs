//! Put, get and atomics, at the target, and the replies to gets at their initiator.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use slotmap::SecondaryMap;

use crate::endpoint::{Endpoints, Message, WINDOW, Way, cost_of_pieces};
use crate::event::Interceptor;
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::{Access, Data, Exposed, Served};
use crate::message::{Envelope, Incoming, span_of};
use crate::request::Tags;
use crate::rndv::Transfers;
use crate::tag::Matcher;
use crate::wire::{self, AtomicRequest, Bytes, Control, Fault, Kind, RemoteAccess};
use crate::{Context, Error, Map, Result};

/// A peer's put or get that is under way.
struct Serving {
    peer: EndpointId,
    served: Served,
    /// Its share of the peer's window.
    cost: u64,
    notify: Option<u64>,
    /// It is a put that only a flush can report a failure of.
    is_eager: bool,
    /// The flush that waits for it. Even a put that its sender has withdrawn may be landing still.
    delayed: Option<u64>,
}

pub(crate) struct Target {
    context: Context,
    last_region: Weak<Exposed>,
    serving: Map<RequestKey, Serving>,
    windows: SecondaryMap<EndpointKey, u64>,
}

impl Target {
    pub fn new(context: Context) -> Target {
        Target { context, last_region: Weak::new(), serving: Map::default(), windows: SecondaryMap::new() }
    }

    fn open(
        &mut self,
        transfers: &mut Transfers,
        peer: EndpointId,
        id: u64,
        right: Access,
        access: &RemoteAccess,
    ) -> Result<Serving> {
        // A peer that follows the protocol keeps within one window.
        if self.windows.get(peer.key).is_some_and(|&used| used > 2 * WINDOW + transfers.endpoints.side().eager_limit) {
            return Err(Error::failed("too many accesses are under way at once"));
        }
        let region = self.context.0.regions.find(id, access.secret, &mut self.last_region)?;
        let mut served = Served::region(region, right, &access.pieces)?;
        served.data = transfers.endpoints.transport.classes.assign(served.data, served.class)?;
        Ok(Serving {
            peer,
            served,
            cost: cost_of_pieces(access.pieces.len()),
            notify: None,
            is_eager: false,
            delayed: None,
        })
    }

    fn open_put(&mut self, transfers: &mut Transfers, tags: &mut Matcher, put: &Incoming) -> Result<Serving> {
        // The initiator's fence sends nothing, so other cores must see every put after the accesses before it.
        fence(Ordering::Release);
        let access: RemoteAccess = wire::decode(&put.header()).map_err(|violation| Error::failed(violation.0))?.0;
        let (Envelope { source, word, length, .. }, is_eager) = (put.envelope, !put.envelope.is_rendezvous());
        let serving = self.open(transfers, source, word, Access::WRITE, &access)?;
        if serving.served.data.length != length {
            return Err(Error::failed("a put's pieces are not as long as its data"));
        }
        if access.notify.is_some_and(|tag| !transfers.endpoints.is_within_cap(1) && !tags.awaits(tag, source.origin)) {
            return Err(Error::failed(
                "too many notifications are unreceived; receive them, or raise unexpected_limit",
            ));
        }
        Ok(Serving {
            cost: serving.cost + if is_eager { length as u64 } else { 0 },
            notify: access.notify,
            is_eager,
            ..serving
        })
    }

    /// Holds what an access needs until the request that this returns has ended.
    fn begin(&mut self, transfers: &Transfers, serving: Serving) -> (RequestKey, Data, usize) {
        let (request, data) = (transfers.requests.start_internal(Some(Interceptor::Target)), serving.served.data);
        if let Some(used) = self.windows.entry(serving.peer.key) {
            *used.or_default() += serving.cost;
        }
        self.serving.insert(request, serving);
        (request, data, 0)
    }

    pub fn on_finished(
        &mut self,
        transfers: &mut Transfers,
        tags: &mut Matcher,
        request: RequestKey,
        result: Result<()>,
    ) {
        transfers.requests.finish(request, Ok(()));
        if let Some(serving) = self.serving.remove(&request) {
            if let Some(used) = self.windows.get_mut(serving.peer.key) {
                *used -= serving.cost;
            }
            serving.end(transfers, tags, result);
        }
    }

    pub fn on_put(&mut self, transfers: &mut Transfers, tags: &mut Matcher, put: Incoming) {
        let (key, is_eager) = (put.envelope.source.key, !put.envelope.is_rendezvous());
        match self.open_put(transfers, tags, &put) {
            Ok(serving) if put.copy_into(&serving.served.data, 0) => {
                serving.end(transfers, tags, Ok(()));
                put.release(&transfers.store);
            }
            Ok(serving) => {
                let delayed = transfers.endpoints.delay_peers_flush(key);
                let (request, sink, _) = self.begin(transfers, Serving { delayed, ..serving });
                transfers.receive(request, put.hold(&transfers.store, 0), sink);
            }
            Err(error) => {
                transfers.decline(put.hold(&transfers.store, 0), Some(&error));
                transfers.endpoints.on_served(key, None, if is_eager { Err(error) } else { Ok(()) });
            }
        }
    }

    /// Where a put of several frames lands, if it can go straight there.
    pub fn place(
        &mut self,
        transfers: &mut Transfers,
        tags: &mut Matcher,
        put: &Incoming,
    ) -> Option<(RequestKey, Data, usize)> {
        let serving = self.open_put(transfers, tags, put).ok().filter(|it| it.served.data.is_plain())?;
        Some(self.begin(transfers, serving))
    }

    /// A reply does not wait in the endpoint's queue: a fence there may be waiting for the peer's own reply.
    pub fn on_get(&mut self, transfers: &mut Transfers, key: EndpointKey, id: u64, region: u64, access: &RemoteAccess) {
        transfers.endpoints.count_message(key, true, 0);
        let (request, data, _) = match self.open(transfers, transfers.endpoints[key].id, region, Access::READ, access) {
            Ok(serving) => self.begin(transfers, serving),
            Err(error) => {
                return transfers.endpoints.send_control(key, &Control::Failed { id, fault: Fault::from(&error) });
            }
        };
        let reply = Message::new(Kind::REPLY, id, Bytes::new(), data);
        let way = transfers.endpoints.choose_way(key, &reply).unwrap_or(Way::RENDEZVOUS);
        transfers.send_as(key, request, reply, way, false);
    }

    /// Applies an atomic, unless an adapter has to. Then it returns the region, for [`Relays::start`](super::Relays::start).
    pub fn on_atomic(
        &mut self,
        endpoints: &mut Endpoints,
        (key, id): (EndpointKey, Option<u64>),
        (region, secret): (u64, u64),
        atomic: &AtomicRequest,
    ) -> Option<Arc<Exposed>> {
        endpoints.count_message(key, true, 0);
        let region = self.context.0.regions.find(region, secret, &mut self.last_region);
        let result = match region.and_then(|it| it.key.check_word(atomic.offset, atomic.width).map(|()| it)) {
            Ok(region) if region.key.atomic_adapters(atomic.width).is_some() => return Some(region),
            // SAFETY: the word was checked against the region, which is held.
            Ok(region) => unsafe { atomic.apply(region.backing.span().address) }
                .ok_or_else(|| Error::failed("the atomic is of no known kind")),
            Err(error) => Err(error),
        };
        answer_atomic(endpoints, (key, id), None, result);
        None
    }
}

/// Answers the peer's atomic with this id, and lets the flush that it has `delayed` end. With no id, a flush reports a failure.
pub(super) fn answer_atomic(
    endpoints: &mut Endpoints,
    (key, id): (EndpointKey, Option<u64>),
    delayed: Option<u64>,
    mut result: Result<u64>,
) {
    if let Some(id) = id {
        match std::mem::replace(&mut result, Ok(0)) {
            Ok(old) => {
                endpoints.transport.send_prefix(endpoints.control(key), Kind::OLD_VALUE, id, &old.to_le_bytes(), false)
            }
            Err(error) => endpoints.send_control(key, &Control::Failed { id, fault: Fault::from(&error) }),
        }
    }
    if result.is_err() || delayed.is_some() {
        endpoints.on_served(key, delayed, result.map(drop));
    }
}

impl Serving {
    fn end(self, transfers: &mut Transfers, tags: &mut Matcher, result: Result<()>) {
        if let (Ok(()), Some(tag)) = (&result, self.notify) {
            // SAFETY: both spans are empty.
            let notification =
                unsafe { Incoming::new(Envelope::eager(self.peer, Kind::TAGGED, tag, 0), span_of(&[]), span_of(&[])) };
            tags.on_message(transfers, Tags::Caller, notification);
        }
        let result = if self.is_eager { result } else { Ok(()) };
        if result.is_err() || self.delayed.is_some() {
            transfers.endpoints.on_served(self.peer.key, self.delayed, result);
        }
    }
}

/// The get that a reply is for, if it is still wanted and its buffer `suits`.
fn take_get(
    transfers: &mut Transfers,
    reply: &Envelope,
    suits: impl FnOnce(&Data) -> bool,
) -> Option<(RequestKey, Data, usize)> {
    let request = RequestKey(reply.word);
    let sink = transfers.endpoints.take_get(reply.source.key, request, suits)?;
    transfers.requests.get(request)?.set_message(&Envelope { word: 0, ..*reply }, sink.length);
    Some((request, sink, 0))
}

pub(crate) fn place_reply(transfers: &mut Transfers, reply: &Envelope) -> Option<(RequestKey, Data, usize)> {
    take_get(transfers, reply, |sink| sink.can_take(reply.length))
}

pub(crate) fn on_reply(transfers: &mut Transfers, reply: Incoming) {
    match take_get(transfers, &reply.envelope, |_| true) {
        Some((request, sink, _)) if reply.copy_into(&sink, 0) => {
            transfers.requests.finish(request, Ok(()));
            reply.release(&transfers.store);
        }
        Some((request, sink, _)) => {
            let mut arrival = reply.hold(&transfers.store, 0);
            arrival.envelope.word = 0;
            transfers.receive(request, arrival, sink);
        }
        None => transfers.decline(reply.hold(&transfers.store, 0), Some(&Error::Cancelled)),
    }
}
