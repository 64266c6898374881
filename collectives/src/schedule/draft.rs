//! Writing a schedule, and working out what each step waits for.

use super::{Action, Area, Span, Step, WINDOW};

/// How many pieces of a pipeline are under way together.
const DEPTH: usize = 2;
/// Beyond about this many steps, pieces grow instead.
const MOST_STEPS: usize = 1 << 16;

#[derive(Clone, Copy)]
enum Entry {
    Action(Action),
    /// What follows needs what was just asked for, so this is the time to work on another piece.
    Pause,
    Settle,
}

/// One of `count` nearly equal parts, cut between elements.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub index: usize,
    pub count: usize,
    pub width: usize,
}

impl Part {
    pub fn of(self, whole: Span) -> Span {
        let elements = whole.length / self.width;
        let start = |index: usize| (index * (elements / self.count) + index.min(elements % self.count)) * self.width;
        whole.slice(start(self.index)..start(self.index + 1))
    }
}

pub(super) struct Draft {
    pub rank: usize,
    pub size: usize,
    /// An element's bytes.
    pub width: usize,
    entries: Vec<Entry>,
    scratch_in_use: usize,
    most_scratch: usize,
}

impl Draft {
    pub fn new(rank: usize, size: usize, width: usize) -> Draft {
        Draft { rank, size, width, entries: Vec::new(), scratch_in_use: 0, most_scratch: 0 }
    }

    pub fn scratch(&mut self, length: usize) -> Span {
        let start = self.scratch_in_use;
        self.scratch_in_use += length.next_multiple_of(64);
        self.most_scratch = self.most_scratch.max(self.scratch_in_use);
        Span { area: Area::Scratch, start, length }
    }

    pub fn send(&mut self, to: usize, from: Span) {
        self.entries.push(Entry::Action(Action::Send { to, from }));
    }

    pub fn receive(&mut self, from: usize, into: Span) {
        self.entries.push(Entry::Action(Action::Receive { from, into }));
    }

    pub fn copy(&mut self, from: Span, into: Span) {
        self.entries.extend((from != into && from.length > 0).then_some(Entry::Action(Action::Copy { from, into })));
    }

    /// With no elements, it still waits for the operands' messages, which makes a barrier of an empty allreduce.
    pub fn combine(&mut self, left: Span, right: Span, into: Span) {
        self.entries.push(if into.length > 0 {
            Entry::Action(Action::Combine { left, right, into })
        } else {
            Entry::Settle
        });
    }

    /// Makes the next action wait for all before it.
    pub fn settle(&mut self) {
        self.entries.push(Entry::Settle);
    }

    pub fn pause(&mut self) {
        self.entries.push(Entry::Pause);
    }

    /// Has `write` draft each piece of `length` bytes, and interleaves a few at a time, changing at each pause.
    ///
    /// Two ranks that exchange several messages for a piece must pause equally often between them.
    pub fn pipeline(&mut self, length: usize, piece: usize, write: impl Fn(&mut Draft, Part)) {
        let most = (MOST_STEPS / (5 * self.size)).max(1);
        let count = length.div_ceil(piece.max(self.width)).clamp(1, most);
        let (mut entries, scratch_in_use) = (std::mem::take(&mut self.entries), self.scratch_in_use);
        for first in (0..count).step_by(DEPTH) {
            self.scratch_in_use = scratch_in_use;
            let mut draft_piece = |index| {
                write(self, Part { index, count, width: self.width });
                std::mem::take(&mut self.entries).into_iter()
            };
            let mut pieces: Vec<_> = (first..count.min(first + DEPTH)).map(&mut draft_piece).collect();
            while pieces.iter().any(|rest| rest.len() > 0) {
                for rest in &mut pieces {
                    entries.extend(rest.take_while(|entry| !matches!(entry, Entry::Pause)));
                }
            }
        }
        self.entries = entries;
    }

    /// The steps, and the bytes of scratch memory that they use.
    pub fn finish(self) -> (Vec<Step>, usize) {
        let (mut steps, mut settles) = (Vec::<Step>::new(), false);
        for entry in self.entries {
            let Entry::Action(action) = entry else {
                settles |= matches!(entry, Entry::Settle);
                continue;
            };
            let earlier = steps.iter().enumerate().rev().take(WINDOW - 1);
            let hazards =
                earlier.filter(|(_, it)| settles || disturbs(it.action, action) || disturbs(action, it.action));
            // It also waits for the step whose bit it takes over, so none older can be under way.
            let after = hazards.map(|(at, _)| at).chain([steps.len()]).fold(0, |set, at| set | 1 << (at % WINDOW));
            steps.push(Step { action, after });
            settles = false;
        }
        (steps, self.most_scratch)
    }
}

/// Whether `writer` changes memory that `other` uses.
fn disturbs(writer: Action, other: Action) -> bool {
    let (Action::Receive { into: written, .. }
    | Action::Copy { into: written, .. }
    | Action::Combine { into: written, .. }) = writer
    else {
        return false;
    };
    match other {
        Action::Send { from: span, .. } | Action::Receive { into: span, .. } => written.overlaps(span),
        Action::Copy { from, into } => written.overlaps(from) || written.overlaps(into),
        Action::Combine { left, right, into } => [left, right, into].into_iter().any(|span| written.overlaps(span)),
    }
}
