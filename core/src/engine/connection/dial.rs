//! Connecting to a listener. Its link carries the handshake; then the best lane takes over.

use std::net::SocketAddr;

use slotmap::Key;

use super::attempt::Attempt;
use super::listener::check_private_data;
use super::{Connection, EndpointId, Phase};
use crate::address::Contact;
use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::{Error, Rejection, Result};

impl Connection {
    pub(super) fn referral(&self) -> Option<u64> {
        if let Phase::Connecting(attempt) = &self.phase { attempt.referral } else { None }
    }
}

impl Engine {
    pub fn dial(
        &mut self,
        addresses: Vec<SocketAddr>,
        from: Option<SocketAddr>,
        private_data: &[u8],
    ) -> Result<EndpointId> {
        let attempt = Attempt::dialing(addresses.into(), from, check_private_data(private_data)?);
        if self.contact.ports.is_empty() {
            return Err(Error::Unreachable(
                format!("no transport here may carry data:{}", Rejection::list(&self.unused())).into(),
            ));
        }
        self.socket_port()?;
        let key = self.add_connection(Contact::default(), None, attempt)?;
        self.connections[key].leads = true;
        self.hold_open(key);
        self.begin(key)
    }

    /// The local address of the link that an endpoint is dialling on.
    pub fn dialling_address(&mut self, id: EndpointId) -> Option<SocketAddr> {
        let dialed = self.attempt(id.key)?.dialed;
        let link = self.links.get(dialed)?;
        self.ports[link.port].plugin.local_address(link.id).ok()
    }

    /// Makes sure that one of the listener's addresses is being tried, and says whether any was left.
    pub(super) fn dial_next(&mut self, key: EndpointKey) -> bool {
        let (Some(port), Phase::Connecting(attempt)) = (self.listeners.port, &mut self.connections[key].phase) else {
            return false;
        };
        if !attempt.dialed.is_null() && self.links.get(attempt.dialed).is_some_and(|link| link.connection == key) {
            return true;
        }
        while let Some(&address) = attempt.dials.front() {
            match self.ports.make_link(port, |plugin| match attempt.dials_from {
                Some(from) => plugin.dial_from(address, from),
                None => plugin.dial(address),
            }) {
                Ok(id) => {
                    let link = self.add_link(port, id, true);
                    self.attach(key, link, None);
                    if let Phase::Connecting(attempt) = &mut self.connections[key].phase {
                        attempt.dialed = link;
                    }
                    return true;
                }
                Err(cause) => attempt.failed_dials.push(Rejection::new(address.to_string(), cause.text())),
            }
            attempt.dials.pop_front();
        }
        false
    }

    /// Goes on from the listener at the end of `link` to the worker that it names.
    pub(super) fn follow(&mut self, link: LinkKey, contact: Contact, number: u64) {
        let key = self.links[link].connection;
        match self.connections.get_mut(key).map(|it| (&mut it.phase, &mut it.peer)) {
            Some((Phase::Connecting(attempt), peer)) if attempt.dialed == link && peer.number.is_none() => {
                (attempt.dialed, attempt.referral, peer.contact) = (LinkKey::null(), Some(number), contact);
            }
            _ => return self.break_link(link, "it was referred elsewhere, and not by a listener"),
        }
        self.discard_link(link, "the listener has referred it to another worker");
        self.survey(key);
        self.advance_attempt(key);
    }
}
