//! Least sizes and alignments. The world records any call outside them.

use std::time::Duration;

use laneway::{Error, Operation};
use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault, Spec};
use laneway_testing::pair::step_until;

use crate::memory::{Place, Shape, noise};
use crate::rig::{ACTIVE, Changes, with_rig};
use crate::transfer::{By, DEVICE, HOST};

/// Rendezvous at every size, by get wherever its least size of 65 bytes allows.
const BY_GET: Changes = &[("rendezvous_threshold", "0"), ("route", "get")];

#[test]
fn a_tiny_rendezvous_posted_while_connecting_is_not_got() {
    for spec in [Spec::rdma(), Spec::rdma().relayed(), Spec::rdma().with_rails(2)] {
        with_rig(spec, BY_GET, |rig| {
            let transfer = rig.start(0, HOST, HOST, 8);
            assert!(rig.connect(0).route(8).is_err(), "it is still connecting");
            rig.complete(transfer);
            assert_eq!(rig.world.calls(Call::Get), 0);
            assert!(rig.connect(0).route(8).unwrap().starts_with("rendezvous"));
            rig.carry(By::Tag, HOST, HOST, 65);
            assert_eq!(rig.world.bytes(Call::Get), 65);
        });
    }
}

/// An adapter whose frames are so slow that the least payload goes by put, if not by get.
fn slow_frames() -> Spec {
    let mut spec = Spec::rdma();
    spec.transport[0].capability(Operation::FRAMES).bandwidth_gbs = 0.0001;
    spec
}

#[test]
fn a_tiny_rendezvous_that_is_routed_again_is_still_not_got() {
    with_rig(slow_frames(), BY_GET, |rig| {
        rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).by_completion());
        rig.complete(rig.start(0, HOST, HOST, 8));
        assert_eq!((rig.world.calls(Call::Put), rig.world.calls(Call::Get)), (1, 0));
    });
}

#[test]
fn a_forced_close_at_any_step_of_a_tiny_rendezvous_fails_it_or_lets_it_through() {
    for side in 0..2 {
        let (mut steps, mut has_arrived) = (0, false);
        while !has_arrived {
            println!("side {side} aborts after {steps} steps");
            with_rig(slow_frames(), BY_GET, |rig| {
                rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).by_completion());
                let transfer = rig.start(0, HOST, HOST, 8);
                let closing = rig.connect(side);
                rig.step(steps);
                has_arrived = transfer.send.is_done();
                closing.abort();
                rig.until(|| transfer.send.is_done());
                rig.step(50);
                // A receive that the message never reached waits for any peer.
                transfer.receive.cancel();
                let errors = rig.outcome(transfer);
                let is_apt = |error: &Error| {
                    matches!(error, Error::Closed | Error::PeerLost(_) | Error::Unreachable(_) | Error::Cancelled)
                };
                assert!(errors.iter().flatten().all(is_apt), "{errors:?} after {steps} steps");
                assert!(errors[0].is_some() || errors[1].is_none(), "{errors:?} after {steps} steps");
                assert_eq!(rig.world.calls(Call::Get), 0);
            });
            steps += 1;
            assert!(steps < 1000, "it never arrives");
        }
    }
}

#[test]
fn no_last_piece_is_too_short_or_out_of_line() {
    let cases = [
        (Spec::rdma(), Operation::GET, Call::Get),
        (Spec::rdma(), Operation::PUT, Call::Put),
        (Spec::offer(), Operation::OFFER, Call::Fetch),
        (Spec::bulk(), Operation::BULK, Call::Bulk),
    ];
    for (spec, operation, call) in cases {
        for (least, most, alignment, rails) in [(65, 1000, 1, 1), (65, 1000, 64, 1), (333, 999, 8, 2), (1, 257, 128, 3)]
        {
            let mut spec = spec.clone();
            let claim = spec.transport[0].capability(operation);
            (claim.min_size, claim.max_size, claim.alignment) = (least, most, alignment);
            with_rig(spec.with_rails(rails), &[("rendezvous_threshold", "0"), ("route", operation.name())], |rig| {
                let near = |edge: u64| [edge - 1, edge, edge + 1, edge + least - 1, edge + least];
                for length in (1..5).flat_map(|pieces| near(pieces * most)).chain([least, least + 1]) {
                    rig.world.clear_tallies();
                    rig.carry(By::Tag, HOST, HOST, length as usize);
                    assert_eq!(rig.world.bytes(call), length, "{operation:?} of {least} to {most} on {rails}");
                }
            });
        }
    }
}

#[test]
fn a_buffer_that_is_out_of_line_goes_another_way() {
    let mut spec = Spec::rdma();
    spec.transport[0].capabilities[1..3].iter_mut().for_each(|claim| claim.alignment = 64);
    with_rig(spec, &[("rendezvous_threshold", "0")], |rig| {
        let skewed = (Place::Host, Shape::Flat(1));
        rig.carry(By::Tag, skewed, HOST, 200_000);
        rig.carry(By::Tag, HOST, skewed, 200_000);
        assert_eq!(rig.world.calls(Call::Get) + rig.world.calls(Call::Put), 0);
        rig.carry(By::Tag, HOST, HOST, 200_000);
        assert_eq!(rig.world.bytes(Call::Get), 200_000);
    });
}

#[test]
fn staged_pieces_keep_the_limits_of_the_lane_and_of_the_copies() {
    let mut spec = Spec::rdma().with_engine(1);
    for copy in &mut spec.engine[0].capabilities {
        (copy.min_size, copy.max_size, copy.alignment) = (100, 3000, 16);
    }
    with_rig(spec, &[("route", "get")], |rig| {
        for length in [100, 2992, 2993, 3000, 3001, 3091, 3092, 6000, 20_001] {
            rig.world.clear_tallies();
            rig.carry(By::Tag, DEVICE, DEVICE, length);
            assert_eq!(rig.world.bytes(Call::Get), length as u64);
        }
        let errors = rig.outcome(rig.start(0, DEVICE, DEVICE, 99));
        assert!(matches!(errors, [Some(Error::NoRoute(_)), Some(Error::NoRoute(_))]), "{errors:?}");
    });
}

#[test]
fn an_active_header_beyond_any_credit_arrives() {
    with_rig(Spec { max_delay: 0, ..Spec::frames() }, &[("unexpected_limit", "16k")], |rig| {
        let [endpoint, _] = rig.connected();
        for _ in 0..10 {
            let send = endpoint.send_active(ACTIVE, noise(1, 5000), ());
            // A program that polls rarely has every lane polled, and its starved peers fed, each time.
            rig.until(|| {
                std::thread::sleep(Duration::from_millis(5));
                !rig.take_active(1).is_empty()
            });
            rig.succeed(Box::new(send));
        }
    });
}

#[test]
fn senders_that_compute_leave_credit_for_the_next() {
    const MESSAGES: usize = 2000;
    with_rig(Spec::frames(), &[("unexpected_limit", "16M")], |rig| {
        let (receiver, mut senders) = (&rig.workers[1], Vec::new());
        for _ in 0..40 {
            let sender = rig.workers[0].context().worker().unwrap();
            let out = sender.connect(&receiver.address()).unwrap();
            (0..MESSAGES).for_each(|_| out.send(1, noise(1, 1000)).detach());
            let receives: Vec<_> = (0..MESSAGES).map(|_| receiver.receive(1, vec![0; 1000])).collect();
            let mut turns = 0;
            while !receives[MESSAGES - 1].is_done() {
                [&sender, receiver].into_iter().for_each(|worker| (0..20).for_each(|_| _ = worker.progress()));
                turns += 1;
                assert!(turns < MESSAGES / 10, "sender {} is held up", senders.len());
            }
            senders.push(sender);
        }
    });
}

#[test]
fn many_closes_each_end_once_their_send_is_received() {
    with_rig(Spec::offer(), &[], |rig| {
        let (closer, peers) = (&rig.workers[0], [(); 30].map(|()| rig.workers[1].context().worker().unwrap()));
        let closes = peers.each_ref().map(|peer| {
            let out = closer.connect(&peer.address()).unwrap();
            out.send(1, noise(1, 1 << 20)).detach();
            out.close()
        });
        for (peer, close) in peers.iter().zip(closes) {
            assert!(!close.is_done());
            let received = peer.receive(1, vec![0; 1 << 20]);
            step_until(&[closer, peer], || close.is_done() && received.is_done());
            assert!(close.wait().is_ok() && received.wait().unwrap().buffer == noise(1, 1 << 20));
        }
    });
}
