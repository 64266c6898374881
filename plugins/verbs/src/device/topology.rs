//! Where an adapter sits in the machine, as far as sysfs tells.

use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Adapter, platform};

impl Adapter {
    /// Orders adapters, which need not be open: by the way to the accelerator with this folder, then to the caller's CPUs.
    pub fn remoteness(name: &str, accelerator: Option<&Path>) -> impl Ord + use<> {
        let folder = platform::sysfs().join("class/infiniband").join(name);
        (accelerator.map(|it| Between::of(&folder, it).unwrap_or(Between::Sockets)), Seat::for_caller(&folder).is_far)
    }
}

/// An adapter's way to this process's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Seat {
    /// What the narrowest PCIe link on the way carries, in bytes per nanosecond.
    pub bus_gbs: Option<f64>,
    /// How many PCIe switches are on the way.
    pub switches: usize,
    /// The caller is bound to CPUs of other NUMA nodes than the adapter's.
    pub is_far: bool,
}

impl Seat {
    /// The seat of the adapter with this folder.
    pub fn for_caller(folder: &Path) -> Seat {
        let allowed = sched_getaffinity(None).ok();
        Seat::of(folder, |cpu| allowed.is_none_or(|allowed| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)))
    }

    /// The same, for a caller that may run on the CPUs for which `runs_on` holds.
    fn of(folder: &Path, runs_on: impl Fn(usize) -> bool) -> Seat {
        let Ok(device) = folder.join("device").canonicalize() else { return Seat::default() };
        // The adapter comes first, then two bridges for each switch, then the root port.
        let functions: Vec<_> = device.ancestors().filter(|it| it.join("current_link_width").exists()).collect();
        let near = fs::read_to_string(device.join("local_cpulist")).ok().and_then(|list| cpus(&list));
        Seat {
            bus_gbs: functions.iter().filter_map(|function| link_gbs(function)).min_by(f64::total_cmp),
            switches: functions.len().saturating_sub(2) / 2,
            is_far: near.is_some_and(|near| !near.into_iter().flatten().any(runs_on)),
        }
    }
}

/// What lies between an adapter and an accelerator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Between {
    Switches,
    Processor,
    Sockets,
}

impl Between {
    /// From their folders. Nothing is known of an adapter that has no place on a bus.
    pub fn of(adapter: &Path, accelerator: &Path) -> Option<Between> {
        let ends = [adapter.join("device").canonicalize().ok()?, accelerator.canonicalize().ok()?];
        let [Some(ours), theirs] = ends.each_ref().map(|end| fs::read_to_string(end.join("numa_node")).ok()) else {
            return None;
        };
        let is_shared_bridge = |it: &Path| ends[1].starts_with(it) && it.join("vendor").exists();
        Some(match ends[0].ancestors().any(is_shared_bridge) {
            true => Between::Switches,
            false if Some(ours) == theirs => Between::Processor,
            false => Between::Sockets,
        })
    }
}

fn link_gbs(function: &Path) -> Option<f64> {
    /// What packet headers leave of a link.
    const PAYLOAD_SHARE: f64 = 0.88;
    let number = |file| fs::read_to_string(function.join(file)).ok()?.split_whitespace().next()?.parse::<f64>().ok();
    let (gigatransfers, lanes) = (number("current_link_speed")?, number("current_link_width")?);
    let coding = if gigatransfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    Some(gigatransfers * lanes * coding * PAYLOAD_SHARE / 8.0).filter(|&gbs| gbs > 0.0)
}

/// Reads a list such as `0-3,8`.
fn cpus(list: &str) -> Option<Vec<std::ops::RangeInclusive<usize>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seat_has_its_narrowest_link_its_switches_and_its_distance() {
        let sysfs = tempfile::tempdir().unwrap();
        let mut function = sysfs.path().join("pci0000:00");
        for (speed, lanes) in [("8.0 GT/s PCIe", "8"), ("Unknown", "0"), ("16.0 GT/s PCIe", "16"), ("16 GT/s", "16")] {
            function.push("function");
            fs::create_dir_all(&function).unwrap();
            fs::write(function.join("current_link_speed"), speed).unwrap();
            fs::write(function.join("current_link_width"), lanes).unwrap();
        }
        fs::write(function.join("local_cpulist"), "0-3,8\n").unwrap();
        assert_eq!(Seat::of(sysfs.path(), |_| true), Seat::default());

        std::os::unix::fs::symlink(function, sysfs.path().join("device")).unwrap();
        let seat = Seat::of(sysfs.path(), |cpu| cpu == 8);
        assert_eq!((seat.bus_gbs.map(f64::round), seat.switches, seat.is_far), (Some(7.0), 1, false));
        assert!(Seat::of(sysfs.path(), |cpu| (4..8).contains(&cpu)).is_far);
    }
}
