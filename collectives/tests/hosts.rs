//! Groups that span hosts, each of which is a network namespace.

use laneway_collectives::{ErrorKind, Group, Reduce};
use laneway_sandbox::{Child, Host, as_root_of_a_namespace};
use laneway_testing::pair::worker;

use crate::reference::{Case, Which};
use crate::rig::*;

/// Runs a rank for each letter: `a` on one host, and `b` on the other.
fn on_hosts(places: &str, changes: Changes, body: impl Fn(&Group)) {
    let (near, far) = Host::pair("192.0.2.1/24", "192.0.2.2/24");
    let start = |(rank, place)| {
        if place == 'a' {
            near.enter()
        } else {
            far.enter()
        };
        Child::fork(|_| {
            let worker = worker(&[&[("devices", "lo,eth0"), ("shared_key", "the key of this job")], changes].concat());
            body(&Group::join(&worker, "192.0.2.1:7000", rank, places.len()).unwrap());
        })
    };
    Vec::from_iter(places.chars().enumerate().map(start)).into_iter().for_each(Child::join);
}

/// The bytes that have crossed between the hosts, both ways together.
fn crossed() -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let counters = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    counters.split_whitespace().step_by(8).map(|bytes| bytes.parse::<usize>().unwrap()).sum()
}

#[test]
fn every_collective_equals_the_reference_however_the_ranks_are_placed() {
    as_root_of_a_namespace(|| {
        let plain: Changes = &[];
        for (places, changes) in [
            ("aabb", plain),
            ("ababa", &[("collective_piece", "1k")]),
            ("abb", plain),
            ("abab", &[("transports", "tcp")]),
        ] {
            on_hosts(places, changes, |group| {
                for count in [0, 3, 9001] {
                    let checks = Vec::from_iter(Case::all(count, group.rank()).map(|case| case.launch::<i64>(group)));
                    checks.into_iter().rev().for_each(|check| check());
                }
                let halves = group.split(u64::from(group.rank() > 0), 0).unwrap();
                Case::allreduce(Reduce::Sum, 5).launch::<u32>(&halves)();
            });
        }
    });
}

/// How many times a buffer of 1.5 MiB crosses in each collective, with three ranks on each of two hosts.
fn assert_crossings(changes: Changes, algorithm: &str, expected: &[(Which, f64)]) {
    const BYTES: usize = 3 << 19;
    on_hosts("ababab", changes, |group| {
        for &(which, times) in expected {
            let blocks = if matches!(which, Which::Allgather | Which::ReduceScatter) { group.size() } else { 1 };
            let case = Case { which, ..Case::allreduce(Reduce::Sum, BYTES / 8 / blocks) };
            let ([input, output, result], before) = (case.data::<u64>(group.rank(), group.size()), crossed());
            group.barrier().wait().unwrap();
            let collective = case.start(group, (input, output));
            assert_eq!(collective.algorithm().unwrap(), algorithm);
            assert!(collective.wait().unwrap().1 == result, "{case:?}");
            group.barrier().wait().unwrap();
            let seen = (crossed() - before) as f64 / BYTES as f64;
            assert!((times..times * 1.1).contains(&seen), "{which:?} crossed {seen} times");
            group.barrier().wait().unwrap();
        }
    });
}

#[test]
fn data_crosses_between_hosts_only_as_often_as_it_must() {
    use Which::*;
    as_root_of_a_namespace(|| {
        let least = [(Allreduce, 2.0), (Broadcast, 1.0), (Reduce, 1.0), (Allgather, 1.0), (ReduceScatter, 1.0)];
        assert_crossings(&[], "by hosts", &least);
        assert_crossings(&[("collective_algorithm", "ring")], "ring", &[(Allreduce, 10.0), (Broadcast, 5.0)]);
    });
}

#[test]
fn a_rank_that_differs_or_aborts_is_named_on_the_other_host_too() {
    as_root_of_a_namespace(|| {
        on_hosts("aabb", &[], |group| {
            let sums = group.allreduce(Reduce::Sum, vec![1_u8; if group.rank() == 3 { 5 } else { 4 }]);
            assert_blames(sums.timeout(PROMISE).wait(), ErrorKind::Mismatch, 3);
        });
        on_hosts("aabb", &[], |group| {
            // It may be cut short on other ranks.
            group.barrier().wait().ok();
            if group.rank() == 1 {
                group.abort("it was told to");
            }
            assert_blames(group.broadcast(2, vec![0_u8; 4]).timeout(PROMISE).wait(), ErrorKind::Failed, 1);
        });
    });
}
