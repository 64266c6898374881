//! A cache line that the two sides take turns to write, for short frames.
//!
//! An answer written into the line that brought the question finds that line at hand, where a ring's next line has to
//! be fetched from the reader first. That saves about a quarter of a round trip. The side that read the line last holds
//! it. A frame in it says how many went before it through the rings, so the two keep one order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Events, Head, LinkId};

use super::INLINE;
use super::lines::copy_short;
use crate::atomic::AtomicU64;
use crate::memory::Shared;
use crate::segment::{Notices, Segment};

/// A flag has its writer's mark in the top two bits, then the place, and the length in the lowest six.
const MARK: u32 = 62;
/// What each frame in a ring adds to a place.
pub(super) const PLACE: u64 = 1 << 6;
/// No flag has this mark.
const HELD: u64 = u64::MAX;

pub struct Baton {
    /// The line is among these.
    notices: Shared<Notices>,
    /// The mark of the next frame for this side, or [`HELD`].
    awaited: u64,
    /// This side holds it, and the link is open.
    may_pass: bool,
    is_open: bool,
    our_mark: u64,
    /// The last frame's data. It stays on loan until the next poll, while an answer may overwrite the line.
    copy: Box<[u64; INLINE / 8]>,
}

impl Baton {
    /// The side that accepted the link holds it first.
    pub fn new(Segment { ours, theirs }: &Segment, accepted: bool) -> Baton {
        let (notices, our_mark, awaited) = if accepted { (ours.notices(), 1, HELD) } else { (theirs.notices(), 2, 1) };
        Baton { notices, awaited, may_pass: false, is_open: false, our_mark, copy: Box::default() }
    }

    pub fn set_open(&mut self, is_open: bool) {
        (self.is_open, self.may_pass) = (is_open, is_open && self.awaited == HELD);
    }

    #[inline(always)]
    fn line(&self) -> &[AtomicU64; 8] {
        &self.notices.baton.0
    }

    #[inline(always)]
    pub(super) fn can_carry(&self, data: &[u8]) -> bool {
        self.may_pass && data.len() <= INLINE
    }

    /// Sends a frame that comes at `place`.
    ///
    /// # Safety
    /// It must [be able to](Baton::can_carry).
    #[inline(always)]
    pub(super) unsafe fn pass(&mut self, place: u64, head: Head, data: &[u8]) {
        let [flag, first, second, rest @ ..] = self.line();
        // SAFETY: the data fits the rest of the line, which the peer does not touch until it has seen the flag.
        unsafe { copy_short(data, rest.as_ptr().cast_mut().cast()) };
        first.store(head.0, Relaxed);
        second.store(head.1, Relaxed);
        flag.store(self.our_mark << MARK | place | data.len() as u64, Release);
        (self.awaited, self.may_pass) = (self.our_mark ^ 3, false);
    }

    /// The place and length of a frame that has come. This acquires it, and all before it in the ring.
    #[inline(always)]
    pub(super) fn arrival(&self) -> Option<u64> {
        if self.awaited == HELD {
            return None;
        }
        let flag = self.line()[0].load(Acquire);
        (flag >> MARK == self.awaited).then_some(flag & !(3 << MARK))
    }

    /// Reports the frame that has come, if its turn is at `place`.
    #[inline(always)]
    pub(super) fn take(&mut self, arrival: u64, place: u64, link: LinkId, events: &mut Events<'_>) -> bool {
        let length = arrival ^ place;
        if length > INLINE as u64 {
            return false;
        }
        let [_, first, second, rest @ ..] = self.line();
        let (head, data) =
            (Head(first.load(Relaxed), second.load(Relaxed)), rest.each_ref().map(|word| word.load(Relaxed)));
        (*self.copy, self.awaited, self.may_pass) = (data, HELD, self.is_open);
        // SAFETY: the copy changes only when the baton comes back, which takes a send and so a later poll.
        unsafe { events.frame(link, head, Bytes { data: self.copy.as_ptr().cast(), length: length as usize }, 0) };
        true
    }
}
