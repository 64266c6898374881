//! The CPUs to measure on.

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Those that this thread may use, with one of each core first.
///
/// Two hyperthreads of a core share their caches, which would flatter every figure.
pub fn allowed() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    let mut allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect();
    allowed.sort_by_cached_key(|&cpu| first_of_core(cpu).is_some_and(|first| first != cpu));
    Ok(allowed)
}

fn first_of_core(cpu: usize) -> Option<usize> {
    let siblings = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    siblings.ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

/// Pins the calling thread to one of the [`allowed`] CPUs.
pub fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}
