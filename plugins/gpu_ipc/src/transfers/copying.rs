//! Which side copies a transfer, and this side's batches.
//!
//! A side has one batch under way on a link at a time. Whatever gets ready meanwhile goes into the next, in one launch.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use laneway_gpu::{Copier, Driver, Flag, Gpu, Path, TABLE, find_or_make};
use laneway_plugin_api::{Code, Error, Result};

use super::batch::Batch;
use super::{Relation, Transfer, Transfers};
use crate::segment::Segment;
use crate::slot::{Failure, Phase, Role};

/// How long a transfer waits for the side whose turn it is. That may only be posting a burst, and stepping in costs a
/// shared GPU two switches between processes, of 150 µs each.
const PATIENCE: Duration = Duration::from_micros(500);

/// This side's means of copying, made on first use. The copiers come first, since dropping them ends the batch.
#[derive(Default)]
pub(super) struct Launcher {
    copiers: Vec<Copier>,
    /// The copier that has the batch, if that is under way.
    running: Option<usize>,
    batch: Batch,
    flag: Option<Flag>,
    /// The number of the last batch that was started. Only that one can be under way.
    number: u16,
}

impl Launcher {
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    fn launch(&mut self, driver: Driver, segment: &Segment, number: u16) -> Result<()> {
        let copier = self.batch.launch.take().map(|(gpu, path)| {
            let path = if path == Path::Unmapped { driver.path_to_peers(gpu, &self.batch.pieces) } else { path };
            self.copy(gpu, path, segment, number)
        });
        self.batch.pieces.clear();
        match copier {
            Some(Ok(copier)) => (self.running, self.number) = (Some(copier), number),
            _ => self.rest(),
        }
        copier.transpose().map(drop)
    }

    /// Starts the batch's pieces, and says on which copier.
    fn copy(&mut self, gpu: &'static Gpu, path: Path, segment: &Segment, number: u16) -> Result<usize> {
        let copier = find_or_make(&mut self.copiers, |it| it.gpu().ordinal() == gpu.ordinal(), || Copier::new(gpu))?;
        let flag = match &mut self.flag {
            Some(flag) => flag,
            // SAFETY: the launcher is dropped before the segment, of whose mapping it pins nothing else.
            none => none.insert(unsafe { Flag::new(gpu, &segment.ours().finished) }?),
        };
        // SAFETY: the last batch has ended, and left a lower number in the flag. Neither side takes back a buffer that
        // is being copied, and the batch holds the mappings.
        unsafe { self.copiers[copier].start(&mut self.batch.pieces, path, Some((flag, number.into()))) }?;
        Ok(copier)
    }

    fn rest(&mut self) {
        self.running = None;
        self.batch.mappings.clear();
    }
}

impl Transfer {
    fn is_fetched(&self, segment: &Segment) -> bool {
        self.slot(segment).is(self.serial, Phase::Fetched)
    }

    /// On one GPU, copies by two processes make it switch between them, so one side issues all. Otherwise the
    /// receiver copies, unless it has asked for writes.
    pub(super) fn has_turn(&self, remote_gpu: u32, relation: Relation, segment: &Segment) -> bool {
        match (relation, remote_gpu == self.buffer.place.gpu, self.role) {
            (Relation::OtherProcess { this_side_is_elected }, true, _) => this_side_is_elected,
            (Relation::SameProcess, true, role) => role == Role::Receiver,
            (_, false, Role::Receiver) => segment.ours().wants_writes.load(SeqCst) == 0,
            (_, false, Role::Sender) => segment.theirs().wants_writes.load(SeqCst) != 0,
        }
    }

    /// Fails it if this side has claimed it for the batch `number`, which is not under way.
    #[cold]
    fn fail(&mut self, segment: &Segment, number: u16, cause: &Error) {
        let failure = if cause.code() == Code::RefusedClasses { Failure::Gpus } else { Failure::Buffer };
        if self.slot(segment).change(self.serial, Phase::Copying(self.role, number), Phase::Failed(failure)) {
            self.cause = Some(Box::new(cause.clone()));
            segment.note_stop();
        }
    }
}

impl Transfers {
    /// Advances this side's batch, and lets it go if it has ended or failed.
    pub fn end_batch(&mut self, thorough: bool) {
        let Some(copier) = self.launcher.running else { return };
        match self.launcher.copiers[copier].advance(thorough) {
            Ok(false) => return,
            Ok(true) => {}
            // The GPU writes no more after a fault, so both sides see the same number.
            Err(_) if self.segment.ours().finished.load(SeqCst) == self.launcher.number.into() => {}
            Err(fault) => self.fail_batch(self.launcher.number, &fault),
        }
        self.launcher.rest();
    }

    fn fail_batch(&mut self, number: u16, cause: &Error) {
        self.pending.iter_mut().for_each(|transfer| transfer.fail(&self.segment, number, cause));
    }

    /// Whether the peer has left a transfer of its turn waiting for too long, and is copying nothing.
    pub(super) fn peer_is_overdue(&mut self) -> bool {
        let segment = &self.segment;
        let is_the_peers = |it: &Transfer| matches!(it.phase(segment), Phase::Copying(by, _) if by != it.role);
        let waits = |it: &&Transfer| {
            it.is_fetched(segment) && !it.has_turn(it.slot(segment).place(it.role.other()).gpu, self.relation, segment)
        };
        let oldest = if self.pending.iter().any(is_the_peers) { None } else { self.pending.iter().find(waits) };
        let known =
            |token| self.waiting.filter(|&(other, _)| other == token).unwrap_or_else(|| (token, Instant::now()));
        self.waiting = oldest.map(|transfer| known(transfer.token));
        self.waiting.is_some_and(|(_, since)| since.elapsed() >= PATIENCE)
    }

    /// Claims and starts what is ready, and is this side's turn unless it `steps_in`.
    pub(super) fn start_batch(&mut self, steps_in: bool) {
        let (number, batch) = (self.launcher.number.wrapping_add(1), &mut self.launcher.batch);
        let (segment, imports) = (&self.segment, (self.relation != Relation::SameProcess).then_some(&self.imports));
        for transfer in self.pending.iter_mut().filter(|transfer| transfer.is_fetched(segment)) {
            let (buffer, role, slot) = (&transfer.buffer, transfer.role, transfer.slot(segment));
            let remote = slot.place(role.other());
            let path = match imports {
                _ if remote.gpu == buffer.place.gpu => Path::WithinGpu,
                // Mapping gives a GPU's kernels access to another's memory. Within a process, the launch finds out.
                Some(_) => Path::Mapped,
                None => Path::Unmapped,
            };
            let is_claimed = (steps_in || transfer.has_turn(remote.gpu, self.relation, segment))
                && batch.launch.is_none_or(|it| it.0.ordinal() == buffer.gpu.ordinal() && it.1 == path)
                && imports.is_none_or(|imports| imports.knows(remote.layout, &batch.mappings))
                && slot.change(transfer.serial, Phase::Fetched, Phase::Copying(role, number));
            if !is_claimed {
                continue;
            }
            match batch.add((buffer, role), remote, &mut self.lists, imports) {
                Ok(()) => batch.launch = Some((buffer.gpu, path)),
                Err(cause) => transfer.fail(segment, number, &cause),
            }
            if batch.pieces.len() > TABLE / 2 {
                break;
            }
        }
        if let Err(cause) = self.launcher.launch(self.driver, segment, number) {
            self.fail_batch(number, &cause);
        }
    }
}
