//! Endpoints whose links ended lately. A hello for one may still be on its way, or a message from it unreceived.

use std::collections::VecDeque;

use super::{Endpoint, Endpoints};
use crate::Error;
use crate::key::{EndpointId, EndpointKey};
use crate::process::Process;

const REMEMBERED: usize = 1024;

struct Ended {
    id: EndpointId,
    /// The peer's worker, and its number for the pair.
    peer: (u64, u64),
    /// Only the newest with each peer has it.
    process: Option<Box<Process>>,
    was_lost: bool,
}

/// The newest come first.
pub(super) struct Recent(VecDeque<Ended>);

impl Recent {
    pub fn new() -> Recent {
        Recent(VecDeque::with_capacity(REMEMBERED))
    }

    pub fn add(&mut self, endpoint: &Endpoint) {
        let peer = (endpoint.peer.contact.worker, endpoint.peer.number.unwrap_or(0));
        let was_lost = endpoint.foreseen_error().is_some_and(|error| error != Error::PeerClosed);
        self.0.iter_mut().find(|it| it.peer.0 == peer.0).into_iter().for_each(|older| older.process = None);
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Ended { id: endpoint.id, peer, process: endpoint.peer.process.clone(), was_lost });
    }

    pub fn process(&self, key: EndpointKey) -> Option<&Process> {
        let worker = self.0.iter().find(|it| it.id.key == key)?.peer.0;
        self.0.iter().find(|it| it.peer.0 == worker)?.process.as_deref()
    }
}

impl Endpoints {
    pub fn has_ended_with(&self, origin: u64) -> bool {
        self.recent.0.iter().any(|it| it.id.origin == origin)
    }

    pub fn has_ended(&self, worker: u64, number: u64) -> bool {
        self.recent.0.iter().any(|it| it.peer == (worker, number))
    }

    /// Why the payload of a rendezvous message that came to this endpoint is no longer to be had.
    pub fn why_payload_is_gone(&self, key: EndpointKey) -> Error {
        self.all.get(key).and_then(Endpoint::end_of_input).unwrap_or_else(|| {
            match self.recent.0.iter().find(|it| it.id.key == key) {
                Some(Ended { was_lost: false, .. }) => Error::PeerClosed,
                _ => Error::PeerLost("it went away before its message was received".into()),
            }
        })
    }
}
