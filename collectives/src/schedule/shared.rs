//! Algorithms for ranks on one host, whose data passes through the segment in [turns](super::turn).

use super::choice::{Algorithm, Choice};
use super::draft::{Draft, Part, pieces};
use super::turn::{Turn, slots};
use super::{Action, Shown, Span, exchange};
use crate::call::{Call, Kind};

/// The algorithms that combine in the order of the ranks, and those that only copy.
pub(super) struct Shared<'a> {
    pub draft: &'a mut Draft,
    pub choice: Choice,
    pub root: Option<usize>,
    pub input: Span,
    pub output: Span,
}

impl Shared<'_> {
    pub fn write(mut self, call: &Call, [sent, received]: [&[usize]; 2]) {
        let Shared { choice, root, input, output, .. } = self;
        let longest = call.longest();
        let (rank, is_served) = (call.rank, root.is_none_or(|root| root == call.rank));
        if choice.algorithm == Algorithm::SharedWhole {
            return self.combine_whole(is_served);
        }
        for piece in pieces(longest, choice.piece, call.size, call.element.width()) {
            let (own_input, own_output) = (piece.of(input), piece.of(output));
            let cut = |whole: Span, bounds: &[usize]| -> Vec<_> {
                bounds.windows(2).map(|ends| piece.of(whole.slice(ends[0]..ends[1]))).collect()
            };
            // No piece of any block is longer.
            let most = Part { index: 0, ..piece }.of(Span { length: longest, ..input }).length;
            match call.kind {
                Kind::Broadcast { root } => self.broadcast(root, own_input, own_output),
                Kind::Scatter { root, .. } => self.scatter(root, &cut(input, sent), own_output),
                Kind::Allgather { .. } | Kind::Gather { .. } => self.gather(most, own_input, &cut(output, received)),
                Kind::AllToAll { .. } => {
                    let (sent, received) = (cut(input, sent), cut(output, received));
                    let Shown { first, stride, .. } = self.swap(&sent);
                    for from in self.draft.others() {
                        self.draft.copy(Span { start: first.start + from * stride, ..first }, received[from]);
                    }
                    self.draft.copy(sent[rank], received[rank]);
                }
                Kind::ReduceScatter { .. } => {
                    let blocks = cut(input, sent);
                    let shown = self.swap(&blocks);
                    self.combine(shown, blocks[rank], own_output);
                }
                _ => self.combine_by_blocks(own_input, is_served.then_some(own_output)),
            }
        }
    }

    fn combine(&mut self, shown: Shown, own: Span, into: Span) {
        if into.length > 0 {
            self.draft.push(Action::Fold { shown, own, into });
        }
    }

    /// Each rank shows all that it has, and combines what all show. With no data it is a barrier.
    fn combine_whole(&mut self, is_served: bool) {
        let (input, own) = (self.input, self.draft.rank);
        let turn = Turn::of_all(self.draft, input.length);
        self.draft.copy(input, turn.place(own, 0, input));
        turn.meet(self.draft, self.choice.radix);
        if is_served {
            self.combine(turn.shown(self.draft, 0, input), input, self.output);
        }
    }

    /// Each rank combines one block of all inputs, and those that have an `output` then gather the blocks.
    fn combine_by_blocks(&mut self, input: Span, output: Option<Span>) {
        let (block, ranks) = (self.draft.blocks(), 0..self.draft.size);
        let blocks = |whole| Vec::from_iter(ranks.clone().map(|rank| block(whole, rank)));
        let shown = self.swap(&blocks(input));
        let (own, outputs) = (self.draft.rank, output.map(blocks).unwrap_or_default());
        let turn = Turn::of_all(self.draft, block(input, 0).length);
        // To combine straight into the segment would have to take each line from its last reader.
        let result = outputs.get(own).copied().unwrap_or_else(|| self.draft.reused_scratch(shown.first.length));
        self.combine(shown, block(input, own), result);
        self.gather_in(turn, result, &outputs);
    }

    /// Shows each rank its block. Returns what each shows to this one.
    fn swap(&mut self, blocks: &[Span]) -> Shown {
        // Every rank cuts its blocks alike.
        let starts = blocks.iter().scan(0, |end, block| Some(std::mem::replace(end, *end + block.length)));
        let (own, starts) = (self.draft.rank, Vec::from_iter(starts));
        let turn = Turn::of_all(self.draft, blocks.iter().map(|block| block.length).sum());
        for to in (0..blocks.len()).filter(|&to| to != own) {
            self.draft.copy(blocks[to], turn.place(own, starts[to], blocks[to]));
        }
        turn.meet(self.draft, self.choice.radix);
        turn.shown(self.draft, starts[own], blocks[own])
    }

    /// Only the ranks that get the result have `blocks`.
    fn gather(&mut self, most: usize, input: Span, blocks: &[Span]) {
        let turn = Turn::of_all(self.draft, most);
        self.gather_in(turn, input, blocks);
    }

    fn gather_in(&mut self, turn: Turn, input: Span, blocks: &[Span]) {
        let own = self.draft.rank;
        if self.root != Some(own) {
            self.draft.copy(input, turn.place(own, 0, input));
        }
        turn.meet(self.draft, self.choice.radix);
        for from in self.draft.others().chain([own]).filter(|_| !blocks.is_empty()) {
            self.draft.copy(if from == own { input } else { turn.place(from, 0, blocks[from]) }, blocks[from]);
        }
    }

    fn broadcast(&mut self, root: usize, input: Span, output: Span) {
        let turn = Turn::of_one(self.draft, output.length);
        let (shown, is_root) = (turn.place(root, 0, output), self.draft.rank == root);
        if is_root {
            self.draft.copy(input, shown);
        }
        turn.meet(self.draft, self.choice.radix);
        self.draft.copy(if is_root { input } else { shown }, output);
    }

    /// Only the root has `blocks`, which are all as long as the output.
    fn scatter(&mut self, root: usize, blocks: &[Span], output: Span) {
        let (own, turn) = (self.draft.rank, Turn::of_one(self.draft, self.draft.size * output.length));
        let shown = |rank| turn.place(root, rank * output.length, output);
        (0..blocks.len()).filter(|&to| to != own).for_each(|to| self.draft.copy(blocks[to], shown(to)));
        turn.meet(self.draft, self.choice.radix);
        self.draft.copy(blocks.get(own).copied().unwrap_or(shown(own)), output);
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
