//! Device memory: staged, direct, and with no route at all.

use std::time::Duration;

use laneway::{Capability, Class, Error, Operation};
use laneway_core::simulation::Simulation;
use laneway_sim::{Call, DEVICE_MEMORY, PINNED_HOST, Spec};

use crate::memory::{Memory, Place, Shape, assert_same, noise};
use crate::rig::{Rig, with_rig, with_unlike_rig};
use crate::transfer::{By, DEVICE, EVERY_WAY, HOST};

const SMALL_POOL: (&str, &str) = ("staging_limit", "64k");

fn copied(rig: &Rig, source: Class, destination: Class) -> u64 {
    let all = rig.world.tallies().into_iter();
    all.filter(|it| (it.call, it.source, it.destination) == (Call::Copy, source, destination)).map(|it| it.bytes).sum()
}

/// An adapter that also gets from the first accelerator's memory into the same.
fn direct() -> Spec {
    let mut spec = Spec::rdma().with_engine(2);
    let get = *spec.transport[0].capability(Operation::GET);
    spec.transport[0].capabilities.push(Capability { source: DEVICE_MEMORY, destination: DEVICE_MEMORY, ..get });
    spec
}

#[test]
fn device_memory_takes_three_hops_over_a_socket() {
    with_rig(Spec::staged(), &[], |rig| {
        rig.carry(By::Tag, DEVICE, DEVICE, 1_000_000);
        assert_eq!(copied(rig, DEVICE_MEMORY, PINNED_HOST), 1_000_000);
        assert_eq!(rig.world.bytes(Call::Bulk), 1_000_000);
        assert_eq!(copied(rig, PINNED_HOST, DEVICE_MEMORY), 1_000_000);
        let table = rig.connect(0).explain(DEVICE_MEMORY, DEVICE_MEMORY).unwrap().thresholds;
        let expected = "rendezvous simdev to host+pinned > sim/sim0 bulk > simdev from host+pinned";
        assert_eq!(table.last().unwrap().route.as_deref(), Some(expected));
    });
}

#[test]
fn every_operation_takes_every_mix_of_memories() {
    let places = [Place::Host, Place::Device(0), Place::Device(1)];
    let forms: Vec<_> = places.iter().flat_map(|&place| [(place, Shape::Flat(1)), (place, Shape::List(20))]).collect();
    for spec in [Spec::bulk().with_engine(2), Spec::offer().with_engine(2), direct()] {
        with_rig(spec, &[SMALL_POOL], |rig| {
            for by in EVERY_WAY {
                for (&from, &to) in forms.iter().flat_map(|from| forms.iter().map(move |to| (from, to))) {
                    [0, 1, 1000, 40_001].into_iter().for_each(|length| rig.carry(by, from, to, length));
                }
            }
        });
    }
}

#[test]
fn datatypes_meet_device_memory() {
    with_rig(direct(), &[SMALL_POOL], |rig| {
        for (by, length) in EVERY_WAY.into_iter().flat_map(|by| [(by, 100), (by, 100_000)]) {
            rig.carry(by, (Place::Host, Shape::Packed), DEVICE, length);
            rig.carry(by, DEVICE, (Place::Host, Shape::Packed), length);
        }
    });
}

#[test]
fn only_the_pair_that_a_lane_does_not_serve_is_staged() {
    with_rig(direct(), &[], |rig| {
        rig.carry(By::Tag, DEVICE, DEVICE, 500_000);
        assert_eq!((rig.world.bytes(Call::Get), rig.world.bytes(Call::Copy)), (500_000, 0));
        rig.carry(By::Tag, DEVICE, (Place::Device(1), Shape::Flat(0)), 500_000);
        assert_eq!(rig.world.bytes(Call::Copy), 2 * 500_000);
    });
}

#[test]
fn a_small_pool_serves_many_transfers_in_both_directions_at_once() {
    for (spec, route) in [(Spec::staged(), "auto"), (Spec::rdma().with_engine(1), "get"), (direct(), "put")] {
        with_rig(spec, &[SMALL_POOL, ("route", route)], |rig| {
            let transfers: Vec<_> = (0..24).map(|at| rig.start(at % 2, DEVICE, DEVICE, 100_000 + at)).collect();
            rig.until(|| {
                let sizes =
                    rig.world.leaks().into_iter().filter_map(|held| {
                        held.split_once("an allocation of ")?.1.split(' ').next()?.parse::<u64>().ok()
                    });
                assert!(sizes.sum::<u64>() <= 2 * 65_536, "{:?}", rig.world.leaks());
                transfers.iter().all(|transfer| transfer.receive.is_done())
            });
            transfers.into_iter().for_each(|transfer| rig.complete(transfer));
            assert!(rig.world.bytes(Call::Copy) > 2 * 24 * 100_000);
        });
    }
}

#[test]
fn the_hops_of_a_staged_transfer_overlap() {
    // The clock stands still, since slow pieces would land in the heap, beyond the pool.
    let _clock = Simulation::start(1);
    with_rig(Spec::staged(), &[SMALL_POOL], |rig| {
        let transfer = rig.start(0, DEVICE, DEVICE, 400_000);
        let mut most_under_way = 0;
        rig.until(|| {
            let under_way = copied(rig, DEVICE_MEMORY, PINNED_HOST) - copied(rig, PINNED_HOST, DEVICE_MEMORY);
            most_under_way = most_under_way.max(under_way);
            transfer.receive.is_done()
        });
        assert!((3 * 4096..=32_768).contains(&most_under_way), "{most_under_way}");
        rig.complete(transfer);
    });
}

#[test]
fn sides_with_unlike_pools_cut_pieces_that_suit_both() {
    with_unlike_rig(Spec::staged(), [&[SMALL_POOL], &[]], |rig| {
        let transfers = [0, 1].map(|side| rig.start(side, DEVICE, DEVICE, 300_000));
        transfers.into_iter().for_each(|transfer| rig.complete(transfer));
    });
}

#[test]
fn with_no_route_both_sides_hear_of_each_candidate_and_the_endpoint_still_works() {
    let mut spec = Spec::rdma().with_engine(1);
    spec.engine[0].capabilities.retain(|copy| !copy.source.is_host());
    with_rig(spec, &[], |rig| {
        for error in rig.outcome(rig.start(0, DEVICE, DEVICE, 100_000)) {
            let Some(Error::NoRoute(text)) = error else { panic!("{error:?}") };
            for candidate in ["sim/sim0 frames", "sim/sim0 get", "sim/sim0 put", "simdev copy from host+pinned"] {
                assert!(text.contains(candidate), "{candidate} is not in {text}");
            }
            assert!(!text.contains(char::REPLACEMENT_CHARACTER), "{text}");
        }
        rig.carry(By::Tag, DEVICE, HOST, 100_000);
        rig.carry(By::Tag, HOST, HOST, 8);
    });
}

#[test]
fn a_cancelled_receive_into_device_memory_does_not_lose_an_eager_message() {
    with_rig(Spec::staged(), &[SMALL_POOL, ("rendezvous_threshold", "inf")], |rig| {
        let sink = Memory::blank(&rig.world, Place::Device(0), Shape::Flat(0), 100_000);
        rig.world.pause("simdev0");
        let receive = rig.workers[1].receive(0, sink.parts()[0]);
        rig.succeed(Box::new(rig.connect(0).send(0, noise(1, 100_000))));
        rig.until(|| rig.world.calls(Call::Copy) > 0);
        receive.cancel();
        rig.world.resume("simdev0");
        if rig.finish(Box::new(receive)).error.is_some() {
            assert!(rig.workers[1].probe(0).is_some(), "the message is lost");
            rig.succeed(Box::new(rig.workers[1].receive(0, sink.parts()[0])));
        }
        assert_same(&sink.read(), noise(1, 100_000), "the message");
    });
}

#[test]
fn staged_pieces_fill_a_long_round_trip_though_the_pool_is_small() {
    const LENGTH: usize = 3 << 20;
    for messages in [1, 6] {
        let clock = Simulation::start(1);
        let spec = Spec { queue: 1024, max_delay: 1, ..Spec::staged() };
        // An endpoint gets 64 KiB of the pool, so waiting in it would take 48 round trips.
        with_rig(spec, &[("staging_limit", "256k")], |rig| {
            rig.connected();
            let transfers: Vec<_> = (0..messages).map(|_| rig.start(0, DEVICE, DEVICE, LENGTH / messages)).collect();
            let mut round_trips = 0;
            while !transfers.iter().all(|it| it.receive.is_done()) {
                for worker in &rig.workers {
                    clock.advance(Duration::from_millis(50));
                    (0..1000).for_each(|_| _ = worker.progress());
                }
                round_trips += 1;
                assert!(round_trips < 12, "{messages} messages");
            }
            transfers.into_iter().for_each(|transfer| rig.complete(transfer));
        });
    }
}
