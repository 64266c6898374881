//! The prefixes of the protocols.

use laneway_plugin_api::{Class, Operation};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Error;
use crate::error::printable;
use crate::planner::{Hop, Lane, Stage};

/// The receiver asks for one piece of a payload, and says by which hops.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rtr {
    pub send: u64,
    pub piece: u64,
    pub offset: u64,
    pub length: u64,
    /// The sender's copy before the lane, if any.
    pub stage: Option<Stage>,
    pub link: u32,
    pub operation: Operation,
    /// The class that the lane writes to.
    pub landing: Class,
    /// Where to, for a put.
    pub locator: Option<Locator>,
}

/// How a lane finds the peer's memory: a key or a ticket, and an address.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Locator {
    pub key: super::Bytes,
    pub address: u64,
}

/// How much a refusal rules out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Scope {
    /// This hop, for this transfer.
    Buffer,
    /// This hop, for every transfer between these classes.
    Classes,
    /// The whole lane.
    Lane,
}

/// An error for the peer's request.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Fault {
    Cancelled,
    Closed,
    Denied(String),
    NoRoute(String),
    Failed(String),
}

impl From<&Error> for Fault {
    fn from(error: &Error) -> Fault {
        match error {
            Error::Cancelled | Error::TimedOut | Error::Abandoned | Error::CancelledByPeer => Fault::Cancelled,
            Error::Closed | Error::PeerClosed => Fault::Closed,
            Error::Denied(text) => Fault::Denied(printable(&**text)),
            Error::NoRoute(text) => Fault::NoRoute(printable(text.replace("\n ", ";"))),
            other => Fault::Failed(printable(other.to_string())),
        }
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        match fault {
            Fault::Cancelled => Error::CancelledByPeer,
            Fault::Closed => Error::PeerClosed,
            Fault::Denied(text) => Error::Denied(printable(text).into()),
            Fault::NoRoute(text) => Error::NoRoute(printable(text).into()),
            Fault::Failed(text) => Error::failed(format_args!("at the peer: {}", printable(text))),
        }
    }
}

/// The part of a region that a put or a get touches.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RemoteAccess {
    #[serde(with = "postcard::fixint::le")]
    pub secret: u64,
    /// Offsets and lengths.
    #[serde(with = "super::pieces")]
    pub pieces: super::pieces::Pieces,
    /// The tag of an empty message that the target gives itself once a put's data is in place.
    pub notify: Option<u64>,
}

/// A step in setting up the link `name`, on a lane from the sender's port to the receiver's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub name: u32,
    pub lane: Lane,
    /// Tells the two ends apart when one worker has both.
    pub from_opener: bool,
    pub step: SetupStep,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum SetupStep {
    /// The plugin's own messages, of which the first makes the link.
    First(Vec<u8>),
    Next(Vec<u8>),
    /// The sender's end is gone, for this reason.
    Failed(String),
}

/// A sender's series of early messages, and a count within it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub series: u64,
    pub count: u32,
}

/// Everything but messages and data. All travel on the control lane, except `Setup` and `TookEarly`, which may precede it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Control {
    /// This link is the control lane.
    Start,
    Setup(Setup),
    /// The sender has taken this many of the receiver's early messages.
    TookEarly(Place),

    /// The sender's user has closed the endpoint. Answered by `Stay` or `Bye`, or crossed by another `Close`.
    Close,
    /// The connection is still in use on this side.
    Stay,
    /// The connection has ended.
    Bye,
    /// The sender's user has connected again.
    Reopen,
    /// The sender's worker is closing.
    Leave,
    /// Asks for an `Idle` with this number.
    AwaitIdle(u32),
    /// Every message whose RTS came before the question has been fetched, or else nothing has matched it.
    Idle(u32),

    /// A message waits for credit. It costs `whole`, or `header` by rendezvous.
    Need {
        whole: u64,
        header: u32,
    },
    /// More credit. If `full`, the receiver is at its cap: send every message by rendezvous.
    Grant {
        credit: u64,
        full: bool,
        /// It holds much that its user has not received.
        behind: bool,
        /// The receiver cannot cover even a header yet, and will grant that unasked.
        more_follows: bool,
    },

    /// The receiver wants back all credit beyond this much, which `Return` gives.
    Reclaim(u64),
    Return(u64),

    Rtr(Rtr),
    /// The piece can be read or fetched.
    Ready {
        send: u64,
        piece: u64,
        locator: Locator,
    },
    /// The piece was put, and is visible.
    Pushed {
        piece: u64,
    },
    /// The receiver no longer reads, or no longer wants, this piece of this send.
    Taken {
        send: u64,
        piece: u64,
    },
    /// The sender cannot serve the piece: by its staging copy, or else by its lane.
    Refuse {
        piece: u64,
        staging: bool,
        scope: Scope,
        reason: String,
    },
    /// No piece has come on this link for a while. Answered by `Sent`.
    Missing {
        link: u32,
    },
    /// Whether the sender has handed that link any of the pieces that were asked for.
    Sent {
        link: u32,
        has_sent: bool,
    },
    /// A hop is of no use for transfers towards the side that says so, or else from it.
    Disabled {
        inbound: bool,
        hop: Hop,
        reason: String,
    },
    /// The receiver is done with this send.
    Ats {
        send: u64,
        fault: Option<Fault>,
    },
    /// The same, for several whose early offers it has fetched.
    Fetched(SmallVec<[u64; 16]>),
    /// The sender has given up this send.
    Withdraw {
        send: u64,
        fault: Fault,
    },

    /// Answered by a reply message, or by `Failed`.
    Get {
        id: u64,
        region: u64,
        access: RemoteAccess,
    },
    /// The get or the fetching atomic with this id has failed.
    Failed {
        id: u64,
        fault: Fault,
    },
    Flush,
    /// All before the `Flush` is in place, apart from the first fault among what had no answer of its own.
    Flushed(Option<Fault>),
}
