//! A step of progress: polling the ports, firing timers, and retrying what was held up.

use std::mem::MaybeUninit;

use super::{BATCH, Core};
use crate::clock::{self, NEVER, Time};
use crate::endpoint::Operation;
use crate::event::Timer;
use crate::key::EndpointKey;
use crate::transport::Round;
use crate::{Error, Result, cold, rma};

impl Core {
    /// Takes one step. It returns nothing if it was short and idle, and otherwise says whether anything happened.
    #[inline(always)]
    pub fn step(&mut self) -> Option<bool> {
        let (mut at, mut moved) = (0, false);
        while let Some(hot) = self.ports().hot().get_mut(at) {
            let mut batch = [const { MaybeUninit::uninit() }; BATCH];
            // SAFETY: the worker has its ports alone, and one that is shut is not hot. The poll gives both arguments.
            unsafe {
                let count = hot.poller.poll(&mut batch, false);
                if count != 0 {
                    let port = hot.port;
                    (hot.has_moved, moved) = (true, true);
                    self.on_polled(port, &batch, count);
                }
            }
            at += 1;
        }
        if self.ports().is_slow_step(moved) { Some(self.slow_step(moved)) } else { moved.then_some(true) }
    }

    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.step().unwrap_or(false)
    }

    /// The part of a step that reads the clock, or retries what was held up.
    #[inline(never)]
    fn slow_step(&mut self, moved: bool) -> bool {
        let (round, was_held) = (self.ports().round(), self.batches.release(&mut self.transfers));
        self.finish_call();
        let mut moved = moved | was_held | matches!(round, Round::One(port) if self.poll_thoroughly(port));
        if let Round::Full = round {
            moved |= self.full_poll();
        } else if !self.is_stalled() {
            return moved;
        }
        moved | (self.catch_up(moved, matches!(round, Round::Full), false) > 0)
    }

    #[cold]
    fn full_poll(&mut self) -> bool {
        self.ports().wake_up();
        let mut moved = (0..self.ports().iter().len()).fold(false, |moved, port| moved | self.poll_thoroughly(port));
        let now = clock::now();
        while let Some(request) = self.requests.take_expired(now) {
            self.cancel(request, Error::TimedOut);
            self.dispatch_events();
            moved = true;
        }
        while let Some(timer) = self.events.take_expired(now) {
            match timer {
                Timer::Wireup(key) => self.wireup().advance(key),
                Timer::Link(link) => self.wireup().on_silence(link),
                Timer::Rail(link) => self.transfers.on_rail_timer(link),
                // Catching up takes the step.
                Timer::Close(_) => {}
            }
            self.dispatch_events();
            moved = true;
        }
        self.context.0.sweep(now);
        self.requests.expire_reservations(now);
        self.endpoints().narrow_windows();
        self.endpoints().unblock_senders();
        self.ports().reschedule(now);
        self.tick(now);
        moved
    }

    /// Sets the time with which what waits is stamped, and answers a tool that has asked.
    pub(super) fn tick(&mut self, now: Time) {
        self.tags.now = now;
        self.requests.now.set(now);
        if self.inspector.tick(now) {
            self.publish(false);
        }
    }

    fn is_stalled(&self) -> bool {
        let endpoints = &self.transfers.endpoints;
        self.batches.is_stalled()
            || self.transfers.is_stalled()
            || self.devices.is_stalled()
            || endpoints.transport.is_stalled()
            || endpoints.has_closing()
    }

    /// Retries what was held up, and returns how much of it moved. A close can go on only after some `news`, or in a full poll.
    fn catch_up(&mut self, news: bool, is_full: bool, thorough: bool) -> usize {
        let mut moved = self.transfers.retry_stalled(thorough) + self.batches.retry_stalled(&mut self.transfers);
        self.dispatch_events();
        moved += self.transport().retry_blocked() + self.transport().retry_accesses();
        moved += self.devices.retry(&mut self.transfers.endpoints.transport);
        self.settle();
        if (news || is_full || moved > 0) && self.endpoints().has_closing() {
            moved += self.endpoints().advance_closing(is_full);
            self.settle();
        }
        moved
    }

    /// Prepares to sleep, and says whether the worker may.
    pub fn arm(&mut self) -> Result<bool> {
        let was_held = usize::from(self.batches.release(&mut self.transfers));
        let moved = was_held + self.endpoints().unblock_senders() + self.catch_up(true, true, true);
        let now = clock::now();
        self.tick(now);
        let deadline = self.requests.next_deadline(now).map_or(NEVER, |(time, _)| time);
        let until = self.events.next_timer().map_or(deadline, |(time, _)| time.min(deadline));
        self.ports().arm((moved == 0).then_some(until))
    }

    /// Does what the current call on the worker has left to do. Every call ends with this.
    #[inline(always)]
    pub fn finish_call(&mut self) {
        if self.events.is_due() {
            cold();
            self.settle();
        }
    }

    #[inline(never)]
    pub(super) fn settle(&mut self) {
        loop {
            self.dispatch_events();
            self.endpoints().send_acks();
            if let Some(key) = self.transport().write_next() {
                self.dispatch_events();
                self.run_queue(key, false);
            } else if !self.endpoints().advance_new_close() {
                break;
            }
        }
        self.events.set_due(false);
        if self.is_stalled() {
            self.ports().hurry();
        }
    }

    /// Starts an endpoint's operations in order, until one has to wait.
    pub(super) fn run_queue(&mut self, key: EndpointKey, is_posting: bool) {
        let is_connecting = self.endpoints().get(key).is_some_and(|endpoint| endpoint.is_connecting());
        let mut is_gathering = false;
        loop {
            if is_connecting {
                self.wireup().send_early(key);
            }
            let waiting = self.endpoints().get(key).map_or(0, |endpoint| endpoint.queued());
            let Some((request, operation)) = self.endpoints().next_operation(key) else {
                // A flush or a fence may have stood before messages that can go early.
                if is_connecting && self.endpoints().get(key).is_some_and(|it| it.queued() < waiting) {
                    continue;
                }
                break;
            };
            // A program that is posting may post more; in a step of progress, only the queue can.
            let may_hold = is_posting || self.transfers.endpoints[key].has_queue();
            let left = match operation {
                Operation::Message(message) => {
                    self.transfers.start(key, request, message, may_hold).map(Operation::Message)
                }
                Operation::Access(mut it) => {
                    let has_started =
                        rma::start((&mut self.transfers, &mut self.batches), key, request, &mut it, may_hold);
                    // What follows may be a flush or a fence.
                    is_gathering = self.transfers.endpoints[key].has_access_next() && has_started;
                    if !is_gathering {
                        self.batches.send_held(&mut self.transfers);
                    }
                    (!has_started).then_some(Operation::Access(it))
                }
                Operation::Batch(batch) if self.batches.start(&mut self.transfers, batch, may_hold) => None,
                other => Some(other),
            };
            if let Some(operation) = left {
                self.endpoints().put_back(key, request, operation);
                break;
            }
        }
        if is_gathering {
            self.batches.send_held(&mut self.transfers);
        }
        self.endpoints().allow_short_sends(key);
    }

    #[inline(never)]
    fn poll_thoroughly(&mut self, port: usize) -> bool {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        // SAFETY: the worker has its ports alone, and one that is shut has no poller but an idle one.
        let count = unsafe { self.ports()[port].plugin.poller().poll(&mut batch, true) };
        if count != 0 {
            self.ports().used(port);
            // SAFETY: the poll has just given both.
            unsafe { self.on_polled(port, &batch, count) };
        }
        count != 0
    }
}
