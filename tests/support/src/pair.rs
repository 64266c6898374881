//! Workers in one thread, stepped by hand.

use std::time::{Duration, Instant};

use laneway::{Settings, Worker};

/// How long any wait in a test may take.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// The defaults, on loopback alone, with these changes.
pub fn settings(changes: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    for (name, value) in [("devices", "lo"), ("close_timeout", "5s")].iter().chain(changes) {
        settings.set(name, value).unwrap();
    }
    settings
}

/// A worker with a context of its own.
pub fn worker(changes: &[(&str, &str)]) -> Worker {
    laneway::open_with(settings(changes)).unwrap().worker().unwrap()
}

/// Steps the workers in turn until `is_over`.
#[track_caller]
pub fn step_until(workers: &[&Worker], mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < DEADLINE, "still waiting after {DEADLINE:?}");
        for worker in workers {
            worker.progress();
        }
    }
}

/// Steps the workers until a request ends, and gives its outcome: `finish!([&a, &b], request)`.
#[macro_export]
macro_rules! finish {
    ($workers:expr, $request:expr) => {{
        let request = $request;
        $crate::pair::step_until(&$workers, || request.is_done());
        request.wait()
    }};
}

/// Bytes that depend on their place and on `seed`, so that a misplaced or stale one shows.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    // A prime period lines up with no piece or frame, and copying it is quick even unoptimised.
    let period: Vec<u8> = (0..length.min(65_521) as u64)
        .map(|at| {
            ((at + 1).wrapping_mul(seed.wrapping_mul(2) | 1).wrapping_add(seed).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                >> 56) as u8
        })
        .collect();
    let mut bytes = period.repeat(length.div_ceil(period.len().max(1)));
    bytes.truncate(length);
    bytes
}
