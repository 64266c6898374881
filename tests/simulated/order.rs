//! Flush, fence and notification wait for the copy into device memory.

use laneway::{AtomicOp, Capability, Endpoint, Error, Operation, RemoteRegion};
use laneway_plugin_api::Code;
use laneway_sim::{Call, DEVICE_MEMORY, Fault, Spec};

use crate::memory::{Memory, Pending, Place, Shape, assert_same, is_blank, noise};
use crate::rig::{Rig, with_rig};

/// Far more steps than anything takes that does not wait for the device.
const AMPLE: usize = 300;

/// With a region in a paused device, for a put that is eager and for one that is not.
fn with_paused_target(test: impl Fn(&Rig, Endpoint, &RemoteRegion, &Memory, &Memory)) {
    let specs = [Spec::bulk(), Spec::offer(), Spec::rdma()].map(|spec| Spec { engine: Spec::staged().engine, ..spec });
    for (spec, length) in specs.iter().flat_map(|spec| [(spec, 8), (spec, 200_000)]) {
        println!("{length} bytes on {:?}", spec.transport[0].capabilities[1].operation);
        with_rig(spec.clone(), &[("rendezvous_threshold", "1000")], |rig| {
            let source = Memory::holding(&rig.world, Place::Host, Shape::Flat(0), noise(1, length));
            let target = Memory::blank(&rig.world, Place::Device(0), Shape::Flat(0), length);
            let (region, remote) = rig.expose(1, &target);
            rig.world.pause("simdev0");
            test(rig, rig.connected()[0], &remote, &source, &target);
            rig.until(|| region.is_quiet());
        });
    }
}

/// Requires that `request` ends only once the device goes on, and the target is filled by then.
fn assert_waits(rig: &Rig, request: Pending, source: &Memory, target: &Memory) {
    rig.step(AMPLE);
    assert!(!request.is_done() && is_blank(&target.read()));
    rig.world.resume("simdev0");
    rig.succeed(request);
    assert_same(&target.read(), &source.read(), "the target");
}

#[test]
fn a_flush_waits_for_the_device() {
    with_paused_target(|rig, endpoint, remote, source, target| {
        endpoint.put(remote, 0, source.parts()[0]).detach();
        assert_waits(rig, Box::new(endpoint.flush()), source, target);
    });
}

#[test]
fn a_workers_flush_waits_for_the_device() {
    with_paused_target(|rig, endpoint, remote, source, target| {
        endpoint.put(remote, 0, source.parts()[0]).detach();
        assert_waits(rig, Box::new(rig.workers[0].flush()), source, target);
    });
}

#[test]
fn a_close_waits_for_the_device() {
    with_paused_target(|rig, endpoint, remote, source, target| {
        endpoint.put(remote, 0, source.parts()[0]).detach();
        assert_waits(rig, Box::new(endpoint.close()), source, target);
    });
}

#[test]
fn a_notification_waits_for_the_device() {
    with_paused_target(|rig, endpoint, remote, source, target| {
        let put = endpoint.put_notify(remote, 0, source.parts()[0], 7);
        assert_waits(rig, Box::new(rig.workers[1].receive(7, ())), source, target);
        rig.succeed(Box::new(put));
    });
}

#[test]
fn an_atomic_behind_a_fence_waits_for_the_device() {
    with_paused_target(|rig, endpoint, remote, source, target| {
        let flag = Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 8);
        let (_region, remote_flag) = rig.expose(1, &flag);
        endpoint.put(remote, 0, source.parts()[0]).detach();
        endpoint.fence().unwrap();
        let raise = endpoint.fetch_atomic(&remote_flag, 0, AtomicOp::Swap(1_u64));
        rig.step(AMPLE);
        assert!(is_blank(&flag.read()));
        assert_waits(rig, Box::new(raise), source, target);
        assert_eq!(flag.read(), 1_u64.to_ne_bytes());
    });
}

#[test]
fn a_flush_reports_a_put_whose_copy_failed() {
    with_paused_target(|rig, endpoint, remote, source, _| {
        rig.world.resume("simdev0");
        rig.world.refuse(Fault::next(Call::Copy, Code::Failed).by_completion());
        endpoint.put(remote, 0, source.parts()[0]).detach();
        let error = rig.finish(Box::new(endpoint.flush())).error;
        assert!(matches!(&error, Some(Error::NoRoute(text)) if text.contains("refused Copy")), "{error:?}");
        rig.succeed(Box::new(endpoint.flush()));
    });
}

#[test]
fn the_flush_after_a_failed_put_reports_it_though_an_earlier_flush_was_waiting() {
    with_paused_target(|rig, endpoint, remote, source, _| {
        rig.world.refuse(Fault::next(Call::Copy, Code::Failed).after(1).by_completion());
        endpoint.put(remote, 0, &[1; 8]).detach();
        let first = endpoint.flush();
        endpoint.put(remote, 0, source.parts()[0]).detach();
        let second = endpoint.flush();
        rig.step(AMPLE);
        rig.world.resume("simdev0");
        let errors = [first, second].map(|flush| rig.finish(Box::new(flush)).error);
        assert!(matches!(errors, [_, Some(Error::NoRoute(_))]), "{errors:?}");
    });
}

#[test]
fn a_flush_waits_for_an_offered_put_that_its_target_stages() {
    let mut spec = Spec::offer().with_engine(1);
    let offer = *spec.transport[0].capability(Operation::OFFER);
    let takes_no_lists = Capability { source: DEVICE_MEMORY, destination: DEVICE_MEMORY, max_list: 1, ..offer };
    spec.transport[0].capabilities.push(takes_no_lists);
    with_rig(spec, &[], |rig| {
        let source = Memory::holding(&rig.world, Place::Device(0), Shape::Flat(0), noise(1, 1000));
        let target = Memory::blank(&rig.world, Place::Device(0), Shape::List(4), 1000);
        let ((region, remote), [endpoint, _]) = (rig.expose(1, &target), rig.connected());
        rig.world.pause("simdev0");
        endpoint.put_list(&remote, &target.ranges(), source.parts()[0]).detach();
        assert_waits(rig, Box::new(endpoint.flush()), &source, &target);
        rig.until(|| region.is_quiet());
    });
}

#[test]
fn a_workers_flush_that_is_cancelled_leaves_a_puts_failure_to_the_next() {
    with_rig(Spec::frames(), &[], |rig| {
        let ([out, _], target) = (rig.connected(), Memory::blank(&rig.world, Place::Host, Shape::Flat(0), 8));
        let (revoked, remote) = rig.expose(1, &target);
        drop(revoked);
        rig.succeed(Box::new(out.put(&remote, 0, "too late")));
        let flush = rig.workers[0].flush();
        flush.cancel();
        assert_eq!(rig.finish(Box::new(flush)).error, Some(Error::Cancelled));
        rig.step(AMPLE);
        assert!(matches!(rig.finish(Box::new(rig.workers[0].flush())).error, Some(Error::Denied(_))));
        rig.succeed(Box::new(out.flush()));
    });
}
