//! Describing this side's buffers to the peer.

use laneway_gpu::{Allocation, Gpu};
use laneway_plugin_api::{Code, Error, Result, Span};

use super::{Relation, Transfers};
use crate::exports::Lease;
use crate::imports::Reach;
use crate::lists::{Entry, Lists};
use crate::message::Outbox;
use crate::slot::{Layout, Place};

/// How many of a list's allocations are looked through before the driver is asked.
const RECENT: usize = 8;

/// A buffer of this side's, whose allocations stay shared while it lives.
pub(super) struct Buffer {
    pub gpu: &'static Gpu,
    pub place: Place,
    pub length: u64,
    /// The allocation that it begins in.
    lease: Lease,
    pub list: Option<Box<List>>,
}

pub(super) struct List {
    /// The peer can write to their copy in the window.
    pub entries: Vec<Entry>,
    _leases: Vec<Lease>,
}

impl Buffer {
    /// Frees its window, which the peer will not read again.
    pub fn release(&self, lists: &mut Lists) {
        if let Layout::List { window, .. } = self.place.layout {
            lists.free(window);
        }
    }
}

fn entry_of(span: &Span) -> Entry {
    [span.address.addr() as u64, span.length as u64]
}

fn refuse(cause: Error) -> Error {
    Code::RefusedBuffer.because(cause.text().to_owned())
}

impl Transfers {
    /// Checks a buffer, and shares its allocations.
    #[inline]
    pub(super) fn describe(&mut self, spans: &[Span], outbox: &mut Outbox) -> Result<Buffer> {
        self.driver.vendor().await_plain_copies();
        // The buffers of a window mostly come from one allocation.
        if let ([span], Some(last)) = (spans, self.pending.last().map(|transfer| &transfer.buffer))
            && let [address, length] = entry_of(span)
            && last.lease.holds(address, length)
        {
            let place = Place { layout: Layout::Run { id: last.lease.id, address }, ..last.place };
            return Ok(Buffer { gpu: last.gpu, place, length, lease: last.lease.clone(), list: None });
        }
        self.describe_afresh(spans, outbox)
    }

    fn describe_afresh(&mut self, spans: &[Span], outbox: &mut Outbox) -> Result<Buffer> {
        let first = spans.iter().find(|span| span.length > 0).or(spans.first());
        let address = first.map_or(0, |span| span.address.addr() as u64);
        let allocation = self.find(address)?;
        let gpu = self.driver.gpu(allocation.gpu).map_err(refuse)?;
        let place = |layout| Place { layout, gpu: gpu.id() };
        let lease = self.share(allocation, outbox)?;
        if let &[span] = spans
            && allocation.holds(address, span.length as u64)
        {
            let (place, length) = (place(Layout::Run { id: allocation.id, address }), span.length as u64);
            return Ok(Buffer { gpu, place, length, lease, list: None });
        }
        let mut leases = Vec::new();
        let entries = self.list(spans, allocation, &mut leases, outbox)?;
        let window = self.lists.write(&entries).map_err(refuse)?;
        let place = place(Layout::List { shares: self.exports.shares, window, entries: entries.len() as u32 });
        let length = entries.iter().map(|[_, length]| length).sum();
        Ok(Buffer { gpu, place, length, lease, list: Some(Box::new(List { entries, _leases: leases })) })
    }

    fn find(&self, address: u64) -> Result<Allocation> {
        self.exports
            .in_use(address)
            .or_else(|| self.driver.find(address))
            .ok_or_else(|| Code::RefusedBuffer.because("the buffer is not all device memory"))
    }

    fn share(&mut self, allocation: Allocation, outbox: &mut Outbox) -> Result<Lease> {
        match self.relation {
            Relation::SameProcess => Ok(Lease::new(allocation)),
            Relation::OtherProcess { .. } => self.exports.share(allocation, outbox).map_err(refuse),
        }
    }

    /// Cuts spans where they leave an allocation, as a virtual range does between its chunks.
    fn list(
        &mut self,
        spans: &[Span],
        first: Allocation,
        leases: &mut Vec<Lease>,
        outbox: &mut Outbox,
    ) -> Result<Vec<Entry>> {
        let (mut entries, mut met, mut current) = (Vec::with_capacity(spans.len() + 1), vec![first], first);
        entries.push([first.id, 0]);
        let reach = Reach::of(&first);
        if spans.iter().map(entry_of).fold(0, |all, [address, length]| all | reach.strain(address, length)) >= 0 {
            entries.extend(spans.iter().map(entry_of));
            return Ok(entries);
        }
        for [mut address, mut left] in spans.iter().map(entry_of) {
            while left > 0 {
                if !current.holds(address, 1) {
                    current = match met.iter().rev().take(RECENT).find(|known| known.holds(address, 1)) {
                        Some(&known) => known,
                        None => {
                            let found = self.find(address)?;
                            if found.gpu != first.gpu || !found.holds(address, 1) {
                                return Err(Code::RefusedBuffer.because("the buffer is not all on one GPU"));
                            }
                            leases.push(self.share(found, outbox)?);
                            met.push(found);
                            found
                        }
                    };
                    entries.push([current.id, 0]);
                }
                let length = left.min(current.base + current.length - address);
                entries.push([address, length]);
                (address, left) = (address + length, left - length);
            }
        }
        Ok(entries)
    }
}
