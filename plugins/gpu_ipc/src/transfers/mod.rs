//! A link's offers and fetches, from posting to completion.

mod batch;
mod buffers;
mod copying;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use laneway_gpu::{Driver, Gpu, nap};
use laneway_plugin_api::{Armed, Code, Error, Events, Result, Span, Token};

use self::buffers::Buffer;
use self::copying::Launcher;
use crate::exports::Exports;
use crate::imports::Imports;
use crate::lists::Lists;
use crate::message::{Message, Outbox};
use crate::segment::{Endings, SLOTS, Segment};
use crate::slot::{Failure, Phase, Role, Slot};

/// A side looks this seldom for transfers that the peer has left waiting, unless its poll is thorough.
const POLLS_PER_ROUND: u8 = 64;
const MAX_PAIRS: usize = 256;

/// An offer's slot and serial number. A `Key` is 128 bytes to copy, so only the port makes one of it.
pub type Ticket = [u8; 5];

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
    /// Why this side has failed it.
    cause: Option<Box<Error>>,
}

impl Transfer {
    fn new(token: Token, role: Role, (slot, serial): (u8, u32), buffer: Buffer) -> Transfer {
        Transfer { token, role, slot, serial, buffer, cause: None }
    }

    fn slot<'b>(&self, segment: &'b Segment) -> &'b Slot {
        let half = if self.role == Role::Sender { segment.ours() } else { segment.theirs() };
        &half.slots[usize::from(self.slot)]
    }

    /// Tells the sender where its offer goes.
    fn accept(&self, segment: &Segment) -> Result<()> {
        let (slot, wanted) = (self.slot(segment), self.buffer.length);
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
    #[inline]
    fn phase(&self, segment: &Segment) -> Phase {
        let slot = self.slot(segment);
        let phase = slot.phase(self.serial);
        let Phase::Copying(by, batch) = phase else { return phase };
        let copier = if by == self.role { segment.ours() } else { segment.theirs() };
        // Every batch holds a slot until this side has seen its end, so the numbers cannot wrap in between.
        let has_ended = (copier.finished.load(SeqCst) as u16).wrapping_sub(batch) < 1 << 15;
        // A batch that has failed leaves its number to the next, but marks its transfers first.
        if has_ended && slot.is(self.serial, phase) { Phase::Done } else { phase }
    }

    #[cold]
    fn error(&self, failure: Failure) -> Error {
        let cause = self.cause.as_deref().map_or("the peer's driver failed", Error::text);
        match failure {
            Failure::Recalled => Code::Recalled.because("the transfer was recalled"),
            Failure::Closed => Code::LinkDown.because("the link has been closed"),
            Failure::Buffer => Code::RefusedBuffer.because(format!("the buffer cannot be mapped or copied: {cause}")),
            Failure::Gpus => Code::RefusedClasses.because(format!("the two GPUs have no peer access: {cause}")),
        }
    }
}

pub struct Transfers {
    /// Dropped first: that waits for its copies, which write to the segment.
    launcher: Launcher,
    pub segment: Segment,
    lists: Lists,
    pub exports: Exports,
    pub imports: Imports,
    driver: Driver,
    relation: Relation,
    /// The ids of the GPUs on this side and the other whose link has been looked at.
    pairs: Vec<[u32; 2]>,
    pending: Vec<Transfer>,
    /// Which of this side's slots are among the pending, and the one that was taken last.
    is_taken: [bool; SLOTS],
    last_taken: u8,
    /// The segment's count when all that had ended was reported.
    reported: Option<Endings>,
    /// Whether any of the pending may fall to this side, which then looks at them in every poll.
    may_have_turn: bool,
    polls: u8,
    /// The oldest transfer that is ready for a peer that is not copying, and since when.
    waiting: Option<(Token, Instant)>,
    /// An offer has found no slot, and none has since.
    is_full: bool,
    /// When this side first slept since a transfer began or ended.
    asleep_since: Option<Instant>,
}

impl Transfers {
    pub fn new(driver: Driver, segment: Segment, relation: Relation) -> Transfers {
        Transfers {
            launcher: Launcher::default(),
            lists: Lists::new(segment.file.clone(), segment.has_connected),
            segment,
            exports: Exports::new(driver),
            imports: Imports::new(driver),
            driver,
            relation,
            pairs: Vec::new(),
            pending: Vec::new(),
            is_taken: [false; SLOTS],
            last_taken: 0,
            reported: None,
            may_have_turn: false,
            polls: 0,
            waiting: None,
            is_full: false,
            asleep_since: None,
        }
    }

    /// Gives a ticket, or `None` if every slot is taken.
    pub fn offer(&mut self, from: &[Span], token: Token, outbox: &mut Outbox) -> Result<Option<Ticket>> {
        let is_free = |&slot: &u8| {
            !self.is_taken[usize::from(slot)] && self.segment.ours().slots[usize::from(slot)].is_released()
        };
        let Some(slot) = (0..=u8::MAX).map(|step| self.last_taken.wrapping_add(step)).find(is_free) else {
            self.is_full = true;
            return Ok(None);
        };
        let buffer = self.describe(from, outbox)?;
        let serial = self.segment.ours().slots[usize::from(slot)].offer(buffer.place, buffer.length);
        (self.is_taken[usize::from(slot)], self.last_taken, self.is_full) = (true, slot, false);
        // Until it is fetched, the other GPU may turn out to be this one.
        self.add(Transfer::new(token, Role::Sender, (slot, serial), buffer), None);
        let [a, b, c, d] = serial.to_le_bytes();
        Ok(Some([slot, a, b, c, d]))
    }

    pub fn fetch(&mut self, ticket: Ticket, into: &[Span], token: Token, outbox: &mut Outbox) -> Result<()> {
        let [slot, serial @ ..] = ticket;
        let serial = u32::from_le_bytes(serial);
        let transfer = Transfer::new(token, Role::Receiver, (slot, serial), self.describe(into, outbox)?);
        transfer.accept(&self.segment).inspect_err(|_| transfer.buffer.release(&mut self.lists))?;
        let remote_gpu = transfer.slot(&self.segment).place(Role::Sender).gpu;
        if remote_gpu != transfer.buffer.place.gpu {
            self.choose_direction(transfer.buffer.gpu, remote_gpu);
        }
        self.add(transfer, Some(remote_gpu));
        let is_asleep = &self.segment.theirs().is_asleep;
        if is_asleep.load(SeqCst) != 0 && is_asleep.swap(0, SeqCst) != 0 && outbox.is_empty() {
            outbox.push_back(Message::Wake);
        }
        Ok(())
    }

    /// Asks the peer to write if reading from its GPU would be slow.
    fn choose_direction(&mut self, gpu: &Gpu, remote_gpu: u32) {
        if !self.pairs.contains(&[gpu.id(), remote_gpu]) && self.pairs.len() < MAX_PAIRS {
            self.pairs.push([gpu.id(), remote_gpu]);
            self.segment.ours().wants_writes.fetch_or(self.driver.is_pcie_only(gpu, remote_gpu).into(), SeqCst);
        }
    }

    #[inline]
    fn add(&mut self, transfer: Transfer, remote_gpu: Option<u32>) {
        let has_turn = transfer.has_turn(remote_gpu.unwrap_or(transfer.buffer.place.gpu), self.relation, &self.segment);
        (self.may_have_turn, self.asleep_since) = (has_turn || (self.may_have_turn && !self.pending.is_empty()), None);
        self.pending.push(transfer);
    }

    pub fn recall(&mut self, token: Token) {
        for transfer in self.pending.iter().filter(|transfer| transfer.token == token) {
            transfer.slot(&self.segment).stop(transfer.serial, Failure::Recalled);
        }
        self.segment.note_stop();
    }

    /// Stops all that is not being copied, for the link is ending.
    pub fn close(&mut self) {
        self.pending.iter().for_each(|it| it.slot(&self.segment).stop(it.serial, Failure::Closed));
        self.segment.note_stop();
    }

    /// Whether either side's GPU is copying a transfer.
    pub fn is_copying(&self) -> bool {
        self.pending.iter().any(|transfer| matches!(transfer.phase(&self.segment), Phase::Copying(..)))
    }

    /// Whether this side's GPU may still be copying.
    pub fn has_batch(&self) -> bool {
        self.launcher.is_busy()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && !self.has_batch()
    }

    /// Starts the copies that fall to this side, and reports the transfers that have ended.
    pub fn advance(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.polls = (self.polls + 1) % POLLS_PER_ROUND;
        self.end_batch(thorough);
        self.start_what_is_due(thorough || self.polls == 0);
        // A peer may die between ending a transfer and counting that.
        let endings = Some(self.segment.endings());
        if thorough || endings != self.reported {
            self.report(events);
            self.reported = endings.filter(|_| events.room() > 0);
        }
    }

    fn start_what_is_due(&mut self, may_step_in: bool) {
        if !self.launcher.is_busy() {
            let steps_in = may_step_in && self.peer_is_overdue();
            if steps_in || self.may_have_turn || self.segment.theirs().wants_writes.load(SeqCst) != 0 {
                self.start_batch(steps_in);
            }
        }
    }

    fn report(&mut self, events: &mut Events<'_>) {
        self.pending.retain(|transfer| {
            match transfer.phase(&self.segment) {
                Phase::Offered | Phase::Fetched | Phase::Copying(..) => return true,
                _ if events.room() == 0 => return true,
                Phase::Done => events.completion(transfer.token, Ok(0)),
                Phase::Vacant => events.completion(transfer.token, Err(transfer.error(Failure::Recalled))),
                Phase::Failed(failure) => events.completion(transfer.token, Err(transfer.error(failure))),
            }
            transfer.buffer.release(&mut self.lists);
            match transfer.role {
                Role::Sender => self.is_taken[usize::from(transfer.slot)] = false,
                Role::Receiver => transfer.slot(&self.segment).release(transfer.serial),
            }
            (self.waiting, self.asleep_since) = (self.waiting.filter(|&(token, _)| token != transfer.token), None);
            false
        });
    }

    /// A GPU wakes nobody, so a side sleeps only briefly from the fetch of a transfer to its end.
    pub fn arm(&mut self) -> Armed {
        if self.pending.iter().any(|transfer| transfer.role == Role::Sender) {
            // Either the phases below show a fetch, or that fetch sees this.
            self.segment.ours().is_asleep.store(1, SeqCst);
        }
        self.end_batch(false);
        self.start_what_is_due(true);
        let mut must_look = self.is_full || self.launcher.is_busy();
        for transfer in &self.pending {
            match transfer.phase(&self.segment) {
                Phase::Offered => {}
                Phase::Fetched | Phase::Copying(..) => must_look = true,
                Phase::Vacant | Phase::Done | Phase::Failed(_) => return Armed::Busy,
            }
        }
        self.asleep_since = must_look.then(|| self.asleep_since.unwrap_or_else(Instant::now));
        Armed::Asleep(self.asleep_since.map(nap))
    }
}
