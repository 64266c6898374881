//! Active messages. They take their turn among the requests that have ended, and their handlers run above the core.

use crate::Error;
use crate::message::Incoming;
use crate::rndv::Transfers;
use crate::wire::MAX_HEADER;

#[cold]
pub(crate) fn header_too_long(length: usize) -> Error {
    Error::invalid(format_args!(
        "a header of {length} bytes is longer than the {MAX_HEADER} allowed; send more as payload"
    ))
}

#[inline(always)]
pub(crate) fn on_message(transfers: &Transfers, message: Incoming) {
    transfers.requests.queue_active(message.hold(&transfers.store, 0));
}
