//! Requests' deadlines. Setting one is a few stores; only those that outlast a full poll are put in order.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Pooled, Requests};
use crate::clock::{self, MILLISECOND, Time};
use crate::key::RequestKey;

/// How far the coarse clock may be behind: several ticks, since the kernel can miss some.
const COARSE_LAG: Time = 50 * MILLISECOND;

#[derive(Default)]
pub(super) struct Deadline {
    /// The request that last set it, when by the coarse clock, and its limit.
    set: Cell<(RequestKey, Time, Time)>,
    is_fresh: Cell<bool>,
    ends: Cell<Time>,
}

#[derive(Default)]
pub(super) struct Deadlines {
    fresh: RefCell<Vec<Pooled>>,
    /// Some are of requests that have ended since.
    ordered: RefCell<BinaryHeap<Reverse<(Time, RequestKey)>>>,
}

impl Requests {
    #[inline]
    pub fn set_deadline(&self, slot: Pooled, limit: Time) {
        slot.deadline.set.set((slot.key(), clock::coarse(), limit));
        if !slot.deadline.is_fresh.replace(true) {
            self.deadlines.fresh.borrow_mut().push(slot);
        }
    }

    /// The earliest deadline of a request that is under way.
    pub fn next_deadline(&self, now: Time) -> Option<(Time, RequestKey)> {
        let mut ordered = self.deadlines.ordered.borrow_mut();
        for slot in self.deadlines.fresh.borrow_mut().drain(..) {
            let (key, coarse, limit) = slot.deadline.set.get();
            slot.deadline.is_fresh.set(false);
            // The latest moment at which it can have been set.
            slot.deadline.ends.set(now.min(coarse + COARSE_LAG).saturating_add(limit));
            ordered.push(Reverse((slot.deadline.ends.get(), key)));
        }
        let holds = |&Reverse((ends, key)): &_| self.get(key).is_some_and(|slot| slot.deadline.ends.get() == ends);
        if ordered.len() > 2 * self.pool.len() {
            ordered.retain(holds);
        }
        while !holds(ordered.peek()?) {
            ordered.pop();
        }
        ordered.peek().map(|first| first.0)
    }

    /// Takes a request whose deadline has passed.
    pub fn take_expired(&self, now: Time) -> Option<RequestKey> {
        let (_, key) = self.next_deadline(now).filter(|&(ends, _)| ends <= now)?;
        self.deadlines.ordered.borrow_mut().pop().map(|_| key)
    }
}
