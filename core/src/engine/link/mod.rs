//! A link's life. `outflow` writes packets to it, and `inflow` reads them.

mod inflow;
mod outflow;

use std::collections::VecDeque;

use inflow::Inflow;
pub(super) use inflow::{Target, append};
use laneway_plugin_api::abi::MAX_LINKS;
use laneway_plugin_api::{self as plugin, Code, LinkId};
use outflow::Leaving;
pub(super) use outflow::{Owner, Packet};
use slotmap::Key;

use super::connection::Proving;
use super::{EndpointKey, Engine, LinkKey};
use crate::Error;
use crate::clock::{self, Time};
use crate::error::printable;
use crate::event::Timer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The plugin has yet to report it up.
    Opening,
    /// This side opened it, and awaits the welcome.
    Greeting,
    /// The peer opened it, and has yet to say hello.
    Stranger,
    /// This side dialled, and the two are proving that they hold the shared key.
    Proving,
    /// It came through a listener, whose user has yet to answer.
    Knocking,
    Ready,
    /// It closes once its queue is empty.
    Draining,
    /// It is closing, and still delivers what it took.
    Closing,
    /// It is closing at once.
    Broken,
}

pub(super) struct Link {
    pub port: usize,
    pub id: LinkId,
    pub phase: Phase,
    pub connection: EndpointKey,
    /// It is the link on which its connection's messages arrive.
    pub is_inbound: bool,
    pub opened_here: bool,
    /// The peer's port, once known.
    pub remote: Option<u8>,
    /// What both sides call it, unless it is the control lane.
    pub name: u32,
    pub is_bulk: bool,
    /// It has a set-up message behind it, so the peer knows its name.
    pub was_relayed: bool,
    /// The listener that accepted it, and from where.
    pub knock: Option<Box<(u64, String)>>,
    /// Its hello was admitted.
    pub is_known: bool,
    /// Its proof of the shared key, once that has begun.
    pub proving: Option<Box<Proving>>,
    /// Why this side ended it.
    reason: Option<Box<str>>,
    /// The error of the connection that it was parted from.
    pub parting: Option<Error>,

    inflow: Inflow,
    queue: VecDeque<Packet>,
    /// How many of those are answers to the peer's packets.
    answers: u32,
    /// What the plugin has taken but not yet sent, in order.
    leaving: VecDeque<Leaving>,
    /// It is among the engine's unsent or blocked links.
    is_unsent: bool,
    pub is_blocked: bool,
    /// A write found it ended. What it had received is still to be reported.
    is_mute: bool,
}

impl Link {
    pub fn is_open(&self) -> bool {
        !matches!(self.phase, Phase::Draining | Phase::Closing | Phase::Broken)
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn has_output(&self) -> bool {
        self.has_queue() || !self.leaving.is_empty()
    }
}

impl Engine {
    pub(super) fn add_link(&mut self, port: usize, id: LinkId, opened_here: bool) -> LinkKey {
        // A plugin that reuses a number without reporting its end has ended that link all the same.
        self.on_link_down(self.ports.link(port, id), &Code::Failed.because("its plugin reused its number"));
        let key = self.links.insert(Link {
            port,
            id,
            phase: Phase::Opening,
            connection: EndpointKey::null(),
            is_inbound: false,
            opened_here,
            remote: None,
            name: 0,
            is_bulk: false,
            was_relayed: false,
            knock: None,
            is_known: false,
            proving: None,
            reason: None,
            parting: None,
            inflow: Inflow::Idle,
            queue: VecDeque::with_capacity(1),
            answers: 0,
            leaving: VecDeque::new(),
            is_unsent: false,
            is_blocked: false,
            is_mute: false,
        });
        let links = &mut self.ports[port].links;
        links.resize(links.len().max(id as usize + 1), LinkKey::null());
        links[id as usize] = key;
        key
    }

    pub(super) fn on_accepted(&mut self, port: usize, id: LinkId, listener: u64, from: &[u8]) {
        if id >= MAX_LINKS {
            return self.ports[port].plugin.close(id, false);
        }
        let key = self.add_link(port, id, false);
        if self.is_leaving() {
            return self.break_link(key, "the worker was closed");
        }
        self.links[key].knock = (listener != 0).then(|| Box::new((listener, printable(from))));
        if listener != 0 || self.ports[port].model.has(plugin::DeviceFlags::NETWORK) {
            self.note_stranger(key);
        }
        self.on_link_up(key);
    }

    pub(super) fn on_link_up(&mut self, key: LinkKey) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.phase == Phase::Opening) else { return };
        if link.opened_here {
            link.phase = Phase::Greeting;
            if !self.begin_proof(key) {
                self.say_hello(key);
            }
        } else {
            link.phase = Phase::Stranger;
            // A relayed link belongs to a known peer, which may take as long as it likes to poll.
            if !link.was_relayed {
                self.await_hello(key);
            }
        }
    }

    pub(super) fn await_hello(&mut self, key: LinkKey) {
        self.set_link_timer(key, Some(clock::after(self.context.settings().handshake_timeout())));
    }

    pub(super) fn set_link_timer(&mut self, key: LinkKey, time: Option<Time>) {
        self.events.set_timer(Timer::Link(key), time);
    }

    pub(super) fn link_is_silent(&mut self, key: LinkKey) {
        match self.links.get(key).map(|link| link.phase) {
            Some(Phase::Opening) if self.links[key].opened_here => self.on_slow_lane(key),
            Some(Phase::Opening | Phase::Stranger | Phase::Draining | Phase::Closing) => {
                self.break_link(key, "it stayed silent")
            }
            _ => {}
        }
    }

    /// Ends a link at once. What was on it ends when its plugin reports it quiet.
    pub(super) fn break_link(&mut self, key: LinkKey, reason: &str) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.phase != Phase::Broken) else { return };
        (link.phase, link.is_inbound) = (Phase::Broken, false);
        link.reason.get_or_insert_with(|| reason.into());
        self.ports.used(link.port).close(link.id, false);
        let connection = link.connection;
        self.gate(connection);
    }

    /// Handles an error from a call on a link.
    pub(super) fn link_failed(&mut self, key: LinkKey, cause: &plugin::Error) {
        match self.links.get_mut(key) {
            // Closing it now would lose the frames that it has yet to report.
            Some(link) if cause.code() == Code::LinkDown => link.is_mute = true,
            _ => self.break_link(key, cause.text()),
        }
    }

    /// Ends a link once all that is queued on it has been delivered.
    pub(super) fn drain_link(&mut self, key: LinkKey) {
        if let Some(link) = self.links.get_mut(key).filter(|link| link.is_open()) {
            (link.phase, link.is_inbound) = (Phase::Draining, false);
            self.wake_link(key);
        }
    }

    /// Ends a link once what its plugin has taken has been delivered, whatever is still queued.
    pub(super) fn close_link_now(&mut self, key: LinkKey) {
        if let Some(link) = self.links.get_mut(key).filter(|link| !matches!(link.phase, Phase::Closing | Phase::Broken))
        {
            (link.phase, link.is_inbound) = (Phase::Closing, false);
            self.ports.used(link.port).close(link.id, true);
        }
    }

    pub(super) fn on_link_down(&mut self, key: LinkKey, cause: &plugin::Error) {
        let Some(link) = self.links.get_mut(key) else { return };
        let was = std::mem::replace(&mut link.phase, Phase::Broken);
        let (port, id, connection) = (link.port, link.id, link.connection);
        let reason = link.reason.take().map_or_else(|| cause.text().into(), String::from);
        self.set_link_timer(key, None);
        self.ports[port].links[id as usize] = LinkKey::null();
        let error = self.loss_of(connection, key, &reason);

        let calls = self.ports.end_calls_of(port, key);
        let Some(mut link) = self.links.remove(key) else { return };
        self.on_link_lost(key, &link, was, &reason, &error);
        self.abandon_inflow(std::mem::take(&mut link.inflow), &error);
        let owners = link.queue.iter().map(|packet| packet.owner).chain(link.leaving.iter().map(|it| it.owner));
        for owner in owners.collect::<Vec<_>>() {
            self.release(owner, Err(error.clone()));
        }
        self.accesses_lose_link(key, port, &error);
        self.transfers_lose_link(key, connection, calls);
    }

    /// The error for what was on a link when it ended.
    pub(super) fn loss_of(&self, connection: EndpointKey, key: LinkKey, reason: &str) -> Error {
        let model = &self.ports[self.links[key].port].model;
        match self.connections.get(connection) {
            Some(connection) => connection
                .parting_error()
                .unwrap_or_else(|| Error::PeerLost(format!("{}/{}: {reason}", model.plugin, model.name).into())),
            None => self.links[key].parting.clone().unwrap_or(Error::Closed),
        }
    }
}
