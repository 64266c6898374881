//! Comparing one row: the contenders run in turn, and each of a rival's runs pairs with Laneway's of the same round.
//! A pair is kept if the cores stayed put.

use std::time::Duration;

use anyhow::{Context, Result};
use laneway_measure::numbers::median;

use crate::contenders::{Contenders, Figures, Run};
use crate::line;
use crate::rows::{Contender, ROTATED, Row, Variant};

/// The slowest line time round some runs over the fastest, above which the cores are taken to have moved.
const MOST_DRIFT: f64 = 1.3;
/// How many rounds may be run for each that is wanted.
const TRIES: usize = 3;
const FEWEST_ITERATIONS: u64 = 4;
/// How many rounds choose among a rival's settings, and by how much one may trail in them before it is out.
const TRIALS: usize = 2;
const HOPELESS: f64 = 1.3;

pub struct Pair {
    pub laneway: Figures,
    pub rival: Figures,
    pub line_ns: f64,
}

/// Laneway beside one rival.
pub struct Comparison {
    pub settings: &'static str,
    pub kept: Vec<Pair>,
}

/// A run's figures, and the line times before and after it.
type Timed = (Figures, [f64; 2]);

pub struct Contest<'a> {
    pub contenders: &'a Contenders,
    pub row: &'a Row,
    /// How long a run measures.
    pub time: Duration,
}

impl<'a> Contest<'a> {
    /// An outcome for each rival, or an error if Laneway's own side fails.
    pub fn compare(&self, pairs: usize) -> Result<Vec<Result<Comparison>>> {
        let mut ours = self.calibrate(self.row.ours, "")?;
        let enter = |&(rival, _): &(Contender, _)| self.fastest(rival).map(|run| (run, Vec::new()));
        let mut rivals: Vec<Result<(Run, Vec<Pair>)>> = self.row.rivals.iter().map(enter).collect();
        for round in 0..TRIES * pairs {
            let is_short = |at: &usize| rivals[*at].as_ref().is_ok_and(|(_, kept)| kept.len() < pairs);
            let waiting: Vec<_> = (0..rivals.len()).filter(is_short).collect();
            if waiting.is_empty() {
                break;
            }
            // Laneway runs in the middle, so that every rival is close to it in time, and they change sides.
            let (odd, even): (Vec<usize>, _) = waiting.into_iter().partition(|at| (at + round) % 2 == 1);
            let mut run_each = |turns: Vec<usize>| -> Vec<_> {
                turns.into_iter().filter_map(|at| Some((at, self.time(&mut rivals[at].as_mut().ok()?.0)))).collect()
            };
            let (before, (laneway, our_lines), after) = (run_each(odd), self.time(&mut ours)?, run_each(even));
            for (at, outcome) in before.into_iter().chain(after) {
                match (outcome, &mut rivals[at]) {
                    (Ok((rival, lines)), Ok((_, kept))) => {
                        kept.extend(steady(&[our_lines, lines]).map(|line_ns| Pair { laneway, rival, line_ns }));
                    }
                    (Err(error), entry) => *entry = Err(error),
                    _ => {}
                }
            }
        }
        Ok(rivals.into_iter().map(|it| it.map(|(run, kept)| Comparison { settings: run.settings, kept })).collect())
    }

    /// A rival with the best of its settings.
    fn fastest(&self, rival: Contender) -> Result<Run<'a>> {
        let enter = |settings| Ok((self.calibrate(rival, settings)?, 1.0));
        // Each with the product of its speeds so far.
        let mut field = rival.settings(self.row).into_iter().map(enter).collect::<Result<Vec<(Run, f64)>>>()?;
        let mut trials = 0;
        for tries_left in (0..TRIES * TRIALS).rev() {
            if field.len() == 1 || trials == TRIALS {
                break;
            }
            let timed = field.iter_mut().map(|(run, _)| self.time(run)).collect::<Result<Vec<_>>>()?;
            if steady(&timed.iter().map(|it| it.1).collect::<Vec<_>>()).is_some() || tries_left == 0 {
                field.iter_mut().zip(timed).for_each(|((_, score), (figures, _))| *score *= speed(self.row, figures));
                field.sort_by(|a, b| b.1.total_cmp(&a.1));
                let best = field[0].1;
                field.retain(|&(_, score)| score * HOPELESS >= best);
                trials += 1;
            }
        }
        field.first().map(|&(run, _)| run).context("a run gave no figure")
    }

    /// A run with enough iterations to last about the time.
    fn calibrate(&self, contender: Contender, settings: &'static str) -> Result<Run<'a>> {
        let row = self.row;
        let fewest = FEWEST_ITERATIONS.max(if row.variant == Variant::Rotate { ROTATED / row.size } else { 0 });
        let mut run = Run { row, contender, settings, count: ((8 << 20) / row.size).min(2000).max(fewest) };
        // `kv_transfer.py` goes by the clock.
        if row.kv_operation().is_none() {
            self.time(&mut run)?;
        }
        Ok(run)
    }

    /// Runs once, and lengthens the next run if this one was short.
    fn time(&self, run: &mut Run) -> Result<Timed> {
        let time_line = || line::time(self.contenders.cpus[0], self.contenders.cpus[1]);
        let (before, figures, after) = (time_line()?, self.contenders.run(*run)?, time_line()?);
        let iterations = figures.rate * self.time.as_secs_f64() / self.row.messages_an_iteration() as f64;
        run.count = run.count.max(iterations as u64);
        Ok((figures, [before, after]))
    }
}

/// The median line time, unless the cores moved.
fn steady(lines: &[[f64; 2]]) -> Option<f64> {
    let lines = lines.concat();
    let [least, most] = extremes(&lines);
    (most <= least * MOST_DRIFT).then(|| median(lines))
}

/// More is better.
pub fn speed(row: &Row, figures: Figures) -> f64 {
    if row.is_latency() { figures.latency_us.recip() } else { figures.rate }
}

pub fn extremes(values: &[f64]) -> [f64; 2] {
    [f64::min, f64::max].map(|pick| values.iter().copied().fold(f64::NAN, pick))
}
