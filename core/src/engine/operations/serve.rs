//! Put, get and atomics, at the target.

use super::window::cost_of_pieces;
use super::{Arrival, Goal};
use crate::engine::connection::{Message, Way, cost_of};
use crate::engine::{EndpointKey, Engine};
use crate::memory::{Access, Data, Served};
use crate::wire::{self, AtomicRequest, Bytes, Control, Fault, Kind, RemoteAccess};
use crate::{Error, Result};

impl Engine {
    fn open_region(&mut self, key: EndpointKey, id: u64, needed: Access, access: &RemoteAccess) -> Result<Served> {
        self.check_window(key)?;
        let region = self.context.0.regions.find(id, access.secret, &mut self.last_region)?;
        let mut served = Served::region(region, needed, &access.pieces)?;
        served.data = self.classes.assign(served.data, served.class)?;
        Ok(served)
    }

    pub(super) fn put_place(&mut self, put: &Arrival) -> Result<(Data, Goal)> {
        let (access, _): (RemoteAccess, _) =
            wire::decode(put.header()).map_err(|violation| Error::failed(violation.0))?;
        let served = self.open_region(put.source.key, put.word, Access::WRITE, &access)?;
        if served.data.length != put.length {
            return Err(Error::failed("a put's pieces are not as long as its data"));
        }
        if access.notify.is_some_and(|tag| !self.can_notify(tag, put.source.origin)) {
            return Err(Error::failed(
                "too many notifications are unreceived; receive them, or raise unexpected_limit",
            ));
        }
        let is_eager = !put.is_announced();
        let cost = cost_of_pieces(access.pieces.len()) + if is_eager { put.length as u64 } else { 0 };
        Ok((served.data, Goal::Region { served, notify: access.notify, is_eager, probe: None, cost }))
    }

    /// Whether there is room to keep a notification, or a receive that waits for it.
    fn can_notify(&mut self, tag: u64, origin: u64) -> bool {
        self.room.is_within(1) || self.queues(Kind::TAGGED).0.awaits(tag, origin)
    }

    pub(super) fn put_has_landed(
        &mut self,
        key: EndpointKey,
        notify: Option<u64>,
        is_eager: bool,
        probe: Option<u64>,
        result: Result<()>,
    ) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        match (result, notify) {
            (Ok(()), Some(tag)) => {
                let mut notification = Arrival::eager(connection.id, Kind::TAGGED, tag, 0, Bytes::new());
                notification.charge = cost_of(0);
                self.room.hold(notification.charge);
                self.match_or_keep(notification);
            }
            (Err(error), _) if is_eager => connection.order.blame_peer(probe, &error),
            _ => {}
        }
        if let Some(probe) = probe {
            self.resume_flushes(key, probe);
        }
    }

    /// A reply does not wait in the connection's queue: a fence there may be waiting for the peer's own reply.
    pub(in crate::engine) fn serve_get(&mut self, key: EndpointKey, id: u64, region: u64, access: &RemoteAccess) {
        self.connections[key].received.messages += 1;
        let served = match self.open_region(key, region, Access::READ, access) {
            Ok(served) => served,
            Err(error) => return self.tell(key, &Control::Answer { id, result: Err(Fault::from(&error)) }),
        };
        let reply = Message::new(Kind::REPLY, id, Bytes::new(), served.data);
        let request = self.requests.start_internal(Some(crate::event::Interceptor::Target));
        let cost = cost_of_pieces(access.pieces.len());
        self.begin_serving(key, cost);
        self.replies.insert(request, (served, key, cost));
        let way = self.choose_way(key, &reply).unwrap_or(Way::Announced(None));
        self.send_message(key, request, reply, way, false);
    }

    pub(in crate::engine) fn serve_atomic(
        &mut self,
        key: EndpointKey,
        id: Option<u64>,
        region: u64,
        secret: u64,
        request: &AtomicRequest,
    ) {
        let result = self.context.0.regions.find(region, secret, &mut self.last_region).and_then(|region| {
            region.key.check_word(request.offset, request.width)?;
            if region.key.atomic_adapters().is_some() {
                return Err(Error::Denied("the region's atomics go through its adapter".into()));
            }
            // SAFETY: the word was checked against the region, which is held.
            unsafe { request.apply(region.backing.span().address) }
                .ok_or_else(|| Error::failed("the atomic is of no known kind"))
        });
        self.connections[key].received.messages += 1;
        match (id, result) {
            (Some(id), result) => {
                self.tell(key, &Control::Answer { id, result: result.map_err(|error| Fault::from(&error)) })
            }
            (None, Err(error)) => self.connections[key].order.blame_peer(None, &error),
            (None, Ok(_)) => {}
        }
    }
}
