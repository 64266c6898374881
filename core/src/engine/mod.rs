//! One worker's state machine. It runs no user code but pack and unpack, and no call on it blocks.
//!
//! - `ports` and `progress` poll the plugins and dispatch their events.
//! - `requests` and `upcalls` end each operation once, and queue what the layer above is to hear.
//! - `link` writes packets to a link and reads them back.
//! - `connection` makes and ends connections, and queues their operations in order.
//! - `operations` gives tags, active messages, streams and remote memory their meaning, with `matching` for tags.
//! - `transfer` moves an announced payload along the route that the threshold table names.
//!
//! Everything is named by keys that go stale safely, so a late event for something that has ended finds nothing.
//! A link never fails in the middle of a step: it is marked, and its end is handled when its plugin reports it quiet.

mod cancel;
mod classify;
mod connection;
mod fifo;
mod link;
mod matching;
mod operations;
mod ports;
mod progress;
mod shutdown;
mod sleep;
mod transfer;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use crate::collections::Grouped;
use crate::event::{Event, Events, Interceptor};
use crate::key::*;
use crate::request::{Requests, Started, Status};
use classify::Witness;
pub(crate) use connection::Knock;
use connection::{Bygones, Connection, EarlySeries, Listeners, Planning, Room, Strangers};
pub use connection::{Counters, LaneCounters};
use link::Link;
use matching::Queues;
pub use matching::Selector;
pub use operations::Work;
use operations::{Accesses, Group, IdleBoxes, Jobs};
pub(crate) use operations::{Arrival, Remote};
use ports::Ports;
pub(crate) use sleep::Sleeper;
use slotmap::{SlotMap, new_key_type};
use transfer::Transfers;

use crate::address::{Contact, PortAddress};
use crate::memory::{Classes, Exposed, Spares};
use crate::planner::{DeviceModel, Side};
use crate::{Context, Map, Rejection, Result};

new_key_type! {
    struct UnexpectedKey;
}

pub(crate) struct Engine {
    context: Context,
    contact: Contact,
    side: Arc<Side>,
    /// Devices of the context on which this worker could not open a port.
    unopened: Vec<Rejection>,
    /// The last number given to a connection or a handle. It starts at random, so that no two workers share any.
    serial: u64,

    ports: Ports,
    events: Rc<Events>,
    /// What the replies to gets hold.
    replies: Map<RequestKey, (crate::memory::Served, EndpointKey, u64)>,
    sleeper: Option<Sleeper>,

    links: SlotMap<LinkKey, Link>,
    /// Links to write to before the current call returns.
    unsent: Vec<LinkKey>,
    /// Links that were busy, to try again at the next poll.
    blocked: VecDeque<LinkKey>,

    connections: SlotMap<EndpointKey, Connection>,
    by_peer: Map<u64, EndpointKey>,
    by_number: Map<u64, EndpointKey>,
    bygones: Bygones,
    /// Connections with a step of closing to take once they are idle.
    closing: Vec<EndpointKey>,
    listeners: Listeners,
    strangers: Strangers,
    planning: Planning,
    room: Room,

    pub requests: Rc<Requests>,
    groups: Map<RequestKey, Group>,
    /// For the caller's tags and for libraries', whose standing receives so stay off the caller's fast path.
    matching: [Queues; 2],
    boxes: IdleBoxes,
    transfers: Transfers,
    accesses: Accesses,
    jobs: Jobs,
    /// Matched messages whose receive waits for the caller's work on a device.
    parked: Map<RequestKey, Arrival>,

    classes: Classes,
    witness: Option<Witness>,
    spares: Spares,
    /// Where a header and its payload are put together, to go as one frame.
    joined: Vec<u8>,
    last_region: Weak<Exposed>,
    /// A long write to a stream is fetched even if no read waits for it.
    pub prefetches_streams: bool,
    /// Short messages within the host do not wait for their connection to open.
    pub sends_early: bool,
    early_series: EarlySeries,
    /// The newest groups whose library messages nobody will receive.
    retired_groups: VecDeque<u64>,
}

impl Engine {
    pub fn new(context: Context) -> Result<Engine> {
        let settings = context.settings();
        let (room, transfers) = (Room::new(settings.unexpected_limit()), Transfers::new(settings.staging_limit()));
        let mut contact = Contact { worker: crate::secret()?, secret: crate::secret()?, ports: Vec::new() };
        let mut side =
            Side { devices: Vec::new(), eager_limit: room.eager_limit(), staging_piece: transfers.staging_piece() };
        let (mut ports, mut unopened) = (Ports::default(), Vec::new());
        for device in &context.0.devices {
            let (plugin, name) = (device.model.plugin.as_str(), device.model.name.as_str());
            match ports.open(&context, device) {
                Ok(index) => {
                    let bytes = ports[index].plugin.address().into();
                    let address = PortAddress { index: index as u8, plugin: plugin.into(), device: name.into(), bytes };
                    contact.ports.extend(device.model.is_transport.then_some(address));
                    // With no capabilities it is on no route, and is never the control lane.
                    let capabilities = if device.only_sets_up { Vec::new() } else { device.model.capabilities.clone() };
                    side.devices.push(DeviceModel { capabilities, ..device.model.clone() });
                }
                Err(cause) => unopened.push(Rejection::new(format!("{plugin}/{name}"), cause.text())),
            }
        }
        // One limit of the system often stops many devices, in every worker.
        for alike in unopened.chunk_by(|one, other| one.reason == other.reason) {
            let names: Vec<_> = alike.iter().map(|it| it.candidate.as_str()).collect();
            context.0.warn_once(&format!("going on without {}", names.join(", ")), &alike[0].reason);
        }
        let events = Rc::<Events>::default();
        Ok(Engine {
            context,
            contact,
            side: Arc::new(side),
            unopened,
            serial: crate::secret()? >> 2,
            ports,
            events: events.clone(),
            replies: Map::default(),
            sleeper: None,
            links: SlotMap::default(),
            unsent: Vec::new(),
            blocked: VecDeque::new(),
            connections: SlotMap::default(),
            by_peer: Map::default(),
            by_number: Map::default(),
            bygones: Bygones::default(),
            closing: Vec::new(),
            listeners: Listeners::default(),
            strangers: Strangers::default(),
            planning: Planning::default(),
            room,
            requests: Rc::new(Requests::new(crate::secret()? as u32, events)),
            groups: Map::default(),
            matching: Default::default(),
            boxes: IdleBoxes::default(),
            transfers,
            accesses: Accesses::default(),
            jobs: Jobs::default(),
            parked: Map::default(),
            classes: Classes::default(),
            witness: None,
            spares: Spares::default(),
            joined: Vec::new(),
            last_region: Weak::new(),
            prefetches_streams: false,
            sends_early: false,
            early_series: EarlySeries::default(),
            retired_groups: VecDeque::new(),
        })
    }

    fn started(&self, request: RequestKey) -> Started {
        self.requests.find(request).map_or(Started::Done(0), Started::Pending)
    }

    #[inline(always)]
    pub fn finish_call(&mut self) {
        if self.events.is_due() {
            self.settle();
        }
    }

    fn dispatch_events(&mut self) {
        while let Some(event) = self.events.pop() {
            match event {
                Event::Finished(Interceptor::Flush(key, group), request, result) => {
                    self.requests.finish(request, Ok(()));
                    self.end_member(group, key, result);
                }
                Event::Finished(Interceptor::Target, request, _) => {
                    self.requests.finish(request, Ok(()));
                    self.replies.remove(&request).into_iter().for_each(|(_, key, cost)| self.end_serving(key, cost));
                }
                Event::AccessEnded(key, number) => self.leave_epoch((key, number)),
                Event::Unobserved { endpoint, flush, is_access, error } => {
                    let has_ended = self.connections.get(endpoint).is_none_or(|it| it.end_of_output().is_some());
                    use crate::Error::*;
                    match error {
                        Cancelled | Closed => {}
                        Abandoned if !is_access => {}
                        PeerClosed | PeerLost(_) | Unreachable(_) | Rejected(_) if !is_access && has_ended => {}
                        error => self.blame(endpoint, flush, &error),
                    }
                }
            }
        }
        self.events.set_due(false);
    }

    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The plugins and devices that this worker does not use, and why.
    fn unused(&self) -> Vec<Rejection> {
        [self.context.0.unused(), self.unopened.clone()].concat()
    }
}
