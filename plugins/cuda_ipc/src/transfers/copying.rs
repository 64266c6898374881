//! Which side copies a transfer, and this side's batches.
//!
//! A side has one batch under way on a link at a time. Whatever gets ready meanwhile goes into the next, in one launch.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use laneway_cuda::{Copier, Flag, Gpu, TABLE};
use laneway_plugin_api::{Code, Error, Piece, Result};

use super::{Relation, Transfer, Transfers};
use crate::board::Board;
use crate::exports::Held;
use crate::slot::{Failure, Layout, Phase, Place, Role};

/// How long a transfer waits for the side whose turn it is. That may only be posting a burst, and stepping in costs a
/// shared GPU two switches between processes, of 150 µs each.
const PATIENCE: Duration = Duration::from_micros(500);

/// This side's means of copying, made on first use. The copiers come first, since dropping them ends the batch.
#[derive(Default)]
pub(super) struct Crew {
    copiers: Vec<Copier>,
    batch: Option<Batch>,
    flag: Option<Flag>,
    /// Empty between launches, and kept for its room.
    claims: Claims,
    /// The number of the last batch that was started. Only that one can be under way.
    number: u16,
}

struct Batch {
    copier: usize,
    started: Instant,
    _mappings: Vec<Held>,
}

/// Transfers that have been claimed for one launch.
#[derive(Default)]
struct Claims {
    /// The GPU that copies, and whether its kernels reach the other side's memory.
    launch: Option<(&'static Gpu, bool)>,
    pieces: Vec<Piece>,
    mappings: Vec<Held>,
}

impl Crew {
    pub fn is_busy(&self) -> bool {
        self.batch.is_some()
    }

    pub fn busy_since(&self) -> Option<Instant> {
        self.batch.as_ref().map(|batch| batch.started)
    }

    fn launch(&mut self, board: &Board, number: u16) -> Result<()> {
        let mappings = std::mem::take(&mut self.claims.mappings);
        let Some((gpu, may_gather)) = self.claims.launch.take() else { return Ok(()) };
        let copier = self.copy(gpu, may_gather, board, number);
        self.claims.pieces.clear();
        (self.batch, self.number) =
            (Some(Batch { copier: copier?, started: Instant::now(), _mappings: mappings }), number);
        Ok(())
    }

    /// Starts the claimed pieces, and says on which copier.
    fn copy(&mut self, gpu: &'static Gpu, may_gather: bool, board: &Board, number: u16) -> Result<usize> {
        let known = self.copiers.iter().position(|copier| copier.gpu().ordinal() == gpu.ordinal());
        let copier = known.unwrap_or(self.copiers.len());
        if known.is_none() {
            self.copiers.push(Copier::new(gpu)?);
        }
        let flag = match &mut self.flag {
            Some(flag) => flag,
            // SAFETY: the crew is dropped before the board, of whose mapping it pins nothing else.
            none => none.insert(unsafe { Flag::new(gpu, &board.ours().finished) }?),
        };
        // SAFETY: neither side takes back a buffer that is being copied, and the batch holds the mappings.
        unsafe { self.copiers[copier].copy_and_signal(&self.claims.pieces, may_gather, flag, number.into()) }?;
        Ok(copier)
    }
}

impl Transfer {
    fn is_fetched(&self, board: &Board) -> bool {
        self.slot(board).is(self.serial, Phase::Fetched)
    }

    /// On one GPU, copies by two processes make it switch between them, so one side issues all. Otherwise the
    /// receiver copies.
    fn has_turn(&self, remote: &Place, relation: Relation) -> bool {
        match relation {
            Relation::OtherProcess { this_side_is_elected } if remote.gpu == self.buffer.place.gpu => {
                this_side_is_elected
            }
            _ => self.role == Role::Receiver,
        }
    }

    /// Whether the peer, whose turn it is, has left it waiting for too long. `idle_at` is now, if the peer is idle.
    fn is_overdue(&mut self, idle_at: Option<Instant>) -> bool {
        self.waiting_since = idle_at.map(|now| self.waiting_since.unwrap_or(now));
        idle_at.zip(self.waiting_since).is_some_and(|(now, since)| now - since >= PATIENCE)
    }

    /// Fails it if this side has claimed it for the batch `number`, which is not under way.
    fn fail(&mut self, board: &Board, number: u16, cause: &Error) {
        let failure = if cause.code() == Code::RefusedClasses { Failure::Gpus } else { Failure::Buffer };
        if self.slot(board).change(self.serial, Phase::Copying(self.role, number), Phase::Failed(failure)) {
            self.cause = Some(cause.clone());
        }
    }
}

impl Transfers {
    /// Lets this side's batch go if it has ended, or if a `thorough` look finds that its GPU has faulted.
    pub fn end_batch(&mut self, thorough: bool) {
        let Some(batch) = &self.crew.batch else { return };
        let fault = thorough.then(|| self.crew.copiers[batch.copier].check().err()).flatten();
        // A GPU that has faulted writes no more, so both sides see the same number.
        if self.board.ours().finished.load(SeqCst) == self.crew.number.into() {
            self.crew.batch = None;
        } else if let Some(fault) = fault {
            self.fail_batch(self.crew.number, &fault);
            self.crew.batch = None;
        }
    }

    fn fail_batch(&mut self, number: u16, cause: &Error) {
        self.pending.iter_mut().for_each(|transfer| transfer.fail(&self.board, number, cause));
    }

    pub(super) fn start_batch(&mut self) {
        if self.crew.is_busy() {
            return;
        }
        let (number, claims) = (self.crew.number.wrapping_add(1), &mut self.crew.claims);
        let (board, imports) = (&self.board, (self.relation != Relation::SameProcess).then_some(&self.imports));
        let mut idle_at = None;
        for at in 0..self.pending.len() {
            if claims.pieces.len() > TABLE / 2 || !self.pending[at].is_fetched(board) {
                continue;
            }
            let remote = self.pending[at].slot(board).place(self.pending[at].role.other());
            if !self.pending[at].has_turn(&remote, self.relation) {
                let is_the_peers = |it: &Transfer| matches!(it.phase(board), Phase::Copying(by, _) if by != it.role);
                let now = *idle_at.get_or_insert_with(|| (!self.pending.iter().any(is_the_peers)).then(Instant::now));
                if !self.pending[at].is_overdue(now) {
                    continue;
                }
            }
            let transfer = &mut self.pending[at];
            let (buffer, role) = (&transfer.buffer, transfer.role);
            // Mapping gives a GPU's kernels access to another's memory. Within a process, only the caller may.
            let may_gather = imports.is_some() || remote.gpu == buffer.place.gpu;
            let is_claimed =
                claims.launch.is_none_or(|it| it.0.ordinal() == buffer.gpu.ordinal() && it.1 == may_gather)
                    && imports.is_none_or(|imports| imports.knows(remote.layout))
                    && transfer.slot(board).change(transfer.serial, Phase::Fetched, Phase::Copying(role, number));
            if !is_claimed {
                continue;
            }
            let (before, into) = (claims.pieces.len(), (&mut claims.pieces, &mut claims.mappings));
            let paired = match remote.layout {
                Layout::Run { .. } if buffer.length == 0 => Ok(()),
                Layout::Run { id, address } => buffer.pair(
                    role,
                    &[[id, 0], [address, buffer.length]].map(|it| it.map(AtomicU64::new)),
                    imports,
                    into,
                ),
                Layout::List { sheet, entries, .. } => self
                    .sheets
                    .read(sheet, entries as usize)
                    .and_then(|theirs| buffer.pair(role, theirs, imports, into)),
            };
            match paired {
                Ok(()) => claims.launch = Some((buffer.gpu, may_gather)),
                Err(cause) => {
                    claims.pieces.truncate(before);
                    transfer.fail(board, number, &cause);
                }
            }
        }
        if let Err(cause) = self.crew.launch(board, number) {
            self.fail_batch(number, &cause);
        }
    }
}
