//! A refusal strikes out as much as it names, and no more.

use laneway::{Capability, Class, Error, Operation};
use laneway_plugin_api::Code;
use laneway_sim::{Call, DEVICE_MEMORY, Fault, Spec, Tally};

use crate::log::take_warnings;
use crate::rig::{Rig, with_rig};
use crate::transfer::{By, DEVICE, Form, HOST};

const LENGTH: usize = 1_500_000;

/// The bytes of a kind of call that a new transfer makes.
fn next_takes(rig: &Rig, call: Call, form: Form) -> usize {
    rig.world.clear_tallies();
    rig.carry(By::Tag, form, form, LENGTH);
    rig.world.bytes(call) as usize
}

/// Each call that can refuse, at once and by its completion, on a lane that is told to use it.
fn each_refusal(code: Code, test: impl Fn(&Rig, Call)) {
    let cases = [
        (Spec::offer(), "offer", Call::Offer, Call::Fetch),
        (Spec::offer(), "offer", Call::Fetch, Call::Fetch),
        (Spec::rdma(), "get", Call::Get, Call::Get),
        (Spec::rdma(), "get", Call::Register, Call::Get),
        (Spec::rdma(), "put", Call::Put, Call::Put),
    ];
    for (spec, route, refused, carrier) in cases {
        for fault in [Fault::next(refused, code), Fault::next(refused, code).by_completion()] {
            println!("{fault:?}");
            with_rig(spec.clone(), &[("route", route)], |rig| {
                rig.world.refuse(fault);
                rig.carry(By::Tag, HOST, HOST, LENGTH);
                test(rig, carrier);
            });
        }
    }
}

#[test]
fn a_refused_buffer_goes_another_way_and_the_next_does_not() {
    each_refusal(Code::RefusedBuffer, |rig, call| assert_eq!(next_takes(rig, call, HOST), LENGTH));
}

#[test]
fn refused_classes_are_not_asked_for_again_and_are_logged_once_on_a_side() {
    each_refusal(Code::RefusedClasses, |rig, call| {
        assert_eq!(next_takes(rig, call, HOST), 0);
        let warnings = take_warnings();
        assert!((1..=2).contains(&warnings.len()), "{warnings:?}");
        assert!(warnings.iter().all(|line| line.contains("sim/sim0") && line.contains("the test refused")));
        assert_eq!(next_takes(rig, call, HOST), 0);
        assert_eq!(take_warnings(), [""; 0]);
    });
}

#[test]
fn the_sender_explains_a_refusal_that_its_receiver_met() {
    each_refusal(Code::RefusedClasses, |rig, _| {
        rig.step(50);
        let explanation = rig.connect(0).explain(Class::HOST, Class::HOST).unwrap();
        assert!(explanation.rejected.iter().any(|it| it.reason.contains("the test refused")), "{explanation:#?}");
    });
}

#[test]
fn a_fall_for_one_buffer_after_another_is_logged_once() {
    with_rig(Spec::offer(), &[], |rig| {
        rig.world.refuse(Fault::all(Call::Fetch, Code::RefusedBuffer));
        (0..3).for_each(|_| rig.carry(By::Tag, HOST, HOST, LENGTH));
        let warnings = take_warnings();
        assert!((1..=2).contains(&warnings.len()), "{warnings:?}");
    });
}

#[test]
fn refused_classes_leave_other_classes_alone() {
    let mut spec = Spec::offer().with_engine(1);
    let offer = *spec.transport[0].capability(Operation::OFFER);
    spec.transport[0].capabilities.push(Capability { source: DEVICE_MEMORY, destination: DEVICE_MEMORY, ..offer });
    with_rig(spec, &[], |rig| {
        assert_eq!(next_takes(rig, Call::Copy, DEVICE), 0);
        rig.world.refuse(Fault::next(Call::Fetch, Code::RefusedClasses).by_completion());
        assert_eq!(next_takes(rig, Call::Copy, DEVICE), 2 * LENGTH);
        assert_eq!(next_takes(rig, Call::Copy, DEVICE), 2 * LENGTH);
        assert_eq!(next_takes(rig, Call::Fetch, HOST), LENGTH);
    });
}

#[test]
fn a_failure_strikes_out_its_lane_alone() {
    with_rig(Spec::rdma().with_rails(3), &[("route", "get")], |rig| {
        let control = rig.connected()[0].explain(Class::HOST, Class::HOST).unwrap().control_lane;
        rig.open_rails(3, Call::Get);
        let failing = if control == "sim/sim1" { "sim2" } else { "sim1" };
        rig.world.refuse(Fault::next(Call::Get, Code::Failed).on(failing).by_completion());
        rig.carry(By::Tag, HOST, HOST, LENGTH);
        assert_eq!(next_takes(rig, Call::Get, HOST), LENGTH);
        for rail in ["sim0", "sim1", "sim2"] {
            assert_eq!(rig.world.bytes_on(rail, Call::Get) == 0, rail == failing);
        }
        let warnings = take_warnings();
        assert!((1..=2).contains(&warnings.len()) && warnings.iter().all(|it| it.contains(failing)), "{warnings:?}");
    });
}

#[test]
fn only_what_is_missing_goes_by_the_next_route() {
    let mut spec = Spec::rdma();
    spec.transport[0].capability(Operation::GET).max_size = 10_000;
    with_rig(spec, &[("route", "get")], |rig| {
        rig.world.refuse(Fault::all(Call::Get, Code::RefusedBuffer).after(10));
        rig.carry(By::Tag, HOST, HOST, LENGTH);
        assert_eq!(rig.world.bytes(Call::Get), 100_000);
        let rest = (rig.world.bytes(Call::Put) + rig.world.bytes(Call::Frame)) as usize;
        assert!((LENGTH - 100_000..LENGTH - 95_000).contains(&rest), "{rest}");
    });
}

#[test]
fn a_refused_copy_or_allocation_stages_through_other_memory() {
    for (call, code) in
        [(Call::Copy, Code::RefusedBuffer), (Call::Copy, Code::Failed), (Call::Allocate, Code::Exhausted)]
    {
        // Each side allocates its pool whole.
        for fault in (0..if call == Call::Allocate { 2 } else { 6 }).flat_map(|spared| {
            [Fault::next(call, code).after(spared), Fault::next(call, code).after(spared).by_completion()]
        }) {
            with_rig(Spec::bulk().with_engine(1), &[("staging_limit", "1M")], |rig| {
                rig.world.refuse(fault);
                rig.carry(By::Tag, DEVICE, DEVICE, 600_000);
                let is_unpinned =
                    |it: &Tally| it.call == Call::Copy && [it.source, it.destination].contains(&Class::HOST);
                assert!(rig.world.tallies().iter().any(is_unpinned));
                rig.world.clear_tallies();
                rig.carry(By::Tag, DEVICE, DEVICE, 600_000);
                assert!(!rig.world.tallies().iter().any(is_unpinned));
            });
        }
    }
}

#[test]
fn refusing_the_only_copy_fails_both_sides_with_its_reason() {
    for spared in 0..8 {
        with_rig(Spec::staged(), &[("staging_limit", "64k")], |rig| {
            rig.world.refuse(Fault::next(Call::Copy, Code::RefusedBuffer).after(spared).by_completion());
            for error in rig.outcome(rig.start(0, DEVICE, DEVICE, 50_000)) {
                assert!(matches!(&error, Some(Error::NoRoute(text)) if text.contains("refused Copy")), "{error:?}");
            }
            rig.carry(By::Tag, DEVICE, DEVICE, 50_000);
        });
    }
}

#[test]
fn a_refused_bulk_send_goes_as_frames() {
    with_rig(Spec::bulk(), &[], |rig| {
        rig.world.refuse(Fault::next(Call::Bulk, Code::RefusedBuffer));
        assert_eq!(next_takes(rig, Call::Bulk, HOST), 0);
        assert_eq!(next_takes(rig, Call::Bulk, HOST), LENGTH);
    });
}
