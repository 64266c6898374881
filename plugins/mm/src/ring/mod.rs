//! Rings of frames, with one writer and one reader.
//!
//! A frame starts on a cache line, with a flag word, the head, and the data. The flag holds the lap's tag and the
//! data's length, and is written last, so a short frame costs one line and nothing else. A frame that starts before the
//! ring's end may run past it into an overhang, so frames are contiguous and every line is written in every lap.
//!
//! Each direction has a small ring and a large one. The writer moves between them by sending a marker, for which it
//! always keeps one line free. The large ring takes memory as it is written, from its start each time that it is entered.
//! A writer that has many of them ends the laps of the later ones early, by another marker, so that they take less.

mod copier;
mod lines;
mod reader;
mod reply;
mod writer;

pub use reader::{Corrupt, Reader};
pub use reply::ReplyLine;
pub use writer::{LargeRings, Writer};

use crate::atomic::AtomicU64;
use crate::memory::Pages;
use crate::segment::Notices;

const LINE: usize = 64;
/// The flag and the head.
const HEADER: usize = 24;
/// The data that shares the flag's line.
const INLINE: usize = LINE - HEADER;
/// The length that marks a move to the other ring.
const SWITCH: u64 = u32::MAX as u64;
/// The length that marks an early end of a lap.
const WRAP: u64 = SWITCH - 1;

/// The most data in one frame.
pub const MAX_FRAME: usize = 32 << 10;

/// The proportions of a ring.
pub struct Shape {
    /// Its bytes, with the overhang.
    pub size: usize,
    /// The most data in a frame, and the size of the overhang.
    max_frame: usize,
    /// The reader gives room back this many times in a lap.
    steps: usize,
}

/// It shares a page with its writer's notices.
pub const SMALL: Shape = Shape { size: 4096 - size_of::<Notices>(), max_frame: 1024, steps: 3 };
pub const LARGE: Shape = Shape { size: 256 << 10, max_frame: MAX_FRAME, steps: 6 };

/// What has happened on a link lately.
#[derive(Clone, Copy)]
#[repr(C, align(2))]
pub struct Activity {
    /// Frames sent through the ring since one last arrived, up to a limit.
    pub burst: u8,
    /// Nothing has happened since the port last looked for idle links.
    pub is_idle: bool,
}

impl Activity {
    pub const ARRIVAL: Activity = Activity { burst: 0, is_idle: false };
    /// More sends than this with no answer are taken for a stream, whose rate matters more than its latency.
    const LONG_BURST: u8 = 16;

    /// Counts a frame that was sent, and says whether it is part of a stream.
    #[inline(always)]
    pub fn count_sent(&mut self) -> bool {
        let is_stream = self.burst >= Activity::LONG_BURST;
        if !is_stream {
            self.burst += 1;
        }
        is_stream
    }
}

/// The bytes that a frame takes up.
#[inline(always)]
const fn footprint(length: usize) -> usize {
    (HEADER + length + LINE - 1) & !(LINE - 1)
}

/// A place in a ring.
struct Cursor {
    pages: Pages,
    /// The next frame's offset: a multiple of a line. At `capacity` or beyond, the cursor must wrap before it is used.
    at: usize,
    /// The upper half of this lap's flags. It is never zero, nor that of the lap before.
    tag: u64,
    /// The position at which this lap began. Positions count `capacity` for each lap.
    lap: u64,
    capacity: usize,
    max_frame: usize,
    step: usize,
    is_large: bool,
}

impl Cursor {
    fn new(pages: Pages, shape: &Shape) -> Cursor {
        let (max_frame, is_large) = (shape.max_frame, shape.size == LARGE.size);
        let capacity = pages.length() - max_frame;
        Cursor { capacity, pages, at: 0, tag: 0xa5c3 << 48, lap: 0, max_frame, step: capacity / shape.steps, is_large }
    }

    #[inline(always)]
    fn next_tag(&self) -> u64 {
        self.tag.wrapping_add(1 << 32) | 1 << 63
    }

    #[inline]
    fn position_of(&self, offset: usize) -> u64 {
        self.lap + offset.min(self.capacity) as u64
    }

    #[inline]
    fn position(&self) -> u64 {
        self.position_of(self.at)
    }

    #[inline]
    fn wrap(&mut self) {
        if self.at >= self.capacity {
            self.at = 0;
            self.lap += self.capacity as u64;
            self.tag = self.next_tag();
        }
    }

    /// The flag word of the line at `offset`.
    ///
    /// # Safety
    /// `offset` must be a multiple of a line, and below the capacity.
    #[inline(always)]
    unsafe fn flag(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, and within pages that live as long as `self`.
        unsafe { AtomicU64::from_ptr(self.pages.base().add(offset).cast()) }
    }
}
