//! Statuses, and the guard that keeps panics from C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use laneway::Error;
use laneway_collectives::ErrorKind;

/// What a call answers. Errors are negative, and a later version may add some.
pub type Status = i32;
/// Success.
pub const OK: Status = 0;
/// Not yet: make progress, and ask again.
pub const PENDING: Status = 1;
/// The system, a plugin, or a pack or unpack function failed, here or at the peer.
pub const ERROR_FAILED: Status = -1;
/// An argument is null, wrong or past a limit. Nothing was sent.
pub const ERROR_INVALID: Status = -2;
/// A setting is wrong, or names a plugin that cannot load.
pub const ERROR_SETTINGS: Status = -3;
/// An address or a key is damaged, or from a version that this one cannot read.
pub const ERROR_MALFORMED: Status = -4;
/// No link to the peer came up. The text lists each candidate and why it failed.
pub const ERROR_UNREACHABLE: Status = -5;
/// The listener turned the connection down.
pub const ERROR_REJECTED: Status = -6;
/// No route carries this transfer. The endpoint still works.
pub const ERROR_NO_ROUTE: Status = -7;
/// The peer closed its endpoint or its worker.
pub const ERROR_PEER_CLOSED: Status = -8;
/// The peer died, aborted, or can no longer be reached. Abort the endpoint; connecting again starts afresh.
pub const ERROR_PEER_LOST: Status = -9;
/// This side closed the endpoint or the worker.
pub const ERROR_CLOSED: Status = -10;
/// The request was cancelled. A send was not delivered.
pub const ERROR_CANCELLED: Status = -11;
/// The time limit passed. A send was not delivered.
pub const ERROR_TIMED_OUT: Status = -12;
/// The request was cancelled or timed out too late to take it back. Its buffer is free, but it may still take effect.
pub const ERROR_ABANDONED: Status = -13;
/// The peer cancelled its side of this transfer.
pub const ERROR_CANCELLED_BY_PEER: Status = -14;
/// The message was longer than the buffer, which holds its beginning.
pub const ERROR_TRUNCATED: Status = -15;
/// Remote memory was accessed out of bounds, without the right, or with a revoked key.
pub const ERROR_DENIED: Status = -16;
/// Two ranks of a group made different calls. The text gives both.
pub const ERROR_MISMATCH: Status = -17;

thread_local! {
    static TEXT: RefCell<CString> = RefCell::default();
}

/// The cause of the last error that this thread was told of, and the remedy where there is one.
///
/// It is never null, and is valid until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_error_text() -> *const c_char {
    TEXT.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Text for C, in which a zero byte would end it early.
pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

#[cold]
pub(crate) fn invalid(text: impl Display) -> Error {
    Error::Invalid(text.to_string().into())
}

/// The text that was last kept for this thread.
pub(crate) fn last_text() -> String {
    TEXT.try_with(|text| text.borrow().to_string_lossy().into_owned()).unwrap_or_default()
}

/// Keeps the text of a status for this thread, and returns the status.
#[cold]
pub(crate) fn record_as(status: Status, cause: impl Display) -> Status {
    // While the thread is exiting, the text is lost and the status still crosses.
    let _ = TEXT.try_with(|text| text.replace(c_string(cause)));
    status
}

/// Keeps an error's text for this thread, and returns its status.
#[cold]
pub(crate) fn record(error: &Error) -> Status {
    let status = match error {
        Error::Invalid(_) => ERROR_INVALID,
        Error::Settings(_) => ERROR_SETTINGS,
        Error::Malformed(_) => ERROR_MALFORMED,
        Error::Unreachable(_) => ERROR_UNREACHABLE,
        Error::Rejected(_) => ERROR_REJECTED,
        Error::NoRoute(_) => ERROR_NO_ROUTE,
        Error::PeerClosed => ERROR_PEER_CLOSED,
        Error::PeerLost(_) => ERROR_PEER_LOST,
        Error::Closed => ERROR_CLOSED,
        Error::Cancelled => ERROR_CANCELLED,
        Error::TimedOut => ERROR_TIMED_OUT,
        Error::Abandoned => ERROR_ABANDONED,
        Error::CancelledByPeer => ERROR_CANCELLED_BY_PEER,
        Error::Truncated { .. } => ERROR_TRUNCATED,
        Error::Denied(_) => ERROR_DENIED,
        _ => ERROR_FAILED,
    };
    record_as(status, error)
}

/// The status of a group's result. An error's text is kept for this thread.
#[inline]
pub(crate) fn status_of<T>(result: laneway_collectives::Result<T>) -> Status {
    let Err(error) = result else { return OK };
    let status = match error.kind() {
        ErrorKind::Invalid => ERROR_INVALID,
        ErrorKind::Absent | ErrorKind::TimedOut => ERROR_TIMED_OUT,
        ErrorKind::Lost => ERROR_PEER_LOST,
        ErrorKind::Mismatch => ERROR_MISMATCH,
        _ => ERROR_FAILED,
    };
    record_as(status, error)
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> laneway::Result<Status>) -> Status {
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(|error| record(&error)))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        record(&Error::Failed(format!("Laneway panicked: {}", text.unwrap_or("no message")).into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_whole_text() {
        assert_eq!(guard(|| panic!("before\0after {}", 7)), ERROR_FAILED);
        // SAFETY: the text is valid until the next call.
        let text = unsafe { std::ffi::CStr::from_ptr(laneway_error_text()) };
        assert_eq!(text, c"Laneway panicked: before\\0after 7");
    }
}
