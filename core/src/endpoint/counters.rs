//! What an endpoint has carried.

use std::cell::Cell;

use serde::{Deserialize, Serialize};

use super::{Endpoint, Endpoints};
use crate::key::EndpointKey;
use crate::planner::Lane;

/// What an endpoint has carried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Messages, puts, gets and atomics sent. Accesses that need no help from the target are not counted.
    pub sent_messages: u64,
    /// Their payloads.
    pub sent_bytes: u64,
    /// The same, received.
    pub received_messages: u64,
    /// Their payloads.
    pub received_bytes: u64,
    /// The lanes that have carried payloads, the control lane first.
    pub lanes: Vec<LaneCounters>,
}

/// The payloads that one lane has carried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneCounters {
    /// The lane, as routes name it.
    pub lane: String,
    /// Bytes sent.
    pub sent_bytes: u64,
    /// Bytes received.
    pub received_bytes: u64,
}

impl Counters {
    /// Adds another's counts to these.
    #[doc(hidden)]
    pub fn add(&mut self, other: &Counters) {
        self.sent_messages = self.sent_messages.saturating_add(other.sent_messages);
        self.sent_bytes = self.sent_bytes.saturating_add(other.sent_bytes);
        self.received_messages = self.received_messages.saturating_add(other.received_messages);
        self.received_bytes = self.received_bytes.saturating_add(other.received_bytes);
        other.lanes.iter().for_each(|lane| self.add_lane(lane.clone()));
    }

    fn add_lane(&mut self, other: LaneCounters) {
        let Some(known) = self.lanes.iter_mut().find(|known| known.lane == other.lane) else {
            return self.lanes.push(other);
        };
        known.sent_bytes = known.sent_bytes.saturating_add(other.sent_bytes);
        known.received_bytes = known.received_bytes.saturating_add(other.received_bytes);
    }
}

/// One direction's count.
#[derive(Default)]
// The two counts of a short message lie apart, or else the compiler spends six instructions on adding both at once.
#[repr(C)]
pub(super) struct Tally {
    pub messages: Cell<u64>,
    rendezvous_bytes: Cell<u64>,
    /// Bytes that followed their header on the control lane.
    pub eager_bytes: Cell<u64>,
}

impl Tally {
    #[inline]
    pub fn count(&self, eager_bytes: usize) {
        self.messages.update(|messages| messages + 1);
        self.eager_bytes.update(|bytes| bytes + eager_bytes as u64);
    }

    pub fn count_rendezvous(&self, more: usize) {
        self.rendezvous_bytes.update(|bytes| bytes.wrapping_add(more as u64));
    }

    fn bytes(&self) -> u64 {
        self.eager_bytes.get().wrapping_add(self.rendezvous_bytes.get())
    }
}

impl Endpoint {
    pub(super) fn messages_sent(&self) -> u64 {
        self.outbound.sent.messages.get()
    }
}

impl Endpoints {
    /// Counts what needs no credit and has its own packets: an early message, a get or an atomic.
    pub fn count_message(&mut self, key: EndpointKey, is_received: bool, bytes: usize) {
        let Endpoint { outbound, received, .. } = &self.all[key];
        if is_received { received.count(bytes) } else { outbound.sent.count(bytes) }
    }

    pub fn count_rts(&mut self, key: EndpointKey, bytes: usize) {
        self.all[key].received.count_rendezvous(bytes);
    }

    /// Counts bytes on a lane, given with this side as the sender.
    pub fn count_piece(&mut self, key: EndpointKey, lane: Option<Lane>, is_received: bool, bytes: usize) {
        let Some((Endpoint { lane_bytes, .. }, lane)) = self.all.get_mut(key).zip(lane) else { return };
        let at = lane_bytes.iter().position(|&(other, _)| other == lane).unwrap_or_else(|| {
            lane_bytes.push((lane, [0; 2]));
            lane_bytes.len() - 1
        });
        lane_bytes[at].1[usize::from(is_received)] += bytes as u64;
    }

    /// The same for a direct access, whose port needs none at the peer.
    pub fn count_direct(&mut self, key: EndpointKey, port: usize, is_received: bool, bytes: u64) {
        let (Some(endpoint), plugin) = (self.all.get(key), &self.transport.ports[port].model.plugin) else { return };
        let theirs = endpoint.peer.contact.ports.iter().find(|theirs| *theirs.plugin == **plugin);
        let lane = theirs.map(|theirs| Lane { sender: port as u8, receiver: theirs.index });
        self.count_piece(key, lane, is_received, bytes as usize);
    }

    pub fn counters_of(&self, endpoint: &Endpoint) -> Counters {
        let (sent, received) = (&endpoint.outbound.sent, &endpoint.received);
        let mut counters = Counters {
            sent_messages: sent.messages.get(),
            sent_bytes: sent.bytes(),
            received_messages: received.messages.get(),
            received_bytes: received.bytes(),
            lanes: Vec::new(),
        };
        let eager = endpoint.lane.map(|lane| (lane, [sent.eager_bytes.get(), received.eager_bytes.get()]));
        for &(lane, [sent_bytes, received_bytes]) in eager.iter().chain(&endpoint.lane_bytes) {
            counters.add_lane(LaneCounters { lane: self.lane_name(endpoint, lane), sent_bytes, received_bytes });
        }
        counters
    }
}
