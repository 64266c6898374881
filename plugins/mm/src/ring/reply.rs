//! The reply line: a cache line that the two sides take turns to write, for short frames.
//!
//! An answer written into the line that brought the question finds that line at hand, where a ring's next line has to
//! be fetched from the reader first. That saves about a quarter of a round trip. The side that read the line last holds
//! it. A frame in it says how many went before it through the rings, so the two keep one order.
//!
//! Where the two sides' frames cross, the line only costs time. Its holder then keeps it for up to 64 frames.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Events, Head, LinkId};

use super::INLINE;
use super::lines::copy_short;
use crate::atomic::AtomicU64;
use crate::memory::Shared;
use crate::segment::{Notices, Segment};

/// A flag has its writer's mark in the top two bits, then the count of frames, and the length in the lowest six.
const FRAME: u64 = 1 << 6;
/// The bits of a mark. No flag has both.
const MARK: u64 = 3 << 62;

pub struct ReplyLine {
    /// The line is among these.
    notices: Shared<Notices>,
    /// The flag of an empty frame that came next. While this side holds the line, it has the mark that no flag has.
    expected: u64,
    /// The flag of an empty frame that this side sent now.
    flag: u64,
    our_mark: u64,
    /// Shorter data can be sent now. It is zero unless this side holds the line.
    room: usize,
    /// The same for when it does, which is zero unless the link is open.
    whole_room: usize,
    had_sent: bool,
    /// The last frame's data. It stays on loan until the next poll, while an answer may overwrite the line.
    copy: Box<[u8; INLINE]>,
}

impl ReplyLine {
    /// The side that accepted the link holds it first.
    pub fn new(Segment { ours, theirs }: &Segment, accepted: bool) -> ReplyLine {
        let (notices, our_mark, expected) =
            if accepted { (ours.notices(), 1 << 62, MARK) } else { (theirs.notices(), 2 << 62, 1 << 62) };
        ReplyLine {
            notices,
            expected,
            flag: our_mark,
            our_mark,
            room: 0,
            whole_room: 0,
            had_sent: false,
            copy: Box::new([0; INLINE]),
        }
    }

    pub fn set_open(&mut self, is_open: bool) {
        self.whole_room = if is_open { INLINE + 1 } else { 0 };
        self.resume();
    }

    /// Lets the next short frame go in the line, if this side holds that.
    fn resume(&mut self) {
        self.room = if self.expected & MARK == MARK { self.whole_room } else { 0 };
    }

    #[inline(always)]
    fn line(&self) -> &[AtomicU64; 8] {
        &self.notices.reply.0
    }

    /// Counts a frame that went through the rings.
    #[inline(always)]
    pub fn count_sent(&mut self) {
        self.flag = self.flag.wrapping_add(FRAME);
        if self.flag.is_multiple_of(64 * FRAME) {
            self.resume();
        }
    }

    #[inline(always)]
    pub(super) fn count_read(&mut self) {
        self.expected = self.expected.wrapping_add(FRAME);
    }

    /// Sends a frame, if this side holds the line and the frame fits.
    #[inline(always)]
    pub fn send(&mut self, head: Head, data: &[u8]) -> bool {
        if data.len() >= self.room {
            return false;
        }
        let [flag, first, second, rest @ ..] = self.line();
        first.store(head.0, Relaxed);
        second.store(head.1, Relaxed);
        // SAFETY: the data fits the rest of the line, which the peer does not touch until it has seen the flag.
        unsafe { copy_short(data, rest.as_ptr().cast_mut().cast()) };
        flag.store(self.flag | data.len() as u64, Release);
        (self.expected, self.room) = (self.expected ^ self.our_mark, 0);
        true
    }

    /// Whether a frame has come, in its turn or ahead of it. This acquires all before it in the ring.
    pub(super) fn has_frame(&self) -> bool {
        (self.line()[0].load(Acquire) ^ self.expected) & MARK == 0
    }

    /// The length of the frame that has come, if its turn has. This acquires it.
    #[inline(always)]
    pub(super) fn next_length(&self) -> Option<usize> {
        let length = self.line()[0].load(Acquire) ^ self.expected;
        (length <= INLINE as u64).then_some(length as usize)
    }

    /// Reports the frame whose [length](ReplyLine::next_length) was just found. Frames cross if twice in a row this
    /// side `has_sent` one through the ring while it waited.
    #[inline(always)]
    pub(super) fn take(&mut self, length: usize, link: &LinkId, events: &mut Events<'_>, has_sent: bool) {
        let [_, first, second, rest @ ..] = &self.notices.reply.0;
        let (head, copy) = (Head(first.load(Relaxed), second.load(Relaxed)), self.copy.as_mut_ptr());
        // SAFETY: the copy is as long as the rest of the line. It changes only when the line comes back, which takes
        // a send and so a later poll.
        unsafe {
            copy.copy_from_nonoverlapping(rest.as_ptr().cast(), INLINE);
            events.frame(*link, head, Bytes { data: copy, length }, 0);
        }
        (self.expected, self.room) = (self.expected | MARK, self.whole_room);
        if std::mem::replace(&mut self.had_sent, has_sent) && has_sent {
            (self.room, self.had_sent) = (0, false);
        }
    }
}
