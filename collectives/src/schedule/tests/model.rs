//! A model of the executor, whose steps end in any order and whose sends wait to be received.

use std::collections::{HashMap, VecDeque};

use crate::schedule::*;

/// One rank. Its memory is bytes, which add up with wrapping.
pub struct Player {
    pub schedule: Schedule,
    pub areas: [Vec<u8>; 3],
    /// The first rank on its host.
    pub host: usize,
    pub next: usize,
    pub busy: u64,
    /// The ranks whose start is known to have come before what this one has done.
    pub heard: u128,
    /// The input and the output that it has opened to the others.
    pub opened: [Span; 2],
}

/// A step under way: its rank, its index, what it does, and whom that rank had heard from as it started.
type Posted = (usize, usize, Action, u128);

pub struct Model {
    pub players: Vec<Player>,
    /// By host, the halves of the segment, as far as they have been touched.
    pub segments: HashMap<usize, [Vec<u8>; 2]>,
    pub devices_reach_each_other: bool,
}

const NOTHING: Action = Action::Copy { from: Span::EMPTY, into: Span::EMPTY };

impl Model {
    fn bytes(&mut self, rank: usize, span: Span) -> &mut [u8] {
        let player = &mut self.players[rank];
        let Some(half) = (span.area as usize).checked_sub(Area::Front as usize) else {
            return &mut player.areas[span.area as usize][span.start..span.end()];
        };
        let half = &mut self.segments.entry(player.host).or_default()[half];
        half.resize(half.len().max(span.end()), 0x33);
        &mut half[span.start..span.end()]
    }

    fn near(&self, rank: usize) -> Vec<usize> {
        (0..self.players.len()).filter(|&other| self.players[other].host == self.players[rank].host).collect()
    }

    fn sum(&mut self, operands: impl IntoIterator<Item = (usize, Span)>) -> Vec<u8> {
        let add = |sum: Vec<u8>, next: Vec<u8>| {
            assert_eq!(sum.len(), next.len());
            sum.iter().zip(next).map(|(left, right)| left.wrapping_add(right)).collect()
        };
        operands.into_iter().map(|(rank, span)| self.bytes(rank, span).to_vec()).reduce(add).unwrap()
    }

    fn store(&mut self, rank: usize, into: Span, bytes: &[u8]) {
        assert_ne!(into.area, Area::Input);
        self.bytes(rank, into).copy_from_slice(bytes);
    }

    /// Does what a step does as it starts, and returns what is left. Every flag is taken to be asked for.
    fn start(&mut self, rank: usize, action: Action) -> Action {
        match action {
            Action::Raise { .. } => {}
            Action::Wake { to, bit } => {
                assert_eq!(self.near(rank)[bit], to);
                return Action::Send { to, from: Span::EMPTY };
            }
            Action::Await { from, bit, .. } => {
                assert_eq!(self.near(rank)[bit], rank);
                return Action::Receive { from, into: Span::EMPTY };
            }
            Action::Note { cell, length, is_in_cell } => {
                self.store(rank, cell.slice(0..NOTE), &(2 * length + usize::from(is_in_cell)).to_le_bytes());
            }
            Action::Take { from, cell, into } => {
                let note = usize::from_le_bytes(self.bytes(rank, cell.slice(0..NOTE)).try_into().unwrap());
                assert_eq!(note / 2, into.length);
                let copy = Action::Copy { from: cell.slice(NOTE..NOTE + into.length), into };
                return if note % 2 == 1 { copy } else { Action::Receive { from, into } };
            }
            Action::Mapped(Mapped::Open { input, output, .. }) => self.players[rank].opened = [input, output],
            Action::Mapped(Mapped::Decide { skipped, .. }) if !self.devices_reach_each_other => {
                self.players[rank].next += skipped;
            }
            Action::Mapped(Mapped::Skip(steps)) => self.players[rank].next += steps,
            Action::Mapped(Mapped::Reach { .. } | Mapped::Decide { .. }) => {}
            other => return other,
        }
        NOTHING
    }

    fn end(&mut self, [(source, _, first, heard), (sink, _, second, _)]: [Posted; 2]) {
        let (bytes, into) = match [first, second] {
            [
                Action::Send { from, .. } | Action::Copy { from, .. },
                Action::Receive { into, .. } | Action::Copy { into, .. },
            ] => (self.bytes(source, from).to_vec(), into),
            [Action::Combine { left, right, into }, _] => {
                assert!([left, right].iter().all(|&it| it == into || !it.overlaps(into)));
                (self.sum([(sink, left), (sink, right)]), into)
            }
            [Action::Fold { shown: Shown { first, stride, size, own: rank }, own, into }, _] => {
                let operand = |at| if at == rank { own } else { Span { start: first.start + at * stride, ..first } };
                (self.sum((0..size).map(|at| (sink, operand(at)))), into)
            }
            // The ranks of a host share one device.
            [Action::Mapped(Mapped::Reduce { start, length, to }), _] if self.players[sink].host == sink => {
                let near = self.near(sink);
                let inputs = near.iter().map(|&rank| (rank, self.players[rank].opened[0].slice(start..start + length)));
                let sum = self.sum(Vec::from_iter(inputs));
                let served = to.map_or(&near[..], |to| &near[to..=to]);
                return served.iter().for_each(|&rank| self.store(rank, self.players[rank].opened[1], &sum));
            }
            [Action::Mapped(_), _] => return,
            _ => unreachable!(),
        };
        self.store(sink, into, &bytes);
        self.players[sink].heard |= heard;
    }

    pub fn play(&mut self, random: &mut fastrand::Rng) {
        let mut channels: HashMap<(usize, usize), [VecDeque<Posted>; 2]> = HashMap::new();
        let (mut ready, mut woken) = (Vec::new(), Vec::from_iter(0..self.players.len()));
        loop {
            for rank in woken.drain(..) {
                while let player = &mut self.players[rank]
                    && let Some(step) = player.schedule.steps.get(player.next).filter(|it| it.after & player.busy == 0)
                {
                    let (index, action, heard) = (player.next, step.action, player.heard);
                    let is_on_device = player.schedule.call.is_on_device;
                    player.next += 1;
                    let posted = (rank, index, self.start(rank, action), heard);
                    match posted.2 {
                        Action::Send { to, .. } | Action::Receive { from: to, .. } => {
                            let side = usize::from(matches!(posted.2, Action::Receive { .. }));
                            let queues = channels.entry([(rank, to), (to, rank)][side]).or_default();
                            queues[side].push_back(posted);
                            if queues.iter().all(|queue| !queue.is_empty()) {
                                ready.push(queues.each_mut().map(|queue| queue.pop_front().unwrap()));
                            }
                        }
                        _ if is_on_device => ready.push([posted; 2]),
                        _ => {
                            self.end([posted; 2]);
                            continue;
                        }
                    }
                    self.players[rank].busy |= 1 << (index % WINDOW);
                }
            }
            if ready.is_empty() {
                break;
            }
            let both = ready.swap_remove(random.usize(..ready.len()));
            self.end(both);
            for (rank, step, ..) in both {
                self.players[rank].busy &= !(1 << (step % WINDOW));
                woken.push(rank);
            }
        }
        for (&host, halves) in &self.segments {
            assert!(halves.iter().all(|half| half.len() <= half_of_segment(self.near(host).len())));
        }
    }
}
