//! A worker's address.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::printable;
use crate::wire::Seal;
use crate::{Error, Result};

const SEAL: Seal = Seal { what: "address", magic: *b"LWa", version: 1 };

/// What a peer needs to [connect](crate::Worker::connect) to a worker. It travels as bytes, or as text.
///
/// It holds the worker's secret: whoever has it can send to the worker.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(pub(crate) Contact);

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
    /// The most devices that a worker opens.
    pub const MAX_PORTS: usize = 64;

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
            && self.ports.len() <= Contact::MAX_PORTS
            && self.ports.iter().all(|port| is_name(&port.plugin) && is_name(&port.device))
    }
}

pub(crate) fn is_name(name: &str) -> bool {
    name.len() <= 255 && !name.contains(char::is_control)
}

impl Address {
    /// The address as bytes, which state their own length.
    pub fn to_bytes(&self) -> Vec<u8> {
        SEAL.wrap(&self.0)
    }

    /// Reads the address at the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Address> {
        let contact: Contact = SEAL.open(bytes)?;
        if contact.is_sane() { Ok(Address(contact)) } else { Err(SEAL.damaged("its ports make no sense")) }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Address> {
        let digits = text.trim().as_bytes();
        if digits.len() > 2 * Seal::LONGEST {
            return Err(SEAL.damaged(&format!(
                "it has {} digits, and none has over {}",
                digits.len(),
                2 * Seal::LONGEST
            )));
        }
        let byte = |pair: &[u8]| match pair.iter().map(|&digit| char::from(digit).to_digit(16)).collect::<Vec<_>>()[..]
        {
            [Some(high), Some(low)] => Ok((high * 16 + low) as u8),
            _ => Err(SEAL.damaged(&format!("\"{}\" is not two hexadecimal digits", printable(pair)))),
        };
        Address::from_bytes(&digits.chunks(2).map(byte).collect::<Result<Vec<_>>>()?)
    }
}

/// Leaves out the secret.
impl fmt::Debug for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let ports: Vec<_> = self.0.ports.iter().map(|port| format!("{}/{}", port.plugin, port.device)).collect();
        write!(out, "Address({:016x} by {})", self.0.worker, ports.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_address_is_read_and_longer_text_is_refused_unread() {
        let name = "n".repeat(255);
        let port = PortAddress { index: 0, plugin: (*name).into(), device: (*name).into(), bytes: [7; 255].into() };
        let longest = Address(Contact { worker: 1, secret: 2, ports: vec![port; Contact::MAX_PORTS] });
        assert_eq!(longest.to_string().parse(), Ok(longest));
        let error = "?".repeat(1 << 20).parse::<Address>().unwrap_err();
        assert!(error.to_string().contains("1048576 digits"), "{error}");
    }
}
