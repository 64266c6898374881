//! What a peer can make a worker hold, and what its sender is told.

use std::time::Duration;

use laneway::{Access, Error, Selector};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::log::take_warnings;

use crate::rig::*;

const MIB: usize = 1 << 20;

#[test]
fn headers_count_against_the_cap_and_their_sender_says_once_that_it_is_held_up() {
    const COUNT: usize = 100;
    for transport in ["mm", "tcp"] {
        take_warnings();
        let changes = [("transports", transport), ("unexpected_limit", "16MiB")];
        let pair = Pair::new(&changes);
        let sends: Vec<_> = (0..COUNT).map(|at| pair.out().send_active(9, &vec![at as u8; MIB], ())).collect();
        pair.until(|| pair.back().counters().unwrap().received_messages >= 20);
        pair.settle();
        let held = pair.back().counters().unwrap().received_messages;
        assert!(held <= 16 + 10 + 1, "{held} headers of 1 MiB are held");
        assert_matches!(take_warnings()[..], [warning] if warning.contains("unexpected_limit"));

        // Another peer is not locked out.
        let other = worker(&changes);
        assert_carries([&other, pair.receiver()], other.connect(&pair.receiver().address()).unwrap());

        let inbox = pair.inbox(9);
        for at in 0..COUNT {
            let message = pair.find(|| inbox.try_recv().ok());
            assert_same(message.resume(pair.receiver()).unwrap().header(), &vec![at as u8; MIB]);
        }
        sends.into_iter().for_each(|send| _ = end!(pair, send).unwrap());
    }
}

#[test]
fn rendezvous_headers_stop_at_the_reserve_and_go_on_as_they_are_received() {
    const COUNT: u64 = 80_000;
    let pair = Pair::new(&[("transports", "mm"), ("unexpected_limit", "0")]);
    (0..COUNT).for_each(|tag| pair.out().send(tag, "x").detach());
    pair.find(|| pair.receiver().probe(60_000));
    pair.settle();
    assert_eq!(pair.receiver().probe(70_000), None);
    for tag in 0..COUNT {
        assert_eq!(pair.find(|| pair.receiver().claim(Selector::ANY)).tag(), tag);
    }
}

#[test]
fn a_target_is_asked_for_no_more_than_a_window_even_by_gets_that_time_out() {
    const LISTS: usize = 40;
    let pair = Pair::new(TCP);
    let (region, remote) = pair.region(Backing::Registered, 2 << 16, Access::ALL);
    region.write(0, &pattern(1, 2 << 16)).unwrap();
    // Each takes 1 MiB of the window's 8.
    let ranges: Vec<_> = (0..1 << 16).map(|at| 2 * at..2 * at + 1).collect();
    for _ in 0..LISTS {
        let get = pair.out().get_list(&remote, &ranges, vec![0; 1 << 16]).timeout(Duration::from_millis(1));
        assert_eq!(error(finish!([&pair.sender], get)), Error::TimedOut);
    }
    assert!(pair.out().counters().unwrap().sent_messages <= 9);
    let gets: Vec<_> = (0..LISTS).map(|_| pair.out().get_list(&remote, &ranges, vec![0; 1 << 16])).collect();
    let expected: Vec<_> = pattern(1, 2 << 16).into_iter().step_by(2).collect();
    gets.into_iter().for_each(|get| assert_same(&bytes(end!(pair, get)), &expected));
}

#[test]
fn reads_that_time_out_while_the_writer_computes_lose_nothing() {
    const LENGTH: usize = 16 * MIB;
    for pair in pairs(BETWEEN_TWO) {
        let write = pair.out().write(pattern(1, LENGTH));
        let mut read = bytes(end!(pair, pair.back().read_exact(vec![0; MIB])));
        let mut buffer = vec![0; MIB];
        for _ in 0..3000 {
            let request = pair.back().read(buffer);
            request.cancel();
            buffer = finish!([pair.receiver()], request).unwrap_err().buffer;
        }
        read.extend(bytes(end!(pair, pair.back().read_exact(vec![0; LENGTH - MIB]))));
        assert_same(&read, &pattern(1, LENGTH));
        end!(pair, write).unwrap();
    }
}

#[test]
fn a_retired_groups_messages_are_dropped_and_no_others() {
    let pair = Pair::new(TCP);
    let send = |group, tag| {
        end!(pair, pair.out().send_in_group(group, tag, "short")).unwrap();
        let long = pair.out().send_in_group(group, tag, vec![1; LARGE]);
        end!(pair, pair.out().flush()).unwrap();
        long
    };
    let (before, other) = (send(1, 10), send(2, 20));
    pair.receiver().retire_group(1);
    for long in [before, send(1, 11)] {
        assert_eq!(error(end!(pair, long)), Error::CancelledByPeer);
    }
    assert!(!pair.back().receive_library(10, ()).is_done() && !pair.back().receive_library(11, ()).is_done());
    assert_eq!(bytes(end!(pair, pair.back().receive_library(20, vec![0; 9]))), b"short");
    assert_eq!(bytes(end!(pair, pair.back().receive_library(20, vec![0; LARGE]))).len(), LARGE);
    step_until(&pair.workers(), || other.is_done());
}
