//! How a worker is reached.

use laneway_plugin_api::abi::MAX_ADDRESS;
use serde::{Deserialize, Serialize};

use crate::planner::{Side, is_name};

/// The content of an address.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    #[serde(with = "postcard::fixint::le")]
    pub worker: u64,
    #[serde(with = "postcard::fixint::le")]
    pub secret: u64,
    pub ports: Vec<PortAddress>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortAddress {
    /// The port's place among its worker's devices.
    pub index: u8,
    pub plugin: Box<str>,
    pub device: Box<str>,
    pub bytes: Box<[u8]>,
}

impl Contact {
    pub fn port(&self, index: u8) -> Option<&PortAddress> {
        self.ports.iter().find(|port| port.index == index)
    }

    /// What names one of this worker's channels at its peers. It is never zero.
    pub fn origin(&self, channel: u32) -> u64 {
        self.worker.wrapping_add(channel.into()).max(1)
    }

    /// Whether a peer's contact stays within the limits, with names that are fit to print.
    pub fn is_sane(&self) -> bool {
        self.worker != 0
            && self.ports.len() <= Side::MAX_DEVICES
            && self
                .ports
                .iter()
                .all(|port| is_name(&port.plugin) && is_name(&port.device) && port.bytes.len() <= MAX_ADDRESS)
    }
}
