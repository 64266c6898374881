//! The ways to see a collective to its end, or not to.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};

use laneway_collectives::{ErrorKind, Reduce};
use tokio::io::unix::AsyncFd;

use crate::rig::*;

const LONG: usize = 1 << 17;

#[test]
fn a_collective_moves_while_its_rank_waits_for_something_else() {
    in_threads(4, &[], |group| {
        let sums = group.allreduce(Reduce::Sum, vec![1_u32; LONG]);
        if group.rank() == 0 {
            group.endpoint(3).unwrap().receive(1, ()).wait().unwrap();
        }
        assert!(sums.wait().unwrap() == [4; LONG]);
        if group.rank() == 3 {
            group.endpoint(0).unwrap().send(1, ()).wait().unwrap();
        }
    });
}

#[test]
fn a_collective_that_is_dropped_or_forgotten_goes_on_for_the_others() {
    in_threads(4, &[], |group| {
        let sums = group.allreduce(Reduce::Sum, vec![1_u32; LONG]);
        match group.rank() {
            0 => drop(sums),
            1 => std::mem::forget(sums),
            2 => drop(pin!(sums).poll(&mut Context::from_waker(Waker::noop()))),
            _ => assert!(sums.wait().unwrap() == [4; LONG]),
        }
        // These would take the place of a buffer that was freed too soon.
        let others = vec![vec![9_u32; LONG]; 4];
        group.barrier().wait().unwrap();
        assert!(others.iter().all(|other| *other == [9; LONG]));
    });
}

#[test]
fn a_callback_runs_in_a_later_progress_even_after_the_group_is_dropped() {
    for size in [1, 3] {
        in_threads(size, &[], move |group| {
            let ((report, reports), worker) = (mpsc::channel(), group.worker());
            group.allreduce(Reduce::Sum, vec![1; LONG]).then(move |_, sums| report.send(sums.unwrap()).unwrap());
            drop(group);
            let mut sums = reports.try_recv();
            assert!(sums.is_err());
            poll_until(worker, || (sums = reports.try_recv(), sums.is_ok()).1);
            assert!(sums.unwrap() == vec![size; LONG]);
        });
    }
}

#[test]
fn closing_a_worker_ends_its_collectives_once_and_tells_the_others() {
    let (report, reports) = mpsc::channel();
    in_threads(2, &[], move |group| {
        if group.rank() == 0 {
            let report = report.clone();
            return group.allreduce(Reduce::Sum, vec![1_u8; LONG]).then(move |_, it| report.send(it).unwrap());
        }
        let peer = group.endpoint(0).unwrap();
        poll_until(group.worker(), || peer.error().is_some());
        let error = group.barrier().timeout(PROMISE).wait().unwrap_err().error;
        assert_eq!(error.ranks(), [0], "{error}");
    });
    let [outcome] = reports.try_iter().collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(outcome.unwrap_err().buffers.len(), LONG);
}

#[test]
fn collectives_are_awaited_with_or_without_a_driver() {
    in_threads(4, &[], |group| {
        let work = async {
            let (sums, barrier) = tokio::join!(group.allreduce(Reduce::Sum, vec![1_i16; LONG]), group.barrier());
            assert!(sums.unwrap() == [4; LONG] && barrier.is_ok());
            if group.rank() == 3 {
                // All others are asleep by then, and have to be woken by the failure.
                tokio::time::sleep(std::time::Duration::from_millis(300)).await;
                return group.abort("enough");
            }
            assert_blames(group.barrier().await, ErrorKind::Failed, 3);
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            if group.rank() == 1 {
                return work.await;
            }
            // SAFETY: the worker keeps its descriptor open for as long as it is borrowed.
            let descriptor = unsafe { AsyncFd::register(group.worker().descriptor().unwrap()) }.unwrap();
            let readable = async || descriptor.readable().await.map(|mut guard| guard.clear_ready());
            tokio::select! {
                () = work => {}
                error = group.worker().drive(readable) => panic!("{error}"),
            }
        });
    });
}

#[test]
fn collectives_under_way_are_bounded() {
    in_threads(2, &[], |group| {
        let barriers: Vec<_> = (0..4096).map(|_| group.barrier()).collect();
        barriers.into_iter().for_each(|barrier| barrier.wait().unwrap());
    });
    in_threads(1, &[], |group| {
        let _barriers: Vec<_> = (0..4096).map(|_| group.barrier()).collect();
        assert!(assert_blames(group.barrier().wait(), ErrorKind::Invalid, 0).to_string().contains("4096"));
    });
}
