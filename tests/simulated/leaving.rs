//! A worker that is dropped, or an endpoint that is closed, in the middle of its transfers.

use laneway::Error;
use laneway_sim::{Call, Spec};
use laneway_testing::pair::step_until;

use crate::memory::{Memory, Place, Shape, assert_same, is_blank, noise};
use crate::rig::{with_rig, worker};
use crate::transfer::{By, HOST};

const LENGTH: usize = 30_000;

#[test]
fn a_worker_dropped_at_any_step_leaves_its_buffers_alone_and_its_peer_working() {
    let cases = [(Spec::bulk(), "bulk"), (Spec::offer(), "offer"), (Spec::rdma(), "get"), (Spec::rdma(), "put")];
    for (spec, route) in cases {
        for (place, steps) in (0..20).flat_map(|steps| [(Place::Host, steps), (Place::Device(0), steps * 3)]) {
            println!("{route} in {place:?} after {steps} steps");
            // Nobody polls its peer while it is dropped, so it must not wait long.
            let changes =
                [("route", route), ("rendezvous_threshold", "1"), ("staging_limit", "64k"), ("close_timeout", "50ms")];
            with_rig(spec.clone().with_engine(1), &changes, |rig| {
                let (leaver, stayer) = (worker(&rig.world, &changes), &rig.workers[0]);
                let (there, back) =
                    (leaver.connect(&stayer.address()).unwrap(), stayer.connect(&leaver.address()).unwrap());
                let connected = [there.connected(), back.connected()];
                step_until(&[&leaver, stayer], || connected.iter().all(|request| request.is_done()));
                drop(connected);

                let [sources, sinks] = [noise(1, LENGTH), &[0; LENGTH]]
                    .map(|bytes| [(); 2].map(|()| Memory::holding(&rig.world, place, Shape::Flat(0), bytes)));
                there.send(0, sources[0].parts()[0]).detach();
                there.receive(0, sinks[0].parts()[0]).detach();
                let (send, receive) = (back.send(0, sources[1].parts()[0]), back.receive(0, sinks[1].parts()[0]));
                let mut left = 0..steps;
                step_until(&[&leaver, stayer], || left.next().is_none());
                drop(leaver);

                let ([source, _kept], [unused, sink]) = (sources, sinks);
                let retired = [source.retire(), unused.retire()];
                let errors = [rig.finish(Box::new(send)).error, rig.finish(Box::new(receive)).error];
                assert!(
                    errors.iter().flatten().all(|it| matches!(it, Error::PeerClosed | Error::PeerLost(_))),
                    "{errors:?}"
                );
                if errors[1].is_none() {
                    assert_same(&sink.read(), noise(1, LENGTH), "the message");
                }
                rig.carry(By::Tag, (place, Shape::Flat(0)), HOST, LENGTH);
                assert!(retired.iter().flatten().all(|memory| is_blank(&memory.read())));
            });
        }
    }
}

#[test]
fn a_write_ends_when_its_reader_closes_with_a_part_of_it_under_way() {
    with_rig(Spec::staged(), &[("rendezvous_threshold", "1")], |rig| {
        let [writer, reader] = rig.connected();
        let sink = Memory::blank(&rig.world, Place::Device(0), Shape::Flat(0), 10);
        rig.world.pause("simdev0");
        let (write, read) = (writer.write(noise(1, LENGTH)), reader.read(sink.parts()[0]));
        rig.until(|| rig.world.calls(Call::Copy) > 0);
        let close = reader.close();
        rig.world.resume("simdev0");
        rig.finish(Box::new(read));
        let error = rig.finish(Box::new(write)).error;
        assert!(matches!(error, Some(Error::PeerClosed | Error::CancelledByPeer)), "{error:?}");
        rig.succeed(Box::new(close));
    });
}
