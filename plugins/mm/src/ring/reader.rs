//! The receiving end of a direction. It trusts nothing in the ring.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Events, Head, LinkId};

use super::lines::prefetch_to_read;
use super::{Activity, Cursor, HEADER, LARGE, LINE, ReplyLine, SMALL, SWITCH, WRAP, footprint};
use crate::atomic::AtomicU64;
use crate::memory::Shared;
use crate::segment::{Notices, Segment};

/// Starts to fetch the lines that follow `line`, so that the misses of all frames in a poll overlap.
#[inline(always)]
fn prefetch_after(line: *const u8, length: usize) {
    const MOST: usize = 16 * LINE;
    let mut ahead = LINE;
    while ahead < length && ahead < MOST {
        prefetch_to_read(line.wrapping_add(ahead));
        ahead += LINE;
    }
}

/// The ring holds something that no writer would put there.
pub struct Corrupt;

pub struct Reader {
    ring: Cursor,
    /// The offset at which to give room back before reading on. It is at most the ring's capacity.
    pause_at: usize,
    /// The last look found nothing, so the next frame may come alone. Looking past it would then delay it by a miss.
    was_empty: bool,
    other: Cursor,
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
}

impl Reader {
    pub fn new(Segment { ours, theirs }: &Segment) -> Reader {
        let (ring, other) = (Cursor::new(theirs.small_ring(), &SMALL), Cursor::new(theirs.large_ring(), &LARGE));
        Reader { pause_at: ring.step, was_empty: false, ring, other, ours: ours.notices(), theirs: theirs.notices() }
    }

    /// Whether there is anything to read, or room to give back.
    pub fn is_due(&self, reply: &ReplyLine) -> bool {
        reply.has_frame() || self.ring_is_due()
    }

    fn ring_is_due(&self) -> bool {
        let ring = &self.ring;
        // SAFETY: the flag is read only when its offset is below `pause_at`.
        ring.at >= self.pause_at || (unsafe { ring.flag(ring.at) }.load(Relaxed) ^ ring.tag) >> 32 == 0
    }

    /// Reports frames, and takes back those of earlier calls, so a poll may call it again only if it has reported none.
    ///
    /// False means that it has left something: a frame for lack of room, or what [`Reader::clear_way`] is for.
    #[inline(always)]
    pub fn read(&mut self, reply: &mut ReplyLine, link: &LinkId, events: &mut Events<'_>, seen: &mut Activity) -> bool {
        if self.ring.at >= self.pause_at {
            if self.publish() {
                return false;
            }
            self.start_step();
        }
        let mut at = self.ring.at;
        loop {
            let line = self.ring.pages.base().wrapping_add(at);
            // SAFETY: the offset is below `pause_at`. This acquires what the writer released with the flag.
            let length = unsafe { AtomicU64::from_ptr(line.cast()) }.load(Acquire) ^ self.ring.tag;
            // The reply line is looked at second, so that a frame in the ring cannot overtake one that was sent before it.
            if let Some(length) = reply.next_length() {
                if events.room() == 0 {
                    return false;
                }
                reply.take(length, link, events, seen.burst > 0);
                *seen = Activity::ARRIVAL;
            }
            if length > self.ring.max_frame as u64 {
                self.was_empty = true;
                return length >> 32 != 0;
            }
            if events.room() == 0 {
                return false;
            }
            let footprint = footprint(length as usize);
            // SAFETY: a frame of this length ends within the overhang. Its room is given back only by a later poll,
            // and the port keeps the mapping until then.
            unsafe {
                let [first, second] = [1, 2].map(|word| line.cast::<u64>().add(word).read_volatile());
                events.frame(*link, Head(first, second), Bytes { data: line.add(HEADER), length: length as usize }, 0);
            }
            reply.count_read();
            at += footprint;
            self.ring.at = at;
            let sent = mem::replace(seen, Activity::ARRIVAL).burst;
            if mem::take(&mut self.was_empty) {
                if sent <= 1 {
                    prefetch_after(line, footprint);
                    return true;
                }
                // In an exchange, the peer is likely to have sent as many as this side.
                prefetch_after(line, usize::from(sent) * footprint);
            }
            if at >= self.pause_at {
                return true;
            }
        }
    }

    /// Does what has to wait until no frame is on loan, and tells whether the writer must be woken for new room.
    pub fn clear_way(&mut self, reply: &ReplyLine) -> Result<bool, Corrupt> {
        if reply.has_frame() && reply.next_length().is_none() && !self.ring_is_due() {
            return Err(Corrupt);
        }
        self.was_empty = false;
        let sleeps = self.ring.at >= self.pause_at && self.give_back();
        // SAFETY: the offset is below `pause_at`.
        match unsafe { self.ring.flag(self.ring.at) }.load(Acquire) ^ self.ring.tag {
            SWITCH => Ok(self.switch() | sleeps),
            WRAP if self.ring.at > 0 => {
                self.ring.at = self.ring.capacity;
                Ok(self.give_back() | sleeps)
            }
            length if length >> 32 == 0 && length > self.ring.max_frame as u64 => Err(Corrupt),
            _ => Ok(sleeps),
        }
    }

    /// Publishes the position, and tells whether the writer sleeps for lack of room. It pairs with `Writer::may_sleep`.
    #[inline(always)]
    fn publish(&self) -> bool {
        self.ours.consumed.0[usize::from(self.ring.is_large)].store(self.ring.position(), SeqCst);
        self.theirs.wants_room.0.load(SeqCst) != 0
    }

    /// Gives room back, and tells whether the writer must be woken.
    fn give_back(&mut self) -> bool {
        let sleeps = self.publish() && self.theirs.wants_room.0.swap(0, SeqCst) != 0;
        self.start_step();
        sleeps
    }

    #[inline(always)]
    fn start_step(&mut self) {
        self.ring.wrap();
        self.pause_at = self.ring.capacity.min(self.ring.at + self.ring.step);
    }

    /// Follows a marker to the other ring, and tells whether the writer must be woken.
    #[cold]
    fn switch(&mut self) -> bool {
        self.ring.at += footprint(0);
        // The writer returns to the large ring only once it sees the marker consumed.
        if self.ring.is_large {
            self.ring.at = self.ring.capacity;
            self.ring.pages.release();
        }
        let sleeps = self.give_back();
        mem::swap(&mut self.ring, &mut self.other);
        self.start_step();
        sleeps
    }
}
