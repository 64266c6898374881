//! Comparing one row: calibrate, then run pairs and keep those during which the cores stayed put.

use std::time::Duration;

use anyhow::Result;

use crate::contenders::{Contender, Contenders, Figures};
use crate::line;
use crate::rows::Row;

/// The slowest line time round a pair over the fastest, above which the cores are taken to have moved.
pub const MOST_DRIFT: f64 = 1.3;
/// How many pairs may be run for each that is wanted.
pub const TRIES: usize = 3;
const FEWEST_ITERATIONS: u64 = 4;

pub struct Pair {
    pub laneway: f64,
    pub ucx: f64,
    pub line_ns: f64,
}

pub struct Comparison {
    pub kept: Vec<Pair>,
    pub dropped: usize,
    /// Why the row gets no verdict.
    pub doubt: Option<&'static str>,
}

impl Comparison {
    pub fn median(&self, of: impl Fn(&Pair) -> f64) -> f64 {
        median(self.kept.iter().map(of).collect())
    }

    /// The least, the median and the greatest of the pairs' ratios.
    pub fn ratios(&self) -> [f64; 3] {
        let ratios: Vec<_> = self.kept.iter().map(|pair| pair.laneway / pair.ucx).collect();
        let extreme = |pick: fn(f64, f64) -> f64| ratios.iter().copied().fold(f64::NAN, pick);
        [extreme(f64::min), median(ratios.clone()), extreme(f64::max)]
    }
}

/// Not a number if there are no values.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let count = values.len();
    if count == 0 { f64::NAN } else { values[(count - 1) / 2].midpoint(values[count / 2]) }
}

/// The unit of a row's figures, and how to get one.
pub fn measure(row: &Row) -> (&'static str, fn(&Row, Figures) -> f64) {
    match row.size {
        _ if row.is_latency() => ("µs", |_, it| it.latency_us),
        ..1024 => ("M/s", |_, it| it.rate / 1e6),
        _ => ("GB/s", |row, it| it.rate * row.size as f64 / 1e9),
    }
}

pub fn compare(contenders: &Contenders, row: &Row, pairs: usize, time: Duration) -> Result<Comparison> {
    let sides = [Contender::Laneway, Contender::Ucx];
    let counts = [calibrate(contenders, sides[0], row, time)?, calibrate(contenders, sides[1], row, time)?];
    let time_line = || line::time(contenders.cpus[0], contenders.cpus[1]);
    let (mut kept, mut dropped) = (Vec::new(), 0);
    while kept.len() < pairs && kept.len() + dropped < TRIES * pairs {
        let (mut figures, mut lines) = ([0.0; 2], vec![time_line()?]);
        // Counting kept pairs, so that dropping some cannot leave one side always first.
        for side in [kept.len() % 2, 1 - kept.len() % 2] {
            figures[side] = measure(row).1(row, contenders.run(sides[side], row, counts[side])?);
            lines.push(time_line()?);
        }
        lines.sort_by(f64::total_cmp);
        if lines[2] <= lines[0] * MOST_DRIFT {
            kept.push(Pair { laneway: figures[0], ucx: figures[1], line_ns: lines[1] });
        } else {
            dropped += 1;
        }
    }
    let doubts = [(!contenders.has_room_for(row), "too few CPUs"), (kept.len() < pairs, "too few pairs")];
    Ok(Comparison { kept, dropped, doubt: doubts.into_iter().find_map(|(holds, doubt)| holds.then_some(doubt)) })
}

/// How many iterations take about `time`.
fn calibrate(contenders: &Contenders, contender: Contender, row: &Row, time: Duration) -> Result<u64> {
    let messages = row.threads() as f64 * if row.is_latency() { 2.0 } else { 1.0 };
    let mut count = ((32 << 20) / row.size).clamp(10, 2000);
    for _ in 0..4 {
        let rate = contenders.run(contender, row, count)?.rate;
        let tried = std::mem::replace(&mut count, (rate / messages * time.as_secs_f64()) as u64);
        count = count.max(FEWEST_ITERATIONS);
        // A much shorter run says more about starting than about running.
        if count < 5 * tried {
            break;
        }
    }
    Ok(count)
}
