//! Algorithms in which each rank sends only to the next. `block` says where a rank's block is.

use super::Span;
use super::draft::Draft;

/// A block sets out from the rank after its owner, and takes in each rank's share on its way round.
pub(super) fn reduce_scatter(draft: &mut Draft, block: impl Fn(usize) -> Span, output: Span) {
    let size = draft.size;
    let longest = (0..size).map(|rank| block(rank).length).fold(0, usize::max);
    let inboxes: Vec<_> = (1..size.min(3)).map(|_| draft.scratch(longest)).collect();
    let mut partial = block(draft.behind(1));
    for step in 2..=size {
        let share = block(draft.behind(step));
        let inbox = inboxes[step % 2].slice(0..share.length);
        draft.send(draft.next(), partial);
        draft.receive(draft.behind(1), inbox);
        draft.pause();
        partial = if step == size { output } else { inbox };
        draft.combine(inbox, share, partial);
    }
    draft.copy(partial, output);
}

/// Each rank passes on the block that it has just been given.
pub(super) fn allgather(draft: &mut Draft, input: Span, block: impl Fn(usize) -> Span) {
    let mut newest = input;
    for step in 1..draft.size {
        draft.send(draft.next(), newest);
        newest = block(draft.behind(step));
        draft.receive(draft.behind(1), newest);
        draft.pause();
    }
    draft.copy(input, block(draft.rank));
}
