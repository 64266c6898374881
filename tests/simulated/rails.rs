//! Several rails: sharing a transfer, and losing one.

use std::time::Duration;

use laneway::{Class, Error, Worker};
use laneway_core::simulation::Simulation;
use laneway_plugin_api::{Code, DeviceFlags, Operation};
use laneway_sim::{Call, Fault, Spec};

use crate::log::take_warnings;
use crate::rig::{Rig, with_rig};
use crate::transfer::{By, DEVICE, HOST};

const LENGTH: usize = 3_000_000;

/// Two rails of which `sim0` is the control lane, and which cut a long transfer into many pieces.
fn two_rails(spec: Spec) -> Spec {
    let mut spec = spec.with_rails(2);
    spec.transport[1].capabilities.iter_mut().for_each(|claim| claim.latency_ns *= 2.0);
    spec.transport.iter_mut().flat_map(|rail| &mut rail.capabilities[1..]).for_each(|claim| claim.piece_size = 65_536);
    spec
}

fn each_kind_of_rail(mut test: impl FnMut(Spec, &str, Call)) {
    test(two_rails(Spec::bulk()), "bulk", Call::Bulk);
    test(two_rails(Spec::rdma()), "get", Call::Get);
    test(two_rails(Spec::rdma()), "put", Call::Put);
}

fn share(rig: &Rig, rail: &str, call: Call) -> f64 {
    rig.world.bytes_on(rail, call) as f64 / rig.world.bytes(call) as f64
}

#[test]
fn rails_share_a_transfer_by_their_bandwidths() {
    let mut spec = Spec::bulk().with_rails(2);
    spec.transport[0].capabilities[1].bandwidth_gbs *= 3.0;
    with_rig(spec, &[], |rig| {
        rig.open_rails(2, Call::Bulk);
        rig.carry(By::Tag, HOST, HOST, LENGTH);
        assert_eq!(rig.world.bytes(Call::Bulk), LENGTH as u64);
        assert!((0.74..0.76).contains(&share(rig, "sim0", Call::Bulk)), "{:?}", rig.world.tallies());
    });
}

#[test]
fn max_rails_bounds_the_rails() {
    with_rig(Spec::bulk().with_rails(3), &[("max_rails", "2")], |rig| {
        rig.open_rails(2, Call::Bulk);
        (0..3).for_each(|_| rig.carry(By::Tag, HOST, HOST, LENGTH));
        let used = ["sim0", "sim1", "sim2"].into_iter().filter(|rail| rig.world.bytes_on(rail, Call::Bulk) > 0);
        assert_eq!(used.count(), 2);
    });
}

#[test]
fn a_transfer_finishes_on_the_rail_that_is_left() {
    each_kind_of_rail(|spec, route, call| {
        for (form, steps) in (0..8).flat_map(|steps| [(HOST, steps), (DEVICE, steps)]) {
            with_rig(spec.clone().with_engine(1), &[("route", route)], |rig| {
                rig.open_rails(2, call);
                let transfer = rig.start(0, form, form, LENGTH);
                rig.until(|| rig.world.bytes_on("sim1", call) > 0);
                rig.step(steps);
                assert!(!transfer.receive.is_done());
                rig.world.cut("sim1");
                rig.complete(transfer);
                let warnings = take_warnings();
                assert!((1..=2).contains(&warnings.len()) && warnings[0].contains("sim/sim1"), "{warnings:?}");
                rig.world.clear_tallies();
                rig.carry(By::Tag, form, form, 300_000);
                assert_eq!(share(rig, "sim0", call), 1.0);
            });
        }
    });
}

/// Lets time pass, in which these workers poll every 10 ms.
fn pass(clock: &Simulation, milliseconds: u32, workers: &[Worker]) {
    for _ in 0..milliseconds / 10 {
        clock.advance(Duration::from_millis(10));
        (0..20).for_each(|_| workers.iter().for_each(|worker| _ = worker.progress()));
    }
}

#[test]
fn a_silent_rail_is_given_up_within_two_seconds_but_not_while_its_sender_computes() {
    for form in [HOST, DEVICE] {
        let clock = Simulation::start(1);
        with_rig(two_rails(Spec::bulk()).with_engine(1), &[], |rig| {
            rig.open_rails(2, Call::Bulk);
            let transfer = rig.start(0, form, form, LENGTH);
            rig.until(|| rig.world.bytes_on("sim1", Call::Bulk) > 0);
            pass(&clock, 60_000, &rig.workers[1..]);
            assert!(!transfer.receive.is_done() && take_warnings().is_empty());
            rig.world.pause("sim1");
            pass(&clock, 500, &rig.workers);
            assert!(!transfer.receive.is_done() && take_warnings().is_empty());
            pass(&clock, 1000, &rig.workers);
            // The simulated link ends only while its device runs.
            rig.world.resume("sim1");
            rig.complete(transfer);
            assert!(take_warnings().iter().any(|it| it.contains("sim/sim1") && it.contains("MTU")));
        });
    }
}

#[test]
fn a_silent_rail_is_given_up_though_it_holds_all_of_its_senders_staging_memory() {
    let clock = Simulation::start(1);
    with_rig(two_rails(Spec::staged()), &[("staging_limit", "256k")], |rig| {
        rig.open_rails(2, Call::Bulk);
        rig.world.pause("sim1");
        let transfers: Vec<_> = (0..6).map(|_| rig.start(0, DEVICE, HOST, LENGTH / 6)).collect();
        pass(&clock, 2000, &rig.workers);
        rig.world.resume("sim1");
        transfers.into_iter().for_each(|transfer| rig.complete(transfer));
        assert!(take_warnings().iter().any(|it| it.contains("sim/sim1") && it.contains("MTU")));
    });
}

#[test]
fn a_silent_rail_that_can_carry_puts_is_left_to_its_plugin() {
    let (clock, mut spec) = (Simulation::start(1), Spec::bulk());
    spec.transport[0].capabilities.push(*Spec::rdma().transport[0].capability(Operation::PUT));
    with_rig(two_rails(spec), &[("route", "bulk")], |rig| {
        rig.open_rails(2, Call::Bulk);
        rig.world.pause("sim1");
        let transfer = rig.start(0, HOST, HOST, LENGTH);
        pass(&clock, 9000, &rig.workers);
        assert!(!transfer.receive.is_done());
        rig.world.resume("sim1");
        rig.complete(transfer);
        assert_eq!(take_warnings(), [""; 0]);
    });
}

#[test]
fn an_accepted_link_may_stay_silent_only_if_its_plugin_has_authenticated_it() {
    for (flags, connects) in [(DeviceFlags::NETWORK, 2), (DeviceFlags::NETWORK | DeviceFlags::AUTHENTICATED, 1)] {
        let (clock, mut spec) = (Simulation::start(1), Spec { max_delay: 2, ..Spec::frames() });
        spec.transport[0].flags = flags;
        with_rig(spec, &[], |rig| {
            let out = rig.connect(0);
            pass(&clock, 60_000, &rig.workers[1..]);
            rig.succeed(Box::new(out.connected()));
            assert_eq!(rig.world.calls(Call::Connect), connects);
        });
    }
}

#[test]
fn a_rail_is_not_blamed_for_a_device_that_is_busy() {
    let clock = Simulation::start(1);
    with_rig(two_rails(Spec::staged()), &[], |rig| {
        rig.open_rails(2, Call::Bulk);
        rig.world.pause("simdev0");
        let transfer = rig.start(0, DEVICE, HOST, LENGTH);
        pass(&clock, 10_000, &rig.workers);
        assert!(!transfer.receive.is_done());
        rig.world.resume("simdev0");
        rig.complete(transfer);
        assert_eq!(take_warnings(), [""; 0]);
        assert!(rig.world.bytes_on("sim1", Call::Bulk) >= 4 * 65_536, "{:?}", rig.world.tallies());
    });
}

#[test]
fn a_rail_that_does_not_come_up_is_passed_over_and_explained() {
    for fault in
        [Fault::all(Call::Connect, Code::Unreachable), Fault::all(Call::Connect, Code::Unreachable).by_completion()]
    {
        with_rig(two_rails(Spec::bulk()), &[], |rig| {
            rig.world.refuse(fault.on("sim1"));
            rig.carry(By::Tag, HOST, HOST, LENGTH);
            assert_eq!(share(rig, "sim0", Call::Bulk), 1.0);
            rig.until(|| {
                let rejected = rig.connect(1).explain(Class::HOST, Class::HOST).unwrap().rejected;
                rejected.iter().any(|it| it.candidate == "sim/sim1" && it.reason.contains("refused Connect"))
            });
        });
    }
}

#[test]
fn losing_the_control_lane_fails_both_sides_and_connecting_again_works() {
    each_kind_of_rail(|spec, route, call| {
        for (form, steps) in (0..4).flat_map(|steps| [(HOST, steps), (DEVICE, steps)]) {
            with_rig(spec.clone().with_engine(1), &[("route", route)], |rig| {
                let endpoints = rig.connected();
                let transfers = [0, 1].map(|side| rig.start(side, form, form, LENGTH));
                rig.until(|| rig.world.bytes(call) > 1_000_000);
                rig.step(steps);
                rig.world.cut("sim0");
                for error in transfers.into_iter().flat_map(|transfer| rig.outcome(transfer)) {
                    assert!(matches!(error, Some(Error::PeerLost(_))), "{error:?}");
                }
                for endpoint in endpoints {
                    assert!(matches!(endpoint.error(), Some(Error::PeerLost(_))));
                    rig.succeed(Box::new(endpoint.close()));
                }
                rig.carry(By::Tag, form, form, 300_000);
            });
        }
    });
}
