//! Registration: stale pages, revoked regions, and the limit on locked memory.

use std::ptr;

use laneway::{Access, Error, Raw};
use laneway_testing::pair::{pattern, settings, worker};
use laneway_testing::sandbox::{Child, alone};

use crate::guest::{Guest, RXE0, RXE1, refusal, run};
use crate::log::take_warnings;
use crate::processes::assert_says;
use crate::rig::{Pair, assert_matches, assert_same, contents, end, error};

/// A size that nothing else registers.
const LENGTH: usize = 37 * 4096;

/// Fresh pages, in place of any that are at a non-null `address`.
unsafe fn map(address: *mut u8) -> *mut u8 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | if address.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: the caller owns what is replaced.
    let mapped = unsafe { libc::mmap(address.cast(), LENGTH, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.cast()
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_send_from_replaced_pages_carries_the_new_bytes() {
    let guest = Guest::enter();
    take_warnings();
    let pair = guest.pair(&[("route", "get"), ("rendezvous_threshold", "0")]);
    assert_says(pair.out().route(LENGTH as u64).unwrap(), &["get"]);
    assert_eq!(take_warnings(), [""; 0]);
    // SAFETY: the pages are this test's own, and no request has them while they are written or replaced.
    unsafe {
        let (address, mut seed) = (map(ptr::null_mut()), 0);
        let mut send = || {
            seed += 1;
            address.copy_from(pattern(seed, LENGTH).as_ptr(), LENGTH);
            let send = pair.out().send(1, Raw::host(address, LENGTH));
            let received = end!(pair, pair.receiver().receive(1, vec![0; LENGTH])).unwrap();
            assert_same(&received.buffer, &pattern(seed, LENGTH));
            end!(pair, send).unwrap();
        };
        send();
        let registrations = run("rdma", &["resource", "show", "mr", "dev", "rxe0"]);
        assert!(registrations.contains(&format!("mrlen {LENGTH} ")), "nothing is cached: {registrations}");
        let replacements: [&dyn Fn() -> bool; 4] = [
            &|| libc::munmap(address.cast(), LENGTH) == 0 && map(address) == address,
            &|| map(address) == address,
            &|| {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                libc::mremap(map(ptr::null_mut()).cast(), LENGTH, LENGTH, flags, address) == address.cast()
            },
            &|| libc::madvise(address.add(4096).cast(), 4096, libc::MADV_DONTNEED) == 0,
        ];
        for replace in replacements {
            assert!(replace());
            send();
            send();
        }
    }
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn the_adapter_denies_a_put_to_a_revoked_region() {
    let guest = Guest::enter();
    let pair = guest.pair(&[]);
    let region = pair.receiver().context().register(vec![0; LENGTH], Access::ALL).unwrap();
    let remote = pair.sender.context().open_remote(&region.key()).unwrap();
    region.revoke();
    let put = end!(pair, pair.out().put(&remote, 0, vec![1; LENGTH])).map(drop).map_err(|failed| failed.error);
    let outcome = put.and_then(|()| end!(pair, pair.out().flush()).map(drop).map_err(|failed| failed.error));
    assert_says(outcome.unwrap_err(), &["denied"]);
    assert_same(&contents(&region), &[0; LENGTH]);
    assert_matches!(error(end!(pair, pair.back().receive(1, ()))), Error::PeerLost(_));
}

/// Runs `test` as an ordinary user who may lock that many bytes.
fn with_locked_memory(limit: u64, test: impl FnOnce()) {
    const NOBODY: u32 = 65534;
    let _guest = Guest::enter();
    alone(|| {
        let child = Child::fork(|_| {
            // SAFETY: these change only this child.
            unsafe {
                assert_eq!(
                    libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: limit, rlim_max: limit }),
                    0
                );
                assert_eq!((libc::setuid(NOBODY), libc::prctl(libc::PR_SET_DUMPABLE, 1)), (0, 0));
            }
            take_warnings();
            test();
        });
        child.join();
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn too_little_locked_memory_is_one_warning_and_an_error_only_if_nothing_else_is_allowed() {
    const REMEDY: &[&str] = &["limit of 64 KiB", "ulimit -l"];
    with_locked_memory(64 << 10, || {
        let context = laneway::open_with(settings(&[("devices", "rxe0,rxe1,lo")])).unwrap();
        Pair::join(context.worker().unwrap(), context.worker().ok()).assert_works();
        let warnings = take_warnings();
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert_says(&warnings[0], REMEDY);

        assert_says(refusal(&worker(RXE0), &worker(RXE1)), REMEDY);
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_message_longer_than_the_limit_on_locked_memory_arrives() {
    const LIMIT: usize = 8 << 20;
    with_locked_memory(LIMIT as u64, || {
        let (pair, payload) = (Pair::join(worker(RXE0), Some(worker(RXE1))), pattern(1, LIMIT + 1));
        let send = pair.out().send(1, payload.clone());
        assert_same(&end!(pair, pair.receiver().receive(1, vec![0; LIMIT + 1])).unwrap().buffer, &payload);
        end!(pair, send).unwrap();
    });
}
