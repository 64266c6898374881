//! Finding out what class a buffer is, if its maker did not say.

use std::cell::Cell;

use laneway_plugin_api::Span;

use super::{Engine, RequestKey, Started, Work};
use crate::Result;
use crate::memory::Data;

/// The last buffer of a device's that was posted. Until its request ends, its allocation cannot have been freed, so
/// the memory engines need not be asked about the rest of that.
#[derive(Clone, Copy)]
pub(super) struct Witness {
    request: RequestKey,
    data: Data,
    allocation: Span,
}

impl Engine {
    pub fn classify(&mut self, data: Data) -> Result<Data> {
        if data.has_unknown_class() { self.ask_engines(data).map(|(data, _)| data) } else { Ok(data) }
    }

    /// Posts an operation on a buffer of any class, which may have to wait for the caller's work.
    #[inline]
    pub fn post_on(
        &mut self,
        data: Data,
        work: Option<Work>,
        post: impl FnOnce(&mut Engine, Data) -> Started,
    ) -> Started {
        let (data, allocation) = match self.witness {
            _ if !data.has_unknown_class() => (data, None),
            Some(it) if data.lies_in(it.allocation) && !self.requests.is_done(it.request) => {
                (data.of_the_class_of(&it.data), Some(it.allocation))
            }
            _ => match self.ask_engines(data) {
                Ok(found) => found,
                Err(error) => return self.requests.refuse(error),
            },
        };
        let started = match work {
            Some(work) => self.post_after(work, data, post),
            None => post(self, data),
        };
        if let (Some(allocation), Started::Pending(id)) = (allocation, started) {
            self.witness = Some(Witness { request: id.key(), data, allocation });
        }
        started
    }

    /// Also gives the allocation of a contiguous buffer on a device.
    #[inline(never)]
    fn ask_engines(&mut self, data: Data) -> Result<(Data, Option<Span>)> {
        let allocation = Cell::new(None);
        let ask = |address| {
            let found = self.context.0.query(address, false).map(|(_, found)| found);
            found.inspect(|found| allocation.set(Some(found.allocation)))
        };
        let data = self.classes.detect(data, ask)?;
        Ok((data, allocation.get().filter(|&allocation| !data.is_host() && data.lies_in(allocation))))
    }
}
