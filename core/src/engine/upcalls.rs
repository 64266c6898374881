//! What waits for the layer above: ended requests and active messages, in one queue, in the order of their causes.

use std::num::NonZeroU64;

use super::fifo::Fifo;
use super::{Arrival, Engine, RequestKey};
use crate::clock::{MILLISECOND, Time};

/// How long later upcalls wait for a request whose place was reserved. Only a peer that lies makes it take this long.
const RESERVATION: Time = 1000 * MILLISECOND;

pub(crate) enum Upcall {
    /// A request has ended that was given this token.
    Report(RequestKey, NonZeroU64),
    /// A watched request has ended.
    Ended(RequestKey),
    Active(Box<Arrival>),
}

#[derive(Default)]
enum Entry {
    #[default]
    Taken,
    Ready(Upcall),
    /// The place of a request whose end is certain, but whose plugin has yet to hand its buffer back.
    Reserved(RequestKey),
}

#[derive(Default)]
pub(super) struct Upcalls {
    queue: Fifo<Entry>,
    /// How many entries are anything but a report.
    calls: usize,
    /// The reservation that was first at the last patrol, and since when.
    blocker: Option<(RequestKey, Time)>,
}

impl Upcalls {
    #[inline(always)]
    pub fn push_report(&mut self, key: RequestKey, token: NonZeroU64) {
        self.queue.push(Entry::Ready(Upcall::Report(key, token)));
    }

    pub fn push_ended(&mut self, key: RequestKey) {
        self.calls += 1;
        self.queue.push(Entry::Ready(Upcall::Ended(key)));
    }

    #[inline(always)]
    pub fn push_active(&mut self, arrival: Box<Arrival>) {
        self.calls += 1;
        self.queue.push(Entry::Ready(Upcall::Active(arrival)));
    }
}

impl Engine {
    /// How many upcalls wait.
    #[inline(always)]
    pub fn upcalls(&self) -> usize {
        self.requests.upcalls.queue.len()
    }

    /// Whether any is for a callback, a waker or a handler.
    #[inline(always)]
    pub fn has_calls(&self) -> bool {
        self.requests.upcalls.calls > 0
    }

    /// Keeps a place for a request that is about to end, so that nothing which its end has caused is seen first.
    pub(super) fn reserve_upcall(&mut self, key: RequestKey) {
        if self.requests.reserve(key) {
            self.requests.upcalls.calls += 1;
            self.requests.upcalls.queue.push(Entry::Reserved(key));
        }
    }

    /// The oldest upcall, unless it has to wait.
    #[inline(always)]
    pub fn next_upcall(&mut self) -> Option<Upcall> {
        let upcalls = &mut self.requests.upcalls;
        if let &Entry::Reserved(key) = upcalls.queue.first()? {
            return self.take_reserved(key);
        }
        let Some(Entry::Ready(upcall)) = upcalls.queue.pop() else { return None };
        upcalls.calls -= usize::from(!matches!(upcall, Upcall::Report(..)));
        Some(upcall)
    }

    #[cold]
    fn take_reserved(&mut self, key: RequestKey) -> Option<Upcall> {
        if !self.is_done(key) {
            return None;
        }
        self.requests.upcalls.queue.pop();
        self.requests.upcalls.calls -= 1;
        Some(self.requests.unreserve(key).map_or(Upcall::Ended(key), |token| Upcall::Report(key, token)))
    }

    /// Gives up the reserved places, once one has held the others up for too long.
    pub(super) fn expire_reservations(&mut self, now: Time) {
        let upcalls = &mut self.requests.upcalls;
        let Some(&Entry::Reserved(first)) = upcalls.queue.first() else { return };
        match upcalls.blocker {
            Some((key, since)) if key == first && now - since >= RESERVATION => self.cancel_reservations(),
            Some((key, _)) if key == first => {}
            _ => upcalls.blocker = Some((first, now)),
        }
    }

    /// The requests that have a place and have not ended take their turn when they do.
    pub fn cancel_reservations(&mut self) {
        let mut queue = std::mem::take(&mut self.requests.upcalls.queue);
        while let Some(entry) = queue.pop() {
            match entry {
                Entry::Reserved(key) if self.requests.give_up_place(key) => self.requests.upcalls.calls -= 1,
                kept => self.requests.upcalls.queue.push(kept),
            }
        }
    }

    /// The oldest upcall, handed over, if it is an active message with a wanted id.
    #[inline(always)]
    pub fn next_active(&mut self, is_wanted: impl FnOnce(u64) -> bool) -> Option<Box<Arrival>> {
        let upcalls = &mut self.requests.upcalls;
        if !matches!(upcalls.queue.first(), Some(Entry::Ready(Upcall::Active(arrival))) if is_wanted(arrival.word)) {
            return None;
        }
        upcalls.calls -= 1;
        let Some(Entry::Ready(Upcall::Active(arrival))) = upcalls.queue.pop() else { return None };
        Some(self.hand_over_active(arrival))
    }

    /// The oldest upcall, if it is a report.
    #[inline(always)]
    pub fn next_report(&mut self) -> Option<(RequestKey, NonZeroU64)> {
        let queue = &mut self.requests.upcalls.queue;
        let &Entry::Ready(Upcall::Report(key, token)) = queue.first()? else { return None };
        queue.pop();
        Some((key, token))
    }
}
