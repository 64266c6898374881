//! Messages beyond 4 GiB, between buffers that are mostly the same few pages over and over.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use laneway::Raw;
use laneway_testing::pair::{pattern, worker};
use laneway_testing::sandbox::{PATIENCE, alone};

use crate::rig::*;

/// It does not divide 4 GiB, so an offset that wraps round finds other bytes.
const PERIOD: usize = 15 * MIB;
const REPEATS: usize = (4 << 30) / PERIOD;
/// Pages of its own, from a little before the 4 GiB mark.
const TAIL: usize = 8 * MIB + 13;
const LENGTH: usize = REPEATS * PERIOD + TAIL;

/// Mapped until the process ends.
struct Buffer(*mut u8);

impl Buffer {
    fn new() -> Buffer {
        const RIGHTS: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the descriptor is new, and the fixed mappings lie within the one that is made first.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let start = libc::mmap(null_mut(), LENGTH, RIGHTS, flags, -1, 0);
            let pages = libc::memfd_create(c"period".as_ptr(), 0);
            assert!(start != libc::MAP_FAILED && pages >= 0 && libc::ftruncate(pages, PERIOD as _) == 0);
            let pages = OwnedFd::from_raw_fd(pages);
            for place in (0..REPEATS).map(|repeat| start.add(repeat * PERIOD)) {
                let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
                assert_eq!(libc::mmap(place, PERIOD, RIGHTS, flags, pages.as_raw_fd(), 0), place);
            }
            Buffer(start.cast())
        }
    }

    /// The last period and the tail, which are all the memory that there is.
    fn distinct_bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are mapped, no two are the same byte, and no request has them meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(LENGTH - TAIL - PERIOD), PERIOD + TAIL) }
    }

    fn raw(&self) -> Raw {
        // SAFETY: the memory is never unmapped, and each request is waited for.
        unsafe { Raw::host(self.0, LENGTH) }
    }
}

fn carry(transport: Changes, route: &str) {
    let (ours, bytes) = (worker(transport), pattern(1, PERIOD + TAIL));
    let (sender, endpoint) = connected_peer(&ours, transport, |_, endpoint, _| {
        let mut buffer = Buffer::new();
        buffer.distinct_bytes().copy_from_slice(&bytes);
        assert_says(endpoint.route(LENGTH as u64).unwrap(), &[route]);
        assert_eq!(endpoint.send(1, buffer.raw()).timeout(PATIENCE).wait().unwrap().length, LENGTH);
        assert_eq!(endpoint.counters().unwrap().lanes[0].sent_bytes, LENGTH as u64);
    });
    let mut buffer = Buffer::new();
    assert_eq!(endpoint.receive(1, buffer.raw()).timeout(PATIENCE).wait().unwrap().length, LENGTH);
    assert!(buffer.distinct_bytes() == bytes);
    sender.join();
}

#[test]
#[ignore = "takes seconds"]
fn a_message_beyond_4_gib_arrives_on_mm_by_one_copy() {
    alone(|| carry(MM, "mm/memory offer"));
}

#[test]
#[ignore = "takes seconds"]
fn a_message_beyond_4_gib_arrives_on_mm_by_frames() {
    alone(|| carry(MM_BY_FRAMES, "mm/memory frames"));
}

#[test]
#[ignore = "takes seconds"]
fn a_message_beyond_4_gib_arrives_on_tcp() {
    alone(|| carry(TCP, "tcp/lo bulk"));
}
