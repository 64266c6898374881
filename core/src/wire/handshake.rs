//! The first packet in each direction of every link.

use serde::{Deserialize, Serialize};

use super::Contact;
use crate::planner::Side;
use crate::process::Process;

const MAGIC: u64 = u32::from_be_bytes(*b"Lane") as u64;
const VERSION: u32 = 2;

pub(crate) fn version_word() -> u64 {
    MAGIC << 32 | u64::from(VERSION)
}

pub(crate) fn check_version(word: u64) -> Result<(), String> {
    match (word >> 32, word as u32) {
        (MAGIC, VERSION) => Ok(()),
        (MAGIC, theirs) => Err(format!(
            "one side speaks wire version {theirs} and the other version {VERSION}; upgrade all processes of the job together"
        )),
        _ => Err("the peer does not speak Laneway's protocol".into()),
    }
}

/// One side of a connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub contact: Contact,
    pub process: Process,
    pub side: Side,
    /// This side's number for the connection. Each that a worker makes has a higher one.
    pub number: u64,
    /// Which of the two workers' connections by address it is.
    pub channel: u32,
    /// The port at this side of the link.
    pub port: u8,
    /// Eager bytes that the peer may send.
    pub credit: u64,
    /// This side takes the peer's endpoint for closed, as their last connection left it, until it hears otherwise.
    pub recalls_close: bool,
    /// For the user of a listener, or from it.
    pub private_data: Vec<u8>,
}

impl Introduction {
    pub fn is_sane(&self) -> bool {
        self.contact.is_sane()
            && self.process.is_sane()
            && self.side.is_sane()
            && self.private_data.len() <= super::MAX_PRIVATE_DATA
    }
}

/// From the side that opened the link.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    /// The worker meant and its secret; zeros for a listener.
    pub worker: u64,
    pub secret: u64,
    pub purpose: Purpose,
    pub from: Introduction,
}

/// Random bytes that make a proof worthless on any other link.
pub(crate) type Nonce = [u8; 16];

/// Before its hello, a dialler that has a shared key exchanges nonces with the listener, and then proofs.
#[derive(Serialize, Deserialize)]
pub(crate) enum Proof {
    Nonce(Nonce),
    /// HMAC-SHA-256, under the key, of `laneway dialler` or `laneway listener`, the dialler's nonce and the listener's.
    Mac([u8; 32]),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// A connection whose number at the acceptor is not yet known.
    Connect,
    /// A candidate for the control lane of the acceptor's connection `number`.
    Candidate { number: u64 },
    /// A bulk lane of that connection, which both sides will call `name`.
    Bulk { number: u64, name: u32 },
    /// Asks a referred dialler whether its connection `number` is still coming. It is never welcomed.
    Check { number: u64 },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// Both sides were connecting, and the acceptor will choose the control lane.
    pub acceptor_leads: bool,
    pub from: Introduction,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reject {
    /// This link is of no use, for the reason given. It is the first variant in every version.
    Never(String),
    /// An earlier connection between the two is still ending.
    Later,
    /// The listener's user said no, with private data.
    Refused(Vec<u8>),
    /// The listener's user has accepted it on another worker, whose connection has this number.
    Referred(Contact, u64),
}
