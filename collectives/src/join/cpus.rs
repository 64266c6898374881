//! Whether ranks outnumber the CPUs that they run on.

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// Where a rank may run.
#[derive(Serialize, Deserialize)]
pub(super) struct Cpus {
    /// The same for all that share a kernel, whatever their containers.
    boot: u64,
    /// A bit for each CPU.
    set: Vec<u64>,
}

impl Cpus {
    pub fn of_this_thread() -> Cpus {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let mut set = Vec::new();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            set.resize(cpu / 64 + 1, 0);
            set[cpu / 64] |= 1 << (cpu % 64);
        }
        Cpus { boot: laneway_local::system::boot(), set }
    }

    /// Whether more of `all`, itself included, compete for this thread's CPUs than its affinity and quota allow.
    pub fn is_crowded<'a>(&self, all: impl Iterator<Item = &'a Cpus>) -> bool {
        let shares =
            |other: &&Cpus| other.boot == self.boot && other.set.iter().zip(&self.set).any(|(a, b)| a & b != 0);
        // The quota takes several files to read.
        let rivals = all.filter(shares).count();
        rivals > 1 && rivals > std::thread::available_parallelism().map_or(1, usize::from)
    }
}
