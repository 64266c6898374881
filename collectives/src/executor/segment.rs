//! The memory that a group's ranks on one host map. Collectives use it one at a time, in their order.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use laneway::{Access, Context, Region, RemoteRegion};

use crate::schedule::half_of_segment;

/// A process that maps this many bytes of segments allocates no more, so that its further groups go by messages.
const MOST_MAPPED: usize = 1 << 30;
static MAPPED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Segment {
    /// The mapping outlasts the region and the rank that allocated it.
    mapped: RemoteRegion,
    /// The addresses of [`Area::Front`](crate::schedule::Area) and `Back` for the next run.
    halves: [*mut u8; 2],
    /// The run that has it, and then those that wait for it.
    pub(super) queue: VecDeque<usize>,
}

impl Drop for Segment {
    fn drop(&mut self) {
        MAPPED.fetch_sub(self.mapped.length() as usize, Relaxed);
    }
}

impl Segment {
    /// The region, which is needed only until all have mapped it.
    pub fn allocate(context: &Context, size: usize) -> Option<Region> {
        if MAPPED.load(Relaxed) >= MOST_MAPPED {
            return None;
        }
        let region = context.allocate(2 * half_of_segment(size), Access::READ | Access::WRITE | Access::WITHIN_HOST);
        region.inspect_err(|cause| laneway::log!(debug, "a group has no shared memory: {cause}")).ok()
    }

    pub fn map(context: &Context, key: &[u8], size: usize) -> Option<Segment> {
        let (mapped, half) = (context.open_remote(key).ok()?, half_of_segment(size));
        let start = mapped.mapped().filter(|start| start.cast::<u64>().is_aligned())?;
        let halves = [start, start.wrapping_add(half)];
        MAPPED.fetch_add(mapped.length() as usize, Relaxed);
        Some(Segment { mapped, halves, queue: VecDeque::new() }).filter(|it| it.mapped.length() == 2 * half as u64)
    }

    /// Queues a run that takes this many turns, and returns its halves.
    #[inline(always)]
    pub(super) fn book(&mut self, run: usize, turns: usize) -> [*mut u8; 2] {
        let halves = self.halves;
        self.halves = [halves[turns % 2], halves[1 - turns % 2]];
        self.queue.push_back(run);
        halves
    }

    /// A run has ended. Returns the one that gets the segment from it.
    #[inline(always)]
    pub(super) fn leave(&mut self, run: usize) -> Option<usize> {
        self.queue.front().filter(|&&holder| holder == run)?;
        self.queue.pop_front();
        self.queue.front().copied()
    }
}
