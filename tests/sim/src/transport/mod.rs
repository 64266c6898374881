//! The transport `sim`. Both ends of every link lie in the world's [`Network`]; a port holds only their places.

mod direct;
mod frames;
mod links;
mod madness;
mod offers;
mod poll;
mod port;
mod remote;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::ops::Range;

use laneway_plugin_api::{Code, Error, LinkId, Result, Token, export_plugin};
pub use madness::Madness;
use slab::Slab;

use crate::domain::SimDomain;
use crate::state::{Delay, Site};

export_plugin!(transport "sim": SimDomain<port::SimPort>);

/// A link's place in [`Network::links`].
type At = usize;

#[derive(Default)]
pub(crate) struct Network {
    /// By serial number.
    ports: BTreeMap<u64, PortState>,
    links: Slab<Link>,
    /// By port number, since a world has one socket address space: the port, and its name for the listener.
    listeners: BTreeMap<u16, (u64, u64)>,
    pub(crate) holds_next_accept: bool,
    direct: direct::Direct,
}

struct PortState {
    site: Site,
    /// By link number.
    links: Slab<At>,
    polls: usize,
    /// Its process was killed, so no link leads to it or from it.
    is_dead: bool,
}

/// One end of a link.
struct Link {
    site: Site,
    id: LinkId,
    /// The other end, for as long as the two are joined.
    peer: Option<At>,
    /// What a relayed link waits for.
    awaits: Option<links::Awaited>,
    /// Its first event, until that is reported.
    opening: Option<(Delay, Opening)>,
    /// That event waits for the test.
    is_held: bool,
    /// How long a link that gets no answer goes on trying.
    patience: Option<Delay>,
    up: bool,
    /// Whether the host has closed it.
    closed: bool,
    /// Why it goes down, once what has arrived is reported.
    ending: Option<Error>,
    /// Whether it has been reported down.
    down: bool,
    /// The tokens of its pending operations.
    tokens: BTreeSet<Token>,
    news: VecDeque<News>,
    frames: frames::Queues,
    /// What this end has offered, by ticket.
    offers: BTreeMap<u64, offers::Offer>,
    remote: remote::Queues,
}

enum Opening {
    Up,
    Accepted { listener: u64, peer: SocketAddr },
}

/// An event that waits for room in a poll.
enum News {
    Setup(Vec<u8>),
    Sent(u64),
    Completion(Token, Result<u64>),
}

impl Network {
    pub(crate) fn held(&self) -> impl Iterator<Item = (Site, String)> {
        let links = self.links.iter().filter(|(_, link)| !link.down);
        links.map(|(_, link)| (link.site, format!("link {}", link.id))).chain(self.direct.held())
    }

    pub(crate) fn release_accepts(&mut self) {
        self.holds_next_accept = false;
        self.links.iter_mut().for_each(|(_, link)| link.is_held = false);
    }

    pub(crate) fn cut(&mut self, device: usize) {
        let on_device = self.links.iter().filter(|(_, link)| link.site.device == device);
        let ends: Vec<At> = on_device.flat_map(|(at, link)| [Some(at), link.peer]).flatten().collect();
        for at in ends {
            self.sever(at, &Code::LinkDown.because("the test cut the link"));
            self.links[at].frames = frames::Queues::default();
        }
    }

    pub(crate) fn kill(&mut self, ports: Range<u64>) {
        self.listeners.retain(|_, (owner, _)| !ports.contains(owner));
        self.direct.kill(|port| ports.contains(&port));
        let mut ends = Vec::new();
        for (_, port) in self.ports.range_mut(ports) {
            port.is_dead = true;
            ends.extend(port.links.iter().map(|(_, &at)| at));
        }
        for at in ends {
            if let Some(peer) = self.links[at].peer {
                self.links[peer].frames.inbox.retain(|frame| frame.is_safe);
            }
            self.sever(at, &Code::LinkDown.because("the process was killed"));
        }
    }

    /// Parts a link's ends and abandons their operations. What has reached either end stays there.
    fn sever(&mut self, at: At, why: &Error) {
        for end in [Some(at), self.links[at].peer].into_iter().flatten() {
            let link = &mut self.links[end];
            (link.peer, link.awaits, link.remote) = (None, None, remote::Queues::default());
            link.offers.clear();
            link.frames.outbox.clear();
            link.ending.get_or_insert_with(|| why.clone());
        }
    }

    fn complete(&mut self, at: At, token: Token, result: Result<u64>) {
        self.links[at].news.push_back(News::Completion(token, result));
    }
}
