//! What every rank is told when one dies, fails or differs.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use laneway_collectives::{Buffers, Collective, ErrorKind, Group, RawSlice, Reduce};
use laneway_cuda_rig::log;
use laneway_sandbox::{Child, alone};

use crate::reference::{Case, Which};
use crate::rig::*;

#[test]
fn a_rank_that_is_killed_is_named_to_all_others_and_logged_once() {
    alone(|| {
        for (size, victim, count, transports) in [(9, 4, 1, "all"), (5, 0, 1 << 18, "mm"), (4, 3, 1 << 16, "tcp")] {
            let mut ranks = in_processes(size, &[("transports", transports)], |group, line| {
                log::record();
                let mut outcome = group.allreduce(Reduce::Sum, vec![1_u64; count]).wait();
                line.say(&[]);
                while let Ok(sums) = outcome {
                    outcome = group.allreduce(Reduce::Sum, sums).timeout(PROMISE).wait();
                }
                let error = assert_blames(outcome, ErrorKind::Lost, victim);
                assert_eq!(group.barrier().wait().unwrap_err().error, error);
                assert_eq!(log::count("a group has failed"), 1);
            });
            ranks.iter_mut().for_each(|rank| drop(rank.line.hear()));
            drop(ranks.remove(victim));
            ranks.into_iter().for_each(Child::join);
        }
    });
}

#[test]
fn a_death_is_noticed_by_a_rank_that_waits_for_another_which_is_computing() {
    alone(|| {
        let mut ranks = in_processes(3, &[("collective_radix", "2")], |group, line| match group.rank() {
            // It meets only rank 0 in a barrier, and is rank 1's neighbour in the ring.
            2 => {
                assert_blames(group.barrier().timeout(PROMISE).wait(), ErrorKind::Lost, 1);
            }
            _ => drop(line.hear()),
        });
        drop(ranks.remove(1));
        ranks.remove(1).join();
    });
}

/// Starts each of `size` ranks' own call, and checks that all are told of rank `odd`.
fn assert_all_blame<B: Buffers>(
    size: usize,
    odd: usize,
    kind: ErrorKind,
    call: impl for<'g> Fn(&'g Group, bool) -> Collective<'g, B> + Send + Sync + 'static,
) -> String {
    let errors = in_threads(size, &[], move |group| {
        let error = assert_blames(call(&group, group.rank() == odd).timeout(PROMISE).wait(), kind, odd);
        assert_eq!(group.error(), Some(error.clone()));
        error.to_string()
    });
    errors.concat()
}

#[test]
fn a_rank_that_passes_another_size_is_named_to_all_in_every_collective() {
    let cases: Vec<_> = Case::all(6, 0).step_by(2).collect();
    threads(cases.len(), move |at| {
        let case = cases[at];
        // Some ranks' varying blocks do not depend on the count, and here no other rank would see that differ.
        let is_private = case.is_varying && matches!(case.which, Which::Gather | Which::Scatter);
        assert_all_blame(
            5,
            if is_private { case.seed as usize % 4 } else { (at + 1) % 5 },
            ErrorKind::Mismatch,
            move |group, is_odd| {
                let case = Case { count: if is_odd { [4, 0, 70_000][at % 3] } else { case.count }, ..case };
                let [input, output, _] = case.data::<u8>(group.rank(), group.size());
                case.start(group, (input, output))
            },
        );
    });
}

#[test]
fn a_rank_that_differs_in_anything_else_is_named_with_both_calls() {
    let words = ["broadcast of 2 u8 from root 0", "(maximum)", "root 1"];
    threads(words.len(), move |at| {
        let errors = assert_all_blame(4, 2, ErrorKind::Mismatch, move |group, is_odd| match at {
            0 if is_odd => group.broadcast(0, vec![0_u8; 2]),
            1 if is_odd => group.reduce(0, Reduce::Maximum, vec![0; 2]),
            _ => group.reduce(is_odd.into(), Reduce::Sum, vec![0; 2]),
        });
        assert!(errors.contains(words[at]) && errors.contains("reduce (sum) of 2 u8 to root 0"), "{errors}");
    });
}

#[test]
fn a_wrong_call_is_refused_and_ends_the_others_wait() {
    let words = ["needs 6", "the root is 3", "equal blocks", "2 counts for 3", "add up to", "sends itself"];
    for (at, words) in words.into_iter().enumerate() {
        let errors = assert_all_blame(3, 1, ErrorKind::Invalid, move |group, is_odd| {
            let buffers = |input, output| (vec![0_u16; input], vec![0_u16; output]);
            match at {
                _ if !is_odd => group.allreduce(Reduce::Sum, buffers(6, 6)),
                0 => group.allreduce(Reduce::Sum, buffers(6, 5)),
                1 => group.broadcast(3, buffers(6, 6)),
                2 => group.all_to_all(buffers(7, 7)),
                3 => group.allgather_varying(&[3, 3], buffers(3, 6)),
                4 => group.reduce_scatter_varying(Reduce::Sum, &[usize::MAX, 6, 1], buffers(6, 6)),
                _ => group.all_to_all_varying(&[2, 2, 2], &[3, 1, 2], buffers(6, 6)),
            }
        });
        assert!(errors.contains(words), "{errors}");
    }
}

#[test]
fn raw_memory_that_cannot_be_right_is_refused() {
    static MEMORY: [u32; 8] = [0; 8];
    for (at, words) in ["null", "misaligned", "longer", "overlap"].into_iter().enumerate() {
        let errors = assert_all_blame(1, 0, ErrorKind::Invalid, move |group, _| {
            let start = MEMORY.as_ptr();
            let (address, count) = [
                (std::ptr::null(), 4),
                (start.wrapping_byte_add(17), 2),
                (start, usize::MAX / 2),
                (start.wrapping_add(3), 4),
            ][at];
            // SAFETY: each call is refused before any memory is touched.
            group.allreduce(Reduce::Sum, unsafe { (RawSlice::host(start, 4), RawSlice::host(address, count)) })
        });
        assert!(errors.contains(words), "{errors}");
    }
}

#[test]
fn an_abort_reaches_ranks_whose_neighbours_do_not_poll_and_spares_other_groups() {
    let told = AtomicUsize::new(0);
    in_threads(12, &[("collective_radix", "2")], move |group| {
        let other = group.split(0, 0).unwrap();
        other.barrier().wait().unwrap();
        match group.rank() {
            3 => group.abort("out of\nfuel"),
            9 => {
                let error = assert_blames(group.barrier().timeout(PROMISE).wait(), ErrorKind::Failed, 3);
                assert_eq!(error.to_string(), "rank 3 failed: out of fuel");
                told.store(1, SeqCst);
            }
            _ => (0..300)
                .take_while(|_| told.load(SeqCst) == 0)
                .for_each(|_| std::thread::sleep(Duration::from_millis(10))),
        }
        Case::allreduce(Reduce::Sum, 9).launch::<i32>(&other)();
    });
}

#[test]
fn a_rank_that_aborts_and_exits_at_once_is_blamed_and_not_those_that_follow_it() {
    let cases = [Which::AllToAll, Which::Allreduce, Which::Broadcast]
        .map(|which| Case { which, ..Case::allreduce(Reduce::Sum, 9000) });
    for case in cases {
        in_threads(9, &[], move |group| {
            if group.rank() == 5 {
                return group.abort("no reason");
            }
            std::thread::sleep(Duration::from_millis(5 * group.rank() as u64));
            let [input, output, _] = case.data::<u8>(group.rank(), group.size());
            assert_blames(case.start(&group, (input, output)).timeout(PROMISE).wait(), ErrorKind::Failed, 5);
        });
    }
}

#[test]
fn a_rank_that_drops_the_group_and_lives_on_is_named() {
    let told = AtomicUsize::new(0);
    in_threads(5, &[], move |group| {
        let worker = group.worker();
        if group.rank() == 2 {
            drop(group);
        } else {
            let error = assert_blames(group.barrier().timeout(PROMISE).wait(), ErrorKind::Lost, 2);
            assert!(error.to_string().contains("left the group before barrier"), "{error}");
            told.fetch_add(1, SeqCst);
        }
        poll_until(worker, || told.load(SeqCst) == 4);
    });
}

#[test]
fn a_deadline_names_whom_it_waited_for_and_fails_the_latecomer_too() {
    in_threads(2, &[], |group| {
        if group.rank() == 1 {
            poll_until(group.worker(), || group.error().is_some());
        }
        let failed = group.allreduce(Reduce::Sum, vec![7_u8; 3]).timeout(Duration::from_millis(20)).wait().unwrap_err();
        assert_eq!(
            (failed.error.kind(), failed.error.ranks(), failed.buffers),
            (ErrorKind::TimedOut, &[1][..], vec![7; 3])
        );
    });
}

#[test]
fn a_slow_rank_is_waited_for_while_others_finish_and_leave() {
    in_threads(4, &[("collective_radix", "2")], |group| {
        let sums = group.allreduce(Reduce::Sum, vec![1_u32]);
        if group.rank() == 3 {
            std::thread::sleep(Duration::from_millis(1100));
        }
        assert_eq!(sums.wait().unwrap(), [4]);
    });
}
