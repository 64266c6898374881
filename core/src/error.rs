//! Why an operation fails.

use std::sync::Arc;
use std::{fmt, io};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed. The text of each names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or names a plugin that cannot load. Correct it where the text says.
    Settings(Arc<str>),
    /// An argument is wrong or past a limit. Nothing was sent.
    Invalid(Arc<str>),
    /// An address or a key is damaged, or from a version that this one cannot read.
    Malformed(Arc<str>),
    /// No link to the peer came up. The text lists each candidate and why it failed.
    Unreachable(Arc<str>),
    /// The listener turned the connection down, with this private data.
    Rejected(Arc<[u8]>),
    /// No route carries this transfer. The text lists each candidate and why it was rejected; the endpoint still works.
    NoRoute(Arc<str>),
    /// The peer closed its endpoint or its worker.
    PeerClosed,
    /// The peer died, aborted, or can no longer be reached. Close the endpoint; connecting again starts afresh.
    PeerLost(Arc<str>),
    /// This side closed the endpoint or the worker.
    Closed,
    /// The request was cancelled. A send was not delivered.
    Cancelled,
    /// The request's deadline passed. A send was not delivered.
    TimedOut,
    /// The request was cancelled or timed out too late to take it back. Its buffer is free, but it may still take effect.
    Abandoned,
    /// The peer cancelled its side of this transfer.
    CancelledByPeer,
    /// The message was longer than the buffer, which holds its beginning.
    Truncated {
        /// The message's length.
        length: usize,
        /// The buffer's length.
        capacity: usize,
    },
    /// Remote memory was accessed out of bounds, without the right, or with a revoked key.
    Denied(Arc<str>),
    /// The system, a plugin, or a pack or unpack function failed, here or at the peer.
    Failed(Arc<str>),
}

impl Error {
    pub(crate) fn invalid(text: impl fmt::Display) -> Error {
        Error::Invalid(text.to_string().into())
    }

    pub(crate) fn failed(text: impl fmt::Display) -> Error {
        Error::Failed(text.to_string().into())
    }

    pub(crate) fn system(doing: &str, cause: impl Into<io::Error>) -> Error {
        Error::failed(format_args!("cannot {doing}: {}", cause.into()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Error::Settings(text) | Error::Invalid(text) | Error::Malformed(text) | Error::Failed(text) => {
                out.write_str(text)
            }
            Error::Unreachable(text) => write!(out, "cannot reach the peer: {text}"),
            Error::Rejected(data) if data.is_empty() => out.write_str("the listener rejected the connection"),
            Error::Rejected(data) => write!(out, "the listener rejected the connection: {}", printable(data)),
            Error::NoRoute(text) => write!(out, "no route carries {text}"),
            Error::PeerClosed => out.write_str("the peer has closed its endpoint"),
            Error::PeerLost(text) => write!(out, "lost the peer: {text}"),
            Error::Closed => out.write_str("the endpoint is closed; connect again to use it"),
            Error::Cancelled => out.write_str("the request was cancelled"),
            Error::TimedOut => out.write_str("the request's deadline passed"),
            Error::Abandoned => out.write_str("the request was given up after it had begun, and may still take effect"),
            Error::CancelledByPeer => out.write_str("the peer cancelled the transfer"),
            Error::Truncated { length, capacity } => {
                write!(out, "a message of {length} bytes was cut to fit a buffer of {capacity}")
            }
            Error::Denied(text) => write!(out, "remote access denied: {text}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<laneway_config::Error> for Error {
    fn from(error: laneway_config::Error) -> Error {
        Error::Settings(error.to_string().into())
    }
}

/// A peer's bytes as one short line that cannot steer a terminal or forge a log entry.
pub(crate) fn printable(bytes: impl AsRef<[u8]>) -> String {
    const LONGEST: usize = 2000;
    let bytes = bytes.as_ref();
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]);
    text.chars().map(|letter| if letter.is_control() { char::REPLACEMENT_CHARACTER } else { letter }).collect()
}
