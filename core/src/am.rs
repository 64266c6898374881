//! Active messages. They take their turn among the requests that have ended, and their handlers run above the core.

use crate::Error;
use crate::key::EndpointId;
use crate::memory::Data;
use crate::message::Incoming;
use crate::request::Started;
use crate::rndv::Transfers;
use crate::wire::{Kind, MAX_HEADER};

#[inline(always)]
pub(crate) fn send(transfers: &mut Transfers, id: EndpointId, handler: u32, header: &[u8], data: Data) -> Started {
    if header.len() > MAX_HEADER {
        return transfers.requests.refuse(too_long(header.len()));
    }
    transfers.send(id, Kind::ACTIVE, handler.into(), header, data)
}

#[cold]
fn too_long(length: usize) -> Error {
    Error::invalid(format_args!(
        "a header of {length} bytes is longer than the {MAX_HEADER} allowed; send more as payload"
    ))
}

#[inline(always)]
pub(crate) fn on_message(transfers: &Transfers, message: Incoming) {
    transfers.requests.queue_active(message.hold(&transfers.store, 0));
}
