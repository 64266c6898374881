//! Connecting to a listener. Its link carries the handshake; then the best lane takes over.

use std::net::SocketAddr;

use super::Wiring;
use super::attempt::Attempt;
use super::listener::check_private_data;
use crate::endpoint::Origin;
use crate::key::{EndpointId, EndpointKey, LinkKey};
use crate::wire::Contact;
use crate::{Error, Rejection, Result};

impl Wiring<'_> {
    pub fn dial(
        &mut self,
        addresses: Vec<SocketAddr>,
        dials_from: Option<SocketAddr>,
        private_data: &[u8],
    ) -> Result<EndpointId> {
        let private_data = check_private_data(private_data)?;
        if self.endpoints.contact().ports.is_empty() {
            let reasons = Rejection::list(&self.endpoints.unused());
            return Err(Error::Unreachable(format!("no transport here may carry data:{reasons}").into()));
        }
        self.socket_port()?;
        let attempt = Attempt { leads: true, dials: addresses.into(), dials_from, private_data, ..Attempt::default() };
        let key = self.add(Contact::default(), Origin::Dialled, attempt)?;
        self.endpoints.hold_open(key);
        self.begin(key)
    }

    /// The local address of the link that an endpoint is dialling on.
    pub fn dialling_address(&mut self, id: EndpointId) -> Option<SocketAddr> {
        self.attempt(id.key).map(|attempt| attempt.dialled).and_then(|link| self.local_address(link))
    }

    pub(super) fn local_address(&mut self, link: LinkKey) -> Option<SocketAddr> {
        let (port, id) = self.endpoints.transport.get(link).map(|link| (link.port, link.id))?;
        self.endpoints.transport.ports.plugin(port).local_address(id).ok()
    }

    /// Makes sure that one of the listener's addresses is being tried, and says whether any was left.
    pub(super) fn dial_next(&mut self, key: EndpointKey) -> bool {
        let (Some(port), Some(attempt)) = (self.state.socket_port, &mut self.state.pairs[key].attempt) else {
            return false;
        };
        while self.endpoints.transport.get(attempt.dialled).is_none_or(|link| link.endpoint != key) {
            let Some(&address) = attempt.dials.front() else { return false };
            match self.endpoints.transport.add_link(port, true, |plugin| match attempt.dials_from {
                Some(from) => plugin.dial_from(address, from),
                None => plugin.dial(address),
            }) {
                Ok(link) => {
                    self.endpoints.attach(key, link, None);
                    attempt.dialled = link;
                }
                Err(cause) => {
                    attempt.failed_dials.push(Rejection::new(address.to_string(), cause.text()));
                    attempt.dials.pop_front();
                }
            }
        }
        true
    }

    /// Goes on from the listener at the end of `link` to the worker that it names.
    pub(super) fn follow(&mut self, link: LinkKey, contact: Contact, number: u64) {
        let key = self.link(link).endpoint;
        let is_unmet = self.endpoints.get(key).is_some_and(|endpoint| endpoint.peer.number.is_none());
        let Some(attempt) = self.attempt(key).filter(|attempt| attempt.dialled == link && is_unmet) else {
            return self.abort(link, "it was referred elsewhere, and not by a listener");
        };
        (attempt.dialled, attempt.referral) = (LinkKey::default(), Some(number));
        self.endpoints.peer(key).contact = contact;
        self.endpoints.discard_link(link, "the listener has referred it to another worker");
        self.endpoints.survey(key);
        self.advance(key);
    }
}
