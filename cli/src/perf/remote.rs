//! The one-sided tests.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;
use laneway::{AtomicOp, List, Raw, RemoteRegion, Request, Word};

use super::loops::{Burst, Exchange};
use super::messages::{DATA_TAG, Ends};
use super::stopwatch::Stopwatch;

/// Puts whose target watches the last byte of its slot, which it has set to zero before the round.
pub struct Watched<'w>(pub Ends<'w>, pub &'w RemoteRegion);

/// The last byte of a watched put: never zero, and never the same twice running.
#[inline(always)]
fn mark(message: u64) -> u8 {
    message as u8 | 0x80
}

impl<'w> Exchange<'w> for Watched<'w> {
    type Posted = ();

    #[inline(always)]
    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        let Ends { driver, outgoing, .. } = self.0;
        outgoing.store_last_byte(message, mark(message));
        driver.peer.put(self.1, outgoing.offset(message), outgoing.raw(message))
    }

    #[inline(always)]
    fn post(&mut self, _: u64) {}

    #[inline(always)]
    fn complete(&mut self, message: u64, (): ()) -> Result<()> {
        while self.0.incoming.load_last_byte(message) != mark(message) {
            self.0.driver.step()?;
        }
        Ok(())
    }
}

/// Puts with a notification, for a target that cannot watch its slot: it sleeps, or the slot is on a device.
pub struct Notified<'w>(pub Ends<'w>, pub &'w RemoteRegion);

impl<'w> Exchange<'w> for Notified<'w> {
    type Posted = Request<'w, ()>;

    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        let Ends { driver, outgoing, .. } = self.0;
        driver.peer.put_notify(self.1, outgoing.offset(message), outgoing.raw(message), DATA_TAG)
    }

    fn post(&mut self, _: u64) -> Self::Posted {
        self.0.driver.worker.receive(DATA_TAG, ())
    }

    fn complete(&mut self, _: u64, posted: Self::Posted) -> Result<()> {
        self.0.driver.finish(posted)
    }
}

/// The initiator of a one-way test.
pub struct Initiator<'w> {
    pub ends: Ends<'w>,
    pub region: &'w RemoteRegion,
    pub burst: Burst,
    pub watch: &'w mut Stopwatch,
}

impl Initiator<'_> {
    pub fn put(self) -> Result<()> {
        let Initiator { ends: Ends { driver, outgoing, .. }, region, burst, watch } = self;
        burst.issue(driver, watch, move |at| driver.peer.put(region, outgoing.offset(at), outgoing.raw(at)), |_, _| ())
    }

    pub fn get(self) -> Result<()> {
        let Initiator { ends: Ends { driver, incoming, .. }, region, burst, watch } = self;
        burst.issue(driver, watch, move |at| driver.peer.get(region, incoming.offset(at), incoming.raw(at)), |_, _| ())
    }

    /// Adds one to the region's first word again and again, and keeps each old value in its message's slot.
    pub fn fetch_add<W: Word + From<u8>>(self) -> Result<()> {
        let Initiator { ends: Ends { driver, incoming, .. }, region, burst, watch } = self;
        let add = move |_| driver.peer.fetch_atomic(region, 0, AtomicOp::Add(W::from(1)));
        burst.issue(driver, watch, add, move |at, done| incoming.store_word(at, done.value))
    }

    /// Puts each buffer as a list of pieces, last piece first on both sides, so that no two can be joined.
    pub fn put_lists(self, pieces: usize) -> Result<()> {
        let Initiator { ends: Ends { driver, outgoing, .. }, region, burst, watch } = self;
        let pieces = pieces.min(outgoing.size);
        let edge = |piece: usize| outgoing.size / pieces * piece + (outgoing.size % pieces).min(piece);
        let parts = || (0..pieces).rev().map(|piece| edge(piece)..edge(piece + 1));
        let mut ranges: Vec<Range<u64>> = parts().map(|part| part.start as u64..part.end as u64).collect();
        // While all messages share a slot, a list that comes back is good for the next.
        let (spare, shares_slot) = (RefCell::new(Vec::with_capacity(burst.window)), outgoing.offset(1) == 0);
        let start = |at| {
            if !shares_slot && at > 0 {
                ranges.iter_mut().for_each(|it| *it = it.start + outgoing.offset(1)..it.end + outgoing.offset(1));
            }
            let list = spare.borrow_mut().pop().unwrap_or_else(|| List::new(parts().map(|it| outgoing.part(at, it))));
            driver.peer.put_list(region, &ranges, list)
        };
        burst.issue(driver, watch, start, |_, done| spare.borrow_mut().extend(shares_slot.then_some(done.buffer)))
    }
}
