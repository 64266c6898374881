//! A connection's lanes, and the links that serve them.

use laneway_plugin_api::DeviceFlags;

use super::attempt::RETRIES;
use super::race::PATIENCE;
use super::{Connection, Phase};
use crate::engine::link::{self, Link};
use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::planner::{End, Lane, Side};
use crate::{Rejection, clock};

/// The most links that one connection has at once.
const MAX_LINKS: usize = 256;

impl Link {
    /// Its lane, this side being the sender.
    pub fn lane(&self) -> Option<Lane> {
        Some(Lane { sender: self.port as u8, receiver: self.remote? })
    }
}

impl Engine {
    /// Every pair of a port here and one of the peer's with the same transport, this side being the sender.
    pub(super) fn lanes(&self, key: EndpointKey) -> Vec<Lane> {
        let theirs = &self.connections[key].peer.contact.ports;
        let pairs = self.contact.ports.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
        let alike = pairs.filter(|(ours, theirs)| ours.plugin == theirs.plugin);
        alike.map(|(ours, theirs)| Lane { sender: ours.index, receiver: theirs.index }).collect()
    }

    pub(super) fn is_lane(&self, key: EndpointKey, lane: Lane) -> bool {
        let (ours, theirs) = (self.contact.port(lane.sender), self.connections[key].peer.contact.port(lane.receiver));
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours.plugin == theirs.plugin)
    }

    /// Whether the settings on both sides let a lane do more than set others up.
    pub(super) fn carries_data(&self, key: EndpointKey, lane: Lane) -> bool {
        let carries =
            |side: &Side, port: u8| side.devices.get(usize::from(port)).is_some_and(|it| !it.capabilities.is_empty());
        self.is_lane(key, lane)
            && carries(&self.side, lane.sender)
            && self.connections[key].peer.side.as_ref().is_none_or(|side| carries(side, lane.receiver))
    }

    pub(super) fn lane_name(&self, connection: &Connection, lane: Lane) -> String {
        let ours = &self.ports[lane.sender.into()].model;
        Lane::name(
            &ours.plugin,
            &ours.name,
            connection.peer.contact.port(lane.receiver).map_or("?", |port| &port.device),
        )
    }

    /// Strikes out the lanes that their plugins know cannot work.
    pub(super) fn survey(&mut self, key: EndpointKey) {
        for lane in self.lanes(key) {
            let connection = &self.connections[key];
            let Some(theirs) = connection.peer.contact.port(lane.receiver) else { continue };
            let port = &mut self.ports[lane.sender.into()];
            if connection.is_loop && lane.sender != lane.receiver {
                self.strike_lane(key, lane, "a worker reaches itself by simpler lanes", false);
            } else if let Err(cause) = port.plugin.reaches(&theirs.bytes) {
                self.strike_lane(key, lane, cause.text(), false);
            }
        }
    }

    /// All that keeps a transport from serving this connection.
    pub(super) fn unusable_lanes(&self, key: EndpointKey) -> Vec<Rejection> {
        let connection = &self.connections[key];
        let struck = connection
            .plans
            .struck_lanes()
            .map(|(lane, reason)| Rejection::new(self.lane_name(connection, lane), reason));
        let mut reasons: Vec<_> = struck.collect();
        let theirs = &connection.peer.contact.ports;
        for ours in self.contact.ports.iter().filter(|_| connection.peer.contact.worker != 0) {
            let name = format!("{}/{}", ours.plugin, ours.device);
            if theirs.iter().all(|port| port.plugin != ours.plugin) {
                reasons.push(Rejection::new(name, "the peer does not use this transport"));
            } else if !self.lanes(key).iter().any(|&lane| lane.sender == ours.index && self.carries_data(key, lane)) {
                reasons.push(Rejection::new(name, "the settings on one side let it only set other links up"));
            } else if connection.peer.side.is_none() && self.ports[ours.index.into()].model.has(DeviceFlags::RELAYED) {
                reasons.push(Rejection::new(name, "it needs another transport to set its links up"));
            }
        }
        [reasons, self.unused()].concat()
    }

    /// Starts a link on a lane, or strikes the lane out.
    pub(super) fn open_link(&mut self, key: EndpointKey, lane: Lane, is_bulk: bool) -> Option<LinkKey> {
        let address = &self.connections[key].peer.contact.port(lane.receiver)?.bytes;
        let port = lane.sender.into();
        let connected = self.ports.make_link(port, |plugin| plugin.connect(address));
        let id = connected.map_err(|cause| self.strike_lane(key, lane, cause.text(), true)).ok()?;
        let link = self.add_link(port, id, true);
        let connection = self.connections.get_mut(key)?;
        connection.links_named = connection.links_named.wrapping_add(1).max(1);
        // Each side has its own half of the names. A worker that has dialled itself tells its sides apart by who leads.
        let is_first = (self.contact.worker, connection.leads) < (connection.peer.contact.worker, true);
        let name = connection.links_named << 1 | u32::from(is_first);
        (self.links[link].name, self.links[link].is_bulk) = (name, is_bulk);
        self.attach(key, link, Some(lane.receiver));
        if is_bulk {
            self.set_link_timer(link, Some(clock::now() + PATIENCE));
        }
        Some(link)
    }

    pub(super) fn attach(&mut self, key: EndpointKey, link: LinkKey, remote: Option<u8>) {
        (self.links[link].connection, self.links[link].remote) = (key, remote);
        let links = &mut self.connections[key].links;
        if !links.contains(&link) {
            links.push(link);
        }
        if links.len() > MAX_LINKS {
            self.break_link(link, "the connection has too many links");
        }
    }

    /// Parts a link from its connection, so that its end means nothing there.
    pub(super) fn detach(&mut self, link: LinkKey) {
        let key = std::mem::take(&mut self.links[link].connection);
        self.links[link].is_inbound = false;
        if let Some(connection) = self.connections.get_mut(key) {
            connection.links.retain(|other| *other != link);
        }
    }

    /// Ends a link that its connection has no use for.
    pub(super) fn discard_link(&mut self, link: LinkKey, reason: &str) {
        self.detach(link);
        self.break_link(link, reason);
    }

    pub(super) fn has_ready_link(&self, key: EndpointKey) -> bool {
        self.connections[key].links.iter().any(|&link| self.links[link].phase == link::Phase::Ready)
    }

    /// Whether `end` of a transfer may use a link. In a loop, the two ends must use a link's two sides.
    fn serves(&self, connection: &Connection, link: LinkKey, end: End) -> bool {
        let link = &self.links[link];
        link.is_bulk && (!connection.is_loop || link.opened_here == (end == End::Sender))
    }

    pub(in crate::engine) fn link_named(&self, key: EndpointKey, name: u32, end: End) -> Option<LinkKey> {
        let connection = self.connections.get(key)?;
        let found = match (name, end) {
            (0, End::Sender) => Some(connection.control),
            (0, End::Receiver) => Some(connection.inbound),
            _ => connection
                .links
                .iter()
                .copied()
                .find(|&link| self.links[link].name == name && self.serves(connection, link, end)),
        };
        found.filter(|&link| self.links.get(link).is_some_and(Link::is_open))
    }

    /// A ready link on a lane, with its name. If the lane has none yet, one is started.
    pub(in crate::engine) fn link_on(&mut self, key: EndpointKey, lane: Lane, end: End) -> Option<(LinkKey, u32)> {
        let lane = if end == End::Sender { lane } else { lane.reversed() };
        let connection = self.connections.get(key).filter(|it| matches!(it.phase, Phase::Open | Phase::Closing))?;
        if connection.lane == Some(lane) {
            return Some((self.link_named(key, 0, end)?, 0));
        }
        let (mut is_started, mut ready) = (false, None::<(LinkKey, u32)>);
        for &candidate in &connection.links {
            let link = &self.links[candidate];
            let is_on_lane = link.lane() == Some(lane);
            is_started |= is_on_lane;
            // If both sides opened one at once, both choose the same.
            let is_first = ready.is_none_or(|(_, name)| link.name < name);
            if is_on_lane && is_first && link.phase == link::Phase::Ready && self.serves(connection, candidate, end) {
                ready = Some((candidate, link.name));
            }
        }
        if !is_started && self.open_link(key, lane, true).is_none() {
            self.strike_lane(key, lane, "the peer has no such port", false);
        }
        ready
    }

    /// A bulk link has come up.
    pub(super) fn on_lane_ready(&mut self, key: EndpointKey, link: LinkKey) {
        let (lane, plans) = (self.links[link].lane(), &mut self.connections[key].plans);
        plans.retries().dropped.retain(|&other| Some(other) != lane);
        if lane.is_some_and(|lane| plans.pardon(lane)) {
            self.plan_fast_path(key);
        }
        self.reschedule_fetches(key);
        self.wake_link(self.connections[key].control);
    }

    /// An acceptor drops a link that stays silent, as one does while this side is not polling. Says whether to go on.
    pub(super) fn forgive_drop(&mut self, key: EndpointKey, lane: Lane) -> bool {
        let plans = &mut self.connections[key].plans;
        let is_forgiven = plans.retries().dropped.iter().filter(|&&other| other == lane).count() < RETRIES.into();
        if is_forgiven {
            plans.retries().dropped.push(lane);
            plans.pardon(lane);
        }
        is_forgiven
    }

    /// A bulk link is slow to come up. Transfers go on without it, and its lane is pardoned if it does.
    pub(in crate::engine) fn on_slow_lane(&mut self, link: LinkKey) {
        let key = self.links[link].connection;
        if let Some(lane) = self.links[link].lane().filter(|_| self.connections.contains_key(key)) {
            self.strike_lane(key, lane, "it has not answered yet", true);
            self.reschedule_fetches(key);
        }
    }
}
