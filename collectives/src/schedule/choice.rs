//! Choosing an algorithm, from costs on which all ranks of a group have agreed.

use std::fmt;

use laneway::{Explanation, Settings};

use super::exchange::rounds;
use crate::call::{Call, Kind};

/// The greatest radix that is chosen unasked. More would mean many endpoints for little gain.
const MOST_RADIX: usize = 8;
/// Nanoseconds for the CPU to combine a byte.
const HOST_COMBINE: f64 = 0.06;
/// Nanoseconds to start any work on a device and see it end.
const DEVICE_LAUNCH: f64 = 15_000.0;
/// A device's work is nearly all launches, so its pieces are as large as their scratch memory should be.
const DEVICE_PIECE: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Knomial,
    Scatter,
    Ring,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub algorithm: Algorithm,
    pub radix: usize,
    /// The most bytes in a pipeline's message.
    pub piece: usize,
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.algorithm {
            Algorithm::Knomial => write!(out, "knomial, radix {}", self.radix),
            Algorithm::Scatter => write!(out, "scatter, radix {}", self.radix),
            Algorithm::Ring => out.write_str("ring"),
        }
    }
}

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
}

/// A call's costs in nanoseconds.
struct Model {
    costs: Costs,
    is_on_device: bool,
    size: usize,
}

impl Model {
    fn message(&self, bytes: f64) -> f64 {
        let [short, short_byte, long, long_byte] = self.costs.0;
        (short + bytes * short_byte).min(long + bytes * long_byte) + if self.is_on_device { DEVICE_LAUNCH } else { 0.0 }
    }

    /// A message to each other member of a team. After the first, half of each one's fixed cost is hidden.
    fn round(&self, team: usize, bytes: f64) -> f64 {
        self.message(bytes) + (team - 2) as f64 * (self.message(bytes) - self.message(0.0) / 2.0)
    }

    fn combine(&self, bytes: f64) -> f64 {
        if self.is_on_device { DEVICE_LAUNCH } else { bytes * HOST_COMBINE }
    }

    fn estimate(&self, kind: &Kind, bytes: f64, Choice { algorithm, radix, piece }: Choice) -> f64 {
        let (teams, others, block) = (rounds(self.size, radix), (self.size - 1) as f64, bytes / self.size as f64);
        let is_reduced = !matches!(kind, Kind::Broadcast { .. } | Kind::Allgather { .. });
        let combine = |bytes| if is_reduced { self.combine(bytes) } else { 0.0 };
        let meet = |team: usize, bytes| self.round(team, bytes) + (team - 1) as f64 * combine(bytes);
        let whole: f64 = teams.clone().map(|team| meet(team, bytes)).sum();
        let parts = teams.clone().scan(bytes, |part, team| {
            *part /= team as f64;
            Some((team, *part))
        });
        // What a rank with no team costs, each way.
        let guest = if teams.product::<usize>() < self.size { self.message(bytes) } else { 0.0 };
        match (kind, algorithm) {
            (Kind::Broadcast { .. } | Kind::Reduce { .. }, Algorithm::Knomial) => whole + guest,
            (Kind::Broadcast { .. } | Kind::Reduce { .. }, _) => {
                let pieces = (bytes / piece as f64).ceil().max(1.0);
                (pieces + others - 1.0) * meet(2, bytes / pieces)
            }
            (Kind::Allgather { .. }, Algorithm::Knomial) => parts.map(|(team, part)| meet(team, part)).sum(),
            (_, Algorithm::Knomial) => whole + 2.0 * guest,
            (Kind::Allreduce { .. }, Algorithm::Scatter) => {
                parts.map(|(team, part)| meet(team, part) + self.round(team, part)).sum::<f64>() + 2.0 * guest
            }
            (Kind::Allreduce { .. }, _) => others * (meet(2, block) + self.message(block)),
            _ => others * meet(2, block),
        }
    }
}

/// What the choice depends on, beside the call. It is the same on every rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub costs: Costs,
    pub(super) algorithm: Option<Algorithm>,
    pub(super) radix: Option<usize>,
    pub(super) piece: Option<usize>,
}

impl Policy {
    pub fn new(costs: Costs, settings: &Settings) -> Policy {
        let algorithm = settings.collective_algorithm().map(|name| match name {
            "knomial" => Algorithm::Knomial,
            "scatter" => Algorithm::Scatter,
            _ => Algorithm::Ring,
        });
        let piece = settings.collective_piece().map(|piece| piece.try_into().unwrap_or(usize::MAX));
        Policy { costs, algorithm, radix: settings.collective_radix(), piece }
    }

    /// The settings that are not automatic, each after a comma.
    pub(super) fn overrides(&self) -> String {
        let algorithm = self.algorithm.map(|it| format!(", collective_algorithm={it:?}").to_lowercase());
        let radix = self.radix.map(|radix| format!(", collective_radix={radix}"));
        let piece = self.piece.map(|piece| format!(", collective_piece={piece}"));
        [algorithm, radix, piece].into_iter().flatten().collect()
    }

    pub(super) fn choose(&self, call: &Call, size: usize) -> Choice {
        let model = Model { costs: self.costs, is_on_device: call.is_on_device, size };
        self.cheapest(&call.kind, call.count() * call.element.width(), &model)
    }

    pub(super) fn barrier_radix(&self, size: usize) -> usize {
        self.cheapest(&Kind::Barrier, 0, &Model { costs: self.costs, is_on_device: false, size }).radix
    }

    fn cheapest(&self, kind: &Kind, bytes: usize, model: &Model) -> Choice {
        let algorithms = match (kind, self.algorithm) {
            (Kind::Barrier, _) | (_, Some(Algorithm::Knomial)) => &[Algorithm::Knomial][..],
            (Kind::Allreduce { .. }, None) => &[Algorithm::Knomial, Algorithm::Ring, Algorithm::Scatter],
            (Kind::Allreduce { .. }, Some(Algorithm::Scatter)) => &[Algorithm::Scatter],
            (_, None) => &[Algorithm::Knomial, Algorithm::Ring],
            (_, Some(_)) => &[Algorithm::Ring],
        };
        let piece = self.piece.unwrap_or(if model.is_on_device { DEVICE_PIECE } else { self.host_piece() });
        let radices = self.radix.map_or(2..=model.size.clamp(2, MOST_RADIX), |radix| radix..=radix);
        let choices = algorithms
            .iter()
            .flat_map(|&algorithm| radices.clone().map(move |radix| Choice { algorithm, radix, piece }));
        let estimate = |choice: &Choice| model.estimate(kind, bytes as f64, *choice);
        let first = Choice { algorithm: algorithms[0], radix: *radices.start(), piece };
        choices.fold(first, |best, choice| if estimate(&choice) < estimate(&best) { choice } else { best })
    }

    /// Long enough that a message's fixed cost is a sixteenth of it, and short enough to stay in the cache.
    fn host_piece(&self) -> usize {
        let [.., fixed, per_byte] = self.costs.0;
        ((16.0 * fixed / per_byte) as usize).clamp(64 << 10, 1 << 20).next_power_of_two()
    }
}
