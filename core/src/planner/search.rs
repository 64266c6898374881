//! The graph search. Nodes are memory classes on each side; edges are memory engines' copies and lanes' operations.
//!
//! A path crosses once, and may copy once on each side: out of the sender's buffer, and into the receiver's.

use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation};
use smallvec::smallvec;

use super::route::{Leg, Path};
use super::{Buffer, DeviceModel, End, Goal, Hop, Lane, Part, Problem, Route, Stage};

const CROSSINGS: [Operation; 6] =
    [Operation::FRAMES, Operation::BULK, Operation::OFFER, Operation::GET, Operation::PUT, Operation::MAP];

/// A mapping moves no bytes. Rails share a transfer by their bandwidths, so this one's is only as good as endless.
const MAPPED_NS_PER_BYTE: f64 = 1e-6;

/// What another lane costs over an equal control lane, whose link is open already.
const TIE_BREAK_NS: f64 = 1.0;

/// A lane that is this many times slower than the first is no rail of it. It may well be a management network's.
const SLOWEST_RAIL: f64 = 8.0;

/// How long the runs of a scattered buffer are taken to be, in pricing the calls that copy them.
const SHORT_SEGMENT: f64 = 256.0;

/// The search stops here, so that no peer's description can make it slow.
const MAX_ROUTES: usize = 4096;
const MAX_EDGES: usize = 1 << 15;
const MAX_NODES: usize = 64;

/// Why an edge is not part of any route.
pub(super) enum Why<'a> {
    Disabled(&'a str),
    /// This end has the operation, but not between these classes.
    Classes(End),
    Scattered,
    /// The receiver could never tell that its buffer is safe from a put.
    Unstoppable,
    /// Two processes take turns on a device, and each piece that is staged there waits for a turn.
    SharedDevice,
    Limits,
}

/// Hears of each edge that is left out.
pub(super) type Reject<'a, 'b> = &'b mut dyn FnMut(Part, Why<'a>);

/// A node next to the lane: a user's buffer itself, or staging memory with the copy that fills or empties it.
#[derive(Clone, Copy)]
struct Node {
    buffer: Buffer,
    copy: Option<(Stage, Leg)>,
    /// It is staging memory whose engine can pin what a transport maps, so both sides can use the same.
    is_shareable: bool,
}

impl Node {
    fn of(buffer: Buffer) -> Node {
        Node { buffer, copy: None, is_shareable: false }
    }
}

impl<'a> Problem<'a> {
    /// Every route that serves the goal.
    pub(super) fn routes(&self, reject: Reject<'a, '_>) -> Vec<Route> {
        let mut routes = Vec::new();
        let entries = self.nodes(End::Receiver, reject);
        if self.goal == Goal::Unload {
            for entry in entries.iter().filter(|entry| entry.buffer.class.is_host()) {
                let path =
                    Path { stage_out: None, operation: Operation::COPY, lanes: smallvec![], stage_in: entry.copy };
                if let (false, Some((Stage { device, class }, _))) = (self.price(&path, &mut routes), entry.copy) {
                    reject(
                        Part::Hop(Hop::Copy { end: End::Receiver, device, from: class, to: self.destination.class }),
                        Why::Limits,
                    );
                }
            }
            return routes;
        }
        let (lanes, mut edges_tried) = (self.lanes(reject), 0);
        'search: for exit in self.nodes(End::Sender, reject) {
            for entry in &entries {
                let can_share = exit.is_shareable && entry.is_shareable;
                let suits = |&it: &Operation| {
                    self.goal.one_sided().map_or(it != Operation::MAP || can_share, |only| it == only)
                };
                for operation in CROSSINGS.into_iter().filter(suits) {
                    edges_tried += lanes.len().max(1);
                    if routes.len() >= MAX_ROUTES || edges_tried > MAX_EDGES {
                        break 'search;
                    }
                    let edges = self.crossings(&lanes, operation, [&exit, entry], reject);
                    let path = Path { stage_out: exit.copy, operation, lanes: smallvec![], stage_in: entry.copy };
                    for &(lane, leg) in &edges {
                        if !self.price(&Path { lanes: smallvec![(lane, leg)], ..path.clone() }, &mut routes) {
                            let (from, to) = (exit.buffer.class, entry.buffer.class);
                            reject(Part::Hop(Hop::Cross { lane, operation, from, to }), Why::Limits);
                        }
                    }
                    self.stripe(path, edges, &mut routes);
                }
            }
        }
        if self.goal == Goal::Send && self.source.class.is_host() {
            routes.extend(self.eager_routes());
        }
        routes
    }

    fn devices(&self, end: End) -> impl Iterator<Item = (u8, &'a DeviceModel)> + Clone + use<'a> {
        (0..=u8::MAX).zip(&self.side(end).devices)
    }

    /// The first of equal lanes wins. So those along one rail come first, from the control lane on, whose place differs
    /// between workers.
    fn lanes(&self, reject: Reject<'a, '_>) -> Vec<Lane> {
        let mut lanes = Vec::new();
        for (sender, ours) in self.devices(End::Sender).filter(|(_, device)| device.is_transport) {
            for (receiver, _) in self.devices(End::Receiver).filter(|(_, theirs)| theirs.plugin == ours.plugin) {
                let lane = Lane { sender, receiver };
                match self.find_disabled(Part::Lane(lane)) {
                    Some(disabled) => reject(disabled.what, Why::Disabled(&disabled.reason)),
                    None => lanes.push(lane),
                }
            }
        }
        let name = |end, index| self.device(end, index).filter(|it| it.has(DeviceFlags::RELAYED)).map(|it| &it.name);
        lanes.sort_by_key(|lane| {
            let turn =
                (lane.sender.wrapping_sub(self.control.sender), lane.receiver.wrapping_sub(self.control.receiver));
            let names = name(End::Sender, lane.sender).zip(name(End::Receiver, lane.receiver));
            names.map(|(ours, theirs)| (ours != theirs, turn))
        });
        lanes
    }

    fn nodes(&self, end: End, reject: Reject<'a, '_>) -> Vec<Node> {
        let buffer = if end == End::Sender { self.source } else { self.destination };
        let mut nodes = vec![Node::of(buffer)];
        if buffer.class.is_host() || self.goal.one_sided().is_some() {
            return nodes;
        }
        for (device, engine) in self.devices(end).filter(|(_, device)| !device.is_transport) {
            for offered in engine.staging.iter().chain([&Class::HOST]) {
                let Some(class) = offered.beside(&buffer.class) else { continue };
                let (from, to) = if end == End::Sender { (buffer.class, class) } else { (class, buffer.class) };
                let hop = Part::Hop(Hop::Copy { end, device, from, to });
                if let Some(disabled) = self.find_disabled(hop) {
                    reject(hop, Why::Disabled(&disabled.reason));
                    continue;
                }
                if offered.device == Class::ANY_DEVICE && self.may_share_a_device() {
                    reject(hop, Why::SharedDevice);
                    continue;
                }
                let before = nodes.len();
                let is_shareable = class.is_host() && engine.serving(Operation::MAP, class, class).next().is_some();
                nodes.extend(engine.serving(Operation::COPY, from, to).map(|capability| {
                    let mut leg = Leg::of(capability, 0).at_most(self.side(end).staging_piece);
                    if buffer.scattered {
                        leg.cost.per_byte += capability.overhead_ns / (f64::from(capability.max_list) * SHORT_SEGMENT);
                    }
                    Node { buffer: Buffer::of(class), copy: Some((Stage { device, class }, leg)), is_shareable }
                }));
                if nodes.len() == before {
                    reject(hop, Why::Classes(end));
                }
            }
        }
        nodes.truncate(MAX_NODES);
        nodes
    }

    /// Whether the two buffers seem to be on one device, and nobody has asked for staging there.
    fn may_share_a_device(&self) -> bool {
        let (Buffer { class: source, .. }, Buffer { class: destination, .. }) = (self.source, self.destination);
        (source.kind, source.device) == (destination.kind, destination.device)
            && self.is_local()
            && self.policy.staging_memory.is_none()
    }

    /// The edges by which `operation` leads from one node to the other.
    fn crossings(
        &self,
        lanes: &[Lane],
        operation: Operation,
        nodes: [&Node; 2],
        reject: Reject<'a, '_>,
    ) -> Vec<(Lane, Leg)> {
        let [exit, entry] = nodes.map(|node| node.buffer);
        let (from, to) = (exit.class, entry.class);
        let by_cpu = matches!(operation, Operation::FRAMES | Operation::BULK);
        let mut edges = Vec::new();
        for &lane in lanes {
            let (Some(ours), Some(theirs)) =
                (self.device(End::Sender, lane.sender), self.device(End::Receiver, lane.receiver))
            else {
                continue;
            };
            if ![ours, theirs].iter().any(|device| device.capabilities.iter().any(|it| it.operation == operation)) {
                continue;
            }
            let hop = Part::Hop(Hop::Cross { lane, operation, from, to });
            let serves = |device: &DeviceModel, class: Class| {
                device.serving(operation, from, to).next().is_some() && (class.is_host() || !by_cpu)
            };
            // A device gathers its own short segments well, if it is offered them as a list.
            let takes_lists = |device: &DeviceModel| device.serving(operation, from, to).any(|it| it.max_list > 1);
            let takes_shape = |buffer: Buffer| {
                !buffer.scattered
                    || (operation == Operation::OFFER
                        && !buffer.class.is_host()
                        && takes_lists(ours)
                        && takes_lists(theirs))
            };
            if let Some(disabled) = self.find_disabled(hop) {
                reject(hop, Why::Disabled(&disabled.reason));
            } else if !serves(ours, from) {
                reject(hop, Why::Classes(End::Sender));
            } else if !serves(theirs, to) {
                reject(hop, Why::Classes(End::Receiver));
            } else if !by_cpu && ![exit, entry].into_iter().all(takes_shape) {
                reject(hop, Why::Scattered);
            } else if operation == Operation::PUT && self.goal != Goal::Put && theirs.has(DeviceFlags::CONNECTIONLESS) {
                reject(hop, Why::Unstoppable);
            } else {
                for near in ours.serving(operation, from, to).map(|it| self.leg(End::Sender, ours, nodes[0], it)) {
                    let pairs = theirs.serving(operation, from, to).map(|it| {
                        let mut leg = Leg::between(near, self.leg(End::Receiver, theirs, nodes[1], it));
                        leg.cost.fixed += if lane == self.control { 0.0 } else { TIE_BREAK_NS };
                        if operation == Operation::MAP {
                            leg.cost.per_byte = MAPPED_NS_PER_BYTE;
                        }
                        (lane, leg)
                    });
                    edges.extend(pairs.take(MAX_ROUTES.saturating_sub(edges.len())));
                }
            }
        }
        edges
    }

    /// What a capability costs at one end, for the memory there.
    fn leg(&self, end: End, device: &DeviceModel, node: &Node, it: &Capability) -> Leg {
        let (class, cache) = (node.buffer.class, self.side(end).cache);
        let is_target = (end == End::Sender) == (it.operation == Operation::GET);
        let cached = if is_target && self.goal.one_sided().is_some() {
            // A region is registered already.
            u64::MAX
        } else if !cache.may_keep(DeviceFlags(device.flags), class, is_target, end == End::Receiver) {
            0
        } else if !class.is_host() || device.has(DeviceFlags::ON_DEMAND) || node.copy.is_some() {
            u64::MAX
        } else {
            cache.longest * u64::from(cache.can_watch)
        };
        let is_by_adapter = matches!(it.operation, Operation::GET | Operation::PUT);
        let reach = device.capabilities.iter().find(|it| it.operation == Operation::REACH && it.source.admits(&class));
        Leg::at_end(it, self.peers, cached, reach.filter(|_| is_by_adapter))
    }

    /// Adds the routes over the fastest two, three and more lanes that share no device. Rails that are further from the
    /// memory than the first would take the bus from the devices beside them.
    fn stripe(&self, mut path: Path, mut edges: Vec<(Lane, Leg)>, routes: &mut Vec<Route>) {
        // Within one host every lane is the same memory bus.
        let on_one_host =
            |lane: Lane| self.device(End::Sender, lane.sender).is_some_and(|it| it.has(DeviceFlags::SAME_HOST));
        if on_one_host(self.control) {
            return;
        }
        edges.sort_by(|(_, a), (_, b)| {
            a.cost.per_byte.total_cmp(&b.cost.per_byte).then(a.cost.fixed.total_cmp(&b.cost.fixed))
        });
        // Several plugins may drive one device, which they call by one name.
        let differ = |end, one, other| {
            self.device(end, one).map(|device| &device.name) != self.device(end, other).map(|device| &device.name)
        };
        for (lane, leg) in edges {
            let apart = |&(other, _): &(Lane, Leg)| {
                differ(End::Sender, other.sender, lane.sender) && differ(End::Receiver, other.receiver, lane.receiver)
            };
            let is_peer = |(_, first): &(Lane, Leg)| {
                leg.distance <= first.distance && leg.cost.per_byte <= SLOWEST_RAIL * first.cost.per_byte
            };
            if path.lanes.len() < self.policy.max_rails
                && !on_one_host(lane)
                && path.lanes.iter().all(apart)
                && path.lanes.first().is_none_or(is_peer)
            {
                path.lanes.push((lane, leg));
                if path.lanes.len() > 1 {
                    self.price(&path, routes);
                }
            }
        }
    }

    /// Adds a path's rendezvous routes, and says whether its hops' limits leave any.
    fn price(&self, path: &Path, routes: &mut Vec<Route>) -> bool {
        if let Some(doubled) = path.doubled() {
            self.price_links(&doubled, routes);
        }
        self.price_links(path, routes)
    }

    fn price_links(&self, path: &Path, routes: &mut Vec<Route>) -> bool {
        let Some(whole) = path.whole(false) else { return false };
        let pipelined = path.pipelined(&whole);
        let control = self.control_legs(Operation::FRAMES).next().map_or(0.0, |leg| leg.cost.fixed);
        routes.extend([Some(whole), pipelined].into_iter().flatten().flat_map(|mut route| {
            // The RTS and the ATS, and between them the RTR and the word that it is ready.
            let crossings = match route.operation {
                Operation::COPY => 0.0,
                _ if route.lane_of_whole_offer().is_some() => 2.0,
                Operation::FRAMES | Operation::BULK => 3.0,
                // A put is not there until its flush has gone and come back.
                Operation::PUT => 6.0,
                _ => 4.0,
            };
            route.cost.fixed += crossings * control;
            path.by_caching(route)
        }));
        true
    }

    fn control_legs(&self, operation: Operation) -> impl Iterator<Item = Leg> {
        let edges = self.crossings(&[self.control], operation, [&Node::of(Buffer::HOST); 2], &mut |_, _| {});
        edges.into_iter().map(|(_, leg)| leg)
    }

    fn eager_routes(&self) -> impl Iterator<Item = Route> {
        [Operation::FRAMES, Operation::BULK].into_iter().flat_map(move |operation| {
            self.control_legs(operation).filter_map(move |leg| {
                let lanes = smallvec![(self.control, leg.at_most(self.eager_limit(operation)))];
                Path { stage_out: None, operation, lanes, stage_in: None }.whole(true)
            })
        })
    }
}
