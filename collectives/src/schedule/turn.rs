//! The segment that all ranks on one host map, and one use of it: ranks show data, meet, and read what others show.
//!
//! Turns take the segment's halves alternately, also from one collective to the next. Nobody leaves a meeting before all
//! have come to it, and so have ended the turn before, whose half is then free.

use super::draft::Draft;
use super::{Action, Shown, Span, exchange};

/// In a group of up to this many, each rank has a slot at the start of each half. Larger ones meet by messages.
pub(crate) const MOST_SLOTS: usize = 16;
/// The most data in a slot.
pub(super) const SLOT_ROOM: usize = 16 << 10;
const FLAG: usize = size_of::<u64>();
const LINE: usize = 64;
/// Two cache lines more, since a CPU may fetch them in pairs.
const SLOT: usize = SLOT_ROOM + 2 * LINE;

/// The bytes after the slots: for each rank a block that stays in its cache, within a bound.
pub(super) fn room(size: usize) -> usize {
    size.saturating_mul(128 << 10).min(4 << 20)
}

pub(crate) fn half_of_segment(size: usize) -> usize {
    slots(size) + room(size)
}

pub(super) fn slots(size: usize) -> usize {
    if size <= MOST_SLOTS { size * SLOT } else { 0 }
}

#[derive(Clone, Copy)]
pub(super) struct Turn {
    half: Span,
    number: usize,
    /// Where the first rank's data starts, and how far the next one's is from it.
    start: usize,
    stride: usize,
}

impl Turn {
    /// One in which each rank shows up to `length` bytes.
    pub fn of_all(draft: &mut Draft, length: usize) -> Turn {
        let (start, stride) = match length <= SLOT_ROOM && draft.size <= MOST_SLOTS {
            // Short data shares the flag's cache line.
            true => (if FLAG + length <= LINE { FLAG } else { LINE }, SLOT),
            false => (slots(draft.size), length.next_multiple_of(LINE)),
        };
        Turn { number: draft.turns, half: draft.turn(), start, stride }
    }

    /// One in which a single rank shows `length` bytes, which may fill the room.
    pub fn of_one(draft: &mut Draft, length: usize) -> Turn {
        let turn = Turn::of_all(draft, length);
        if turn.start == slots(draft.size) { Turn { stride: 0, ..turn } } else { turn }
    }

    /// The place of `like.length` bytes, at an offset in what a rank shows.
    pub fn place(self, rank: usize, offset: usize, like: Span) -> Span {
        let start = self.start + rank * self.stride + offset;
        self.half.slice(start..start + like.length)
    }

    /// The same for all ranks.
    pub fn shown(self, draft: &Draft, offset: usize, like: Span) -> Shown {
        Shown { first: self.place(0, offset, like), stride: self.stride, size: draft.size, own: draft.rank }
    }

    /// Waits until every rank has shown its data.
    pub fn meet(self, draft: &mut Draft, radix: usize) {
        if draft.size <= MOST_SLOTS {
            return self.meet_by_flags(draft);
        }
        draft.settle();
        exchange::barrier(draft, radix);
        draft.settle();
    }

    pub fn meet_by_flags(self, draft: &mut Draft) {
        let (slot, turn) = (|rank: usize| self.half.slice(rank * SLOT..rank * SLOT + FLAG), self.number);
        let own = draft.rank;
        draft.settle();
        draft.push(Action::Raise { slot: slot(own), turn, others: draft.size - 1 });
        draft.others().for_each(|to| draft.push(Action::Wake { to, bit: to }));
        draft.others().for_each(|from| draft.push(Action::Await { from, bit: own, slot: slot(from), turn }));
        draft.settle();
    }
}
