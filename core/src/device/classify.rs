//! Finding out what class a buffer is, if its maker did not say.

use std::cell::Cell;

use laneway_plugin_api::Span;

use super::Devices;
use crate::Result;
use crate::key::RequestKey;
use crate::memory::Data;
use crate::request::Started;
use crate::transport::Transport;

/// The last buffer of a device's that was posted. Until its request ends, its allocation cannot have been freed, so
/// the memory engines need not be asked about the rest of that.
#[derive(Clone, Copy)]
pub(super) struct LastPosted {
    request: RequestKey,
    data: Data,
    allocation: Span,
}

impl Devices {
    /// Whether no memory engine claims an address. After a device's buffer it says no, and leaves the asking to
    /// [`Devices::classify`], which may not need to.
    #[inline(always)]
    pub fn is_host(&self, address: *const u8) -> bool {
        !self.last_was_on_device
            && self.context.0.engines.iter().all(|engine| engine.query(address.addr() as u64, false).is_none())
    }

    /// A buffer with its class, and its allocation if it is contiguous and on a device.
    #[inline]
    pub fn classify(&mut self, transport: &mut Transport, data: Data) -> Result<(Data, Option<Span>)> {
        match self.last_posted {
            _ if !data.has_unknown_class() => Ok((data, None)),
            Some(it) if data.lies_in(it.allocation) && !self.requests.is_done(it.request) => {
                Ok((data.of_the_class_of(&it.data), Some(it.allocation)))
            }
            _ => self.ask_engines(transport, data),
        }
    }

    #[inline(never)]
    fn ask_engines(&mut self, transport: &mut Transport, data: Data) -> Result<(Data, Option<Span>)> {
        let allocation = Cell::new(None);
        let ask = |address| {
            self.context
                .0
                .query(address, false)
                .map(|(_, found)| found)
                .inspect(|it| allocation.set(Some(it.allocation)))
        };
        let data = transport.classes.detect(data, ask)?;
        self.last_was_on_device = !data.is_host();
        Ok((data, allocation.get().filter(|&allocation| !data.is_host() && data.lies_in(allocation))))
    }

    #[inline]
    pub fn note_posted(&mut self, started: Started, data: Data, allocation: Option<Span>) {
        if let (Some(allocation), Started::Pending(request)) = (allocation, started) {
            self.last_posted = Some(LastPosted { request: request.key(), data, allocation });
        }
    }
}
