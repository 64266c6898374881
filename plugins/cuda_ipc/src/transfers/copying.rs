//! Which side copies a transfer, and this side's batches.
//!
//! A side has one batch under way on a link at a time. Whatever gets ready meanwhile goes into the next, in one launch.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use laneway_cuda::{Copier, Flag, Gpu, Import};
use laneway_plugin_api::{Code, Error, Piece, Result};

use super::{Relation, Transfer, Transfers};
use crate::board::Board;
use crate::slot::{Failure, Phase, Place, Role};

/// How long a transfer waits for the side whose turn it is. That may only be posting a burst, and stepping in costs a
/// shared GPU two switches between processes, of 150 µs each.
const PATIENCE: Duration = Duration::from_micros(500);

/// This side's means of copying, made on first use. The copiers come first, since dropping them ends the batch.
#[derive(Default)]
pub(super) struct Crew {
    copiers: Vec<Copier>,
    batch: Option<Batch>,
    flag: Option<Flag>,
    /// The number of the last batch that was started. Only that one can be under way, so numbers may wrap.
    number: u16,
}

struct Batch {
    copier: usize,
    started: Instant,
    _mappings: Vec<Arc<Import>>,
}

/// Transfers that have been claimed for one launch.
#[derive(Default)]
struct Claims {
    /// The GPU that copies, and whether its kernels reach the other side's memory.
    launch: Option<(&'static Gpu, bool)>,
    pieces: Vec<Piece>,
    mappings: Vec<Arc<Import>>,
}

impl Crew {
    pub fn is_busy(&self) -> bool {
        self.batch.is_some()
    }

    pub fn busy_since(&self) -> Option<Instant> {
        self.batch.as_ref().map(|batch| batch.started)
    }

    fn launch(&mut self, claims: Claims, board: &Board, number: u16) -> Result<()> {
        let Some((gpu, may_gather)) = claims.launch else { return Ok(()) };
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
        unsafe { self.copiers[copier].copy_and_signal(&claims.pieces, may_gather, flag, number.into()) }?;
        self.batch = Some(Batch { copier, started: Instant::now(), _mappings: claims.mappings });
        self.number = number;
        Ok(())
    }
}

impl Transfer {
    /// On one GPU, copies by two processes make it switch between them, so one side issues all. Otherwise the
    /// receiver copies. The other side steps in if that one is not polling.
    fn falls_to_this_side(&mut self, remote: &Place, relation: Relation, peer_is_copying: bool) -> bool {
        let has_turn = match relation {
            Relation::OtherProcess { this_side_is_elected } if remote.gpu == self.place.gpu => this_side_is_elected,
            _ => self.role == Role::Receiver,
        };
        if peer_is_copying {
            self.waiting_since = None;
        }
        has_turn || (!peer_is_copying && self.waiting_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE)
    }

    fn piece(&self, remote: u64) -> Piece {
        let local = self.place.address;
        let (source, destination) = if self.role == Role::Sender { (local, remote) } else { (remote, local) };
        Piece { source, destination, length: self.length, registration: 0 }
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
        if self.board.ours().finished.load(SeqCst) == self.crew.number.into() {
            // Its transfers must be marked done before the next batch changes the number.
            self.pending.iter().for_each(|transfer| _ = transfer.phase(&self.board));
            self.crew.batch = None;
        } else if thorough && let Err(fault) = self.crew.copiers[batch.copier].check() {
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
        let (number, mut claims) = (self.crew.number.wrapping_add(1), Claims::default());
        let (board, is_mapped) = (&self.board, self.relation != Relation::SameProcess);
        let peer_is_copying = self.is_copying();
        for transfer in self.pending.iter_mut().filter(|transfer| transfer.phase(board) == Phase::Fetched) {
            let slot = transfer.slot(board);
            let remote = slot.place(transfer.role.other());
            // Mapping gives a GPU's kernels access to another's memory. Within a process, only the caller may.
            let may_gather = is_mapped || remote.gpu == transfer.place.gpu;
            let is_claimed = transfer.falls_to_this_side(&remote, self.relation, peer_is_copying)
                && claims.launch.is_none_or(|it| it.0.ordinal() == transfer.gpu.ordinal() && it.1 == may_gather)
                && (!is_mapped || self.imports.knows(&remote))
                && slot.change(transfer.serial, Phase::Fetched, Phase::Copying(transfer.role, number));
            if !is_claimed {
                continue;
            }
            let address = match is_mapped.then(|| self.imports.map(&remote, transfer.length, transfer.gpu)) {
                None => remote.address,
                Some(Ok((address, mapping))) => {
                    claims.mappings.push(mapping);
                    address
                }
                Some(Err(cause)) => {
                    transfer.fail(board, number, &cause);
                    continue;
                }
            };
            claims.pieces.push(transfer.piece(address));
            claims.launch = Some((transfer.gpu, may_gather));
        }
        if let Err(cause) = self.crew.launch(claims, board, number) {
            self.fail_batch(number, &cause);
        }
    }
}
