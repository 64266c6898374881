//! Two hosts, each a network namespace with a process in it.

use std::time::{Duration, Instant};

use laneway::{Class, Endpoint, Error, Worker};
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, Host, as_root_of_a_namespace};

use crate::rig::*;

const EVERY_DEVICE: Changes = &[("devices", "all"), ("tcp.keepalive", "3s")];
const KEEPALIVE: Duration = Duration::from_secs(3);
const LONG: usize = 128 * MIB;

fn worker_on(host: &Host) -> Worker {
    host.enter();
    worker(EVERY_DEVICE)
}

/// Connects from `near` to a new process on `far`, which lives until it is told to exit.
fn connect<'w>(
    ours: &'w Worker,
    [near, far]: [&Host; 2],
    body: impl FnOnce(&Worker, Endpoint),
) -> (Child, Endpoint<'w>) {
    far.enter();
    let (peer, address) = spawn(EVERY_DEVICE, |worker, line| {
        body(worker, receive_pattern(worker, 0, 8));
        serve_and_hear(worker, line);
    });
    near.enter();
    let endpoint = ours.connect(&address).unwrap();
    send_pattern(endpoint, 0, 8);
    (peer, endpoint)
}

fn dismiss(mut peer: Child) {
    peer.line.say(b"exit");
    peer.join();
}

#[test]
#[ignore = "needs namespaces"]
fn the_one_cable_is_found_among_decoys_and_each_is_explained() {
    as_root_of_a_namespace(|| {
        let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
        for (host, lone) in [(&a, "10.9.0.1/32"), (&b, "10.9.0.2/32")] {
            host.dead_end("docker0", "172.17.0.1/16");
            host.dead_end("dummy0", lone);
            host.dead_end("down0", "10.8.0.1/24");
            host.ip("link set down0 down");
        }
        let (ours, start) = (worker_on(&a), Instant::now());
        let (peer, endpoint) = connect(&ours, [&a, &b], |worker, _| echo(worker));
        assert!(start.elapsed() < Duration::from_secs(1), "connected after {:?}", start.elapsed());
        try_out(&ours, endpoint);

        let explanation = endpoint.explain(Class::HOST, Class::HOST).unwrap();
        assert_eq!(explanation.control_lane, "tcp/eth0");
        for (candidate, reason) in [
            ("tcp/docker0", "172.17.0.1 is also one of this host's"),
            ("tcp/dummy0", "no route to 10.9.0.2"),
            ("tcp/down0", "down"),
            ("tcp/lo", "namespace"),
            ("mm/memory", "namespace"),
        ] {
            let rejection = explanation.rejected.iter().find(|it| it.candidate == candidate);
            assert_says(&rejection.unwrap_or_else(|| panic!("no {candidate} in {explanation:#?}")).reason, &[reason]);
        }
        dismiss(peer);
    });
}

#[test]
#[ignore = "needs namespaces"]
fn link_local_addresses_are_enough_to_connect_and_to_dial() {
    as_root_of_a_namespace(|| {
        let (a, b) = Host::pair("fe80::1/64", "fe80::2/64");
        let ours = worker_on(&a);
        let (peer, endpoint) = connect(&ours, [&a, &b], |worker, endpoint| {
            assert_says(worker.listen("[fe80::2]:7000").unwrap_err(), &["zone", "[fe80::2%eth0]:7000"]);
            let listener = worker.listen("[fe80::2%eth0]:7000").unwrap();
            echo(worker);
            end(listener.ready()).unwrap();
            assert_ne!(listener.wait().unwrap().accept(&[]).unwrap().id(), endpoint.id());
            echo(worker);
        });
        try_out(&ours, endpoint);
        assert_says(ours.dial("[fe80::2]:7000", &[]).unwrap_err(), &["zone", "[fe80::2%eth0]:7000"]);
        try_out(&ours, ours.dial("[fe80::2%eth0]:7000", &[]).unwrap());
        dismiss(peer);
    });
}

fn two_rails() -> (Host, Host) {
    let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
    Host::cable("eth1", [(&a, "10.2.0.1/24"), (&b, "10.2.0.2/24")]);
    (a, b)
}

#[test]
#[ignore = "needs namespaces"]
fn a_long_message_is_striped_over_two_rails() {
    as_root_of_a_namespace(|| {
        let (a, b) = two_rails();
        let ours = worker_on(&a);
        let (peer, endpoint) = connect(&ours, [&a, &b], |worker, endpoint| {
            receive_pattern(worker, 1, LONG);
            send_pattern(endpoint, 2, LONG);
        });
        send_pattern(endpoint, 1, LONG);
        receive_pattern(&ours, 2, LONG);
        assert_says(endpoint.route(LONG as u64).unwrap(), &["tcp/eth0", " + ", "tcp/eth1"]);
        let lanes = endpoint.counters().unwrap().lanes;
        let [first, second] = &lanes[..] else { panic!("{lanes:?}") };
        assert_eq!(first.sent_bytes + second.sent_bytes, LONG as u64 + 8);
        assert_eq!(first.received_bytes + second.received_bytes, LONG as u64);
        assert!(lanes.iter().all(|lane| lane.sent_bytes.min(lane.received_bytes) > LONG as u64 / 8), "{lanes:?}");
        dismiss(peer);
    });
}

/// Takes the rail without the control lane down, at one of its ends, once it has carried a part of a message.
fn lose_the_second_rail(at_the_sender: bool) {
    let (a, b) = two_rails();
    let ours = worker_on(&a);
    let (peer, endpoint) = connect(&ours, [&a, &b], |worker, endpoint| {
        send_pattern(endpoint, 1, LONG);
        echo(worker);
    });
    let receive = endpoint.receive(1, vec![0; LONG]);
    let second_rail = || endpoint.counters().unwrap().lanes.into_iter().nth(1);
    step_until(&[&ours], || second_rail().is_some_and(|lane| lane.received_bytes > 0));
    assert!(!receive.is_done());
    let lost = second_rail().unwrap().lane;
    (if at_the_sender { &b } else { &a }).ip(&format!("link set {} down", lost.trim_start_matches("tcp/")));
    a.enter();

    assert!(end(receive).unwrap().buffer == pattern(1, LONG));
    try_out(&ours, endpoint);
    let route = endpoint.route(LONG as u64).unwrap();
    assert!(!route.contains(&lost), "{route}");
    dismiss(peer);
}

#[test]
#[ignore = "needs namespaces"]
fn a_transfer_finishes_on_one_rail_when_the_other_goes_down_at_the_sender() {
    as_root_of_a_namespace(|| lose_the_second_rail(true));
}

#[test]
#[ignore = "needs namespaces"]
fn a_transfer_finishes_on_one_rail_when_the_other_goes_down_at_the_receiver() {
    as_root_of_a_namespace(|| lose_the_second_rail(false));
}

/// Has `to` drop long packets on a rail, and go on claiming that it takes them.
fn drop_long_packets([from, to]: [&Host; 2], rail: usize) {
    from.ip(&format!("link set eth{rail} gso_max_segs 1"));
    to.ip(&format!("link set eth{rail} mtu 1000; route change 10.{}.0.0/24 dev eth{rail} advmss 1460", rail + 1));
}

/// Receives a long message from a process on `b`, and gives the time from the end of `spoil`.
fn time_with_a_bad_rail([a, b]: [&Host; 2], bad: &str, spoil: impl FnOnce(&Worker, Endpoint)) -> Duration {
    const LENGTH: usize = 32 * MIB;
    let ours = worker_on(a);
    let (peer, endpoint) = connect(&ours, [a, b], |_, endpoint| send_pattern(endpoint, 1, LENGTH));
    let receive = endpoint.receive(1, vec![0; LENGTH]);
    spoil(&ours, endpoint);
    let start = Instant::now();
    let (received, took) = (end(receive).unwrap(), start.elapsed());
    assert!(received.buffer == pattern(1, LENGTH));
    let explanation = endpoint.explain(Class::HOST, Class::HOST).unwrap();
    assert!(explanation.control_lane != bad, "{explanation:#?}");
    dismiss(peer);
    took
}

#[test]
#[ignore = "needs namespaces"]
fn a_rail_that_drops_long_packets_is_never_used() {
    for (rail, is_outbound) in [(0, false), (0, true), (1, false)] {
        as_root_of_a_namespace(|| {
            let (a, b) = two_rails();
            drop_long_packets(if is_outbound { [&a, &b] } else { [&b, &a] }, rail);
            let took = time_with_a_bad_rail([&a, &b], &format!("tcp/eth{rail}"), |_, _| ());
            assert!(took < KEEPALIVE * 2 / 3, "rail {rail}: {took:?}");
        });
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_transfer_goes_round_a_rail_that_starts_to_drop_long_packets() {
    as_root_of_a_namespace(|| {
        let (a, b) = two_rails();
        let took = time_with_a_bad_rail([&a, &b], "tcp/eth1", |ours, endpoint| {
            step_until(&[ours], || endpoint.counters().unwrap().lanes.get(1).is_some_and(|it| it.received_bytes > 0));
            drop_long_packets([&b, &a], 1);
        });
        assert!((Duration::from_secs(1)..KEEPALIVE * 2 / 3).contains(&took), "{took:?}");
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_rail_that_takes_seconds_for_a_piece_is_kept() {
    as_root_of_a_namespace(|| {
        let (a, b) = two_rails();
        let ours = worker_on(&a);
        let (peer, endpoint) = connect(&ours, [&a, &b], |_, endpoint| {
            send_pattern(endpoint, 1, 16 * MIB);
            send_pattern(endpoint, 2, 2 * MIB);
        });
        receive_pattern(&ours, 1, 16 * MIB);
        let second_rail = || endpoint.counters().unwrap().lanes.remove(1);
        let before = second_rail();
        b.run("tc", &format!("qdisc add dev {} root tbf rate 4mbit burst 16k latency 1s", &before.lane[4..]));
        a.enter();
        receive_pattern(&ours, 2, 2 * MIB);
        assert!(second_rail().received_bytes - before.received_bytes > 900_000, "{before:?}, {:?}", second_rail());
        assert_says(endpoint.route(LONG as u64).unwrap(), &["tcp/eth0", " + ", "tcp/eth1"]);
        dismiss(peer);
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_cut_control_lane_fails_every_request_of_a_sleeping_worker_within_the_keepalive() {
    as_root_of_a_namespace(|| {
        let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
        let ours = worker_on(&a);
        let (peer, endpoint) = connect(&ours, [&a, &b], |worker, _| echo(worker));
        try_out(&ours, endpoint);
        b.ip("link set eth0 down");
        let cut = Instant::now();
        a.enter();
        let post = |_| [endpoint.send_synchronous(1, ()), endpoint.receive(1, ()), endpoint.flush()];
        for request in (0..3400).flat_map(post).collect::<Vec<_>>() {
            assert!(matches!(end(request).unwrap_err().error, Error::PeerLost(_)));
        }
        assert!(cut.elapsed() < KEEPALIVE + Duration::from_secs(1), "noticed after {:?}", cut.elapsed());
        dismiss(peer);
    });
}
