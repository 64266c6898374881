//! Algorithms in which ranks meet in small teams, a round for each digit of their number.

use super::Span;
use super::draft::{Draft, Part};

/// The sizes of the teams in each round. Their product is over half of `size`, and the ranks below it take part.
pub(super) fn rounds(size: usize, radix: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(size), move |left| Some(left / radix))
        .take_while(|&left| left > 1)
        .map(move |left| left.min(radix))
}

/// The ranks that differ from this one in just one digit.
#[derive(Clone, Copy)]
struct Team {
    first: usize,
    stride: usize,
    size: usize,
    /// This rank's place in it.
    own: usize,
}

impl Team {
    /// Each other member's place and rank, in an order that spreads the load.
    fn others(self) -> impl Iterator<Item = (usize, usize)> {
        (1..self.size).map(move |step| (self.own + step) % self.size).map(move |at| (at, self.first + at * self.stride))
    }

    fn part(self, index: usize, draft: &Draft, whole: Span) -> Span {
        Part { index, count: self.size, width: draft.width }.of(whole)
    }

    /// Combines `own` with what the others send, in the order of their places, so that all get the same bits.
    fn combine(self, draft: &mut Draft, inboxes: &[Span], own: Span, into: Span) {
        let mut operands = vec![own; self.size];
        for ((at, rank), inbox) in self.others().zip(inboxes) {
            operands[at] = inbox.slice(0..own.length);
            draft.receive(rank, operands[at]);
        }
        draft.pause();
        let (mut left, partial) = (operands[0], operands[usize::from(self.own == 0)]);
        for (at, &right) in operands.iter().enumerate().skip(1) {
            let into = if at + 1 == self.size { into } else { partial };
            draft.combine(left, right, into);
            left = into;
        }
    }
}

/// Runs `among` with this rank's teams and its operand. A rank that has no team is stood in for by one that has.
fn in_teams(draft: &mut Draft, radix: usize, input: Span, output: Span, among: impl FnOnce(&mut Draft, &[Team], Span)) {
    let (rank, mut stride, mut teams) = (draft.rank, 1, Vec::new());
    for size in rounds(draft.size, radix) {
        let own = rank / stride % size;
        teams.push(Team { first: rank - own * stride, stride, size, own });
        stride *= size;
    }
    if teams.is_empty() {
        return draft.copy(input, output);
    }
    if rank >= stride {
        draft.send(rank - stride, input);
        draft.pause();
        return draft.receive(rank - stride, output);
    }
    let extra = Some(rank + stride).filter(|&extra| extra < draft.size);
    let inbox = extra.map(|extra| {
        let inbox = draft.scratch(input.length);
        draft.receive(extra, inbox);
        inbox
    });
    draft.pause();
    inbox.inspect(|&inbox| draft.combine(input, inbox, output));
    among(draft, &teams, if extra.is_some() { output } else { input });
    extra.inspect(|&extra| draft.send(extra, output));
}

/// In each round, every member of a team sends all that it has to every other.
pub(super) fn allreduce(draft: &mut Draft, radix: usize, input: Span, output: Span) {
    in_teams(draft, radix, input, output, |draft, teams, mut own| {
        let inboxes: Vec<_> = (1..teams[0].size).map(|_| draft.scratch(own.length)).collect();
        for team in teams {
            team.others().for_each(|(_, rank)| draft.send(rank, own));
            team.combine(draft, &inboxes, own, output);
            own = output;
        }
    });
}

pub(super) fn barrier(draft: &mut Draft, radix: usize) {
    allreduce(draft, radix, Span::EMPTY, Span::EMPTY);
}

/// Each round leaves a member with a part of what it had, reduced. The rounds in reverse then gather the parts.
pub(super) fn scatter_allreduce(draft: &mut Draft, radix: usize, input: Span, output: Span) {
    in_teams(draft, radix, input, output, |draft, teams, mut own| {
        let longest = teams[0].part(0, draft, own).length;
        let inboxes: Vec<_> = (1..teams[0].size).map(|_| draft.scratch(longest)).collect();
        let (mut wholes, mut whole) = (Vec::new(), output);
        for team in teams {
            team.others().for_each(|(at, rank)| draft.send(rank, team.part(at, draft, own)));
            wholes.push(whole);
            whole = team.part(team.own, draft, whole);
            team.combine(draft, &inboxes, team.part(team.own, draft, own), whole);
            own = whole;
        }
        for (team, &whole) in teams.iter().zip(&wholes).rev() {
            team.others().for_each(|(_, rank)| draft.send(rank, team.part(team.own, draft, whole)));
            team.others().for_each(|(at, rank)| draft.receive(rank, team.part(at, draft, whole)));
            draft.pause();
        }
    });
}

/// Bruck's algorithm. A rank holds its own block and those after it, `radix` times as many after each round.
pub(super) fn allgather(draft: &mut Draft, radix: usize, bounds: &[usize], output: Span) {
    let (rank, size) = (draft.rank, draft.size);
    let blocks = |first: usize, count: usize| {
        let wrapped = (first + count > size).then(|| output.slice(0..bounds[first + count - size]));
        [output.slice(bounds[first]..bounds[size.min(first + count)])].into_iter().chain(wrapped)
    };
    for held in std::iter::successors(Some(1), |held| Some(held * radix)).take_while(|&held| held < size) {
        for distance in (held..size).step_by(held).take(radix - 1) {
            let (behind, ahead, count) =
                ((rank + size - distance) % size, (rank + distance) % size, held.min(size - distance));
            blocks(rank, count).for_each(|span| draft.send(behind, span));
            blocks(ahead, count).for_each(|span| draft.receive(ahead, span));
        }
    }
}
