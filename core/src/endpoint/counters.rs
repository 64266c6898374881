//! What an endpoint has carried.

use super::{Endpoint, Endpoints};
use crate::Result;
use crate::key::{EndpointId, EndpointKey};
use crate::planner::Lane;

/// What an endpoint has carried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneCounters {
    /// The lane, as routes name it.
    pub lane: String,
    /// Bytes sent.
    pub sent_bytes: u64,
    /// Bytes received.
    pub received_bytes: u64,
}

/// One direction's count.
#[derive(Clone, Copy, Default)]
// The two counts of a short message lie apart, or else the compiler spends six instructions on adding both at once.
#[repr(C)]
pub(super) struct Tally {
    pub messages: u64,
    pub rendezvous_bytes: u64,
    /// Bytes that followed their header on the control lane.
    eager_bytes: u64,
}

impl Tally {
    #[inline]
    pub fn count(&mut self, eager_bytes: usize) {
        self.messages += 1;
        self.eager_bytes += eager_bytes as u64;
    }
}

impl Endpoints {
    /// Counts what needs no credit and has its own packets: an early message, a get or an atomic.
    pub fn count_message(&mut self, key: EndpointKey, is_received: bool, bytes: usize) {
        let Endpoint { sent, received, .. } = &mut self.all[key];
        if is_received { received.count(bytes) } else { sent.count(bytes) }
    }

    pub fn count_rts(&mut self, key: EndpointKey, bytes: usize) {
        let received = &mut self.all[key].received;
        received.rendezvous_bytes = received.rendezvous_bytes.wrapping_add(bytes as u64);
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

    pub fn counters(&self, id: EndpointId) -> Result<Counters> {
        let endpoint @ Endpoint { sent, received, .. } = self.find(id)?;
        let eager = endpoint.lane.map(|lane| (lane, [sent.eager_bytes, received.eager_bytes]));
        let mut lanes: Vec<LaneCounters> = Vec::new();
        for &(lane, [sent_bytes, received_bytes]) in eager.iter().chain(&endpoint.lane_bytes) {
            let lane = self.lane_name(endpoint, lane);
            match lanes.iter_mut().find(|known| known.lane == lane) {
                Some(known) => {
                    known.sent_bytes += sent_bytes;
                    known.received_bytes += received_bytes;
                }
                None => lanes.push(LaneCounters { lane, sent_bytes, received_bytes }),
            }
        }
        Ok(Counters {
            sent_messages: sent.messages,
            sent_bytes: sent.eager_bytes.wrapping_add(sent.rendezvous_bytes),
            received_messages: received.messages,
            received_bytes: received.eager_bytes.wrapping_add(received.rendezvous_bytes),
            lanes,
        })
    }
}
