//! Timing samples cheaply.

use std::time::{Duration, Instant};

/// The most samples kept: the latest.
const CAPACITY: usize = 1 << 16;

/// Times a run, and laps within it by a counter that is calibrated against the run's own length.
pub struct Stopwatch {
    started: Instant,
    first: u64,
    last: u64,
    laps: Box<[u64; CAPACITY]>,
    count: usize,
}

impl Stopwatch {
    pub fn new() -> Stopwatch {
        // Not zeros, so that the pages are touched now.
        Stopwatch { started: Instant::now(), first: 0, last: 0, laps: Box::new([1; CAPACITY]), count: 0 }
    }

    pub fn start(&mut self) {
        (self.started, self.count) = (Instant::now(), 0);
        self.first = self.ticks();
        self.last = self.first;
    }

    #[inline(always)]
    pub fn lap(&mut self) {
        let now = self.ticks();
        self.laps[self.count % CAPACITY] = now.saturating_sub(self.last);
        (self.last, self.count) = (now, self.count + 1);
    }

    /// The time since the start, and the laps in seconds.
    pub fn stop(&self) -> (Duration, impl ExactSizeIterator<Item = f64>) {
        let (elapsed, ticks) = (self.started.elapsed(), self.ticks().saturating_sub(self.first));
        let tick = elapsed.as_secs_f64() / ticks.max(1) as f64;
        (elapsed, self.laps[..self.count.min(CAPACITY)].iter().map(move |&lap| lap as f64 * tick))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn ticks(&self) -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { std::arch::x86_64::_rdtsc() }
    }

    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    fn ticks(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }
}
