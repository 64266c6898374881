//! Algorithms for ranks on several hosts. Each is a few collectives: among the ranks of a host, and among one rank of each.
//!
//! So what crosses the network is what a group of one rank for each host would send.

use std::collections::HashMap;

use super::compose::write;
use super::draft::{Draft, Part, longest, pieces};
use super::{Policy, Span};
use crate::call::{Call, Kind};

/// An allreduce crosses by one more rank of each host for each of these in its length.
const LANE: usize = 32 << 10;
/// What a host gathers in scratch memory at a time, unless that would make too many pieces.
const PIECE: usize = 4 << 20;
const MOST_PIECES: usize = 8;

/// The ranks of each host.
#[derive(Debug, Default)]
pub(crate) struct Hosts(Vec<Vec<usize>>);

impl Hosts {
    /// From a number for each rank that names its host.
    pub fn new(names: impl Iterator<Item = u64>) -> Hosts {
        let (mut hosts, mut known) = (Vec::<Vec<_>>::new(), HashMap::new());
        for (rank, name) in names.enumerate() {
            let host = *known.entry(name).or_insert(hosts.len());
            hosts.resize(known.len(), Vec::new());
            hosts[host].push(rank);
        }
        Hosts(hosts)
    }

    pub fn are_several(&self) -> bool {
        self.0.len() > 1
    }

    /// Whether there are several, and ranks share one.
    pub(super) fn make_a_hierarchy(&self) -> bool {
        self.are_several() && self.0.iter().any(|ranks| ranks.len() > 1)
    }

    /// The ranks on the host of `rank`, itself included.
    pub fn beside(&self, rank: usize) -> &[usize] {
        self.0.iter().find(|ranks| ranks.binary_search(&rank).is_ok()).map_or(&[], |ranks| ranks)
    }

    /// The first rank of each, unless `root` is there.
    pub fn leaders(&self, root: Option<usize>) -> Vec<usize> {
        self.0.iter().map(|ranks| root.filter(|root| ranks.contains(root)).unwrap_or(ranks[0])).collect()
    }
}

pub(super) struct Hierarchy<'a> {
    draft: &'a mut Draft,
    call: &'a Call,
    policy: &'a Policy,
    near: &'a [usize],
    leaders: Vec<usize>,
    /// Where this host's leader is among its ranks.
    leader: usize,
}

impl<'a> Hierarchy<'a> {
    pub fn new(draft: &'a mut Draft, call: &'a Call, policy: &'a Policy) -> Hierarchy<'a> {
        let (near, leaders) = (policy.hosts.beside(call.rank), policy.hosts.leaders(call.root()));
        let leader = near.iter().position(|&rank| Some(rank) == call.root()).unwrap_or(0);
        Hierarchy { draft, call, policy, near, leaders, leader }
    }

    pub fn write(mut self, [sent, received]: [&[usize]; 2], input: Span, output: Span) -> Result<(), String> {
        let place = |root| self.leaders.iter().position(|&rank| rank == root).unwrap_or(0);
        match self.call.kind {
            Kind::Broadcast { root } => self.broadcast(place(root), input, output)?,
            Kind::Reduce { root, .. } => self.reduce(place(root), input, output)?,
            Kind::Allreduce { .. } => self.allreduce(input, output)?,
            Kind::ReduceScatter { .. } => self.in_rows(sent, |it, row| it.reduce_scatter(row, input, output))?,
            Kind::Allgather { .. } => self.in_rows(received, |it, row| it.allgather(row, input, output))?,
            _ => self.barrier()?,
        }
        // Another host's device can fail after this one has heard the last from there.
        if self.call.is_on_device { self.barrier() } else { Ok(()) }
    }

    fn leads(&self) -> bool {
        self.near[self.leader] == self.call.rank
    }

    fn pieces(&self, length: usize, piece: usize) -> impl ExactSizeIterator<Item = Part> + use<> {
        pieces(length, self.policy.piece.unwrap_or(piece).max(length.div_ceil(MOST_PIECES)), 1, self.draft.width)
    }

    /// Writes a collective among some ranks, if this is one of them.
    fn among(
        &mut self,
        ranks: &[usize],
        policy: &Policy,
        kind: Kind,
        [input, output]: [Span; 2],
    ) -> Result<(), String> {
        let Some(rank) = ranks.iter().position(|&rank| rank == self.call.rank) else { return Ok(()) };
        let (element, is_on_device) = (self.call.element, self.call.is_on_device && kind != Kind::Barrier);
        let lengths = [input, output].map(|span| span.length / element.width());
        let call = Call { kind, element, lengths, is_in_place: false, is_on_device, rank, size: ranks.len() };
        self.draft.among(ranks, rank, |draft| write(draft, &call, policy, input, output).map(drop))
    }

    fn within(&mut self, kind: Kind, spans: [Span; 2]) -> Result<(), String> {
        self.among(self.near, &self.policy.within_host(), kind, spans)
    }

    fn across(&mut self, kind: Kind, spans: [Span; 2]) -> Result<(), String> {
        self.among(&self.leaders.clone(), &self.policy.by_messages(), kind, spans)
    }

    fn barrier(&mut self) -> Result<(), String> {
        self.within(Kind::Barrier, [Span::EMPTY; 2])?;
        self.across(Kind::Barrier, [Span::EMPTY; 2])?;
        self.within(Kind::Barrier, [Span::EMPTY; 2])
    }

    fn broadcast(&mut self, root: usize, input: Span, output: Span) -> Result<(), String> {
        self.within(Kind::Barrier, [Span::EMPTY; 2])?;
        self.across(Kind::Broadcast { root }, [input, output])?;
        self.within(Kind::Broadcast { root: self.leader }, [output; 2])
    }

    fn reduce(&mut self, root: usize, input: Span, output: Span) -> Result<(), String> {
        let (reduce, is_root) = (self.call.reduce(), self.call.root() == Some(self.call.rank));
        let pieces = self.pieces(input.length, PIECE);
        let longest = Part { index: 0, count: pieces.len(), width: self.draft.width }.of(input).length;
        let scratch = self.draft.scratch(if self.leads() && !is_root { longest } else { 0 });
        for piece in pieces {
            let own = piece.of(input);
            let partial =
                if is_root { piece.of(output) } else { Span { length: own.length.min(scratch.length), ..scratch } };
            self.within(Kind::Reduce { reduce, root: self.leader }, [own, partial])?;
            self.across(Kind::Reduce { reduce, root }, [partial; 2])?;
        }
        self.within(Kind::Barrier, [Span::EMPTY; 2])
    }

    /// The first few ranks of a host take a block each, and reduce it with their like on the other hosts.
    fn allreduce(&mut self, input: Span, output: Span) -> Result<(), String> {
        let (hosts, reduce, width) = (&self.policy.hosts.0, self.call.reduce(), self.draft.width);
        let lanes =
            hosts.iter().map(Vec::len).fold((input.length / self.policy.piece.unwrap_or(LANE)).max(1), usize::min);
        let block = |index| if index < lanes { Part { index, count: lanes, width }.of(output) } else { Span::EMPTY };
        let own = self.near.iter().take_while(|&&rank| rank != self.call.rank).count();
        let counts: Option<Box<_>> = Some((0..self.near.len()).map(|index| block(index).length / width).collect());
        self.within(Kind::ReduceScatter { reduce, counts: counts.clone() }, [input, block(own)])?;
        if own < lanes {
            let lane = Vec::from_iter(hosts.iter().map(|ranks| ranks[own]));
            self.among(&lane, &self.policy.by_messages(), Kind::Allreduce { reduce }, [block(own); 2])?;
        }
        self.within(Kind::Allgather { counts }, [block(own), output])
    }

    /// Has `write` draft each row of a buffer of blocks.
    fn in_rows(
        &mut self,
        bounds: &[usize],
        write: impl Fn(&mut Self, &Row) -> Result<(), String>,
    ) -> Result<(), String> {
        let (width, mut room) = (self.draft.width, None);
        for piece in self.pieces(longest(bounds), PIECE / self.call.size) {
            let length = |&rank: &usize| piece.of(Span::EMPTY.block(bounds, rank)).length;
            let of_hosts =
                Vec::from_iter(self.policy.hosts.0.iter().map(|ranks| ranks.iter().map(length).sum::<usize>()));
            let host = self.leaders.iter().take_while(|&&rank| rank != self.near[0]).count();
            // The first piece of each block is the longest.
            let total = of_hosts.iter().sum();
            let whole = room.get_or_insert_with(|| self.draft.scratch(total)).slice(0..total);
            let start: usize = of_hosts[..host].iter().sum();
            let own = if self.leads() { whole.slice(start..start + of_hosts[host]) } else { Span::EMPTY };
            let of_ranks = self.near.iter().map(|rank| length(rank) / width).collect();
            let of_hosts = of_hosts.iter().map(|length| length / width).collect();
            write(self, &Row { bounds, piece, whole, own, of_hosts, of_ranks })?;
        }
        Ok(())
    }

    /// Each piece of a row in the caller's `blocks`, and its place in scratch memory.
    fn places(&self, row: &Row, blocks: Span) -> Vec<(Span, Span)> {
        let pieces = self.policy.hosts.0.iter().flatten().map(|&rank| row.piece.of(blocks.block(row.bounds, rank)));
        let place = |end: &mut usize, piece: Span| {
            *end += piece.length;
            Some((piece, row.whole.slice(*end - piece.length..*end)))
        };
        pieces.scan(0, place).collect()
    }

    fn reduce_scatter(&mut self, row: &Row, input: Span, output: Span) -> Result<(), String> {
        let reduce = self.call.reduce();
        self.places(row, input).into_iter().for_each(|(piece, place)| self.draft.copy(piece, place));
        self.within(Kind::Reduce { reduce, root: 0 }, [row.whole; 2])?;
        self.across(Kind::ReduceScatter { reduce, counts: Some(row.of_hosts.clone()) }, [row.whole, row.own])?;
        self.within(Kind::Scatter { root: 0, counts: Some(row.of_ranks.clone()) }, [row.own, row.piece.of(output)])
    }

    fn allgather(&mut self, row: &Row, input: Span, output: Span) -> Result<(), String> {
        self.within(Kind::Gather { root: 0, counts: Some(row.of_ranks.clone()) }, [row.piece.of(input), row.own])?;
        self.across(Kind::Allgather { counts: Some(row.of_hosts.clone()) }, [row.own, row.whole])?;
        self.within(Kind::Broadcast { root: 0 }, [row.whole; 2])?;
        self.places(row, output).into_iter().for_each(|(piece, place)| self.draft.copy(place, piece));
        Ok(())
    }
}

/// One piece of each rank's block, side by side in scratch memory in the order of the hosts.
struct Row<'a> {
    bounds: &'a [usize],
    piece: Part,
    whole: Span,
    /// At a leader, the part of its host.
    own: Span,
    /// The elements of each host, and of each rank on this one.
    of_hosts: Box<[usize]>,
    of_ranks: Box<[usize]>,
}
