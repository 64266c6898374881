//! Routes that follow what they cost, on a clock that moves by the bytes which each operation has carried.

use std::collections::VecDeque;
use std::time::Duration;

use laneway::{Class, Request};
use laneway_core::simulation::Simulation;
use laneway_sim::{Call, Spec};
use laneway_testing::pair::pattern;

use crate::rig::{Changes, Rig, with_rig};

const SIZE: usize = 32 << 10;
const EAGER: &str = "eager sim/sim0 frames";
const OFFER: &str = "rendezvous sim/sim0 offer";
/// Nanoseconds a byte, by frames and by offers.
const FRAMES_WIN: [u64; 2] = [1, 4];
const OFFERS_WIN: [u64; 2] = [4, 1];

const PREFER_EAGER: Changes = &[("prefer_eager", "64k")];

fn with_clock(changes: Changes, test: impl FnOnce(&Rig, &Simulation)) {
    // Reading the simulated clock takes microseconds, so the plugin claims to be as slow.
    let mut spec = Spec { max_delay: 1, short_reserves: false, ..Spec::offer() };
    for (claim, bandwidth) in spec.transport[0].capabilities.iter_mut().zip([0.5, 1.0]) {
        claim.bandwidth_gbs = bandwidth;
    }
    let clock = Simulation::start(1);
    with_rig(spec, changes, |rig| {
        rig.connected();
        test(rig, &clock)
    });
}

/// Sends messages with one tag, and requires that they arrive in order. Returns the part that went by offers.
fn stream(rig: &Rig, clock: &Simulation, (count, size, window): (usize, usize, usize), costs: [u64; 2]) -> f64 {
    let (endpoint, mut under_way, mut offered) = (rig.connect(0), VecDeque::new(), 0);
    let numbered = |number: usize| [&number.to_le_bytes()[..], &[7].repeat(size - 8)].concat();
    for number in 0..count + window {
        if number >= window {
            let (number, send, receive): (usize, Request<Vec<u8>>, Request<Vec<u8>>) = under_way.pop_front().unwrap();
            rig.until(|| {
                let [framed, fetched] = [Call::Frame, Call::Fetch].map(|call| rig.world.bytes(call));
                rig.world.clear_tallies();
                offered += fetched;
                clock.advance(Duration::from_nanos(framed * costs[0] + fetched * costs[1]));
                send.is_done() && receive.is_done()
            });
            send.wait().unwrap();
            assert!(receive.wait().unwrap().buffer == numbered(number), "message {number} is out of order");
        }
        if number < count {
            let receive = rig.workers[1].receive(0, vec![0; size]);
            under_way.push_back((number, endpoint.send(0, numbered(number)), receive));
        }
    }
    offered as f64 / (count * size) as f64
}

#[test]
fn routes_settle_on_the_faster_and_a_change_in_mid_stream_keeps_order() {
    for window in [1, 32] {
        with_clock(&[], |rig, clock| {
            assert_eq!(rig.connect(0).route(SIZE as u64).unwrap(), OFFER);
            for (costs, route, part) in [(FRAMES_WIN, EAGER, 0.0), (OFFERS_WIN, OFFER, 1.0)] {
                // Once the costs have changed, the other route is the faster and this one slower than it was.
                stream(rig, clock, (3000, SIZE, window), costs);
                assert_eq!(rig.connect(0).route(SIZE as u64).unwrap(), route, "a window of {window}");
                let offered = stream(rig, clock, (3000, SIZE, window), costs);
                assert!((offered - part).abs() < 0.04, "a window of {window}: {offered} by offers");
            }
        });
    }
}

#[test]
fn what_was_measured_is_explained_and_moves_no_other_size() {
    with_clock(&[], |rig, clock| {
        stream(rig, clock, (1000, SIZE, 1), FRAMES_WIN);
        let measured = rig.connect(0).explain(Class::HOST, Class::HOST).unwrap().measured;
        let [offer, eager] = &measured[..] else { panic!("{measured:?}") };
        assert_eq!([offer, eager].map(|it| (&*it.route, it.is_chosen)), [(OFFER, false), (EAGER, true)]);
        assert_eq!((eager.first, eager.size, eager.last), (32 << 10, SIZE as u64, (64 << 10) - 1));
        // The rest is for reading the clock.
        assert_eq!([eager, offer].map(|it| it.measured_ns as u64 / SIZE as u64), FRAMES_WIN, "{measured:?}");
        assert!(offer.claimed_ns < eager.claimed_ns, "{measured:?}");
        assert_eq!(rig.connect(0).route(64 << 10).unwrap(), OFFER);
    });
}

#[test]
fn a_setting_is_never_overruled() {
    for changes in [("route", "offer"), ("rendezvous_threshold", "1k")] {
        with_clock(&[changes], |rig, clock| assert_eq!(stream(rig, clock, (1000, SIZE, 1), FRAMES_WIN), 1.0));
    }
}

#[test]
fn a_receiver_follows_its_senders_choice_between_rendezvous_routes() {
    // The longest eager payload is then 16 KiB.
    with_clock(&[("unexpected_limit", "4M")], |rig, clock| {
        stream(rig, clock, (9500, SIZE, 1), FRAMES_WIN);
        assert_eq!(rig.connect(0).route(SIZE as u64).unwrap(), "rendezvous sim/sim0 frames");
        assert_eq!(stream(rig, clock, (100, SIZE, 1), FRAMES_WIN), 0.0);
    });
}

#[test]
fn a_preference_for_eager_stands_on_a_tie_and_gives_way_to_a_faster_route() {
    with_clock(PREFER_EAGER, |rig, clock| {
        assert_eq!([(64 << 10) - 1, 64 << 10].map(|size| rig.connect(0).route(size).unwrap()), [EAGER, OFFER]);
        // The tie's costs are high enough to hide those of reading the clock.
        for (costs, route) in [([40, 40], EAGER), (OFFERS_WIN, OFFER)] {
            stream(rig, clock, (3000, SIZE, 1), costs);
            let measured = rig.connect(0).explain(Class::HOST, Class::HOST).unwrap().measured;
            assert_eq!((measured.len(), &*rig.connect(0).route(SIZE as u64).unwrap()), (2, route), "{measured:?}");
        }
    });
}

#[test]
fn a_preference_for_eager_holds_only_for_the_start_of_an_unanswered_burst() {
    with_clock(PREFER_EAGER, |rig, _| {
        for _ in 0..2 {
            let sends: Vec<_> = (0..10).map(|_| rig.connect(0).send(0, pattern(1, SIZE))).collect();
            rig.step(1000);
            assert_eq!(sends.iter().filter(|send| send.is_done()).count(), 4);
            for send in sends {
                let receive = rig.workers[1].receive(0, vec![0; SIZE]);
                rig.until(|| send.is_done() && receive.is_done());
                assert!(receive.wait().unwrap().buffer == send.wait().unwrap().buffer);
            }
            rig.connect(1).send(1, ()).detach();
            let answer = rig.workers[0].receive(1, ());
            rig.until(|| answer.is_done());
        }
    });
}

#[test]
fn a_sender_does_not_run_far_ahead_of_its_receiver_by_a_measured_or_a_preferred_route() {
    [&[], PREFER_EAGER].into_iter().for_each(does_not_run_far_ahead);
}

fn does_not_run_far_ahead(changes: Changes) {
    with_clock(changes, |rig, clock| {
        stream(rig, clock, (1000, SIZE, 1), FRAMES_WIN);
        let payload = pattern(1, SIZE);
        let sends: Vec<_> = (0..1000).map(|_| rig.connect(0).send(0, payload.clone())).collect();
        rig.step(10_000);
        let held = sends.iter().filter(|send| send.is_done()).count() * SIZE;
        assert!((4 << 20..=13 << 20).contains(&held), "{held} bytes are held");
        for send in sends {
            let receive = rig.workers[1].receive(0, vec![0; SIZE]);
            rig.until(|| send.is_done() && receive.is_done());
            assert!(send.wait().is_ok() && receive.wait().unwrap().buffer == payload);
        }
        stream(rig, clock, (3000, SIZE, 1), FRAMES_WIN);
        assert!(stream(rig, clock, (1000, SIZE, 1), FRAMES_WIN) < 0.05);
    });
}
