//! Algorithms for ranks on one host. The data lies on a segment that all of them map.
//!
//! Each use of the segment is a turn, and turns take its halves alternately, also from one collective to the next.
//! Nobody ends a turn before all have begun it, and so have ended the one before, whose half is then free.

use super::draft::Draft;
use super::{Action, Span, exchange};

/// In a group of up to this many, each rank has a slot at the start of each half.
pub(crate) const MOST_SLOTS: usize = 16;
/// The most data in a slot.
pub(super) const SLOT_ROOM: usize = 16 << 10;
const FLAG: usize = size_of::<u64>();
const LINE: usize = 64;
/// Two cache lines more, since a CPU may fetch them in pairs.
const SLOT: usize = SLOT_ROOM + 2 * LINE;

/// The bytes after the slots: for each rank a block that stays in its cache, within a bound.
pub(super) fn ring_room(size: usize) -> usize {
    size.saturating_mul(128 << 10).min(4 << 20)
}

pub(crate) fn half_of_segment(size: usize) -> usize {
    slots(size) + ring_room(size)
}

fn slots(size: usize) -> usize {
    if size <= MOST_SLOTS { size * SLOT } else { 0 }
}

/// Each rank shows all that it has in its slot, and combines what all show. With no data it is a barrier.
pub(super) fn whole_allreduce(draft: &mut Draft, input: Span, output: Span) {
    let (half, own, size) = (draft.turn(), draft.rank, draft.size);
    // Short data shares the flag's cache line.
    let start = if FLAG + input.length <= LINE { FLAG } else { LINE };
    let slot = |rank: usize| half.slice(rank * SLOT..rank * SLOT + start + input.length);
    let data = |rank: usize| slot(rank).slice(start..start + input.length);
    let others = (0..size).filter(|&rank| rank != own);
    draft.copy(input, data(own));
    draft.push(Action::Raise { slot: slot(own) });
    draft.settle();
    others.clone().for_each(|to| draft.push(Action::Wake { to }));
    others.for_each(|from| draft.push(Action::Await { from, slot: slot(from) }));

    let operand = |rank| if rank == own { input } else { data(rank) };
    let (mut left, partial) = (operand(0), draft.scratch(input.length));
    for rank in 1..size {
        let into = if rank + 1 == size { output } else { partial };
        draft.combine(left, operand(rank), into);
        left = into;
    }
}

/// Each block stays in its place while the ranks add their shares, in the order of the ring. Then all copy the rest.
/// Empty messages say when a block passes to the next rank.
pub(super) fn ring_allreduce(draft: &mut Draft, radix: usize, input: Span, output: Span) {
    let start = slots(draft.size);
    let (segment, block) = (draft.turn().slice(start..start + input.length), draft.blocks());
    draft.copy(block(input, draft.behind(1)), block(segment, draft.behind(1)));
    for step in 2..=draft.size {
        draft.settle();
        draft.send(draft.next(), Span::EMPTY);
        draft.receive(draft.behind(1), Span::EMPTY);
        draft.settle();
        let [partial, share, result] = [segment, input, output].map(|whole| block(whole, draft.behind(step)));
        // Reading its own result back from the segment, as the others take those lines away, would be much slower.
        draft.combine(partial, share, if step == draft.size { result } else { partial });
    }
    let own = block(segment, draft.rank);
    draft.copy(block(output, draft.rank), own);
    draft.settle();
    exchange::barrier(draft, radix);
    draft.settle();
    for others in [own.end() - start..input.length, 0..own.start - start] {
        draft.copy(segment.slice(others.clone()), output.slice(others));
    }
    draft.settle();
}
