//! Collectives through the memory that ranks on one host share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use laneway_collectives::{ErrorKind, Group, Member, Reduce};
use laneway_sandbox::{Child, alone};
use laneway_testing::pair::worker;

use crate::reference::Case;
use crate::rig::*;

const FIXED: [(&str, &str); 2] = [("collective_radix", "2"), ("collective_piece", "2k")];
const RING: Changes = &[("collective_algorithm", "ring"), FIXED[0], FIXED[1]];
const SHARED: Changes = &[("collective_algorithm", "shared"), FIXED[0], FIXED[1]];

/// The algorithm, and the bits of a sum that depends on the order of its operands.
fn rounded_sum(group: &Group, count: usize) -> (String, Vec<u32>) {
    let mut random = fastrand::Rng::with_seed(group.rank() as u64);
    let sums = group.allreduce(Reduce::Sum, (0..count).map(|_| random.f32() * 1e3 - 500.0).collect::<Vec<_>>());
    (sums.algorithm().unwrap(), sums.wait().unwrap().into_iter().map(f32::to_bits).collect())
}

#[test]
fn collectives_that_follow_closely_never_overwrite_what_a_slow_rank_reads() {
    alone(|| {
        for size in [2, 3, 5, 9] {
            let ranks = in_processes(size, &[("collective_piece", "4k")], |group, _| {
                let [mut counts, mut timing] = [99, group.rank() as u64].map(fastrand::Rng::with_seed);
                let mut under_way = Vec::new();
                for seed in 0..60 {
                    let count = counts.usize(..[2, 9, 300, 3000][seed as usize % 4]);
                    let cases: Vec<_> = Case::all(count, 0).collect();
                    let case = Case { seed, is_in_place: timing.bool(), ..cases[counts.usize(..cases.len())] };
                    under_way.push(case.launch::<u64>(&group));
                    match timing.u8(..8) {
                        0 => std::thread::sleep(Duration::from_millis(2)),
                        1 => under_way.drain(..).rev().for_each(|check| check()),
                        2..5 => under_way.drain(..).for_each(|check| check()),
                        _ => {}
                    }
                }
                under_way.into_iter().for_each(|check| check());
            });
            ranks.into_iter().for_each(Child::join);
        }
    });
}

#[test]
fn long_blocks_take_many_turns_whether_ranks_meet_by_flags_or_by_messages() {
    for (size, count) in [(3, 40_001), (17, 2001)] {
        in_threads(size, &[("collective_algorithm", "shared")], move |group| {
            for case in Case::all(count, group.rank()).step_by(2) {
                let [input, output, expected] = Case { is_in_place: false, ..case }.data::<u64>(group.rank(), size);
                let collective = case.start(&group, (input, output));
                assert!(collective.algorithm().unwrap().starts_with("shared"), "{case:?}");
                assert!(collective.wait().unwrap().1 == expected, "{case:?}");
            }
        });
    }
}

#[test]
fn a_group_among_members_works_at_once_and_takes_shared_memory_when_it_is_tuned() {
    let members: [OnceLock<Vec<u8>>; 3] = Default::default();
    threads(3, move |rank| {
        let worker = worker(&[]);
        members[rank].set([Member::of(&worker).to_bytes(), vec![0; 9]].concat()).unwrap();
        let members = members.each_ref().map(|bytes| Member::from_bytes(bytes.wait()).unwrap());
        let group = Group::among(&worker, 7, rank, &members.each_ref()).unwrap();
        let sum = || {
            let sums = group.allreduce(Reduce::Sum, vec![rank]);
            poll_until(&worker, || sums.progress());
            (sums.algorithm().unwrap(), sums.wait().unwrap()[0])
        };
        assert!(matches!(sum(), (algorithm, 3) if algorithm.starts_with("knomial")));
        // Tuning again keeps the segment.
        for _ in 0..2 {
            let (mut tuning, mut context) = (std::pin::pin!(group.tune()), Context::from_waker(Waker::noop()));
            poll_until(&worker, || tuning.as_mut().poll(&mut context).map(Result::unwrap).is_ready());
            assert_eq!(sum(), ("shared, whole".into(), 3));
        }
        assert_eq!(Group::among(&worker, 8, 3, &members.each_ref()).unwrap_err().kind(), ErrorKind::Invalid);
        assert!(Member::from_bytes(&members[0].to_bytes()[..20]).is_err());
    });
}

#[test]
fn the_ring_gives_the_same_bits_on_the_segment_as_by_messages() {
    let [ring, shared] = [RING, SHARED].map(|changes| in_threads(5, changes, |group| rounded_sum(&group, 7001)));
    assert_eq!([&ring[0].0, &shared[0].0], ["ring", "shared, ring"]);
    assert!(ring.iter().chain(&shared).all(|(_, bits)| *bits == ring[0].1));
}

#[test]
fn pieces_that_do_not_fit_the_segment_go_by_messages() {
    let changes = &[("collective_algorithm", "shared"), FIXED[0], ("collective_piece", "1M")];
    let results = in_threads(2, changes, |group| [1 << 16, (1 << 16) + 1].map(|count| rounded_sum(&group, count)));
    assert_eq!(results[0].each_ref().map(|(algorithm, _)| algorithm), ["shared, ring", "ring"]);
    assert!(results[0] == results[1] && results[0][1].1.starts_with(&results[0][0].1));
}

#[test]
fn if_one_rank_cannot_map_the_segment_none_uses_it() {
    for odd in [0, 2] {
        let address = OnceLock::new();
        let results = threads(3, move |rank| {
            let worker = worker(if rank == odd { &[("transports", "tcp")] } else { &[] });
            rounded_sum(&meet(&worker, rank, 3, shared(&address)).unwrap(), 2)
        });
        assert!(results[0].0.starts_with("knomial") && results.iter().all(|it| *it == results[0]), "{results:?}");
    }
}

#[test]
fn a_rank_that_computes_after_starting_holds_up_nobody_and_wakes_those_asleep() {
    let ended = AtomicUsize::new(0);
    in_threads(3, &[], move |group| {
        if group.rank() > 0 {
            assert_eq!(group.allreduce(Reduce::Sum, vec![1]).wait().unwrap(), [3]);
            ended.fetch_add(1, SeqCst);
            return;
        }
        // The others ask to be woken by then. Being neighbours, they are connected.
        std::thread::sleep(Duration::from_millis(50));
        let sums = group.allreduce(Reduce::Sum, vec![1]);
        while ended.load(SeqCst) < 2 {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(sums.wait().unwrap(), [3]);
    });
}

#[test]
fn a_collective_of_many_turns_moves_while_its_rank_waits_for_something_else() {
    in_threads(2, &[("collective_algorithm", "shared"), ("collective_piece", "1k")], |group| {
        let (peer, start) = (group.endpoint(1 - group.rank()).unwrap(), Instant::now());
        for _ in 0..100 {
            if group.rank() == 0 {
                let broadcast = group.broadcast(0, vec![7_u8; 4096]);
                peer.send(1, "started").wait().unwrap();
                peer.receive(2, vec![]).wait().unwrap();
                broadcast.wait().unwrap();
            } else {
                peer.receive(1, vec![0; 7]).wait().unwrap();
                assert_eq!(group.broadcast(0, vec![0_u8; 4096]).wait().unwrap(), [7; 4096]);
                peer.send(2, "").wait().unwrap();
            }
        }
        // If each had stalled until the group's next tick, they would have taken ten seconds.
        assert!(start.elapsed() < Duration::from_secs(8));
    });
}

#[test]
fn collectives_that_wait_for_the_segment_fail_with_the_one_that_has_it() {
    in_threads(2, &[], |group| {
        if group.rank() == 1 {
            return poll_until(group.worker(), || group.error().is_some());
        }
        let (report, reports) = std::sync::mpsc::channel();
        let first = group.barrier();
        group.allreduce(Reduce::Sum, vec![1_u8]).then(move |_, outcome| report.send(outcome).unwrap());
        let error = group.barrier().timeout(Duration::from_millis(20)).wait().unwrap_err().error;
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimedOut, &[1][..]));
        assert_eq!(first.wait().unwrap_err().error, error);
        assert_eq!(reports.try_recv().unwrap().unwrap_err().error, error);
    });
}
