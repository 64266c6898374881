//! The copies of one GPU in one direction, gathered into batches.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Instant;

use laneway_gpu::{Copier, Gpu, Path};
use laneway_plugin_api::{Events, Piece, Result, Token};

use crate::batch::Batch;
use crate::domain::MAX_LIST;

/// A copy this long ends alone, so that the next hop of its pipeline need not wait for others.
const LONG: u64 = 256 << 10;
/// How many batches may be under way at once. On a GPU that processes share, one that is held back waits a whole turn.
const MAX_COPIERS: usize = 8;

/// Each direction has streams of its own, since the bus carries both at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToDevice,
    ToHost,
    BetweenDevices,
}

/// Copies that will start together.
struct Gathered {
    pieces: Vec<Piece>,
    path: Path,
    tokens: Vec<Token>,
    takes_more: bool,
}

/// The operations of one copier's batch.
struct Launched {
    copier: usize,
    tokens: Vec<Token>,
    started: Instant,
}

pub struct Queue {
    /// The first is always there, and also serves the copies that need no kernel.
    copiers: Vec<Copier>,
    direction: Direction,
    gathered: VecDeque<Gathered>,
    launched: VecDeque<Launched>,
    /// What the copy engines have been given, in order.
    on_engines: VecDeque<Batch>,
    ended: VecDeque<Batch>,
}

impl Queue {
    pub fn new(gpu: &'static Gpu, direction: Direction) -> Result<Queue> {
        let (gathered, launched, on_engines, ended) = Default::default();
        Ok(Queue { copiers: vec![Copier::new(gpu)?], direction, gathered, launched, on_engines, ended })
    }

    pub fn serves(&self, gpu: u32, direction: Direction) -> bool {
        self.copiers[0].gpu().ordinal() == gpu && self.direction == direction
    }

    /// # Safety
    /// The memory lies on `path`, and stays valid until the operation is reported or the queue is dropped.
    pub unsafe fn push(&mut self, pieces: &[Piece], path: Path, token: Token) {
        let length = pieces.iter().map(|piece| piece.length).fold(0, u64::saturating_add);
        // Within a GPU, copies take too little time to be worth ending alone.
        let ends_alone = path == Path::Unmapped || (path == Path::Mapped && length >= LONG);
        if ends_alone && !path.wants_kernel(pieces) {
            // SAFETY: the caller vouches for the memory.
            let end = unsafe { self.copiers[0].copy_by_engines(pieces, path) };
            return self.on_engines.push_back(Batch::new(end, vec![token]));
        }
        match self.gathered.back_mut().filter(|last| last.takes_more && last.path == path && !ends_alone) {
            Some(last) => {
                last.pieces.extend_from_slice(pieces);
                last.tokens.push(token);
                last.takes_more = last.pieces.len() < MAX_LIST;
            }
            None => {
                let (pieces, tokens) = (pieces.to_vec(), vec![token]);
                self.gathered.push_back(Gathered { pieces, path, tokens, takes_more: !ends_alone });
            }
        }
        if length >= LONG || self.gathered.back().is_some_and(|last| !last.takes_more) {
            self.advance();
        }
    }

    /// Notes the batches that have ended, and starts what can start.
    pub fn advance(&mut self) {
        while let Some(oldest) = self.launched.front_mut()
            && let outcome @ (Ok(true) | Err(_)) = self.copiers[oldest.copier].advance(false)
        {
            self.ended.push_back(Batch::ended(outcome.map(drop), take(&mut oldest.tokens)));
            self.launched.pop_front();
        }
        while self.launched.len() < MAX_COPIERS
            && let Some(Gathered { mut pieces, path, tokens, .. }) = self.gathered.pop_front()
        {
            if !path.wants_kernel(&pieces) {
                // SAFETY: `push` was promised the memory.
                let end = unsafe { self.copiers[0].copy_by_engines(&pieces, path) };
                self.on_engines.push_back(Batch::new(end, tokens));
                continue;
            }
            let started = self.idle_copier().and_then(|at| {
                // SAFETY: as above, and the copier has no batch.
                unsafe { self.copiers[at].start(&mut pieces, path, None) }.map(|()| at)
            });
            match started {
                Ok(copier) => self.launched.push_back(Launched { copier, tokens, started: Instant::now() }),
                Err(cause) => self.ended.push_back(Batch::ended(Err(cause), tokens)),
            }
        }
    }

    fn idle_copier(&mut self) -> Result<usize> {
        let is_idle = |&at: &usize| self.launched.iter().all(|batch| batch.copier != at);
        let at = (0..self.copiers.len()).find(is_idle).unwrap_or(self.copiers.len());
        if at == self.copiers.len() {
            self.copiers.push(Copier::new(self.copiers[0].gpu())?);
        }
        Ok(at)
    }

    pub fn poll(&mut self, events: &mut Events<'_>) {
        self.advance();
        Batch::report_in_order(&mut self.ended, events);
        Batch::report_in_order(&mut self.on_engines, events);
    }

    /// The batches that are reported next.
    pub fn oldest(&self) -> impl Iterator<Item = &Batch> {
        self.ended.front().into_iter().chain(self.on_engines.front())
    }

    /// When the oldest batch that a copier has was started.
    pub fn launched(&self) -> Option<Instant> {
        self.launched.front().map(|batch| batch.started)
    }
}
