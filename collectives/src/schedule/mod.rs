//! Schedules: one rank's part of a collective, as a list of steps. Nothing here touches memory or a worker.
//!
//! An algorithm writes its actions as if each ended before the next began. They are in fact only started in order, and
//! each waits for just the earlier ones whose memory it would disturb. The messages from one rank to another match in
//! order, so both must list them in the same.

mod choice;
mod draft;
mod exchange;
mod ring;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use choice::{Algorithm, Choice};
pub(crate) use choice::{Costs, Policy};
use draft::Draft;
use tree::Tree;

use crate::call::{Call, Kind};

/// How many steps can be under way. Step `i` is bit `i % WINDOW` in a set of them.
pub(crate) const WINDOW: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

/// Some bytes of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub area: Area,
    pub start: usize,
    pub length: usize,
}

impl Span {
    const EMPTY: Span = Span { area: Area::Scratch, start: 0, length: 0 };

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

/// The spans of a copy or a combination are equally long, and either the same or apart.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Send { to: usize, from: Span },
    Receive { from: usize, into: Span },
    Copy { from: Span, into: Span },
    Combine { left: Span, right: Span, into: Span },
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
}

impl Schedule {
    /// No rank comes to the end of a schedule before every rank has started the same. So a rank that differs, or fails
    /// at once, holds up all others until they hear of it; and no rank can run ahead and flood the rest.
    pub fn new(call: Call, rank: usize, size: usize, policy: &Policy) -> Result<Schedule, String> {
        let [sent, received] = call.check(rank, size)?;
        let width = call.element.width();
        let output = Span { area: Area::Output, start: 0, length: call.lengths[1] * width };
        let input = match call.is_in_place {
            true => output,
            false => Span { area: Area::Input, start: 0, length: call.lengths[0] * width },
        };
        let is_varying = matches!(call.kind, Kind::AllToAll { counts: Some(_) });
        let choice = policy.choose(&call, size);
        let mut draft = Draft::new(rank, size, width);

        // Whether the data itself tells each rank that all have started.
        let hears_from_all = match &call.kind {
            _ if call.count() == 0 && !is_varying => false,
            Kind::Barrier => false,
            &Kind::Broadcast { root } => {
                Tree::new(&draft, root, choice).broadcast(&mut draft, choice, input, output);
                false
            }
            &Kind::Reduce { root, .. } => {
                Tree::new(&draft, root, choice).reduce(&mut draft, choice, input, output);
                false
            }
            Kind::Allreduce { .. } => {
                allreduce(&mut draft, choice, input, output);
                true
            }
            Kind::ReduceScatter { .. } => {
                let output = if call.is_in_place { output.block(&sent, rank) } else { output };
                reduce_scatter(&mut draft, choice, &sent, input, output);
                sent.is_sorted_by(|start, end| start < end)
            }
            Kind::Allgather { .. } => {
                let input = if call.is_in_place { output.block(&received, rank) } else { input };
                allgather(&mut draft, choice, &received, input, output);
                received.is_sorted_by(|start, end| start < end)
            }
            Kind::AllToAll { .. } => {
                exchange::all_to_all(&mut draft, [&sent, &received], input, output);
                true
            }
        };
        // A device's work, and the check of a varying block's length, can fail after this rank's last send.
        let may_fail_late = call.is_on_device || is_varying;
        if may_fail_late {
            draft.settle();
        }
        if may_fail_late || !hears_from_all {
            exchange::allreduce(&mut draft, policy.barrier_radix(size), Span::EMPTY, Span::EMPTY);
        }
        let algorithm = if matches!(call.kind, Kind::AllToAll { .. }) { "pairwise".into() } else { choice.to_string() };
        let title = format!("{call} ({algorithm}{})", policy.overrides());
        let (steps, scratch) = draft.finish();
        Ok(Schedule { call, algorithm, title, steps, scratch })
    }
}

fn allreduce(draft: &mut Draft, choice: Choice, input: Span, output: Span) {
    let sharers = if choice.algorithm == Algorithm::Knomial { 1 } else { draft.size };
    draft.pipeline(input.length.div_ceil(sharers), choice.piece, |draft, piece| {
        let (input, output) = (piece.of(input), piece.of(output));
        match choice.algorithm {
            Algorithm::Knomial => exchange::allreduce(draft, choice.radix, input, output),
            Algorithm::Scatter => exchange::scatter_allreduce(draft, choice.radix, input, output),
            Algorithm::Ring => {
                let (size, width) = (draft.size, draft.width);
                let block = |whole, rank| draft::Part { index: rank, count: size, width }.of(whole);
                let own = block(output, draft.rank);
                ring::reduce_scatter(draft, |rank| block(input, rank), own);
                ring::allgather(draft, own, |rank| block(output, rank));
            }
        }
    });
}

fn longest(bounds: &[usize]) -> usize {
    bounds.windows(2).map(|pair| pair[1] - pair[0]).fold(0, usize::max)
}

fn reduce_scatter(draft: &mut Draft, choice: Choice, bounds: &[usize], input: Span, output: Span) {
    if choice.algorithm == Algorithm::Knomial {
        let whole = draft.scratch(input.length);
        allreduce(draft, choice, input, whole);
        return draft.copy(whole.block(bounds, draft.rank), output);
    }
    draft.pipeline(longest(bounds), choice.piece, |draft, piece| {
        ring::reduce_scatter(draft, |rank| piece.of(input.block(bounds, rank)), piece.of(output));
    });
}

fn allgather(draft: &mut Draft, choice: Choice, bounds: &[usize], input: Span, output: Span) {
    if choice.algorithm == Algorithm::Knomial {
        draft.copy(input, output.block(bounds, draft.rank));
        return exchange::allgather(draft, choice.radix, bounds, output);
    }
    draft.pipeline(longest(bounds), choice.piece, |draft, piece| {
        ring::allgather(draft, piece.of(input), |rank| piece.of(output.block(bounds, rank)));
    });
}
