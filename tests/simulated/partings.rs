//! Connections that begin or end at an awkward moment.

use std::time::{Duration, Instant};

use laneway::{Access, AtomicOp, Endpoint, Error};
use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault, Spec};
use laneway_testing::pair::step_until;

use crate::memory::{is_blank, noise};
use crate::rig::{ACTIVE, Rig, with_rig, worker};

const LONG: usize = 3 << 20;

fn dialed(rig: &Rig) -> [Endpoint<'_>; 2] {
    let listener = rig.workers[1].listen("127.0.0.1:7").unwrap();
    let out = rig.workers[0].dial("127.0.0.1:7", &[]).unwrap();
    rig.succeed(Box::new(listener.ready()));
    let back = listener.try_next().unwrap().accept(&[]).unwrap();
    [out, back].map(|endpoint| (rig.succeed(Box::new(endpoint.connected())), endpoint).1)
}

#[test]
fn two_closes_do_not_wait_for_each_others_unread_writes() {
    with_rig(Spec::offer(), &[], |rig| {
        let endpoints = dialed(rig);
        let writes = endpoints.map(|endpoint| endpoint.write(noise(1, LONG)));
        endpoints.map(|endpoint| endpoint.close()).into_iter().for_each(|close| drop(rig.succeed(Box::new(close))));
        assert!(writes.into_iter().all(|write| write.wait().is_err()));
    });
}

#[test]
fn a_message_that_outlives_a_clean_close_does_not_report_its_sender_lost() {
    with_rig(Spec::offer(), &[], |rig| {
        let [out, back] = dialed(rig);
        let (send, mut kept) = (out.send_active(ACTIVE, &[], noise(1, LONG)), None);
        rig.until(|| rig.take_active(1).pop().map(|message| kept = Some(message)).is_some());
        rig.succeed(Box::new(back.close()));
        assert_eq!(rig.finish(Box::new(send)).error, Some(Error::PeerClosed));
        rig.until(|| rig.world.leaks().iter().all(|held| !held.contains("link")));
        let receive = kept.unwrap().resume(&rig.workers[1]).unwrap().receive(vec![0; LONG]);
        assert_eq!(rig.finish(Box::new(receive)).error, Some(Error::PeerClosed));
    });
}

#[test]
fn a_write_that_crosses_its_readers_close_is_kept_for_a_connection_that_works() {
    for first in [0, 1] {
        with_rig(Spec::frames(), &[], |rig| {
            let [out, back] = rig.connected();
            back.close().detach();
            out.write("kept").detach();
            out.close().detach();
            rig.until(|| rig.world.leaks().is_empty());

            let early = rig.connect(first);
            rig.succeed(Box::new(early.send(1, "by a new link")));
            let back = rig.connect(1);
            assert_eq!(rig.succeed(Box::new(back.read(vec![0; 9]))).length, 4);
            if first == 1 {
                assert_eq!(rig.finish(Box::new(back.read(vec![0; 9]))).error, Some(Error::PeerClosed));
            }
            rig.succeed(Box::new(rig.connect(0).write("again")));
            rig.succeed(Box::new(rig.connect(0).flush()));
            assert_eq!(rig.succeed(Box::new(back.read(vec![0; 9]))).length, 5);
        });
    }
}

#[test]
fn a_put_that_its_adapter_has_begun_is_never_reported_as_taken_back() {
    with_rig(Spec::rdma(), &[], |rig| {
        let ([out, _], region) = (rig.connected(), rig.workers[1].context().allocate(LONG, Access::ALL).unwrap());
        let (remote, mut landed) = (rig.workers[0].context().open_remote(&region.key()).unwrap(), [0; 64]);
        region.write(0, &[crate::memory::BLANK; 64]).unwrap();
        rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).after(1).by_completion());
        let put = out.put(&remote, 0, noise(1, LONG));
        (0..100).for_each(|_| _ = rig.workers[0].progress());
        put.cancel();
        assert_eq!(rig.finish(Box::new(put)).error, Some(Error::Abandoned));
        region.read(0, &mut landed).unwrap();
        assert!(!is_blank(&landed));
    });
}

#[test]
fn a_refusal_that_meets_a_closing_worker_is_reported_as_the_close() {
    with_rig(Spec::rdma(), &[("close_timeout", "1s")], |rig| {
        let (leaving, region) = (worker(&rig.world, &[]), rig.workers[1].context().allocate(64, Access::ALL).unwrap());
        let (out, (report, reported)) =
            (leaving.connect(&rig.workers[1].address()).unwrap(), std::sync::mpsc::channel());
        laneway_testing::finish!([&leaving, &rig.workers[1]], out.connected()).unwrap();
        rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).by_completion());
        let put = out.put(&leaving.context().open_remote(&region.key()).unwrap(), 0, "late");
        put.then(move |_, outcome| report.send(outcome.err().map(Error::from)).unwrap());
        drop(leaving);
        assert_eq!(reported.try_recv(), Ok(Some(Error::Closed)));
    });
}

#[test]
fn an_adapter_whose_link_lost_the_race_still_does_a_regions_atomics() {
    with_rig(Spec::rdma().with_rails(2), &[], |rig| {
        let region = rig.workers[1].context().allocate(64, Access::ADAPTER_ATOMIC).unwrap();
        rig.world.pause("sim0");
        let out = rig.connect(0);
        rig.succeed(Box::new(out.connected()));
        rig.world.resume("sim0");
        let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
        rig.succeed(Box::new(out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64))));
        assert_eq!(rig.world.calls(Call::Atomic), 1);
    });
}

/// Two sides that connect at once have two links to set others up by. The one that breaks may hold a message.
#[test]
fn a_link_is_set_up_again_if_any_frame_of_its_set_up_is_lost() {
    // The first four frames are the hellos and the welcomes.
    for spared in 4..8 {
        with_rig(Spec::rdma().relayed(), &[], |rig| {
            rig.world.refuse(Fault::next(Call::Frame, Code::Failed).on("setup").after(spared));
            rig.connected();
        });
    }
}

#[test]
fn a_bulk_link_that_was_dropped_while_its_opener_computed_is_opened_again() {
    let mut spec = Spec::rdma().with_rails(2);
    spec.transport[0].capabilities.iter_mut().for_each(|claim| claim.latency_ns *= 2.0);
    with_rig(spec, &[("handshake_timeout", "50ms")], |rig| {
        let region = rig.workers[1].context().allocate(64, Access::ADAPTER_ATOMIC).unwrap();
        let ([out, _], remote) = (rig.connected(), rig.workers[0].context().open_remote(&region.key()).unwrap());
        rig.step(100);
        let (before, add) = (rig.world.calls(Call::Connect), out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)));
        let back = Instant::now() + Duration::from_millis(300);
        step_until(&[&rig.workers[1]], || Instant::now() > back);
        rig.succeed(Box::new(add));
        assert!(rig.world.calls(Call::Connect) > before, "the atomic took the control lane");
    });
}

#[test]
fn a_link_that_was_being_set_up_with_a_peers_aborted_connection_is_not_waited_for() {
    for (seed, steps) in (0..24).flat_map(|seed| (0..16).map(move |steps| (seed, steps))) {
        with_rig(Spec { seed, max_delay: 2, ..Spec::rdma().relayed() }, &[], |rig| {
            // The stayer's own hello reaches the other's second connection, whose welcome overtakes the first's end.
            rig.world.hold_next_accept();
            let [stayer, aborter] = [1, 0].map(|side| rig.connect(side));
            let poll_every_port = |side: usize| _ = (rig.workers[side].arm(), rig.workers[side].progress());
            (0..steps).for_each(|turn| poll_every_port(turn % 2));
            aborter.abort();
            rig.world.release_accepts();
            (0..20).for_each(|_| poll_every_port(0));
            poll_every_port(1);
            let error = rig.finish(Box::new(stayer.connected())).error;
            assert!(matches!(error, None | Some(Error::PeerLost(_))), "{error:?}");
        });
    }
}

#[test]
fn a_peer_that_had_opened_is_not_asked_again_for_ever_once_that_link_breaks() {
    for (seed, frames) in (0..24).flat_map(|seed| (0..4).map(move |frames| (seed, frames))) {
        with_rig(Spec { seed, max_delay: 2, ..Spec::frames() }, &[], |rig| {
            rig.world.hold_next_accept();
            rig.world.refuse(Fault::next(Call::Frame, Code::Failed).after(frames));
            let [slow, _quick] = [1, 0].map(|side| rig.connect(side));
            let poll_every_port = |side: usize| _ = (rig.workers[side].arm(), rig.workers[side].progress());
            (0..40).for_each(|turn| poll_every_port(turn % 2));
            rig.world.release_accepts();
            let error = rig.finish(Box::new(slow.connected())).error;
            assert!(matches!(error, None | Some(Error::PeerLost(_) | Error::Unreachable(_))), "{error:?}");
        });
    }
}

#[test]
fn a_close_that_was_given_up_leaves_a_later_failure_to_the_next_flush() {
    with_rig(Spec::frames(), &[], |rig| {
        let [out, _] = rig.connected();
        let region = rig.workers[1].context().register(vec![0; 8], Access::ALL).unwrap();
        let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
        region.revoke();
        let (_unmatched, patience) = (out.send_synchronous(1, "unmatched"), Duration::from_millis(20));
        out.close_within(patience).cancel();

        let (again, start) = (rig.connect(0), Instant::now());
        again.put(&remote, 0, "denied").detach();
        rig.until(|| start.elapsed() > 2 * patience);
        rig.step(100);
        assert!(matches!(rig.finish(Box::new(again.flush())).error, Some(Error::Denied(_))));
    });
}

#[test]
fn an_early_send_ends_before_its_answer_though_one_of_its_links_stands_still() {
    with_rig(Spec { queue: 1, ..Spec::offer().with_rails(2) }, &[], |rig| {
        rig.workers.iter().for_each(|worker| worker.send_early());
        rig.world.pause("sim0");
        let out = rig.connect(0);
        step_until(&[&rig.workers[0]], || rig.world.calls(Call::Connect) == 2);
        rig.world.resume("sim0");
        (0..1000).for_each(|_| _ = rig.workers[0].progress());
        rig.world.pause("sim0");
        let send = out.send_active(ACTIVE, &[], noise(1, 16_000));
        rig.until(|| !rig.take_active(1).is_empty());
        rig.connect(1).send_active(ACTIVE, &[], "answer").detach();
        rig.until(|| !rig.take_active(0).is_empty());
        assert!(send.is_done());
        rig.world.resume("sim0");
    });
}
