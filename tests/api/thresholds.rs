//! What moves a threshold, and that every route carries the sizes next to one.

use std::collections::BTreeSet;
use std::time::Instant;

use laneway::{Class, Threshold, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, pattern, settings};

use crate::rig::{Pair, end};

/// Makes an offer cheaper than mm's frames from just above 4,000 bytes, and tcp's bulk from just above 500.
const COSTS: &str = r#"cost = [
    { plugin = "mm", operation = "frames", latency_ns = 100, overhead_ns = 0, bandwidth_gbs = 1 },
    { plugin = "mm", operation = "offer", latency_ns = 1900, overhead_ns = 0, bandwidth_gbs = 100 },
    { plugin = "mm", operation = "offer", bandwidth_gbs = 2 },
    { plugin = "mm", operation = "offer", device = "elsewhere", latency_ns = 1 },
    { plugin = "mm", operation = "offer", source = "cuda", latency_ns = 1 },
    { plugin = "tcp", operation = "frames", device = "l*", latency_ns = 1000, overhead_ns = 0, bandwidth_gbs = 1 },
    { plugin = "tcp", operation = "bulk", latency_ns = 1250, overhead_ns = 0, bandwidth_gbs = 2 },
    { plugin = "tcp", operation = "frames", eager_limit = "20k" },
    { plugin = "tcp", operation = "bulk", eager_limit = "20k" },
]"#;

fn tuned(transport: &str, threshold: &str) -> Worker {
    with_costs(COSTS, transport, threshold)
}

fn with_costs(costs: &str, transport: &str, threshold: &str) -> Worker {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, costs).unwrap();
    let mut settings = settings(&[("transports", transport), ("rendezvous_threshold", threshold)]);
    settings.read_file(&file).unwrap();
    laneway::open_with(settings).unwrap().worker().unwrap()
}

fn tuned_pair(transport: &str, threshold: &str) -> Pair {
    Pair::join(tuned(transport, threshold), Some(tuned(transport, threshold)))
}

fn table(pair: &Pair) -> Vec<Threshold> {
    pair.out().explain(Class::HOST, Class::HOST).unwrap().thresholds
}

#[test]
fn measured_costs_move_the_thresholds() {
    for (transport, first, route) in [("mm", 4001, "rendezvous mm/memory offer"), ("tcp", 501, "eager tcp/lo bulk")] {
        let row = &table(&tuned_pair(transport, "auto"))[1];
        assert_eq!((row.first, row.route.as_deref()), (first, Some(route)));
    }
}

#[test]
fn a_measured_eager_limit_holds_unless_a_threshold_is_set() {
    let row = &table(&tuned_pair("tcp", "auto"))[2];
    assert_eq!((row.first, row.route.as_deref()), (20 * 1024 + 1, Some("rendezvous tcp/lo bulk")));
    assert_eq!(tuned_pair("tcp", "100k").out().route(99 << 10).unwrap(), "eager tcp/lo bulk");
}

#[test]
fn within_a_host_long_messages_go_by_rendezvous() {
    let pair = Pair::new(&[("transports", "tcp")]);
    let routes = [384 << 10, (384 << 10) + 1].map(|size| pair.out().route(size).unwrap());
    assert_eq!(routes, ["eager tcp/lo bulk", "rendezvous tcp/lo bulk"]);
}

#[test]
fn peers_on_one_host_can_have_a_threshold_of_their_own() {
    let pair =
        Pair::new(&[("transports", "mm"), ("rendezvous_threshold", "9000"), ("local_rendezvous_threshold", "100")]);
    assert!(
        pair.out().route(99).unwrap().starts_with("eager") && pair.out().route(100).unwrap().starts_with("rendezvous")
    );
}

#[test]
fn every_route_carries_the_sizes_round_each_automatic_threshold() {
    for (transport, operations) in [("mm", ["frames", "offer"]), ("tcp", ["frames", "bulk"])] {
        let mut pairs = vec![Pair::new(&[("transports", transport)]), tuned_pair(transport, "auto")];
        let firsts = pairs.iter().flat_map(table).map(|row| row.first as usize).filter(|&first| first > 0);
        let sizes: BTreeSet<_> = firsts.flat_map(|first| first - 1..=first + 1).collect();
        for (route, threshold) in operations.into_iter().flat_map(|route| [(route, "0"), (route, "inf")]) {
            pairs.push(Pair::new(&[("transports", transport), ("route", route), ("rendezvous_threshold", threshold)]));
        }
        let mut taken = BTreeSet::new();
        for (pair, &size) in pairs.iter().flat_map(|pair| sizes.iter().map(move |size| (pair, size))) {
            let (payload, route) = (pattern(size as u64, size), pair.out().route(size as u64).unwrap());
            let (sent, received) = (pair.out().send(1, payload.clone()), pair.back().receive(1, vec![0; size]));
            assert!(end!(pair, received).unwrap().buffer == payload, "{size} bytes by {route}");
            end!(pair, sent).unwrap();
            taken.insert(route);
        }
        let routes = pairs[0].out().explain(Class::HOST, Class::HOST).unwrap().routes;
        assert_eq!(taken, routes.into_iter().filter_map(|it| it.route).collect());
    }
}

#[test]
fn stored_costs_that_are_far_off_are_only_a_first_guess() {
    // As `laneway tune` found them on a busy host.
    const BUSY: &str = r#"cost = [
        { plugin = "mm", operation = "frames", latency_ns = 0, overhead_ns = 100, bandwidth_gbs = 0.9382, eager_limit = "inf" },
        { plugin = "mm", operation = "offer", latency_ns = 192070, overhead_ns = 12185, bandwidth_gbs = 1.019 },
    ]"#;
    const SIZE: usize = 100_000;
    let pair = Pair::join(with_costs(BUSY, "mm,tcp", "auto"), Some(with_costs(BUSY, "mm,tcp", "auto")));
    assert_eq!(pair.out().route(SIZE as u64).unwrap(), "rendezvous tcp/lo bulk");
    let (mut payload, mut buffer) = (pattern(1, SIZE), vec![0; SIZE]);
    let tried = || pair.out().explain(Class::HOST, Class::HOST).unwrap().measured.into_iter().map(|it| it.route);
    let start = Instant::now();
    while !tried().eq(["rendezvous tcp/lo bulk", "rendezvous mm/memory offer"]) {
        assert!(start.elapsed() < DEADLINE, "only {:?} were timed", tried().collect::<Vec<_>>());
        for _ in 0..256 {
            let (sent, received) = (pair.out().send(1, payload), pair.back().receive(1, buffer));
            (payload, buffer) = (end!(pair, sent).unwrap().buffer, end!(pair, received).unwrap().buffer);
            assert!(buffer == payload);
        }
    }
    let lanes = pair.out().counters().unwrap().lanes;
    assert!(lanes.len() == 2 && lanes.iter().all(|lane| lane.sent_bytes >= 16 * SIZE as u64), "{lanes:?}");
}

#[test]
fn a_receiver_takes_a_thousand_long_messages_from_a_sender_that_computes() {
    let pair = Pair::new(&[("transports", "mm")]);
    let payload = pattern(1, 30_000);
    let (sent, received) = (pair.out().send(0, payload.clone()), pair.back().receive(0, vec![0; 30_000]));
    assert!(end!(pair, received).is_ok() && end!(pair, sent).is_ok());
    let sends: Vec<_> = (0..1000).map(|tag| pair.out().send(tag, payload.clone())).collect();
    for tag in (0..1000).rev() {
        let received = finish!([pair.receiver()], pair.back().receive(tag, vec![0; 30_000]));
        assert!(received.unwrap().buffer == payload);
    }
    sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
}
