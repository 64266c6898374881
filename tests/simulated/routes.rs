//! Host memory over every kind of transport, by the route that the table names.

use laneway::{Class, Error, Operation};
use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault, Spec};

use crate::log::take_warnings;
use crate::memory::{Memory, Place, Shape, assert_same, noise};
use crate::rig::{Changes, with_rig};
use crate::transfer::{By, EVERY_WAY, HOST};

const LONG: usize = 3_000_001;

/// Every operation works on both sides of every threshold, and a long payload goes by `route`, all of it in `call`s.
fn exercise(spec: Spec, changes: Changes, route: &str, call: Call) {
    with_rig(spec, changes, |rig| {
        let [endpoint, _] = rig.connected();
        let thresholds = endpoint.explain(Class::HOST, Class::HOST).unwrap().thresholds;
        let edges = thresholds.iter().map(|row| row.first as usize).filter(|first| (1..LONG).contains(first));
        let lengths: Vec<_> = edges.chain([1, 65, 8192]).flat_map(|edge| edge - 1..=edge + 1).collect();
        for by in EVERY_WAY {
            lengths.iter().for_each(|&length| rig.carry(by, HOST, HOST, length));
            for shape in [Shape::Flat(3), Shape::List(3), Shape::List(100), Shape::Packed] {
                rig.carry(by, (Place::Host, shape), HOST, 100_000);
                rig.carry(by, HOST, (Place::Host, shape), 100_000);
            }
            rig.world.clear_tallies();
            rig.carry(by, HOST, HOST, LONG);
            // Unless the route is forced, an adapter takes a put straight to its target.
            let is_direct = by == By::Put && call == Call::Get && changes.iter().all(|&(name, _)| name != "route");
            let bytes = rig.world.bytes(if is_direct { Call::Put } else { call }) as usize;
            assert!((LONG..LONG + 1000).contains(&bytes), "{by:?} made {:?}", rig.world.tallies());
        }
        assert_eq!(endpoint.route(LONG as u64).unwrap(), route);
        // Only a list, which a get or a put cannot take in one call, may fall to another route.
        let others: Vec<_> =
            take_warnings().into_iter().filter(|warning| !warning.contains("shape is outside")).collect();
        assert!(others.is_empty(), "{others:?}");
    });
}

#[test]
fn frames_alone_carry_everything() {
    exercise(Spec::frames(), &[], "rendezvous sim/sim0 frames", Call::Frame);
}

#[test]
fn long_payloads_go_in_bulk() {
    exercise(Spec::bulk(), &[], "rendezvous sim/sim0 bulk", Call::Bulk);
}

#[test]
fn long_payloads_are_offered() {
    exercise(Spec::offer(), &[], "rendezvous sim/sim0 offer", Call::Fetch);
}

#[test]
fn get_can_be_forced() {
    exercise(Spec::rdma(), &[("route", "get")], "rendezvous sim/sim0 get", Call::Get);
}

#[test]
fn put_can_be_forced() {
    exercise(Spec::rdma(), &[("route", "put")], "rendezvous sim/sim0 put", Call::Put);
}

#[test]
fn a_relayed_lane_carries_everything() {
    exercise(Spec::rdma().relayed(), &[("max_rails", "1")], "rendezvous sim/sim0 get", Call::Get);
}

#[test]
fn several_rails_carry_everything() {
    exercise(Spec::bulk().with_rails(3), &[], "rendezvous sim/sim0 + sim/sim1 + sim/sim2 bulk", Call::Bulk);
}

#[test]
fn a_relayed_lane_becomes_the_control_lane_if_it_is_the_best() {
    with_rig(Spec::rdma().relayed(), &[], |rig| {
        let [endpoint, _] = rig.connected();
        assert_eq!(endpoint.route(8).unwrap(), "eager sim/sim0 frames");
        rig.world.clear_tallies();
        rig.carry(By::Tag, HOST, HOST, 8);
        assert_eq!(rig.world.bytes_on("setup", Call::Frame), 0);
    });
}

#[test]
fn a_worker_reaches_itself_by_every_kind_of_lane() {
    for (spec, route) in
        [(Spec::bulk(), "bulk"), (Spec::offer(), "offer"), (Spec::rdma(), "get"), (Spec::rdma(), "put")]
    {
        with_rig(spec.with_rails(2).with_engine(1), &[("route", route)], |rig| {
            let myself = rig.workers[0].connect(&rig.workers[0].address()).unwrap();
            for (place, length) in [Place::Host, Place::Device(0)].into_iter().flat_map(|it| [(it, 8), (it, LONG)]) {
                let source = Memory::holding(&rig.world, place, Shape::Flat(0), noise(1, length));
                let sink = Memory::blank(&rig.world, place, Shape::Flat(0), length);
                let send = myself.send(0, source.parts()[0]);
                rig.succeed(Box::new(myself.receive(0, sink.parts()[0])));
                rig.succeed(Box::new(send));
                assert_same(&sink.read(), noise(1, length), route);
            }
            rig.succeed(Box::new(myself.close()));
        });
    }
}

#[test]
fn a_forced_route_that_does_not_exist_falls_back_with_a_note() {
    with_rig(Spec::bulk(), &[("route", "get")], |rig| {
        rig.carry(By::Tag, HOST, HOST, LONG);
        assert_eq!(rig.world.bytes(Call::Bulk), LONG as u64);
        let notes = rig.connect(0).explain(Class::HOST, Class::HOST).unwrap().notes;
        assert!(notes.iter().any(|note| note.contains("`route` cannot be followed")), "{notes:?}");
    });
}

#[test]
fn a_list_put_is_routed_by_its_bytes_and_so_again_after_a_refusal() {
    // Offers and bulk both start above a part's 2 KiB, and frames are far slower.
    let mut spec = Spec::offer();
    spec.transport[0].capabilities.push(*Spec::bulk().transport[0].capability(Operation::BULK));
    spec.transport[0].capabilities[1..].iter_mut().for_each(|claim| claim.min_size = 4096);
    spec.transport[0].capability(Operation::FRAMES).bandwidth_gbs = 0.01;
    let list = (Place::Host, Shape::List(4));
    with_rig(spec.clone(), &[], |rig| {
        rig.carry(By::Put, list, list, 8192);
        assert_eq!(rig.world.bytes(Call::Bulk) + rig.world.bytes(Call::Fetch), 8192);
    });
    // Parts of a page or more are worth offering.
    spec.transport[0].capabilities[1..].iter_mut().for_each(|claim| claim.min_size = 16_384);
    with_rig(spec, &[("rendezvous_threshold", "1")], |rig| {
        rig.carry(By::Put, list, list, 32_768);
        assert_eq!((rig.world.bytes(Call::Fetch), rig.world.bytes(Call::Bulk)), (32_768, 0));
        rig.world.refuse(Fault::next(Call::Fetch, Code::RefusedBuffer));
        rig.carry(By::Put, list, list, 32_768);
        assert_eq!(rig.world.bytes(Call::Bulk), 32_768);
    });
}

#[test]
fn a_list_put_whose_lengths_overflow_sends_nothing() {
    with_rig(Spec::bulk(), &[], |rig| {
        let [endpoint, _] = rig.connected();
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 100);
        let (_region, remote) = rig.expose(1, &target);
        rig.step(50);
        rig.world.clear_tallies();
        let error = endpoint.put_list(&remote, &[0..u64::MAX, 0..9], vec![0; 8]).wait().unwrap_err().error;
        assert!(matches!(&error, Error::Invalid(text) if text.contains("overflow")), "{error}");
        rig.step(50);
        assert_eq!(rig.world.calls(Call::Frame), 0);
    });
}
