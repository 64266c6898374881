//! What a connection has carried.

use super::{Connection, EndpointId};
use crate::Result;
use crate::engine::Engine;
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
pub(in crate::engine) struct Tally {
    pub messages: u64,
    /// Bytes that followed their header on the control lane.
    pub eager_bytes: u64,
    pub announced_bytes: u64,
}

impl Connection {
    pub fn count_direct(&mut self, is_received: bool, bytes: usize) {
        self.lane.inspect(|&lane| self.count_piece(lane, is_received, bytes));
    }

    pub fn count_piece(&mut self, lane: Lane, is_received: bool, bytes: usize) {
        let at = self.lane_bytes.iter().position(|&(other, _)| other == lane).unwrap_or_else(|| {
            self.lane_bytes.push((lane, [0; 2]));
            self.lane_bytes.len() - 1
        });
        self.lane_bytes[at].1[usize::from(is_received)] += bytes as u64;
    }
}

impl Engine {
    pub fn counters(&mut self, id: EndpointId) -> Result<Counters> {
        self.connection(id)?;
        let connection = &self.connections[id.key];
        let Connection { sent, received, .. } = connection;
        let eager = connection.lane.map(|lane| (lane, [sent.eager_bytes, received.eager_bytes]));
        let mut lanes: Vec<LaneCounters> = Vec::new();
        for &(lane, [sent_bytes, received_bytes]) in eager.iter().chain(&connection.lane_bytes) {
            let lane = self.lane_name(connection, lane);
            match lanes.iter_mut().find(|known| known.lane == lane) {
                Some(known) => {
                    (known.sent_bytes, known.received_bytes) =
                        (known.sent_bytes + sent_bytes, known.received_bytes + received_bytes)
                }
                None => lanes.push(LaneCounters { lane, sent_bytes, received_bytes }),
            }
        }
        Ok(Counters {
            sent_messages: sent.messages,
            sent_bytes: sent.eager_bytes.wrapping_add(sent.announced_bytes),
            received_messages: received.messages,
            received_bytes: received.eager_bytes.wrapping_add(received.announced_bytes),
            lanes,
        })
    }
}
