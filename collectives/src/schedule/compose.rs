//! From a call to its schedule: which algorithms it takes, on which spans.

use super::choice::{Algorithm, Choice};
use super::draft::{Draft, longest, pieces};
use super::hosts::Hierarchy;
use super::pairs::Pairs;
use super::shared::{self, Shared};
use super::tree::Tree;
use super::turn::Turn;
use super::{Action, Area, Policy, Schedule, Span, exchange, mapped, ring};
use crate::call::{Call, Kind};

impl Schedule {
    pub fn new(call: Call, policy: &Policy) -> Result<Schedule, String> {
        let width = call.element.width();
        let output = Span { area: Area::Output, start: 0, length: call.lengths[1] * width };
        let input = match call.is_in_place {
            true => output,
            false => Span { area: Area::Input, start: 0, length: call.lengths[0] * width },
        };
        let mut draft = Draft::new(call.rank, call.size, width);
        let algorithm = write(&mut draft, &call, policy, input, output)?.to_string();
        let title = format!("{call} ({algorithm}{})", policy.overrides());
        let (scratch, turns, steps) = (draft.most_scratch, draft.turns, draft.finish(call.is_on_device));
        let mut late =
            steps.iter().map(|step| step.action).skip_while(|action| !matches!(action, Action::Await { .. }));
        let is_needed_late = late.any(|action| matches!(action, Action::Send { .. } | Action::Raise { .. }));
        Ok(Schedule { call, algorithm, title, steps, scratch, turns, is_needed_late })
    }
}

/// Drafts a collective, whose end no rank comes to before every rank has started the same. So a rank that differs, or fails
/// at once, holds up all others until they hear of it; and no rank can run ahead and flood the rest.
pub(super) fn write(
    draft: &mut Draft,
    call: &Call,
    policy: &Policy,
    input: Span,
    output: Span,
) -> Result<Choice, String> {
    let ([sent, received], whole) = (call.check()?, [input, output]);
    // In place, a buffer of blocks holds the lone block too.
    let own = |bounds: &[usize], whole: Span| match call.is_in_place && !bounds.is_empty() {
        true => whole.block(bounds, call.rank),
        false => whole,
    };
    let (input, output) = match call.kind {
        Kind::ReduceScatter { .. } | Kind::Scatter { .. } => (input, own(&sent, output)),
        Kind::Allgather { .. } | Kind::Gather { .. } => (own(&received, input), output),
        _ => (input, output),
    };
    let (choice, bounds) = (policy.choose(call), [&sent[..], &received]);
    match choice.algorithm {
        Algorithm::ByHosts => Hierarchy::new(draft, call, policy).write(bounds, input, output)?,
        Algorithm::SharedWhole | Algorithm::SharedBlocks => {
            Shared { draft, choice, root: call.root(), input, output }.write(call, bounds);
        }
        Algorithm::SharedCells => {
            Pairs::new(call, bounds, input, output).by_cells(draft, choice.radix, call.is_on_device);
            // A block of the wrong length must fail all ranks.
            Turn::of_all(draft, 0).meet(draft, choice.radix);
        }
        Algorithm::SharedMapped => {
            let otherwise = |draft: &mut Draft| write(draft, call, &policy.by_messages(), whole[0], whole[1]);
            mapped::reduce(draft, (call, &sent), [input, output], otherwise)?;
        }
        _ => {
            let hears_from_all = by_messages(draft, (call, choice), bounds, input, output);
            // A device's work, and the check of a varying block's length, can fail after this rank's last send.
            let may_fail_late = call.is_on_device || call.has_private_counts();
            if may_fail_late {
                draft.settle();
            }
            if may_fail_late || !hears_from_all {
                exchange::barrier(draft, policy.barrier_radix(call.size));
            }
        }
    }
    Ok(choice)
}

/// Says whether the data itself tells each rank that all have started.
fn by_messages(
    draft: &mut Draft,
    (call, choice): (&Call, Choice),
    bounds: [&[usize]; 2],
    input: Span,
    output: Span,
) -> bool {
    let [sent, received] = bounds;
    if call.count() == 0 && !call.has_private_counts() {
        return false;
    }
    match call.kind {
        Kind::Barrier => {}
        Kind::Broadcast { root } => Tree::new(draft, root, choice).broadcast(draft, choice, input, output),
        Kind::Reduce { root, .. } => Tree::new(draft, root, choice).reduce(draft, choice, input, output),
        Kind::Allreduce { .. } => allreduce(draft, choice, input, output),
        Kind::ReduceScatter { .. } => reduce_scatter(draft, choice, sent, input, output),
        Kind::Allgather { .. } => allgather(draft, choice, received, input, output),
        Kind::AllToAll { .. } | Kind::Gather { .. } | Kind::Scatter { .. } => {
            Pairs::new(call, bounds, input, output).by_messages(draft);
        }
    }
    let has_no_empty_block = bounds.iter().all(|bounds| bounds.is_sorted_by(|start, end| start < end));
    call.root().is_none() && has_no_empty_block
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
