//! What has to hold as each request ends, and at the end of a run.

use std::slice::from_ref;

use laneway_core::Error;

use crate::memory::{assert_same, is_blank, noise};
use crate::requests::{Kind, Op};
use crate::run::Run;
use crate::workload::NOTICES;

impl Kind {
    /// Whether it reports the failures of other operations.
    pub fn is_barrier(&self) -> bool {
        matches!(self, Kind::Flush | Kind::FlushOfGet { .. } | Kind::Close)
    }
}

impl Op {
    pub fn error(&self) -> Option<&Error> {
        self.ended.as_ref()?.error.as_ref()
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended.is_some() && self.error().is_none()
    }

    fn was_taken_back(&self) -> bool {
        matches!(self.error(), Some(Error::Cancelled | Error::TimedOut))
    }

    /// The operation whose message a receive has taken.
    fn delivery(&self) -> Option<usize> {
        let ended = self.ended.as_ref().filter(|it| matches!(it.error, None | Some(Error::Truncated { .. })))?;
        match self.kind {
            Kind::Receive { .. } => Some(ended.value as u32 as usize),
            Kind::Take { send } | Kind::ReceiveLibrary { send } => Some(send),
            _ => None,
        }
    }
}

impl Run<'_> {
    pub fn check_end(&mut self, number: usize) {
        let memory = self.ops[number].memory.take();
        let op = &self.ops[number];
        if let Some(error) = op.error().filter(|error| !matches!(error, Error::Truncated { .. })) {
            let has_devices = !self.setup.spec.engine.is_empty();
            let is_explained = match (&op.kind, error) {
                // A copy is not staged, nor routed again.
                (Kind::Copy, Error::NoRoute(_)) => has_devices,
                (Kind::Copy, Error::Failed(_)) => self.done.refusals,
                (Kind::Add { .. }, Error::NoRoute(_)) => {
                    self.setup.adapter_counts && (self.done.losses || self.done.departures)
                }
                _ => self.done.explain(error, has_devices),
            };
            assert!(is_explained, "{number}, {:?}, failed for no reason: {error:?}", op.kind);
        }
        let bytes = memory.as_ref().map(|memory| memory.read()).unwrap_or_default();
        if op.work.is_some() {
            assert!(!op.has_succeeded() || op.length == 0, "{number} did not wait for the device");
            self.world.end_work(number as u64, true);
        }
        self.check_outcome(number, bytes);
        if matches!(self.ops[number].kind, Kind::FlushOfGet { .. }) && !self.ops[number].has_succeeded() {
            return self.lingering.extend(memory);
        }
        let memories = memory.into_iter().chain(self.ops[number].source.take());
        self.retired.extend(memories.filter_map(|memory| Some((number, memory.retire()?))));
    }

    fn check_outcome(&mut self, number: usize, bytes: Vec<u8>) {
        let op = &self.ops[number];
        let (side, ended) = (op.side, op.ended.clone().unwrap());
        if let Some(send) = op.delivery() {
            let sent = &self.ops[send];
            assert_ne!(sent.side, side);
            if op.kind == (Kind::Receive { channel: NOTICES }) {
                return self.check_put(send, "its notification");
            }
            let length = sent.length.min(op.length);
            assert_eq!((ended.length, ended.error.is_some()), (length, sent.length > op.length), "{number} of {send}");
            assert_same(&bytes[..length], noise(send, length), format_args!("{number} of {send}"));
            assert!(is_blank(&bytes[length..]), "{number} was written beyond its message");
            assert!(!std::mem::replace(&mut self.ops[send].is_settled, true), "{send} was received twice");
            self.ops[send].received_at = Some(self.ops.len());
            return;
        }
        let lacks_route = matches!(ended.error, Some(Error::NoRoute(_)));
        match &op.kind {
            Kind::Send { .. } | Kind::SendLibrary | Kind::SendActive | Kind::Write | Kind::Put { .. }
                if op.work.is_none() =>
            {
                assert_same(&bytes, noise(number, op.length), format_args!("the source of {number}"));
            }
            // An eager message's sender cannot learn that its receiver had no route for it, or gave up a claimed one.
            Kind::Receive { .. } if lacks_route => self.ops[ended.value as u32 as usize].is_settled = true,
            &Kind::ReceiveLibrary { send } if lacks_route => self.ops[send].is_settled = true,
            &Kind::Take { send } => self.ops[send].is_settled = true,
            Kind::Get { window, ranges } if op.has_succeeded() => {
                assert_same(&bytes, &self.sides[1 - side].windows[*window].read(ranges), number)
            }
            &Kind::Raid { get: Some(offset) } if op.has_succeeded() => {
                assert_same(&bytes, &noise(0, offset + op.length)[offset..], number)
            }
            Kind::Copy if op.has_succeeded() => assert_same(&bytes, noise(number, op.length), number),
            Kind::GetBack { .. } => self.ops[number].bytes = bytes,
            Kind::Read => self.ops[number].bytes = bytes[..ended.length].into(),
            Kind::Flush if op.has_succeeded() => self.check_flush(number),
            Kind::FlushOfGet { window, ranges } if op.has_succeeded() => {
                let ranges = ranges.as_ref().unwrap_or_else(|| panic!("{number} passed over a get that was denied"));
                assert_same(&bytes, &self.sides[1 - side].windows[*window].read(ranges), number);
                self.check_flush(number);
            }
            kind if kind.is_barrier() && !op.has_succeeded() && !op.was_taken_back() => self.forget_puts(side),
            _ => {}
        }
    }

    fn check_flush(&mut self, flush: usize) {
        for put in 0..flush {
            let it = &self.ops[put];
            if it.side == self.ops[flush].side && matches!(it.kind, Kind::Put { .. }) && !it.is_settled {
                assert!(it.ended.is_some(), "the flush {flush} ended before the put {put}");
                if it.has_succeeded() {
                    self.check_put(put, "a flush");
                }
                self.ops[put].is_settled = true;
            }
        }
    }

    /// A side's puts so far may have failed, and no later flush need say so.
    pub fn forget_puts(&mut self, side: usize) {
        let puts = self.ops.iter_mut().filter(|op| op.side == side && matches!(op.kind, Kind::Put { .. }));
        puts.for_each(|put| put.is_settled = true);
    }

    fn at_target(&self, put: &Op) -> Vec<u8> {
        let Kind::Put { window, ranges } = &put.kind else { panic!("{:?} is no put", put.kind) };
        self.sides[1 - put.side].windows[*window].read(ranges)
    }

    fn check_put(&self, number: usize, after: &str) {
        let put = &self.ops[number];
        assert_same(&self.at_target(put), noise(number, put.length), format_args!("the put {number} after {after}"));
    }

    /// An active message is being handled. Every send that its sender had received whole before sending it has been
    /// reported by now: in an earlier step, or among the first `earlier_ends` of this one.
    pub fn check_causes(&self, active: usize, earlier_ends: usize) {
        let (it, ends) = (&self.ops[active], self.ends.lock().unwrap());
        // A device that stands still for long keeps its buffers, and then nothing waits for them any more.
        if self.setup.hazards.pauses || self.has_any_ended || self.done.losses {
            return;
        }
        for (send, op) in
            self.pending().filter(|(_, op)| op.side != it.side && op.received_at.is_some_and(|at| at <= active))
        {
            let is_polled_for = op.has_token;
            let is_reported = ends[..earlier_ends].iter().any(|&(number, _)| number == send);
            assert!(is_reported || is_polled_for, "{active} was handled before the end of {send}, which came first");
        }
    }

    /// A worker holds no more than its cap, two reserves and the last grant out of them, and what needs no credit.
    pub fn check_bound(&self, side: usize) {
        let worker = &self.sides[side].worker;
        let (held, cap) = (self.clock.held_by(worker), worker.context().settings().unexpected_limit());
        let is_put = |op: &&Op| op.side != side && matches!(op.kind, Kind::Put { .. });
        let uncredited = self.ops.iter().filter(is_put).count() as u64 * 1000 + cap / 256;
        if self.setup.is_tight && !self.setup.is_like_ucx && !self.has_any_ended {
            assert!(held <= cap + 2 * 2560 + 10_240 + uncredited, "side {side} holds {held} bytes");
        }
    }

    /// Messages may overtake only those of an endpoint that was lost.
    pub fn check_order(&self, earlier: Option<usize>, later: usize) {
        if let Some(earlier) = earlier.filter(|&earlier| self.ops[earlier].life == self.ops[later].life) {
            assert!(earlier < later, "{earlier} overtook {later}");
        }
    }

    /// What a side must read before its stream may have a gap, and whether that is all that was written.
    fn written_to(&self, side: usize) -> (Vec<&[u8]>, bool) {
        let mut writes = Vec::new();
        for (number, op) in self.ops.iter().enumerate().filter(|(_, op)| op.side != side && op.kind == Kind::Write) {
            if op.has_succeeded() && op.is_before_any_end {
                writes.push(noise(number, op.length));
            } else if !op.was_taken_back() {
                return (writes, false);
            }
        }
        (writes, true)
    }

    /// A side's reads of its first stream, up to one whose outcome went with its worker.
    fn reads(&self, side: usize) -> impl Iterator<Item = &Op> {
        let is_first_stream = !(self.were_unmet[side] && self.has_any_ended);
        let reads = self.ops.iter().filter(move |op| op.side == side && op.kind == Kind::Read && op.is_before_any_end);
        reads.take_while(move |op| is_first_stream && op.error() != Some(&Error::Abandoned))
    }

    pub fn lacks_of_stream(&self, side: usize) -> bool {
        let read: usize = self.reads(side).map(|op| op.bytes.len()).sum();
        let written = self.written_to(side).0.iter().map(|write| write.len()).sum();
        !self.done.losses && !self.has_any_ended && read < written
    }

    /// The messages that were reported as sent to a worker that is still there, and have not been received.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        let is_missing = |op: &Op| {
            matches!(op.kind, Kind::Send { .. } | Kind::SendLibrary | Kind::SendActive)
                && op.has_succeeded()
                && !op.is_settled
                && op.endpoint.is_some_and(|(_, generation)| generation == self.sides[1 - op.side].generation)
        };
        let is_lossless = !self.done.losses && !self.has_dropped;
        (0..self.ops.len()).filter(move |&number| is_lossless && is_missing(&self.ops[number]))
    }

    /// An atomic that was posted once everything had settled. Only an adapter's lane, once lost, stays so.
    pub fn check_last_add(&self, add: Option<usize>) {
        let error = self.ops[add.expect("both sides have an endpoint")].error();
        assert!(error.is_none_or(|error| matches!(error, Error::NoRoute(_))), "the two stay apart: {error:?}");
    }

    pub fn check_history(&self) {
        assert!(self.raided.is_empty(), "a revoked region never became quiet");
        for (number, memory) in &self.retired {
            assert!(is_blank(&memory.read()), "the buffer of {number} was written after it had come back");
        }
        for (number, op) in self.ops.iter().enumerate() {
            // A receive with no room takes only the header, which a cancel cannot call back.
            if let Some(send) = op.delivery().filter(|&send| op.length > 0 || self.ops[send].length == 0) {
                assert!(!self.ops[send].was_taken_back(), "{send} was taken back, yet {number} received it");
            }
            match op.kind {
                Kind::Put { .. } if op.was_taken_back() => {
                    assert!(is_blank(&self.at_target(op)), "the put {number} was taken back, yet took effect");
                }
                Kind::GetBack { put } if op.has_succeeded() && self.ops[put].has_succeeded() => {
                    let in_place = self.at_target(&self.ops[put]);
                    assert_same(&op.bytes, &in_place, format_args!("{number} passed a fence before {put}"));
                }
                _ => {}
            }
        }
        for side in 0..2 {
            for channel in 0..NOTICES {
                let receives = self.ops.iter().filter(|op| op.side == side && op.kind == Kind::Receive { channel });
                receives.filter_map(Op::delivery).fold(None, |earlier, later| {
                    self.check_order(earlier, later);
                    Some(later)
                });
            }
            let held = self.clock.held_by(&self.sides[side].worker);
            // Nothing takes what such a send has left, if it failed.
            let is_left = |op: &Op| matches!(op.kind, Kind::Write | Kind::SendLibrary) && op.error().is_some();
            let has_gap = self.ops.iter().any(|op| op.side != side && is_left(op));
            assert!(
                held == 0 || has_gap || self.has_any_ended || self.done.losses,
                "side {side} still counts {held} bytes as held"
            );
            self.check_stream(side);
            self.check_counter(side);
            for window in &self.sides[side].windows {
                assert!(window.region.is_quiet(), "an access still holds a region");
                let fixed = self.setup.fixed();
                assert_same(
                    &window.read(from_ref(&(0..fixed as u64))),
                    noise(0, fixed),
                    "a part of a region that no put names",
                );
            }
        }
    }

    fn check_stream(&self, side: usize) {
        let read = self.reads(side).map(|op| &op.bytes[..]).collect::<Vec<_>>().concat();
        let (writes, is_all) = self.written_to(side);
        let written = writes.concat();
        let common = read.len().min(written.len());
        assert_same(&read[..common], &written[..common], format_args!("the stream to side {side}"));
        assert!(!self.lacks_of_stream(side), "side {side} read only {} of {} bytes", read.len(), written.len());
        assert!(!is_all || read.len() <= written.len(), "side {side} read more than was written");
    }

    fn check_counter(&self, side: usize) {
        let adds = || self.ops.iter().filter(|op| op.side != side && matches!(op.kind, Kind::Add { .. }));
        let fetched = adds().filter(|op| op.has_succeeded() && op.kind == Kind::Add { fetches: true });
        let mut values: Vec<_> = fetched.map(|op| op.ended.as_ref().unwrap().value).collect();
        let is_sure = !self.done.losses && !self.done.departures;
        let least = if is_sure { adds().filter(|op| op.has_succeeded()).count() } else { values.len() } as u64;
        let most = adds().filter(|op| !op.was_taken_back()).count() as u64;
        let count = u64::from_ne_bytes(self.sides[side].counter.read(from_ref(&(0..8))).try_into().unwrap());
        assert!((least..=most).contains(&count), "side {side} counted {count} atomics, and not {least} to {most}");
        values.push(count);
        values.sort_unstable();
        assert!(values.is_sorted_by(|a, b| a < b) && values.last() == Some(&count), "atomics fetched {values:?}");
    }
}
