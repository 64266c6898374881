//! Wireup: from an address or a listener to an open endpoint, and the handshake that begins each of its links.
//!
//! Lanes race, cheapest first. Each link starts with a hello and a welcome, and the leading side then picks the control lane.

mod admission;
mod attempt;
mod dial;
mod early;
mod handshake;
mod listener;
mod race;
mod relay;
mod shared_key;

use std::rc::Rc;

use admission::Unauthenticated;
use attempt::Attempt;
use early::{Early, Series};
use laneway_plugin_api::{DeviceFlags, LinkId};
pub(crate) use listener::ConnectionRequest;
use listener::Listener;
use shared_key::Proving;
use slotmap::SecondaryMap;

use crate::clock::{self, Time};
use crate::endpoint::Endpoints;
use crate::error::printable;
use crate::event::{Events, Timer};
use crate::key::{EndpointKey, LinkKey, RequestKey};
use crate::request::Requests;
use crate::transport::{Link, Lost, Phase};
use crate::wire::{Header, Kind, Place, Violation};
use crate::{Context, Map, Result};

/// An endpoint's part of the state.
#[derive(Default)]
struct Pair {
    /// What the peer calls it by. Each that a worker makes has a higher one.
    number: u64,
    /// Both are present while it connects, the second only if messages may go early.
    attempt: Option<Box<Attempt>>,
    early: Option<Box<Early>>,
    /// How far the peer's early messages have been taken.
    early_taken: Place,
    /// This side's last early message: how far the peer has come once it has taken that, and its request.
    early_sent: (Place, RequestKey),
}

/// A link's part of the state.
#[derive(Default)]
struct Handshake {
    /// The listener that accepted it, and from where.
    listener: Option<Box<(u64, String)>>,
    /// Its hello was admitted, or it was welcomed.
    is_known: bool,
    /// Its hello was padded, and so is the welcome.
    is_padded: bool,
    proving: Option<Box<Proving>>,
    /// It has a set-up message behind it, so the peer knows its name.
    was_relayed: bool,
    /// When the peer first answered its set-up. From then on, silence speaks against the lane.
    answered: Option<Time>,
}

pub(crate) struct Wireup {
    pairs: SecondaryMap<EndpointKey, Pair>,
    handshakes: SecondaryMap<LinkKey, Handshake>,
    by_origin: Map<u64, EndpointKey>,
    by_number: Map<u64, EndpointKey>,
    /// The last number given out. It starts at random, so that no two workers share any.
    serial: u64,
    listeners: Map<u64, Listener>,
    /// The port that listens and dials.
    socket_port: Option<usize>,
    unauthenticated: Unauthenticated,
    /// Short messages within the host do not wait for their endpoint to open.
    sends_early: bool,
    series: Series,
    context: Context,
    requests: Rc<Requests>,
    events: Rc<Events>,
}

/// Wireup, with the endpoints that it works on.
pub(crate) struct Wiring<'a> {
    state: &'a mut Wireup,
    endpoints: &'a mut Endpoints,
}

impl Wireup {
    pub fn new(context: Context, requests: Rc<Requests>, events: Rc<Events>) -> Result<Wireup> {
        let (pairs, handshakes, by_origin, by_number, listeners, socket_port, unauthenticated, sends_early, series) =
            Default::default();
        let serial = crate::secret()? >> 2;
        Ok(Wireup {
            pairs,
            handshakes,
            by_origin,
            by_number,
            serial,
            listeners,
            socket_port,
            unauthenticated,
            sends_early,
            series,
            context,
            requests,
            events,
        })
    }

    pub fn on<'a>(&'a mut self, endpoints: &'a mut Endpoints) -> Wiring<'a> {
        Wiring { state: self, endpoints }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

impl Wiring<'_> {
    fn link(&self, link: LinkKey) -> &Link {
        &self.endpoints.transport[link]
    }

    fn link_has(&self, link: LinkKey, flags: DeviceFlags) -> bool {
        self.endpoints.transport.port_of(link).model.has(flags)
    }

    fn port_has(&self, port: u8, flags: DeviceFlags) -> bool {
        self.endpoints.transport.ports[port.into()].model.has(flags)
    }

    fn handshake(&mut self, link: LinkKey) -> &mut Handshake {
        if !self.state.handshakes.contains_key(link) {
            self.state.handshakes.insert(link, Handshake::default());
        }
        &mut self.state.handshakes[link]
    }

    fn was_relayed(&self, link: LinkKey) -> bool {
        self.state.handshakes.get(link).is_some_and(|it| it.was_relayed)
    }

    fn abort(&mut self, link: LinkKey, reason: &str) {
        self.endpoints.transport.abort(link, reason);
    }

    /// Has a link dropped unless something is heard on it within the setting `handshake_timeout`.
    fn await_sign(&mut self, link: LinkKey) {
        self.state
            .events
            .set_timer(Timer::Link(link), Some(clock::after(self.state.context.settings().handshake_timeout())));
    }

    pub fn on_accepted(&mut self, port: usize, id: LinkId, listener: u64, from: &[u8]) {
        let Ok(link) = self.endpoints.transport.add_link(port, false, |_| Ok(id)) else {
            return self.endpoints.transport.ports.plugin(port).close(id, false);
        };
        if self.endpoints.is_leaving() {
            return self.abort(link, "the worker was closed");
        }
        self.handshake(link).listener = (listener != 0).then(|| Box::new((listener, printable(from))));
        if listener != 0
            || (self.link_has(link, DeviceFlags::NETWORK) && !self.link_has(link, DeviceFlags::AUTHENTICATED))
        {
            self.note_unauthenticated(link);
        }
        self.on_link_up(link);
    }

    pub fn on_link_up(&mut self, link: LinkKey) {
        if self.endpoints.transport.get(link).is_none_or(|it| it.phase != Phase::Opening) {
            return;
        }
        self.endpoints.transport.advance(link, Phase::Handshake);
        if self.link(link).opened_here {
            if !self.begin_proof(link) {
                self.say_hello(link);
            }
        } else if !self.was_relayed(link) && !self.link_has(link, DeviceFlags::AUTHENTICATED) {
            // Those belong to a known peer, which may take as long as it likes to poll.
            self.await_sign(link);
        }
    }

    /// Takes a packet that no other module has a use for.
    pub fn on_handshake(&mut self, link: LinkKey, header: &Header, prefix: &[u8]) -> Result<(), Violation> {
        let (is_due, opened_here) = (self.link(link).phase == Phase::Handshake, self.link(link).opened_here);
        let Handshake { is_known, proving, .. } = self.handshake(link);
        let is_proving = opened_here && proving.is_some();
        match header.kind {
            _ if !is_due || *is_known => return Err(Violation("a packet is out of place")),
            Kind::HELLO if !opened_here => self.on_hello(link, header.word, prefix),
            Kind::PROOF if !opened_here || is_proving => self.on_proof(link, header.word, prefix),
            Kind::REJECT if is_proving => self.on_refusal_of_proof(link, prefix),
            Kind::REJECT if opened_here => self.on_reject(link, prefix),
            Kind::WELCOME if opened_here && !is_proving => self.on_welcome(link, header.word, prefix),
            _ => return Err(Violation("a packet is out of place")),
        }
        Ok(())
    }

    pub fn on_silence(&mut self, link: LinkKey) {
        match self.endpoints.transport.get(link).map(|it| (it.phase, it.opened_here)) {
            Some((Phase::Opening, true)) => self.endpoints.on_slow_link(link),
            // Its plugin may call it up before anything has crossed it.
            Some((Phase::Handshake, true)) if self.silent_since(link).is_some() => self.endpoints.on_slow_link(link),
            Some((Phase::Opening | Phase::Handshake, false) | (Phase::Draining | Phase::Closing, _)) => {
                self.abort(link, "it stayed silent")
            }
            _ => {}
        }
    }

    pub fn on_link_down(&mut self, lost: &Lost) {
        let handshake = self.state.handshakes.remove(lost.key).unwrap_or_default();
        if handshake.was_relayed && !lost.link.is_ready() {
            self.relay_loss(&lost.link, &lost.reason);
        }
        if self.attempt(lost.link.endpoint).is_some() {
            self.on_candidate_lost(lost, &handshake);
        }
    }

    pub fn on_failed(&mut self, key: EndpointKey) {
        self.end_attempt(key);
    }

    /// Forgets an endpoint that is about to be freed.
    pub fn forget(&mut self, key: EndpointKey) {
        let Some(pair) = self.state.pairs.remove(key) else { return };
        self.state.by_number.remove(&pair.number);
        if self.state.by_origin.get(&self.endpoints[key].id.origin) == Some(&key) {
            self.state.by_origin.remove(&self.endpoints[key].id.origin);
        }
    }
}
