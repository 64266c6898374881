//! Device memory of every kind, and of every age.

use std::collections::HashSet;
use std::ptr;
use std::time::{Duration, Instant};

use laneway::List;
use laneway_testing::pair::{DEADLINE, pattern};

use laneway_cuda_rig::cuda::{Buffer, CHUNK, Export, Kind, calls, descriptors, free_memory, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, STAGED_MM, WITH_IPC, by_ipc, finish, finish_all};
use laneway_cuda_rig::vendor::is_amd;

on_all!(2:
    freed_addresses_carry_current_data,
    interior_pointers_need_no_hint,
    what_can_be_exported_goes_directly,
);
on_stand_ins!(2: mappings_are_cached);
on_both!(2:
    freed_virtual_memory_carries_current_data,
    freed_pooled_memory_carries_current_data,
    a_message_spans_any_number_of_chunks,
    memory_of_another_context_arrives,
);
on_stand_in!(2: fabric_memory_goes_directly);

fn freed_addresses_carry_current_data(rank: &Rank) {
    allocate_send_and_free(rank, Kind::Plain, 1000);
}

fn freed_virtual_memory_carries_current_data(rank: &Rank) {
    allocate_send_and_free(rank, Kind::Virtual { is_exportable: true }, 100);
}

fn freed_pooled_memory_carries_current_data(rank: &Rank) {
    allocate_send_and_free(rank, Kind::OwnPool(Export::Descriptor), 100);
}

fn a_message_spans_any_number_of_chunks(rank: &Rank) {
    const CHUNKS: usize = 400;
    use_gpu(0);
    let (party, kind) = (Party::join(rank, WITH_IPC), Kind::Virtual { is_exportable: true });
    party.pass((0, 1), kind, 0, &[8]);
    let (buffer, bytes) = (Buffer::new(kind, CHUNKS * CHUNK), pattern(1, CHUNKS * 100));
    let (packed, before) = (Buffer::holding(Kind::Plain, &bytes), descriptors());
    let list = || List::new((0..CHUNKS).map(|at| buffer.part(at * CHUNK..at * CHUNK + 100)));
    if party.is_first() {
        finish(party.peer().send(1, packed.whole()));
        packed.write(&vec![0; bytes.len()]);
        finish(party.peer().receive(3, list()));
        finish(party.peer().send(4, list()));
    } else {
        finish(party.peer().receive(1, list()));
        finish(party.peer().send(3, list()));
        packed.write(&vec![0; bytes.len()]);
        finish(party.peer().receive(4, packed.whole()));
        assert!(packed.read() == bytes);
    }
    assert_eq!(by_ipc(party.peer()), 8 + 3 * bytes.len());
    assert!(descriptors() < before + 10, "{before} descriptors have become {}", descriptors());
}

fn fabric_memory_goes_directly(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    for kind in [Kind::Fabric, Kind::OwnPool(Export::Fabric)] {
        party.pass((0, 1), kind, 1, &[8, 2 * CHUNK]);
    }
    assert_eq!(by_ipc(party.peer()), 2 * (8 + 2 * CHUNK));
}

/// On a real GPU this counts every process's memory, so it must have the GPU to itself.
fn allocate_send_and_free(rank: &Rank, kind: Kind, rounds: u64) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    // A pool never gives back memory that has been exported. This makes it take that now.
    let _kept = Buffer::new(kind, 1);
    party.meet(&[]);
    let (free_at_first, mut addresses) = (free_memory(), HashSet::new());
    party.meet(&[]);
    for seed in 0..rounds {
        let (bytes, buffer) = (pattern(seed, 4000), Buffer::new(kind, CHUNK));
        addresses.insert(buffer.address);
        if party.is_first() {
            buffer.write(&bytes);
            finish(party.peer().send(seed, buffer.part(0..4000)));
        } else {
            finish(party.peer().receive(seed, buffer.part(0..4000)));
            assert!(buffer.read_first(4000) == bytes, "round {seed}");
        }
    }
    assert!(addresses.len() < rounds as usize, "no address was used twice");
    assert_eq!(by_ipc(party.peer()), 4000 * rounds as usize);
    let start = Instant::now();
    // The driver keeps 2 MiB for each process that has copied, which is less than one buffer.
    while let held @ CHUNK.. = free_at_first.saturating_sub(free_memory()) {
        assert!(start.elapsed() < DEADLINE, "{held} bytes are still held");
        party.worker.wait(Some(Duration::from_millis(10)));
    }
}

fn mappings_are_cached(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    let buffers: Vec<_> =
        (0..300).map(|seed| Buffer::holding(Kind::Plain, &pattern(seed + rank.index as u64, 64))).collect();
    let pass = |buffer: &Buffer| match rank.index {
        0 => finish(party.peer().send(0, buffer.whole())),
        _ => finish(party.peer().receive(0, buffer.whole())),
    };
    buffers[..10].iter().cycle().take(100).for_each(pass);
    // The first messages may go over a second link, which the two sides opened at once.
    // HIP is asked for a handle whenever an allocation is described.
    let probes = |allocations| if is_amd() { allocations } else { 0 };
    assert!(calls(c"cuIpcGetMemHandle") <= 20 + probes(10) && calls(c"cuIpcOpenMemHandle_v2") <= 20);
    buffers.iter().chain(&buffers).for_each(pass);
    assert!(calls(c"cuIpcGetMemHandle") <= 310 + probes(600) && calls(c"cuIpcOpenMemHandle_v2") <= 310);
    assert!((0..).zip(&buffers).all(|(seed, buffer)| buffer.read() == pattern(seed, 64)));
    assert_eq!(by_ipc(party.peer()), 700 * 64);
}

fn interior_pointers_need_no_hint(rank: &Rank) {
    use_gpu(0);
    let older = Buffer::new(Kind::Plain, 70_001);
    for transports in [STAGED_MM, WITH_IPC] {
        let party = Party::join(rank, transports);
        for buffer in [&older, &Buffer::new(Kind::Plain, 70_003)] {
            let (bytes, mut expected) = (pattern(1, buffer.length), vec![0; buffer.length]);
            // Where each part starts at the sender, where at the receiver, and how long it is.
            let parts =
                [(1, 17, 3), (7, 23, 1000), (2001, 2005, 30_001), (40_000, 40_001, 20_000), (70_000, 70_000, 1)];
            if party.is_first() {
                buffer.write(&bytes);
                finish_all(
                    parts.iter().map(|&(from, _, length)| party.peer().send(0, buffer.part(from..from + length))),
                );
            } else {
                buffer.write(&expected);
                finish_all(parts.iter().map(|&(_, to, length)| party.peer().receive(0, buffer.part(to..to + length))));
                for (from, to, length) in parts {
                    expected[to..to + length].copy_from_slice(&bytes[from..from + length]);
                }
                assert!(buffer.read() == expected);
            }
        }
    }
}

fn what_can_be_exported_goes_directly(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    let [exportable, private] = [true, false].map(|is_exportable| Kind::Virtual { is_exportable });
    for (kind, length) in [
        (Kind::Plain, 3 * CHUNK),
        (exportable, CHUNK),
        (exportable, 3 * CHUNK),
        (private, CHUNK),
        (private, 3 * CHUNK),
        (Kind::OwnPool(Export::Descriptor), 100_000),
        (Kind::OwnPool(Export::Descriptor), 7 * CHUNK),
        (Kind::OwnPool(Export::None), 100_000),
        (Kind::Pooled, 100_000),
        (Kind::Managed, 100_000),
    ] {
        for ends in [(0, 1), (1, 0)] {
            let before = by_ipc(party.peer());
            party.pass(ends, kind, 1, &[length; 3]);
            let direct = if kind.is_exportable() { 3 * length } else { 0 };
            assert_eq!(by_ipc(party.peer()) - before, direct, "{length} of {kind:?}");
        }
        pass_scattered(&party, kind);
    }
    assert_eq!(log::count("is staged, even"), 1);
}

/// Makes the kernel read and write memory of `kind`.
pub fn pass_scattered(party: &Party, kind: Kind) {
    let (bytes, buffer) = (pattern(2, 10_000), Buffer::new(kind, 10_000));
    let list = List::new((0..100).rev().map(|at| buffer.part(at * 100..at * 100 + 100)));
    if party.is_first() {
        buffer.write(&bytes);
        finish(party.peer().send(2, list));
    } else {
        finish(party.peer().receive(2, list));
        assert!(buffer.read() == bytes, "a list of {kind:?} memory arrived wrong");
    }
}

fn memory_of_another_context_arrives(rank: &Rank) {
    cu!(cuInit(0));
    cu!(cuCtxCreate_v2(&mut ptr::null_mut(), 0, 0));
    for transports in [STAGED_MM, WITH_IPC] {
        let party = Party::join(rank, transports);
        party.pass((0, 1), Kind::Plain, 1, &[8, 8, 8, 5000, 5000, 3 << 20]);
        pass_scattered(&party, Kind::Plain);
    }
}
