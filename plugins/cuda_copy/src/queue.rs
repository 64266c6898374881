//! The copies of one GPU in one direction, gathered into batches.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Instant;

use laneway_cuda::{Copier, Event, Gpu};
use laneway_plugin_api::{Events, Piece, Reduction, Result, Token};

use crate::domain::MAX_LIST;

/// A copy this long starts at once and ends alone, so that the next hop of its pipeline need not wait for others.
const LONG: u64 = 256 << 10;

/// Operations that end together.
pub struct Batch {
    /// The event to wait for, or why there is none.
    end: Result<Event>,
    tokens: Vec<Token>,
    pub started: Instant,
}

impl Batch {
    pub fn new(end: Result<Event>, tokens: Vec<Token>) -> Batch {
        Batch { end, tokens, started: Instant::now() }
    }

    fn outcome(&self) -> Option<Result<u64>> {
        match self.end.as_ref().map_err(Clone::clone).and_then(Event::has_happened) {
            Ok(has_happened) => has_happened.then_some(Ok(0)),
            Err(error) => Some(Err(error)),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome().is_some()
    }

    /// Reports its operations if it has ended, and says whether all have been reported.
    pub fn report(&mut self, events: &mut Events<'_>) -> bool {
        if let Some(outcome) = self.outcome() {
            let fitting = self.tokens.len().min(events.room());
            self.tokens.drain(..fitting).for_each(|token| events.completion(token, outcome.clone()));
        }
        self.tokens.is_empty()
    }
}

/// Each direction has a stream of its own, since the bus carries both at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToDevice,
    ToHost,
    /// From device to device, and reductions.
    Within,
}

pub struct Queue {
    copier: Copier,
    direction: Direction,
    /// Short copies that a kernel can make, which the next poll starts together.
    gathered: Vec<Piece>,
    tokens: Vec<Token>,
    running: VecDeque<Batch>,
}

impl Queue {
    pub fn new(gpu: &'static Gpu, direction: Direction) -> Result<Queue> {
        let (gathered, tokens, running) = Default::default();
        Ok(Queue { copier: Copier::new(gpu)?, direction, gathered, tokens, running })
    }

    pub fn serves(&self, gpu: u32, direction: Direction) -> bool {
        self.copier.gpu().ordinal() == gpu && self.direction == direction
    }

    /// # Safety
    /// The memory stays valid until the operation is reported or the queue is dropped, and this GPU's kernels reach
    /// all of it if `may_gather`.
    pub unsafe fn push(&mut self, pieces: &[Piece], may_gather: bool, token: Token) {
        let length = pieces.iter().map(|piece| piece.length).fold(0, u64::saturating_add);
        if !may_gather || length >= LONG {
            // SAFETY: the caller vouches for the memory.
            let end = unsafe { self.copier.copy(pieces, may_gather) };
            return self.running.push_back(Batch::new(end, vec![token]));
        }
        self.gathered.extend_from_slice(pieces);
        self.tokens.push(token);
        if self.gathered.len() >= MAX_LIST {
            self.start_gathered();
        }
    }

    /// # Safety
    /// As for [`Copier::reduce`].
    pub unsafe fn reduce(&mut self, work: &[Reduction], token: Token) {
        // SAFETY: the caller vouches for the work.
        self.running.push_back(Batch::new(unsafe { self.copier.reduce(work) }, vec![token]));
    }

    pub fn start_gathered(&mut self) {
        if !self.tokens.is_empty() {
            // SAFETY: `push` was promised that the memory is valid, and that kernels reach it.
            let end = unsafe { self.copier.copy(&self.gathered, true) };
            self.running.push_back(Batch::new(end, take(&mut self.tokens)));
            self.gathered.clear();
        }
    }

    pub fn poll(&mut self, events: &mut Events<'_>) {
        self.start_gathered();
        while self.running.front_mut().is_some_and(|batch| batch.report(events)) {
            self.running.pop_front();
        }
    }

    /// The batch that ends next.
    pub fn oldest(&self) -> Option<&Batch> {
        self.running.front()
    }
}
