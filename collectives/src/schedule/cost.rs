//! What each algorithm would cost.

use laneway::Explanation;

use super::choice::{Algorithm, Choice};
use super::exchange::rounds;
use super::turn::MOST_SLOTS;
use crate::call::Kind;

/// Nanoseconds that the executor adds to a message.
const STEP: f64 = 300.0;
/// Nanoseconds to see another rank's flag in the segment.
const FLAG: f64 = 100.0;
/// Nanoseconds for the CPU to combine a byte, or to copy one into or out of the segment.
const HOST_COMBINE: f64 = 0.06;
const COPY: f64 = 0.035;
/// Nanoseconds to start any work on a device and see it end.
const DEVICE_LAUNCH: f64 = 15_000.0;

/// Nanoseconds for a message and for each of its bytes: by the route for the shortest, then by that for the longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Costs(pub [f64; 4]);

/// What a group goes by until it knows better.
impl Default for Costs {
    fn default() -> Costs {
        Costs([1000.0, 0.1, 1000.0, 0.1])
    }
}

impl Costs {
    pub fn of(lane: &Explanation) -> Costs {
        let mut rows = lane.thresholds.iter().filter(|row| row.route.is_some());
        let Some(first) = rows.next() else { return Costs::default() };
        let last = rows.next_back().unwrap_or(first);
        Costs([first.fixed_ns, first.bandwidth_gbs.recip(), last.fixed_ns, last.bandwidth_gbs.recip()])
    }

    /// Long enough that a message's fixed cost is a sixteenth of it, and short enough to stay in the cache.
    pub(super) fn host_piece(self) -> usize {
        let [.., fixed, per_byte] = self.0;
        ((16.0 * fixed / per_byte) as usize).clamp(64 << 10, 1 << 20).next_power_of_two()
    }
}

/// A call's costs in nanoseconds.
pub(super) struct Model {
    pub costs: Costs,
    pub is_on_device: bool,
    pub size: usize,
}

impl Model {
    fn message(&self, bytes: f64) -> f64 {
        let [short, short_byte, long, long_byte] = self.costs.0;
        (short + bytes * short_byte).min(long + bytes * long_byte)
            + if self.is_on_device { DEVICE_LAUNCH } else { STEP }
    }

    /// A message to each other member of a team. After the first, half of each one's fixed cost is hidden.
    fn round(&self, team: usize, bytes: f64) -> f64 {
        self.message(bytes) + (team - 2) as f64 * (self.message(bytes) - self.message(0.0) / 2.0)
    }

    fn combine(&self, bytes: f64) -> f64 {
        if self.is_on_device { DEVICE_LAUNCH } else { bytes * HOST_COMBINE }
    }

    pub fn barrier(&self, radix: usize) -> f64 {
        self.estimate(&Kind::Barrier, 0.0, Choice { algorithm: Algorithm::Knomial, radix, piece: 1 })
    }

    pub fn estimate(&self, kind: &Kind, bytes: f64, Choice { algorithm, radix, piece }: Choice) -> f64 {
        let (teams, others, block) = (rounds(self.size, radix), (self.size - 1) as f64, bytes / self.size as f64);
        let combine = |bytes| if kind.is_reduction() { self.combine(bytes) } else { 0.0 };
        let meet = |team: usize, bytes| self.round(team, bytes) + (team - 1) as f64 * combine(bytes);
        let whole: f64 = teams.clone().map(|team| meet(team, bytes)).sum();
        let parts = teams.clone().scan(bytes, |part, team| {
            *part /= team as f64;
            Some((team, *part))
        });
        // What a rank with no team costs, each way.
        let extra = if teams.product::<usize>() < self.size { self.message(bytes) } else { 0.0 };
        let turns = |length: f64| {
            let meeting = if self.size <= MOST_SLOTS { others * FLAG } else { self.barrier(radix) };
            (length / piece as f64).ceil().max(1.0) * meeting
        };
        match (kind, algorithm) {
            (_, Algorithm::SharedWhole) => others * (FLAG + combine(bytes)),
            (Kind::Broadcast { .. }, Algorithm::SharedBlocks) => {
                turns(bytes) + COPY * (bytes + bytes.min(piece as f64))
            }
            (Kind::Reduce { .. } | Kind::Allreduce { .. }, Algorithm::SharedBlocks) => {
                2.0 * turns(bytes) + combine(bytes) + COPY * block
            }
            (Kind::AllToAll { .. } | Kind::ReduceScatter { .. }, Algorithm::SharedBlocks) => {
                turns(block) + 2.0 * COPY * others * block
            }
            (_, Algorithm::SharedBlocks) => turns(block) + COPY * bytes,
            (_, Algorithm::Direct) => others * self.message(block) + self.barrier(radix),
            (Kind::Broadcast { .. } | Kind::Reduce { .. }, Algorithm::Knomial) => whole + extra,
            (Kind::Broadcast { .. } | Kind::Reduce { .. }, _) => {
                let pieces = (bytes / piece as f64).ceil().max(1.0);
                (pieces + others - 1.0) * meet(2, bytes / pieces)
            }
            (Kind::Allgather { .. }, Algorithm::Knomial) => {
                parts.map(|(team, part)| meet(team, part)).sum::<f64>() + COPY * block
            }
            (_, Algorithm::Knomial) => whole + 2.0 * extra,
            (Kind::Allreduce { .. }, Algorithm::Scatter) => {
                parts.map(|(team, part)| meet(team, part) + self.round(team, part)).sum::<f64>() + 2.0 * extra
            }
            (_, Algorithm::SharedRing) => {
                let signals = others * self.message(0.0) + self.barrier(radix);
                signals * (block / piece as f64).ceil().max(1.0) + combine(bytes)
            }
            (Kind::Allreduce { .. }, _) => others * (meet(2, block) + self.message(block)),
            _ => others * meet(2, block),
        }
    }
}
