//! The endpoints that this one has met.

use std::collections::HashMap;

use laneway_plugin_api::Result;

use crate::endpoint::Endpoint;
use crate::providers::Offer;
use crate::wire::Address;

/// By their secrets. One stays until it is gone, since a provider that forgets a live peer loses count of its messages.
pub type Peers = HashMap<u64, Peer>;

pub struct Peer {
    address: Address,
    /// The number to send to.
    pub target: u64,
    /// The provider has failed an operation since it was last heard.
    pub has_failed: bool,
    /// It has said that its endpoint is closing.
    pub has_left: bool,
    /// It has been found gone before.
    was_gone: bool,
}

impl Peer {
    pub fn new(endpoint: &Endpoint, address: Address) -> Result<Peer> {
        Ok(Peer {
            target: endpoint.insert(&address.name)?,
            address,
            has_failed: false,
            has_left: false,
            was_gone: false,
        })
    }

    /// Has the provider forget a peer that is gone. False means that this must be tried again at the next tick.
    ///
    /// efa aborts if a peer that it has forgotten goes on, so it keeps one that has said no goodbye. It also drops a
    /// forgotten peer's sends with no completion, so those get a tick in which to fail.
    pub fn forget(&mut self, endpoint: &Endpoint) -> bool {
        let removes = !endpoint.offer.is_efa() || self.has_left && std::mem::replace(&mut self.was_gone, true);
        if removes {
            endpoint.remove(self.target);
        }
        removes || !self.has_left
    }

    /// Whether a silent peer could yet finish a put or a get, and so touch this side's memory.
    ///
    /// An adapter has finished or failed them by now. Where CPUs copy, a process that was only stopped goes on later.
    /// So it is with efa, which does in software what its adapter cannot.
    pub fn may_resume(&self, offer: &Offer) -> bool {
        let maps = || std::fs::read_to_string(format!("/proc/{}/maps", self.address.process)).unwrap_or_default();
        if offer.is_shm() {
            // It reports no failure, but a process maps the file of each endpoint that it has open.
            let name = String::from_utf8_lossy(&self.address.name);
            let file = name.trim_end_matches('\0').rsplit('/').next().unwrap_or_default();
            return maps().lines().any(|line| line.ends_with(file));
        }
        (offer.uses_sockets() || offer.is_efa()) && !self.has_failed && !(offer.is_local() && maps().is_empty())
    }
}
