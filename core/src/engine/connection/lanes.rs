//! A connection's lanes, and the links that serve them.

use laneway_plugin_api::DeviceFlags;
use slotmap::Key;

use super::attempt::PATIENCE;
use super::{Connection, Phase};
use crate::engine::link::{self, Link};
use crate::engine::{ConnectionKey, Engine, LinkKey};
use crate::planner::{End, Lane};
use crate::wire::{Control, Violation};
use crate::{Error, Rejection, clock};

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
    pub(super) fn lanes(&self, key: ConnectionKey) -> Vec<Lane> {
        let theirs = &self.connections[key].peer.contact.ports;
        let pairs = self.contact.ports.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
        let alike = pairs.filter(|(ours, theirs)| ours.plugin == theirs.plugin);
        alike.map(|(ours, theirs)| Lane { sender: ours.index, receiver: theirs.index }).collect()
    }

    pub(super) fn is_lane(&self, key: ConnectionKey, lane: Lane) -> bool {
        let (ours, theirs) = (self.contact.port(lane.sender), self.connections[key].peer.contact.port(lane.receiver));
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours.plugin == theirs.plugin)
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
    pub(super) fn survey(&mut self, key: ConnectionKey) {
        for lane in self.lanes(key) {
            let connection = &self.connections[key];
            let Some(theirs) = connection.peer.contact.port(lane.receiver) else { continue };
            let port = &mut self.ports[lane.sender.into()];
            if connection.is_loop && (lane.sender != lane.receiver || port.model.has(DeviceFlags::RELAYED)) {
                self.strike_lane(key, lane, "a worker reaches itself by simpler lanes", false);
            } else if let Err(cause) = port.plugin.reaches(&theirs.bytes) {
                self.strike_lane(key, lane, cause.text(), false);
            }
        }
    }

    /// All that keeps a transport from serving this connection.
    pub(super) fn unusable_lanes(&self, key: ConnectionKey) -> Vec<Rejection> {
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
            } else if connection.lane.is_none() && self.ports[ours.index.into()].model.has(DeviceFlags::RELAYED) {
                reasons.push(Rejection::new(name, "it needs another transport to set its links up"));
            }
        }
        [reasons, self.unused()].concat()
    }

    /// Starts a link on a lane, or strikes the lane out.
    pub(super) fn open_link(&mut self, key: ConnectionKey, lane: Lane, is_bulk: bool) -> Option<LinkKey> {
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

    pub(super) fn attach(&mut self, key: ConnectionKey, link: LinkKey, remote: Option<u8>) {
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

    /// Opens the connection, with `control` as its control lane.
    pub(super) fn open(&mut self, key: ConnectionKey, control: LinkKey) {
        let Some(lane) = self.links[control].lane() else { return };
        for link in self.connections[key].links.clone() {
            let it = &self.links[link];
            if link != control && !it.is_bulk && (it.opened_here || !self.connections[key].is_loop) {
                if let Some(slow) = it.lane().filter(|&other| it.phase == link::Phase::Opening && other != lane) {
                    self.strike_lane(key, slow, "it did not answer as soon as another lane", false);
                }
                self.detach(link);
                self.break_link(link, "another link became the control lane");
            }
        }
        let connection = &mut self.connections[key];
        (connection.phase, connection.control, connection.lane) = (Phase::Open, control, Some(lane));
        let Link { port, id, .. } = self.links[control];
        (connection.fast.port, connection.fast.sender) = (port, self.ports[port].plugin.sender(id));
        connection.plans.pardon(lane);
        self.ports[lane.sender.into()].lanes += 1;
        if !connection.is_loop {
            self.listen_on(key, control);
        }
        log!(debug, "connected by {}", self.lane_name(&self.connections[key], lane));
        self.plan_fast_path(key);
        self.wake_link(control);
    }

    fn listen_on(&mut self, key: ConnectionKey, link: LinkKey) {
        (self.connections[key].inbound, self.links[link].is_inbound) = (link, true);
    }

    pub(super) fn on_start(&mut self, key: ConnectionKey, link: LinkKey) -> Result<(), Violation> {
        let connection = &self.connections[key];
        let is_lane = self.links[link].lane().is_some_and(|lane| self.is_lane(key, lane));
        match connection.phase {
            Phase::Connecting(_) if !connection.leads && is_lane => self.open(key, link),
            Phase::Open | Phase::Closing if connection.is_loop && connection.inbound.is_null() => {
                self.listen_on(key, link)
            }
            _ => return Err(Violation("a start is out of place")),
        }
        Ok(())
    }

    /// Whether `end` of a transfer may use a link. In a loop, the two ends must use a link's two sides.
    fn serves(&self, connection: &Connection, link: LinkKey, end: End) -> bool {
        let link = &self.links[link];
        link.is_bulk && (!connection.is_loop || link.opened_here == (end == End::Sender))
    }

    pub(in crate::engine) fn link_named(&self, key: ConnectionKey, name: u32, end: End) -> Option<LinkKey> {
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
    pub(in crate::engine) fn link_on(&mut self, key: ConnectionKey, lane: Lane, end: End) -> Option<(LinkKey, u32)> {
        let lane = if end == End::Sender { lane } else { lane.reversed() };
        let connection = self.connections.get(key).filter(|it| matches!(it.phase, Phase::Open | Phase::Closing))?;
        if connection.lane == Some(lane) {
            return Some((self.link_named(key, 0, end)?, 0));
        }
        let mut on_lane =
            connection.links.iter().copied().filter(|&link| self.links[link].lane() == Some(lane)).peekable();
        if on_lane.peek().is_none() {
            if self.open_link(key, lane, true).is_none() {
                self.strike_lane(key, lane, "the peer has no such port", false);
            }
            return None;
        }
        // If both sides opened one at once, both choose the same.
        let ready =
            on_lane.filter(|&link| self.links[link].phase == link::Phase::Ready && self.serves(connection, link, end));
        let link = ready.min_by_key(|&link| self.links[link].name)?;
        Some((link, self.links[link].name))
    }

    /// A bulk link has come up.
    pub(super) fn on_lane_ready(&mut self, key: ConnectionKey, link: LinkKey) {
        if self.links[link].lane().is_some_and(|lane| self.connections[key].plans.pardon(lane)) {
            self.plan_fast_path(key);
        }
        self.reschedule_fetches(key);
    }

    /// A bulk link is slow to come up. Transfers go on without it, and its lane is pardoned if it does.
    pub(in crate::engine) fn on_slow_lane(&mut self, link: LinkKey) {
        let key = self.links[link].connection;
        if let Some(lane) = self.links[link].lane().filter(|_| self.connections.contains_key(key)) {
            self.strike_lane(key, lane, "it has not answered yet", true);
            self.reschedule_fetches(key);
        }
    }

    pub(in crate::engine) fn on_link_lost(
        &mut self,
        lost: LinkKey,
        link: &Link,
        was: link::Phase,
        reason: &str,
        error: &Error,
    ) {
        let key = link.connection;
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.links.retain(|other| *other != lost);
        match connection.phase {
            Phase::Connecting(_) => self.on_candidate_lost(key, lost, link, was, reason),
            Phase::Failed(_) => {}
            _ if lost == connection.control || lost == connection.inbound => self.fail(key, error.clone()),
            _ => {
                // When the peer closes or dies, its bulk links may end a moment before its control lane.
                let is_news = connection.transfers > 0 && connection.parting_error().is_none();
                if let Some(lane) = link.lane().filter(|&lane| link.is_bulk && connection.lane != Some(lane)) {
                    self.strike_lane(key, lane, reason, is_news);
                }
            }
        }
    }

    /// Sends a plugin's set-up message to the other end of its link, over one that is up.
    pub(in crate::engine) fn relay_setup(&mut self, key: LinkKey, message: &[u8]) {
        let Some(link) = self.links.get_mut(key) else { return };
        let (Some(connection), Some(lane)) = (self.connections.get(link.connection), link.lane()) else { return };
        let first = !std::mem::replace(&mut link.was_relayed, true);
        let setup = Control::Setup {
            name: link.name,
            sender: lane.sender,
            receiver: lane.receiver,
            first,
            message: message.into(),
        };
        let mut carriers = [connection.control].into_iter().chain(connection.links.iter().copied());
        match carriers.find(|&link| self.links.get(link).is_some_and(|link| link.phase == link::Phase::Ready)) {
            Some(carrier) => self.tell_on(carrier, &setup),
            None => self.break_link(key, "no link is left to set it up"),
        }
    }

    /// Hands a relayed message to the plugin. `lane` has this side as the sender.
    pub(super) fn on_setup(
        &mut self,
        key: ConnectionKey,
        name: u32,
        lane: Lane,
        first: bool,
        message: &[u8],
    ) -> Result<(), Violation> {
        let port = lane.sender.into();
        if !self.is_lane(key, lane) || !self.ports[port].model.has(DeviceFlags::RELAYED) {
            return Err(Violation("a set-up message is for no relayed lane"));
        }
        let is_it = |&link: &LinkKey| self.links[link].name == name && self.links[link].lane() == Some(lane);
        match self.connections[key].links.iter().copied().find(is_it).filter(|_| !first) {
            Some(link) => {
                if let Err(cause) = self.ports.used(port).setup(Some(self.links[link].id), message) {
                    self.link_failed(link, &cause);
                }
            }
            None if first => match self.ports.make_link(port, |plugin| plugin.setup(None, message)) {
                Ok(id) => {
                    let link = self.add_link(port, id, false);
                    (self.links[link].name, self.links[link].was_relayed) = (name, true);
                    self.set_link_timer(link, Some(clock::after(self.context.settings().handshake_timeout())));
                    self.attach(key, link, Some(lane.receiver));
                }
                Err(cause) => self.strike_lane(key, lane, cause.text(), true),
            },
            None => {}
        }
        Ok(())
    }
}
