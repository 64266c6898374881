//! gdr_copy. These run only on the stand-in, which is also `libgdrapi`.

use std::collections::HashSet;
use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult::CUDA_ERROR_INVALID_VALUE;
use cudarc::driver::sys::{cuMemcpyAsync, cuStreamSynchronize};
use laneway::Class;
use laneway_cuda_rig::cuda::{Buffer, CHUNK, Kind, calls, fail, fail_with_errno, set_variable, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, finish};
use laneway_testing::pair::{DEADLINE, pattern};

use crate::engine::assert_conforms;
use laneway_cuda_rig::vendor::gpu;

on_stand_in!(1: it_conforms);
on_stand_in!(2:
    short_messages_need_no_work_of_the_gpu,
    writes_serve_longer_messages_than_reads,
    messages_cross_pages_and_chunks,
    freed_pages_are_neither_used_nor_kept,
    pages_are_cached_within_a_bound,
    scattered_copies_seldom_pin,
    pins_that_take_descriptors_are_few,
    a_page_that_found_no_room_is_pinned_later,
    memory_is_pinned_in_its_own_context_with_its_copies_made_synchronous,
    what_cannot_be_mapped_is_copied_by_the_gpu,
    a_missing_kernel_module_costs_only_speed,
);

const PAGE: usize = 64 << 10;
/// How much of an allocation is pinned at once.
const RUN: usize = 8 * PAGE;

fn join(rank: &Rank) -> Party<'_> {
    rank.install_gdrcopy();
    use_gpu(0);
    Party::join(rank, "mm,cuda_copy,gdr_copy")
}

fn pinned_pages() -> u64 {
    calls(c"gdr_pin_buffer") - calls(c"gdr_unpin_buffer")
}

/// Sends 100 bytes at an offset of the first rank's buffer to the same place in the second's.
fn pass_at(party: &Party, buffer: &Buffer, offset: usize) {
    let (peer, part) = (party.peer(), buffer.part(offset..offset + 100));
    finish(if party.is_first() { peer.send(0, part) } else { peer.receive(0, part) });
}

fn it_conforms(rank: &Rank) {
    rank.install_gdrcopy();
    assert_conforms(laneway_gdr_copy::entry, "copies_keep_their_limits");
}

fn short_messages_need_no_work_of_the_gpu(rank: &Rank) {
    let party = join(rank);
    party.pass((0, 1), Kind::Plain, 1, &[1, 8, 1000]);
    party.pass((1, 0), Kind::Plain, 1, &[1, 8, 1000]);
    assert_eq!([c"gdr_copy_from_mapping", c"gdr_copy_to_mapping", c"cuEventRecord"].map(calls), [3, 3, 0]);
}

fn writes_serve_longer_messages_than_reads(rank: &Rank) {
    let party = join(rank);
    finish(party.peer().connected());
    let longest = |from, to| {
        let rows = party.peer().explain(from, to).unwrap().thresholds.into_iter();
        rows.filter(|row| row.route.as_ref().is_some_and(|it| it.contains("gdr_copy"))).map(|row| row.last).max()
    };
    assert!((1 << 10..16 << 10).contains(&longest(gpu(), Class::HOST).unwrap()));
    party.pass((0, 1), Kind::Plain, 1, &[32 << 10, 1 << 20]);
    assert_eq!([c"gdr_copy_from_mapping", c"gdr_copy_to_mapping"].map(calls), [0, rank.index as u64]);
}

fn messages_cross_pages_and_chunks(rank: &Rank) {
    let party = join(rank);
    for (kind, edge) in [(Kind::Plain, RUN), (Kind::Virtual { is_exportable: true }, CHUNK)] {
        let (mut bytes, before) = (pattern(rank.index as u64, edge + 61), calls(c"gdr_pin_buffer"));
        let buffer = Buffer::holding(kind, &bytes);
        pass_at(&party, &buffer, edge - 39);
        bytes[edge - 39..].copy_from_slice(&pattern(0, edge + 61)[edge - 39..]);
        assert!(buffer.read() == bytes);
        assert_eq!(calls(c"gdr_pin_buffer") - before, 2);
    }
}

fn freed_pages_are_neither_used_nor_kept(rank: &Rank) {
    let (party, mut addresses) = (join(rank), HashSet::new());
    for seed in 0..100 {
        let buffer = Buffer::holding(Kind::Plain, &pattern(2 * seed + rank.index as u64, 100));
        addresses.insert(buffer.address);
        pass_at(&party, &buffer, 0);
        assert!(buffer.read() == pattern(2 * seed, 100), "round {seed}");
    }
    assert!(addresses.len() < 100 && calls(c"gdr_pin_buffer") == 100);
    let start = Instant::now();
    while pinned_pages() > 0 {
        assert!(start.elapsed() < DEADLINE, "freed memory is still pinned");
        party.worker.wait(Some(Duration::from_millis(10)));
    }
}

fn pages_are_cached_within_a_bound(rank: &Rank) {
    let (party, buffer) = (join(rank), Buffer::new(Kind::Plain, 34 * RUN));
    let counts = || (calls(c"gdr_pin_buffer"), pinned_pages());
    (0..32 * RUN).step_by(PAGE).for_each(|offset| pass_at(&party, &buffer, offset));
    assert_eq!(counts(), (32, 32));
    // The first run is used all along, so it stays. Of two new ones, the second has to wait for its turn.
    let pass_thrice = || [0, 32 * RUN, 33 * RUN].into_iter().for_each(|offset| pass_at(&party, &buffer, offset));
    pass_thrice();
    assert_eq!(counts(), (33, 32));
    (0..200).for_each(|_| pass_thrice());
    assert_eq!(counts(), (34, 32));
    drop(party);
    assert_eq!((pinned_pages(), calls(c"gdr_close")), (0, 1));
}

/// The blocks of a KV cache, which is far larger than what can stay mapped.
fn scattered_copies_seldom_pin(rank: &Rank) {
    const BLOCK: usize = 4 << 10;
    const BLOCKS: usize = (1 << 30) / BLOCK;
    let party = join(rank);
    let (cache, host) = (Buffer::new(Kind::Plain, BLOCKS * BLOCK), Buffer::holding(Kind::Host, &pattern(1, 4 * BLOCK)));
    // An odd factor gives each block a place of its own.
    let blocks = || (0..10_000).map(|at: usize| (at, at.wrapping_mul(0x9e37_79b1) % BLOCKS * BLOCK));
    for (at, place) in blocks() {
        let (from, to) = (host.part(at..at + BLOCK), cache.part(place..place + BLOCK));
        finish(if party.is_first() { party.peer().send(0, from) } else { party.peer().receive(0, to) });
    }
    party.meet(&[]);
    if party.is_first() {
        return;
    }
    let pins = calls(c"gdr_pin_buffer");
    assert!((32..=32 + 10_000 / 128).contains(&pins), "memory was pinned {pins} times");
    let (sent, mut found) = (host.read(), [0_u8; BLOCK]);
    for (at, place) in blocks() {
        // SAFETY: both have room for a block, and the copy ends here.
        unsafe {
            let from = cache.address + place as u64;
            cuMemcpyAsync(found.as_mut_ptr() as u64, from, BLOCK, ptr::null_mut()).result().unwrap();
            cuStreamSynchronize(ptr::null_mut()).result().unwrap();
        }
        assert!(found == sent[at..at + BLOCK], "block {at} is wrong");
    }
}

fn pins_that_take_descriptors_are_few(rank: &Rank) {
    set_variable("GDRCOPY_USE_DMABUF_MMAP", "1");
    let (party, buffers) = (join(rank), [(); 40].map(|()| Buffer::new(Kind::Plain, PAGE)));
    buffers.iter().for_each(|buffer| pass_at(&party, buffer, 0));
    assert_eq!(pinned_pages(), 32);
}

fn a_page_that_found_no_room_is_pinned_later(rank: &Rank) {
    let (party, buffer, start) = (join(rank), Buffer::new(Kind::Plain, 100), Instant::now());
    fail_with_errno(c"gdr_pin_buffer", libc::ENOMEM, 1);
    while party.meet(&[calls(c"gdr_map") as u8]).concat() != [1, 1] {
        assert!(start.elapsed() < DEADLINE, "the page is not tried again");
        pass_at(&party, &buffer, 0);
    }
    assert_eq!(calls(c"gdr_pin_buffer"), 2);
}

fn memory_is_pinned_in_its_own_context_with_its_copies_made_synchronous(rank: &Rank) {
    let (party, buffer) = (join(rank), Buffer::new(Kind::Plain, 100));
    use_gpu(1);
    pass_at(&party, &buffer, 0);
    assert_eq!([c"gdr_map", c"cuPointerSetAttribute"].map(calls), [1, 1]);
}

fn what_cannot_be_mapped_is_copied_by_the_gpu(rank: &Rank) {
    let party = join(rank);
    party.pass((0, 1), Kind::Managed, 1, &[8]);
    assert_eq!(calls(c"gdr_pin_buffer"), 0);
    for function in [c"gdr_pin_buffer", c"gdr_map"] {
        let (buffer, before) = (Buffer::holding(Kind::Plain, &pattern(rank.index as u64, 100)), calls(function));
        fail(function, CUDA_ERROR_INVALID_VALUE, 1);
        (0..3).for_each(|_| pass_at(&party, &buffer, 0));
        assert!(buffer.read() == pattern(0, 100));
        assert_eq!((calls(function) - before, calls(c"gdr_copy_to_mapping")), (1, 0));
    }
}

fn a_missing_kernel_module_costs_only_speed(rank: &Rank) {
    let party = join(rank);
    fail(c"gdr_open", CUDA_ERROR_INVALID_VALUE, u64::MAX);
    (0..3).for_each(|seed| party.pass((0, 1), Kind::Plain, seed, &[8, 8]));
    party.meet(&[]);
    // Each side hears once of its own copy and once of the other's.
    assert_eq!((calls(c"gdr_open"), log::count("load its kernel module")), (1, 2));
}
