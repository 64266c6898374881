//! The cores, and how long a cache line takes between them. On a virtual machine that can change at any moment.

use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use laneway_measure::{cpus, numbers};

const BATCHES: u64 = 15;
const TRIPS: u64 = 500;
const LIMIT: Duration = Duration::from_secs(20);

#[repr(align(128))]
struct Line(AtomicU64);

/// At least two CPUs, on different cores unless the user chose them or there is no other way.
pub fn choose_cpus(given: &[usize]) -> Result<Vec<usize>> {
    let allowed = cpus::allowed()?;
    ensure!(given.iter().all(|cpu| allowed.contains(cpu)), "--cpus must be among {allowed:?}");
    let cpus = if given.is_empty() { allowed } else { given.to_vec() };
    ensure!(cpus.len() >= 2 && cpus[0] != cpus[1], "the comparison needs two different CPUs");
    Ok(cpus)
}

/// Nanoseconds for a line to go one way: the median of several batches of round trips.
pub fn time(first: usize, second: usize) -> Result<f64> {
    let (line, deadline) = (Line(AtomicU64::new(0)), Instant::now() + LIMIT);
    let play = |cpu, parity| -> Result<f64> {
        cpus::pin(cpu)?;
        let mut batches = Vec::new();
        for batch in 0..BATCHES {
            let start = Instant::now();
            for turn in (batch * TRIPS..(batch + 1) * TRIPS).map(|trip| 2 * trip + parity) {
                while !(0..100_000).any(|_| line.0.load(Acquire) == turn) {
                    ensure!(Instant::now() < deadline, "the cores are too busy to time a cache line between them");
                }
                line.0.store(turn + 1, Release);
            }
            batches.push(start.elapsed().as_secs_f64() * 1e9 / (2 * TRIPS) as f64);
        }
        Ok(numbers::median(batches))
    };
    std::thread::scope(|scope| {
        let (ours, _theirs) = (scope.spawn(|| play(first, 0)), scope.spawn(|| play(second, 1)));
        ours.join().ok().context("a thread panicked")?
    })
}
