//! Schedules: one rank's part of a collective, as a list of steps. Nothing here touches memory or a worker.
//!
//! An algorithm writes its actions as if each ended before the next began. They are in fact only started in order, and
//! each waits for just the earlier ones whose memory it would disturb. The messages from one rank to another match in
//! order, so both must list them in the same.

mod choice;
mod compose;
mod cost;
mod draft;
mod exchange;
mod hosts;
mod mapped;
mod pairs;
mod ring;
mod shared;
#[cfg(test)]
mod tests;
mod tree;
mod turn;

use std::ops::Range;

pub(crate) use choice::Policy;
pub(crate) use cost::Costs;
pub(crate) use hosts::Hosts;
pub(crate) use mapped::Mapped;
pub(crate) use turn::{MOST_SLOTS, half_of_segment};

use crate::call::Call;

/// How many steps can be under way. Step `i` is bit `i % WINDOW` in a set of them.
pub(crate) const WINDOW: usize = 64;
/// The bytes of the note that a cell begins with.
pub(crate) const NOTE: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
    /// The half of the group's segment, which all ranks map, that was used less lately.
    Front,
    /// The other half.
    Back,
}

/// Some bytes of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub area: Area,
    pub start: usize,
    pub length: usize,
}

impl Span {
    pub const EMPTY: Span = Span { area: Area::Scratch, start: 0, length: 0 };

    fn slice(self, range: Range<usize>) -> Span {
        Span { start: self.start + range.start, length: range.len(), ..self }
    }

    fn block(self, bounds: &[usize], rank: usize) -> Span {
        self.slice(bounds[rank]..bounds[rank + 1])
    }

    fn overlaps(self, other: Span) -> bool {
        self.area == other.area && self.start.max(other.start) < self.end().min(other.end())
    }

    fn end(self) -> usize {
        self.start + self.length
    }
}

/// The same place in what each rank of a host shows in the segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shown {
    /// The first rank's, and how far the next one's is from it.
    pub first: Span,
    pub stride: usize,
    /// How many ranks there are, and which this is.
    pub size: usize,
    pub own: usize,
}

/// The spans of a copy or a combination are equally long, and either the same or apart.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Send { to: usize, from: Span },
    Receive { from: usize, into: Span },
    Copy { from: Span, into: Span },
    Combine { left: Span, right: Span, into: Span },
    // Combines what the ranks show, in their order, with `own` for this one's.
    Fold { shown: Shown, own: Span, into: Span },
    // A slot is a span of the segment that begins with a flag, which its owner raises once it has filled a turn's data.
    // A wake follows for each of the others.
    Raise { slot: Span, turn: usize, others: usize },
    // An empty message, if the rank had asked for one as the flag was raised. It asks by its bit in the flag.
    Wake { to: usize, bit: usize },
    Await { from: usize, bit: usize, slot: Span, turn: usize },
    // A cell is a span of the segment for one pair of ranks. Its note says whether their block follows, or is a message.
    Note { cell: Span, length: usize, is_in_cell: bool },
    Take { from: usize, cell: Span, into: Span },
    Mapped(Mapped),
}

impl Action {
    fn peer_mut(&mut self) -> Option<&mut usize> {
        match self {
            Action::Send { to, .. } | Action::Wake { to, .. } => Some(to),
            Action::Receive { from, .. } | Action::Await { from, .. } | Action::Take { from, .. } => Some(from),
            _ => None,
        }
    }

    /// The rank at the other end of its message.
    pub fn peer(mut self) -> Option<usize> {
        self.peer_mut().copied()
    }
}

pub(crate) struct Step {
    pub action: Action,
    /// The steps that must have ended.
    pub after: u64,
}

pub(crate) struct Schedule {
    pub call: Call,
    pub algorithm: String,
    /// The call and its algorithm in words, and so the same on ranks whose schedules fit together.
    pub title: String,
    pub steps: Vec<Step>,
    /// The bytes of scratch memory that it needs.
    pub scratch: usize,
    /// How many times it uses a half of the segment.
    pub turns: usize,
    /// Other ranks wait for steps that follow its first wait for a flag.
    pub is_needed_late: bool,
}
