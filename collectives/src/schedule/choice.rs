//! Choosing an algorithm, from costs on which all ranks of a group have agreed.

use std::fmt;
use std::ops::RangeInclusive;
use std::rc::Rc;

use laneway::Settings;

use super::cost::{Costs, Model};
use super::draft::pieces;
use super::hosts::Hosts;
use super::pairs::cell;
use super::turn::{MOST_SLOTS, SLOT_ROOM, room};
use crate::call::{Call, Kind};

/// The greatest radix that is chosen unasked. More would mean many endpoints for little gain.
const MOST_RADIX: usize = 8;
/// A device's work is nearly all launches, so its pieces are as large as their scratch memory should be.
const DEVICE_PIECE: usize = 16 << 20;
/// The least and the most that a root shows in one turn. The others copy one piece while it fills the next.
const ROOT_PIECES: [usize; 2] = [16 << 10, 128 << 10];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Knomial,
    Scatter,
    Ring,
    /// A message between each pair of ranks, and between the root and each rank.
    Pairwise,
    Direct,
    SharedWhole,
    SharedBlocks,
    SharedRing,
    SharedCells,
    SharedMapped,
    ByHosts,
}

impl Algorithm {
    /// Its word in `collective_algorithm`.
    fn setting(self) -> &'static str {
        match self {
            Algorithm::Knomial => "knomial",
            Algorithm::Scatter => "scatter",
            Algorithm::Ring => "ring",
            Algorithm::Pairwise => "pairwise",
            Algorithm::Direct => "direct",
            Algorithm::ByHosts => "by hosts",
            _ => "shared",
        }
    }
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
            Algorithm::SharedBlocks => out.write_str("shared, blocks"),
            Algorithm::SharedWhole => out.write_str("shared, whole"),
            Algorithm::SharedRing => out.write_str("shared, ring"),
            Algorithm::SharedCells => out.write_str("shared, cells"),
            Algorithm::SharedMapped => out.write_str("shared, mapped"),
            other => out.write_str(other.setting()),
        }
    }
}

/// What the choice depends on, beside the call. It is the same on every rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub costs: Costs,
    pub hosts: Rc<Hosts>,
    /// The ranks of each host have one.
    pub has_segment: bool,
    pub(super) algorithm: Option<Algorithm>,
    pub(super) radix: Option<usize>,
    pub(super) piece: Option<usize>,
}

impl Policy {
    pub fn new(settings: &Settings, hosts: Hosts) -> Policy {
        let forced = [Algorithm::Knomial, Algorithm::Scatter, Algorithm::Ring, Algorithm::SharedRing];
        let algorithm = forced.into_iter().find(|it| settings.collective_algorithm() == Some(it.setting()));
        let piece = settings.collective_piece().map(|piece| piece.try_into().unwrap_or(usize::MAX));
        Policy { algorithm, radix: settings.collective_radix(), piece, hosts: hosts.into(), ..Policy::default() }
    }

    /// For a part of a collective among the ranks of one host, whose lanes are not the ones that were measured.
    pub(super) fn within_host(&self) -> Policy {
        Policy { costs: Costs::default(), hosts: Rc::default(), ..self.clone() }
    }

    /// For a part that uses neither the segment nor which ranks share a host.
    pub(super) fn by_messages(&self) -> Policy {
        Policy { has_segment: false, hosts: Rc::default(), ..self.clone() }
    }

    /// The settings that are not automatic, each after a comma.
    pub(super) fn overrides(&self) -> String {
        let algorithm = self.algorithm.map(|it| format!(", collective_algorithm={}", it.setting()));
        let radix = self.radix.map(|radix| format!(", collective_radix={radix}"));
        let piece = self.piece.map(|piece| format!(", collective_piece={piece}"));
        [algorithm, radix, piece].into_iter().flatten().collect()
    }

    pub(super) fn choose(&self, call: &Call) -> Choice {
        use Algorithm::*;
        let size = call.size;
        let is_in_pairs = matches!(call.kind, Kind::AllToAll { .. } | Kind::Gather { .. } | Kind::Scatter { .. });
        if !is_in_pairs && self.algorithm.is_none() && self.hosts.make_a_hierarchy() {
            return Choice { algorithm: ByHosts, radix: 2, piece: 0 };
        }
        let by_messages = match (&call.kind, self.algorithm) {
            (Kind::AllToAll { .. }, _) => &[Pairwise][..],
            (Kind::Gather { .. } | Kind::Scatter { .. }, _) => &[Direct],
            (Kind::Barrier, _) | (_, Some(Knomial)) => &[Knomial],
            (Kind::Allreduce { .. }, None) => &[Knomial, Ring, Scatter],
            (Kind::Allreduce { .. }, Some(Scatter)) => &[Scatter],
            (_, None) => &[Knomial, Ring],
            (_, Some(_)) => &[Ring],
        };
        let piece = self.piece.unwrap_or(if call.is_on_device { DEVICE_PIECE } else { self.costs.host_piece() });
        let mut choices = self.on_segment(call);
        if let [only @ Choice { algorithm: SharedCells | SharedMapped, .. }] = choices[..] {
            return only;
        }
        // No message is as quick as a meeting by flags.
        if choices.is_empty() || (self.algorithm.is_none() && size > MOST_SLOTS) {
            let radices = |&algorithm| self.radices(size).map(move |radix| Choice { algorithm, radix, piece });
            choices.extend(by_messages.iter().flat_map(radices));
        }
        let model = Model { costs: self.costs, is_on_device: call.is_on_device, size };
        let bytes = call.count() as f64 * call.element.width() as f64;
        cheapest(choices, |choice| model.estimate(&call.kind, bytes, choice))
    }

    /// The ways for a call to use the segment.
    fn on_segment(&self, call: &Call) -> Vec<Choice> {
        use Algorithm::*;
        let is_allowed = self.algorithm.is_none_or(|it| it == SharedRing);
        if !(self.has_segment && is_allowed) || self.hosts.are_several() {
            return Vec::new();
        }
        let (size, width, length) = (call.size, call.element.width(), call.longest());
        let (room, may_need_messages) = (room(size), size > MOST_SLOTS || matches!(call.kind, Kind::Allreduce { .. }));
        let radix = if may_need_messages { self.barrier_radix(size) } else { 2 };
        // A fixed radix asks for the same bits as by messages, which only the ring gives.
        let (may_combine, is_forced) = (self.radix.is_none(), self.algorithm.is_some());
        let only = |algorithm, suits: bool| Vec::from_iter(suits.then_some(Choice { algorithm, radix, piece: 0 }));
        if call.has_private_counts() {
            return only(SharedCells, cell(size) > 0);
        }
        if call.is_on_device {
            return only(SharedMapped, call.kind.is_reduction() && may_combine && length > 0 && size <= MOST_SLOTS);
        }
        let (capacity, suits) = match call.kind {
            Kind::Barrier => (0, false),
            Kind::Broadcast { .. } => ((length / 8).clamp(ROOT_PIECES[0], ROOT_PIECES[1]), true),
            Kind::Reduce { .. } | Kind::Allreduce { .. } => (room / size, may_combine),
            Kind::Allgather { .. } => (room / size, true),
            // A block that only one rank reads is copied twice here and once as a long message, and a root copies all alone.
            Kind::Gather { .. } => (room / size, is_forced || length <= 96 << 10),
            Kind::Scatter { .. } => (room / size, is_forced || length <= 32 << 10),
            Kind::AllToAll { .. } => (room / size / size, is_forced || length <= 48 << 10),
            Kind::ReduceScatter { .. } => (room / size / size, may_combine),
        };
        let longest = |cut: usize, piece| (length / width).div_ceil(pieces(cut, piece, size, width).len()) * width;
        let (capacity, share) = (capacity / 64 * 64, room / size / 64 * 64);
        let (piece, share) = (self.piece.unwrap_or(capacity).min(capacity), self.piece.unwrap_or(share));
        let (is_allreduce, is_short) = (matches!(call.kind, Kind::Allreduce { .. }), length <= SLOT_ROOM);
        let has_whole = is_allreduce || matches!(call.kind, Kind::Barrier | Kind::Reduce { .. });
        let ways = [
            (SharedWhole, piece, has_whole && is_short && size <= MOST_SLOTS && may_combine),
            (SharedBlocks, piece, suits && piece > 0 && longest(length, piece) <= capacity),
            (SharedRing, share, is_allreduce && length > 0 && longest(length.div_ceil(size), share) <= room),
        ];
        ways.into_iter().filter(|way| way.2).map(|(algorithm, piece, _)| Choice { algorithm, radix, piece }).collect()
    }

    pub(super) fn barrier_radix(&self, size: usize) -> usize {
        let model = Model { costs: self.costs, is_on_device: false, size };
        cheapest(self.radices(size).collect(), |radix| model.barrier(radix))
    }

    fn radices(&self, size: usize) -> RangeInclusive<usize> {
        self.radix.map_or(2..=size.clamp(2, MOST_RADIX), |radix| radix..=radix)
    }
}

/// Of equals, the first.
fn cheapest<T: Copy>(all: Vec<T>, cost: impl Fn(T) -> f64) -> T {
    let costs = all.iter().map(|&it| (cost(it), it));
    costs.fold((f64::INFINITY, all[0]), |best, next| if next.0 < best.0 { next } else { best }).1
}
