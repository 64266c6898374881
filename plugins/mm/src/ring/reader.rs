//! The receiving end of a direction. It trusts nothing in the ring.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Events, Head, LinkId};

use super::baton::PLACE;
use super::{Baton, Cursor, HEADER, LARGE, SMALL, SWITCH, footprint};
use crate::memory::Shared;
use crate::segment::{Notices, Segment};

/// The reader gives room back this many times in a lap.
const STEPS: usize = 6;

/// The ring holds something that no writer would put there.
pub struct Corrupt;

pub struct Reader {
    ring: Cursor,
    /// The offset at which to give room back before reading on. It is at most the ring's capacity.
    pause_at: usize,
    /// The place that a frame in the baton must name to come next.
    place: u64,
    other: Cursor,
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
}

impl Reader {
    pub fn new(Segment { ours, theirs }: &Segment) -> Reader {
        let (ring, other) = (Cursor::new(theirs.small_ring(), &SMALL), Cursor::new(theirs.large_ring(), &LARGE));
        Reader {
            pause_at: ring.capacity / STEPS,
            place: 0,
            ring,
            other,
            ours: ours.notices(),
            theirs: theirs.notices(),
        }
    }

    /// Reports a frame in the baton if it comes next, and says whether [`Reader::read`] has something to do after that.
    #[inline(always)]
    pub fn glance(&self, baton: &mut Baton, link: LinkId, events: &mut Events<'_>, took: &mut bool) -> bool {
        if let Some(arrival) = baton.arrival() {
            if events.room() == 0 || !baton.take(arrival, self.place, link, events) {
                return true;
            }
            *took = true;
        }
        self.ring_is_due()
    }

    /// Whether [`Reader::read`] has something to do.
    #[inline(always)]
    pub fn is_due(&self, baton: &Baton) -> bool {
        baton.arrival().is_some() || self.ring_is_due()
    }

    #[inline(always)]
    fn ring_is_due(&self) -> bool {
        let ring = &self.ring;
        // SAFETY: the flag is read only when its offset is below `pause_at`.
        ring.at >= self.pause_at || (unsafe { ring.flag(ring.at) }.load(Relaxed) ^ ring.tag) >> 32 == 0
    }

    /// Reports frames, and takes back those of earlier calls, so a poll may call it only once. It calls `wake` if the
    /// writer sleeps for lack of the room that this made.
    #[inline(always)]
    pub fn read(
        &mut self,
        baton: &mut Baton,
        link: LinkId,
        events: &mut Events<'_>,
        wake: impl Fn(),
    ) -> Result<(), Corrupt> {
        if self.ring.at >= self.pause_at && self.give_back() {
            wake();
        }
        let Cursor { at: first, tag, max_frame, .. } = self.ring;
        let (base, pause_at) = (self.ring.pages.base(), self.pause_at);
        let mut at = first;
        while at < pause_at && events.room() > 0 {
            // SAFETY: the offset is below `pause_at`. This acquires what the writer released with the flag.
            let length = unsafe { self.ring.flag(at) }.load(Acquire) ^ tag;
            // The baton is looked at second, so that a frame in the ring cannot overtake one that was sent before it.
            if let Some(arrival) = baton.arrival() {
                if baton.take(arrival, self.place, link, events) {
                    continue;
                }
                if at == first && !self.ring_is_due() {
                    return Err(Corrupt);
                }
            }
            if length > max_frame as u64 {
                // Anything odd waits until no frame is on loan.
                if length >> 32 == 0 && at == first {
                    return self.switch(length).map(|sleeps| {
                        if sleeps {
                            wake()
                        }
                    });
                }
                break;
            }
            // SAFETY: a frame of this length ends within the overhang. Its room is given back only by a later poll,
            // and the port keeps the mapping until then.
            unsafe {
                let line = base.add(at);
                let [first, second] = [1, 2].map(|word| line.cast::<u64>().add(word).read_volatile());
                events.frame(link, Head(first, second), Bytes { data: line.add(HEADER), length: length as usize }, 0);
            }
            at += footprint(length as usize);
            self.place += PLACE;
        }
        self.ring.at = at;
        Ok(())
    }

    /// Publishes the position, and tells whether the writer must be woken. It pairs with `Writer::may_sleep`.
    #[cold]
    fn give_back(&mut self) -> bool {
        self.ours.consumed.0[self.ring.counter].store(self.ring.position(), SeqCst);
        self.start_step();
        let wants_room = &self.theirs.wants_room.0;
        wants_room.load(SeqCst) != 0 && wants_room.swap(0, SeqCst) != 0
    }

    fn start_step(&mut self) {
        self.ring.wrap();
        self.pause_at = self.ring.capacity.min(self.ring.at + self.ring.capacity / STEPS);
    }

    /// Follows a marker to the other ring, and tells whether the writer must be woken.
    #[cold]
    fn switch(&mut self, length: u64) -> Result<bool, Corrupt> {
        if length != SWITCH {
            return Err(Corrupt);
        }
        self.ring.at += footprint(0);
        // The writer returns to the large ring only once it sees the marker consumed.
        if self.ring.is_large() {
            self.ring.at = self.ring.capacity;
            self.ring.pages.release();
        }
        let sleeps = self.give_back();
        mem::swap(&mut self.ring, &mut self.other);
        self.start_step();
        Ok(sleeps)
    }
}
