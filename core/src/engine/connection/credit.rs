//! Flow control: the cap on what a worker holds for its user.
//!
//! An eager message costs its sender credit. The receiver grants credit out of its cap, less what it holds and what it
//! has granted already. A sender without credit asks for more; if the receiver is full, it announces its messages.
//! Asking widens a sender's window; once half the cap is granted, the receiver narrows the wide ones again.

use slotmap::Key;

use super::Connection;
use crate::engine::{ConnectionKey, Engine};
use crate::wire::{Control, Violation};

/// What holding a message costs beyond its bytes.
const OVERHEAD: u64 = 160;
/// How many of the longest eager payloads the widest window holds.
const EAGER_PER_WINDOW: u64 = 8;
/// How many notifications of puts may be held beyond the cap. They need no credit, so nothing else holds them back.
const SPARE_NOTIFICATIONS: u64 = 1 << 16;

#[inline]
pub(in crate::engine) fn cost_of(bytes: usize) -> u64 {
    bytes as u64 + OVERHEAD
}

/// The sender's side.
#[derive(Default)]
pub(super) struct Credit {
    left: u64,
    has_asked: bool,
    receiver_is_full: bool,
}

impl Credit {
    pub fn of(left: u64) -> Credit {
        Credit { left, ..Credit::default() }
    }

    #[inline]
    pub fn covers(&self, cost: u64) -> bool {
        cost <= self.left
    }

    #[inline]
    pub fn spend(&mut self, cost: u64) {
        self.left -= cost;
    }
}

/// The receiver's side.
#[derive(Default)]
pub(in crate::engine) struct Allowance {
    /// The credit that the sender has, with what is on its way in either direction.
    left: u64,
    /// Below this, more is granted.
    low: u64,
    /// How much the sender should have.
    window: u64,
    /// The part of the worker's `granted` that is this connection's: at least `left`.
    booked: u64,
    pub(super) at_first: u64,
    /// The sender was told that this side is full.
    is_starved: bool,
    /// How many messages had come at the last narrowing.
    seen: u64,
}

impl Allowance {
    #[inline]
    pub fn left(&self) -> u64 {
        self.left
    }
}

/// The worker's side.
pub(in crate::engine) struct Room {
    cap: u64,
    held: u64,
    granted: u64,
    starved: Vec<ConnectionKey>,
    /// A window could not be widened.
    is_short: bool,
}

impl Room {
    pub fn new(cap: u64) -> Room {
        Room { cap, held: 0, granted: 0, starved: Vec::new(), is_short: false }
    }

    /// The longest eager payload.
    pub fn eager_limit(&self) -> u64 {
        self.widest_window() / EAGER_PER_WINDOW
    }

    fn widest_window(&self) -> u64 {
        self.cap / 32
    }

    fn narrowest_window(&self) -> u64 {
        self.cap >> 15
    }

    fn first_window(&self) -> u64 {
        if self.granted < self.cap / 4 { self.cap >> 10 } else { self.narrowest_window() }
    }

    fn free(&self) -> u64 {
        self.cap.saturating_sub(self.held + self.granted)
    }

    pub fn has_room_for_notification(&self) -> bool {
        self.held < self.cap.saturating_add(SPARE_NOTIFICATIONS * OVERHEAD)
    }

    pub(super) fn admit(&mut self) -> Allowance {
        let mut allowance = Allowance { window: self.first_window(), ..Allowance::default() };
        allowance.at_first = self.top_up(&mut allowance, 0);
        allowance
    }

    pub(super) fn dismiss(&mut self, allowance: &mut Allowance) {
        self.granted -= std::mem::take(allowance).booked;
    }

    /// Raises an allowance to its window, or to `needed` if that is more, and returns the rise.
    fn top_up(&mut self, allowance: &mut Allowance, needed: u64) -> u64 {
        self.granted -= allowance.booked - allowance.left;
        let rise = allowance.window.max(needed).saturating_sub(allowance.left).min(self.free());
        self.granted += rise;
        allowance.left += rise;
        (allowance.booked, allowance.low) = (allowance.left, allowance.left.min(allowance.window) / 2);
        rise
    }

    #[inline]
    pub fn hold(&mut self, cost: u64) {
        self.held += cost;
    }

    #[inline]
    pub fn release(&mut self, cost: u64) {
        self.held -= cost;
    }
}

impl Connection {
    /// Takes an eager message's cost, and says whether [`Engine::grant`] is due once it is held or consumed.
    pub fn debit(&mut self, bytes: usize) -> Result<bool, Violation> {
        let allowance = &mut self.allowance;
        allowance.left =
            allowance.left.checked_sub(cost_of(bytes)).ok_or(Violation("a message came without credit"))?;
        Ok(allowance.left < allowance.low)
    }

    /// The same for a run of messages that the allowance covered, each with `prefix` bytes that are no payload.
    #[inline(always)]
    pub fn count_run(&mut self, (messages, bytes): (usize, usize), prefix: usize) -> bool {
        self.received.messages += messages as u64;
        self.received.eager_bytes += (bytes - messages * prefix) as u64;
        self.allowance.left -= bytes as u64 + messages as u64 * OVERHEAD;
        self.allowance.left < self.allowance.low
    }
}

impl Engine {
    #[inline(never)]
    pub(in crate::engine) fn grant(&mut self, key: ConnectionKey) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let allowance = &mut connection.allowance;
        let credit = self.room.top_up(allowance, 0);
        if credit > 0 {
            let full = allowance.is_starved;
            self.tell(key, &Control::Grant { credit, full });
        }
    }

    pub(super) fn on_need(&mut self, key: ConnectionKey, cost: u64) {
        let allowance = &mut self.connections[key].allowance;
        if self.room.granted < self.room.cap / 2 {
            allowance.window = allowance.window.max(cost).saturating_mul(4).min(self.room.widest_window());
        } else {
            self.room.is_short = true;
        }
        let credit = self.room.top_up(allowance, cost.min(self.room.widest_window()));
        let full = allowance.left < cost;
        if !std::mem::replace(&mut allowance.is_starved, full) && full {
            self.room.starved.push(key);
        }
        self.tell(key, &Control::Grant { credit, full });
    }

    /// Once there is room again, lets the senders that were turned to announcing go back. Returns how many.
    pub(in crate::engine) fn feed_the_starved(&mut self) -> usize {
        if self.room.starved.is_empty() || self.room.free() <= self.room.cap / 8 {
            return 0;
        }
        let starved = std::mem::take(&mut self.room.starved);
        for &key in &starved {
            if let Some(connection) = self.connections.get_mut(key).filter(|it| it.allowance.is_starved) {
                connection.allowance.is_starved = false;
                let credit = self.room.top_up(&mut connection.allowance, 0);
                self.tell(key, &Control::Grant { credit, full: false });
            }
        }
        starved.len()
    }

    /// If credit is short, halves the windows in use and takes back what idle senders have.
    pub(in crate::engine) fn narrow_windows(&mut self) {
        if !std::mem::take(&mut self.room.is_short) {
            return;
        }
        let (narrowest, mut idle) = (self.room.narrowest_window(), Vec::new());
        for (key, Connection { allowance, received, control, .. }) in &mut self.connections {
            if allowance.window > narrowest && !control.is_null() {
                let is_idle = std::mem::replace(&mut allowance.seen, received.messages) == received.messages;
                allowance.window = if is_idle { narrowest } else { narrowest.max(allowance.window / 2) };
                idle.extend((allowance.window == narrowest).then_some(key));
            }
        }
        idle.into_iter().for_each(|key| self.tell(key, &Control::Reclaim(narrowest)));
    }

    pub(super) fn on_reclaim(&mut self, key: ConnectionKey, keep: u64) {
        let credit = &mut self.connections[key].credit;
        let spare = credit.left.saturating_sub(keep);
        credit.left -= spare;
        self.tell(key, &Control::Return(spare));
    }

    pub(super) fn on_return(&mut self, key: ConnectionKey, credit: u64) -> Result<(), Violation> {
        let allowance = &mut self.connections[key].allowance;
        allowance.left =
            allowance.left.checked_sub(credit).ok_or(Violation("credit was returned that was never granted"))?;
        self.grant(key);
        Ok(())
    }

    pub(super) fn on_grant(&mut self, key: ConnectionKey, credit: u64, full: bool) {
        let connection = &mut self.connections[key];
        connection.credit =
            Credit { left: connection.credit.left.saturating_add(credit), has_asked: false, receiver_is_full: full };
        if connection.has_queue() {
            self.wake_link(self.connections[key].control);
        }
    }

    /// For a message that the credit does not cover: asks for more and says to wait, or says to announce it.
    pub(super) fn must_wait_for_credit(&mut self, key: ConnectionKey, cost: u64) -> bool {
        let Connection { credit, peer, .. } = &mut self.connections[key];
        let widest_window = peer.side.as_ref().map_or(0, |side| side.eager_limit.saturating_mul(EAGER_PER_WINDOW));
        if credit.receiver_is_full || cost > widest_window {
            return false;
        }
        if !std::mem::replace(&mut credit.has_asked, true) {
            self.tell(key, &Control::Need(cost));
        }
        true
    }
}
