//! How many pieces a fetch may have under way on a link. It follows the link's bandwidth and round trip.
//!
//! A piece that takes hardly longer than the quickest has met no queue, so the link has room for more. One that takes
//! several times as long has waited behind others.

use crate::clock::{MILLISECOND, NEVER, Time};

/// One for each of three hops, and one being asked for.
pub(super) const FEWEST: usize = 4;
const MOST: usize = 128;
/// Where every piece takes longer than this, a staging pool may be too small to wait for all those that fill the link.
const LONG: Time = 2 * MILLISECOND;
/// The most bytes that a worker's pieces take in the heap instead.
pub(super) const MOST_IN_HEAP: usize = 128 << 20;

pub(super) struct Window {
    pub pieces: usize,
    /// How many staged pieces of all fetches are under way with no staging memory of their own.
    pub in_heap: usize,
    quickest: Time,
}

impl Default for Window {
    fn default() -> Window {
        Window { pieces: FEWEST, in_heap: 0, quickest: NEVER }
    }
}

impl Window {
    pub fn is_long(&self) -> bool {
        (LONG..NEVER).contains(&self.quickest)
    }

    /// A piece of full length has come, this long after it was asked for.
    pub fn note(&mut self, took: Time) {
        self.quickest = self.quickest.min(took);
        if took < self.quickest + self.quickest / 2 {
            self.pieces = MOST.min(self.pieces + 1);
        } else if took > 3 * self.quickest {
            self.pieces = FEWEST.max(self.pieces - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The part of the time that a link is busy, and the last window, if it carries a piece in `each`.
    fn run(round_trip: Time, each: Time) -> (f64, usize) {
        const PIECES: u64 = 5000;
        let (mut window, mut under_way, mut now, mut free_at) = (Window::default(), VecDeque::new(), 0, 0);
        for _ in 0..PIECES {
            while under_way.len() < window.pieces {
                free_at = free_at.max(now + round_trip / 2) + each;
                under_way.push_back((now, free_at + round_trip / 2));
            }
            let (asked, comes) = under_way.pop_front().unwrap();
            now = comes;
            window.note(now - asked);
        }
        ((PIECES * each) as f64 / now as f64, window.pieces)
    }

    #[test]
    fn it_fills_a_long_link_and_stays_small_on_a_short_one() {
        for (round_trip, most) in [(10, 5), (1000, 8), (10_000, 40), (100_000, MOST)] {
            let (busy, pieces) = run(round_trip, 1000);
            assert!(busy > 0.9 && pieces <= most, "{round_trip}: busy for {busy}, with {pieces} pieces");
        }
    }
}
