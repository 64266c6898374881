//! What collectives compute.

use laneway_collectives::{Group, Reduce};
use laneway_sandbox::{Child, alone};

use crate::reference::*;
use crate::rig::*;

/// Starts them all, and waits for the last first.
fn all_at_once<T: Plain>(group: &Group, cases: impl Iterator<Item = Case>) {
    let checks: Vec<_> = cases.map(|case| case.launch::<T>(group)).collect();
    checks.into_iter().rev().for_each(|check| check());
}

#[test]
fn every_collective_and_algorithm_equals_the_reference_for_one_to_nine_processes() {
    alone(|| {
        for (size, changes) in (1..=9).flat_map(|size| EVERY_ALGORITHM.map(|changes| (size, changes))) {
            let ranks = in_processes(size, changes, |group, _| {
                for count in [0, 1, 5, 4000 / size + 1] {
                    all_at_once::<i64>(&group, Case::all(count, group.rank()));
                    group.barrier().wait().unwrap();
                }
            });
            ranks.into_iter().for_each(Child::join);
        }
    });
}

#[test]
fn long_buffers_equal_the_reference_over_each_transport() {
    alone(|| {
        for transports in ["mm", "tcp"] {
            let ranks = in_processes(3, &[("transports", transports)], |group, _| {
                Case::all(40_001, group.rank()).step_by(2).for_each(|case| case.launch::<u64>(&group)());
                Case::allreduce(Reduce::Sum, 500_003).launch::<u64>(&group)();
            });
            ranks.into_iter().for_each(Child::join);
        }
    });
}

#[test]
fn sixty_four_ranks_in_one_process_equal_the_reference() {
    alone(|| {
        // Each of the 2,016 links takes two descriptors at each end.
        let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        limit.current = limit.maximum;
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        in_threads(64, &[], |group| {
            all_at_once::<u32>(&group, Case::all(3, group.rank()).step_by(2));
            Case::allreduce(Reduce::Sum, 2001).launch::<u64>(&group)();
        });
    });
}

#[test]
fn every_type_is_combined_by_every_reduction() {
    fn check<T: Plain>(group: &Group) {
        all_at_once::<T>(group, REDUCTIONS.into_iter().map(|reduce| Case::allreduce(reduce, 301)));
    }
    in_threads(5, &[], |group| {
        for_every_number!(check(&group));
    });
}

#[test]
fn integers_are_combined_by_their_bits_and_by_their_truth_and_floats_are_not() {
    let errors = in_threads(3, &[], |group| {
        let own = [[6_i16, 0, 0, 1, -1], [12, 0, 2, 2, 0], [5, 0, 0, 4, -2]][group.rank()];
        for (reduce, expected) in [
            (Reduce::BitAnd, [4, 0, 0, 0, 0]),
            (Reduce::BitOr, [15, 0, 2, 7, -1]),
            (Reduce::BitXor, [15, 0, 2, 7, 1]),
            (Reduce::And, [1, 0, 0, 1, 0]),
            (Reduce::Or, [1, 0, 1, 1, 1]),
            (Reduce::Xor, [1, 0, 1, 1, 0]),
        ] {
            assert_eq!(group.allreduce(reduce, own.repeat(99)).wait().unwrap(), expected.repeat(99), "{reduce:?}");
        }
        // A rank that fails the group must not cut another's last collective short.
        group.barrier().wait().ok();
        group.allreduce(Reduce::BitOr, vec![1.0_f32]).wait().unwrap_err().error.to_string()
    });
    assert!(errors.iter().all(|error| error.contains("BitOr is only for integers")), "{errors:?}");
}

#[test]
fn rounding_overflow_zeros_and_nans_follow_the_rules() {
    fn check<T: Plain>(group: &Group) {
        for reduce in REDUCTIONS {
            let operands = wild_operands::<T>(reduce);
            assert_same_bits(
                reduce,
                &group.allreduce(reduce, operands[group.rank()].clone()).wait().unwrap(),
                &operands[2],
            );
        }
    }
    in_threads(2, &[("collective_algorithm", "knomial")], |group| {
        for_every_number!(check(&group));
    });
}

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    for changes in EVERY_ALGORITHM {
        let run = |seed: u64| {
            in_threads(7, changes, move |group| {
                let (mut values, mut timing) = (
                    fastrand::Rng::with_seed(group.rank() as u64),
                    fastrand::Rng::with_seed(seed + group.rank() as u64),
                );
                let mut value = || {
                    if values.u8(..) == 0 {
                        f32::from_bits(values.u32(..) | 0x7f80_0001)
                    } else {
                        values.f32() * 1e3 - 500.0
                    }
                };
                let input: Vec<_> = (0..5003).map(|_| value()).collect();
                std::thread::sleep(std::time::Duration::from_micros(timing.u64(..5000)));
                let sums = match timing.bool() {
                    true => group.allreduce(Reduce::Sum, input).wait().unwrap(),
                    false => group.allreduce(Reduce::Sum, (input, vec![0.0; 5003])).wait().unwrap().1,
                };
                sums.into_iter().map(f32::to_bits).collect::<Vec<_>>()
            })
        };
        let results = [run(10), run(20)].concat();
        assert!(results.iter().all(|bits| *bits == results[0]), "{changes:?}");
    }
}

#[test]
fn the_settings_override_the_algorithm_that_the_size_would_choose() {
    let chosen = |changes| {
        let algorithm = |group: &Group, count| {
            let collective = group.allreduce(Reduce::Maximum, vec![0_u64; count]);
            (collective.algorithm().unwrap(), collective.wait().unwrap()).0
        };
        in_threads(3, changes, move |group| [1, 1 << 17].map(|count| algorithm(&group, count))).remove(0)
    };
    let [short, long] = chosen(EVERY_ALGORITHM[0]);
    assert_eq!([short, long], ["shared, whole", "shared, ring"]);
    let [short, long] = chosen(&[("transports", "tcp")]);
    assert!(short.starts_with("knomial") && !long.starts_with("shared"), "{short} and {long}");
    assert_eq!(chosen(EVERY_ALGORITHM[2]), ["knomial, radix 3"; 2]);
    assert_eq!(chosen(EVERY_ALGORITHM[3]), ["scatter, radix 2"; 2]);
    assert_eq!(chosen(EVERY_ALGORITHM[4]), ["ring"; 2]);
}
