//! What has to hold as each request ends, and at the end of a run.

use std::ops::Range;

use laneway::Error;

use super::{Kind, NOTICES, Op, REGION, Run};
use crate::memory::{assert_same, is_blank, noise};

fn gather(bytes: &[u8], ranges: &[Range<u64>]) -> Vec<u8> {
    ranges.iter().map(|range| &bytes[range.start as usize..range.end as usize]).collect::<Vec<_>>().concat()
}

impl Op<'_> {
    fn error(&self) -> Option<&Error> {
        self.ended.as_ref()?.error.as_ref()
    }

    fn has_succeeded(&self) -> bool {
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
            Kind::ReceiveActive { send } => Some(send),
            _ => None,
        }
    }
}

impl<'w> Run<'w> {
    /// Takes the outcomes of the requests that have ended, and checks each.
    pub(super) fn collect(&mut self) {
        for number in 0..self.ops.len() {
            let op = &mut self.ops[number];
            let Some(request) = op.request.take_if(|request| request.is_done()) else { continue };
            let (ended, memory) = (op.ended.insert(request.end()).clone(), op.memory.take());
            self.tell(format_args!("{number} has ended: {ended:?}"));
            if let Some(error) = ended.error.as_ref().filter(|error| !matches!(error, Error::Truncated { .. })) {
                let is_explained = self.hazards.explain(error, !self.spec.engine.is_empty());
                let must_succeed = self.hazards_are_over && self.ops[number].kind == Kind::Add;
                assert!(
                    is_explained && !must_succeed,
                    "{number}, {:?}, failed for no reason: {error:?}",
                    self.ops[number].kind
                );
            }
            self.check_outcome(number, memory.as_ref().map(|memory| memory.read()).unwrap_or_default());
            self.retired.extend(memory.and_then(|memory| Some((number, memory.retire()?))));
        }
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
            return;
        }
        match &op.kind {
            Kind::Send { .. } | Kind::SendActive | Kind::Write | Kind::Put { .. } => {
                assert_same(&bytes, noise(number, op.length), format_args!("the source of {number}"));
            }
            // An eager message's sender cannot learn that its receiver had no route for it, or gave up a claimed one.
            Kind::Receive { .. } if matches!(ended.error, Some(Error::NoRoute(_))) => {
                self.ops[ended.value as u32 as usize].is_settled = true;
            }
            &Kind::ReceiveActive { send } => self.ops[send].is_settled = true,
            Kind::Get { ranges } if op.has_succeeded() => {
                assert_same(&bytes, &gather(noise(0, REGION), ranges), number)
            }
            Kind::Read => self.ops[number].bytes = bytes[..ended.length].into(),
            Kind::Flush if op.has_succeeded() => {
                for put in 0..number {
                    let it = &self.ops[put];
                    if it.side == side && matches!(it.kind, Kind::Put { .. }) && !it.is_settled {
                        assert!(it.ended.is_some(), "the flush {number} ended before the put {put}");
                        if it.has_succeeded() {
                            self.check_put(put, "a flush");
                        }
                        self.ops[put].is_settled = true;
                    }
                }
            }
            Kind::Flush | Kind::Close if !op.has_succeeded() && !op.was_taken_back() => self.forget_puts(side),
            _ => {}
        }
    }

    /// A side's puts so far may have failed, and no later flush need say so.
    pub(super) fn forget_puts(&mut self, side: usize) {
        let puts = self.ops.iter_mut().filter(|op| op.side == side && matches!(op.kind, Kind::Put { .. }));
        puts.for_each(|put| put.is_settled = true);
    }

    fn at_target(&self, put: &Op) -> Vec<u8> {
        let Kind::Put { target, ranges } = &put.kind else { panic!("{:?} is no put", put.kind) };
        gather(&self.sides[1 - put.side].targets[*target].memory.read(), ranges)
    }

    fn check_put(&self, number: usize, after: &str) {
        let put = &self.ops[number];
        assert_same(&self.at_target(put), noise(number, put.length), format_args!("the put {number} after {after}"));
    }

    /// Messages may overtake only those of an endpoint that was lost.
    pub(super) fn check_order(&self, earlier: Option<usize>, later: usize) {
        if let Some(earlier) = earlier.filter(|&earlier| self.ops[earlier].life == self.ops[later].life) {
            assert!(earlier < later, "{earlier} overtook {later}");
        }
    }

    /// What a side must read before its stream may have a gap, and whether that is all that was written.
    fn written_to(&self, side: usize) -> (Vec<u8>, bool) {
        let mut bytes = Vec::new();
        for (number, op) in self.ops.iter().enumerate().filter(|(_, op)| op.side != side && op.kind == Kind::Write) {
            if op.has_succeeded() && op.is_before_any_end {
                bytes.extend_from_slice(noise(number, op.length));
            } else if !op.was_taken_back() {
                return (bytes, false);
            }
        }
        (bytes, true)
    }

    fn reads(&self, side: usize) -> impl Iterator<Item = &Op<'w>> {
        self.ops.iter().filter(move |op| op.side == side && op.kind == Kind::Read && op.is_before_any_end)
    }

    fn is_lossless(&self) -> bool {
        !self.hazards.losses
    }

    pub(super) fn lacks_of_stream(&self, side: usize) -> bool {
        let read: usize = self.reads(side).map(|op| op.bytes.len()).sum();
        self.is_lossless() && !self.has_any_ended && read < self.written_to(side).0.len()
    }

    /// Whether every message that was reported as sent has been received.
    pub(super) fn has_all_arrived(&self) -> bool {
        self.missing().next().is_none()
    }

    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        let is_missing =
            |op: &Op| matches!(op.kind, Kind::Send { .. } | Kind::SendActive) && op.has_succeeded() && !op.is_settled;
        (0..self.ops.len()).filter(move |&number| self.is_lossless() && is_missing(&self.ops[number]))
    }

    pub(super) fn check_history(&self) {
        for (number, memory) in &self.retired {
            assert!(is_blank(&memory.read()), "the buffer of {number} was written after it had come back");
        }
        for (number, op) in self.ops.iter().enumerate() {
            // A receive with no room takes only the header, which a cancel cannot call back.
            if let Some(send) = op.delivery().filter(|&send| op.length > 0 || self.ops[send].length == 0) {
                assert!(!self.ops[send].was_taken_back(), "{send} was taken back, yet {number} received it");
            }
            if matches!(op.kind, Kind::Put { .. }) && op.was_taken_back() {
                assert!(is_blank(&self.at_target(op)), "the put {number} was taken back, yet took effect");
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
            self.check_stream(side);
            self.check_counter(side);
        }
    }

    fn check_stream(&self, side: usize) {
        let read = self.reads(side).map(|op| &op.bytes[..]).collect::<Vec<_>>().concat();
        let (written, is_all) = self.written_to(side);
        let common = read.len().min(written.len());
        assert_same(&read[..common], &written[..common], format_args!("the stream to side {side}"));
        assert!(!self.lacks_of_stream(side), "side {side} read only {} of {} bytes", read.len(), written.len());
        assert!(!is_all || read.len() <= written.len(), "side {side} read more than was written");
    }

    fn check_counter(&self, side: usize) {
        let adds = || self.ops.iter().filter(|op| op.side != side && op.kind == Kind::Add);
        let least = adds().filter(|op| op.has_succeeded() && self.is_lossless()).count() as u64;
        let most = adds().filter(|op| !op.was_taken_back()).count() as u64;
        let count = u64::from_ne_bytes(self.sides[side].counter.memory.read().try_into().unwrap());
        assert!((least..=most).contains(&count), "side {side} counted {count} atomics, and not {least} to {most}");
    }
}
