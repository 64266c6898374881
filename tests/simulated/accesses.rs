//! Puts and gets that their initiator copies by itself, and bursts that travel as lists.

use laneway::{Access, Endpoint, Error, Raw, RemoteRegion, Request};
use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault, Spec};
use laneway_testing::pair::step_until;

use crate::log::take_warnings;
use crate::memory::{Memory, Place, Shape, assert_same, is_blank, noise};
use crate::rig::{Rig, with_rig};

const PIECE: usize = 24;
const PIECES: usize = 1000;

/// Memory of many short pieces, with gaps between them.
fn pieces(rig: &Rig, seed: Option<usize>) -> Memory {
    let mut memory = Memory::blank(&rig.world, Place::Host, Shape::List(PIECES), PIECES * PIECE);
    seed.into_iter().for_each(|seed| memory.fill(noise(seed, PIECES * PIECE)));
    memory
}

type Post<'w> = fn(Endpoint<'w>, &RemoteRegion, u64, Raw) -> Request<'w, Raw>;

/// An access for each piece, with no poll between them.
fn burst<'w>(post: Post<'w>, out: Endpoint<'w>, remote: &RemoteRegion, local: &Memory) -> Vec<Request<'w, Raw>> {
    local.ranges().into_iter().zip(local.parts()).map(|(range, part)| post(out, remote, range.start, part)).collect()
}

/// Leaves requests to a flush, and ends that with only the first worker polling.
#[track_caller]
fn flush_alone(rig: &Rig, out: Endpoint, requests: Vec<Request<Raw>>) -> Result<(), Error> {
    requests.into_iter().for_each(Request::detach);
    let flush = out.flush();
    step_until(&[&rig.workers[0]], || flush.is_done());
    flush.wait().map(drop).map_err(Error::from)
}

#[test]
fn a_target_that_never_polls_is_read_and_written_in_lists() {
    with_rig(Spec::direct(), &[], |rig| {
        let (out, [target, source, sink]) = (rig.connect(0), [None, Some(1), None].map(|seed| pieces(rig, seed)));
        let (_region, remote) = rig.expose(1, &target);
        flush_alone(rig, out, burst(Endpoint::put, out, &remote, &source)).unwrap();
        assert_same(&target.read(), &source.read(), "put");
        flush_alone(rig, out, burst(Endpoint::get, out, &remote, &sink)).unwrap();
        assert_same(&sink.read(), &source.read(), "got");
        // The first eight of the first burst go alone.
        assert_eq!(rig.world.calls(Call::Direct) as usize, 8 + (PIECES - 8).div_ceil(64) + PIECES.div_ceil(64));
    });
}

#[test]
fn device_memory_is_staged_to_and_from_a_host_region_whose_owner_never_polls() {
    with_rig(Spec::direct().with_engine(1), &[], |rig| {
        for (shape, length) in
            [(Shape::List(PIECES), PIECES * PIECE), (Shape::List(3), 4 << 20), (Shape::Flat(1), 4 << 20)]
        {
            let [target, sink] = [Place::Host, Place::Device(0)].map(|it| Memory::blank(&rig.world, it, shape, length));
            let source = Memory::holding(&rig.world, Place::Device(0), shape, noise(1, length));
            let (out, (_region, remote)) = (rig.connect(0), rig.expose(1, &target));
            flush_alone(rig, out, burst(Endpoint::put, out, &remote, &source)).unwrap();
            assert_same(&target.read(), noise(1, length), "put");
            flush_alone(rig, out, burst(Endpoint::get, out, &remote, &sink)).unwrap();
            assert_same(&sink.read(), noise(1, length), "got");
        }
    });
}

#[test]
fn a_million_refused_pieces_do_not_overrun_their_target() {
    const COUNT: usize = 1 << 20;
    with_rig(Spec::direct(), &[], |rig| {
        let target = Memory::holding(&rig.world, Place::Host, Shape::Flat(0), noise(1, 2 * COUNT));
        let ([out, _], (_region, remote)) = (rig.connected(), rig.expose(1, &target));
        rig.world.refuse(Fault::all(Call::Direct, Code::RefusedBuffer).by_completion());
        let ranges: Vec<_> = (0..COUNT as u64).map(|at| 2 * at..2 * at + 1).collect();
        let gets: Vec<_> = ranges
            .chunks(1 << 16)
            .chain(ranges.chunks(1 << 16))
            .map(|it| out.get_list(&remote, it, vec![0; it.len()]))
            .collect();
        rig.until(|| gets.iter().all(Request::is_done));
        let got: Vec<u8> = gets.into_iter().flat_map(|get| get.wait().unwrap().buffer).collect();
        assert!(got.iter().eq(noise(1, 2 * COUNT).repeat(2).iter().step_by(2)));
    });
}

#[test]
fn cancelling_a_member_of_a_burst_needs_nothing_of_the_target() {
    for steps in 0..6 {
        with_rig(Spec::bulk(), &[("rendezvous_threshold", "100")], |rig| {
            let ([out, _], [target, source]) = (rig.connected(), [None, Some(1)].map(|seed| pieces(rig, seed)));
            let (_region, remote) = rig.expose(1, &target);
            let mut puts = burst(Endpoint::put, out, &remote, &source);
            rig.step(steps);
            let victim = puts.pop().unwrap();
            victim.cancel();
            step_until(&[&rig.workers[0]], || victim.is_done());
            puts.into_iter().for_each(|it| drop(rig.succeed(Box::new(it))));
            rig.succeed(Box::new(out.flush()));
            let spared = ..(PIECES - 1) * PIECE;
            assert_same(&target.read()[spared], &source.read()[spared], "put");
        });
    }
}

#[test]
fn a_burst_that_was_all_cancelled_holds_up_no_flush() {
    with_rig(Spec::frames(), &[], |rig| {
        let (out, [target, source]) = (rig.connect(0), [None, Some(1)].map(|seed| pieces(rig, seed)));
        let (_region, remote) = rig.expose(1, &target);
        let puts = burst(Endpoint::put, out, &remote, &source);
        puts.iter().for_each(Request::cancel);
        flush_alone(rig, out, puts).unwrap();
    });
}

#[test]
fn a_flush_reports_a_copy_that_failed_late_and_before_it() {
    with_rig(Spec::direct(), &[], |rig| {
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 100);
        let ([out, _], (_region, remote)) = (rig.connected(), rig.expose(1, &target));
        rig.world.refuse(Fault::all(Call::Direct, Code::Denied).by_completion());
        rig.world.pause("sim0");
        out.get(&remote, 0, vec![0; 100]).detach();
        rig.world.resume("sim0");
        rig.step(100);
        assert!(matches!(flush_alone(rig, out, Vec::new()), Err(Error::Denied(_))));
    });
}

#[test]
fn a_denial_fails_the_flush_behind_it_and_not_one_under_way() {
    with_rig(Spec::direct(), &[], |rig| {
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 100);
        let ([out, _], [(_kept, live), (closed, stale)]) =
            (rig.connected(), [1, 1].map(|side| rig.expose(side, &target)));
        closed.revoke();
        rig.world.pause("sim0");
        let flushes = [&live, &stale].map(|remote| (out.put(remote, 0, noise(1, 100)).detach(), out.flush()).1);
        rig.world.resume("sim0");
        let errors = flushes.map(|flush| rig.finish(Box::new(flush)).error);
        assert!(matches!(errors, [None, Some(Error::Denied(_))]), "{errors:?}");
    });
}

#[test]
fn a_forced_close_sends_no_refused_burst_again() {
    with_rig(Spec::direct(), &[], |rig| {
        let ([out, back], [target, source]) = (rig.connected(), [None, Some(1)].map(|seed| pieces(rig, seed)));
        let (_region, remote) = rig.expose(1, &target);
        rig.world.refuse(Fault::all(Call::Direct, Code::RefusedBuffer).by_completion());
        rig.world.pause("sim0");
        let puts = burst(Endpoint::put, out, &remote, &source);
        out.abandon();
        rig.world.resume("sim0");
        puts.into_iter().for_each(|it| assert_eq!(rig.finish(Box::new(it)).error, Some(Error::Closed)));
        rig.step(100);
        assert_eq!(back.counters().unwrap().received_messages, 0);
    });
}

#[test]
fn a_burst_through_the_target_takes_few_packets() {
    with_rig(Spec::frames(), &[], |rig| {
        let ([out, _], [target, source, sink]) = (rig.connected(), [None, Some(1), None].map(|it| pieces(rig, it)));
        let (_region, remote) = rig.expose(1, &target);
        rig.world.clear_tallies();
        for (post, local) in [(Endpoint::put as Post, &source), (Endpoint::get, &sink)] {
            burst(post, out, &remote, local).into_iter().for_each(|it| drop(rig.succeed(Box::new(it))));
            rig.succeed(Box::new(out.flush()));
        }
        assert_same(&sink.read(), &source.read(), "got back");
        let frames = rig.world.calls(Call::Frame) as usize;
        assert!(frames < PIECES / 10, "{frames} frames");
    });
}

#[test]
fn a_cancelled_member_of_a_burst_leaves_no_trace_and_spares_the_others() {
    for spec in [Spec::direct(), Spec::bulk()] {
        with_rig(spec, &[], |rig| {
            let ([out, _], [target, source]) = (rig.connected(), [None, Some(1)].map(|seed| pieces(rig, seed)));
            let (_region, remote) = rig.expose(1, &target);
            let (puts, victim) = (burst(Endpoint::put, out, &remote, &source), PIECES - 2);
            puts[victim].cancel();
            for (at, put) in puts.into_iter().enumerate() {
                assert_eq!(rig.finish(Box::new(put)).error, (at == victim).then_some(Error::Cancelled));
            }
            rig.succeed(Box::new(out.flush()));
            for (at, (found, put)) in target.read().chunks(PIECE).zip(source.read().chunks(PIECE)).enumerate() {
                assert!(if at == victim { is_blank(found) } else { found == put }, "piece {at}");
            }
        });
    }
}

#[test]
fn a_revoked_region_is_quiet_only_once_the_copies_have_ended_or_their_process_has() {
    for is_killed in [false, true] {
        with_rig(Spec::direct(), &[], |rig| {
            let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 100);
            let (region, remote) = rig.expose(1, &target);
            let (worker, process) = rig.world.spawn(|| rig.workers[0].context().worker().unwrap());
            let out = worker.connect(&rig.workers[1].address()).unwrap();
            rig.world.pause("sim0");
            let begun = out.put(&remote, 0, noise(1, 100));
            region.revoke();
            let late = out.put(&remote, 0, noise(2, 100));
            rig.step(20);
            assert!(!region.is_quiet() && !begun.is_done());
            assert!(matches!(late.wait().unwrap_err().error, Error::Denied(_)));
            if is_killed {
                rig.world.kill(&process);
                assert!(region.is_quiet());
            }
            rig.world.resume("sim0");
            step_until(&[&worker], || begun.is_done());
            assert_eq!((begun.wait().is_ok(), region.is_quiet()), (!is_killed, true));
            assert!(if is_killed { is_blank(&target.read()) } else { target.read() == noise(1, 100) });
        });
    }
}

#[test]
fn what_cannot_be_copied_directly_goes_through_the_target_with_one_warning() {
    let late = Fault::all(Call::Direct, Code::RefusedBuffer).after(3).by_completion();
    for fault in [Fault::all(Call::Grant, Code::Failed), Fault::all(Call::Attach, Code::Failed), late] {
        with_rig(Spec::direct(), &[], |rig| {
            rig.world.refuse(fault);
            let ([out, _], [target, source]) = (rig.connected(), [None, Some(1)].map(|seed| pieces(rig, seed)));
            let (_region, remote) = rig.expose(1, &target);
            burst(Endpoint::put, out, &remote, &source).into_iter().for_each(Request::detach);
            rig.succeed(Box::new(out.flush()));
            assert_same(&target.read(), &source.read(), "put");
            let warnings = take_warnings();
            assert!(matches!(&warnings[..], [one] if one.contains("its owner must poll")), "{warnings:?}");
        });
    }
}

#[test]
fn a_forced_route_governs_accesses_unless_it_is_told_not_to() {
    for (steers, calls) in [("true", 0), ("false", 1)] {
        with_rig(Spec::direct(), &[("route", "frames"), ("steer_accesses", steers)], |rig| {
            let target = Memory::holding(&rig.world, Place::Host, Shape::Flat(0), noise(1, 100));
            let (_region, remote) = rig.expose(1, &target);
            rig.succeed(Box::new(rig.connect(0).get(&remote, 0, vec![0; 100])));
            assert_eq!(rig.world.calls(Call::Direct), calls);
        });
    }
}

#[test]
fn an_adapter_uses_the_registration_of_a_local_region() {
    with_rig(Spec::rdma(), &[], |rig| {
        let ([out, _], length) = (rig.connected(), 100_000);
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), length);
        let (_region, remote) = rig.expose(1, &target);
        let local = rig.workers[0].context().register(noise(1, length).into(), Access::ALL).unwrap();
        rig.world.clear_tallies();
        for start in (0..length).step_by(1000) {
            out.put(&remote, start as u64, local.slice(start..start + 1000).unwrap()).detach();
        }
        flush_alone(rig, out, Vec::new()).unwrap();
        assert_same(&target.read(), noise(1, length), "put");
        let tally = [Call::Register, Call::Allocate].map(|call| rig.world.calls(call));
        assert_eq!((tally, rig.world.bytes(Call::Put)), ([0, 0], length as u64));
    });
}

#[test]
fn a_cancelled_flush_of_the_worker_leaves_a_denial_to_the_flush_behind_it() {
    with_rig(Spec::direct(), &[], |rig| {
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 100);
        let ([out, _], [(_kept, live), (closed, stale)]) = (rig.connected(), [1, 1].map(|it| rig.expose(it, &target)));
        closed.revoke();
        rig.world.pause("sim0");
        [&live, &stale].into_iter().for_each(|remote| out.put(remote, 0, noise(1, 100)).detach());
        let (whole, own) = (rig.workers[0].flush(), out.flush());
        whole.cancel();
        rig.world.resume("sim0");
        assert!(matches!(rig.finish(Box::new(own)).error, Some(Error::Denied(_))));
        rig.succeed(Box::new(out.flush()));
    });
}

#[test]
fn a_cancel_during_a_direct_copy_holds_when_that_copy_is_refused() {
    with_rig(Spec::direct(), &[], |rig| {
        let ([out, _], [target, sink]) = (rig.connected(), [Some(1), None].map(|seed| pieces(rig, seed)));
        let (_region, remote) = rig.expose(1, &target);
        rig.world.refuse(Fault::all(Call::Direct, Code::RefusedBuffer).by_completion());
        rig.world.pause("sim0");
        let get = out.get(&remote, 0, sink.parts()[0]);
        get.cancel();
        assert!(!get.is_done());
        rig.world.resume("sim0");
        step_until(&[&rig.workers[0]], || get.is_done());
        assert_eq!(get.wait().unwrap_err().error, Error::Cancelled);
    });
}
