//! Going round a rail that has stopped carrying pieces, long before its plugin would call it cut.
//!
//! A silent rail proves nothing while its sender computes, or waits for a device. So the receiver asks over the control
//! lane, and counts only the rounds in which the sender answers that it has handed its pieces to the rail.

use laneway_plugin_api::Operation;

use super::{Transfers, fetch_piece, send_piece};
use crate::clock::{self, MILLISECOND, Time};
use crate::event::Timer;
use crate::key::{EndpointKey, LinkKey};
use crate::planner::End;
use crate::wire::Control;

const ROUND: Time = 100 * MILLISECOND;
/// A rail is given up after so many such rounds in a row.
const ROUNDS: u64 = 10;
/// On a slow network it gets as long as this many pieces take on the control lane.
const PIECES: u64 = 16;

/// A receiver's watch on a link.
#[derive(Default)]
pub(super) struct Watchdog {
    is_on: bool,
    /// A piece has come in this round.
    has_moved: bool,
    /// How much of a piece had come in the last round in which none came whole.
    landed: Option<usize>,
    silent_rounds: u64,
    /// How long the last piece took.
    latest: Time,
}

impl Watchdog {
    pub fn note(&mut self, took: Time) {
        (self.has_moved, self.latest) = (true, took);
    }
}

impl Transfers {
    /// A piece has been asked for that comes in a packet, on a link other than the control lane's.
    pub(super) fn watch_rail(&mut self, link: LinkKey, now: Time) {
        // To end an adapter's link would lose the puts on it, which its plugin may yet deliver after an outage.
        if self.endpoints.transport.port_of(link).model.on_host(Operation::PUT).is_some() {
            return;
        }
        if let Some(watchdog) = self.watchdogs.entry(link).map(|it| it.or_default()).filter(|it| !it.is_on) {
            (watchdog.is_on, watchdog.has_moved, watchdog.silent_rounds) = (true, false, 0);
            self.events.set_timer(Timer::Rail(link), Some(now + ROUND));
        }
    }

    /// A round has ended.
    pub fn on_rail_timer(&mut self, key: LinkKey) {
        let Some((link, watchdog)) = self.endpoints.transport.get(key).zip(self.watchdogs.get_mut(key)) else { return };
        let is_due = |step| matches!(step, fetch_piece::Step::Wanted | fetch_piece::Step::Landing);
        watchdog.is_on = self.fetch_pieces.of(key).into_iter().any(|piece| is_due(self.fetch_pieces[piece].step));
        if !watchdog.is_on {
            return;
        }
        if std::mem::take(&mut watchdog.has_moved) {
            watchdog.silent_rounds = 0;
            self.events.set_timer(Timer::Rail(key), Some(clock::now() + ROUND));
        } else {
            let (endpoint, link) = (link.endpoint, link.name);
            self.endpoints.send_control(endpoint, &Control::Missing { link });
        }
    }

    pub fn on_missing(&mut self, endpoint: EndpointKey, link: u32) {
        let pieces = self.endpoints.link_named(endpoint, link, End::Sender).map(|key| self.send_pieces.of(key));
        let is_sent = |piece| self.send_pieces[piece].step == send_piece::Step::InPacket;
        // While the rail sits on one, the others may lack the staging memory that it holds.
        let has_sent = pieces.is_none_or(|pieces| pieces.is_empty() || pieces.into_iter().any(is_sent));
        self.endpoints.send_control(endpoint, &Control::Sent { link, has_sent });
    }

    pub fn on_sent(&mut self, endpoint: EndpointKey, link: u32, has_sent: bool) {
        let Some(key) = self.endpoints.link_named(endpoint, link, End::Receiver).filter(|_| link != 0) else { return };
        let usual = self.watchdogs.get(self.endpoints[endpoint].inbound).map_or(0, |control| control.latest);
        let Some(watchdog) = self.watchdogs.get_mut(key).filter(|it| it.is_on) else { return };
        let landed = self.endpoints.transport.landed(key);
        let is_silent = std::mem::replace(&mut watchdog.landed, landed) == landed && !watchdog.has_moved;
        watchdog.silent_rounds = if has_sent && is_silent { watchdog.silent_rounds + 1 } else { 0 };
        if watchdog.silent_rounds < ROUNDS.max(PIECES * usual / ROUND) {
            self.events.set_timer(Timer::Rail(key), Some(clock::now() + ROUND));
        } else {
            self.endpoints
                .transport
                .abort(key, "what is sent on it does not arrive; check its cable, and each MTU on its way");
        }
    }
}
