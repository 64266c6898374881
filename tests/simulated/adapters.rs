//! What an RDMA adapter adds: accesses that need no polling target, its own atomics, and set-up over another network.

use laneway::{Access, AtomicOp, Error, Raw};
use laneway_plugin_api::{Code, DeviceFlags, Operation, Registration};
use laneway_sim::{Call, Fault, Spec};
use laneway_testing::pair::step_until;

use crate::memory::{Memory, Pending, Place, Shape, assert_same, noise};
use crate::rig::{Rig, with_rig, with_unlike_rig};

/// Ends a request with only the first worker polling.
#[track_caller]
fn alone(rig: &Rig, request: Pending) -> crate::memory::Ended {
    step_until(&[&rig.workers[0]], || request.is_done());
    request.end()
}

#[test]
fn puts_gets_and_flushes_need_no_polling_target() {
    let shapes = [Shape::Flat(3), Shape::List(5)];
    for (shape, length) in shapes.into_iter().flat_map(|shape| [100, 4096, 30_000, 3 << 20].map(|it| (shape, it))) {
        with_rig(Spec::rdma(), &[], |rig| {
            let [out, _] = rig.connected();
            let target = Memory::blank(&rig.world, Place::Host, Shape::List(3), length);
            let ((_region, remote), ranges) = (rig.expose(1, &target), target.ranges());
            let source = Memory::holding(&rig.world, Place::Host, shape, noise(1, length));
            assert_eq!(alone(rig, post!(from source, |it| out.put_list(&remote, &ranges, it))).error, None);
            assert_eq!(alone(rig, Box::new(out.flush())).error, None);
            assert_same(&target.read(), noise(1, length), "put");
            // The adapter gets no fewer than 65 bytes at a time.
            if length > 100 {
                let sink = Memory::blank(&rig.world, Place::Host, shape, length);
                assert_eq!(alone(rig, post!(into sink, |it| out.get_list(&remote, &ranges, it))).error, None);
                assert_same(&sink.read(), noise(1, length), "got");
            }
        });
    }
}

#[test]
fn what_an_adapter_only_gets_into_is_not_opened_to_the_peer() {
    let mut spec = Spec::rdma();
    spec.transport[0].flags = spec.transport[0].flags | DeviceFlags::LOCAL_WRITE;
    spec.transport[0].capabilities.retain(|it| it.operation != Operation::PUT);
    with_rig(spec, &[], |rig| {
        let ([out, back], sink) = (rig.connected(), vec![0; 1 << 20]);
        let (first, mut rights) = (sink.as_ptr(), 0);
        let (send, receive) = (out.send(1, noise(1, 1 << 20).to_vec()), back.receive(1, sink));
        rig.until(|| {
            rights |= rig.world.rights_at(first);
            send.is_done() && receive.is_done()
        });
        assert_eq!(rights, Registration::LOCAL_WRITE);
        assert_same(&receive.wait().unwrap().buffer, noise(1, 1 << 20), "received");
    });
}

#[test]
fn a_burst_of_short_puts_registers_nothing_and_keeps_its_fences() {
    with_rig(Spec::rdma(), &[], |rig| {
        let [out, _] = rig.connected();
        let region = rig.workers[1].context().allocate(8000, Access::ALL).unwrap();
        let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
        out.put(&remote, 0, "first").detach();
        rig.world.clear_tallies();
        for round in 1..=2 {
            out.fence().unwrap();
            (0..1000).for_each(|at| out.put(&remote, at as u64 * 8, &noise(round, 8000)[at * 8..][..8]).detach());
        }
        assert_eq!(alone(rig, Box::new(out.flush())).error, None);
        let mut found = vec![0; 8000];
        region.read(0, &mut found).unwrap();
        assert_same(&found, noise(2, 8000), "the second round");
        assert_eq!((rig.world.calls(Call::Put) >= 2000, rig.world.calls(Call::Register)), (true, 0));
    });
}

#[test]
fn the_target_serves_what_an_adapter_would_not_register() {
    with_rig(Spec::rdma(), &[], |rig| {
        let [out, _] = rig.connected();
        let target = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 50_000);
        let (_region, remote) = rig.expose(1, &target);
        rig.world.refuse(Fault::all(Call::Register, Code::Exhausted));
        let (_unregistered, served) = rig.expose(1, &target);
        for (seed, remote) in [(1, remote), (2, served)] {
            out.put(&remote, 0, noise(seed, 50_000)).detach();
            rig.succeed(Box::new(out.flush()));
            assert_same(&target.read(), noise(seed, 50_000), seed);
        }
    });
}

#[test]
fn the_target_serves_what_an_adapter_turns_down_midway() {
    with_rig(Spec::rdma(), &[], |rig| {
        let [out, _] = rig.connected();
        let [target, sink] = [(); 2].map(|()| Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 3 << 20));
        let (_region, remote) = rig.expose(1, &target);
        rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).after(1).by_completion());
        out.put(&remote, 0, noise(1, 3 << 20)).detach();
        rig.succeed(Box::new(out.flush()));
        assert_same(&target.read(), noise(1, 3 << 20), "put");
        rig.world.refuse(Fault::next(Call::Get, Code::RefusedBuffer).after(1));
        rig.succeed(Box::new(out.get(&remote, 0, sink.parts()[0])));
        assert_same(&sink.read(), noise(1, 3 << 20), "got");
    });
}

#[test]
fn a_put_that_the_adapter_fails_also_fails_the_flush() {
    with_rig(Spec::rdma(), &[], |rig| {
        let [out, _] = rig.connected();
        let region = rig.workers[1].context().allocate(64, Access::ALL).unwrap();
        rig.world.refuse(Fault::next(Call::Put, Code::Denied).by_completion());
        let put = out.put(&rig.workers[0].context().open_remote(&region.key()).unwrap(), 0, "lost");
        assert!(matches!(alone(rig, Box::new(out.flush())).error, Some(Error::Denied(_))));
        assert!(matches!(put.wait().unwrap_err().error, Error::Denied(_)));
    });
}

#[test]
fn everyone_goes_through_the_adapter_that_does_a_regions_atomics() {
    for spec in [Spec::rdma(), Spec::rdma().with_rails(2).relayed()] {
        with_rig(spec, &[], |rig| {
            let (owner, [out, _]) = (&rig.workers[1], rig.connected());
            let region = owner.context().allocate(64, Access::ADAPTER_ATOMIC).unwrap();
            assert!(region.atomic(8, AtomicOp::Add(1_u64)).unwrap_err().to_string().contains("adapter"));
            let myself = owner.connect(&owner.address()).unwrap();
            for (endpoint, side) in [(out, 0), (myself, 1)] {
                let remote = rig.workers[side].context().open_remote(&region.key()).unwrap();
                (0..50).for_each(|_| endpoint.atomic(&remote, 8, AtomicOp::Add(2_u64)).detach());
                rig.succeed(Box::new(endpoint.flush()));
            }
            let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
            assert_eq!(alone(rig, Box::new(out.fetch_atomic(&remote, 8, AtomicOp::Swap(0_u64)))).value, 200);
            assert_eq!(rig.world.calls(Call::Atomic), 101);
        });
    }
}

#[test]
fn an_adapters_atomics_fail_clearly_where_there_is_none() {
    with_rig(Spec::bulk(), &[], |rig| {
        let error = rig.workers[0].context().allocate(64, Access::ADAPTER_ATOMIC).unwrap_err();
        assert!(error.to_string().contains("no adapter here"), "{error}");
    });
}

#[test]
fn the_target_relays_the_atomics_of_a_peer_that_lacks_its_adapter() {
    with_unlike_rig(Spec::rdma().relayed(), [&[("devices", "setup")], &[]], |rig| {
        let region = rig.workers[1].context().register(vec![0; 64], Access::ALL | Access::ADAPTER_ATOMIC).unwrap();
        let (out, remote) = (rig.connect(0), rig.workers[0].context().open_remote(&region.key()).unwrap());
        let read = || rig.succeed(Box::new(out.fetch_atomic(&remote, 0, AtomicOp::Or(0_u64)))).value;
        (0..50).for_each(|_| out.atomic(&remote, 0, AtomicOp::Add(2_u64)).detach());
        // The target serves this get by itself, and would be done long before its adapter.
        out.fence().unwrap();
        let get = out.get(&remote, 0, vec![0; 8]);
        step_until(&[&rig.workers[0], &rig.workers[1]], || get.is_done());
        assert_eq!(get.wait().unwrap().buffer, 100_u64.to_ne_bytes());
        assert_eq!(read(), 100);
        assert_eq!(rig.world.calls(Call::Atomic), 51);

        // The link through which it relays is made again after a failure.
        rig.world.refuse(Fault::next(Call::Atomic, Code::Failed));
        let failed = rig.finish(Box::new(out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64))));
        assert!(matches!(failed.error, Some(Error::Failed(text)) if text.contains("to its adapter")));
        assert_eq!(read(), 100);
    });
}

#[test]
fn a_relayed_atomic_holds_its_region_and_its_senders_flush() {
    with_unlike_rig(Spec::rdma().relayed(), [&[("devices", "setup")], &[]], |rig| {
        let open = || rig.workers[1].context().register(vec![0; 8], Access::ALL | Access::ADAPTER_ATOMIC).unwrap();
        let (out, regions) = (rig.connect(0), [open(), open()]);
        let remotes = regions.each_ref().map(|it| rig.workers[0].context().open_remote(&it.key()).unwrap());
        rig.succeed(Box::new(out.fetch_atomic(&remotes[0], 0, AtomicOp::Add(0_u64))));
        rig.world.pause("sim0");
        let [cancelled, kept] = remotes.each_ref().map(|remote| out.fetch_atomic(remote, 0, AtomicOp::Add(5_u64)));
        rig.step(100);
        cancelled.cancel();
        regions[0].revoke();
        let flush = out.flush();
        rig.step(100);
        assert!(!flush.is_done() && !regions[0].is_quiet());
        rig.world.resume("sim0");
        rig.succeed(Box::new(kept));
        rig.succeed(Box::new(flush));
        assert_eq!(regions.map(|region| region.into_vec().unwrap()), [5_u64.to_ne_bytes(); 2]);
    });
}

#[test]
fn the_cpu_can_keep_the_atomics_of_four_bytes() {
    with_rig(Spec::rdma(), &[], |rig| {
        let region = rig.workers[1].context().register(vec![0; 64], Access::WIDE_ADAPTER_ATOMIC).unwrap();
        let ([out, _], remote) = (rig.connected(), rig.workers[0].context().open_remote(&region.key()).unwrap());
        assert_eq!(region.atomic(8, AtomicOp::Add(3_u32)), Ok(0));
        assert_eq!(rig.succeed(Box::new(out.fetch_atomic(&remote, 8, AtomicOp::Add(1_u32)))).value, 3);
        assert_eq!(rig.world.calls(Call::Atomic), 0);
        assert_eq!(alone(rig, Box::new(out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)))).value, 0);
        assert_eq!(rig.world.calls(Call::Atomic), 1);
    });
}

#[test]
fn a_network_that_may_not_carry_data_still_sets_links_up() {
    let adapter_alone = &[("devices", "sim0")][..];
    for changes in [[adapter_alone; 2], [adapter_alone, &[]], [&[], adapter_alone]] {
        with_unlike_rig(Spec::rdma().relayed(), changes, |rig| {
            let [out, back] = rig.connected();
            rig.world.clear_tallies();
            let mut sink = vec![0; 100_000];
            // SAFETY: the vector outlives the request.
            let receive = back.receive(1, unsafe { Raw::host(sink.as_mut_ptr(), sink.len()) });
            out.send(1, noise(1, 100_000)).detach();
            rig.succeed(Box::new(receive));
            assert_same(&sink, noise(1, 100_000), "received");
            assert_eq!(rig.world.bytes_on("setup", Call::Frame), 0);
        });
    }
}

#[test]
fn a_network_that_only_sets_up_is_no_last_resort() {
    with_rig(Spec::rdma().relayed(), &[("devices", "sim0")], |rig| {
        rig.world.refuse(Fault::all(Call::Connect, Code::Unreachable).on("sim0"));
        let error = rig.finish(Box::new(rig.connect(0).send(1, "unsent"))).error.unwrap().to_string();
        assert!(error.contains("the test refused") && error.contains("only set other links up"), "{error}");
    });
}

#[test]
fn a_peer_that_computes_in_mid_set_up_still_gets_the_adapter() {
    with_rig(Spec::rdma().relayed(), &[("handshake_timeout", "200ms")], |rig| {
        let connected = rig.connect(0).connected();
        rig.until(|| rig.world.tallies().iter().any(|it| it.call == Call::Connect && it.device == "sim0"));
        let begun = std::time::Instant::now();
        step_until(&[&rig.workers[0]], || begun.elapsed().as_millis() > 400);
        rig.succeed(Box::new(connected));
        assert!(rig.connect(0).route(8).unwrap().contains("sim0"));
    });
}

#[test]
fn the_route_of_an_access_names_its_adapter() {
    with_rig(Spec::rdma(), &[], |rig| {
        let region = rig.workers[1].context().register(vec![0; 64], Access::ALL).unwrap();
        let ([out, _], remote) = (rig.connected(), rig.workers[0].context().open_remote(&region.key()).unwrap());
        assert_eq!(out.route_of_put(&remote, 8).unwrap(), "adapter sim/sim0 put");
        assert_eq!(out.route_of_get(&remote, 8).unwrap(), "adapter sim/sim0 get");
    });
}

#[test]
fn a_cancel_that_an_adapter_ignores_holds_when_the_target_is_asked_in_its_place() {
    with_rig(Spec::rdma(), &[], |rig| {
        let [out, _] = rig.connected();
        let [target, local] = [(); 2].map(|()| Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 30_000));
        let (_region, remote) = rig.expose(1, &target);
        rig.world.refuse(Fault::next(Call::Get, Code::RefusedBuffer).by_completion());
        let get = out.get(&remote, 0, local.parts()[0]);
        get.cancel();
        assert_eq!(alone(rig, Box::new(get)).error, Some(Error::Cancelled));

        rig.world.refuse(Fault::next(Call::Put, Code::RefusedBuffer).by_completion());
        let put = out.put(&remote, 0, local.parts()[0]);
        put.cancel();
        assert_eq!(alone(rig, Box::new(put)).error, Some(Error::Abandoned));
    });
}
