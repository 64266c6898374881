//! The hello and the welcome that begin every link.

use laneway_plugin_api::DeviceFlags;

use super::Wiring;
use super::attempt::Attempt;
use crate::Error;
use crate::clock::{self, MILLISECOND, Time};
use crate::endpoint::Origin;
use crate::error::printable;
use crate::event::Timer;
use crate::key::{EndpointKey, LinkKey};
use crate::limits::bound;
use crate::transport::{Packet, Phase};
use crate::wire::{self, Hello, Introduction, Kind, Purpose, Reject, Welcome};

/// The pause before trying again a peer that has said "later".
const PAUSE: Time = 5 * MILLISECOND;

/// A hello and its welcome are padded to more than a jumbo frame, so that a lane which drops long packets never comes up.
const PADDED: u64 = 9216;

/// Reads a packet of the handshake, or says what is wrong with it.
pub(super) fn read<T: serde::de::DeserializeOwned>(
    word: u64,
    prefix: &[u8],
    is_sane: impl Fn(&T) -> bool,
) -> Result<T, String> {
    wire::check_version(word)?;
    let (value, _) = wire::decode(prefix).map_err(|violation| format!("the handshake is damaged: {}", violation.0))?;
    if is_sane(&value) { Ok(value) } else { Err("the handshake is damaged: it is out of range".into()) }
}

impl Wiring<'_> {
    pub(super) fn send(&mut self, link: LinkKey, kind: Kind, value: &impl serde::Serialize) {
        let mut prefix = wire::encode(value);
        if matches!(kind, Kind::HELLO | Kind::WELCOME) && self.handshake(link).is_padded {
            prefix.resize(prefix.len().max(bound(PADDED) as usize), 0);
        }
        self.endpoints.transport.send(link, Packet::new(kind, wire::version_word(), prefix));
    }

    /// Whether a link crosses a network, and another lane could serve in its place.
    fn has_to_prove_itself(&self, link: LinkKey) -> bool {
        let (link, model) = (self.link(link), &self.endpoints.transport.port_of(link).model);
        let has_successor = |lane| self.candidates(link.endpoint).split_last().is_some_and(|it| it.1.contains(&lane));
        !model.has(DeviceFlags::SAME_HOST) && (link.is_bulk || link.lane().is_some_and(has_successor))
    }

    fn introduce(&self, key: EndpointKey, link: LinkKey, private_data: Vec<u8>) -> Introduction {
        let endpoint = &self.endpoints[key];
        Introduction {
            contact: self.endpoints.contact().clone(),
            process: crate::process::Process::here(),
            side: self.endpoints.side().clone(),
            number: self.state.pairs[key].number,
            channel: endpoint.channel(),
            port: self.link(link).port as u8,
            credit: endpoint.first_credit(),
            recalls_close: endpoint.peer_has_closed(),
            private_data,
        }
    }

    pub(super) fn say_hello(&mut self, link: LinkKey) {
        let (key, name, is_bulk) = (self.link(link).endpoint, self.link(link).name, self.link(link).is_bulk);
        let Some(peer) = self.endpoints.get(key).map(|endpoint| &endpoint.peer) else { return };
        let (worker, secret, number) = (peer.contact.worker, peer.contact.secret, peer.number);
        let attempt = self.attempt(key);
        let purpose = match number.or(attempt.as_ref().and_then(|it| it.referral)) {
            Some(number) if is_bulk => Purpose::Bulk { number, name },
            Some(number) if attempt.as_ref().is_some_and(|it| it.awaits_dialler) => Purpose::Check { number },
            Some(number) => Purpose::Candidate { number },
            None => Purpose::Connect,
        };
        let private_data =
            attempt.filter(|it| it.dialled == link).map(|it| it.private_data.clone()).unwrap_or_default();
        self.handshake(link).is_padded = self.has_to_prove_itself(link);
        self.send(link, Kind::HELLO, &Hello { worker, secret, purpose, from: self.introduce(key, link, private_data) });
        self.carry_early(key, link);
    }

    pub(super) fn on_hello(&mut self, link: LinkKey, word: u64, prefix: &[u8]) {
        self.state.events.set_timer(Timer::Link(link), None);
        self.handshake(link).is_padded = prefix.len() as u64 >= bound(PADDED);
        let hello = read(word, prefix, |hello: &Hello| hello.from.is_sane()).map_err(Reject::Never);
        if let Err(reject) = hello.and_then(|hello| self.admit(link, hello)) {
            self.turn_away(link, &reject);
        }
    }

    fn admit(&mut self, link: LinkKey, Hello { worker, secret, purpose, from }: Hello) -> Result<(), Reject> {
        if let Some(listener) = self.handshake(link).listener.take() {
            self.check_key(link)?;
            return self.on_connection_request(link, *listener, from);
        }
        let ours = self.endpoints.contact().worker;
        if (worker, secret) != (ours, self.endpoints.contact().secret) {
            return Err(Reject::Never("another worker answers there".into()));
        }
        let is_bulk = matches!(purpose, Purpose::Bulk { .. });
        let key = match purpose {
            Purpose::Connect if self.was_relayed(link) => return Err(Reject::Later),
            Purpose::Connect => self.find_or_add(&from)?,
            Purpose::Check { number } => {
                let is_coming =
                    self.state.by_number.get(&number).is_some_and(|&key| self.endpoints[key].is_connecting());
                return Err(if is_coming { Reject::Later } else { Reject::Never("it is not coming".into()) });
            }
            Purpose::Candidate { number } | Purpose::Bulk { number, .. } => {
                let is_its = |&key: &EndpointKey| {
                    let endpoint = &self.endpoints[key];
                    // The leader's first bulk link may overtake its welcome and its start. And a peer that has heard this
                    // side's hello knows its number before this side knows the peer's.
                    (endpoint.is_connecting() || (is_bulk && !endpoint.has_failed()))
                        && endpoint.peer.contact.worker == from.contact.worker
                        && endpoint.peer.number.is_none_or(|it| it == from.number)
                };
                self.state.by_number.get(&number).copied().filter(is_its).ok_or(Reject::Later)?
            }
        };
        if ![EndpointKey::default(), key].contains(&self.link(link).endpoint) {
            return Err(Reject::Never("the link was set up for another endpoint".into()));
        }
        if let Purpose::Bulk { name, .. } = purpose {
            self.endpoints.transport.set_name(link, name, true);
        }
        // When both sides connect at once, the one with the lower id leads, unless that has been settled.
        let follows = is_bulk || (self.endpoints[key].peer.number.is_none() && from.contact.worker < ours);
        if let Some(attempt) = self.attempt(key).filter(|_| follows) {
            attempt.leads = false;
        }
        self.welcome(key, link, from, Vec::new());
        Ok(())
    }

    /// The endpoint that a peer's first hello is for.
    fn find_or_add(&mut self, from: &Introduction) -> Result<EndpointKey, Reject> {
        // A link that lost a race can be accepted after its endpoint has ended. Messages sent on it would be lost.
        if self.endpoints.has_ended(from.contact.worker, from.number) {
            return Err(Reject::Later);
        }
        match self.find(from.contact.origin(from.channel)).map(|key| (key, &self.endpoints[key])) {
            Some((key, it)) if it.is_connecting() && it.peer.number.is_none_or(|it| it == from.number) => Ok(key),
            Some((_, it)) if !it.has_failed() => Err(Reject::Later),
            _ if from.contact.worker == self.endpoints.contact().worker => Err(Reject::Later),
            failed => {
                // What is left of a broken stream could never be read now.
                if let Some((key, _)) = failed.filter(|(_, it)| it.can_be_shared()) {
                    self.endpoints.remove(key);
                }
                let added =
                    self.add(from.contact.clone(), Origin::Address { channel: from.channel }, Attempt::default());
                added.map_err(|error| Reject::Never(error.to_string()))
            }
        }
    }

    pub(super) fn welcome(&mut self, key: EndpointKey, link: LinkKey, from: Introduction, private_data: Vec<u8>) {
        let acceptor_leads = self.attempt(key).is_some_and(|attempt| attempt.leads) && !self.endpoints[key].is_loop;
        self.send(link, Kind::WELCOME, &Welcome { acceptor_leads, from: self.introduce(key, link, private_data) });
        self.make_ready(key, link, from);
    }

    fn make_ready(&mut self, key: EndpointKey, link: LinkKey, from: Introduction) {
        self.handshake(link).is_known = true;
        self.state.events.set_timer(Timer::Link(link), None);
        self.endpoints.transport.advance(link, Phase::Ready);
        self.endpoints.attach(key, link, Some(from.port));
        self.endpoints.meet(key, from);
        let Some(lane) = self.link(link).lane() else { return };
        if self.link(link).is_bulk {
            return self.endpoints.on_lane_ready(key, lane);
        }
        self.carry_early(key, link);
        // A lane that the peer could open works, whatever this side found.
        if !self.endpoints[key].is_private {
            self.endpoints.enable_lane(key, lane);
        }
        self.advance(key);
    }

    pub(super) fn turn_away(&mut self, link: LinkKey, reject: &Reject) {
        if self.endpoints.transport.get(link).is_some() {
            self.send(link, Kind::REJECT, reject);
            self.endpoints.detach(link);
            self.endpoints.transport.drain(link);
            self.await_sign(link);
        }
    }

    pub(super) fn on_welcome(&mut self, link: LinkKey, word: u64, prefix: &[u8]) {
        let key = self.link(link).endpoint;
        let Some((worker, number)) = self.endpoints.get(key).map(|it| (it.peer.contact.worker, it.peer.number)) else {
            return;
        };
        let Welcome { acceptor_leads, from } = match read(word, prefix, |welcome: &Welcome| welcome.from.is_sane()) {
            _ if self.attempt(key).is_some_and(|it| it.awaits_dialler) => {
                return self.abort(link, "a check was welcomed");
            }
            Ok(welcome) if [0, welcome.from.contact.worker].contains(&worker) => welcome,
            Ok(_) => return self.abort(link, "another worker answers there"),
            Err(reason) => return self.abort(link, &reason),
        };
        match number {
            // What this side met was the peer's earlier endpoint. The new one may be sending on this link already.
            Some(number) if number < from.number && self.endpoints[key].is_connecting() => {
                self.endpoints.peer(key).number = None;
                for stale in self.endpoints[key].links.clone() {
                    if self.link(stale).is_ready() || (stale != link && self.was_relayed(stale)) {
                        self.endpoints.discard_link(stale, "its endpoint has ended");
                    }
                }
            }
            Some(number) if number != from.number => return self.try_later(key, link),
            _ => {}
        }
        let settles_lead = acceptor_leads || self.endpoints[key].peer.number.is_none();
        if let Some(attempt) = self.attempt(key).filter(|_| settles_lead) {
            attempt.leads = !acceptor_leads;
        }
        self.make_ready(key, link, from);
    }

    pub(super) fn on_reject(&mut self, link: LinkKey, prefix: &[u8]) {
        let key = self.link(link).endpoint;
        match wire::decode(prefix) {
            Ok((Reject::Never(reason), _)) => self.abort(link, &printable(reason)),
            Ok((Reject::Later, _)) => self.try_later(key, link),
            Ok((Reject::Refused(data), _)) => self.endpoints.fail(key, Error::Rejected(data.into())),
            Ok((Reject::Referred(contact, number), _)) if contact.is_sane() => self.follow(link, contact, number),
            _ => self.abort(link, "the peer turned the link down"),
        }
    }

    /// The peer's endpoint is not the one that this link was for.
    fn try_later(&mut self, key: EndpointKey, link: LinkKey) {
        let patience = self.state.context.settings().handshake_timeout();
        let Some(attempt) = self.attempt(key) else { return self.abort(link, "the peer no longer has this endpoint") };
        if attempt.referral.is_some() {
            return self
                .endpoints
                .fail(key, Error::PeerLost("the worker that accepted the connection has given it up".into()));
        }
        // A dialler that says "later" is polling, and gets time to come by itself.
        attempt.paused_until = if attempt.awaits_dialler { clock::after(patience) } else { clock::now() + PAUSE };
        self.endpoints.discard_link(link, "the peer asked to try later");
        self.forget_silent_peer(key);
        // The peer may have opened and lost an endpoint for this number, and would then turn it away for ever.
        let has_said_hello = self.endpoints.links_of(key).any(|(_, link)| link.phase != Phase::Opening);
        if !has_said_hello && !self.endpoints[key].is_private {
            self.renumber(key);
        }
        self.advance(key);
    }
}
