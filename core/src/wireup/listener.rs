//! Listening on a socket address, and answering the connection requests that come.

use std::collections::VecDeque;
use std::net::SocketAddr;

use laneway_plugin_api::DeviceFlags;

use super::Wiring;
use super::attempt::Attempt;
use crate::endpoint::Origin;
use crate::key::{EndpointId, LinkKey, RequestKey};
use crate::request::{Started, State};
use crate::wire::Contact;
use crate::wire::{Introduction, MAX_PRIVATE_DATA, Reject};
use crate::{Error, Rejection, Result, clock};

/// The most connection requests that wait for one listener's user.
const BACKLOG: usize = 4096;
const CLOSED: &str = "the listener has closed";

pub(crate) struct ConnectionRequest {
    link: LinkKey,
    pub from: String,
    /// The address here that it came to.
    pub to: Option<SocketAddr>,
    pub peer: Introduction,
}

#[derive(Default)]
pub(super) struct Listener {
    waiting: VecDeque<ConnectionRequest>,
    /// Requests that end once one waits.
    watchers: Vec<RequestKey>,
}

pub(super) fn check_private_data(private_data: &[u8]) -> Result<Vec<u8>> {
    match private_data.len() {
        0..=MAX_PRIVATE_DATA => Ok(private_data.into()),
        length => Err(Error::invalid(format_args!(
            "{length} bytes of private data are more than the {MAX_PRIVATE_DATA} allowed"
        ))),
    }
}

impl Wiring<'_> {
    pub(super) fn socket_port(&mut self) -> Result<usize> {
        // If the listener's own link has to carry the data, a network device's figures describe it best.
        let usable =
            self.endpoints.transport.ports.iter().enumerate().filter(|(_, port)| port.listens && !port.is_broken);
        let best = usable.min_by_key(|(_, port)| port.model.has(DeviceFlags::SAME_HOST)).map(|(index, _)| index);
        let known = self.state.socket_port.filter(|&port| !self.endpoints.transport.ports[port].is_broken);
        let port = match known.or(best) {
            Some(port) => port,
            None => {
                let none = || {
                    format!("no transport here takes socket addresses:{}", Rejection::list(&self.endpoints.unused()))
                };
                let device = self.state.context.0.standby_device().ok_or_else(|| Error::Unreachable(none().into()))?;
                self.endpoints.transport.ports.open(&self.state.context, device).map_err(Error::failed)?
            }
        };
        Ok(*self.state.socket_port.insert(port))
    }

    /// Binds the first of `addresses` that can be bound, and returns the listener's id and that address.
    pub fn listen(&mut self, addresses: &[SocketAddr]) -> Result<(u64, SocketAddr)> {
        let (port, id, mut causes) = (self.socket_port()?, self.state.next_serial(), Vec::new());
        let plugin = self.endpoints.transport.ports.used(port);
        let bound =
            addresses.iter().find_map(|&it| plugin.listen(id, it).map_err(|cause| causes.push(cause.to_string())).ok());
        let bound = bound.ok_or_else(|| Error::failed(causes.join("; ")))?;
        self.state.listeners.insert(id, Listener::default());
        Ok((id, bound))
    }

    pub fn unlisten(&mut self, id: u64) {
        let (Some(listener), Some(port)) = (self.state.listeners.remove(&id), self.state.socket_port) else { return };
        self.endpoints.transport.ports.plugin(port).unlisten(id);
        listener.waiting.iter().for_each(|it| self.turn_away(it.link, &Reject::Never(CLOSED.into())));
        listener.watchers.iter().for_each(|&watcher| self.state.requests.finish(watcher, Err(Error::Closed)));
    }

    pub fn close_listeners(&mut self) {
        for id in self.state.listeners.keys().copied().collect::<Vec<_>>() {
            self.unlisten(id);
        }
    }

    pub(super) fn on_connection_request(
        &mut self,
        link: LinkKey,
        (id, from): (u64, String),
        peer: Introduction,
    ) -> Result<(), Reject> {
        let to = self.local_address(link);
        let listener = self.state.listeners.get_mut(&id).ok_or_else(|| Reject::Never(CLOSED.into()))?;
        if listener.waiting.len() >= BACKLOG {
            listener.waiting.retain(|it| self.endpoints.transport.get(it.link).is_some());
        }
        if listener.waiting.len() >= BACKLOG {
            return Err(Reject::Later);
        }
        listener.waiting.push_back(ConnectionRequest { link, from, to, peer });
        listener.watchers.drain(..).for_each(|watcher| self.state.requests.finish(watcher, Ok(())));
        self.handshake(link).is_known = true;
        Ok(())
    }

    /// The oldest connection request whose sender is still there.
    pub fn next_connection_request(&mut self, id: u64) -> Option<ConnectionRequest> {
        let waiting = &mut self.state.listeners.get_mut(&id)?.waiting;
        std::iter::from_fn(|| waiting.pop_front()).find(|it| self.endpoints.transport.get(it.link).is_some())
    }

    /// A request that ends once the listener has a connection request.
    pub fn await_connection_request(&mut self, id: u64) -> Started {
        let (requests, request) = (&self.state.requests, self.state.requests.start(State::Detached, 0));
        match self.state.listeners.get_mut(&id) {
            Some(listener) if listener.waiting.is_empty() => {
                listener.watchers.retain(|&watcher| !requests.is_done(watcher));
                listener.watchers.push(request.key());
            }
            listener => requests.finish(request.key(), listener.map(drop).ok_or(Error::Closed)),
        }
        Started::Pending(request)
    }

    pub fn accept(&mut self, request: ConnectionRequest, private_data: &[u8]) -> Result<EndpointId> {
        if !self.endpoints.transport.get(request.link).is_some_and(|link| link.is_open()) {
            return Err(Error::PeerLost("it went away before it was accepted".into()));
        }
        let add = |data| Ok((self.add(Contact::default(), Origin::Accepted, Attempt::default())?, data));
        let (key, private_data) =
            check_private_data(private_data).and_then(add).inspect_err(|_| drop(self.reject(&request, &[])))?;
        self.endpoints.hold_open(key);
        self.welcome(key, request.link, request.peer, private_data);
        Ok(self.endpoints[key].id)
    }

    /// Has another worker take on a connection request, and refers its dialler there.
    pub fn refer(&mut self, request: ConnectionRequest, mut other: Wiring) -> Result<EndpointId> {
        let paused_until = clock::after(other.state.context.settings().handshake_timeout());
        let added = other.add(
            Contact::default(),
            Origin::Accepted,
            Attempt { awaits_dialler: true, paused_until, ..Attempt::default() },
        );
        let key = added.inspect_err(|_| drop(self.reject(&request, &[])))?;
        other.endpoints.hold_open(key);
        other.endpoints.meet(key, request.peer);
        other.advance(key);
        self.turn_away(
            request.link,
            &Reject::Referred(other.endpoints.contact().clone(), other.state.pairs[key].number),
        );
        Ok(other.endpoints[key].id)
    }

    /// Turns a request down, with no private data if that is too long.
    pub fn reject(&mut self, request: &ConnectionRequest, private_data: &[u8]) -> Result<()> {
        let private_data = check_private_data(private_data);
        self.turn_away(request.link, &Reject::Refused(private_data.clone().unwrap_or_default()));
        private_data.map(drop)
    }
}
