//! From Laneway's errors to UCX's statuses. A status cannot carry the cause, so that goes to the log.

use std::fmt::Display;

use laneway::Error;

use crate::abi::*;
use crate::log;

/// A call's result, with a failure that has been logged.
pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(pub Status);

impl Failure {
    #[cold]
    pub fn new(status: Status, cause: impl Display) -> Failure {
        log::fault(&cause);
        Failure(status)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Failure {
        let status = match error {
            Error::Settings(_) | Error::Invalid(_) => UCS_ERR_INVALID_PARAM,
            Error::Malformed(_) | Error::Denied(_) => UCS_ERR_INVALID_ADDR,
            Error::Unreachable(_) | Error::NoRoute(_) => UCS_ERR_UNREACHABLE,
            // These are events in the life of a correct program, and their statuses say it all. The core logs a lost peer.
            Error::Rejected(_) => return Failure(UCS_ERR_REJECTED),
            Error::PeerClosed | Error::PeerLost(_) => return Failure(UCS_ERR_CONNECTION_RESET),
            Error::Closed | Error::Cancelled | Error::Abandoned | Error::CancelledByPeer => {
                return Failure(UCS_ERR_CANCELED);
            }
            Error::TimedOut => return Failure(UCS_ERR_TIMED_OUT),
            Error::Truncated { .. } => return Failure(UCS_ERR_MESSAGE_TRUNCATED),
            _ => UCS_ERR_IO_ERROR,
        };
        Failure::new(status, error)
    }
}

impl From<laneway_config::Error> for Failure {
    fn from(error: laneway_config::Error) -> Failure {
        Error::from(error).into()
    }
}

#[cold]
pub fn invalid(cause: impl Display) -> Failure {
    Failure::new(UCS_ERR_INVALID_PARAM, cause)
}

#[cold]
pub fn unsupported(what: impl Display) -> Failure {
    Failure::new(UCS_ERR_UNSUPPORTED, format_args!("Laneway's libucp does not support {what}"))
}

/// An argument or a field that a call cannot do without.
#[inline(always)]
pub fn given<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| missing(name))
}

#[cold]
fn missing(name: &str) -> Failure {
    invalid(format_args!("a call was given no {name}"))
}

/// Runs the body of a function that returns a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> Status {
    body().map_or_else(|Failure(status)| status, |()| UCS_OK)
}

/// What an operation returns: null if it has succeeded, a small negative number if it has failed, or else its request.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct StatusPointer(pub Opaque);

impl StatusPointer {
    #[inline(always)]
    pub fn of(status: Status) -> StatusPointer {
        StatusPointer(std::ptr::without_provenance_mut(status as usize))
    }

    /// [`UCS_INPROGRESS`] for a request.
    #[inline(always)]
    pub fn status(self) -> Status {
        if self.is_request() { UCS_INPROGRESS } else { self.0.addr() as Status }
    }

    #[inline(always)]
    pub fn is_request(self) -> bool {
        !(UCS_ERR_LAST as isize..=0).contains(&(self.0.addr() as isize))
    }
}

/// Runs the body of a function that starts an operation.
#[inline(always)]
pub fn answer(body: impl FnOnce() -> Result<StatusPointer>) -> StatusPointer {
    body().unwrap_or_else(|Failure(status)| StatusPointer::of(status))
}
