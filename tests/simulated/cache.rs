//! The registration cache. The simulated adapter pins nothing, so a stale entry shows as a registration not made.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use laneway::{Access, Capability, Raw};
use laneway_plugin_api::{Code, DeviceFlags, Operation};
use laneway_sim::{Call, DEVICE_MEMORY, Fault, Spec};
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::rig::{Rig, with_unlike_rig};

const LENGTH: usize = 256 << 10;
const LARGEST_PAGE: usize = 64 << 10;
/// Room round a mapping, so that it merges with no other and can move.
const MOAT: usize = 2 * LENGTH;

/// The cache is the process's, so these tests take turns.
fn with_cache(spec: Spec, limit: &str, test: impl FnOnce(&Rig, &dyn Fn(*mut u8) -> u64)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    with_unlike_rig(spec, [&[("registration_cache", limit)], &[]], |rig| {
        let [out, _] = rig.connected();
        let region = rig.workers[1].context().allocate(LENGTH, Access::ALL).unwrap();
        let remote = rig.workers[0].context().open_remote(&region.key()).unwrap();
        // Puts from an address, and counts the registrations that this took.
        test(rig, &|address| {
            rig.world.clear_tallies();
            // SAFETY: the tests keep the memory mapped during the put.
            rig.succeed(Box::new(out.put(&remote, 0, unsafe { Raw::new(address.wrapping_add(1), LENGTH / 2) })));
            assert_eq!(rig.world.bytes(Call::Put), LENGTH as u64 / 2);
            rig.world.calls(Call::Register)
        });
    });
}

fn map(at: *mut u8, length: usize, rights: i32, flags: i32) -> *mut u8 {
    // SAFETY: a fixed address is always within a range that the test has reserved.
    let mapped = unsafe { libc::mmap(at.cast(), length, rights, flags | MAP_ANONYMOUS, -1, 0) };
    assert_ne!(mapped, MAP_FAILED);
    mapped.cast()
}

fn map_at(at: *mut u8, length: usize) -> *mut u8 {
    map(at, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED)
}

fn island() -> *mut u8 {
    map_at(map(null_mut(), 3 * MOAT, PROT_NONE, MAP_PRIVATE).wrapping_add(MOAT), LENGTH)
}

fn registrations(rig: &Rig) -> usize {
    rig.world.leaks().iter().filter(|held| held.contains("a registration")).count()
}

#[test]
#[ignore = "needs userfaultfd"]
fn replaced_pages_are_registered_anew() {
    with_cache(Spec::rdma(), "1g", |_, put| {
        let (at, moves) = (island(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: each changes only the island and its moat.
        let replacements: [(&str, &dyn Fn() -> bool); 6] = unsafe {
            [
                ("munmap", &|| libc::munmap(at.cast(), LENGTH) == 0 && map_at(at, LENGTH) == at),
                ("a fixed mapping", &|| map_at(at, LENGTH) == at),
                ("one page", &|| map_at(at.add(LARGEST_PAGE), 4096) != at),
                ("MADV_DONTNEED", &|| libc::madvise(at.cast(), 4096, libc::MADV_DONTNEED) == 0),
                ("moving in", &|| libc::mremap(island().cast(), LENGTH, LENGTH, moves, at) == at.cast()),
                // This would fail if watching had split the mapping.
                ("moving out", &|| {
                    libc::mremap(at.cast(), LENGTH, LENGTH, moves, at.add(LENGTH)) != MAP_FAILED
                        && map_at(at, LENGTH) == at
                }),
            ]
        };
        assert_eq!([put(at), put(at)], [1, 0]);
        for (how, replace) in replacements {
            assert!(replace(), "{how}");
            assert_eq!([put(at), put(at)], [1, 0], "after {how}");
        }
    });
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_mapping_that_another_thread_is_still_unmapping_is_not_trusted() {
    with_cache(Spec::rdma(), "1g", |_, put| {
        let at = island();
        for _ in 0..300 {
            put(at);
            let address = at.expose_provenance();
            std::thread::scope(|scope| {
                // SAFETY: the island is this test's, and is mapped again before it is used.
                scope.spawn(|| unsafe { libc::munmap(address as *mut _, LENGTH) });
                // SAFETY: this maps nothing over what exists.
                let map_if_free = || unsafe {
                    let flags = MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
                    libc::mmap(at.cast(), LENGTH, PROT_READ | PROT_WRITE, flags, -1, 0) == at.cast()
                };
                laneway_testing::pair::step_until(&[], map_if_free);
                assert_eq!(put(at), 1);
            });
        }
    });
}

#[test]
#[ignore = "needs userfaultfd"]
fn ten_million_unmaps_grow_no_memory() {
    let resident =
        || std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<i64>().unwrap();
    with_cache(Spec::rdma(), "1g", |_, put| {
        let (at, elsewhere) = (island(), island());
        put(at);
        let before = resident();
        (0..10_000_000).for_each(|_| _ = map(elsewhere, 4096, PROT_NONE, MAP_PRIVATE | MAP_FIXED));
        assert_eq!(put(at), 0);
        // These are watched, and far more than the watcher has room to note.
        (0..20_000).for_each(|_| {
            // SAFETY: the page is the island's, and beyond what is put.
            assert_eq!(unsafe { libc::madvise(at.add(LENGTH - LARGEST_PAGE).cast(), 4096, libc::MADV_DONTNEED) }, 0)
        });
        assert!(resident() - before < 64, "{} more pages are resident", resident() - before);
        assert_eq!([put(at), put(at)], [1, 0]);
    });
}

#[test]
#[ignore = "needs userfaultfd"]
fn unmapped_memory_is_let_go_with_no_further_transfer() {
    with_cache(Spec::rdma(), "1g", |rig, put| {
        let (at, before) = (island(), registrations(rig));
        put(at);
        assert_eq!(registrations(rig), before + 1);
        map_at(at, LENGTH);
        rig.until(|| registrations(rig) == before);
    });
}

#[test]
fn shared_memory_is_never_kept() {
    with_cache(Spec::rdma(), "1g", |_, put| {
        let at = map(null_mut(), LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED);
        assert_eq!([put(at), put(at)], [1, 1]);
    });
}

fn paging() -> Spec {
    let mut spec = Spec::rdma();
    spec.transport[0].flags = spec.transport[0].flags | DeviceFlags::ON_DEMAND;
    spec
}

#[test]
fn an_adapter_that_pages_on_demand_locks_nothing_and_so_has_no_limit() {
    with_cache(paging(), "300k", |rig, put| {
        let ([a, b, c], before) = ([(); 3].map(|()| island()), registrations(rig));
        assert_eq!([put(a), put(b), put(map_at(a, LENGTH)), put(c), put(a), put(b)], [1, 1, 0, 1, 0, 0]);
        assert_eq!(registrations(rig), before + 3);
    });
}

#[test]
fn a_refused_registration_empties_the_cache_and_is_tried_again() {
    with_cache(paging(), "1g", |rig, put| {
        let before = registrations(rig);
        put(island());
        rig.world.refuse(Fault::next(Call::Register, Code::Exhausted));
        assert_eq!((put(island()), registrations(rig)), (1, before + 1));
    });
}

#[test]
fn device_memory_is_kept_until_its_buffer_is_freed() {
    let mut spec = Spec::rdma().with_engine(1);
    let host = *spec.transport[0].capability(Operation::PUT);
    spec.transport[0].capabilities.push(Capability { source: DEVICE_MEMORY, ..host });
    with_cache(spec, "1g", |rig, put| {
        let (buffer, before) = (rig.world.device_buffer(0, LENGTH), registrations(rig));
        assert_eq!([put(buffer.address()), put(buffer.address().wrapping_add(100))], [1, 0]);
        drop(buffer);
        rig.until(|| registrations(rig) == before);
    });
}
