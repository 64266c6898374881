//! Plugins that break their side of the contract.

use laneway::Error;
use laneway_sim::{Madness, Spec};
use laneway_testing::pair::pattern;

use crate::log::take_warnings;
use crate::rig::{Rig, with_rig};

fn carry(rig: &Rig, length: usize) {
    let (send, receive) = (rig.connect(0).send(1, pattern(1, length)), rig.workers[1].receive(1, vec![0; length]));
    rig.succeed(Box::new(send));
    rig.until(|| receive.is_done());
    assert!(receive.wait().unwrap().buffer == pattern(1, length));
}

#[test]
fn events_for_links_and_operations_that_do_not_exist_are_ignored() {
    for spec in [Spec::frames(), Spec::bulk(), Spec::offer(), Spec::rdma()] {
        let device = spec.transport[0].name.clone();
        with_rig(spec, &[], |rig| {
            rig.world.madden(&device, Some(Madness::Babbles));
            [8, 5000, 1 << 20].into_iter().for_each(|length| carry(rig, length));
            rig.world.madden(&device, None);
            assert_eq!(take_warnings(), [""; 0]);
        });
    }
}

#[test]
fn a_plugin_that_panics_at_any_step_fails_what_was_on_it_and_another_device_takes_over() {
    for (spec, steps) in
        [Spec::bulk, Spec::offer, Spec::rdma].into_iter().flat_map(|it| [0, 2, 5, 9].map(|at| (it, at)))
    {
        let spec = spec().with_rails(2);
        let device = spec.transport[0].name.clone();
        with_rig(spec, &[("max_rails", "1")], |rig| {
            let [there, back] = rig.connected();
            assert!(there.route(8).unwrap().contains(&device));
            let (send, receive) = (there.send(1, pattern(1, 1 << 20)), back.receive(1, vec![0; 1 << 20]));
            let losses = [there, back].map(|endpoint| endpoint.receive(2, ()));
            rig.step(steps);
            rig.world.madden(&device, Some(Madness::Panics));

            for loss in losses {
                let error = rig.finish(Box::new(loss)).error.unwrap();
                assert!(matches!(&error, Error::PeerLost(text) if text.contains("gone mad")), "{error}");
            }
            rig.finish(Box::new(send));
            rig.until(|| receive.is_done());
            assert!(receive.wait().map_or(true, |received| received.buffer == pattern(1, 1 << 20)));
            carry(rig, 1 << 20);
            assert_eq!(take_warnings().iter().filter(|line| line.contains("going on without")).count(), 2);
        });
    }
}
