//! A link's offers and fetches, from posting to completion.

mod buffers;
mod copying;

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use laneway_cuda::{Driver, nap};
use laneway_plugin_api::{Armed, Code, Error, Events, Key, Result, Span, Token};

use self::buffers::Buffer;
use self::copying::Crew;
use crate::board::{Board, SLOTS};
use crate::exports::{Exports, Imports};
use crate::mail::{Message, Outbox};
use crate::sheets::Sheets;
use crate::slot::{Failure, Phase, Role, Slot};

/// What the peer is to this side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// Another worker of this process, whose addresses are valid here.
    SameProcess,
    /// Another process. One of the two is elected to do the copying on a GPU that they share.
    OtherProcess { this_side_is_elected: bool },
}

/// This side's part in one offer.
struct Transfer {
    token: Token,
    role: Role,
    slot: u8,
    serial: u32,
    buffer: Buffer,
    /// Since when it has been ready for a peer that is not copying.
    waiting_since: Option<Instant>,
    /// Why this side has failed it.
    cause: Option<Error>,
}

impl Transfer {
    fn new(token: Token, role: Role, (slot, serial): (u8, u32), buffer: Buffer) -> Transfer {
        Transfer { token, role, slot, serial, buffer, waiting_since: None, cause: None }
    }

    fn slot<'b>(&self, board: &'b Board) -> &'b Slot {
        let half = if self.role == Role::Sender { board.ours() } else { board.theirs() };
        &half.slots[usize::from(self.slot)]
    }

    /// Tells the sender where its offer goes.
    fn accept(&self, board: &Board) -> Result<()> {
        let (slot, wanted) = (self.slot(board), self.buffer.length);
        // The length is read between two looks at the phase, so it is this offer's.
        let (before, offered, after) = (slot.phase(self.serial), slot.length(), slot.phase(self.serial));
        let is_on_offer = [before, after] == [Phase::Offered; 2];
        if is_on_offer && offered != wanted {
            return Err(Code::Invalid.because(format!("an offer of {offered} bytes cannot be fetched into {wanted}")));
        }
        if !is_on_offer || !slot.fetch(self.serial, self.buffer.place) {
            return Err(Code::Recalled.because("the offer was recalled, or has ended"));
        }
        Ok(())
    }

    /// Its phase, which is done once its batch has ended.
    fn phase(&self, board: &Board) -> Phase {
        let slot = self.slot(board);
        let phase = slot.phase(self.serial);
        let Phase::Copying(by, batch) = phase else { return phase };
        let copier = if by == self.role { board.ours() } else { board.theirs() };
        // Every batch holds a slot until this side has seen its end, so the numbers cannot wrap in between.
        let has_ended = (copier.finished.load(SeqCst) as u16).wrapping_sub(batch) < 1 << 15;
        // A batch that has failed leaves its number to the next, but marks its transfers first.
        if has_ended && slot.is(self.serial, phase) { Phase::Done } else { phase }
    }

    fn outcome(&self, board: &Board) -> Option<Result<u64>> {
        let failure = match self.phase(board) {
            Phase::Offered | Phase::Fetched | Phase::Copying(..) => return None,
            Phase::Done => return Some(Ok(0)),
            Phase::Vacant => Failure::Recalled,
            Phase::Failed(failure) => failure,
        };
        let cause = self.cause.as_ref().map_or("the peer's driver failed", Error::text);
        Some(Err(match failure {
            Failure::Recalled => Code::Recalled.because("the transfer was recalled"),
            Failure::Closed => Code::LinkDown.because("the link has been closed"),
            Failure::Buffer => Code::RefusedBuffer.because(format!("the buffer cannot be mapped or copied: {cause}")),
            Failure::Gpus => Code::RefusedClasses.because(format!("the two GPUs have no peer access: {cause}")),
        }))
    }
}

pub struct Transfers {
    /// Dropped first: that waits for its copies, which write to the board.
    crew: Crew,
    pub board: Board,
    sheets: Sheets,
    pub exports: Exports,
    pub imports: Imports,
    driver: Driver,
    relation: Relation,
    pending: Vec<Transfer>,
    /// Which of this side's slots are among the pending, and the one that was taken last.
    is_taken: [bool; SLOTS],
    last_taken: u8,
    /// Since when offers have found no slot.
    full_since: Option<Instant>,
}

impl Transfers {
    pub fn new(driver: Driver, (board, file): (Board, OwnedFd), relation: Relation) -> Transfers {
        let (crew, imports, pending, last_taken, full_since) = Default::default();
        let (exports, is_taken) = (Exports::new(driver), [false; SLOTS]);
        let sheets = Sheets::new(file, board.has_connected);
        Transfers { crew, board, sheets, exports, imports, driver, relation, pending, is_taken, last_taken, full_since }
    }

    /// Gives a ticket, or `None` if every slot is taken.
    pub fn offer(&mut self, from: &[Span], token: Token, outbox: &mut Outbox) -> Result<Option<Key>> {
        let is_free =
            |&slot: &u8| !self.is_taken[usize::from(slot)] && self.board.ours().slots[usize::from(slot)].is_released();
        let Some(slot) = (0..=u8::MAX).map(|step| self.last_taken.wrapping_add(step)).find(is_free) else {
            self.full_since.get_or_insert_with(Instant::now);
            return Ok(None);
        };
        let buffer = self.describe(from, outbox)?;
        let serial = self.board.ours().slots[usize::from(slot)].offer(buffer.place, buffer.length);
        (self.is_taken[usize::from(slot)], self.last_taken, self.full_since) = (true, slot, None);
        self.pending.push(Transfer::new(token, Role::Sender, (slot, serial), buffer));
        let [a, b, c, d] = serial.to_le_bytes();
        Ok(Key::new(&[slot, a, b, c, d]))
    }

    pub fn fetch(&mut self, ticket: &Key, into: &[Span], token: Token, outbox: &mut Outbox) -> Result<()> {
        let Ok([slot, serial @ ..]) = <[u8; 5]>::try_from(ticket.as_bytes()) else {
            return Err(Code::Invalid.because("the ticket is damaged"));
        };
        let serial = u32::from_le_bytes(serial);
        let transfer = Transfer::new(token, Role::Receiver, (slot, serial), self.describe(into, outbox)?);
        transfer.accept(&self.board).inspect_err(|_| transfer.buffer.release(&mut self.sheets))?;
        self.pending.push(transfer);
        let is_asleep = &self.board.theirs().is_asleep;
        if is_asleep.load(SeqCst) != 0 && is_asleep.swap(0, SeqCst) != 0 && outbox.is_empty() {
            outbox.push_back(Message::Wake);
        }
        Ok(())
    }

    pub fn recall(&mut self, token: Token) {
        for transfer in self.pending.iter().filter(|transfer| transfer.token == token) {
            transfer.slot(&self.board).stop(transfer.serial, Failure::Recalled);
        }
    }

    /// Stops all that is not being copied, for the link is ending.
    pub fn close(&mut self) {
        self.pending.iter().for_each(|it| it.slot(&self.board).stop(it.serial, Failure::Closed));
    }

    /// Whether either side's GPU is copying a transfer.
    pub fn is_copying(&self) -> bool {
        self.pending.iter().any(|transfer| matches!(transfer.phase(&self.board), Phase::Copying(..)))
    }

    /// Whether this side's GPU may still be copying.
    pub fn has_batch(&self) -> bool {
        self.crew.is_busy()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && !self.has_batch()
    }

    /// Starts the copies that fall to this side, and reports the transfers that have ended.
    pub fn advance(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.end_batch(thorough);
        self.start_batch();
        self.pending.retain(|transfer| {
            let Some(outcome) = (events.room() > 0).then(|| transfer.outcome(&self.board)).flatten() else {
                return true;
            };
            events.completion(transfer.token, outcome);
            transfer.buffer.release(&mut self.sheets);
            match transfer.role {
                Role::Sender => self.is_taken[usize::from(transfer.slot)] = false,
                Role::Receiver => transfer.slot(&self.board).release(transfer.serial),
            }
            false
        });
    }

    /// A GPU wakes nobody, so a side sleeps only briefly from the fetch of a transfer to its end.
    pub fn arm(&mut self) -> Armed {
        if self.pending.iter().any(|transfer| transfer.role == Role::Sender) {
            // Either the phases below show a fetch, or that fetch sees this.
            self.board.ours().is_asleep.store(1, SeqCst);
        }
        self.end_batch(false);
        self.start_batch();
        let mut since = self.full_since.into_iter().chain(self.crew.busy_since()).max();
        for transfer in &mut self.pending {
            match transfer.phase(&self.board) {
                Phase::Offered => {}
                Phase::Fetched | Phase::Copying(..) => {
                    since = since.max(Some(*transfer.waiting_since.get_or_insert_with(Instant::now)));
                }
                Phase::Vacant | Phase::Done | Phase::Failed(_) => return Armed::Busy,
            }
        }
        Armed::Asleep(since.map(nap))
    }
}
