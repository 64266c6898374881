//! Reductions in which the devices of one host work on all ranks' buffers where those lie.
//!
//! One rank of each device does the work, since a device that several processes use spends its time switching between them.
//! Whether the devices reach the buffers shows only as it runs, so the schedule also holds a way that needs no reach.

use super::draft::Draft;
use super::turn::Turn;
use super::{Action, Shown, Span};
use crate::call::{Call, Kind};

/// The bytes in which a rank shows its device and the keys of its buffers.
const CARD: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mapped {
    /// Opens this rank's buffers to the others, and shows how on its card.
    Open { input: Span, output: Span, card: Span },
    /// Reads all cards, and says in its `verdict` whether it can do its part.
    Reach { cards: Shown, verdict: Span },
    /// Reads all verdicts. If one is against, this many steps are left out.
    Decide { verdicts: Shown, skipped: usize },
    /// Combines the `length` bytes from `start` on of all inputs into the output of one rank, or of each.
    Reduce { start: usize, length: usize, to: Option<usize> },
    /// Leaves this many steps out.
    Skip(usize),
}

pub(super) fn reduce<T>(
    draft: &mut Draft,
    (call, bounds): (&Call, &[usize]),
    [input, output]: [Span; 2],
    otherwise: impl FnOnce(&mut Draft) -> T,
) -> T {
    let (own, [card, verdict]) = (draft.rank, [CARD, 1].map(|length| Span { length, ..Span::EMPTY }));
    let output = if call.root().is_none_or(|root| root == own) { output } else { Span::EMPTY };
    let first = Turn::of_all(draft, CARD);
    draft.push(Action::Mapped(Mapped::Open { input, output, card: first.place(own, 0, card) }));
    first.meet_by_flags(draft);

    let second = Turn::of_all(draft, verdict.length);
    let (cards, verdicts) = (first.shown(draft, 0, card), second.shown(draft, 0, verdict));
    draft.push(Action::Mapped(Mapped::Reach { cards, verdict: second.place(own, 0, verdict) }));
    second.meet_by_flags(draft);

    let block = |to: usize| Mapped::Reduce { start: bounds[to], length: bounds[to + 1] - bounds[to], to: Some(to) };
    let work = match call.kind {
        Kind::ReduceScatter { .. } => (0..call.size).map(block).collect(),
        _ => vec![Mapped::Reduce { start: 0, length: input.length, to: call.root() }],
    };
    draft.push(Action::Mapped(Mapped::Decide { verdicts, skipped: work.len() + 1 }));
    work.into_iter().for_each(|work| draft.push(Action::Mapped(work)));
    draft.settle();
    let outcome = draft.after_counting(|steps| Action::Mapped(Mapped::Skip(steps)), otherwise);
    Turn::of_all(draft, 0).meet_by_flags(draft);
    outcome
}
