//! Algorithms in which each block goes straight from one rank to another: all-to-all, gather and scatter.

use super::draft::Draft;
use super::turn::{Turn, room};
use super::{Action, NOTE, Span};
use crate::call::{Call, Kind};

/// By rank, the block that this one sends there and the block that it gets from there.
pub(super) struct Pairs {
    outgoing: Vec<Option<Span>>,
    incoming: Vec<Option<Span>>,
}

/// The bytes that each pair has in the segment. They are no power of two, so that cells do not contend in the caches.
pub(super) fn cell(size: usize) -> usize {
    (room(size) / size / size / 64).saturating_sub(1) * 64
}

impl Pairs {
    pub fn new(call: &Call, [sent, received]: [&[usize]; 2], input: Span, output: Span) -> Pairs {
        // Where a buffer has no blocks, all of it goes to the root or comes from there.
        let side = |whole: Span, bounds: &[usize], is_single: bool| {
            let block = |rank| match is_single {
                true => (call.root() == Some(rank)).then_some(whole),
                false => (!bounds.is_empty()).then(|| whole.block(bounds, rank)),
            };
            (0..call.size).map(block).collect()
        };
        let outgoing = side(input, sent, matches!(call.kind, Kind::Gather { .. }));
        Pairs { outgoing, incoming: side(output, received, matches!(call.kind, Kind::Scatter { .. })) }
    }

    pub fn by_messages(self, draft: &mut Draft) {
        self.exchange(draft, |from, into| Action::Receive { from, into });
    }

    /// A block that fits goes through its pair's cell, where a note tells the receiver its length and its way. So no rank
    /// needs to know the others' lengths, nor what kind of memory they have.
    pub fn by_cells(mut self, draft: &mut Draft, radix: usize, is_on_device: bool) {
        let (own, length) = (draft.rank, cell(draft.size));
        let turn = Turn::of_all(draft, draft.size * length);
        let cell = |from, to: usize| turn.place(from, to * length, Span { length, ..Span::EMPTY });
        for to in draft.others() {
            let Some(block) = self.outgoing[to] else { continue };
            let is_in_cell = !is_on_device && NOTE + block.length <= length;
            draft.push(Action::Note { cell: cell(own, to), length: block.length, is_in_cell });
            if is_in_cell {
                draft.copy(block, cell(own, to).slice(NOTE..NOTE + block.length));
                self.outgoing[to] = None;
            }
        }
        turn.meet(draft, radix);
        self.exchange(draft, |from, into| Action::Take { from, cell: cell(from, own), into });
    }

    /// In each round the ranks pair off. In place, a block leaves by way of scratch memory.
    fn exchange(self, draft: &mut Draft, receive: impl Fn(usize, Span) -> Action) {
        let (own, Pairs { outgoing, incoming }) = (draft.rank, self);
        let in_place = (0..draft.size).filter(|&peer| peer != own && outgoing[peer] == incoming[peer]);
        let longest = in_place.filter_map(|peer| outgoing[peer]).map(|block| block.length).fold(0, usize::max);
        let outboxes = [0, 1].map(|_| draft.scratch(longest));
        for round in 0..draft.size {
            let Some(peer) = Some((round + draft.size - own) % draft.size).filter(|&peer| peer != own) else {
                continue;
            };
            if let Some(block) = outgoing[peer] {
                let from =
                    if incoming[peer] == Some(block) { outboxes[round % 2].slice(0..block.length) } else { block };
                draft.copy(block, from);
                draft.send(peer, from);
            }
            incoming[peer].inspect(|&into| draft.push(receive(peer, into)));
        }
        outgoing[own].zip(incoming[own]).inspect(|&(from, into)| draft.copy(from, into));
    }
}
