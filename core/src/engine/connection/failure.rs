//! A connection's end, from the loss of a link to the error of each request.
//!
//! A plugin reports a link down only once it is quiet. If that was the control lane, the connection fails: its other
//! links are broken, and each request ends as soon as no link or device can touch its buffer.

use slotmap::Key;

use super::{Connection, EndpointId, Phase};
use crate::Error;
use crate::engine::link::{self, Link};
use crate::engine::{EndpointKey, Engine, LinkKey, Started};
use crate::request::State;

impl Connection {
    #[inline]
    pub fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Failed(_))
    }

    /// Why nothing more will arrive, if that is so.
    #[inline]
    pub fn end_of_input(&self) -> Option<Error> {
        match &self.phase {
            _ if self.closure.peer_has_closed => Some(Error::PeerClosed),
            Phase::Failed(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Why nothing more can be sent, if that is so.
    pub fn end_of_output(&self) -> Option<Error> {
        match &self.phase {
            Phase::Failed(error) => Some(error.clone()),
            _ => self.end_of_input().filter(|_| self.is_private),
        }
    }

    /// The error that the end of its links stands for, if that end was foreseen.
    pub fn parting_error(&self) -> Option<Error> {
        match &self.phase {
            Phase::Failed(error) => Some(error.clone()),
            _ => self.closure.peer_is_leaving.then_some(Error::PeerClosed),
        }
    }
}

impl Engine {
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
        if was != link::Phase::Ready {
            self.relay_loss(link, reason);
        }
        let connection = &self.connections[key];
        match connection.phase {
            Phase::Connecting(_) => self.on_candidate_lost(key, lost, link, was, reason),
            Phase::Failed(_) => {}
            _ if lost == connection.control || lost == connection.inbound => self.fail(key, error.clone()),
            _ => {
                // When the peer closes or dies, its bulk links may end a moment before its control lane.
                let is_news = connection.transfers > 0 && connection.parting_error().is_none();
                if let Some(lane) = link.lane().filter(|&lane| link.is_bulk && connection.lane != Some(lane))
                    && (was != link::Phase::Greeting || !self.forgive_drop(key, lane))
                {
                    self.strike_lane(key, lane, reason, is_news);
                }
                self.wake_link(self.connections[key].control);
            }
        }
    }

    /// Ends the connection, and with `error` everything that is under way on it.
    pub(in crate::engine) fn fail(&mut self, key: EndpointKey, error: Error) {
        self.set_attempt_timer(key, None);
        let Some(connection) = self.connections.get_mut(key).filter(|it| !it.has_failed()) else {
            return;
        };
        log!(debug, "a connection has ended: {error}");
        let was_clean = connection.is_idle() && connection.order.is_settled();
        let closer = connection.closure.request.take();
        connection.phase = Phase::Failed(error.clone());
        self.room.dismiss(&mut connection.allowance);

        for link in self.release_links(key) {
            self.links[link].parting = Some(error.clone());
            self.break_link(link, "its connection has ended");
        }
        self.fail_queue(key, &error);
        self.end_transfers(key, &error);
        self.fail_questions(key, &error);
        self.fail_barriers(key, &error);
        self.fail_receives(key, &error);
        self.pump_stream(key);
        self.fail_watchers(key, &error);
        match closer {
            Some(request) if was_clean => self.end_close(key, request),
            Some(request) => self.requests.finish(request, Err(error)),
            None => {}
        }
        if self.connections[key].is_abandoned() {
            self.discard_stream(key);
        }
        if !self.connections[key].is_wanted() {
            self.remove_connection(key);
        }
    }

    /// Parts a connection from its links, and returns them.
    pub(super) fn release_links(&mut self, key: EndpointKey) -> Vec<LinkKey> {
        let connection = &mut self.connections[key];
        if !std::mem::take(&mut connection.control).is_null() {
            self.ports[connection.fast.port].lanes -= 1;
            self.bygones.add(connection);
        }
        (connection.inbound, connection.fast.below) = (LinkKey::null(), 0);
        let links = connection.links.to_vec();
        links.iter().for_each(|&link| self.detach(link));
        links
    }

    /// A request that fails once nothing more can be sent.
    pub fn await_loss(&mut self, id: EndpointId) -> Started {
        if let Some(error) = self.endpoint_error(id) {
            return self.requests.refuse(error);
        }
        let request = self.requests.start(State::Detached, 0).key();
        let watchers = &mut self.connections[id.key].watchers;
        watchers.retain(|&watcher| self.requests.state(watcher) != State::Done);
        watchers.push(request);
        self.started(request)
    }

    pub(super) fn fail_watchers(&mut self, key: EndpointKey, error: &Error) {
        for watcher in std::mem::take(&mut self.connections[key].watchers) {
            self.requests.finish(watcher, Err(error.clone()));
        }
    }

    /// Why the endpoint can no longer send, if that is so.
    pub fn endpoint_error(&mut self, id: EndpointId) -> Option<Error> {
        self.connection(id).map_or_else(Some, |connection| connection.end_of_output())
    }
}
