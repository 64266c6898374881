//! Sending without the queue: a short message while nothing has to go before it, and control packets.

use laneway_plugin_api::Posted;

use super::{Endpoint, Endpoints, Phase};
use crate::collections::entry;
use crate::key::{EndpointId, EndpointKey, LinkKey};
use crate::memory::Data;
use crate::message::cost_of;
use crate::request::{Pooled, Started, State};
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Header, Kind};

impl Endpoint {
    /// Whether a new operation would be the first to go.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.short_below > 0
    }
}

impl Endpoints {
    /// Sends a message as one frame, if nothing stands in its way. `bytes` are `prefix` bytes of header, then the payload.
    ///
    /// If the plugin holds it, that must be [awaited](Endpoints::await_frame).
    ///
    /// It must be the first thing that a call on the worker sends, since only a call's end [opens](Endpoints::update_gate) the way.
    #[inline(always)]
    pub fn send_frame(&mut self, id: EndpointId, kind: Kind, word: u64, prefix: usize, bytes: &[u8]) -> Posted {
        let (cost, payload) = (cost_of(bytes.len()), bytes.len() - prefix);
        let Some(endpoint) = entry(&mut self.all, id.key) else { return Posted::Busy };
        if bytes.len() >= endpoint.short_below || endpoint.id.handle != id.handle || !endpoint.credit.covers(cost) {
            return Posted::Busy;
        }
        // SAFETY: the worker has its ports alone, and shuts this way when the control lane's link or port ends.
        let posted = unsafe { endpoint.sender.send(Header { kind, prefix, payload, word }.to_head(), bytes, true) };
        if posted != Posted::Busy {
            endpoint.credit.spend(cost);
            endpoint.sent.count(payload);
        }
        posted
    }

    /// The same, for a header and a payload that lie apart.
    #[inline]
    pub fn send_joined(
        &mut self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        data: &Data,
    ) -> Option<Started> {
        let below = self.all.get(id.key)?.short_below;
        let payload = data.as_bytes().filter(|payload| header.len() + payload.len() < below)?;
        let posted = if header.is_empty() {
            self.send_frame(id, kind, word, 0, payload)
        } else {
            let mut joined = std::mem::take(&mut self.joined);
            joined.clear();
            joined.extend_from_slice(header);
            joined.extend_from_slice(payload);
            (self.send_frame(id, kind, word, header.len(), &joined), self.joined = joined).0
        };
        match posted {
            Posted::Done => Some(Started::Done(0)),
            Posted::Pending => Some(Started::Pending(self.await_frame(id.key, payload.len()))),
            Posted::Busy => None,
        }
    }

    /// The request of a frame that the plugin holds.
    #[inline(never)]
    pub fn await_frame(&mut self, key: EndpointKey, length: usize) -> Pooled {
        let link = self.control(key);
        let request = self.requests.start(State::Leaving(link), length);
        self.transport.note_held(link, Owner::Request(request.key()));
        request
    }

    /// Lets short messages go straight to the plugin if nothing has to go before them, and otherwise stops that.
    pub fn update_gate(&mut self, key: EndpointKey) {
        let Some(endpoint) = self.all.get_mut(key) else { return };
        let is_clear = matches!(endpoint.phase, Phase::Open)
            && endpoint.queue.is_empty()
            && !endpoint.closing.has_told
            && !(endpoint.is_private && endpoint.closing.peer_has_closed)
            && self.transport.get(endpoint.control).is_some_and(|link| link.is_clear());
        // A full receiver's credit is for headers, so only empty messages go at once.
        let limit = if endpoint.credit.receiver_is_full { 1 } else { usize::MAX };
        endpoint.short_below = if is_clear { endpoint.routes.one_frame_below.min(limit) } else { 0 };
    }

    /// An endpoint's control lane, which is the null key if it has none.
    #[inline]
    pub fn control(&self, key: EndpointKey) -> LinkKey {
        self.all.get(key).map(|endpoint| endpoint.control).unwrap_or_default()
    }

    /// Queues a control packet, unless the endpoint has ended.
    pub fn send_control(&mut self, key: EndpointKey, control: &Control) {
        self.transport.send(self.control(key), Packet::control(control));
    }

    /// Has the worker look at an endpoint's queue before the current call returns.
    pub fn wake(&mut self, key: EndpointKey) {
        self.transport.wake(self.control(key));
    }
}
