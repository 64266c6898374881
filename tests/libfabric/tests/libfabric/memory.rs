//! Regions, and device memory.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;

use laneway::{Access, Raw};
use laneway_conformance::Subject;
use laneway_plugin_api::{Class, Code, Pointer, Registration, Span};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, settings, worker};

use crate::pretend_gpu;
use crate::processes::{Changes, MIB, contents};
use crate::rig::{Pair, assert_same, end};
use crate::setup::{on_each, set_variable};

on_each!(a_region_serves_workers_that_do_not_poll_whenever_they_were_made: tcp, efa, cxi);
on_each!(a_closed_region_is_denied_and_untouched);
on_each!(device_memory_moves_with_no_copy: efa);
on_each!(only_the_vendors_that_the_library_has_started_are_claimed_and_registered: efa);

fn a_region_serves_workers_that_do_not_poll_whenever_they_were_made(changes: Changes) {
    let (initiator, first) = (worker(changes), worker(changes));
    let region = first.context().register(vec![0; MIB], Access::READ | Access::WRITE).unwrap();
    let remote = initiator.context().open_remote(&region.key()).unwrap();
    for (seed, target) in [(1, &first), (2, &first.context().worker().unwrap())] {
        let endpoint = initiator.connect(&target.address()).unwrap();
        finish!([&initiator, target], endpoint.get(&remote, 0, vec![0; MIB])).unwrap();
        finish!([&initiator], endpoint.put(&remote, 0, pattern(seed, MIB))).unwrap();
        assert_same(
            &finish!([&initiator], endpoint.get(&remote, 0, vec![0; MIB])).unwrap().buffer,
            &pattern(seed, MIB),
        );
        assert_same(&contents(&region), &pattern(seed, MIB));
    }
}

fn a_closed_region_is_denied_and_untouched(changes: Changes) {
    for is_put in [true, false] {
        let (pair, mut memory) = (Pair::new(&[changes, &[("libfabric.keepalive", "2s")]].concat()), vec![7_u8; MIB]);
        // SAFETY: the memory outlives the region.
        let region = unsafe { pair.receiver().context().register_raw(memory.as_mut_ptr(), MIB, Access::ALL) }.unwrap();
        let remote = pair.sender.context().open_remote(&region.key()).unwrap();
        end!(pair, pair.out().get(&remote, 0, vec![0; MIB])).unwrap();
        drop(region);
        let access =
            if is_put { pair.out().put(&remote, 0, vec![1; MIB]) } else { pair.out().get(&remote, 0, vec![1; MIB]) };
        assert!(end!(pair, access).is_err() || end!(pair, pair.out().flush()).is_err());
        assert_same(&memory, &[7; MIB]);
    }
}

fn device_memory_moves_with_no_copy(changes: Changes) {
    set_variable("FI_HMEM", "system;cuda");
    let changes = [changes, &[("transports", "libfabric,pretend_gpu")]].concat();
    let pair = Pair::join(pretend_gpu::worker(&changes), Some(pretend_gpu::worker(&changes)));
    let bytes = pattern(7, 3 * MIB);
    let (from, into, length) = (pretend_gpu::allocate(&bytes), pretend_gpu::allocate(&vec![0; 3 * MIB]), 2 * MIB + 5);
    // SAFETY: the allocations last for ever, and nothing else uses them.
    let (source, sink) = unsafe { (Raw::new(from.add(1000), length), Raw::new(into.add(77), length)) };
    let receive = pair.receiver().receive(1, sink);
    end!(pair, pair.out().send(1, source)).unwrap();
    end!(pair, receive).unwrap();
    let mut arrived = vec![0; length];
    pretend_gpu::read(into as u64 + 77, &mut arrived);
    assert_same(&arrived, &bytes[1000..][..length]);
    assert_eq!(pretend_gpu::COPIED.load(SeqCst), 0);
}

fn only_the_vendors_that_the_library_has_started_are_claimed_and_registered(changes: Changes) {
    set_variable("FI_HMEM", "system;rocr");
    // SAFETY: the plugin is built with this very ABI.
    let subject = unsafe { Subject::link(laneway_libfabric::entry, "") }.unwrap().with_settings(settings(changes));
    let (device, file) = (subject.devices().unwrap().remove(0), tempfile::tempfile().unwrap());
    let memory = Span { address: std::ptr::without_provenance_mut(1 << 40), length: MIB };
    for (class, refusal) in [(Class::named("rocm"), None), (Class::named("cuda"), Some(Code::RefusedClasses))] {
        assert_eq!(device.capabilities.iter().any(|it| it.source.admits(&class)), refusal.is_none());
        let about = Pointer { dmabuf: file.as_raw_fd(), ..Pointer::of(class, memory) };
        // SAFETY: nobody gets the key.
        let made = unsafe { device.domain.as_ref().unwrap().register(memory, &about, Registration::READ) };
        assert_eq!(made.err().map(|cause| cause.code()), refusal);
    }
}
