//! A worker's address.

use std::fmt;
use std::str::FromStr;

use crate::error::printable;
use crate::wire::{Contact, Seal};
use crate::{Error, Result};

const SEAL: Seal = Seal { what: "address", magic: *b"LWa", version: 1 };

/// What a peer needs to [connect](crate::Worker::connect) to a worker. It travels as bytes, or as text.
///
/// It holds the worker's secret: whoever has it can send to the worker.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(pub(crate) Contact);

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
    use crate::planner::Side;
    use crate::wire::PortAddress;

    #[test]
    fn the_longest_address_is_read_and_longer_text_is_refused_unread() {
        let name = "n".repeat(255);
        let port = PortAddress { index: 0, plugin: (*name).into(), device: (*name).into(), bytes: [7; 255].into() };
        let longest = Address(Contact { worker: 1, secret: 2, ports: vec![port; Side::MAX_DEVICES] });
        assert_eq!(longest.to_string().parse(), Ok(longest.clone()));
        let port = PortAddress { bytes: [7; 256].into(), ..longest.0.ports[0].clone() };
        assert!(Address(Contact { ports: vec![port], ..longest.0 }).to_string().parse::<Address>().is_err());
        let error = "?".repeat(1 << 20).parse::<Address>().unwrap_err();
        assert!(error.to_string().contains("1048576 digits"), "{error}");
    }
}
