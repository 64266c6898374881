//! The hello and the welcome that begin every link.

use super::attempt::Attempt;
use super::{Credit, Phase};
use crate::engine::link::{self, Packet};
use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::error::printable;
use crate::wire::{self, Hello, Introduction, Kind, Purpose, Reject, Welcome};
use crate::{Error, clock};

/// Reads a hello or a welcome, or says what is wrong with it.
fn read<T: serde::de::DeserializeOwned>(
    word: u64,
    prefix: &[u8],
    from: impl Fn(&T) -> &Introduction,
) -> Result<T, String> {
    wire::check_version(word)?;
    let (value, _) = wire::decode(prefix).map_err(|violation| format!("the handshake is damaged: {}", violation.0))?;
    if from(&value).is_sane() { Ok(value) } else { Err("the handshake is damaged: it is out of range".into()) }
}

impl Engine {
    fn introduce(&self, key: EndpointKey, link: LinkKey, private_data: Vec<u8>) -> Introduction {
        let connection = &self.connections[key];
        Introduction {
            contact: self.contact.clone(),
            side: (*self.side).clone(),
            number: connection.number,
            channel: connection.channel(),
            port: self.links[link].port as u8,
            credit: connection.allowance.at_first,
            recalls_close: connection.closure.peer_has_closed,
            private_data,
        }
    }

    /// Learns who the peer is, from the first of its introductions.
    pub(super) fn meet(&mut self, key: EndpointKey, from: Introduction) {
        let side = self.planning.share(from.side);
        let connection = &mut self.connections[key];
        if connection.peer.number.replace(from.number).is_some() {
            return;
        }
        connection.closure.has_told |= from.recalls_close;
        let is_news = connection.peer.contact != from.contact;
        (connection.peer.contact, connection.peer.side) = (from.contact, Some(side));
        (connection.peer.private_data, connection.credit) = (from.private_data, Credit::of(from.credit));
        if is_news {
            self.survey(key);
        }
    }

    pub(in crate::engine) fn say_hello(&mut self, link: LinkKey) {
        let it = &self.links[link];
        let Some(connection) = self.connections.get(it.connection) else { return };
        let purpose = match connection.peer.number.or(connection.referral()) {
            Some(number) if it.is_bulk => Purpose::Bulk { number, name: it.name },
            Some(number) if connection.awaits_dialler() => Purpose::Check { number },
            Some(number) => Purpose::Candidate { number },
            None => Purpose::Connect,
        };
        let private_data = match &connection.phase {
            Phase::Connecting(attempt) if attempt.dialed == link => attempt.private_data.clone(),
            _ => Vec::new(),
        };
        let (worker, secret) = (connection.peer.contact.worker, connection.peer.contact.secret);
        let hello = Hello { worker, secret, purpose, from: self.introduce(it.connection, link, private_data) };
        self.push(link, Packet::new(Kind::HELLO, wire::version_word(), wire::encode(&hello)));
        self.carry_early(self.links[link].connection, link);
    }

    pub(in crate::engine) fn on_hello(&mut self, link: LinkKey, word: u64, prefix: &[u8]) {
        self.set_link_timer(link, None);
        let hello = read(word, prefix, |hello: &Hello| &hello.from).map_err(Reject::Never);
        if let Err(reject) = hello.and_then(|hello| self.admit(link, hello)) {
            self.turn_away(link, &reject);
        }
    }

    fn admit(&mut self, link: LinkKey, hello: Hello) -> Result<(), Reject> {
        if self.links[link].knock.is_some() {
            self.check_key(link)?;
        }
        if let Some(knock) = self.links[link].knock.take() {
            return self.on_knock(link, knock.0, knock.1, hello.from);
        }
        if (hello.worker, hello.secret) != (self.contact.worker, self.contact.secret) {
            return Err(Reject::Never("another worker answers there".into()));
        }
        let from = hello.from;
        let key = match hello.purpose {
            Purpose::Connect if self.links[link].was_relayed => return Err(Reject::Later),
            Purpose::Connect => self.find_or_add(&from)?,
            Purpose::Check { number } => {
                let is_coming = self.by_number.get(&number).is_some_and(|&key| self.connections[key].is_connecting());
                return Err(if is_coming { Reject::Later } else { Reject::Never("it is not coming".into()) });
            }
            Purpose::Candidate { number } | Purpose::Bulk { number, .. } => {
                let is_bulk = matches!(hello.purpose, Purpose::Bulk { .. });
                let is_its = |key: &EndpointKey| {
                    let connection = &self.connections[*key];
                    let is_timely = match connection.phase {
                        // The leader's first bulk link may overtake its welcome and its start.
                        Phase::Connecting(_) => true,
                        Phase::Open | Phase::Closing => is_bulk,
                        Phase::Failed(_) => false,
                    };
                    // A peer that has heard this side's hello knows its number before this side knows the peer's.
                    is_timely
                        && connection.peer.contact.worker == from.contact.worker
                        && connection.peer.number.is_none_or(|it| it == from.number)
                };
                self.by_number.get(&number).copied().filter(is_its).ok_or(Reject::Later)?
            }
        };
        if ![EndpointKey::default(), key].contains(&self.links[link].connection) {
            return Err(Reject::Never("the link was set up for another connection".into()));
        }
        if let Purpose::Bulk { name, .. } = hello.purpose {
            (self.links[link].name, self.links[link].is_bulk) = (name, true);
        }
        // When both sides connect at once, the one with the lower id leads, unless that has been settled.
        let connection = &mut self.connections[key];
        let peer_has_started = self.links[link].is_bulk && connection.is_connecting();
        if peer_has_started || (connection.peer.number.is_none() && from.contact.worker < self.contact.worker) {
            connection.leads = false;
        }
        self.welcome(key, link, from, Vec::new());
        Ok(())
    }

    /// The connection that a peer's first hello is for.
    fn find_or_add(&mut self, from: &Introduction) -> Result<EndpointKey, Reject> {
        // A link that lost a race can be accepted after its connection has ended. Messages sent on it would be lost.
        if self.bygones.has(from.contact.worker, from.number) {
            return Err(Reject::Later);
        }
        let origin = from.contact.origin(from.channel);
        self.resume_with(origin);
        let known = self.by_peer.get(&origin).map(|&key| (key, &self.connections[key]));
        match known {
            Some((key, it)) if it.is_connecting() && it.peer.number.is_none_or(|it| it == from.number) => Ok(key),
            Some((_, it)) if !it.has_failed() => Err(Reject::Later),
            _ if from.contact.worker == self.contact.worker => Err(Reject::Later),
            failed => {
                // What is left of a broken stream could never be read now.
                if let Some((key, _)) = failed.filter(|(_, it)| it.can_be_shared()) {
                    self.discard_stream(key);
                    self.remove_connection(key);
                }
                let added = self.add_connection(from.contact.clone(), Some(from.channel), Attempt::default());
                added.inspect(|&key| self.survey(key)).map_err(|error| Reject::Never(error.to_string()))
            }
        }
    }

    pub(super) fn welcome(&mut self, key: EndpointKey, link: LinkKey, from: Introduction, private_data: Vec<u8>) {
        let connection = &self.connections[key];
        let welcome = Welcome {
            acceptor_leads: connection.leads && !connection.is_loop,
            from: self.introduce(key, link, private_data),
        };
        self.push(link, Packet::new(Kind::WELCOME, wire::version_word(), wire::encode(&welcome)));
        self.make_ready(key, link, from);
    }

    fn make_ready(&mut self, key: EndpointKey, link: LinkKey, from: Introduction) {
        (self.links[link].phase, self.links[link].is_known) = (link::Phase::Ready, true);
        self.set_link_timer(link, None);
        self.attach(key, link, Some(from.port));
        self.meet(key, from);
        if self.links[link].is_bulk {
            return self.on_lane_ready(key, link);
        }
        self.carry_early(key, link);
        // A lane that the peer could open works, whatever this side found.
        if let Some(lane) = self.links[link].lane().filter(|_| !self.connections[key].is_private) {
            self.connections[key].plans.pardon(lane);
        }
        self.advance_attempt(key);
    }

    pub(super) fn turn_away(&mut self, link: LinkKey, reject: &Reject) {
        if self.links.contains_key(link) {
            self.push(link, Packet::new(Kind::REJECT, wire::version_word(), wire::encode(reject)));
            self.detach(link);
            self.drain_link(link);
            self.set_link_timer(link, Some(clock::after(self.context.settings().handshake_timeout())));
        }
    }

    pub(in crate::engine) fn on_welcome(&mut self, link: LinkKey, word: u64, prefix: &[u8]) {
        let key = self.links[link].connection;
        let Some(connection) = self.connections.get_mut(key) else { return };
        if connection.awaits_dialler() {
            return self.break_link(link, "a check was welcomed");
        }
        let welcome = match read(word, prefix, |welcome: &Welcome| &welcome.from) {
            Ok(welcome) => welcome,
            Err(reason) => return self.break_link(link, &reason),
        };
        if ![0, welcome.from.contact.worker].contains(&connection.peer.contact.worker) {
            return self.break_link(link, "another worker answers there");
        }
        match connection.peer.number {
            // What this side met was the peer's earlier connection. The new one may be sending on this link already.
            Some(number) if number < welcome.from.number && connection.is_connecting() => {
                connection.peer.number = None;
                for stale in connection.links.clone() {
                    if self.links[stale].phase == link::Phase::Ready || (stale != link && self.links[stale].was_relayed)
                    {
                        self.discard_link(stale, "its connection has ended");
                    }
                }
            }
            Some(number) if number != welcome.from.number => return self.try_later(key, link),
            _ => {}
        }
        let connection = &mut self.connections[key];
        if (welcome.acceptor_leads || connection.peer.number.is_none()) && connection.is_connecting() {
            connection.leads = !welcome.acceptor_leads;
        }
        self.make_ready(key, link, welcome.from);
    }

    pub(in crate::engine) fn on_reject(&mut self, link: LinkKey, prefix: &[u8]) {
        let key = self.links[link].connection;
        match wire::decode(prefix) {
            Ok((Reject::Never(reason), _)) => self.break_link(link, &printable(reason)),
            Ok((Reject::Later, _)) => self.try_later(key, link),
            Ok((Reject::Refused(data), _)) => self.fail(key, Error::Rejected(data.into())),
            Ok((Reject::Referred(contact, number), _)) if contact.is_sane() => self.follow(link, contact, number),
            _ => self.break_link(link, "the peer turned the link down"),
        }
    }

    /// The peer's side of the connection is not the one that this link was for.
    fn try_later(&mut self, key: EndpointKey, link: LinkKey) {
        let Some(Phase::Connecting(attempt)) = self.connections.get_mut(key).map(|it| &mut it.phase) else {
            return self.break_link(link, "the peer no longer has this connection");
        };
        if attempt.referral.is_some() {
            return self.fail(key, Error::PeerLost("the worker that accepted the connection has given it up".into()));
        }
        attempt.pause(self.context.settings().handshake_timeout());
        self.discard_link(link, "the peer asked to try later");
        self.forget_silent_peer(key);
        self.advance_attempt(key);
    }
}
