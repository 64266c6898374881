//! Ports on a made-up network, with a virtual clock. One seed drives every fault.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use laneway_plugin_api::{Code, LinkId, Result};

use super::super::{Contact, DataPath, Event, Links};

pub const KEEPALIVE: Duration = Duration::from_secs(10);
const DELAY: Duration = Duration::from_micros(5);

/// The share of datagrams that each fault hits.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplicates: f64,
    pub delays: f64,
    pub no_room: f64,
}

pub struct Network {
    pub rng: Rng,
    pub faults: Faults,
    pub now: Instant,
    /// Every datagram that was sent, with its receiver.
    pub history: Vec<(usize, Vec<u8>)>,
    /// Ports to which the search for a route takes a second and fails, and how many such searches there were.
    pub unroutable: Vec<u8>,
    pub vain_searches: u32,
    /// For each port, by the time of arrival and a serial number.
    under_way: Vec<BTreeMap<(Instant, u64), Vec<u8>>>,
    serial: u64,
    mtu: usize,
}

impl Network {
    pub fn inject(&mut self, to: usize, datagram: Vec<u8>) {
        let is_late = self.rng.f64() < self.faults.delays;
        let delay = if is_late { DELAY * self.rng.u32(1..2000) } else { DELAY };
        self.serial += 1;
        self.under_way[to].insert((self.now + delay, self.serial), datagram);
    }
}

pub struct Socket {
    network: Rc<RefCell<Network>>,
    address: [u8; 1],
    received: Vec<u8>,
}

impl DataPath for Socket {
    type Route = usize;

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn route(&mut self, address: &[u8]) -> Result<Option<(usize, usize)>> {
        let network = &mut *self.network.borrow_mut();
        if address.first().is_some_and(|port| network.unroutable.contains(port)) {
            network.now += Duration::from_secs(1);
            network.vain_searches += 1;
            return Err(Code::Unreachable.because("no route"));
        }
        Ok(Some((usize::from(address.first().copied().unwrap_or(0)) % network.under_way.len(), network.mtu)))
    }

    fn send(&mut self, &to: &usize, header: &[u8], body: &[u8]) -> bool {
        let (network, datagram) = (&mut *self.network.borrow_mut(), [header, body].concat());
        assert!(datagram.len() <= network.mtu);
        if network.rng.f64() < network.faults.no_room {
            return false;
        }
        for _ in 0..1 + usize::from(network.rng.f64() < network.faults.duplicates) {
            if network.rng.f64() >= network.faults.loss {
                network.inject(to, datagram.clone());
            }
        }
        network.history.push((to, datagram));
        true
    }

    fn receive(&mut self) -> Option<&[u8]> {
        let network = &mut *self.network.borrow_mut();
        let first = network.under_way[usize::from(self.address[0])].first_entry();
        self.received = first.filter(|first| first.key().0 <= network.now)?.remove();
        Some(&self.received)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Polls,
    /// Only the thread serves it.
    Computes,
    Dead,
}

pub struct Node {
    pub links: Links<Socket>,
    pub activity: Activity,
    pub events: Vec<(LinkId, Event)>,
}

pub struct World {
    pub network: Rc<RefCell<Network>>,
    pub nodes: Vec<Node>,
}

impl World {
    pub fn new(seed: u64, nodes: u8, mtu: usize) -> World {
        let (rng, now, under_way) = (Rng::with_seed(seed), Instant::now(), vec![BTreeMap::new(); nodes.into()]);
        let network = Network {
            rng,
            faults: Faults::default(),
            now,
            history: Vec::new(),
            unroutable: Vec::new(),
            vain_searches: 0,
            under_way,
            serial: 0,
            mtu,
        };
        let network = Rc::new(RefCell::new(network));
        let node = |at: u8| {
            let socket = Socket { network: network.clone(), address: [at], received: Vec::new() };
            let links = Links::new(socket, KEEPALIVE, u128::from(seed) << 8 | u128::from(at));
            Node { links, activity: Activity::Polls, events: Vec::new() }
        };
        World { nodes: (0..nodes).map(node).collect(), network }
    }

    pub fn now(&self) -> Instant {
        self.network.borrow().now
    }

    pub fn start_link(&mut self, from: usize, to: usize) -> LinkId {
        let (contact, now) = (self.nodes[to].links.contact(), self.now());
        let (secret, address) = (contact.secret, contact.path.to_vec());
        let links = &mut self.nodes[from].links;
        let route = links.path.route(&address).unwrap();
        links.connect(route, &Contact { secret, path: &address }, now).unwrap()
    }

    /// Returns the two ends of a new link. The nodes must have no other events.
    pub fn link(&mut self, from: usize, to: usize) -> (LinkId, LinkId) {
        let near = self.start_link(from, to);
        self.until(KEEPALIVE, |world| world.nodes.iter().map(|node| node.events.len()).sum::<usize>() == 2);
        assert!(matches!(self.nodes[from].events.remove(0), (id, Event::Up) if id == near));
        let Some((far, Event::Accepted)) = self.nodes[to].events.pop() else { panic!("no link was accepted") };
        (near, far)
    }

    /// Moves the clock to the next arrival or deadline, and serves only the ports for which that has come.
    pub fn step(&mut self, latest: Instant) {
        let now = self.now();
        let due = |(node, under_way): (&Node, &BTreeMap<(Instant, u64), _>)| {
            let arrival = under_way.first_key_value().map(|(&(at, _), _)| at);
            let news = (node.activity == Activity::Polls && node.links.has_news()).then_some(now);
            let times = [arrival, news, node.links.deadline(now)];
            times.into_iter().flatten().min().filter(|_| node.activity != Activity::Dead)
        };
        let times: Vec<_> = self.nodes.iter().zip(&self.network.borrow().under_way).map(due).collect();
        let now = times.iter().flatten().copied().fold(latest, Instant::min).max(now);
        self.network.borrow_mut().now = now;
        for (node, _) in self.nodes.iter_mut().zip(times).filter(|(_, due)| due.is_some_and(|due| due <= now)) {
            node.links.advance(now);
            if node.activity == Activity::Polls {
                node.links.reuse_numbers();
                node.events.extend(std::iter::from_fn(|| node.links.next_event(now)));
                node.links.transmit();
            }
        }
    }

    #[track_caller]
    pub fn until(&mut self, limit: Duration, mut is_over: impl FnMut(&mut World) -> bool) {
        let latest = self.now() + limit;
        while !is_over(self) {
            assert!(self.now() < latest, "still waiting after {limit:?}");
            self.step(latest);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now() + time;
        self.until(time, |world| world.now() == end);
    }
}
