//! Large messages, which both sides copy straight from the sender's memory to the receiver's.

mod backlog;
mod process;
mod slot;
mod spans;
mod windows;
mod work;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use laneway_local::system::{decode, mix};
use laneway_plugin_api::{Code, Error, Events, Key, Result, Span, Token};
use rustix::io::Errno;
pub use slot::Slots;
pub use work::Copying;

use self::backlog::Backlog;
use self::process::Process;
use self::slot::{Cut, Failure, Place, Role, SLOTS, Slot};
use self::spans::Spans;
use self::windows::Windows;
use crate::memory::{Pages, Shared};
use crate::peer::Peer;
use crate::region::Regions;
use crate::segment::{Notices, Segment};

/// The most spans in an offer or a fetch.
pub const MAX_LIST: usize = 1024;

/// How many slots get their memory together.
const SLOTS_AT_ONCE: usize = 64;

/// An offer or a fetch that is under way.
struct Transfer {
    /// Taken when the completion is reported. A failed offer stays until the receiver has left its slot.
    token: Option<Token>,
    role: Role,
    slot: u16,
    serial: u64,
    cut: Cut,
    local: Spans,
    /// This side's memory is one of its allocations.
    is_mappable: bool,
    /// Known from the first claim on.
    remote: Option<Spans>,
}

/// The slots that each role works in.
struct Tables([Shared<Slots>; 2]);

impl Tables {
    fn slot(&self, role: Role, index: u16) -> &Slot {
        &self.0[role as usize][usize::from(index) % SLOTS]
    }

    fn of(&self, transfer: &Transfer) -> &Slot {
        self.slot(transfer.role, transfer.slot)
    }
}

/// A link's offers and fetches.
pub struct Transfers {
    /// Those that have started, oldest first.
    pending: Vec<Transfer>,
    backlog: Backlog,
    tables: Tables,
    /// The slots that this side may offer in, among the first `backed`, which alone take memory.
    free: Vec<u16>,
    backed: usize,
    pages: Pages,
    last_serial: u64,
    /// `last_serial` when the slots were last checked for use.
    checked_at: u64,
    /// There is something to do even if the peer changes nothing.
    unfinished: bool,
    /// This side has changed a slot, and not yet told the peer.
    changed: bool,
    /// The peer's count of changes, and when it was seen to rise.
    seen: (u64, Instant),
    process: Process,
    windows: Windows,
    /// Why each role cannot copy.
    forbidden: [Option<Errno>; 2],
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
}

impl Transfers {
    pub fn new(Segment { ours, theirs }: &Segment) -> Transfers {
        Transfers {
            pending: Vec::new(),
            backlog: Backlog::default(),
            tables: Tables([theirs.slots(), ours.slots()]),
            free: Vec::new(),
            backed: 0,
            pages: ours.slot_pages(),
            last_serial: 0,
            checked_at: 0,
            unfinished: false,
            changed: false,
            seen: (0, Instant::now()),
            process: Process::default(),
            windows: Windows::default(),
            forbidden: [None; 2],
            ours: ours.notices(),
            theirs: theirs.notices(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether [`Transfers::advance`] has something to do.
    pub fn is_due(&self) -> bool {
        !self.is_empty() && (self.unfinished || self.theirs.changes.0.load(Relaxed) != self.seen.0)
    }

    /// Whether the peer is copying a piece.
    pub fn is_peer_copying(&self) -> bool {
        self.pending.iter().chain(self.backlog.iter()).any(|transfer| self.is_in_piece(transfer))
    }

    fn is_in_piece(&self, transfer: &Transfer) -> bool {
        let state = self.tables.of(transfer).state();
        state.is_of(transfer.serial) && state.is_copying()
    }

    /// Gives a ticket, or `None` if every slot is taken.
    pub fn offer(&mut self, from: &[Span], regions: &Regions, token: Token) -> Result<Option<Key>> {
        let (local, length) = Spans::new(from)?;
        if self.free.is_empty() && self.backed < SLOTS {
            self.pages.populate_first((self.backed + SLOTS_AT_ONCE) * size_of::<Slot>())?;
            self.free.extend((self.backed..self.backed + SLOTS_AT_ONCE).rev().map(|slot| slot as u16));
            self.backed += SLOTS_AT_ONCE;
        }
        let Some(slot) = self.free.pop() else { return Ok(None) };
        // In a slot's state, a serial number must differ from the zeros of pages that were given back.
        self.last_serial += 2;
        let (role, serial, cut, place) = (Role::Push, self.last_serial | 1, Cut::new(length), local.place(regions));
        self.tables.slot(role, slot).offer(serial, cut, place);
        self.add(token, role, (slot, serial), cut, (local, place));
        let ticket = [slot.into(), serial, stamp(&self.ours, slot.into(), serial)];
        Ok(Key::new(ticket.map(u64::to_le_bytes).as_flattened()))
    }

    fn add(&mut self, token: Token, role: Role, (slot, serial): (u16, u64), cut: Cut, (local, place): (Spans, Place)) {
        let (token, is_mappable) = (Some(token), place.home.is_some());
        self.backlog
            .add(Transfer { token, role, slot, serial, cut, local, is_mappable, remote: None }, &mut self.pending);
    }

    pub fn fetch(&mut self, ticket: &Key, into: &[Span], regions: &Regions, token: Token) -> Result<()> {
        let genuine =
            decode(ticket.as_bytes()).filter(|&[slot, serial, mark]| mark == stamp(&self.theirs, slot, serial));
        let Some([index, serial, _]) = genuine else {
            return Err(Code::Invalid.because("the ticket is damaged, or was not made by this link's peer"));
        };
        let (local, length) = Spans::new(into)?;
        let (role, index) = (Role::Pull, index as u16);
        let slot = self.tables.slot(role, index);
        let gone = || Code::Recalled.because("the offer was recalled, or has ended");
        let (state, offered) = slot.find(serial).ok_or_else(gone)?;
        if state.is_fetched() {
            return Err(Code::Invalid.because("the offer has been fetched before"));
        }
        if let Some(failure) = state.failure() {
            return Err(describe(failure, None));
        }
        if offered != length as u64 && slot.find(serial).is_some() {
            return Err(Code::Invalid.because(format!("an offer of {offered} bytes cannot be fetched into {length}")));
        }
        let place = local.place(regions);
        if !slot.fetch(state, place) {
            return Err(gone());
        }
        if place.home.is_some() {
            // The sender may copy this with no system call, so its silence counts from now.
            self.seen.1 = Instant::now();
        }
        self.add(token, role, (index, serial), Cut::new(length), (local, place));
        (self.unfinished, self.changed) = (true, true);
        Ok(())
    }

    pub fn recall(&mut self, token: Token) {
        self.stop(Failure::Recalled, |transfer| transfer.token == Some(token));
    }

    /// Stops every transfer, for the link is ending.
    pub fn close(&mut self) {
        self.stop(Failure::Closed, |_| true);
    }

    fn stop(&mut self, failure: Failure, chosen: impl Fn(&Transfer) -> bool) {
        for transfer in self.pending.iter().chain(self.backlog.iter()).filter(|transfer| chosen(transfer)) {
            self.tables.of(transfer).fail(transfer.serial, failure);
            (self.unfinished, self.changed) = (true, true);
        }
        self.backlog.sweep_again();
    }

    /// Drops every transfer without a word to the peer.
    pub fn forget(&mut self) {
        self.pending.clear();
        self.backlog = Backlog::default();
    }

    /// Publishes this side's changes to slots, and tells whether there were any.
    pub fn publish(&mut self) -> bool {
        if self.changed {
            let changes = &self.ours.changes.0;
            changes.store(changes.load(Relaxed).wrapping_add(1), Release);
        }
        std::mem::take(&mut self.changed)
    }

    /// Copies some pieces, and reports the transfers that have ended.
    pub fn advance(&mut self, peer: &Peer, copying: &mut Copying, events: &mut Events<'_>) {
        let (changes, now) = (self.theirs.changes.0.load(Acquire), Instant::now());
        if changes != self.seen.0 {
            self.seen = (changes, now);
            self.backlog.sweep_again();
        }
        self.unfinished = false;
        for role in [Role::Pull, Role::Push] {
            self.work(role, peer, copying, now);
        }
        self.report(events);
        let can_push = self.forbidden[Role::Push as usize].is_none();
        self.unfinished |= self.backlog.advance(&self.tables, can_push, &mut self.pending);
    }

    fn report(&mut self, events: &mut Events<'_>) {
        self.pending.retain_mut(|transfer| {
            let slot = self.tables.of(transfer);
            let state = slot.state();
            let Some(outcome) = state.outcome(transfer.serial) else { return true };
            if events.room() == 0 {
                self.unfinished = true;
                return true;
            }
            // What a closing link has stopped ends with that link.
            if let Some(token) = transfer.token.take().filter(|_| outcome != Err(Failure::Closed)) {
                let cause = self.forbidden[transfer.role as usize];
                events.completion(token, outcome.map(|()| 0).map_err(|failure| describe(failure, cause)));
            }
            match transfer.role {
                Role::Push if state.is_awaited() => return true,
                Role::Push => self.free.push(transfer.slot),
                Role::Pull if outcome.is_err() => {
                    slot.leave();
                    self.changed = true;
                }
                Role::Pull => {}
            }
            self.backlog.end(transfer.role);
            false
        });
    }

    /// Gives the slots' memory back if nothing was offered since the last call. Tells whether they still take any.
    pub fn shrink(&mut self) -> bool {
        let idle = std::mem::replace(&mut self.checked_at, self.last_serial) == self.last_serial;
        if idle && self.is_empty() {
            (self.pending, self.backlog, self.free) = Default::default();
            if std::mem::take(&mut self.backed) > 0 {
                self.pages.release();
            }
        }
        self.backed > 0
    }
}

/// Ties a ticket to the side that made it.
fn stamp(sender: &Notices, slot: u64, serial: u64) -> u64 {
    mix(sender.secret.load(Relaxed), [slot, serial])
}

fn describe(failure: Failure, cause: Option<Errno>) -> Error {
    match failure {
        Failure::Recalled => Code::Recalled.because("the transfer was recalled"),
        Failure::Closed => Code::LinkDown.because("the peer has closed the link"),
        Failure::Buffer => Code::RefusedBuffer.because("a buffer is unmapped, protected, or not ordinary memory"),
        Failure::Forbidden => Code::RefusedClasses.because(format!(
            "the receiver cannot read the sender's memory with process_vm_readv{}; that needs dumpable processes in \
             one pid and user namespace, kernel.yama.ptrace_scope=0 or CAP_SYS_PTRACE, and no seccomp rule against \
             it (LANEWAY_MM_CROSS_MEMORY=false stops the attempt)",
            cause.map(|errno| format!(": {errno}")).unwrap_or_default()
        )),
    }
}
