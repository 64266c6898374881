//! What waits for user code: ended requests and active messages, in one queue, in the order of their causes.

use std::cell::Cell;

use super::pool::Outlet;
use super::{Node, Op, Pooled, Requests, Stage, State, Watcher};
use crate::clock::{MILLISECOND, Time};
use crate::collections::{List, Ptr};
use crate::key::RequestKey;
use crate::message::Arrival;

/// How long later upcalls wait for a request whose place was reserved. Only a peer that lies or is stopped makes it take this long.
const RESERVATION: Time = 1000 * MILLISECOND;

pub(crate) enum Upcall {
    Done(Op),
    Active(Box<Arrival>),
    Skipped,
}

#[derive(Default)]
pub(super) struct Upcalls {
    queue: List<Node>,
    count: Cell<usize>,
    /// The reservation that was first at the last full poll, and since when.
    blocker: Cell<Option<(RequestKey, Time)>>,
}

impl Requests {
    /// How many upcalls wait.
    #[inline]
    pub fn upcalls(&self) -> usize {
        self.upcalls.count.get()
    }

    #[inline]
    fn push_upcall(&self, node: Ptr<Node>) {
        self.upcalls.queue.push(node);
        self.upcalls.count.set(self.upcalls() + 1);
    }

    #[inline]
    fn pop_upcall(&self) -> Option<Ptr<Node>> {
        self.upcalls.queue.pop().inspect(|node| {
            node.is_queued.set(false);
            self.upcalls.count.set(self.upcalls() - 1);
        })
    }

    /// Gives a request its place, unless it has one or nobody is to be told of it.
    #[inline]
    pub fn queue(&self, op: Op) {
        if op.watcher() >= Watcher::Failure && !op.node.is_queued.replace(true) {
            // SAFETY: a request begins with its node.
            self.push_upcall(unsafe { op.cast() });
        }
    }

    #[inline]
    pub fn queue_active(&self, arrival: Box<Arrival>) {
        // SAFETY: an arrival begins with its node, and the queue owns it until it is taken out.
        self.push_upcall(unsafe { Ptr::from_box(arrival).cast() });
    }

    /// Keeps a place for a request that is about to end, so that nothing which its end has caused is seen first.
    pub fn reserve_upcall(&self, key: RequestKey) {
        if let Some(slot) = self.get(key) {
            let op = if let Outlet::Binding(op) = slot.outlet.get() { op } else { slot.op() };
            if op.watcher() >= Watcher::Task {
                self.queue(op);
            }
        }
    }

    /// The oldest upcall, unless it has to wait.
    #[inline(always)]
    pub fn next_upcall(&self) -> Option<Upcall> {
        let node = self.upcalls.queue.first()?;
        // SAFETY: at the first stage it is a request's node, and at the second an arrival that was leaked from a box.
        unsafe {
            if node.stage.get() == Stage::Done && node.watcher.get() >= Watcher::Failure {
                Some(Upcall::Done(self.pop_upcall()?.cast()))
            } else if node.stage.get() == Stage::Message {
                Some(Upcall::Active(self.pop_upcall()?.cast::<Arrival>().into_box()))
            } else {
                self.skip_upcall(node.stage.get())
            }
        }
    }

    /// Passes over a request that nobody watches any more.
    #[cold]
    fn skip_upcall(&self, stage: Stage) -> Option<Upcall> {
        let node = matches!(stage, Stage::Done | Stage::Free).then(|| self.pop_upcall()).flatten()?;
        if stage == Stage::Free {
            // SAFETY: only a slot of the pool's is ever free.
            self.pool.give(unsafe { node.cast() });
        }
        Some(Upcall::Skipped)
    }

    /// The oldest upcall, if it is for a token.
    #[inline]
    pub fn next_token(&self) -> Option<Pooled> {
        self.upcalls
            .queue
            .first()
            .filter(|node| (node.stage.get(), node.watcher.get()) == (Stage::Done, Watcher::Token))?;
        // SAFETY: only a slot of the pool's is given a token.
        self.pop_upcall().map(|node| unsafe { node.cast() })
    }

    /// Gives up the reserved places, once one has held the others up for too long.
    pub fn expire_reservations(&self, now: Time) {
        let Some(first) = self.upcalls.queue.first().filter(|node| node.stage.get() == Stage::Pending) else { return };
        // SAFETY: at this stage it is a request's node.
        let first = unsafe { first.cast::<super::RawRequest>() }.key();
        match self.upcalls.blocker.get() {
            _ if self.state(first) == State::Watching => {}
            Some((key, since)) if key == first && now - since >= RESERVATION => self.cancel_reservations(),
            Some((key, _)) if key == first => {}
            _ => self.upcalls.blocker.set(Some((first, now))),
        }
    }

    /// The requests that have a place and have not ended take their turn when they do.
    pub fn cancel_reservations(&self) {
        for _ in 0..self.upcalls() {
            if let Some(node) = self.pop_upcall().filter(|node| node.stage.get() != Stage::Pending) {
                node.is_queued.set(true);
                self.push_upcall(node);
            }
        }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.cancel_reservations();
        // The queue owns its active messages, and the pool what its requests hold.
        while self.next_upcall().is_some() {}
    }
}
