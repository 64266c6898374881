//! Which CPU each thread runs on.

use anyhow::{Context, Result, bail};
use laneway_measure::cpus;

use super::job::Side;
use crate::output::Usage;

pub struct Placement {
    cpus: Vec<usize>,
    /// Whether the user chose them.
    is_given: bool,
    /// Whether both sides are known to be on this host.
    is_local: bool,
}

impl Placement {
    pub fn new(given: &[usize], is_local: bool) -> Result<Placement> {
        let allowed = cpus::allowed().context("cannot read which CPUs this process may use")?;
        if let Some(cpu) = given.iter().find(|cpu| !allowed.contains(cpu)) {
            bail!(Usage(format!("--cpus: this process may not use CPU {cpu}; choose among {}", list(&allowed))));
        }
        let is_given = !given.is_empty();
        Ok(Placement { cpus: if is_given { given.to_vec() } else { allowed }, is_given, is_local })
    }

    /// A CPU for each of a side's threads.
    pub fn of(&self, side: Side, threads: usize) -> Vec<usize> {
        let used = if self.is_given { &self.cpus } else { &self.cpus[..self.cpus.len().min(2 * threads)] };
        let (first, second) = used.split_at(used.len().div_ceil(2));
        let half = if side == Side::Leader || second.is_empty() { first } else { second };
        half.iter().copied().cycle().take(threads).collect()
    }

    /// The CPU for a rank of a collective.
    pub fn of_rank(&self, rank: usize) -> usize {
        self.cpus[rank % self.cpus.len()]
    }

    /// Whether threads share a CPU, so that spinning would hold up the very thread that it waits for.
    pub fn is_crowded(&self, side: Side, threads: usize) -> bool {
        let sides = [Side::Leader, Side::Follower].into_iter().filter(|&it| self.is_local || it == side);
        let cpus: Vec<_> = sides.flat_map(|side| self.of(side, threads)).collect();
        self.cpus.len() == 1 && !self.is_given || (1..cpus.len()).any(|at| cpus[..at].contains(&cpus[at]))
    }
}

/// Pins the calling thread.
pub fn pin(cpu: usize) -> Result<()> {
    cpus::pin(cpu).with_context(|| format!("cannot pin a thread to CPU {cpu}"))
}

pub fn list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
