//! Writing a schedule, and working out what each step waits for.

use std::collections::VecDeque;

use super::{Action, Area, Span, Step, WINDOW, half_of_segment};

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

/// Cuts `length` bytes into pieces of up to `piece`, unless they would make too many steps for `size` ranks.
pub(super) fn pieces(length: usize, piece: usize, size: usize, width: usize) -> impl ExactSizeIterator<Item = Part> {
    let count = length.div_ceil(piece.max(width)).clamp(1, (MOST_STEPS / (5 * size)).max(1));
    (0..count).map(move |index| Part { index, count, width })
}

/// The length of the longest block.
pub(super) fn longest(bounds: &[usize]) -> usize {
    bounds.windows(2).map(|pair| pair[1] - pair[0]).fold(0, usize::max)
}

pub(super) struct Draft {
    pub rank: usize,
    pub size: usize,
    /// An element's bytes.
    pub width: usize,
    entries: Vec<Entry>,
    scratch_in_use: usize,
    pub most_scratch: usize,
    pub turns: usize,
}

impl Draft {
    pub fn new(rank: usize, size: usize, width: usize) -> Draft {
        Draft { rank, size, width, entries: Vec::with_capacity(64), scratch_in_use: 0, most_scratch: 0, turns: 0 }
    }

    /// The rank `steps` before this one in the ring, for up to a whole turn.
    pub fn behind(&self, steps: usize) -> usize {
        (self.rank + self.size - steps) % self.size
    }

    pub fn next(&self) -> usize {
        (self.rank + 1) % self.size
    }

    /// The other ranks, from the next round the ring, which spreads the load.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    /// Gives a rank's block of a span, if all are nearly equal.
    pub fn blocks(&self) -> impl Fn(Span, usize) -> Span + use<> {
        let (count, width) = (self.size, self.width);
        move |whole, index| Part { index, count, width }.of(whole)
    }

    /// The half of the segment whose turn it is.
    pub fn turn(&mut self) -> Span {
        let area = [Area::Front, Area::Back][self.turns % 2];
        self.turns += 1;
        Span { area, start: 0, length: half_of_segment(self.size) }
    }

    pub fn scratch(&mut self, length: usize) -> Span {
        let start = self.scratch_in_use;
        self.scratch_in_use += length.next_multiple_of(64);
        self.most_scratch = self.most_scratch.max(self.scratch_in_use);
        Span { area: Area::Scratch, start, length }
    }

    /// The same memory each time, for an algorithm that has no other.
    pub fn reused_scratch(&mut self, length: usize) -> Span {
        let span = self.scratch(length);
        self.scratch_in_use = span.start;
        span
    }

    /// Has `write` draft a collective among some `ranks`, in which this one is at `place`. It waits for all before it.
    pub fn among<T>(&mut self, ranks: &[usize], place: usize, write: impl FnOnce(&mut Draft) -> T) -> T {
        self.settle();
        let (first, outer) = (self.entries.len(), (self.rank, self.size, self.scratch_in_use));
        (self.rank, self.size) = (place, ranks.len());
        let outcome = write(self);
        (self.rank, self.size, self.scratch_in_use) = outer;
        for entry in &mut self.entries[first..] {
            if let Entry::Action(action) = entry
                && let Some(peer) = action.peer_mut()
            {
                *peer = ranks[*peer];
            }
        }
        outcome
    }

    /// Puts an action before those that `write` drafts, which `first` makes from their number.
    pub fn after_counting<T>(&mut self, first: impl Fn(usize) -> Action, write: impl FnOnce(&mut Draft) -> T) -> T {
        let at = self.entries.len();
        self.push(first(0));
        let outcome = write(self);
        let steps = self.entries[at + 1..].iter().filter(|entry| matches!(entry, Entry::Action(_))).count();
        self.entries[at] = Entry::Action(first(steps));
        outcome
    }

    pub fn push(&mut self, action: Action) {
        self.entries.push(Entry::Action(action));
    }

    pub fn send(&mut self, to: usize, from: Span) {
        self.push(Action::Send { to, from });
    }

    pub fn receive(&mut self, from: usize, into: Span) {
        self.push(Action::Receive { from, into });
    }

    pub fn copy(&mut self, from: Span, into: Span) {
        let leads_to = |one: &Span, next: Span| (one.area, one.end()) == (next.area, next.start);
        match self.entries.last_mut() {
            _ if from == into || from.length == 0 => {}
            Some(Entry::Action(Action::Copy { from: source, into: sink }))
                if from.area != into.area && leads_to(source, from) && leads_to(sink, into) =>
            {
                (source.length, sink.length) = (source.length + from.length, sink.length + into.length);
            }
            _ => self.push(Action::Copy { from, into }),
        }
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
        let mut left = pieces(length, piece, self.size, self.width);
        let (mut entries, scratch_in_use) = (std::mem::take(&mut self.entries), self.scratch_in_use);
        while left.len() > 0 {
            self.scratch_in_use = scratch_in_use;
            let mut draft_piece = |piece| {
                write(self, piece);
                std::mem::take(&mut self.entries).into_iter()
            };
            let mut pieces: Vec<_> = left.by_ref().take(DEPTH).map(&mut draft_piece).collect();
            while pieces.iter().any(|rest| rest.len() > 0) {
                for rest in &mut pieces {
                    entries.extend(rest.take_while(|entry| !matches!(entry, Entry::Pause)));
                }
            }
        }
        self.entries = entries;
    }

    /// The host's copies and combinations end as they start, so only a device's are waited for.
    pub fn finish(self, is_on_device: bool) -> Vec<Step> {
        let (mut steps, mut settles) = (Vec::<Step>::with_capacity(self.entries.len()), false);
        // The steps that use memory, and may be under way.
        let mut users = VecDeque::<usize>::new();
        let bit = |at: usize| 1_u64 << (at % WINDOW);
        for entry in self.entries {
            let Entry::Action(action) = entry else {
                settles |= matches!(entry, Entry::Settle);
                continue;
            };
            let at = steps.len();
            // It also waits for the step whose bit it takes over, so none older can be under way.
            let stale = if settles { users.len() } else { users.partition_point(|&user| user + WINDOW <= at) };
            users.drain(..stale);
            let is_hazard =
                |&&user: &&usize| disturbs(steps[user].action, action) || disturbs(action, steps[user].action);
            let hazards = users.iter().filter(is_hazard).fold(bit(at), |set, &user| set | bit(user));
            steps.push(Step { action, after: if settles { u64::MAX } else { hazards } });
            match action {
                Action::Send { .. } | Action::Receive { .. } | Action::Take { .. } => users.push_back(at),
                Action::Copy { .. } | Action::Combine { .. } if is_on_device => users.push_back(at),
                _ => {}
            }
            settles = false;
        }
        steps
    }
}

/// Whether `writer` changes memory that `other` uses.
fn disturbs(writer: Action, other: Action) -> bool {
    let written = match writer {
        Action::Receive { into, .. } | Action::Take { into, .. } => into,
        Action::Copy { into, .. } | Action::Combine { into, .. } => into,
        _ => return false,
    };
    match other {
        Action::Send { from: span, .. } | Action::Receive { into: span, .. } | Action::Take { into: span, .. } => {
            written.overlaps(span)
        }
        Action::Copy { from, into } => written.overlaps(from) || written.overlaps(into),
        Action::Combine { left, right, into } => [left, right, into].into_iter().any(|span| written.overlaps(span)),
        _ => false,
    }
}
