//! The header of every datagram, and a port's address. Integers are little-endian.

use laneway_plugin_api::Result;

use crate::wire::parse_versioned;

/// It covers this module, the window and the longest frame.
const VERSION: u8 = 1;

pub const HEADER: usize = 35;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Asks for a link. The body is the address of the sender's data path.
    Connect = 1,
    Accept = 2,
    /// The sender's end of the link has gone.
    Reset = 3,
    /// Only the report.
    Ack = 4,
    /// A segment of a frame that goes on.
    Part = 5,
    /// A frame's last segment.
    Last = 6,
}

/// What a receiver has of the other direction's segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// The first that is missing.
    pub expected: u64,
    /// A bit for that one and each after it, set if it has arrived.
    pub arrived: u64,
    /// How many may be sent, from the first that is missing.
    pub credit: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The receiver's key for the link, or its port's secret in a [`Kind::Connect`].
    pub to: u64,
    pub kind: Kind,
    /// The sender wants a report at once.
    pub asks: bool,
    /// A segment's sequence number, or the sender's key for a link that is being set up.
    pub number: u64,
    pub report: Report,
}

impl Header {
    pub fn to_bytes(self) -> [u8; HEADER] {
        let Header { to, kind, asks, number, report: Report { expected, arrived, credit } } = self;
        let mut bytes = [0; HEADER];
        bytes[..8].copy_from_slice(&to.to_le_bytes());
        bytes[8..16].copy_from_slice(&number.to_le_bytes());
        bytes[16..24].copy_from_slice(&expected.to_le_bytes());
        bytes[24..32].copy_from_slice(&arrived.to_le_bytes());
        bytes[32..].copy_from_slice(&[credit, kind as u8, asks.into()]);
        bytes
    }

    /// A datagram's header and body.
    pub fn parse(datagram: &[u8]) -> Option<(Header, &[u8])> {
        use Kind::*;
        let (to, rest) = word(datagram)?;
        let (number, rest) = word(rest)?;
        let (expected, rest) = word(rest)?;
        let (arrived, rest) = word(rest)?;
        let (&[credit, kind, asks], body) = rest.split_first_chunk()?;
        let kind = *[Connect, Accept, Reset, Ack, Part, Last].get(usize::from(kind).checked_sub(1)?)?;
        Some((Header { to, kind, asks: asks != 0, number, report: Report { expected, arrived, credit } }, body))
    }
}

/// A word from the front of some bytes, and the rest.
pub(super) fn word(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
}

/// What a peer needs to connect to a port.
pub struct Contact<'a> {
    pub secret: u64,
    /// The address of its data path.
    pub path: &'a [u8],
}

impl Contact<'_> {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[VERSION][..], &self.secret.to_le_bytes(), self.path].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Contact<'_>> {
        parse_versioned("address", VERSION, bytes, word).map(|(secret, path)| Contact { secret, path })
    }
}
