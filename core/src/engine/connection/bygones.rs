//! Connections that ended lately. A hello for one may still be on its way, or a message from it unreceived.

use std::collections::VecDeque;

use super::Connection;
use crate::Error;
use crate::engine::{EndpointKey, Engine};

const REMEMBERED: usize = 1024;

struct Bygone {
    key: EndpointKey,
    origin: u64,
    /// The peer's worker, and its number for the connection.
    peer: (u64, u64),
    was_lost: bool,
}

/// The newest come first.
pub(in crate::engine) struct Bygones(VecDeque<Bygone>);

impl Default for Bygones {
    fn default() -> Bygones {
        Bygones(VecDeque::with_capacity(REMEMBERED))
    }
}

impl Bygones {
    pub(super) fn add(&mut self, connection: &Connection) {
        let peer = (connection.peer.contact.worker, connection.peer.number.unwrap_or(0));
        let was_lost = connection.parting_error().is_some_and(|error| error != Error::PeerClosed);
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Bygone { key: connection.id.key, origin: connection.id.origin, peer, was_lost });
    }

    pub(super) fn has_origin(&self, origin: u64) -> bool {
        self.0.iter().any(|it| it.origin == origin)
    }

    pub(super) fn has(&self, worker: u64, number: u64) -> bool {
        self.0.iter().any(|it| it.peer == (worker, number))
    }
}

impl Engine {
    /// Why the payload of a message that was announced on this connection is no longer to be had.
    pub(in crate::engine) fn why_payload_is_gone(&self, key: EndpointKey) -> Error {
        self.connections.get(key).and_then(Connection::end_of_input).unwrap_or_else(|| {
            match self.bygones.0.iter().find(|it| it.key == key) {
                Some(Bygone { was_lost: false, .. }) => Error::PeerClosed,
                _ => Error::PeerLost("it went away before its message was received".into()),
            }
        })
    }
}
