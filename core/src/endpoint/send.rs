//! Sending without the queue: a short message while nothing has to go before it, and control packets.

use std::cell::Cell;
use std::rc::Rc;

use laneway_plugin_api::Posted;
use laneway_plugin_api::host::Sender;

use super::{Endpoint, Endpoints, Phase, Tally};
use crate::collections::entry;
use crate::key::{EndpointId, EndpointKey, LinkKey};
use crate::memory::Data;
use crate::message::cost_of;
use crate::request::{Pooled, Started, State};
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Header, Kind};

/// All that a short send touches of an endpoint. A binding can keep it, to spare the look-up.
#[derive(Default)]
// The credit lies apart from the counts, for the reason that those do.
#[repr(C)]
pub(crate) struct Outbound {
    /// Shorter messages go straight to the control lane's plugin. It is zero while anything must go first.
    pub(super) short_below: Cell<usize>,
    pub(super) credit: Cell<u64>,
    pub(super) sender: Cell<Sender>,
    pub(super) sent: Tally,
}

impl Outbound {
    /// Sends a message as one frame, if nothing stands in its way. `bytes` are `prefix` bytes of header, then the payload.
    ///
    /// If the plugin holds it, that must be [awaited](Endpoints::await_frame). It must be the first thing that a call
    /// on the worker sends, since a packet that is queued [stops](Endpoints::allow_short_sends) this only as the call ends.
    ///
    /// # Safety
    /// The endpoint's worker must exist, and nothing else may be using its ports.
    #[inline(always)]
    pub unsafe fn send(&self, kind: Kind, word: u64, prefix: usize, bytes: &[u8]) -> Posted {
        let (cost, payload) = (cost_of(bytes.len()), bytes.len() - prefix);
        if bytes.len() >= self.short_below.get() || cost > self.credit.get() {
            return Posted::Busy;
        }
        // SAFETY: the caller vouches for the port, and this way is shut when the control lane's link or port ends.
        let posted = unsafe { self.sender.get().send(Header { kind, prefix, payload, word }.to_head(), bytes, true) };
        if posted != Posted::Busy {
            self.credit.update(|credit| credit - cost);
            self.sent.count(payload);
        }
        posted
    }
}

impl Endpoint {
    /// Whether a new operation would be the first to go.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.outbound.short_below.get() > 0
    }

    pub fn outbound(&self) -> Rc<Outbound> {
        self.outbound.clone()
    }
}

impl Endpoints {
    /// See [`Outbound::send`].
    #[inline(always)]
    pub fn send_frame(&mut self, id: EndpointId, kind: Kind, word: u64, prefix: usize, bytes: &[u8]) -> Posted {
        match entry(&mut self.all, id.key) {
            // SAFETY: this has the ports alone.
            Some(it) if it.id.handle == id.handle => unsafe { it.outbound.send(kind, word, prefix, bytes) },
            _ => Posted::Busy,
        }
    }

    /// The same, for a header and a payload that lie apart.
    #[inline(never)]
    pub fn send_with_header(&mut self, id: EndpointId, kind: Kind, word: u64, header: &[u8], payload: &[u8]) -> Posted {
        if self.all.get(id.key).is_none_or(|it| header.len() + payload.len() >= it.outbound.short_below.get()) {
            return Posted::Busy;
        }
        let mut joined = std::mem::take(&mut self.joined);
        joined.clear();
        joined.extend_from_slice(header);
        joined.extend_from_slice(payload);
        let posted = self.send_frame(id, kind, word, header.len(), &joined);
        self.joined = joined;
        posted
    }

    /// Either of those, for a buffer of any shape. Nothing is returned if the message has to take the general way.
    #[inline]
    pub fn send_joined(
        &mut self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        data: &Data,
    ) -> Option<Started> {
        let payload = data.as_bytes()?;
        let posted = match header {
            [] => self.send_frame(id, kind, word, 0, payload),
            _ => self.send_with_header(id, kind, word, header, payload),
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
    pub fn allow_short_sends(&mut self, key: EndpointKey) {
        let Some(endpoint) = self.all.get_mut(key) else { return };
        let is_clear = matches!(endpoint.phase, Phase::Open)
            && endpoint.queue.is_empty()
            && endpoint.held == 0
            && !endpoint.closing.has_sent_close
            && !(endpoint.is_private && endpoint.closing.peer_has_closed)
            && self.transport.get(endpoint.control).is_some_and(|link| link.is_clear());
        // A full receiver's credit is for headers, so only empty messages go at once.
        let limit = if endpoint.credit.receiver_is_full { 1 } else { usize::MAX };
        endpoint.outbound.short_below.set(if is_clear { endpoint.routes.one_frame_below.min(limit) } else { 0 });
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
