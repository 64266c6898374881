//! Flow control: the cap on what a worker holds for its user.
//!
//! A message costs its sender credit: for its header, and for its payload if that is eager. The receiver grants credit
//! out of its cap, less what it holds and what it has granted already. A sender without credit asks for more. Asking
//! widens a sender's window; once half the cap is granted, the receiver narrows the wide ones again.
//!
//! A receiver that is full says so, and its senders then announce every message. It grants credit for those headers out
//! of a reserve beyond the cap, so that a receive can still match a message that others precede.

use slotmap::Key;

use super::Connection;
use crate::engine::{EndpointKey, Engine};
use crate::limits::bound;
use crate::wire::{Control, MAX_HEADER, Violation};

/// What holding a message costs beyond its bytes.
const OVERHEAD: u64 = 160;
/// How many of the longest eager payloads the widest window holds.
const EAGER_PER_WINDOW: u64 = 8;
/// What may be held beyond the cap of announcements, and of notifications of puts.
const RESERVE: u64 = (1 << 16) * OVERHEAD;
/// How many announcements a grant out of the reserve is for.
const ANNOUNCEMENTS_PER_GRANT: u64 = 64;
/// A peer with fewer announcements waiting draws on a second reserve, so that no other can lock it out.
const FEW_ANNOUNCEMENTS: usize = 4;

#[inline]
pub(in crate::engine) const fn cost_of(bytes: usize) -> u64 {
    bytes as u64 + OVERHEAD
}

/// The sender's side.
#[derive(Default)]
pub(super) struct Credit {
    left: u64,
    has_asked: bool,
    pub receiver_is_full: bool,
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
    /// It is among the worker's starved connections.
    is_listed: bool,
    /// The cost of the announcement that the sender waits to make, if even the reserve had no room for it.
    awaited: u32,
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
    starved: Vec<EndpointKey>,
    /// A window could not be widened.
    is_short: bool,
    /// The cap only sizes the windows, and holds no sender up.
    is_soft: bool,
}

impl Room {
    pub fn new(cap: u64) -> Room {
        Room { cap, held: 0, granted: 0, starved: Vec::new(), is_short: false, is_soft: false }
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

    pub fn free(&self) -> u64 {
        if self.is_soft { u64::MAX } else { self.cap.saturating_sub(self.held + self.granted) }
    }

    /// Whether less is held than the cap and this many reserves.
    pub fn is_within(&self, reserves: u64) -> bool {
        self.has_less_than(reserves * RESERVE)
    }

    fn has_less_than(&self, beyond_cap: u64) -> bool {
        self.is_soft || self.held < self.cap.saturating_add(beyond_cap)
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
        allowance.booked = allowance.left;
        let rise = allowance.window.max(needed).saturating_sub(allowance.left).min(self.free());
        self.raise(allowance, rise)
    }

    fn raise(&mut self, allowance: &mut Allowance, rise: u64) -> u64 {
        self.granted += rise;
        allowance.left += rise;
        (allowance.booked, allowance.low) = (allowance.booked + rise, allowance.left.min(allowance.window) / 2);
        rise
    }

    /// Covers the announcement that a sender awaits out of the reserve, if that has room. Returns the rise.
    fn draw_on_reserve(&mut self, connection: &mut Connection) -> u64 {
        let allowance = &mut connection.allowance;
        if allowance.left >= allowance.awaited.into() {
            allowance.awaited = 0;
        }
        let reserves = if connection.announced.len() < FEW_ANNOUNCEMENTS { 2 } else { 1 };
        if allowance.awaited == 0 || !self.has_less_than(reserves * bound(RESERVE)) {
            return 0;
        }
        let wanted = u64::from(std::mem::take(&mut allowance.awaited)).max(ANNOUNCEMENTS_PER_GRANT * OVERHEAD);
        self.raise(allowance, wanted - allowance.left)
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
    /// Takes a message's cost, and says whether [`Engine::grant`] is due once it is held or consumed.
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
    #[cfg(feature = "simulation")]
    pub fn held(&self) -> u64 {
        self.room.held
    }

    /// Has the worker hold whatever it is sent, and warn once that passes the cap.
    pub fn soften_cap(&mut self) {
        self.room.is_soft = true;
    }

    #[inline(never)]
    pub(in crate::engine) fn grant(&mut self, key: EndpointKey) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let allowance = &mut connection.allowance;
        let credit = self.room.top_up(allowance, 0);
        if credit > 0 {
            self.tell_of_grant(key, credit);
        }
    }

    /// A sender has a message that costs `whole`, or `header` if it is announced.
    pub(super) fn on_need(&mut self, key: EndpointKey, whole: u64, header: u32) -> Result<(), Violation> {
        if u64::from(header) > cost_of(MAX_HEADER) {
            return Err(Violation("credit was asked for a header that is too long"));
        }
        let connection = &mut self.connections[key];
        let allowance = &mut connection.allowance;
        if self.room.granted < self.room.cap / 2 {
            allowance.window = allowance.window.max(whole).saturating_mul(4).min(self.room.widest_window());
        } else {
            self.room.is_short = true;
        }
        let needed = whole.min(self.room.widest_window()).max(header.into());
        let credit = self.room.top_up(allowance, needed);
        let full = allowance.left < whole;
        (allowance.is_starved, allowance.awaited) = (full, header);
        if full && !std::mem::replace(&mut allowance.is_listed, true) {
            self.room.starved.push(key);
        }
        let credit = credit + self.room.draw_on_reserve(connection);
        self.tell_of_grant(key, credit);
        Ok(())
    }

    fn tell_of_grant(&mut self, key: EndpointKey, credit: u64) {
        let Allowance { is_starved, awaited, .. } = self.connections[key].allowance;
        self.tell(key, &Control::Grant { credit, full: is_starved, more_follows: awaited > 0 });
    }

    /// Lets senders go on for whom there is room again, in the cap or in the reserve. Returns how many.
    pub(in crate::engine) fn feed_the_starved(&mut self) -> usize {
        if self.room.is_soft && self.room.held > self.room.cap {
            let what =
                format!("this process holds over {} MiB of messages that it has not received", self.room.cap >> 20);
            self.context.0.warn_once(
                &what,
                &"it goes on taking them; the setting `unexpected_limit` holds their senders up instead",
            );
        }
        let (mut starved, mut fed) = (std::mem::take(&mut self.room.starved), 0);
        let has_room = self.room.free() > self.room.cap / 8;
        starved.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else { return false };
            let allowance = &mut connection.allowance;
            if !allowance.is_starved {
                allowance.is_listed = false;
                return false;
            }
            let credit = if has_room {
                (allowance.is_starved, allowance.is_listed, allowance.awaited) = (false, false, 0);
                self.room.top_up(allowance, 0)
            } else {
                self.room.draw_on_reserve(connection)
            };
            if has_room || credit > 0 {
                fed += 1;
                self.tell_of_grant(key, credit);
            }
            !has_room
        });
        self.room.starved = starved;
        fed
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

    pub(super) fn on_reclaim(&mut self, key: EndpointKey, keep: u64) {
        let credit = &mut self.connections[key].credit;
        let spare = credit.left.saturating_sub(keep);
        credit.left -= spare;
        self.tell(key, &Control::Return(spare));
    }

    pub(super) fn on_return(&mut self, key: EndpointKey, credit: u64) -> Result<(), Violation> {
        let allowance = &mut self.connections[key].allowance;
        allowance.left =
            allowance.left.checked_sub(credit).ok_or(Violation("credit was returned that was never granted"))?;
        self.grant(key);
        Ok(())
    }

    pub(super) fn on_grant(&mut self, key: EndpointKey, credit: u64, full: bool, more_follows: bool) {
        let connection = &mut self.connections[key];
        let left = connection.credit.left.saturating_add(credit);
        let was_full = connection.credit.receiver_is_full;
        connection.credit = Credit { left, has_asked: more_follows, receiver_is_full: full };
        if connection.has_queue() || full != was_full {
            self.wake_link(self.connections[key].control);
        }
        if full && !was_full {
            let advice = "they end only as it receives; have it receive sooner, or raise its `unexpected_limit`";
            self.context.0.warn_once("a peer that is full of unreceived messages holds sends up", &advice);
        }
    }

    /// Asks for credit for a message that costs `whole`, or `header` if it is announced.
    pub(super) fn ask_for_credit(&mut self, key: EndpointKey, whole: u64, header: u64) {
        if !std::mem::replace(&mut self.connections[key].credit.has_asked, true) {
            self.tell(key, &Control::Need { whole, header: header as u32 });
        }
    }

    /// Whether a message of this cost may be eager once it has the credit.
    pub(super) fn may_be_eager(&self, key: EndpointKey, cost: u64) -> bool {
        let Connection { credit, peer, .. } = &self.connections[key];
        let widest_window = peer.side.as_ref().map_or(0, |side| side.eager_limit.saturating_mul(EAGER_PER_WINDOW));
        !credit.receiver_is_full && (credit.covers(cost) || cost <= widest_window)
    }
}
