//! Connecting by address.

use laneway::{Access, Address, Class, Error};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, worker};

use crate::rig::*;

#[test]
fn sends_made_while_connecting_arrive_in_order() {
    for way in BETWEEN_TWO {
        let (a, b) = strangers(way);
        let out = a.connect(&b.address()).unwrap();
        assert_matches!(out.route(8), Err(Error::Invalid(_)));
        let lengths = [8, LARGE, 0, 40_000].repeat(5);
        let sends: Vec<_> = lengths.iter().map(|&length| out.send(1, pattern(3, length))).collect();
        for length in lengths {
            assert_same(&bytes(finish!([&a, &b], b.receive(1, vec![0; LARGE]))), &pattern(3, length));
        }
        sends.into_iter().for_each(|send| drop(finish!([&a, &b], send).unwrap()));
    }
}

#[test]
fn two_sides_that_connect_at_once_share_one_endpoint() {
    let mut random = fastrand::Rng::with_seed(2);
    for way in [MM, TCP, MM_AND_TCP, &[]] {
        for head_start in 0..24 {
            let (a, b) = strangers(way);
            let mut shuffle = |steps| (0..steps).for_each(|_| _ = [&a, &b][random.usize(..2)].progress());
            let out = a.connect(&b.address()).unwrap();
            let first = out.send(1, "from a");
            shuffle(head_start / 2);
            let back = b.connect(&a.address()).unwrap();
            let second = back.send(1, "from b");
            shuffle(20);
            assert_eq!(finish!([&a, &b], b.receive(1, vec![0; 6])).unwrap().source, back.id());
            assert_eq!(finish!([&a, &b], a.receive(1, vec![0; 6])).unwrap().source, out.id());
            finish!([&a, &b], first).and(finish!([&a, &b], second)).unwrap();
            assert_eq!(a.connect(&b.address()).unwrap().id(), out.id());
            assert_carries([&a, &b], out);
            assert_carries([&b, &a], back);
        }
    }
}

#[test]
fn many_workers_connect_all_to_all() {
    for way in [MM, TCP, &[]] {
        let context = worker(way).context().clone();
        let owned: Vec<_> = (0..8).map(|_| context.worker().unwrap()).collect();
        let workers: Vec<_> = owned.iter().collect();
        let mut receives = Vec::new();
        for (from, worker) in (0..).zip(&workers) {
            for (to, peer) in (0..).zip(&workers) {
                let endpoint = worker.connect(&peer.address()).unwrap();
                endpoint.send(from, vec![from as u8; 80_000]).detach();
                receives.push((to, endpoint.receive(to, vec![0; 80_000])));
            }
        }
        for (peer, receive) in receives {
            assert_same(&bytes(finish!(workers, receive)), &vec![peer as u8; 80_000]);
        }
    }
}

#[test]
fn the_fastest_transport_that_both_sides_have_is_chosen() {
    let lane = |pair: Pair| pair.out().explain(Class::HOST, Class::HOST).unwrap().control_lane;
    assert!(lane(Pair::join(worker(&[]), None)).starts_with("self/"));
    assert!(lane(Pair::new(&[])).starts_with("mm/"));
    assert!(lane(Pair::join(worker(&[]), Some(worker(TCP)))).starts_with("tcp/"));
    assert!(lane(Pair::join(worker(TCP), Some(worker(&[])))).starts_with("tcp/"));
}

#[test]
fn peers_with_different_settings_understand_each_other() {
    let ways: [Changes; 6] = [
        &[],
        &[("mm.cross_memory", "off")],
        &[("rendezvous_threshold", "0")],
        &[("rendezvous_threshold", "inf")],
        &[("route", "tcp/bulk")],
        &[("unexpected_limit", "64k")],
    ];
    for (ours, theirs) in ways.into_iter().flat_map(|ours| ways.map(|theirs| (ours, theirs))) {
        println!("from {ours:?} to {theirs:?}");
        Pair::join(worker(ours), Some(worker(theirs))).assert_works();
    }
}

#[test]
fn with_no_transport_in_common_the_error_names_each() {
    let (a, b) = (worker(MM), worker(TCP));
    let why = a.connect(&b.address()).map_or_else(|why| why, |out| error(finish!([&a, &b], out.send(1, ()))));
    assert_matches!(why, Error::Unreachable(text) if text.contains("mm") && text.contains("tcp"));
}

#[test]
fn operations_queued_for_a_worker_that_has_gone_fail() {
    for way in [MM, TCP, &[]] {
        let (a, b) = strangers(way);
        let address = b.address();
        drop(b);
        match a.connect(&address) {
            Err(why) => assert_matches!(why, Error::Unreachable(_)),
            Ok(out) => {
                let (send, receive, flush) = (out.send(1, "lost"), out.receive(1, ()), out.flush());
                for why in [error(finish!([&a], send)), error(finish!([&a], receive)), error(finish!([&a], flush))] {
                    assert_matches!(why, Error::Unreachable(_));
                }
                assert_matches!(out.error(), Some(Error::Unreachable(_)));
            }
        }
    }
}

#[test]
fn an_endpoint_id_of_another_worker_reaches_nobody() {
    let (pair, other) = (Pair::new(MM), Pair::new(MM));
    assert!(end!(other, other.sender.endpoint(pair.out().id()).send(1, "astray")).is_err());
}

#[test]
fn an_address_travels_as_bytes_or_text() {
    let address = worker(&[]).address();
    assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
    assert_eq!(Address::from_bytes(&[address.to_bytes(), vec![0; 9]].concat()).unwrap(), address);
    assert_eq!(format!(" {address}\n").parse::<Address>().unwrap(), address);
    for text in ["", "0", "zz", "é", "4c5761"] {
        assert_matches!(text.parse::<Address>(), Err(Error::Malformed(_)));
    }
}

fn assert_damage_is_named(valid: &[u8], read: impl Fn(&[u8]) -> Option<Error>) {
    for length in 0..valid.len() {
        assert_matches!(read(&valid[..length]), Some(Error::Malformed(text)) if text.contains("cut short"));
    }
    for bit in 0..valid.len() * 8 {
        let mut flipped = valid.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_matches!(read(&flipped), Some(Error::Malformed(_)));
    }
    let mut future = valid.to_vec();
    future[3] = 77;
    assert_matches!(read(&future), Some(Error::Malformed(text)) if text.contains("version 77") && text.contains(&format!("version {}", valid[3])));
}

#[test]
fn a_damaged_or_future_address_or_key_is_named_as_such() {
    let worker = worker(&[]);
    let region = worker.context().allocate(64, Access::ALL).unwrap();
    assert_damage_is_named(&worker.address().to_bytes(), |bytes| Address::from_bytes(bytes).err());
    assert_damage_is_named(&region.key(), |bytes| worker.context().open_remote(bytes).err());
    assert_matches!(Address::from_bytes(&region.key()), Err(Error::Malformed(_)));
}

#[test]
fn counters_add_up_by_endpoint_and_by_lane() {
    for pair in pairs(BETWEEN_TWO) {
        for length in [0, 10, 50_000, LARGE] {
            let send = pair.out().send(1, vec![0; length]);
            end!(pair, pair.receiver().receive(1, vec![0; length])).and(end!(pair, send)).unwrap();
        }
        let total = 50_010 + LARGE as u64;
        let (out, back) = (pair.out().counters().unwrap(), pair.back().counters().unwrap());
        assert_eq!((out.sent_messages, out.sent_bytes, out.received_messages, out.received_bytes), (4, total, 0, 0));
        assert_eq!((back.received_messages, back.received_bytes, back.sent_messages), (4, total, 0));
        assert_eq!(out.lanes.iter().map(|lane| lane.sent_bytes).sum::<u64>(), total);
        assert_eq!(back.lanes.iter().map(|lane| lane.received_bytes).sum::<u64>(), total);
        assert_eq!(out.lanes[0].lane, pair.out().explain(Class::HOST, Class::HOST).unwrap().control_lane);
    }
}
