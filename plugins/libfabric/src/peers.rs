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
}

impl Peer {
    pub fn new(endpoint: &Endpoint, address: Address) -> Result<Peer> {
        Ok(Peer { target: endpoint.insert(&address.name)?, address, has_failed: false, has_left: false })
    }

    /// Whether a silent peer could yet finish a put or a get, and so touch this side's memory.
    ///
    /// An adapter has finished or failed them by now. Where CPUs copy, a process that was only stopped goes on later.
    pub fn may_resume(&self, offer: &Offer) -> bool {
        let maps = || std::fs::read_to_string(format!("/proc/{}/maps", self.address.process)).unwrap_or_default();
        if offer.is_shm() {
            // It reports no failure, but a process maps the file of each endpoint that it has open.
            let name = String::from_utf8_lossy(&self.address.name);
            let file = name.trim_end_matches('\0').rsplit('/').next().unwrap_or_default();
            return maps().lines().any(|line| line.ends_with(file));
        }
        offer.uses_sockets() && !self.has_failed && !(offer.is_local() && maps().is_empty())
    }
}
