//! A connection from its start until it opens, or is found hopeless.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use laneway_plugin_api::DeviceFlags;
use slotmap::Key;

use super::race::Verdict;
use super::{Connection, Credit, EndpointId, Phase, Plans};
use crate::address::Contact;
use crate::clock::{self, MILLISECOND, Time};
use crate::engine::link::{self, Link};
use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::event::Timer;
use crate::wire::{Control, Violation};
use crate::{Error, Rejection, Result};

/// The pause before trying again a peer that has said "later".
const PAUSE: Time = 5 * MILLISECOND;
/// How often a link that was dropped before its welcome is opened again.
pub(super) const RETRIES: u8 = 2;

#[derive(Default)]
pub(in crate::engine) struct Attempt {
    /// Before this, no candidate starts while another is pending, or at all after a "later".
    pub(super) next_start: Time,
    paused_until: Time,
    pub(super) first_answer: Option<Time>,
    retries: u8,
    /// A listener's addresses that are still to be tried, the current one first, and why the others failed.
    pub dials: VecDeque<SocketAddr>,
    pub failed_dials: Vec<Rejection>,
    /// The link that came through the listener. It is the control lane of last resort.
    pub dialed: LinkKey,
    pub private_data: Vec<u8>,
    /// The number of the connection that waits at the worker to which a listener has referred this one.
    pub referral: Option<u64>,
    /// The local address to dial from, if the user chose one.
    pub dials_from: Option<SocketAddr>,
    /// This is the worker that a dialler was referred to.
    is_adoption: bool,
}

impl Attempt {
    pub fn dialing(dials: VecDeque<SocketAddr>, dials_from: Option<SocketAddr>, private_data: Vec<u8>) -> Attempt {
        Attempt { dials, dials_from, private_data, ..Attempt::default() }
    }

    /// It waits for a dialler that a listener has referred here.
    pub fn adopting(patience: Duration) -> Attempt {
        Attempt { is_adoption: true, paused_until: clock::after(patience), ..Attempt::default() }
    }

    /// The peer has said "later". A dialler that says so is polling, and gets `patience` to come by itself.
    pub fn pause(&mut self, patience: Duration) {
        self.paused_until = if self.is_adoption { clock::after(patience) } else { clock::now() + PAUSE };
    }
}

impl Connection {
    pub(super) fn awaits_dialler(&self) -> bool {
        matches!(&self.phase, Phase::Connecting(attempt) if attempt.is_adoption)
    }
}

impl Engine {
    pub fn connect(&mut self, contact: &Contact, channel: u32) -> Result<EndpointId> {
        let origin = contact.origin(channel);
        self.resume_with(origin);
        let known = self.by_peer.get(&origin).copied().filter(|&key| self.connections[key].can_be_shared());
        let key = match known {
            Some(key) => key,
            None => {
                let key = self.add_connection(contact.clone(), Some(channel), Attempt::default())?;
                self.connections[key].leads = true;
                self.survey(key);
                key
            }
        };
        self.begin_early(key);
        self.hold_open(key);
        if known.is_some() { Ok(self.connections[key].id) } else { self.begin(key) }
    }

    /// Starts a new connection's attempt, and fails at once if there is nothing to try.
    pub(super) fn begin(&mut self, key: EndpointKey) -> Result<EndpointId> {
        self.advance_attempt(key);
        self.settle();
        let connection = &self.connections[key];
        let Phase::Failed(error) = &connection.phase else { return Ok(connection.id) };
        let error = error.clone();
        self.remove_connection(key);
        Err(error)
    }

    /// A connection that has parted stays while its stream is unread. It goes on when either side connects again.
    pub(super) fn resume_with(&mut self, origin: u64) {
        if let Some(&key) = self.by_peer.get(&origin).filter(|&&key| self.connections[key].closure.has_parted) {
            self.restart(key);
        }
    }

    /// Starts afresh a connection whose links have ended, for the operations that wait on it.
    pub(super) fn restart(&mut self, key: EndpointKey) {
        let number = self.next_serial();
        let connection = &mut self.connections[key];
        self.by_number.remove(&connection.number);
        self.by_number.insert(number, key);
        self.room.dismiss(&mut connection.allowance);
        connection.allowance = self.room.admit();
        (connection.number, connection.peer.number, connection.leads) = (number, None, true);
        (connection.phase, connection.plans, connection.credit) =
            (Phase::Connecting(Box::default()), Plans::default(), Credit::default());
        connection.closure.reset();
        self.survey(key);
        self.advance_attempt(key);
    }

    pub(super) fn attempt(&mut self, key: EndpointKey) -> Option<&mut Attempt> {
        match &mut self.connections.get_mut(key)?.phase {
            Phase::Connecting(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub(in crate::engine) fn advance_attempt(&mut self, key: EndpointKey) {
        let now = clock::now();
        let Some(paused_until) = self.attempt(key).map(|attempt| attempt.paused_until) else { return };
        let connection = &self.connections[key];
        let verdict = if !connection.leads {
            if !connection.links.is_empty() {
                return;
            }
            // The leader has given up. If this side still wants the connection, it leads now.
            if connection.is_wanted() && !connection.is_private {
                return self.restart(key);
            }
            self.check_on_dialler(key, now)
        } else if now < paused_until {
            Verdict::Wait(Some(paused_until))
        } else if connection.peer.contact.worker == 0 {
            if self.dial_next(key) { Verdict::Wait(None) } else { Verdict::Hopeless }
        } else {
            self.race(key, now)
        };
        match verdict {
            Verdict::Start(link) => {
                self.open(key, link);
                self.tell(key, &Control::Start);
            }
            Verdict::Wait(None) => {}
            Verdict::Wait(until) => self.set_attempt_timer(key, until),
            Verdict::Hopeless => {
                let error = self.unreachable(key);
                self.fail(key, error);
            }
        }
    }

    pub(super) fn set_attempt_timer(&mut self, key: EndpointKey, time: Option<Time>) {
        self.events.set_timer(Timer::Wireup(key), time);
    }

    /// A dialler that was referred here has no link yet, so only a link to it can tell one that computes from one that
    /// has died: that link stays up, unanswered, for as long as it lives and does not poll.
    fn check_on_dialler(&mut self, key: EndpointKey, now: Time) -> Verdict {
        if let Some(attempt) = self.attempt(key).filter(|attempt| attempt.is_adoption) {
            if now < attempt.paused_until {
                return Verdict::Wait(Some(attempt.paused_until));
            }

            for lane in self.candidates(key) {
                let is_direct = !self.ports[lane.sender.into()].model.has(DeviceFlags::RELAYED);
                if is_direct && self.open_link(key, lane, false).is_some() {
                    return Verdict::Wait(None);
                }
            }
        }
        self.fail(key, Error::PeerLost("it went away while connecting".into()));
        Verdict::Wait(None)
    }

    /// A candidate's link has ended before the connection opened.
    pub(super) fn on_candidate_lost(
        &mut self,
        key: EndpointKey,
        lost: LinkKey,
        link: &Link,
        was: link::Phase,
        reason: &str,
    ) {
        let connection = &self.connections[key];
        if connection.awaits_dialler() && link.opened_here {
            // It was a check on the dialler, which another lane may still reach.
            if let Some(lane) = link.lane() {
                self.strike_candidate(key, lane, reason, false);
            }
            return self.advance_attempt(key);
        }
        if !self.forget_silent_peer(key) {
            return self.fail(key, Error::PeerLost(format!("it went away while connecting: {reason}").into()));
        }
        if link.is_known || (link.opened_here && was != link::Phase::Opening) {
            self.give_up_setups(key);
        }
        let leads = self.connections[key].leads;
        let Some(attempt) = self.attempt(key) else { return };
        // An acceptor drops a link that stays silent, as one does while this side is not polling.
        let try_again = matches!(was, link::Phase::Greeting | link::Phase::Proving) && attempt.retries < RETRIES;
        attempt.retries += u8::from(try_again);
        if lost == attempt.dialed {
            attempt.dialed = LinkKey::null();
            if let Some(address) = if try_again { None } else { attempt.dials.pop_front() } {
                attempt.failed_dials.push(Rejection::new(address.to_string(), reason));
            }
        } else if let Some(lane) = link.lane().filter(|_| link.opened_here && leads && !try_again) {
            self.strike_candidate(key, lane, reason, true);
        }
        self.advance_attempt(key);
    }

    /// With its last ready link, the peer's side of a connection has gone. Says whether the attempt can go on.
    pub(super) fn forget_silent_peer(&mut self, key: EndpointKey) -> bool {
        if self.connections[key].peer.number.is_none() || self.has_ready_link(key) {
            return true;
        }
        let connection = &mut self.connections[key];
        if connection.is_private {
            return false;
        }
        connection.peer.number = None;
        // Set-up messages have no way left to travel, so a link that needs them would never come up.
        for link in connection.links.clone() {
            if self.ports[self.links[link].port].model.has(DeviceFlags::RELAYED) {
                self.discard_link(link, "no link is left to set it up");
            }
        }
        let connection = &mut self.connections[key];
        // Who leads is open again, and a side whose own hello may yet be answered is a contender.
        connection.leads |= connection.links.iter().any(|&link| self.links[link].opened_here);
        true
    }

    fn unreachable(&mut self, key: EndpointKey) -> Error {
        let mut reasons = self.attempt(key).map(|attempt| attempt.failed_dials.clone()).unwrap_or_default();
        reasons.extend(self.unusable_lanes(key));
        Error::Unreachable(format!("no transport connects the two workers:{}", Rejection::list(&reasons)).into())
    }

    /// Opens the connection, with `control` as its control lane.
    fn open(&mut self, key: EndpointKey, control: LinkKey) {
        let Some(lane) = self.links[control].lane() else { return };
        for link in self.connections[key].links.clone() {
            let it = &self.links[link];
            if link != control && !it.is_bulk && (it.opened_here || !self.connections[key].is_loop) {
                if let Some(slow) = it.lane().filter(|&other| it.phase == link::Phase::Opening && other != lane) {
                    self.strike_candidate(key, slow, "it did not answer as soon as another lane", false);
                }
                self.discard_link(link, "another link became the control lane");
            }
        }
        self.set_attempt_timer(key, None);
        let connection = &mut self.connections[key];
        (connection.phase, connection.control, connection.lane) = (Phase::Open, control, Some(lane));
        let Link { port, id, .. } = self.links[control];
        (connection.fast.port, connection.fast.sender) = (port, self.ports[port].plugin.sender(id));
        connection.plans.pardon(lane);
        self.ports[lane.sender.into()].lanes += 1;
        if !connection.is_loop {
            self.listen_on(key, control);
        }
        log!(debug, "connected by {}", self.lane_name(&self.connections[key], lane));
        self.end_early(key);
        self.plan_fast_path(key);
        self.wake_link(control);
    }

    fn listen_on(&mut self, key: EndpointKey, link: LinkKey) {
        (self.connections[key].inbound, self.links[link].is_inbound) = (link, true);
    }

    pub(super) fn on_start(&mut self, key: EndpointKey, link: LinkKey) -> Result<(), Violation> {
        let connection = &self.connections[key];
        let is_lane = self.links[link].lane().is_some_and(|lane| self.carries_data(key, lane));
        match connection.phase {
            Phase::Connecting(_) if !connection.leads && is_lane => self.open(key, link),
            Phase::Open | Phase::Closing if connection.is_loop && connection.inbound.is_null() => {
                self.listen_on(key, link)
            }
            _ => return Err(Violation("a start is out of place")),
        }
        Ok(())
    }
}
