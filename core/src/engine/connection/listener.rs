//! Listening on a socket address, and answering the connection requests that come.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::EndpointId;
use super::attempt::Attempt;
use crate::address::Contact;
use crate::engine::{Engine, LinkKey, RequestKey, Status, link};
use crate::request::State;
use crate::wire::{Introduction, MAX_PRIVATE_DATA, Reject};
use crate::{Error, Map, Rejection, Result};

/// The most connection requests that wait for one listener's user.
const BACKLOG: usize = 4096;

/// A connection request.
pub(crate) struct Knock {
    link: LinkKey,
    pub from: String,
    /// The address here that it came to.
    pub to: Option<SocketAddr>,
    peer: Introduction,
}

impl Knock {
    pub fn private_data(&self) -> &[u8] {
        &self.peer.private_data
    }
}

#[derive(Default)]
struct Listener {
    knocks: VecDeque<Knock>,
    /// Requests that end once there is a knock.
    watchers: Vec<RequestKey>,
}

#[derive(Default)]
pub(in crate::engine) struct Listeners {
    /// The port that listens and dials.
    pub(super) port: Option<usize>,
    all: Map<u64, Listener>,
}

pub(super) fn check_private_data(private_data: &[u8]) -> Result<Vec<u8>> {
    match private_data.len() {
        0..=MAX_PRIVATE_DATA => Ok(private_data.into()),
        length => Err(Error::invalid(format_args!(
            "{length} bytes of private data are more than the {MAX_PRIVATE_DATA} allowed"
        ))),
    }
}

impl Engine {
    pub(super) fn socket_port(&mut self) -> Result<usize> {
        if let Some(port) = self.listeners.port {
            return Ok(port);
        }
        // If the listener's own link has to carry the data, a network device's figures describe it best.
        let usable = self.ports.iter().enumerate().filter(|(_, port)| port.listens && !port.is_broken);
        let port = match usable.min_by_key(|(_, port)| port.model.has(laneway_plugin_api::DeviceFlags::SAME_HOST)) {
            Some((port, _)) => port,
            None => {
                let none = || format!("no transport here takes socket addresses:{}", Rejection::list(&self.unused()));
                let device = self.context.0.standby_device().ok_or_else(|| Error::Unreachable(none().into()))?;
                let port = self.ports.open(&self.context, device).map_err(Error::failed)?;
                self.sleeper.as_ref().map_or(Ok(()), |sleeper| sleeper.watch(&self.ports[port].plugin))?;
                port
            }
        };
        Ok(*self.listeners.port.insert(port))
    }

    /// Binds the first of `addresses` that can be bound, and returns the listener's id and that address.
    pub fn listen(&mut self, addresses: &[SocketAddr]) -> Result<(u64, SocketAddr)> {
        let (port, id) = (self.socket_port()?, self.next_serial());
        let mut causes = Vec::new();
        let bound = addresses.iter().find_map(|&address| {
            self.ports.used(port).listen(id, address).map_err(|cause| causes.push(cause.to_string())).ok()
        });
        let bound = bound.ok_or_else(|| Error::failed(causes.join("; ")))?;
        self.listeners.all.insert(id, Listener::default());
        Ok((id, bound))
    }

    pub fn unlisten(&mut self, id: u64) {
        let (Some(listener), Some(port)) = (self.listeners.all.remove(&id), self.listeners.port) else { return };
        self.ports[port].plugin.unlisten(id);
        for knock in listener.knocks {
            self.turn_away(knock.link, &Reject::Never("the listener has closed".into()));
        }
        for watcher in listener.watchers {
            self.requests.finish(watcher, Err(Error::Closed));
        }
        self.settle();
    }

    pub(in crate::engine) fn close_listeners(&mut self) {
        self.listeners.all.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.unlisten(id));
    }

    pub(super) fn on_knock(&mut self, link: LinkKey, id: u64, from: String, peer: Introduction) -> Result<(), Reject> {
        let listener =
            self.listeners.all.get_mut(&id).ok_or_else(|| Reject::Never("the listener has closed".into()))?;
        if listener.knocks.len() >= BACKLOG {
            listener.knocks.retain(|knock| self.links.contains_key(knock.link));
        }
        if listener.knocks.len() >= BACKLOG {
            return Err(Reject::Later);
        }
        (self.links[link].phase, self.links[link].is_known) = (link::Phase::Knocking, true);
        let to = self.ports[self.links[link].port].plugin.local_address(self.links[link].id).ok();
        listener.knocks.push_back(Knock { link, from, to, peer });
        for watcher in std::mem::take(&mut listener.watchers) {
            self.requests.finish(watcher, Ok(()));
        }
        Ok(())
    }

    /// The oldest connection request whose sender is still there.
    pub fn next_knock(&mut self, id: u64) -> Option<Knock> {
        let knocks = &mut self.listeners.all.get_mut(&id)?.knocks;
        std::iter::from_fn(|| knocks.pop_front()).find(|knock| self.links.contains_key(knock.link))
    }

    /// A request that ends once the listener has a connection request.
    pub fn await_knock(&mut self, id: u64) -> crate::request::Started {
        match self.listeners.all.get_mut(&id) {
            Some(listener) if listener.knocks.is_empty() => {
                let request = self.requests.start(State::Detached, 0).key();
                listener.watchers.retain(|&watcher| !self.requests.is_done(watcher));
                listener.watchers.push(request);
                self.started(request)
            }
            listener => {
                let result = listener.map(drop).ok_or(Error::Closed);
                crate::request::Started::Pending(self.requests.ended(Status::default(), result))
            }
        }
    }

    pub fn accept(&mut self, knock: Knock, private_data: &[u8]) -> Result<EndpointId> {
        if !self.links.get(knock.link).is_some_and(|link| link.is_open()) {
            return Err(Error::PeerLost("it went away before it was accepted".into()));
        }
        let added = check_private_data(private_data)
            .and_then(|data| Ok((self.add_connection(Contact::default(), None, Attempt::default())?, data)));
        let (key, private_data) = added.inspect_err(|_| drop(self.reject(&knock, &[])))?;
        self.hold_open(key);
        self.welcome(key, knock.link, knock.peer, private_data);
        self.settle();
        Ok(self.connections[key].id)
    }

    /// Makes this side of a connection that another worker's listener was asked for. Returns what to refer the peer to.
    fn adopt(&mut self, peer: Introduction) -> Result<(EndpointId, Reject)> {
        let attempt = Attempt::adopting(self.context.settings().handshake_timeout());
        let key = self.add_connection(Contact::default(), None, attempt)?;
        self.hold_open(key);
        self.meet(key, peer);
        self.advance_attempt(key);
        Ok((self.connections[key].id, Reject::Referred(self.contact.clone(), self.connections[key].number)))
    }

    /// Has another worker [adopt](Engine::adopt) a connection request.
    pub fn refer(&mut self, knock: Knock, other: &mut Engine) -> Result<EndpointId> {
        let (id, answer) = match other.adopt(knock.peer) {
            Ok((id, referral)) => (Ok(id), referral),
            Err(error) => (Err(error), Reject::Refused(Vec::new())),
        };
        self.turn_away(knock.link, &answer);
        self.settle();
        id
    }

    /// Turns a request down, with no private data if that is too long.
    pub fn reject(&mut self, knock: &Knock, private_data: &[u8]) -> Result<()> {
        let private_data = check_private_data(private_data);
        self.turn_away(knock.link, &Reject::Refused(private_data.clone().unwrap_or_default()));
        self.settle();
        private_data.map(drop)
    }
}
