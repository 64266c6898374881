//! Algorithms with a root: a k-nomial tree, or the ring cut open into a chain.

use super::Span;
use super::choice::{Algorithm, Choice};
use super::draft::Draft;

pub(super) struct Tree {
    parent: Option<usize>,
    /// Those with the fewest below them first.
    children: Vec<usize>,
}

impl Tree {
    pub fn new(draft: &Draft, root: usize, choice: Choice) -> Tree {
        let (size, radix) = (draft.size, choice.radix);
        let place = (draft.rank + size - root) % size;
        let (mut parent, mut children) = (place.checked_sub(1), vec![place + 1]);
        if choice.algorithm == Algorithm::Knomial {
            // The parent lacks the lowest digit that is not zero, and each child has one more below it.
            let mut stride = 1;
            children.clear();
            while stride < size && place.is_multiple_of(stride * radix) {
                children.extend((1..radix).map(|digit| place + digit * stride));
                stride *= radix;
            }
            parent = parent.map(|_| place - place % (stride * radix));
        }
        let rank = |place| (place + root) % size;
        Tree { parent: parent.map(rank), children: children.into_iter().filter(|&it| it < size).map(rank).collect() }
    }

    pub fn broadcast(&self, draft: &mut Draft, choice: Choice, input: Span, output: Span) {
        let source = if self.parent.is_some() { output } else { input };
        draft.pipeline(output.length, choice.piece, |draft, piece| {
            self.parent.inspect(|&parent| draft.receive(parent, piece.of(output)));
            draft.pause();
            self.children.iter().rev().for_each(|&child| draft.send(child, piece.of(source)));
            draft.copy(piece.of(source), piece.of(output));
        });
    }

    pub fn reduce(&self, draft: &mut Draft, choice: Choice, input: Span, output: Span) {
        draft.pipeline(input.length, choice.piece, |draft, piece| {
            let mut partial = piece.of(input);
            let inboxes: Vec<_> = self.children.iter().map(|_| draft.scratch(partial.length)).collect();
            self.children.iter().zip(&inboxes).for_each(|(&child, &inbox)| draft.receive(child, inbox));
            draft.pause();
            for &inbox in &inboxes {
                let into = if self.parent.is_some() { inboxes[0] } else { piece.of(output) };
                draft.combine(partial, inbox, into);
                partial = into;
            }
            match self.parent {
                Some(parent) => draft.send(parent, partial),
                None => draft.copy(partial, piece.of(output)),
            }
        });
    }
}
