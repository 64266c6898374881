//! How ports and links begin and end.

use std::net::{Ipv4Addr, SocketAddr};

use laneway_plugin_api::{Class, Code, DeviceFlags, LinkId, Result, Token};
use slab::Slab;

use super::{At, Link, News, Opening, PortState};
use crate::state::{Delay, Site, State};
use crate::{Call, Reach};

/// The port numbers that a listener on port 0 gets, and that dialled links seem to come from.
const FIRST_FREE_PORT: u16 = 40000;

/// The set-up message that a relayed link waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Awaited {
    serial: u64,
    /// The port that must take the first message.
    target: u64,
}

fn encode(words: [u64; 3]) -> Vec<u8> {
    words.map(u64::to_le_bytes).concat()
}

fn decode(bytes: &[u8]) -> Option<[u64; 3]> {
    let (&[a, b, c], []) = bytes.as_chunks() else { return None };
    Some([a, b, c].map(u64::from_le_bytes))
}

impl State {
    /// Returns the new port's serial number and its address.
    pub(super) fn open_port(&mut self, site: Site) -> (u64, Vec<u8>) {
        let port = self.next_serial();
        self.network.ports.insert(port, PortState { site, links: Slab::new(), polls: 0, is_dead: false });
        (port, encode([self.id, site.device as u64, port]))
    }

    pub(super) fn close_port(&mut self, port: u64) {
        self.network.direct.forget(port);
        self.network.listeners.retain(|_, (owner, _)| *owner != port);
        for (_, at) in self.network.ports.remove(&port).into_iter().flat_map(|port| port.links) {
            self.network.sever(at, &Code::LinkDown.because("the peer's port was closed"));
            self.network.links.remove(at);
        }
    }

    pub(super) fn site(&self, port: u64) -> Site {
        self.network.ports[&port].site
    }

    /// The port that an address names.
    pub(super) fn resolve(&self, port: u64, address: &[u8]) -> Result<u64> {
        match decode(address) {
            Some(_) if self.reach(port) == Reach::RuledOut => {
                Err(Code::Unreachable.because("the device leads nowhere"))
            }
            Some([world, device, target]) if (world, device) == (self.id, self.site(port).device as u64) => Ok(target),
            Some(_) => Err(Code::Unreachable.because("the address is of another device")),
            None => Err(Code::Invalid.because("the address is damaged")),
        }
    }

    pub(super) fn connect(&mut self, port: u64, address: &[u8]) -> Result<LinkId> {
        let target = self.resolve(port, address)?;
        self.start_link(port, Some((target, 0)))
    }

    pub(super) fn dial(&mut self, port: u64, address: SocketAddr) -> Result<LinkId> {
        self.needs_sockets(port)?;
        self.start_link(port, self.network.listeners.get(&address.port()).copied())
    }

    pub(super) fn listen(&mut self, port: u64, listener: u64, mut address: SocketAddr) -> Result<SocketAddr> {
        self.needs_sockets(port)?;
        if listener == 0 {
            return Err(self.violation(self.site(port), "a listener is named 0"));
        }
        let mut numbers =
            if address.port() == 0 { FIRST_FREE_PORT..=u16::MAX } else { address.port()..=address.port() };
        let free = numbers.find(|number| !self.network.listeners.contains_key(number));
        address.set_port(free.ok_or_else(|| Code::Exhausted.because(format!("{address} is in use")))?);
        self.network.listeners.insert(address.port(), (port, listener));
        Ok(address)
    }

    /// Takes the connector's message, which makes this end, or the answer to it, which brings the connector up.
    pub(super) fn setup(&mut self, port: u64, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        let site = self.site(port);
        let Some([near, serial, target]) = decode(message) else {
            return Err(self.violation(site, "a set-up message is damaged"));
        };
        if self.network.ports[&port].is_dead {
            return Err(Code::LinkDown.because("the process was killed"));
        }
        let near = near as At;
        let known = self.network.links.get(near).filter(|near| near.awaits == Some(Awaited { serial, target }));
        let joined = known.ok_or_else(|| Code::LinkDown.because("the link ended during its set-up"))?.peer.is_some();
        let at = match link {
            None if !joined && target == port => {
                let far = self.add_link(port);
                self.join(near, far);
                self.network.links[far].news.push_back(News::Setup(message.into()));
                far
            }
            Some(link) if joined && self.find(port, link)? == near => {
                self.network.links[near].awaits = None;
                near
            }
            _ => return Err(self.violation(site, "a set-up message went to the wrong port or link")),
        };
        self.open_soon(at, Opening::Up);
        Ok(self.network.links[at].id)
    }

    pub(super) fn close(&mut self, port: u64, link: LinkId, graceful: bool) {
        let Ok(at) = self.find(port, link) else { return };
        self.network.links[at].closed = true;
        self.network.links[at].frames.drop_input();
        if !graceful {
            self.network.sever(at, &Code::LinkDown.because("the link was closed by force"));
        }
    }

    /// The link that a number names. One that is free may name another link at any time, so using it is a violation.
    pub(super) fn find(&mut self, port: u64, link: LinkId) -> Result<At> {
        let found = self.network.ports[&port].links.get(link as usize).copied();
        found.ok_or_else(|| {
            let error = self.violation(self.site(port), format!("link {link} was used while its number was free"));
            Code::LinkDown.because(error.to_string())
        })
    }

    /// A link that can carry data, and its other end.
    pub(super) fn usable(&mut self, port: u64, link: LinkId) -> Result<(At, At)> {
        let at = self.find(port, link)?;
        match &self.network.links[at] {
            Link { ending: Some(why), .. } => Err(Code::LinkDown.because(why.to_string())),
            Link { closed: true, .. } => Err(Code::LinkDown.because("the link is closing")),
            Link { up: true, peer: Some(peer), .. } => Ok((at, *peer)),
            _ => Err(self.violation(self.site(port), format!("link {link} was used before it was up"))),
        }
    }

    /// Requires that no pending operation of the port has this token.
    pub(super) fn fresh(&mut self, port: u64, token: Token) -> Result<()> {
        let mut links = self.network.ports[&port].links.iter();
        if links.any(|(_, &at)| self.network.links[at].tokens.contains(&token)) {
            return Err(self.violation(self.site(port), format!("token {token} is already pending")));
        }
        Ok(())
    }

    fn reach(&self, port: u64) -> Reach {
        self.devices[self.site(port).device].spec.reach
    }

    fn is_relayed(&self, port: u64) -> bool {
        self.devices[self.site(port).device].spec.flags.has(DeviceFlags::RELAYED)
    }

    fn needs_sockets(&self, port: u64) -> Result<()> {
        if self.is_relayed(port) { Err(Code::Unsupported.because("a relayed device has no sockets")) } else { Ok(()) }
    }

    /// Starts a link to a port, and to one of its listeners or 0. As with a kernel, that port need not poll.
    fn start_link(&mut self, port: u64, target: Option<(u64, u64)>) -> Result<LinkId> {
        let site = self.site(port);
        let doom = self.strike(site, Call::Connect)?;
        self.count(site, Call::Connect, (Class::HOST, Class::HOST), 0);
        let near = self.add_link(port);
        let is_alive = |port| self.network.ports.get(&port).is_some_and(|port| !port.is_dead);
        let target =
            target.filter(|&(target, _)| is_alive(port) && is_alive(target) && self.reach(port) == Reach::Works);
        match (doom, target) {
            (Some(why), _) => self.network.sever(near, &why),
            (None, None) if self.reach(port) == Reach::Silent => self.network.links[near].patience = Some(Delay(100)),
            (None, None) => self.network.sever(near, &Code::Unreachable.because("nothing is at that address")),
            (None, Some((target, _))) if self.is_relayed(port) => {
                let serial = self.next_serial();
                let link = &mut self.network.links[near];
                link.awaits = Some(Awaited { serial, target });
                link.news.push_back(News::Setup(encode([near as u64, serial, target])));
            }
            (None, Some((target, listener))) => {
                let far = self.add_link(target);
                self.join(near, far);
                self.open_soon(near, Opening::Up);
                let peer = (Ipv4Addr::LOCALHOST, FIRST_FREE_PORT.saturating_add(near as u16)).into();
                self.open_soon(far, Opening::Accepted { listener, peer });
                self.network.links[far].is_held = std::mem::take(&mut self.network.holds_next_accept);
            }
        }
        Ok(self.network.links[near].id)
    }

    fn add_link(&mut self, port: u64) -> At {
        let (site, at) = (self.site(port), self.network.links.vacant_key());
        let id = self.network.ports.get_mut(&port).map_or(0, |port| port.links.insert(at)) as LinkId;
        self.network.links.insert(Link {
            site,
            id,
            peer: None,
            awaits: None,
            opening: None,
            is_held: false,
            patience: None,
            up: false,
            closed: false,
            ending: None,
            down: false,
            tokens: Default::default(),
            news: Default::default(),
            frames: Default::default(),
            offers: Default::default(),
            remote: Default::default(),
        })
    }

    fn join(&mut self, near: At, far: At) {
        self.network.links[near].peer = Some(far);
        self.network.links[far].peer = Some(near);
    }

    fn open_soon(&mut self, at: At, opening: Opening) {
        self.network.links[at].opening = Some((self.delay(self.network.links[at].site), opening));
    }
}
