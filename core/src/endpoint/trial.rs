//! Timing a route against its runner-up, on the program's own messages of one range of sizes.
//!
//! What counts is the pace: the time that passes for each byte whose send has ended. It takes in all that a route does to
//! the program, be that a round trip, a busy core or a cold cache.
//!
//! Messages are counted off in blocks, and blocks in rounds. A trial begins with a round, and has even blocks take the
//! table's route and odd ones the runner-up, for as long as the challenger wins. Since only the count decides that, the
//! ranks of a job try a route together. One alone could not tell, because the slowest sets the pace of all.

use std::collections::VecDeque;

use crate::clock::Time;

const BLOCKS_PER_ROUND: u64 = 8;
/// The clock is read this often in a block.
const LOOKS_PER_BLOCK: u64 = 8;
/// A block goes untimed if more sends than this are under way.
const MOST_UNDER_WAY: usize = 256;
/// Paces within this factor of each other are a tie.
const TIE: f64 = 1.04;
/// A challenger this much slower is stopped within its block, and a pace that has moved this far starts a trial.
const CLEAR: f64 = 1.25;
/// The wins, with no loss among them, that take the messages back to the table's route, and away from it.
const WINS_NEEDED: [u8; 2] = [2, 3];
/// Trials are spaced so that they cost this part of the time, up to the longest period, in rounds.
const BUDGET: f64 = 0.01;
const LONGEST_PERIOD: u64 = 16;

/// A moment, and what had ended by then.
#[derive(Clone, Copy, Default)]
struct Mark {
    time: Time,
    sends: u64,
    bytes: u64,
}

/// The routes are numbered: 0 is the table's, and 1 the runner-up. `R` names a send.
pub(super) struct Trial<R> {
    /// The route that has won, and the one for the next message.
    pub chosen: usize,
    pub next: usize,
    /// Each route's latest pace, in nanoseconds a byte.
    pub paces: [Option<f64>; 2],
    /// Messages in a block.
    block: u64,
    /// Messages that come at a slower pace than this are not what the program waits for.
    slowest: f64,
    sent: u64,
    under_way: VecDeque<(R, u64)>,
    ended: Mark,
    /// Where the timing of this block starts, once no earlier send is under way.
    start: Option<Mark>,
    is_untimed: bool,
    is_running: bool,
    wins: u8,
    /// Rounds from one trial to the next: a power of two, so that ranks which differ in it still meet.
    period: u64,
    /// The chosen route's best pace in this round, and its pace in the last trial.
    best: Option<f64>,
    tried_at: Option<f64>,
}

impl<R: Copy> Trial<R> {
    /// The first trial is at once, unless it `is_unlikely`.
    pub fn new(block: u64, slowest: f64, is_unlikely: bool) -> Trial<R> {
        Trial {
            chosen: 0,
            next: 0,
            paces: [None; 2],
            block,
            slowest,
            sent: 0,
            under_way: VecDeque::new(),
            ended: Mark::default(),
            start: None,
            is_untimed: false,
            is_running: !is_unlikely,
            wins: 0,
            period: if is_unlikely { LONGEST_PERIOD / 2 } else { 1 },
            best: None,
            tried_at: None,
        }
    }

    /// Whether its messages are known to come often enough to be what the program waits for.
    pub fn is_brisk(&self) -> bool {
        self.paces[self.chosen].is_some_and(|pace| pace <= self.slowest)
    }

    /// The mean length of the sends that have ended.
    pub fn mean_size(&self) -> Option<u64> {
        self.ended.bytes.checked_div(self.ended.sends)
    }

    /// Counts a send that has taken the [next](Trial::next) route.
    #[inline]
    pub fn count(&mut self, send: R, bytes: u64, has_ended: impl Fn(R) -> bool, now: impl FnOnce() -> Time) {
        self.under_way.push_back((send, bytes));
        self.sent += 1;
        if self.sent & (self.block.div_ceil(LOOKS_PER_BLOCK) - 1) == 0 {
            self.look(has_ended, now());
        }
    }

    #[inline(never)]
    fn look(&mut self, has_ended: impl Fn(R) -> bool, now: Time) {
        while let Some(&(send, bytes)) = self.under_way.front() {
            if !has_ended(send) {
                if self.under_way.len() <= MOST_UNDER_WAY {
                    break;
                }
                self.is_untimed = true;
            }
            self.under_way.pop_front();
            (self.ended.sends, self.ended.bytes) = (self.ended.sends + 1, self.ended.bytes + bytes);
        }
        self.ended.time = now;
        let (within, pace) = ((self.sent - 1) % self.block + 1, self.pace());
        if self.start.is_none() && self.ended.sends >= self.sent - within {
            self.start = Some(self.ended);
        }
        let is_lost = pace.zip(self.paces[self.chosen]).is_some_and(|(pace, chosen)| pace > CLEAR * chosen);
        if self.next != self.chosen && (is_lost || within == self.block) {
            self.judge(pace, within as f64 / self.block as f64);
            (self.next, self.is_untimed) = (self.chosen, true);
        } else if within == self.block {
            self.paces[self.chosen] = pace.or(self.paces[self.chosen]);
            self.best = self.best.into_iter().chain(pace).reduce(f64::min);
        }
        if within == self.block {
            self.start_block();
        }
    }

    /// The pace of this block so far, if enough of it has ended.
    fn pace(&self) -> Option<f64> {
        let (start, ended) = (self.start.filter(|_| !self.is_untimed)?, self.ended);
        let is_enough = ended.sends - start.sends >= self.block.div_ceil(LOOKS_PER_BLOCK);
        is_enough.then(|| (ended.time - start.time) as f64 / (ended.bytes - start.bytes) as f64)
    }

    /// The challenger has run for this `part` of a block.
    fn judge(&mut self, pace: Option<f64>, part: f64) {
        let challenger = self.next;
        self.paces[challenger] = pace.or(self.paces[challenger]);
        let ratio = pace.zip(self.paces[self.chosen]).map_or(f64::INFINITY, |(pace, chosen)| pace / chosen);
        // The table's route needs no margin.
        if ratio * if challenger == 0 { 1.0 } else { TIE } < 1.0 {
            self.wins += 1;
            if self.wins < WINS_NEEDED[challenger] {
                return;
            }
            (self.chosen, self.wins, self.best) = (challenger, 0, pace);
        } else if ratio > TIE {
            self.wins = 0;
        }
        let blocks_lost = (ratio.max(ratio.recip()) - 1.0) * part;
        let rounds = (blocks_lost / BUDGET / BLOCKS_PER_ROUND as f64).min(LONGEST_PERIOD as f64).ceil() as u64;
        // One interrupted block must not put the next trial off for long.
        self.period = rounds.next_power_of_two().min(4 * self.period);
        (self.is_running, self.tried_at) = (false, self.paces[self.chosen]);
    }

    fn start_block(&mut self) {
        let block = self.sent / self.block;
        if block.is_multiple_of(BLOCKS_PER_ROUND) {
            let has_moved = self.best.take().zip(self.tried_at).is_some_and(|(a, b)| (a / b).max(b / a) > CLEAR);
            self.is_running |= has_moved || (block / BLOCKS_PER_ROUND).is_multiple_of(self.period);
        }
        self.is_running &= self.is_brisk();
        self.next = if self.is_running { (block % 2) as usize } else { self.chosen };
        (self.start, self.is_untimed) = (None, false);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use fastrand::Rng;

    use super::*;

    const BLOCK: u64 = 128;
    const ROUND: usize = (BLOCK * BLOCKS_PER_ROUND) as usize;

    /// Ranks that send `burst` messages each, and then all wait for the slowest one's. A send is named by its end.
    struct Job {
        ranks: Vec<Trial<Time>>,
        now: Cell<Time>,
        rng: Rng,
        burst: usize,
        /// Each step's time varies by up to this part, and one in a thousand is interrupted.
        noise: f64,
    }

    impl Job {
        fn new(ranks: usize, burst: usize, noise: f64, seed: u64) -> Job {
            let ranks = (0..ranks).map(|_| Trial::new(BLOCK, 100.0, false)).collect();
            Job { ranks, now: Cell::new(0), rng: Rng::with_seed(seed), burst, noise }
        }

        /// Sends messages of 1,000 bytes that take these times by each route, and gives the time over the least possible.
        fn run(&mut self, messages: usize, times: [u64; 2]) -> f64 {
            let (mut spent, steps) = (0, messages / self.burst);
            for _ in 0..steps {
                let (now, mut slowest) = (self.now.get(), 0);
                for rank in &mut self.ranks {
                    let mut took = 0;
                    for _ in 0..self.burst {
                        took += times[rank.next];
                        rank.count(now + took, 1000, |end| end <= now, || now);
                    }
                    slowest = slowest.max(took);
                }
                let pause = if self.noise > 0.0 && self.rng.u32(..1000) == 0 { 1_000_000 } else { 0 };
                self.now.set(now + (slowest as f64 * (1.0 + self.noise * self.rng.f64())) as u64 + pause);
                spent += slowest;
            }
            spent as f64 / (times[0].min(times[1]) * (steps * self.burst) as u64) as f64
        }

        fn choices(&self) -> Vec<usize> {
            self.ranks.iter().map(|rank| rank.chosen).collect()
        }
    }

    #[test]
    fn the_faster_route_is_found_within_two_rounds_and_trials_then_cost_little() {
        for (ranks, burst) in [(1, 1), (1, 6), (16, 15), (1, 32), (1, 64)] {
            let mut job = Job::new(ranks, burst, 0.0, 0);
            for (times, faster) in [([2000, 1000], 1), ([3000, 5000], 0), ([9000, 7500], 1), ([1000, 1100], 0)] {
                job.run(if job.now.get() == 0 { ROUND } else { 3 * ROUND }, times);
                assert_eq!(job.choices(), vec![faster; ranks], "bursts of {burst}, {times:?}");
                let excess = job.run(64 * ROUND, times);
                assert!(excess < 1.015, "bursts of {burst}, {times:?}: {excess}");
            }
        }
    }

    #[test]
    fn noise_and_interruptions_cost_little() {
        for seed in 0..20 {
            for times in [[1300, 1000], [1000, 1300]] {
                let excess = Job::new(2, 6, 0.5, seed).run(100 * ROUND, times);
                assert!(excess < 1.04, "seed {seed}, {times:?}: {excess}");
            }
        }
    }

    #[test]
    fn routes_that_tie_stay_as_they_are() {
        let mut job = Job::new(1, 1, 0.0, 0);
        job.run(50 * ROUND, [1020, 1000]);
        assert_eq!(job.choices(), [0]);
        job.run(20 * ROUND, [2000, 1000]);
        job.run(50 * ROUND, [1020, 1000]);
        assert_eq!(job.choices(), [1]);
    }

    #[test]
    fn a_rank_that_has_chosen_wrongly_rejoins_the_others() {
        let mut job = Job::new(4, 3, 0.0, 0);
        job.run(ROUND, [2000, 1000]);
        job.ranks[2].chosen = 0;
        job.run(17 * ROUND, [2000, 1000]);
        assert_eq!(job.choices(), [1; 4]);
    }

    #[test]
    fn rare_messages_and_very_deep_windows_keep_the_tables_route() {
        for (burst, times) in [(1, [900_000, 1000]), (1000, [2000, 1000])] {
            let mut job = Job::new(1, burst, 0.0, 0);
            job.run(20 * ROUND, times);
            assert_eq!(job.choices(), [0]);
            assert!(job.ranks[0].under_way.len() <= MOST_UNDER_WAY + BLOCK as usize);
        }
    }
}
