//! The fast path of sending: one frame, straight to the control lane's plugin, while nothing has to go before it.

use std::borrow::Cow;

use laneway_plugin_api::Posted;

use super::{Connection, EndpointId, Phase, cost_of};
use crate::engine::link::{Owner, Packet};
use crate::engine::{EndpointKey, Engine, Started};
use crate::memory::Data;
use crate::request::State;
use crate::wire::{Bytes, Header, Kind};

impl Connection {
    /// Shuts the fast path until the connection has a new control lane.
    pub fn shut_fast_path(&mut self) {
        (self.fast.below, self.fast.sender, self.plans.one_frame_below) = Default::default();
    }
}

impl Engine {
    /// Sends a message if nothing stands in its way. `data` is `prefix` bytes of header, then the payload.
    /// What it returns is never busy, and must go to [`Engine::own_frame`] or [`Engine::disown_frame`].
    #[inline(always)]
    fn send_frame(&mut self, id: EndpointId, kind: Kind, word: u64, prefix: usize, data: &[u8]) -> Option<Posted> {
        let connection = self.connections.get_mut(id.key)?;
        let cost = cost_of(data.len());
        if data.len() >= connection.fast.below || connection.id.handle != id.handle || !connection.credit.covers(cost) {
            return None;
        }
        let payload = data.len() - prefix;
        let head = Header { kind, prefix, payload, word }.to_head();
        // SAFETY: the engine has its ports alone, and shuts the fast path when the control lane's link or port ends.
        let posted = unsafe { connection.fast.sender.send(head, data, true) };
        if posted == Posted::Busy {
            return None;
        }
        connection.credit.spend(cost);
        connection.sent.messages += 1;
        connection.sent.eager_bytes += payload as u64;
        Some(posted)
    }

    /// Sends a message with no header if nothing stands in its way.
    #[inline(always)]
    pub(in crate::engine) fn send_at_once(
        &mut self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        data: &[u8],
    ) -> Option<Started> {
        let posted = self.send_frame(id, kind, word, 0, data)?;
        Some(self.own_frame(id.key, posted, data.len()))
    }

    /// Like [`Engine::send_frame`], for a header and a payload that lie apart.
    #[inline]
    pub(in crate::engine) fn send_joined(
        &mut self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        data: Data,
    ) -> Option<Posted> {
        let below = self.connections.get(id.key)?.fast.below;
        data.with_bytes(|payload| {
            if header.len() + payload.len() >= below {
                return None;
            }
            let mut joined = std::mem::take(&mut self.joined);
            joined.clear();
            joined.extend_from_slice(header);
            joined.extend_from_slice(payload);
            let posted = self.send_frame(id, kind, word, header.len(), &joined);
            self.joined = joined;
            posted
        })?
    }

    /// Sends a packet that has no payload and needs no credit: at once if it can, and else behind the link's others.
    #[inline]
    pub(in crate::engine) fn send_prefix(
        &mut self,
        key: EndpointKey,
        kind: Kind,
        word: u64,
        prefix: Cow<[u8]>,
        may_hold: bool,
    ) {
        let Some(connection) = self.connections.get(key) else { return };
        let head = Header { kind, prefix: prefix.len(), payload: 0, word }.to_head();
        // SAFETY: as in `send_frame`.
        let send = || unsafe { connection.fast.sender.send(head, &prefix, may_hold) };
        match (prefix.len() < connection.fast.below).then(send) {
            None | Some(Posted::Busy) => {
                let mut packet = Packet::new(kind, word, Bytes::from_vec(prefix.into_owned()));
                packet.may_hold = may_hold;
                self.push(connection.control, packet);
            }
            Some(posted) => self.disown_frame(key, posted),
        }
    }

    /// The request of a frame that was just sent. It is pending while the plugin holds the frame.
    #[inline(always)]
    pub(in crate::engine) fn own_frame(&mut self, key: EndpointKey, posted: Posted, length: usize) -> Started {
        if posted == Posted::Done { Started::Done(0) } else { self.hold_send(key, length) }
    }

    #[inline(never)]
    fn hold_send(&mut self, key: EndpointKey, length: usize) -> Started {
        let link = self.connections[key].control;
        let request = self.requests.start(State::Leaving(link), length).key();
        self.note_held(link, Owner::Request(request));
        self.started(request)
    }

    /// Nobody waits for the frame that was just sent to leave.
    #[inline]
    pub(in crate::engine) fn disown_frame(&mut self, key: EndpointKey, posted: Posted) {
        if posted != Posted::Done {
            self.note_held(self.connections[key].control, Owner::Nobody);
        }
    }

    /// Opens the fast path if nothing has to go before a new message, and shuts it otherwise.
    pub(in crate::engine) fn gate(&mut self, key: EndpointKey) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let is_clear = matches!(connection.phase, Phase::Open)
            && connection.waiting.is_empty()
            && !connection.closure.has_told
            && !(connection.is_private && connection.closure.peer_has_closed)
            && self.links.get(connection.control).is_some_and(|link| link.is_open() && !link.has_queue());
        // A full receiver's credit is for headers, so only empty messages go at once.
        let limit = if connection.credit.receiver_is_full { 1 } else { usize::MAX };
        connection.fast.below = if is_clear { connection.plans.one_frame_below.min(limit) } else { 0 };
    }
}
