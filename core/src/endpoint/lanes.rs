//! An endpoint's lanes, and the links that serve them.

use laneway_plugin_api::{self as plugin, DeviceFlags};

use super::{Endpoint, Endpoints, Phase};
use crate::Rejection;
use crate::clock::{self, MILLISECOND, Time};
use crate::event::{Event, Timer};
use crate::key::{EndpointKey, LinkKey};
use crate::planner::{End, Lane, Rail, Side};
use crate::transport::Link;

/// How long a lane that has not answered keeps a worse one that has waiting.
pub(crate) const LANE_TIMEOUT: Time = 250 * MILLISECOND;
/// How often a link that was dropped before its welcome is opened again.
pub(crate) const RETRIES: u8 = 2;
/// The most links that one endpoint has at once.
const MAX_LINKS: usize = 256;

impl Endpoint {
    /// Whether `end` of a transfer may use a link. In a loop, the two ends must use a link's two sides.
    fn may_use(&self, link: &Link, end: End) -> bool {
        link.is_bulk && (!self.is_loop || link.opened_here == (end == End::Sender))
    }
}

/// Why a lane has no ready link.
pub(crate) enum NoLink {
    Connecting,
    Unreachable,
}

impl Endpoints {
    /// Every pair of a port here and one of the peer's with the same transport, this side being the sender.
    pub fn lanes(&self, key: EndpointKey) -> Vec<Lane> {
        let theirs = &self.all[key].peer.contact.ports;
        let pairs = self.contact.ports.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
        let alike = pairs.filter(|(ours, theirs)| ours.plugin == theirs.plugin);
        alike.map(|(ours, theirs)| Lane { sender: ours.index, receiver: theirs.index }).collect()
    }

    pub fn is_lane(&self, key: EndpointKey, lane: Lane) -> bool {
        let (ours, theirs) = (self.contact.port(lane.sender), self.all[key].peer.contact.port(lane.receiver));
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours.plugin == theirs.plugin)
    }

    /// Whether the settings on both sides let a lane do more than set others up.
    pub fn carries_data(&self, key: EndpointKey, lane: Lane) -> bool {
        let carries =
            |side: &Side, port: u8| side.devices.get(usize::from(port)).is_some_and(|it| !it.capabilities.is_empty());
        self.is_lane(key, lane)
            && carries(&self.side, lane.sender)
            && self.all[key].peer.side.as_ref().is_none_or(|side| carries(side, lane.receiver))
    }

    pub(super) fn lane_name(&self, endpoint: &Endpoint, lane: Lane) -> String {
        let (ours, theirs) =
            (&self.transport.ports[lane.sender.into()].model, endpoint.peer.contact.port(lane.receiver));
        Lane::name(&ours.plugin, &ours.name, theirs.map_or("?", |port| &port.device))
    }

    /// Disables the lanes that their plugins know cannot work.
    pub fn survey(&mut self, key: EndpointKey) {
        for lane in self.lanes(key) {
            let Some(theirs) = self.all[key].peer.contact.port(lane.receiver) else { continue };
            if self.all[key].is_loop && lane.sender != lane.receiver {
                self.disable_lane(key, lane, "a worker reaches itself by simpler lanes", false);
            } else if let Err(cause) = self.transport.ports.plugin(lane.sender.into()).reaches(&theirs.bytes) {
                self.disable_lane(key, lane, cause.text(), false);
            }
        }
    }

    /// All that keeps a transport from serving this endpoint.
    pub fn unusable_lanes(&self, key: EndpointKey) -> Vec<Rejection> {
        let (endpoint, lanes) = (&self.all[key], self.lanes(key));
        let disabled =
            endpoint.routes.lanes.iter().map(|(lane, why)| Rejection::new(self.lane_name(endpoint, *lane), &**why));
        let unpaired = self.contact.ports.iter().filter(|_| endpoint.peer.contact.worker != 0).filter_map(|ours| {
            let reason = if endpoint.peer.contact.ports.iter().all(|port| port.plugin != ours.plugin) {
                "the peer does not use this transport"
            } else if !lanes.iter().any(|&lane| lane.sender == ours.index && self.carries_data(key, lane)) {
                "the settings on one side let it only set other links up"
            } else if endpoint.peer.side.is_none()
                && self.transport.ports[ours.index.into()].model.has(DeviceFlags::RELAYED)
            {
                "it needs another transport to set its links up"
            } else {
                return None;
            };
            Some(Rejection::new(format!("{}/{}", ours.plugin, ours.device), reason))
        });
        disabled.chain(unpaired).chain(self.unused()).collect()
    }

    /// Starts a link on a lane, or disables the lane.
    pub fn open_link(&mut self, key: EndpointKey, lane: Lane, is_bulk: bool) -> Option<LinkKey> {
        self.start_link(key, lane, is_bulk)?.map_err(|cause| self.disable_lane(key, lane, cause.text(), true)).ok()
    }

    /// `None` means that the peer has no such port.
    fn start_link(&mut self, key: EndpointKey, lane: Lane, is_bulk: bool) -> Option<plugin::Result<LinkKey>> {
        let address = &self.all[key].peer.contact.port(lane.receiver)?.bytes;
        let link = match self.transport.add_link(lane.sender.into(), true, |plugin| plugin.connect(address)) {
            Ok(link) => link,
            Err(cause) => return Some(Err(cause)),
        };
        let endpoint = &mut self.all[key];
        endpoint.links_named = endpoint.links_named.wrapping_add(1).max(1);
        // Each side has its own half of the names, even if a worker has dialled itself.
        let is_first = (self.contact.worker, !endpoint.is_accepted) < (endpoint.peer.contact.worker, true);
        self.transport.set_name(link, endpoint.links_named << 1 | u32::from(is_first), is_bulk);
        self.attach(key, link, Some(lane.receiver));
        // A relayed link cannot come up before the peer has polled, so its time runs from the peer's answer.
        let is_timed = is_bulk && !self.transport.port_of(link).model.has(DeviceFlags::RELAYED);
        self.events.set_timer(Timer::Link(link), is_timed.then(|| clock::now() + LANE_TIMEOUT));
        Some(Ok(link))
    }

    pub fn attach(&mut self, key: EndpointKey, link: LinkKey, remote: Option<u8>) {
        self.transport.attach(link, key, remote);
        let links = &mut self.all[key].links;
        if !links.contains(&link) {
            links.push(link);
        }
        if links.len() > MAX_LINKS {
            self.transport.abort(link, "the endpoint has too many links");
        }
    }

    /// Parts a link from its endpoint, so that its end means nothing there.
    pub fn detach(&mut self, link: LinkKey) {
        if let Some(endpoint) = self.all.get_mut(self.transport.detach(link, None)) {
            endpoint.links.retain(|other| *other != link);
        }
    }

    /// Ends a link that its endpoint has no use for.
    pub fn discard_link(&mut self, link: LinkKey, reason: &str) {
        self.detach(link);
        self.transport.abort(link, reason);
    }

    pub fn links_of(&self, key: EndpointKey) -> impl Iterator<Item = (LinkKey, &Link)> {
        self.all[key].links.iter().map(|&link| (link, &self.transport[link]))
    }

    pub fn link_named(&self, key: EndpointKey, name: u32, end: End) -> Option<LinkKey> {
        let endpoint = self.all.get(key)?;
        let link = match (name, end) {
            (0, End::Sender) => endpoint.control,
            (0, End::Receiver) => endpoint.inbound,
            _ => self.links_of(key).find(|(_, link)| link.name == name && endpoint.may_use(link, end))?.0,
        };
        self.transport.get(link)?.is_open().then_some(link)
    }

    /// A ready link on a lane, with its name. If the lane has none yet, one is started.
    pub fn link_on(&mut self, key: EndpointKey, lane: Lane, end: End) -> Option<(LinkKey, u32)> {
        let lane = if end == End::Sender { lane } else { lane.reversed() };
        let endpoint = self.all.get(key).filter(|it| matches!(it.phase, Phase::Open | Phase::Closing))?;
        if endpoint.lane == Some(lane) {
            return Some((self.link_named(key, 0, end)?, 0));
        }
        let on_lane = || self.links_of(key).filter(|(_, link)| link.lane() == Some(lane));
        // If both sides opened one at once, both choose the same.
        let ready = on_lane().filter(|(_, link)| link.is_ready() && endpoint.may_use(link, end));
        let ready = ready.map(|(key, link)| (key, link.name)).min_by_key(|&(_, name)| name);
        // A relayed link that the peer has opened may be dead, which only the peer would notice soon.
        let is_relayed = self.transport.ports[lane.sender.into()].model.has(DeviceFlags::RELAYED);
        let has_link = on_lane().any(|(_, link)| link.opened_here || link.is_ready() || !is_relayed);
        if !has_link && self.open_link(key, lane, true).is_none() {
            self.disable_lane(key, lane, "the peer has no such port", false);
        }
        ready
    }

    /// The same for a rail, which may be a lane's second link.
    pub fn link_for(&mut self, key: EndpointKey, rail: &Rail, end: End) -> Option<(LinkKey, u32)> {
        let first = self.link_on(key, rail.lane, end)?;
        if !rail.is_twin {
            return Some(first);
        }
        let (endpoint, lane) = (&self.all[key], self.transport[first.0].lane()?);
        let others =
            || self.links_of(key).filter(|&(link, it)| link != first.0 && it.is_bulk && it.lane() == Some(lane));
        let ready = others().filter(|(_, link)| link.is_ready() && endpoint.may_use(link, end));
        let ready = ready.map(|(key, link)| (key, link.name)).min_by_key(|&(_, name)| name);
        if others().next().is_none() && !endpoint.routes.lacks_twins && !endpoint.is_loop {
            self.all[key].routes.lacks_twins = self.start_link(key, lane, true).is_none_or(|link| link.is_err());
        }
        ready
    }

    /// Whether a link is up on a lane, so that the trouble of another there says nothing against it.
    pub(super) fn has_ready_link_on(&self, key: EndpointKey, lane: Lane) -> bool {
        self.links_of(key).any(|(_, link)| link.is_ready() && link.lane() == Some(lane))
    }

    /// Like [`Endpoints::link_on`], for a lane that no other can stand in for.
    pub fn sole_link_on(&mut self, key: EndpointKey, lane: Lane) -> Result<LinkKey, NoLink> {
        // A lane is also disabled while its link is only slow to come up, and after a race that it lost.
        let is_alive =
            |all: &Endpoints| !all[key].is_disabled(lane) || all.links_of(key).any(|(_, it)| it.lane() == Some(lane));
        let may_try = self.all[key].routes.retry_loser(lane) || is_alive(self);
        let link = may_try.then(|| self.link_on(key, lane, End::Sender)).flatten();
        link.map(|(link, _)| link).ok_or_else(|| if is_alive(self) { NoLink::Connecting } else { NoLink::Unreachable })
    }

    /// A bulk link has come up.
    pub fn on_lane_ready(&mut self, key: EndpointKey, lane: Lane) {
        self.on_working_lane(key, lane);
        self.all[key].routes.forget_drops(lane);
        if self.all[key].routes.enable(lane) {
            self.forget_fallback(key, &self.lane_name(&self.all[key], lane));
            self.plan_short_sends(key);
        }
        self.events.push(Event::LanesChanged(key));
        self.wake(key);
    }

    /// A bulk link is slow to come up. Transfers go on without it, and its lane is enabled again if it does.
    pub fn on_slow_link(&mut self, link: LinkKey) {
        let key = self.transport[link].endpoint;
        if let Some(lane) = self.transport[link].lane().filter(|&lane| !self.has_ready_link_on(key, lane)) {
            self.on_silent_lane(key, lane);
            self.disable_lane(key, lane, "it has not answered yet", true);
            self.events.push(Event::LanesChanged(key));
        }
    }
}
