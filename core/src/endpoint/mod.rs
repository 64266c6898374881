//! Endpoints: the queue of their operations, credit, lanes and routes, flush and fence, and their end.
//!
//! Two workers have at most one pair of endpoints by address on each channel, whichever of them connected, and one more
//! for each that goes through a listener. Only libucp uses a channel other than the first.

mod answers;
mod atomics;
mod close;
mod counters;
mod credit;
mod failure;
mod forced;
mod inspect;
mod lanes;
mod measured;
mod order;
mod queue;
mod rails;
mod recent;
mod routes;
mod send;
mod trial;

use std::collections::VecDeque;
use std::ops::Index;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use answers::Acks;
pub(crate) use answers::Answer;
pub(crate) use atomics::RELAYS;
use close::Closing;
use counters::Tally;
pub use counters::{Counters, LaneCounters};
use credit::{Budget, Credit, Window};
pub(crate) use lanes::NoLink;
pub(crate) use lanes::{LANE_TIMEOUT, RETRIES};
use order::{Order, WorkerFlush};
pub(crate) use order::{WINDOW, cost_of_pieces};
pub(crate) use queue::{Message, Operation, Way};
use recent::Recent;
pub(crate) use routes::Query;
use routes::{Routes, SharedTables};
pub(crate) use send::Outbound;
use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use crate::event::Events;
use crate::key::{EndpointId, EndpointKey, LinkKey, RequestKey};
use crate::message::Store;
use crate::planner::{DeviceModel, Lane, Side};
use crate::process::Process;
use crate::request::Requests;
use crate::transport::Transport;
use crate::wire::{Contact, PortAddress};
use crate::{Context, Error, Map, Rejection, Result};

#[derive(Default)]
enum Phase {
    #[default]
    Connecting,
    Open,
    /// This side has asked to close, and sends nothing new until it hears the answer.
    Closing,
    Failed(Error),
}

/// What wireup has learnt of the other side.
#[derive(Default)]
pub(crate) struct Peer {
    pub contact: Contact,
    /// These three come with its hello or welcome.
    pub process: Option<Box<Process>>,
    pub side: Option<Arc<Side>>,
    pub number: Option<u64>,
    /// From its listener's user.
    pub private_data: Vec<u8>,
}

/// How an endpoint came about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Address { channel: u32 },
    Dialled,
    Accepted,
}

/// What the modules above have under way on an endpoint, which its close waits for.
#[derive(Default)]
pub(crate) struct Activity {
    /// Rendezvous sends and fetches; the sends among them that wait for a match; the fetches from the peer.
    pub transfers: usize,
    pub unmatched: usize,
    pub fetches: usize,
    /// The peer's rendezvous sends that are not finished.
    pub remote_sends: usize,
    /// Its stream has bytes or reads.
    pub has_stream: bool,
}

/// Other modules can read its public fields, and change none.
#[derive(Default)]
pub(crate) struct Endpoint {
    outbound: Rc<Outbound>,
    pub id: EndpointId,
    credit: Credit,
    window: Window,
    received: Tally,
    phase: Phase,
    pub peer: Peer,
    /// It came through a listener, and this was the listener's side.
    pub is_private: bool,
    is_accepted: bool,
    /// It leads from this worker to itself, so that both ends of each link are here.
    pub is_loop: bool,
    pub links: SmallVec<[LinkKey; 2]>,
    /// The control lane's link, out and in. They differ only in a loop.
    pub control: LinkKey,
    pub inbound: LinkKey,
    /// The control lane, this side being the sender.
    pub lane: Option<Lane>,
    links_named: u32,
    routes: Routes,
    /// Bytes of pieces sent and received on each lane, this side being the sender.
    lane_bytes: Vec<(Lane, [u64; 2])>,
    /// Operations that have yet to start, in order, and how many of them were cancelled.
    queue: VecDeque<(RequestKey, Operation)>,
    cancelled: usize,
    /// How many batches of accesses are being held.
    held: u32,
    unanswered: Map<RequestKey, Answer>,
    order: Order,
    activity: Activity,
    closing: Closing,
    /// Requests that fail once nothing more can be sent.
    watchers: Vec<RequestKey>,
}

impl Endpoint {
    pub fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Connecting)
    }

    /// Which of the two workers' pairs by address it belongs to.
    pub fn channel(&self) -> u32 {
        if self.is_private { 0 } else { self.id.origin.wrapping_sub(self.peer.contact.worker) as u32 }
    }
}

pub(crate) struct Endpoints {
    pub transport: Transport,
    all: SlotMap<EndpointKey, Endpoint>,
    contact: Contact,
    side: Arc<Side>,
    /// Devices of the context on which this worker could not open a port.
    unopened: Vec<Rejection>,
    /// The last handle given out. It starts at random, so that no two workers share any.
    handles: u64,
    budget: Budget,
    tables: SharedTables,
    ranges: measured::SharedRanges,
    rails: rails::Rails,
    acks: Acks,
    flushes: Map<RequestKey, WorkerFlush>,
    /// A flush waits for earlier messages only until they have left.
    flushes_messages_locally: bool,
    /// Those with a step of closing to take once they are idle, and those among them that the user has just closed.
    closing: Vec<EndpointKey>,
    just_closed: Vec<EndpointKey>,
    /// Those on which something has happened since the closes were last looked at, if there are many closes.
    touched: Vec<EndpointKey>,
    recent: Recent,
    /// What those that were freed had carried.
    ended: Counters,
    /// Where a header and its payload are put together, to go as one frame.
    joined: Vec<u8>,
    context: Context,
    requests: Rc<Requests>,
    events: Rc<Events>,
}

impl Index<EndpointKey> for Endpoints {
    type Output = Endpoint;

    #[inline]
    fn index(&self, key: EndpointKey) -> &Endpoint {
        &self.all[key]
    }
}

impl Endpoints {
    /// Opens a port on every usable device.
    pub fn new(
        context: &Context,
        requests: &Rc<Requests>,
        events: &Rc<Events>,
        store: &Rc<Store>,
        staging_piece: u64,
    ) -> Result<Endpoints> {
        let mut transport = Transport::new(context.clone(), requests.clone(), events.clone(), store.clone());
        let budget = Budget::new(context.settings().unexpected_limit(), store.clone());
        let mut contact = Contact { worker: crate::secret()?, secret: crate::secret()?, ports: Vec::new() };
        let (eager_limit, cache) = (budget.eager_limit(), context.0.cache_limits);
        let mut side = Side { devices: Vec::new(), eager_limit, staging_piece, cache };
        let mut unopened = Vec::new();
        for device in &context.0.devices {
            let (plugin, name) = (device.model.plugin.as_str(), device.model.name.as_str());
            match transport.ports.open(context, device) {
                Ok(index) => {
                    let bytes = transport.ports[index].plugin.address().into();
                    let address = PortAddress { index: index as u8, plugin: plugin.into(), device: name.into(), bytes };
                    contact.ports.extend(device.model.is_transport.then_some(address));
                    // With no capabilities it is on no route, and is never the control lane.
                    let capabilities = if device.only_sets_up { Vec::new() } else { device.model.capabilities.clone() };
                    side.devices.push(DeviceModel { capabilities, ..device.model.clone() });
                }
                Err(cause) => {
                    device.lacks_a_port.store(true, Ordering::Relaxed);
                    unopened.push(Rejection::new(format!("{plugin}/{name}"), cause.text()));
                }
            }
        }
        // One limit of the system often stops many devices, in every worker.
        for alike in unopened.chunk_by(|one, other| one.reason == other.reason) {
            let names: Vec<_> = alike.iter().map(|it| it.candidate.as_str()).collect();
            context.0.warn_once(&format!("going on without {}", names.join(", ")), &alike[0].reason);
        }
        Ok(Endpoints {
            transport,
            all: SlotMap::default(),
            contact,
            side: Arc::new(side),
            unopened,
            handles: crate::secret()? >> 2,
            budget,
            tables: SharedTables::default(),
            ranges: Map::default(),
            rails: Default::default(),
            acks: Acks::default(),
            flushes: Map::default(),
            flushes_messages_locally: false,
            closing: Vec::new(),
            just_closed: Vec::new(),
            touched: Vec::new(),
            recent: Recent::new(),
            ended: Counters::default(),
            joined: Vec::new(),
            context: context.clone(),
            requests: requests.clone(),
            events: events.clone(),
        })
    }

    /// This worker's address.
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// What this worker can do.
    pub fn side(&self) -> &Side {
        &self.side
    }

    /// The plugins and devices that this worker does not use, and why.
    pub fn unused(&self) -> Vec<Rejection> {
        [self.context.0.unused(), self.unopened.clone()].concat()
    }

    #[inline]
    pub fn get(&self, key: EndpointKey) -> Option<&Endpoint> {
        self.all.get(key)
    }

    /// The endpoint behind an id, unless the user has closed it.
    #[inline]
    pub fn find(&self, id: EndpointId) -> Result<&Endpoint> {
        self.all.get(id.key).filter(|endpoint| endpoint.id.handle == id.handle).ok_or(Error::Closed)
    }

    /// Whether it would be [found](Endpoints::find).
    #[inline(always)]
    pub fn has(&self, id: EndpointId) -> bool {
        self.all.get(id.key).is_some_and(|endpoint| endpoint.id.handle == id.handle)
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn activity(&mut self, key: EndpointKey) -> Option<&mut Activity> {
        self.touch(key);
        self.all.get_mut(key).map(|endpoint| &mut endpoint.activity)
    }

    pub fn peer(&mut self, key: EndpointKey) -> &mut Peer {
        &mut self.all[key].peer
    }

    /// Adds one that is connecting.
    pub fn add(&mut self, contact: Contact, from: Origin) -> Result<EndpointKey> {
        let (origin, is_private) = match from {
            Origin::Address { channel } => (contact.origin(channel), false),
            Origin::Dialled | Origin::Accepted => (crate::secret()?, true),
        };
        self.handles += 1;
        Ok(self.all.insert_with_key(|key| Endpoint {
            id: EndpointId { key, handle: self.handles, origin },
            window: self.budget.admit(),
            is_private,
            is_accepted: from == Origin::Accepted,
            is_loop: !is_private && contact.worker == self.contact.worker,
            peer: Peer { contact, ..Peer::default() },
            // A queue's first growth is to four, which most of many peers never need.
            queue: VecDeque::with_capacity(1),
            ..Endpoint::default()
        }))
    }

    /// Has an endpoint whose links have ended connect afresh, for the operations that wait on it.
    pub fn reset(&mut self, key: EndpointKey) {
        let endpoint = &mut self.all[key];
        self.budget.dismiss(&mut endpoint.window);
        (endpoint.window, endpoint.peer.number) = (self.budget.admit(), None);
        (endpoint.phase, endpoint.routes, endpoint.credit) = Default::default();
        endpoint.outbound.credit.set(0);
        endpoint.closing.reset();
    }

    /// Learns who the peer is, from the first of its introductions.
    pub fn meet(&mut self, key: EndpointKey, from: crate::wire::Introduction) {
        let (side, endpoint) = (Some(self.tables.share(from.side)), &mut self.all[key]);
        if endpoint.peer.number.replace(from.number).is_some() {
            return;
        }
        let is_news = endpoint.peer.contact != from.contact;
        let (process, number) = (Some(Box::new(from.process)), Some(from.number));
        endpoint.peer = Peer { contact: from.contact, process, side, number, private_data: from.private_data };
        endpoint.credit = Credit::default();
        endpoint.outbound.credit.set(from.credit);
        endpoint.closing.has_sent_close |= from.recalls_close;
        if is_news {
            self.survey(key);
        }
    }

    /// Opens an endpoint, with the link `control` on `lane` as its control lane.
    pub fn open(&mut self, key: EndpointKey, control: LinkKey, lane: Lane) {
        let (endpoint, link) = (&mut self.all[key], &self.transport[control]);
        (endpoint.phase, endpoint.control, endpoint.lane) = (Phase::Open, control, Some(lane));
        endpoint.outbound.sender.set(self.transport.port_of(control).plugin.sender(link.id));
        endpoint.closing.last_link = LinkKey::null();
        endpoint.routes.enable(lane);
        self.transport.ports.count_lane(lane.sender.into(), 1);
        if !endpoint.is_loop {
            self.listen_on(key, control);
        }
        let name = self.lane_name(&self.all[key], lane);
        log!(debug, "connected by {name} to {}", self.peer_name(key));
        self.forget_fallback(key, &name);
        self.all[key].routes.fallbacks.iter().for_each(|fall| self.warn_of(key, fall));
        self.on_working_lane(key, lane);
        self.keep_to_rails(key);
        self.plan_short_sends(key);
        if let Some(adapters) = self.all[key].routes.wanted_atomics.take() {
            self.prepare_for_atomics(key, adapters);
        }
    }

    pub fn listen_on(&mut self, key: EndpointKey, link: LinkKey) {
        self.all[key].inbound = link;
        self.transport.set_inbound(link);
    }
}
