//! The plugins' ports, and the links on them: packets out and in, one-sided calls, and when each port is polled.
//!
//! A link never fails in the middle of a step: it is marked, and ends when its plugin reports it quiet.

mod access;
mod ports;
mod receive;
mod schedule;
mod send;
mod sleep;

use std::collections::VecDeque;
use std::ops::Index;
use std::rc::Rc;

use access::Accesses;
use laneway_plugin_api::{self as plugin, Code, LinkId};
pub(crate) use ports::{Called, Port, Ports, Purpose};
use receive::Inflow;
pub(crate) use receive::{Received, Target};
pub(crate) use schedule::Round;
use send::Leaving;
pub(crate) use send::{Owner, Packet};
pub(crate) use sleep::{Doorbell, Sleeper};
use slotmap::{Key, SlotMap};

use crate::event::{Events, Timer};
use crate::key::{EndpointKey, LinkKey};
use crate::memory::Classes;
use crate::message::Store;
use crate::planner::Lane;
use crate::request::Requests;
use crate::{Context, Error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// The plugin has yet to report it up.
    #[default]
    Opening,
    Handshake,
    Ready,
    /// It closes once its queue is empty.
    Draining,
    /// It is closing, and still delivers what it took.
    Closing,
    /// It is closing at once.
    Broken,
}

#[derive(Default)]
pub(crate) struct Link {
    pub endpoint: EndpointKey,
    /// It is the link on which its endpoint's messages arrive.
    pub is_inbound: bool,
    inflow: Inflow,
    pub port: usize,
    pub id: LinkId,
    pub phase: Phase,
    pub opened_here: bool,
    /// The peer's port, once known.
    remote: Option<u8>,
    /// What both sides call it, unless it is the control lane.
    pub name: u32,
    pub is_bulk: bool,
    /// Why this side ended it.
    reason: Option<Box<str>>,
    /// The error of the endpoint that it was detached from.
    pub error: Option<Error>,
    queue: VecDeque<Packet>,
    /// How many of those are answers to the peer's packets.
    answers: u32,
    /// What the plugin has taken but not yet sent, in order.
    leaving: VecDeque<Leaving>,
    /// It is among the unsent or the blocked links.
    is_unsent: bool,
    pub is_blocked: bool,
    /// A write found it ended. What it had received is still to be reported.
    is_mute: bool,
}

impl Link {
    pub fn is_open(&self) -> bool {
        self.phase <= Phase::Ready
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    /// Whether a frame may go straight to its plugin.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.is_ready() && self.queue.is_empty()
    }

    pub fn has_output(&self) -> bool {
        !self.queue.is_empty() || !self.leaving.is_empty()
    }

    /// Its lane, this side being the sender.
    pub fn lane(&self) -> Option<Lane> {
        Some(Lane { sender: self.port as u8, receiver: self.remote? })
    }
}

/// A link that has ended, in the phase that it had then.
pub(crate) struct Lost {
    pub key: LinkKey,
    pub link: Link,
    pub reason: String,
    /// What its pending calls were for.
    pub calls: Vec<Purpose>,
}

pub(crate) struct Transport {
    pub ports: Ports,
    /// The classes of memory that buffers have been found to be of.
    pub classes: Classes,
    links: SlotMap<LinkKey, Link>,
    /// Links to write to before the current call returns.
    unsent: Vec<LinkKey>,
    /// Links that were busy, to try again at the next poll.
    blocked: VecDeque<LinkKey>,
    /// The link whose frame is being acted on.
    answering: LinkKey,
    accesses: Accesses,
    context: Context,
    requests: Rc<Requests>,
    events: Rc<Events>,
    store: Rc<Store>,
}

impl Index<LinkKey> for Transport {
    type Output = Link;

    #[inline]
    fn index(&self, key: LinkKey) -> &Link {
        &self.links[key]
    }
}

impl Transport {
    pub fn new(context: Context, requests: Rc<Requests>, events: Rc<Events>, store: Rc<Store>) -> Transport {
        let (ports, classes, links, unsent, blocked, answering, accesses) = Default::default();
        Transport { ports, classes, links, unsent, blocked, answering, accesses, context, requests, events, store }
    }

    #[inline]
    pub fn get(&self, key: LinkKey) -> Option<&Link> {
        self.links.get(key)
    }

    pub fn links(&self) -> impl Iterator<Item = (LinkKey, &Link)> {
        self.links.iter()
    }

    pub fn port_of(&self, key: LinkKey) -> &Port {
        &self.ports[self.links[key].port]
    }

    /// Makes a call on a link that may complete later.
    #[inline]
    pub fn call(
        &mut self,
        key: LinkKey,
        purpose: Purpose,
        post: impl FnOnce(&mut plugin::host::Port, LinkId, plugin::Token) -> plugin::Result<plugin::Posted>,
    ) -> plugin::Result<Called> {
        let Link { port, id, .. } = self.links[key];
        self.ports.call(port, key, purpose, |plugin, token| post(plugin, id, token))
    }

    /// Whether anything waits for a plugin that was busy.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        !self.blocked.is_empty() || self.accesses.is_stalled()
    }

    /// Has a port's plugin make a link, whose number must be free.
    pub fn add_link(
        &mut self,
        port: usize,
        opened_here: bool,
        make: impl FnOnce(&mut plugin::host::Port) -> plugin::Result<LinkId>,
    ) -> plugin::Result<LinkKey> {
        let id = make(self.ports.used(port))?;
        if id >= plugin::abi::MAX_LINKS || !self.ports.link(port, id).is_null() {
            return Err(Code::Failed.because("its plugin reused a link's number"));
        }
        // A queue's first growth is to four, which most of many peers never need.
        let key =
            self.links.insert(Link { port, id, opened_here, queue: VecDeque::with_capacity(1), ..Link::default() });
        self.ports.set_link(port, id, key);
        Ok(key)
    }

    /// Takes a link on to the next phase of its start, unless it is ending.
    pub fn advance(&mut self, key: LinkKey, phase: Phase) {
        self.links[key].phase = self.links[key].phase.max(phase);
    }

    pub fn set_name(&mut self, key: LinkKey, name: u32, is_bulk: bool) {
        (self.links[key].name, self.links[key].is_bulk) = (name, is_bulk);
    }

    pub fn attach(&mut self, key: LinkKey, endpoint: EndpointKey, remote: Option<u8>) {
        (self.links[key].endpoint, self.links[key].remote) = (endpoint, remote);
    }

    pub fn set_inbound(&mut self, key: LinkKey) {
        self.links[key].is_inbound = self.links[key].is_open();
    }

    /// Parts a link from its endpoint, and returns that. What is still on the link will end with `error`.
    pub fn detach(&mut self, key: LinkKey, error: Option<Error>) -> EndpointKey {
        let link = &mut self.links[key];
        (link.is_inbound, link.error) = (false, error);
        self.ports.set_receiver(link, EndpointKey::null());
        std::mem::take(&mut link.endpoint)
    }

    /// Takes a link to a phase of its end, and returns it unless it was that far already.
    fn end(&mut self, key: LinkKey, phase: Phase) -> Option<&mut Link> {
        self.wake(key);
        let link = self.links.get_mut(key).filter(|link| link.phase < phase)?;
        (link.phase, link.is_inbound) = (phase, false);
        self.ports.set_receiver(link, EndpointKey::null());
        Some(link)
    }

    /// Ends a link once all that is queued on it has been delivered.
    pub fn drain(&mut self, key: LinkKey) {
        self.end(key, Phase::Draining);
    }

    /// Ends a link once what its plugin has taken has been delivered, whatever is still queued.
    pub fn close(&mut self, key: LinkKey) {
        if let Some(&mut Link { port, id, .. }) = self.end(key, Phase::Closing) {
            self.ports.used(port).close(id, true);
        }
    }

    /// Ends a link at once. What was on it ends when its plugin reports it quiet.
    pub fn abort(&mut self, key: LinkKey, reason: &str) {
        if let Some(link) = self.end(key, Phase::Broken) {
            let (port, id, _) = (link.port, link.id, link.reason.insert(reason.into()));
            self.ports.used(port).close(id, false);
        }
    }

    /// Handles an error from a call on a link.
    pub fn fail(&mut self, key: LinkKey, cause: &plugin::Error) {
        match self.links.get_mut(key) {
            // Closing it now would lose the frames that it has yet to report.
            Some(link) if cause.code() == Code::LinkDown => link.is_mute = true,
            _ => self.abort(key, cause.text()),
        }
    }

    /// Forgets a link that its plugin has reported down. What was on it is then [released](Transport::release).
    pub fn remove(&mut self, key: LinkKey, cause: &plugin::Error) -> Option<Lost> {
        let mut link = self.links.remove(key)?;
        self.events.set_timer(Timer::Link(key), None);
        self.ports.set_link(link.port, link.id, LinkKey::null());
        let reason = link.reason.take().map_or_else(|| cause.text().into(), String::from);
        Some(Lost { key, calls: self.ports.end_calls_of(link.port, key), link, reason })
    }

    pub fn release(&mut self, key: LinkKey, link: Link, error: &Error) {
        self.abandon_inflow(link.inflow, error);
        for owner in link.queue.iter().map(|packet| packet.owner).chain(link.leaving.iter().map(|it| it.owner)) {
            self.release_owner(owner, Err(error.clone()));
        }
        self.fail_accesses(key, link.port, error);
    }
}
