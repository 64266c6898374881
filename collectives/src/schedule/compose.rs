//! From a call to its schedule: which algorithms it takes, on which spans.

use super::choice::{Algorithm, Choice};
use super::draft::{Draft, longest, pieces};
use super::shared::{self, Shared};
use super::tree::{self, Tree};
use super::{Area, Policy, Schedule, Span, exchange, ring};
use crate::call::{Call, Kind};

impl Schedule {
    /// No rank comes to the end of a schedule before every rank has started the same. So a rank that differs, or fails
    /// at once, holds up all others until they hear of it; and no rank can run ahead and flood the rest.
    pub fn new(call: Call, policy: &Policy) -> Result<Schedule, String> {
        let [sent, received] = call.check()?;
        let (rank, size, width) = (call.rank, call.size, call.element.width());
        let output = Span { area: Area::Output, start: 0, length: call.lengths[1] * width };
        let input = match call.is_in_place {
            true => output,
            false => Span { area: Area::Input, start: 0, length: call.lengths[0] * width },
        };
        // In place, a buffer of blocks holds the lone block too.
        let own = |bounds: &[usize], whole: Span| match call.is_in_place && !bounds.is_empty() {
            true => whole.block(bounds, rank),
            false => whole,
        };
        let (input, output) = match call.kind {
            Kind::ReduceScatter { .. } | Kind::Scatter { .. } => (input, own(&sent, output)),
            Kind::Allgather { .. } | Kind::Gather { .. } => (own(&received, input), output),
            _ => (input, output),
        };
        let (is_varying, choice) = (call.has_private_counts(), policy.choose(&call));
        let mut draft = Draft::new(rank, size, width);

        // Whether the data itself tells each rank that all have started.
        let hears_from_all = match &call.kind {
            _ if matches!(choice.algorithm, Algorithm::SharedWhole | Algorithm::SharedBlocks) => {
                Shared { draft: &mut draft, choice, root: call.root(), input, output }.write(&call, [&sent, &received]);
                true
            }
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
                reduce_scatter(&mut draft, choice, &sent, input, output);
                sent.is_sorted_by(|start, end| start < end)
            }
            Kind::Allgather { .. } => {
                allgather(&mut draft, choice, &received, input, output);
                received.is_sorted_by(|start, end| start < end)
            }
            &Kind::Gather { root, .. } => {
                tree::gather(&mut draft, root, &received, input, output);
                false
            }
            &Kind::Scatter { root, .. } => {
                tree::scatter(&mut draft, root, &sent, input, output);
                false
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
            exchange::barrier(&mut draft, policy.barrier_radix(size));
        }
        let algorithm = choice.to_string();
        let title = format!("{call} ({algorithm}{})", policy.overrides());
        let (scratch, turns, steps) = (draft.most_scratch, draft.turns, draft.finish());
        Ok(Schedule { call, algorithm, title, steps, scratch, turns })
    }
}

fn allreduce(draft: &mut Draft, choice: Choice, input: Span, output: Span) {
    let Choice { algorithm, radix, piece } = choice;
    let (share, block) = (input.length.div_ceil(draft.size), draft.blocks());
    match algorithm {
        Algorithm::Knomial => draft.pipeline(input.length, piece, |draft, piece| {
            exchange::allreduce(draft, radix, piece.of(input), piece.of(output));
        }),
        Algorithm::Scatter => draft.pipeline(share, piece, |draft, piece| {
            exchange::scatter_allreduce(draft, radix, piece.of(input), piece.of(output));
        }),
        Algorithm::SharedRing => pieces(share, piece, draft.size, draft.width)
            .for_each(|piece| shared::ring_allreduce(draft, radix, piece.of(input), piece.of(output))),
        _ => draft.pipeline(share, piece, |draft, piece| {
            let (input, output) = (piece.of(input), piece.of(output));
            let own = block(output, draft.rank);
            ring::reduce_scatter(draft, |rank| block(input, rank), own);
            ring::allgather(draft, own, |rank| block(output, rank));
        }),
    }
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
