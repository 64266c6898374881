//! An endpoint from its start until it opens, or is found hopeless.

use std::collections::VecDeque;
use std::net::SocketAddr;

use laneway_plugin_api::DeviceFlags;

use super::race::Verdict;
use super::{Handshake, Pair, Wiring};
use crate::clock::{self, Time};
use crate::endpoint::{LANE_TIMEOUT, Origin, RETRIES};
use crate::event::Timer;
use crate::key::{EndpointId, EndpointKey, LinkKey};
use crate::transport::{Lost, Phase};
use crate::wire::Contact;
use crate::wire::{Control, Violation};
use crate::{Error, Rejection, Result};

#[derive(Default)]
pub(super) struct Attempt {
    /// This side chooses the control lane.
    pub leads: bool,
    /// Before the first, no candidate starts while another is pending, and before the second none at all.
    pub next_start: Time,
    pub paused_until: Time,
    pub first_answer: Option<Time>,
    pub retries: u8,
    /// A listener's addresses that are still to be tried, the current one first, and why the others failed.
    pub dials: VecDeque<SocketAddr>,
    pub failed_dials: Vec<Rejection>,
    /// The link that came through the listener. It is the control lane of last resort.
    pub dialled: LinkKey,
    pub private_data: Vec<u8>,
    /// The number of the endpoint that waits at the worker to which a listener has referred this one.
    pub referral: Option<u64>,
    /// The local address to dial from, if the user chose one.
    pub dials_from: Option<SocketAddr>,
    /// This is the worker that a dialler was referred to.
    pub awaits_dialler: bool,
}

impl Wiring<'_> {
    pub(super) fn add(&mut self, contact: Contact, origin: Origin, attempt: Attempt) -> Result<EndpointKey> {
        let key = self.endpoints.add(contact, origin)?;
        self.state.pairs.insert(key, Pair::default());
        if !self.endpoints[key].is_private {
            self.state.by_origin.insert(self.endpoints[key].id.origin, key);
        }
        self.begin_attempt(key, attempt);
        Ok(key)
    }

    fn begin_attempt(&mut self, key: EndpointKey, attempt: Attempt) {
        self.renumber(key);
        self.state.pairs[key].attempt = Some(Box::new(attempt));
        self.endpoints.survey(key);
    }

    /// Gives an endpoint a number that its peer has not met.
    pub(super) fn renumber(&mut self, key: EndpointKey) {
        let number = self.state.next_serial();
        self.state.by_number.remove(&std::mem::replace(&mut self.state.pairs[key].number, number));
        self.state.by_number.insert(number, key);
    }

    pub(super) fn end_attempt(&mut self, key: EndpointKey) {
        self.state.events.set_timer(Timer::Wireup(key), None);
        if let Some(pair) = self.state.pairs.get_mut(key) {
            (pair.attempt, pair.early) = (None, None);
        }
    }

    pub(super) fn attempt(&mut self, key: EndpointKey) -> Option<&mut Attempt> {
        self.state.pairs.get_mut(key)?.attempt.as_deref_mut().filter(|_| self.endpoints[key].is_connecting())
    }

    pub fn connect(&mut self, contact: &Contact, channel: u32) -> Result<EndpointId> {
        let known = self.find(contact.origin(channel)).filter(|&key| self.endpoints[key].can_be_shared());
        let add =
            || self.add(contact.clone(), Origin::Address { channel }, Attempt { leads: true, ..Attempt::default() });
        let key = known.map_or_else(add, Ok)?;
        self.begin_early(key);
        self.endpoints.hold_open(key);
        if known.is_some() { Ok(self.endpoints[key].id) } else { self.begin(key) }
    }

    /// Starts a new endpoint's attempt, and fails at once if there is nothing to try.
    pub(super) fn begin(&mut self, key: EndpointKey) -> Result<EndpointId> {
        self.advance(key);
        let Some(error) = self.endpoints[key].failure().cloned() else { return Ok(self.endpoints[key].id) };
        self.endpoints.remove(key);
        Err(error)
    }

    /// The endpoint by address with this origin. One that has stayed only for its unread stream connects again.
    pub(super) fn find(&mut self, origin: u64) -> Option<EndpointKey> {
        let key = *self.state.by_origin.get(&origin)?;
        if self.endpoints[key].has_parted() {
            self.endpoints.reset(key);
            self.restart(key);
        }
        Some(key)
    }

    /// Starts afresh an endpoint that has been reset.
    pub fn restart(&mut self, key: EndpointKey) {
        if self.endpoints.get(key).is_some_and(|endpoint| endpoint.is_connecting()) {
            self.begin_attempt(key, Attempt { leads: true, ..Attempt::default() });
            self.advance(key);
        }
    }

    pub fn advance(&mut self, key: EndpointKey) {
        let now = clock::now();
        let Some(&mut Attempt { leads, paused_until, awaits_dialler, .. }) = self.attempt(key) else { return };
        let endpoint = &self.endpoints[key];
        let verdict = if !leads && !endpoint.links.is_empty() {
            return;
        } else if !leads && endpoint.is_wanted() && !endpoint.is_private {
            // The leader has given up, and this side leads now.
            self.endpoints.reset(key);
            return self.restart(key);
        } else if now < paused_until && (leads || awaits_dialler) {
            Verdict::Wait(Some(paused_until))
        } else if !leads {
            if !(awaits_dialler && self.check_on_dialler(key)) {
                self.endpoints.fail(key, Error::PeerLost("it went away while connecting".into()));
            }
            return;
        } else if endpoint.peer.contact.worker == 0 {
            if self.dial_next(key) { Verdict::Wait(None) } else { Verdict::Hopeless }
        } else {
            self.race(key, now)
        };
        match verdict {
            Verdict::Start(link) => {
                self.open(key, link);
                self.endpoints.send_control(key, &Control::Start);
            }
            Verdict::Wait(None) => {}
            Verdict::Wait(until) => self.state.events.set_timer(Timer::Wireup(key), until),
            Verdict::Hopeless => {
                let dials = self.attempt(key).map(|attempt| attempt.failed_dials.clone()).unwrap_or_default();
                let cause = match &dials[..] {
                    [_, ..] if self.endpoints[key].peer.contact.worker == 0 => {
                        dials.iter().map(|it| format!("{}: {}", it.candidate, it.reason)).collect::<Vec<_>>().join("; ")
                    }
                    _ => {
                        let reasons = Rejection::list(&[dials, self.endpoints.unusable_lanes(key)].concat());
                        format!("no transport connects the two workers:{reasons}")
                    }
                };
                self.endpoints.fail(key, Error::Unreachable(cause.into()));
            }
        }
    }

    /// A dialler that was referred here has no link yet, so only a link to it can tell one that computes from one that
    /// has died: that link stays up, unanswered, for as long as it lives and does not poll. Says whether one was started.
    fn check_on_dialler(&mut self, key: EndpointKey) -> bool {
        let mut lanes = self.candidates(key).into_iter();
        lanes.any(|lane| {
            !self.port_has(lane.sender, DeviceFlags::RELAYED) && self.endpoints.open_link(key, lane, false).is_some()
        })
    }

    /// A candidate's link has ended before the endpoint opened.
    pub(super) fn on_candidate_lost(&mut self, Lost { key: lost, link, reason, .. }: &Lost, handshake: &Handshake) {
        let key = link.endpoint;
        if link.opened_here && self.attempt(key).is_some_and(|attempt| attempt.awaits_dialler) {
            // It was a check on the dialler, which another lane may still reach.
            if let Some(lane) = link.lane() {
                self.endpoints.disable_loser(key, lane, reason, false);
            }
            return self.advance(key);
        }
        if !self.forget_silent_peer(key) {
            return self
                .endpoints
                .fail(key, Error::PeerLost(format!("it went away while connecting: {reason}").into()));
        }
        if handshake.is_known || (link.opened_here && link.phase != Phase::Opening && !handshake.was_relayed) {
            self.give_up_setups(key);
        }
        let Some(attempt) = self.attempt(key) else { return };
        // An acceptor drops a link that stays silent, as one does while this side is not polling, unless it was relayed.
        let was_greeting = link.opened_here && link.phase == Phase::Handshake && !handshake.was_relayed;
        let try_again = was_greeting && attempt.retries < RETRIES;
        attempt.retries += u8::from(try_again);
        if *lost == attempt.dialled {
            attempt.dialled = LinkKey::default();
            if let Some(address) = if try_again { None } else { attempt.dials.pop_front() } {
                attempt.failed_dials.push(Rejection::new(address.to_string(), reason));
            }
        } else if let Some(lane) = link.lane().filter(|_| link.opened_here && attempt.leads && !try_again) {
            self.endpoints.disable_loser(key, lane, reason, true);
        }
        self.advance(key);
    }

    pub(super) fn has_ready_link(&self, key: EndpointKey) -> bool {
        self.endpoints.links_of(key).any(|(_, link)| link.is_ready())
    }

    /// With its last ready link, the peer's endpoint has gone. Says whether the attempt can go on.
    pub(super) fn forget_silent_peer(&mut self, key: EndpointKey) -> bool {
        if self.endpoints[key].peer.number.is_none() || self.has_ready_link(key) {
            return true;
        }
        if self.endpoints[key].is_private {
            return false;
        }
        self.endpoints.peer(key).number = None;
        // Set-up messages have no way left to travel, so a link that needs them would never come up.
        for link in self.endpoints[key].links.clone() {
            if self.link_has(link, DeviceFlags::RELAYED) {
                self.endpoints.discard_link(link, "no link is left to set it up");
            }
        }
        // Who leads is open again, and a side whose own hello may yet be answered is a contender.
        let contends = self.endpoints.links_of(key).any(|(_, link)| link.opened_here);
        if let Some(attempt) = self.attempt(key) {
            attempt.leads |= contends;
        }
        true
    }

    /// Opens the endpoint, with `control` as its control lane.
    fn open(&mut self, key: EndpointKey, control: LinkKey) {
        let Some(lane) = self.link(control).lane() else { return };
        for link in self.endpoints[key].links.clone() {
            let it = self.link(link);
            if link != control && !it.is_bulk && (it.opened_here || !self.endpoints[key].is_loop) {
                // A relayed link that was started later has had no fair chance.
                let is_slow =
                    match self.link_has(link, DeviceFlags::RELAYED) && self.link_has(control, DeviceFlags::RELAYED) {
                        true => self.silent_since(link).is_some_and(|since| since + LANE_TIMEOUT <= clock::now()),
                        false => it.phase == Phase::Opening,
                    };
                if let Some(slow) = it.lane().filter(|&other| is_slow && other != lane) {
                    self.endpoints.disable_loser(key, slow, "it did not answer as soon as another lane", false);
                }
                self.endpoints.discard_link(link, "another link became the control lane");
            }
        }
        self.end_attempt(key);
        self.endpoints.open(key, control, lane);
        self.acknowledge_early(key);
    }

    pub fn on_start(&mut self, key: EndpointKey, link: LinkKey) -> Result<(), Violation> {
        let is_lane = self.link(link).lane().is_some_and(|lane| self.endpoints.carries_data(key, lane));
        let (follows, endpoint) = (self.attempt(key).map(|attempt| !attempt.leads), &self.endpoints[key]);
        match follows {
            Some(true) if is_lane => self.open(key, link),
            None if endpoint.is_loop && endpoint.inbound == LinkKey::default() => self.endpoints.listen_on(key, link),
            _ => return Err(Violation("a start is out of place")),
        }
        Ok(())
    }
}
