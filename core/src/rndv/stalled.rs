//! What has found a plugin busy or a staging pool empty. Each waits behind the others that lack the same.

use std::collections::VecDeque;

use laneway_plugin_api::Class;

use super::Transfers;
use crate::Map;
use crate::key::{EndpointKey, FetchKey, FetchPieceKey, LinkKey, SendPieceKey};
use crate::planner::End;

/// A step of progress gives up after this many resources are still lacking, so that many peers cost it little.
const RETRIES_PER_STEP: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Stalled {
    Fetch(FetchKey),
    FetchPiece(FetchPieceKey),
    SendPiece(SendPieceKey),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Resource {
    /// An endpoint's share of a staging pool.
    Staging(EndpointKey, End, Class),
    /// Room on the memory engine with this port.
    Engine(u8),
    /// Room on a link, for a transfer's end.
    Link(LinkKey, End),
    /// Room in a link's window for a piece that lands in the heap.
    Window(LinkKey),
}

#[derive(Default)]
pub(super) struct Stalls {
    queues: Map<Resource, VecDeque<Stalled>>,
    turns: VecDeque<Resource>,
}

impl Transfers {
    #[inline]
    pub fn is_stalled(&self) -> bool {
        !self.stalls.turns.is_empty()
    }

    pub(super) fn stall(&mut self, stalled: Stalled, lacking: Resource) {
        let Stalls { queues, turns } = &mut self.stalls;
        if !queues.contains_key(&lacking) {
            turns.push_back(lacking);
        }
        queues.entry(lacking).or_default().push_back(stalled);
        self.events.set_due(true);
    }

    /// Tries each resource's queue until one stays stalled, all of them if `thorough`, and returns how many went on.
    pub fn retry_stalled(&mut self, thorough: bool) -> usize {
        let (mut moved, mut lacking) = (0, 0);
        for _ in 0..self.stalls.turns.len() {
            let Some(resource) = self.stalls.turns.pop_front() else { break };
            moved += self.retry_queue(resource);
            if self.stalls.queues.get(&resource).is_some_and(|queue| !queue.is_empty()) {
                self.stalls.turns.push_back(resource);
                lacking += 1;
            } else {
                self.stalls.queues.remove(&resource);
            }
            if lacking == RETRIES_PER_STEP && !thorough {
                break;
            }
        }
        moved
    }

    fn retry_queue(&mut self, resource: Resource) -> usize {
        let waiting = |all: &Transfers| all.stalls.queues.get(&resource).map_or(0, VecDeque::len);
        let mut moved = 0;
        while let Some(stalled) = self.stalls.queues.get_mut(&resource).and_then(VecDeque::pop_front) {
            let others = waiting(self);
            match stalled {
                Stalled::Fetch(fetch) => self.resume_fetch(fetch),
                Stalled::FetchPiece(piece) => self.advance_fetch_piece(piece),
                Stalled::SendPiece(piece) => self.advance_send_piece(piece),
            }
            if waiting(self) > others {
                if let Some(queue) = self.stalls.queues.get_mut(&resource) {
                    queue.rotate_right(1);
                }
                break;
            }
            moved += 1;
        }
        moved
    }
}
