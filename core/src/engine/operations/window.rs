//! The bound on the gets, atomics, puts and flushes that a peer can have a worker serve at once.
//!
//! The initiator counts each that leaves something at the target, until a barrier has shown it to be over. It starts such
//! barriers by itself, and holds its queue while the window is full. The target refuses a peer that goes far beyond.

use super::Question;
use crate::engine::connection::{Message, Operation, Way, cost_of};
use crate::engine::{EndpointKey, Engine};
use crate::limits::bound;
use crate::wire::{Control, Kind};
use crate::{Error, Result};

const WINDOW: u64 = 8 << 20;
/// The most flushes that a peer may have waiting for an answer.
pub(super) const MOST_FLUSHES: usize = (2 * WINDOW / cost_of(0)) as usize;

/// The cost of an access to this many remote pieces.
pub(super) fn cost_of_pieces(count: usize) -> u64 {
    cost_of(count * size_of::<(u64, u64)>())
}

impl Operation {
    /// Its share of the window, unless it is a message.
    pub(in crate::engine) fn window_cost(&self) -> u64 {
        match self {
            Operation::Ask(control, Some(Question::Get(_) | Question::Atomic)) => match &**control {
                Control::Get { access, .. } => cost_of_pieces(access.pieces.len()),
                _ => cost_of(0),
            },
            Operation::Flush => cost_of(0),
            _ => 0,
        }
    }
}

impl Message {
    /// Its share of the window. An eager put to host memory is in place as it arrives, and leaves nothing.
    pub(in crate::engine) fn window_cost(&self, way: &Way) -> u64 {
        match way {
            _ if self.kind != Kind::PUT => 0,
            Way::Announced(_) => cost_of_pieces(self.pieces),
            Way::Eager { .. } if self.destination.is_none_or(|class| class.is_host()) => 0,
            Way::Eager { .. } => cost_of_pieces(self.pieces) + self.data.length as u64,
        }
    }
}

impl Engine {
    /// Counts an operation that is about to start, or says that it has to wait.
    pub(in crate::engine) fn enter_window(&mut self, key: EndpointKey, cost: u64) -> bool {
        if cost == 0 {
            return true;
        }
        if self.connections[key].order.cost_since_barrier() >= bound(WINDOW) / 4 {
            self.start_barrier(key, None);
        }
        let order = &mut self.connections[key].order;
        let has_room = order.unconfirmed < bound(WINDOW);
        if has_room {
            order.count(cost);
        }
        has_room
    }

    /// Fails if a peer has far more under way here than its window allows.
    pub(super) fn check_window(&self, key: EndpointKey) -> Result<()> {
        let serving = self.connections.get(key).map_or(0, |connection| connection.order.serving);
        if serving > 2 * WINDOW + self.side.eager_limit {
            return Err(Error::failed("too many accesses are under way at once"));
        }
        Ok(())
    }

    /// The target holds something for a peer's access, until [`Engine::end_serving`].
    pub(in crate::engine) fn begin_serving(&mut self, key: EndpointKey, cost: u64) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.order.serving += cost;
        }
    }

    pub(in crate::engine) fn end_serving(&mut self, key: EndpointKey, cost: u64) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.order.serving -= cost;
        }
    }
}
