//! The sending end of a direction.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::{mem, slice};

use laneway_plugin_api::Head;

use super::copier::Copier;
use super::lines::{copy_short, prefetch_to_write};
use super::{Cursor, HEADER, INLINE, LARGE, LINE, SMALL, SWITCH, WRAP, footprint};
use crate::atomic::{AtomicU64, fence};
use crate::memory::Shared;
use crate::segment::{Notices, Segment};

/// This many large rings of a port are used whole.
const MOST_WHOLE: usize = 64;
/// Each further one is used up to here, which holds two of the longest frames.
const SHORT_LAP: usize = 68 << 10;

/// Counts a port's large rings, each of which holds a reference.
#[derive(Default)]
pub struct LargeRings(Arc<()>);

impl LargeRings {
    pub fn is_used(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    fn take(&self) -> Permit {
        Permit { is_whole: Arc::strong_count(&self.0) <= MOST_WHOLE, _count: self.0.clone() }
    }
}

struct Permit {
    is_whole: bool,
    _count: Arc<()>,
}

struct Ring {
    cursor: Cursor,
    /// The position up to which lines are known to be free.
    free_until: u64,
    /// The position up to which a line may begin with old data, which could pass for a flag.
    stale_until: u64,
    /// The bytes from the start that have memory behind them.
    backed: usize,
}

pub struct Writer {
    /// A frame that ends by this offset needs no check: there is room, and the line after it holds no old data.
    quick_until: usize,
    ring: Ring,
    /// The length of the room on loan.
    reserved: Option<usize>,
    /// The length of a frame that found no room, until there is some.
    refused: Option<usize>,
    other: Ring,
    copier: Copier,
    /// Held from growing until the reader has left the large ring.
    permit: Option<Permit>,
    /// The large ring's position when it was last checked for use.
    checked_at: Option<u64>,
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
}

impl Writer {
    pub fn new(Segment { ours, theirs }: &Segment) -> Writer {
        let ring =
            |pages, shape, backed| Ring { cursor: Cursor::new(pages, shape), free_until: 0, stale_until: 0, backed };
        Writer {
            quick_until: 0,
            ring: ring(ours.small_ring(), &SMALL, SMALL.size),
            reserved: None,
            refused: None,
            other: ring(ours.large_ring(), &LARGE, 0),
            copier: Copier::default(),
            permit: None,
            checked_at: None,
            ours: ours.notices(),
            theirs: theirs.notices(),
        }
    }

    /// Sends a frame if it fits in one line and nothing else needs doing.
    #[inline(always)]
    pub fn send_line(&mut self, head: Head, data: &[u8]) -> bool {
        let cursor = &mut self.ring.cursor;
        let at = cursor.at;
        if data.len() > INLINE || at + LINE > self.quick_until {
            return false;
        }
        // SAFETY: `quick_until` is at most the capacity, and the data fits in the line.
        unsafe {
            let (line, tag) = (cursor.pages.base().add(at), cursor.tag);
            copy_short(data, line.add(HEADER));
            publish(line, head, tag | data.len() as u64);
        }
        cursor.at = at + LINE;
        true
    }

    /// The same for a frame that would fit the small ring, in either ring.
    #[inline(always)]
    pub fn send_lines(&mut self, head: Head, data: &[u8]) -> bool {
        let Cursor { at, tag, ref pages, .. } = self.ring.cursor;
        let end = at + footprint(data.len());
        if end > self.quick_until || !self.is_harmless(data) {
            return false;
        }
        let line = pages.base().wrapping_add(at);
        self.ring.cursor.at = end;
        // SAFETY: the frame ends by `quick_until`, so its lines are free and within the ring.
        unsafe {
            write_harmless(line, data);
            publish(line, head, tag | data.len() as u64);
        }
        true
    }

    /// Whether data is short, and leaves nothing at the start of a line that would pass for a flag in the next lap.
    ///
    /// Looking at it here spares a look at the ring then, which would have to wait for a line from the reader.
    #[inline(always)]
    fn is_harmless(&self, data: &[u8]) -> bool {
        let tag = ((self.ring.cursor.next_tag() >> 32) as u32).to_ne_bytes();
        let mut rest = data.get(INLINE + 4..).unwrap_or_default();
        while let Some(word) = rest.first_chunk().filter(|_| data.len() <= SMALL.max_frame) {
            if *word == tag {
                return false;
            }
            rest = rest.get(LINE..).unwrap_or_default();
        }
        data.len() <= SMALL.max_frame
    }

    /// Starts to take a line further on out of the reader's cache, so that a burst's stores overlap their misses.
    /// A lone frame must not do this: the reader's look at the line after it would then miss.
    #[inline(always)]
    pub fn prefetch(&self) {
        const AHEAD: usize = 12 * LINE;
        let cursor = &self.ring.cursor;
        if cursor.at + AHEAD < self.quick_until {
            prefetch_to_write(cursor.pages.base().wrapping_add(cursor.at + AHEAD));
        }
    }

    /// The same for a stream of longer frames: takes the free lines that the next one of this length will fill.
    #[inline]
    pub fn prefetch_frame(&mut self, length: usize) {
        const MOST: usize = 128 * LINE;
        let Ring { cursor, free_until, .. } = &self.ring;
        let free = free_until.saturating_sub(cursor.lap).min(cursor.capacity as u64) as usize;
        // The reader may be waiting on the very next line.
        let lines = (cursor.at + LINE..free.min(cursor.at + footprint(length).min(MOST) + 2 * LINE)).step_by(LINE);
        self.copier.prepare(length, || lines.for_each(|at| prefetch_to_write(cursor.pages.base().wrapping_add(at))));
    }

    /// Learns now whether another frame of this length has room, so that the miss does not delay that frame.
    #[inline]
    pub fn find_room_ahead(&mut self, length: usize) {
        self.has_room_until(self.ring.cursor.position() + (footprint(length) + LINE) as u64);
    }

    /// Lends the room that was just made, if any was.
    #[inline]
    pub fn lend(&mut self) -> Option<&mut [u8]> {
        let length = self.reserved?;
        self.ring.mark_stale(length);
        let Cursor { pages, at, .. } = &self.ring.cursor;
        // SAFETY: the cursor is wrapped, so the room ends within the overhang, and the reader is done with it.
        Some(unsafe { slice::from_raw_parts_mut(pages.base().add(at + HEADER), length) })
    }

    /// Finds room for up to `wanted` bytes, in the large ring if the small one will not do.
    #[inline]
    pub fn make_room(&mut self, wanted: usize, large_rings: &LargeRings) -> Option<usize> {
        self.halt();
        if wanted > self.ring.cursor.max_frame || !self.fits(wanted) {
            self.grow(wanted, large_rings);
            if !self.fits(wanted) {
                self.refused = Some(wanted);
                return None;
            }
        }
        self.refused.take_if(|refused| *refused <= wanted);
        self.reserved = Some(wanted.min(self.ring.cursor.max_frame));
        self.reserved
    }

    /// Reserves room for all of `data` and fills it, if there is so much.
    #[inline]
    pub fn fill(&mut self, data: &[u8], large_rings: &LargeRings) -> bool {
        if self.make_room(data.len(), large_rings) != Some(data.len()) {
            return false;
        }
        let Cursor { pages, at, .. } = &self.ring.cursor;
        let (frame, footprint) = (pages.base().wrapping_add(*at), footprint(data.len()));
        if self.is_harmless(data) {
            // SAFETY: these are the lines of the room that was just made.
            unsafe { write_harmless(frame, data) };
            return true;
        }
        self.ring.mark_stale(data.len());
        if self.copier.streams(data.len()) {
            // Publishing looks at the next line, which a streamed lap has left in no cache of this side's.
            prefetch_to_write(frame.wrapping_add(footprint));
        }
        // SAFETY: as above.
        self.copier.copy(data, unsafe { slice::from_raw_parts_mut(frame.add(HEADER), footprint - HEADER) });
        true
    }

    /// Sends the start of the room on loan, unless there is less than that.
    #[inline]
    pub fn commit(&mut self, head: Head, length: usize) -> bool {
        if self.reserved.take().is_none_or(|reserved| length > reserved) {
            return false;
        }
        self.ring.push(head, length as u64, footprint(length));
        let Ring { cursor, free_until, stale_until, backed } = &self.ring;
        if cursor.position() >= *stale_until {
            let free = free_until.saturating_sub(cursor.lap + LINE as u64).min(cursor.capacity as u64) as usize;
            self.quick_until = free.min(backed - LINE);
        }
        true
    }

    /// Ends any loan, and makes the next frame pass through [`Writer::make_room`].
    #[inline]
    pub fn halt(&mut self) {
        (self.quick_until, self.reserved) = (0, None);
    }

    /// Whether the longest frame of up to `wanted` bytes fits, with a line to spare. It leaves a large ring that gets no memory.
    #[inline]
    fn fits(&mut self, wanted: usize) -> bool {
        self.ring.cursor.wrap();
        let end = self.ring.cursor.at + footprint(wanted.min(self.ring.cursor.max_frame)) + LINE;
        if end > SHORT_LAP && self.permit.as_ref().is_some_and(|permit| !permit.is_whole) {
            self.ring.end_lap(WRAP);
            self.ring.cursor.wrap();
        }
        if !self.ring.back(wanted) {
            self.switch();
            self.ring.cursor.wrap();
        }
        let cursor = &self.ring.cursor;
        self.has_room_until(cursor.position_of(cursor.at + footprint(wanted.min(cursor.max_frame))) + LINE as u64)
    }

    #[inline]
    fn has_room_until(&mut self, end: u64) -> bool {
        let Ring { cursor, free_until, .. } = &mut self.ring;
        if end > *free_until {
            // This acquires the reader's last use of the room. A false count harms only the frames sent to the liar.
            let consumed = self.theirs.consumed.0[usize::from(cursor.is_large)].load(Acquire);
            *free_until = consumed.saturating_add(cursor.capacity as u64);
        }
        end <= *free_until
    }

    pub fn is_blocked(&self) -> bool {
        self.refused.is_some()
    }

    /// Asks to be woken when a refused frame has room, unless it has already. It pairs with `Reader::give_back`.
    pub fn may_sleep(&mut self) -> bool {
        let Some(wanted) = self.refused else { return true };
        self.halt();
        self.ours.wants_room.0.store(1, SeqCst);
        fence(SeqCst);
        if self.fits(wanted) {
            self.ours.wants_room.0.store(0, Relaxed);
            self.refused = None;
        }
        self.is_blocked()
    }

    /// Whether the reader has followed the marker out of the other ring.
    fn other_is_drained(&self) -> bool {
        self.theirs.consumed.0[usize::from(self.other.cursor.is_large)].load(Acquire) == self.other.cursor.position()
    }

    #[cold]
    fn grow(&mut self, wanted: usize, large_rings: &LargeRings) {
        if self.ring.cursor.is_large || !self.other_is_drained() {
            return;
        }
        self.permit.get_or_insert_with(|| large_rings.take());
        if self.other.back(wanted) {
            self.switch();
        }
    }

    /// Leaves a large ring that has hardly been used since the last call. Tells whether that sent a marker.
    pub fn shrink(&mut self) -> bool {
        if self.permit.is_none() || !self.other_is_drained() {
            return false;
        }
        if !self.ring.cursor.is_large {
            self.permit = None;
            return false;
        }
        let position = self.ring.cursor.position();
        let idle = self.checked_at.replace(position).is_some_and(|before| position - before < SMALL.size as u64);
        if idle {
            self.switch();
        }
        idle
    }

    fn switch(&mut self) {
        self.halt();
        if self.ring.cursor.is_large {
            self.ring.end_lap(SWITCH);
            self.ring.backed = 0;
        } else {
            self.ring.push(Head(0, 0), SWITCH, LINE);
        }
        mem::swap(&mut self.ring, &mut self.other);
        self.checked_at = None;
    }
}

impl Ring {
    /// Sends a marker, and skips the rest of the lap. That keeps its old data, unless the reader gives the memory back.
    #[cold]
    fn end_lap(&mut self, marker: u64) {
        self.push(Head(0, 0), marker, LINE);
        let Ring { cursor, stale_until, .. } = self;
        (cursor.at, *stale_until) = (cursor.capacity, cursor.lap + 2 * cursor.capacity as u64);
    }

    /// Notes that the next frame's lines may come to begin with anything.
    #[inline]
    fn mark_stale(&mut self, length: usize) {
        if length > INLINE {
            let end = self.cursor.position_of(self.cursor.at + footprint(length));
            self.stale_until = self.stale_until.max(end + self.cursor.capacity as u64);
        }
    }
    /// Sees that memory lies behind the next frame, of up to `wanted` bytes, and the line after it.
    #[inline]
    fn back(&mut self, wanted: usize) -> bool {
        let Cursor { at, capacity, max_frame, .. } = self.cursor;
        let end = if at < capacity { at } else { 0 } + footprint(wanted.min(max_frame)) + LINE;
        end <= self.backed || self.back_up_to(end)
    }

    #[cold]
    fn back_up_to(&mut self, end: usize) -> bool {
        let length = end.max(2 * self.backed).next_multiple_of(4096).min(self.cursor.pages.length());
        let length = if end <= SHORT_LAP { length.min(SHORT_LAP) } else { length };
        let is_backed = length <= self.backed || self.cursor.pages.populate_first(length).is_ok();
        self.backed = if is_backed { length } else { self.backed };
        is_backed
    }

    /// Publishes a frame whose data is in place.
    #[inline]
    fn push(&mut self, head: Head, length: u64, footprint: usize) {
        let cursor = &mut self.cursor;
        cursor.wrap();
        let next = cursor.at + footprint;
        if next < cursor.capacity && cursor.position_of(next) < self.stale_until {
            // Old data is cleared only if it would fool the reader, who otherwise keeps its copy of the line.
            // SAFETY: the offset is a whole number of lines, and below the capacity.
            let flag = unsafe { cursor.flag(next) };
            if (flag.load(Relaxed) ^ cursor.tag) >> 32 == 0 {
                flag.store(0, Relaxed);
            }
        }
        // SAFETY: the cursor has just been wrapped.
        unsafe { publish(cursor.pages.base().add(cursor.at), head, cursor.tag | length) };
        cursor.at = next;
    }
}

/// Writes a frame's data that [is harmless](Writer::is_harmless).
///
/// # Safety
/// The frame's lines must be the writer's.
#[inline(always)]
unsafe fn write_harmless(line: *mut u8, data: &[u8]) {
    // SAFETY: the caller vouches for the lines.
    unsafe {
        if data.len() > INLINE {
            // The data may end within this word, and old bytes could complete it to a flag.
            line.add(footprint(data.len()) - LINE).cast::<u64>().write(0);
        }
        line.add(HEADER).copy_from_nonoverlapping(data.as_ptr(), data.len());
    }
}

/// Writes the head and then the flag, which releases the frame to the reader.
///
/// # Safety
/// The line must be the writer's.
#[inline(always)]
unsafe fn publish(line: *mut u8, head: Head, flag: u64) {
    // SAFETY: the caller vouches for the line.
    unsafe {
        line.add(8).cast::<Head>().write(head);
        AtomicU64::from_ptr(line.cast()).store(flag, Release);
    }
}
