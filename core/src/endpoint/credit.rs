//! Flow control: the cap on what a worker holds for its user.
//!
//! A message costs its sender credit: for its header, and for its payload if that is eager. The receiver grants credit
//! out of its cap, less what it holds and what it has granted already. A sender without credit asks for more. Asking
//! widens a sender's window; once half the cap is granted, the receiver narrows the wide ones again.
//!
//! A receiver that is full says so, and its senders then send every message by rendezvous. It grants credit for those
//! headers out of a reserve beyond the cap, so that a receive can still match a message that others precede.

use std::rc::Rc;

use slotmap::Key;

use super::{Endpoint, Endpoints};
use crate::cold;
use crate::key::{EndpointId, EndpointKey};
use crate::limits::bound;
use crate::message::{OVERHEAD, Store, cost_of};
use crate::wire::{Control, Header, MAX_HEADER, Violation};

/// How many of the longest eager payloads the widest window holds.
const EAGER_PER_WINDOW: u64 = 8;
/// What may be held beyond the cap of RTS packets, and of notifications of puts.
const RESERVE: u64 = (1 << 16) * OVERHEAD;
/// How many RTS packets a grant out of the reserve is for.
const RTS_PER_GRANT: u64 = 64;
/// A peer with fewer of them waiting draws on a second reserve, so that no other can lock it out.
const FEW_RTS: usize = 4;

/// The sender's side, apart from the credit that it has left.
#[derive(Default)]
pub(super) struct Credit {
    pub has_asked: bool,
    pub receiver_is_full: bool,
    pub receiver_is_behind: bool,
}

/// The receiver's side.
#[derive(Default)]
pub(super) struct Window {
    /// The credit that the sender has, with what is on its way in either direction.
    left: u64,
    /// Below this, more is granted.
    low: u64,
    /// How much the sender should have.
    size: u64,
    /// The part of the worker's `granted` that is this endpoint's: at least `left`.
    booked: u64,
    at_first: u64,
    /// The sender was told that this side is full.
    is_blocked: bool,
    /// The sender was told that this side is behind.
    is_behind: bool,
    /// It is among the worker's blocked senders.
    is_listed: bool,
    /// The cost of the RTS that the sender waits to send, if even the reserve had no room for it.
    awaited: u32,
    /// How many messages had come at the last narrowing.
    seen: u64,
}

/// The worker's side.
pub(super) struct Budget {
    cap: u64,
    granted: u64,
    store: Rc<Store>,
    blocked: Vec<EndpointKey>,
    running_low: Option<EndpointKey>,
    /// A window could not be widened.
    is_short: bool,
    /// The cap only sizes the windows, and holds no sender up.
    is_soft: bool,
}

impl Budget {
    pub fn held(&self) -> u64 {
        self.store.held()
    }

    pub fn new(cap: u64, store: Rc<Store>) -> Budget {
        Budget { cap, granted: 0, store, blocked: Vec::new(), running_low: None, is_short: false, is_soft: false }
    }

    /// The longest eager payload.
    #[inline]
    pub fn eager_limit(&self) -> u64 {
        self.widest_window() / EAGER_PER_WINDOW
    }

    fn widest_window(&self) -> u64 {
        self.cap / 32
    }

    /// The widest that a window may get now. Senders that compute keep their credit, so each takes only a part of what is
    /// left.
    fn share_for(&self, window: &Window) -> u64 {
        let left = (self.cap - self.cap / 4).saturating_sub(self.granted - window.booked);
        if self.is_soft { self.widest_window() } else { self.widest_window().min(left / 24) }
    }

    fn narrowest_window(&self) -> u64 {
        self.cap >> 15
    }

    fn free(&self) -> u64 {
        if self.is_soft { u64::MAX } else { self.cap.saturating_sub(self.store.held().saturating_add(self.granted)) }
    }

    /// Whether the user has left so much unreceived that long messages had better wait at their senders.
    fn is_behind(&self) -> bool {
        self.store.held() > self.cap / 64
    }

    fn holds_less_than(&self, beyond_cap: u64) -> bool {
        self.is_soft || self.store.held() < self.cap.saturating_add(beyond_cap)
    }

    pub fn admit(&mut self) -> Window {
        let size = if self.is_soft || self.granted < self.cap / 4 { self.cap >> 10 } else { self.narrowest_window() };
        let mut window = Window { size, ..Window::default() };
        window.at_first = self.top_up(&mut window, 0);
        window
    }

    pub fn dismiss(&mut self, window: &mut Window) {
        self.granted -= std::mem::take(window).booked;
    }

    /// Fills a window, or raises it to `needed` if that is more, and returns the rise.
    fn top_up(&mut self, window: &mut Window, needed: u64) -> u64 {
        self.granted -= window.booked - window.left;
        window.booked = window.left;
        let rise = window.size.max(needed).saturating_sub(window.left).min(self.free());
        self.raise(window, rise)
    }

    fn raise(&mut self, window: &mut Window, rise: u64) -> u64 {
        self.granted += rise;
        window.left += rise;
        (window.booked, window.low) = (window.booked + rise, window.left.min(window.size) / 2);
        rise
    }

    /// Covers the RTS that a sender awaits out of the reserve, if that has room. Returns the rise.
    fn draw_on_reserve(&mut self, Endpoint { window, activity, .. }: &mut Endpoint) -> u64 {
        if window.left >= window.awaited.into() {
            window.awaited = 0;
        }
        let reserves = if activity.remote_sends < FEW_RTS { 2 } else { 1 };
        if window.awaited == 0 || !self.holds_less_than(reserves * bound(RESERVE)) {
            return 0;
        }
        let wanted = u64::from(std::mem::take(&mut window.awaited)).max(RTS_PER_GRANT * OVERHEAD);
        self.raise(window, wanted - window.left)
    }
}

impl Endpoint {
    /// The credit that its peer starts with.
    pub fn first_credit(&self) -> u64 {
        self.window.at_first
    }

    /// Whether a message of this cost may be eager once it has the credit.
    pub(super) fn may_be_eager(&self, cost: u64) -> bool {
        let widest_window = self.peer.side.as_ref().map_or(0, |side| side.eager_limit.saturating_mul(EAGER_PER_WINDOW));
        !self.credit.receiver_is_full && cost <= self.outbound.credit.get().max(widest_window)
    }
}

impl Endpoints {
    /// Counts a message that has come, and takes its credit. The header's prefix is the part that is the user's.
    ///
    /// # Safety
    /// The endpoint must exist, as one does while a link is its inbound one.
    #[inline(always)]
    pub unsafe fn admit(
        &mut self,
        key: EndpointKey,
        header: Header,
        needs_credit: bool,
    ) -> Result<&EndpointId, Violation> {
        // SAFETY: the caller vouches for it.
        let endpoint = unsafe { self.all.get_unchecked_mut(key) };
        if !needs_credit && header.payload as u64 > self.budget.eager_limit() {
            return Err(Violation("an eager message is longer than the limit"));
        } else if needs_credit {
            let (window, cost) = (&mut endpoint.window, cost_of(header.prefix + header.payload));
            window.left = window.left.checked_sub(cost).ok_or(Violation("a message came without credit"))?;
            if window.left < window.low {
                cold();
                self.budget.running_low = Some(endpoint.id.key);
                self.events.set_due(true);
            }
        }
        endpoint.received.count(header.payload);
        Ok(&endpoint.id)
    }

    /// Has the worker hold whatever it is sent, and warn once that passes the cap.
    pub fn soften_cap(&mut self) {
        self.budget.is_soft = true;
    }

    /// How much more the worker may hold.
    pub fn free_room(&self) -> u64 {
        self.budget.free()
    }

    /// Whether less is held than the cap and this many reserves.
    pub fn is_within_cap(&self, reserves: u64) -> bool {
        self.budget.holds_less_than(reserves * RESERVE)
    }

    /// Tops up the sender of the last message if it is running low, now that this is held or consumed.
    #[inline]
    pub fn grant_if_low(&mut self) {
        if let Some(key) = self.budget.running_low.take() {
            self.grant(key);
        }
    }

    fn grant(&mut self, key: EndpointKey) {
        if let Some(credit @ 1..) = self.all.get_mut(key).map(|endpoint| self.budget.top_up(&mut endpoint.window, 0)) {
            self.send_grant(key, credit);
        }
    }

    fn send_grant(&mut self, key: EndpointKey, credit: u64) {
        self.all[key].window.is_behind = self.budget.is_behind();
        let Window { is_blocked: full, is_behind: behind, awaited, .. } = self.all[key].window;
        self.send_control(key, &Control::Grant { credit, full, behind, more_follows: awaited > 0 });
    }

    /// An RTS has come. Those take so little credit that its sender would hear late that this side has caught up.
    #[inline]
    pub fn grant_if_caught_up(&mut self, key: EndpointKey) {
        if self.all[key].window.is_behind && !self.budget.is_behind() {
            self.send_grant(key, 0);
        }
    }

    /// Says whether there is credit for a message that costs `whole`, and otherwise asks. Its RTS would cost `header`.
    pub(super) fn has_credit(&mut self, key: EndpointKey, whole: u64, header: u64) -> bool {
        let Endpoint { credit, outbound, .. } = &mut self.all[key];
        let has_credit = whole <= outbound.credit.get();
        if !has_credit && !std::mem::replace(&mut credit.has_asked, true) {
            self.send_control(key, &Control::Need { whole, header: header as u32 });
        }
        has_credit
    }

    pub fn on_need(&mut self, key: EndpointKey, whole: u64, header: u32) -> Result<(), Violation> {
        if u64::from(header) > cost_of(MAX_HEADER) {
            return Err(Violation("credit was asked for a header that is too long"));
        }
        let (endpoint, budget) = (&mut self.all[key], &mut self.budget);
        let window = &mut endpoint.window;
        window.size = window.size.max(window.size.max(whole).saturating_mul(4).min(budget.share_for(window)));
        budget.is_short |= !budget.is_soft && budget.granted >= budget.cap / 2;
        let credit = budget.top_up(window, whole.min(budget.widest_window()).max(header.into()));
        (window.is_blocked, window.awaited) = (window.left < whole, header);
        if window.is_blocked && !std::mem::replace(&mut window.is_listed, true) {
            budget.blocked.push(key);
        }
        let credit = credit + budget.draw_on_reserve(endpoint);
        self.send_grant(key, credit);
        Ok(())
    }

    /// Lets senders go on for whom there is room again, in the cap or in the reserve. Returns how many.
    pub fn unblock_senders(&mut self) -> usize {
        let Budget { cap, is_soft, .. } = self.budget;
        if is_soft && self.budget.store.held() > cap {
            let what = format!("this process holds over {} MiB of messages that it has not received", cap >> 20);
            let advice = "it goes on taking them; the setting `unexpected_limit` holds their senders up instead";
            self.context.0.warn_once(&what, &advice);
        }
        let (mut blocked, mut granted) = (std::mem::take(&mut self.budget.blocked), 0);
        let has_room = self.budget.free() > cap / 8;
        blocked.retain(|&key| {
            let Some(endpoint) = self.all.get_mut(key) else { return false };
            let window = &mut endpoint.window;
            if !window.is_blocked {
                window.is_listed = false;
                return false;
            }
            let credit = if has_room {
                (window.is_blocked, window.is_listed, window.awaited) = (false, false, 0);
                self.budget.top_up(window, 0)
            } else {
                self.budget.draw_on_reserve(endpoint)
            };
            if has_room || credit > 0 {
                granted += 1;
                self.send_grant(key, credit);
            }
            !has_room
        });
        self.budget.blocked = blocked;
        granted
    }

    /// If credit is short, halves the windows in use and takes back what idle senders have.
    pub fn narrow_windows(&mut self) {
        if !std::mem::take(&mut self.budget.is_short) {
            return;
        }
        let narrowest = self.budget.narrowest_window();
        for Endpoint { window, received, control, .. } in self.all.values_mut() {
            if window.size > narrowest && !control.is_null() {
                let is_idle = std::mem::replace(&mut window.seen, received.messages.get()) == received.messages.get();
                window.size = if is_idle { narrowest } else { narrowest.max(window.size / 2) };
                if window.size == narrowest {
                    self.transport.send(*control, crate::transport::Packet::control(&Control::Reclaim(narrowest)));
                }
            }
        }
    }

    pub fn on_reclaim(&mut self, key: EndpointKey, keep: u64) {
        let credit = &self.all[key].outbound.credit;
        let spare = credit.replace(credit.get().min(keep)).saturating_sub(keep);
        self.send_control(key, &Control::Return(spare));
    }

    pub fn on_return(&mut self, key: EndpointKey, credit: u64) -> Result<(), Violation> {
        let window = &mut self.all[key].window;
        window.left = window.left.checked_sub(credit).ok_or(Violation("credit was returned that was never granted"))?;
        self.grant(key);
        Ok(())
    }

    pub fn on_grant(&mut self, key: EndpointKey, credit: u64, full: bool, behind: bool, more_follows: bool) {
        let endpoint = &mut self.all[key];
        let was_full = endpoint.credit.receiver_is_full;
        endpoint.outbound.credit.update(|left| left.saturating_add(credit));
        endpoint.credit = Credit { has_asked: more_follows, receiver_is_full: full, receiver_is_behind: behind };
        if endpoint.has_queue() || full != was_full {
            self.wake(key);
        }
        if full && !was_full {
            let peer = self.peer_name(key);
            let advice =
                format!("they end only as {peer} receives; have it receive sooner, or raise its `unexpected_limit`");
            self.context.0.warn_once("a peer that is full of unreceived messages holds sends up", &advice);
        }
    }
}
