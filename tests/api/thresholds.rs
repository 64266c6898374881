//! What moves a threshold, and that every route carries the sizes next to one.

use std::collections::BTreeSet;

use laneway::{Class, Threshold, Worker};
use laneway_testing::pair::{pattern, settings};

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
]"#;

fn tuned(transport: &str) -> Worker {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, COSTS).unwrap();
    let mut settings = settings(&[("transports", transport)]);
    settings.read_file(&file).unwrap();
    laneway::open_with(settings).unwrap().worker().unwrap()
}

fn tuned_pair(transport: &str) -> Pair {
    Pair::join(tuned(transport), Some(tuned(transport)))
}

fn table(pair: &Pair) -> Vec<Threshold> {
    pair.out().explain(Class::HOST, Class::HOST).unwrap().thresholds
}

#[test]
fn measured_costs_move_the_thresholds() {
    for (transport, first, route) in [("mm", 4001, "rendezvous mm/memory offer"), ("tcp", 501, "eager tcp/lo bulk")] {
        let row = &table(&tuned_pair(transport))[1];
        assert_eq!((row.first, row.route.as_deref()), (first, Some(route)));
    }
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
        let mut pairs = vec![Pair::new(&[("transports", transport)]), tuned_pair(transport)];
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
