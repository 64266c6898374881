//! Finding out what class a buffer is, if its maker did not say.

use std::cell::Cell;

use laneway_plugin_api::Span;

use super::Devices;
use crate::Result;
use crate::key::RequestKey;
use crate::memory::{Data, Engines};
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

/// Ranges that every memory engine has said are host memory for good. They hold no null address.
pub(crate) struct HostRanges {
    /// The first address and the length of each.
    ranges: [Cell<(usize, usize)>; 3],
    engines: Engines,
}

impl HostRanges {
    pub fn new(engines: Engines) -> HostRanges {
        let all = if engines.0.is_empty() { usize::MAX } else { 0 };
        HostRanges { ranges: [(1, all), (0, 0), (0, 0)].map(Cell::new), engines }
    }

    /// Whether the range that was found last holds an address.
    #[inline(always)]
    pub fn latest_holds(&self, address: *const u8) -> bool {
        holds(self.ranges[0].get(), address)
    }

    /// Whether an earlier range does.
    #[inline(always)]
    pub fn others_hold(&self, address: *const u8) -> bool {
        self.ranges[1..].iter().any(|range| holds(range.get(), address))
    }

    /// Whether no memory engine claims an address.
    #[inline(always)]
    pub fn ask(&self, address: *const u8) -> bool {
        let mut is_lasting = true;
        for engine in &self.engines.0 {
            let Some(range) = engine.rule_out(address.addr() as u64) else { return false };
            is_lasting &= range.length > 0;
        }
        if is_lasting {
            self.remember(address);
        }
        true
    }

    #[cold]
    fn remember(&self, address: *const u8) {
        let (mut start, mut end) = (1, usize::MAX);
        for engine in &self.engines.0 {
            let (first, length) =
                engine.rule_out(address.addr() as u64).map_or((0, 0), |it| (it.address.addr(), it.length));
            (start, end) = (start.max(first), end.min(first.saturating_add(length)));
        }
        // A heap that has grown replaces its old entry.
        let place = self.ranges.iter().position(|range| range.get().0 == start).unwrap_or(2);
        (0..place).rev().for_each(|at| self.ranges[at + 1].set(self.ranges[at].get()));
        self.ranges[0].set((start, end.saturating_sub(start)));
    }
}

#[inline(always)]
fn holds((start, length): (usize, usize), address: *const u8) -> bool {
    address.addr().wrapping_sub(start) < length
}

impl Devices {
    /// Whether the last buffer that was classified was a device's. [`Devices::classify`] may then not need to ask.
    #[inline(always)]
    pub fn last_was_on_device(&self) -> bool {
        self.last_was_on_device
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
                .engines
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
        if let Started::Pending(request) = started {
            self.note_buffer(request.key(), data, allocation);
        }
    }

    #[inline]
    pub fn note_buffer(&mut self, request: RequestKey, data: Data, allocation: Option<Span>) {
        if let Some(allocation) = allocation {
            self.last_posted = Some(LastPosted { request, data, allocation });
        }
    }

    /// A binding's own receive, whose buffer has just been noted, has a key only once it has its message.
    #[inline]
    pub fn note_matched(&mut self, request: RequestKey, data: Data) {
        if !data.is_host()
            && let Some(last) = self.last_posted.as_mut().filter(|last| data.lies_in(last.allocation))
        {
            last.request = request;
        }
    }
}
