//! Active messages. They take their turn among the requests that have ended, and their handlers run above the core.

use crate::message::Incoming;
use crate::rndv::Transfers;
use crate::wire::MAX_HEADER;
use crate::{Error, Result};

#[inline]
pub(crate) fn check_header(header: &[u8]) -> Result<()> {
    match header.len() {
        ..=MAX_HEADER => Ok(()),
        length => Err(Error::invalid(format_args!(
            "a header of {length} bytes is longer than the {MAX_HEADER} allowed; send more as payload"
        ))),
    }
}

#[inline(always)]
pub(crate) fn on_message(transfers: &Transfers, message: Incoming) {
    transfers.requests.queue_active(message.hold(&transfers.store, 0));
}
