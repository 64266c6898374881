//! Closing by agreement.
//!
//! Closing an endpoint ends this side's use of the connection. The peer may still be sending on it, so the links end
//! only once neither side holds it and both are idle. A connection through a listener ends when either side closes.

use super::haste::Haste;
use super::{Connection, EndpointId, Phase};
use crate::Error;
use crate::clock::Time;
use crate::engine::link::{Owner, Packet};
use crate::engine::{EndpointKey, Engine, LinkKey, RequestKey, Started};
use crate::request::State;
use crate::wire::{self, Control, Kind, Violation};

#[derive(Default)]
pub(super) struct Closure {
    /// The user has connected or accepted, and not closed.
    pub is_held: bool,
    /// The user's close, until the peer is told. It is the null key if the user waits no longer.
    pub request: Option<RequestKey>,
    pub haste: Option<Box<Haste>>,
    /// The peer was told of a close, and of no use since.
    pub has_told: bool,
    pub peer_has_closed: bool,
    /// The peer wants to stay, and will ask again itself.
    peer_stays: bool,
    pub peer_is_leaving: bool,
    /// Its links were ended by agreement, so all that either side had written has arrived.
    pub has_parted: bool,
    /// The control lane that it had then, which may still be delivering.
    pub last_link: LinkKey,
    /// It is among the engine's closing connections.
    is_listed: bool,
}

impl Closure {
    pub fn reset(&mut self) {
        let Closure { is_held, request, haste, is_listed, has_parted, .. } = std::mem::take(self);
        // The end of a stream that has outlived its connection still follows its last byte.
        *self = Closure { is_held, request, haste, is_listed, peer_has_closed: has_parted, ..Closure::default() };
    }
}

impl Connection {
    /// Whether the user still has a use for it.
    pub(super) fn is_wanted(&self) -> bool {
        self.closure.is_held || self.has_queue() || !self.stream.is_empty()
    }

    /// Whether the user has closed it for good. One by address can be opened again, and its stream read then.
    pub fn is_abandoned(&self) -> bool {
        self.is_private && !self.closure.is_held
    }

    /// Whether connecting to its peer should return it. A failed one still serves for the stream that it received.
    pub(super) fn can_be_shared(&self) -> bool {
        !self.has_failed() || !self.closure.is_held
    }

    /// Whether the user has closed it and posted nothing since. Anything queued now would reopen it.
    pub fn is_closed_here(&self) -> bool {
        self.closure.has_told && !self.has_queue()
    }
}

impl Engine {
    pub(super) fn hold_open(&mut self, key: EndpointKey) {
        self.connections[key].closure.is_held = true;
        self.wake_link(self.connections[key].control);
        self.settle();
    }

    /// Tells the peer that the endpoint is in use again, if it had heard of a close.
    pub(super) fn reopen(&mut self, key: EndpointKey) {
        let connection = &mut self.connections[key];
        if connection.closure.has_told && (connection.closure.is_held || connection.has_queue()) {
            connection.closure.has_told = false;
            self.tell(key, &Control::Reopen);
        }
    }

    /// Ends the user's handle, and with it the receives that name it.
    pub(super) fn let_go(&mut self, id: EndpointId) -> crate::Result<EndpointKey> {
        let handle = self.next_serial();
        let connection = self.connection(id)?;
        (connection.id.handle, connection.closure.is_held) = (handle, false);
        self.fail_receives(id.key, &Error::Closed);
        self.fail_watchers(id.key, &Error::Closed);
        self.discard_stream(id.key);
        Ok(id.key)
    }

    /// With `patience_ends`, it waits only until then for sends that the peer has not matched.
    pub fn close(&mut self, id: EndpointId, patience_ends: Option<Time>) -> Started {
        let key = match self.let_go(id) {
            Ok(key) => key,
            Err(error) => return self.requests.refuse(error),
        };
        let request = self.requests.start(State::Detached, 0).key();
        if self.connections[key].has_failed() {
            self.end_close(key, request);
            self.remove_connection(key);
        } else {
            patience_ends.inspect(|&ends| self.limit_patience(key, ends));
            self.begin_close(key, request);
        }
        self.started(request)
    }

    /// Ends the close of a connection that has ended with nothing under way.
    pub(super) fn end_close(&mut self, key: EndpointKey, request: RequestKey) {
        let Connection { order, closure, .. } = &mut self.connections[key];
        match (order.take_fault(), closure.last_link) {
            (Some(fault), _) => self.requests.finish(request, Err(fault)),
            (None, link) => self.confirm_delivery(link, request),
        }
    }

    pub(super) fn begin_close(&mut self, key: EndpointKey, request: RequestKey) {
        // An earlier close that is still waiting has been overtaken by a new use of the endpoint.
        if let Some(earlier) = self.connections[key].closure.request.replace(request) {
            self.requests.finish(earlier, Err(Error::Abandoned));
        }
        self.list_as_closing(key);
        self.settle();
        self.advance_close(key);
        self.settle();
    }

    pub fn abort(&mut self, id: EndpointId) {
        if let Ok(key) = self.let_go(id) {
            self.fail(key, Error::Closed);
            self.remove_connection(key);
            self.settle();
        }
    }

    pub(super) fn list_as_closing(&mut self, key: EndpointKey) {
        if !std::mem::replace(&mut self.connections[key].closure.is_listed, true) {
            self.closing.push(key);
        }
    }

    /// Takes whatever steps of closing are due, and returns how many there were.
    pub(in crate::engine) fn advance_closing(&mut self) -> usize {
        let mut steps = 0;
        for key in std::mem::take(&mut self.closing) {
            steps += usize::from(self.advance_close(key));
            let Some(connection) = self.connections.get_mut(key) else { continue };
            let Closure { is_held, request, peer_has_closed, peer_stays, .. } = connection.closure;
            let owes_a_step = request.is_some()
                || connection.owes_lull()
                || (peer_has_closed && !peer_stays && (!is_held || connection.is_private));
            connection.closure.is_listed = owes_a_step && !connection.has_failed();
            self.closing.extend(connection.closure.is_listed.then_some(key));
        }
        steps
    }

    fn advance_close(&mut self, key: EndpointKey) -> bool {
        let Some(connection) = self.connections.get_mut(key) else { return false };
        if connection.owes_lull() && !connection.has_failed() {
            return self.tell_of_lull(key);
        }
        if !connection.is_idle() {
            return self.lose_patience(key);
        }
        let carrier = connection.early_carrier().unwrap_or(connection.control);
        let closure = &mut connection.closure;
        match connection.phase {
            Phase::Open if !connection.order.is_settled() => self.start_barrier(key, None),
            Phase::Open if connection.is_private && closure.peer_has_closed => self.say_bye(key),
            Phase::Open if closure.is_held => {
                return closure.request.take().map(|request| self.requests.finish(request, Ok(()))).is_some();
            }
            Phase::Open
                if closure.request.is_some()
                    || (closure.peer_has_closed && !closure.peer_stays && connection.stream.is_empty()) =>
            {
                let mut packet = Packet::new(Kind::CONTROL, 0, wire::encode(&Control::Close));
                let (request, fault, control) =
                    (closure.request.take(), connection.order.take_fault(), connection.control);
                (connection.phase, closure.has_told) = (Phase::Closing, true);
                match (request, fault) {
                    (Some(request), Some(fault)) => self.requests.finish(request, Err(fault)),
                    // What was sent before has left once this has.
                    (Some(request), None) if request != RequestKey::NONE => {
                        packet.owner = Owner::Close(request, control)
                    }
                    _ => {}
                }
                self.push(control, packet);
            }
            // The user need not wait for the peer to hear of it.
            Phase::Connecting(_) | Phase::Closing => {
                let Some(request) = closure.request.filter(|request| !(*request == RequestKey::NONE)) else {
                    return false;
                };
                closure.request = Some(RequestKey::NONE);
                self.confirm_delivery(carrier, request);
            }
            Phase::Open | Phase::Failed(_) => return false,
        }
        true
    }

    pub(super) fn on_close(&mut self, key: EndpointKey) {
        let connection = &mut self.connections[key];
        if matches!(connection.phase, Phase::Closing) {
            return self.part(key);
        }
        (connection.closure.peer_has_closed, connection.closure.peer_stays) = (true, false);
        self.fail_receives(key, &Error::PeerClosed);
        self.pump_stream(key);
        self.list_as_closing(key);
        let connection = &self.connections[key];
        if connection.is_private {
            self.fail_queue(key, &Error::PeerClosed);
            self.withdraw_sends(key, &Error::PeerClosed);
            self.fail_matches(key, &Error::PeerClosed);
            self.fail_watchers(key, &Error::PeerClosed);
        } else if connection.is_wanted() || !connection.is_idle() || !connection.order.is_settled() {
            self.tell(key, &Control::Stay);
        } else {
            self.say_bye(key);
        }
    }

    fn say_bye(&mut self, key: EndpointKey) {
        self.tell(key, &Control::Bye);
        self.part(key);
    }

    pub(super) fn on_answer_to_close(&mut self, key: EndpointKey, stays: bool) -> Result<(), Violation> {
        let connection = &mut self.connections[key];
        if !matches!(connection.phase, Phase::Closing) {
            return Err(Violation("a close was answered that was never asked"));
        }
        if stays {
            (connection.phase, connection.closure.peer_stays) = (Phase::Open, true);
            self.wake_link(self.connections[key].control);
        } else {
            self.part(key);
        }
        Ok(())
    }

    pub(super) fn on_reopen(&mut self, key: EndpointKey) {
        self.connections[key].closure.peer_has_closed = false;
    }

    /// The peer's links will end in a moment. Acting before then could drop a copy that has just succeeded.
    pub(super) fn on_leave(&mut self, key: EndpointKey) {
        self.connections[key].closure.peer_is_leaving = true;
    }

    /// Both sides have agreed to end the connection.
    fn part(&mut self, key: EndpointKey) {
        let connection = &mut self.connections[key];
        connection.closure.last_link = connection.control;
        let is_wanted_again = !connection.is_private && (connection.closure.is_held || connection.has_queue());
        for link in self.release_links(key) {
            self.drain_link(link);
        }
        if is_wanted_again {
            self.end_transfers(key, &Error::PeerClosed);
            self.restart(key);
        } else {
            self.connections[key].closure.has_parted = true;
            self.fail(key, Error::PeerClosed);
        }
    }

    /// The worker is closing: tells the peer if that can be done at once, and lets the links deliver what they took.
    pub(in crate::engine) fn say_goodbye(&mut self, key: EndpointKey) {
        self.tell(key, &Control::Leave);
        self.pump(self.connections[key].control);
        self.give_up_flushes(key);
        self.end_transfers(key, &Error::Closed);
        let is_given_up = self.connections[key].is_given_up();
        for link in self.release_links(key) {
            // A send completes only once its pieces have arrived, so no bulk link holds anything that was promised.
            if self.links[link].is_bulk || is_given_up {
                self.break_link(link, "the worker was closed")
            } else {
                self.close_link_now(link)
            }
        }
        self.fail(key, Error::Closed);
    }
}
