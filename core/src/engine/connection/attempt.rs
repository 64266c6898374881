//! Connecting: candidates for the control lane race, cheapest first, and the leading side picks one.

use std::collections::VecDeque;
use std::net::SocketAddr;

use laneway_plugin_api::{DeviceFlags, Operation};
use slotmap::Key;

use super::{Credit, EndpointId, Phase, Plans};
use crate::address::Contact;
use crate::clock::{self, MILLISECOND, Time};
use crate::engine::link::{self, Link};
use crate::engine::progress::Timer;
use crate::engine::{ConnectionKey, Engine, LinkKey};
use crate::planner::Lane;
use crate::wire::Control;
use crate::{Error, Rejection, Result};

/// How long a candidate has to itself before the next one starts.
const HEAD_START: Time = 50 * MILLISECOND;
/// How long a lane that has not answered keeps a worse one that has waiting.
pub(super) const PATIENCE: Time = 250 * MILLISECOND;
/// The pause before trying again a peer that has said "later".
const PAUSE: Time = 5 * MILLISECOND;
/// How often a link that was dropped before its welcome is opened again.
const RETRIES: u8 = 2;

#[derive(Default)]
pub(in crate::engine) struct Attempt {
    /// Before this, no candidate starts while another is pending, or at all after a "later".
    next_start: Time,
    paused_until: Time,
    first_answer: Option<Time>,
    retries: u8,
    /// A listener's addresses that are still to be tried, the current one first, and why the others failed.
    pub dials: VecDeque<SocketAddr>,
    pub failed_dials: Vec<Rejection>,
    /// The link that came through the listener. It is the control lane of last resort.
    pub dialed: LinkKey,
    pub private_data: Vec<u8>,
    /// The number of the connection that waits at the worker to which a listener has referred this one.
    pub referral: Option<u64>,
}

impl Attempt {
    pub fn dialing(dials: VecDeque<SocketAddr>, private_data: Vec<u8>) -> Attempt {
        Attempt { dials, private_data, ..Attempt::default() }
    }

    pub fn pause(&mut self) {
        self.paused_until = clock::now() + PAUSE;
    }
}

/// What a pass over the candidates found.
enum Verdict {
    Start(LinkKey),
    /// Wait for an event, or until this time.
    Wait(Option<Time>),
    Hopeless,
}

impl Engine {
    pub fn connect(&mut self, contact: &Contact) -> Result<EndpointId> {
        let known = self.by_peer.get(&contact.worker).copied().filter(|&key| self.connections[key].can_be_shared());
        let key = match known {
            Some(key) => key,
            None => {
                let key = self.add_connection(contact.clone(), false, Attempt::default())?;
                self.connections[key].leads = true;
                self.survey(key);
                key
            }
        };
        self.hold_open(key);
        if known.is_some() { Ok(self.connections[key].id) } else { self.begin(key) }
    }

    /// Starts a new connection's attempt, and fails at once if there is nothing to try.
    pub(super) fn begin(&mut self, key: ConnectionKey) -> Result<EndpointId> {
        self.advance_attempt(key);
        self.settle();
        let connection = &self.connections[key];
        let Phase::Failed(error) = &connection.phase else { return Ok(connection.id) };
        let error = error.clone();
        self.remove_connection(key);
        Err(error)
    }

    /// Starts afresh a connection whose links have ended, for the operations that wait on it.
    pub(super) fn restart(&mut self, key: ConnectionKey) {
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

    fn attempt(&mut self, key: ConnectionKey) -> Option<&mut Attempt> {
        match &mut self.connections.get_mut(key)?.phase {
            Phase::Connecting(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub(in crate::engine) fn advance_attempt(&mut self, key: ConnectionKey) {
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
            return self.fail(key, Error::PeerLost("it went away while connecting".into()));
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
            Verdict::Wait(until) => self.timers.extend(until.map(|time| (time, Timer::Attempt(key)))),
            Verdict::Hopeless => {
                let error = self.unreachable(key);
                self.fail(key, error);
            }
        }
    }

    fn race(&mut self, key: ConnectionKey, now: Time) -> Verdict {
        let has_answer = self.connections[key].links.iter().any(|&link| self.links[link].phase == link::Phase::Ready);
        let Some(attempt) = self.attempt(key) else { return Verdict::Wait(None) };
        let (dialed, mut next_start) = (attempt.dialed, attempt.next_start);
        let patience_ends = has_answer.then(|| *attempt.first_answer.get_or_insert(now) + PATIENCE);
        let mut verdict = Verdict::Hopeless;
        let mut answered = None;

        for lane in self.candidates(key) {
            if has_answer && !self.carries_data(key, lane) {
                continue;
            }
            let connection = &self.connections[key];
            let model = &self.ports[lane.sender.into()].model;
            // In a loop, the accepted ends are only the far side of this side's own candidates.
            let on_lane = |&link: &LinkKey| {
                let it = &self.links[link];
                link != dialed && it.lane() == Some(lane) && it.is_open() && (it.opened_here || !connection.is_loop)
            };
            let furthest = connection
                .links
                .iter()
                .copied()
                .filter(on_lane)
                .max_by_key(|&link| self.links[link].phase == link::Phase::Ready);
            let is_pending = matches!(verdict, Verdict::Wait(_));
            match furthest.map(|link| (link, self.links[link].phase)) {
                Some((link, link::Phase::Ready)) => {
                    answered = Some(link);
                    break;
                }
                // It has reached the very peer, which will answer whenever it polls.
                Some((_, link::Phase::Greeting)) if model.has(DeviceFlags::SAME_HOST) && !is_pending => {
                    return Verdict::Wait(None);
                }
                // So will one that is being set up, or else its plugin will give up.
                Some(_) if model.has(DeviceFlags::RELAYED) && !is_pending => return Verdict::Wait(None),
                Some(_) if is_pending => {}
                Some(_) => verdict = Verdict::Wait(None),
                None if model.has(DeviceFlags::RELAYED) && !has_answer => {}
                None if is_pending && now < next_start => verdict = Verdict::Wait(Some(next_start)),
                None => {
                    let is_relayed = model.has(DeviceFlags::RELAYED);
                    if self.open_link(key, lane, false).is_some() {
                        if is_relayed && !is_pending {
                            return Verdict::Wait(None);
                        }
                        next_start = now + HEAD_START;
                        verdict = Verdict::Wait(None);
                    }
                }
            }
        }
        if let Some(attempt) = self.attempt(key) {
            attempt.next_start = next_start;
        }

        let last_resort =
            self.links.get(dialed).filter(|link| link.lane().is_some_and(|lane| self.carries_data(key, lane)));
        match (answered.or(last_resort.map(|_| dialed)), verdict, patience_ends) {
            (Some(_), Verdict::Wait(until), Some(ends)) if now < ends => {
                Verdict::Wait(Some(until.map_or(ends, |it| it.min(ends))))
            }
            (Some(link), ..) => Verdict::Start(link),
            (None, verdict, _) => verdict,
        }
    }

    /// The lanes that are not struck out, cheapest first.
    fn candidates(&self, key: ConnectionKey) -> Vec<Lane> {
        let cost = |lane: &Lane| {
            let frames = self.ports[lane.sender.into()].model.on_host(Operation::FRAMES);
            frames.map_or((f64::MAX, 0.0), |it| {
                (it.latency_ns + it.overhead_ns + it.per_peer_ns * self.connections.len() as f64, -it.bandwidth_gbs)
            })
        };
        let mut lanes = self.lanes(key);
        lanes.retain(|&lane| !self.connections[key].plans.is_struck(lane));
        lanes.sort_by(|a, b| cost(a).partial_cmp(&cost(b)).unwrap_or(std::cmp::Ordering::Equal));
        lanes
    }

    /// A candidate's link has ended before the connection opened.
    pub(super) fn on_candidate_lost(
        &mut self,
        key: ConnectionKey,
        lost: LinkKey,
        link: &Link,
        was: link::Phase,
        reason: &str,
    ) {
        if !self.forget_silent_peer(key) {
            return self.fail(key, Error::PeerLost(format!("it went away while connecting: {reason}").into()));
        }
        let leads = self.connections[key].leads;
        let Some(attempt) = self.attempt(key) else { return };
        // An acceptor drops a link that stays silent, as one does while this side is not polling.
        let try_again = was == link::Phase::Greeting && attempt.retries < RETRIES;
        attempt.retries += u8::from(try_again);
        if lost == attempt.dialed {
            attempt.dialed = LinkKey::null();
            if let Some(address) = if try_again { None } else { attempt.dials.pop_front() } {
                attempt.failed_dials.push(Rejection::new(address.to_string(), reason));
            }
        } else if let Some(lane) = link.lane().filter(|_| link.opened_here && leads && !try_again) {
            self.strike_lane(key, lane, reason, true);
        }
        self.advance_attempt(key);
    }

    /// With its last ready link, the peer's side of a connection has gone. Says whether the attempt can go on.
    pub(super) fn forget_silent_peer(&mut self, key: ConnectionKey) -> bool {
        let connection = &mut self.connections[key];
        if connection.peer.number.is_none()
            || connection.links.iter().any(|&link| self.links[link].phase == link::Phase::Ready)
        {
            return true;
        }
        if connection.is_private {
            return false;
        }
        connection.peer.number = None;
        // Set-up messages have no way left to travel, so a link that needs them would never come up.
        for link in connection.links.clone() {
            if self.ports[self.links[link].port].model.has(DeviceFlags::RELAYED) {
                self.detach(link);
                self.break_link(link, "no link is left to set it up");
            }
        }
        let connection = &mut self.connections[key];
        // Who leads is open again, and a side whose own hello may yet be answered is a contender.
        connection.leads |= connection.links.iter().any(|&link| self.links[link].opened_here);
        true
    }

    fn unreachable(&mut self, key: ConnectionKey) -> Error {
        let mut reasons = self.attempt(key).map(|attempt| attempt.failed_dials.clone()).unwrap_or_default();
        reasons.extend(self.unusable_lanes(key));
        Error::Unreachable(format!("no transport connects the two workers:{}", Rejection::list(&reasons)).into())
    }
}
