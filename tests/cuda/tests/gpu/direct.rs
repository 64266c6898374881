//! The transport's direct accesses, through the plugin ABI. Rank 0 owns the memory, and never opens a port.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, process, ptr, thread};

use cudarc::driver::sys::CUresult::CUDA_ERROR_INVALID_VALUE;
use laneway_cuda_rig::cuda::{Buffer, CHUNK, Export, Kind, calls, descriptors, fail, free_memory, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::resident::{Resident, Size};
use laneway_cuda_rig::vendor::{gpu, is_amd};
use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Domain, Port};
use laneway_plugin_api::{Armed, Class, Code, Key, Piece, Pointer, Posted, Registration, Result, Span};
use laneway_testing::pair::{DEADLINE, pattern};

use crate::engine::{completions, domain, ipc_entry, poll};

on_all!(1: a_process_reaches_its_own_grants, memory_that_cannot_be_exported_is_not_granted);
on_all!(2:
    every_kind_needs_nothing_of_its_owner,
    lists_span_regions_of_every_kind,
    bounds_and_rights_are_checked,
    revoking_waits_for_a_copy_under_way,
    a_killed_initiator_lets_a_grant_end,
    a_killed_owner_fails_accesses,
    freed_memory_is_unmapped_and_its_address_carries_current_data,
    a_full_port_is_busy_and_a_sleeper_wakes,
    accesses_pass_during_a_capture,
);
on_stand_ins!(2:
    a_list_takes_one_launch_and_an_allocation_one_mapping,
    a_list_spans_gpus,
    memory_that_cannot_be_mapped_is_refused,
    a_process_without_a_context_gets_none,
);
on_both!(2: a_stopped_owner_hangs_nobody, thousands_of_chunks_take_no_descriptors, accesses_pass_a_full_gpu);
on_stand_in!(2: fabric_memory_needs_nothing_of_its_owner);

const CHUNKS: Kind = Kind::Virtual { is_exportable: true };
const POOLED: Kind = Kind::OwnPool(Export::Descriptor);
const BOTH: u32 = Registration::READ | Registration::WRITE;

/// Plain memory, for a vendor that does not export this kind.
fn or_plain(kind: Kind) -> Kind {
    if kind.is_exportable() { kind } else { Kind::Plain }
}

fn exportable() -> [Kind; 3] {
    [Kind::Plain, CHUNKS, POOLED].map(or_plain)
}

fn grant_part(domain: &Domain, address: u64, length: usize, access: u32) -> Result<Registration> {
    let memory = Span { address: address as *mut u8, length };
    // SAFETY: tests keep their buffers for as long as peers access them.
    unsafe { domain.grant(memory, &Pointer::of(gpu(), memory), access) }
}

fn grant(domain: &Domain, buffer: &Buffer) -> Registration {
    grant_part(domain, buffer.address, buffer.length, BOTH).unwrap()
}

fn revoke(domain: &Domain, grant: &Registration) -> bool {
    // SAFETY: tests stop asking once it has ended.
    unsafe { domain.revoke(grant.handle) }
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE);
        thread::sleep(Duration::from_millis(1));
    }
}

/// An attachment, an offset in that, an offset in the local buffer, and a length.
type Part = (u64, usize, usize, usize);

struct Initiator(Port);

impl Initiator {
    fn new() -> Initiator {
        Initiator(ipc().open_port().unwrap())
    }

    /// Takes the key that the owner brings to the next meeting.
    fn attach(&self, rank: &Rank) -> u64 {
        self.0.domain().attach(&Key::new(&rank.meet(&[])[0]).unwrap()).unwrap()
    }

    fn post(&mut self, is_put: bool, local: &Buffer, parts: &[Part], token: u64) -> Result<Posted> {
        let piece = |&(registration, there, here, length): &Part| {
            let (there, here) = (there as u64, local.address + here as u64);
            let (source, destination) = if is_put { (here, there) } else { (there, here) };
            Piece { source, destination, length: length as u64, registration }
        };
        let class = if local.kind == Kind::Host { Class::HOST } else { gpu() };
        // SAFETY: tests keep their buffers until the accesses have ended.
        unsafe { self.0.access(&parts.iter().map(piece).collect::<Vec<_>>(), &class, is_put, token) }
    }

    #[track_caller]
    fn access(&mut self, is_put: bool, local: &Buffer, parts: &[Part]) -> Option<Code> {
        match self.post(is_put, local, parts, 7) {
            Ok(posted) => (posted == Posted::Pending).then(|| completions(&mut self.0, 1)[0].1).unwrap(),
            Err(error) => Some(error.code()),
        }
    }

    #[track_caller]
    fn get(&mut self, region: u64, length: usize) -> Vec<u8> {
        let local = Buffer::new(Kind::Plain, length);
        assert_eq!(self.access(false, &local, &[(region, 0, 0, length)]), None);
        local.read()
    }
}

fn ipc() -> Arc<Domain> {
    domain(ipc_entry())
}

/// Gets a region that starts inside its allocation, and overwrites it, from each kind of local memory.
fn exchange(rank: &Rank, kinds: &[Kind]) {
    const SKIPPED: usize = 1001;
    const LENGTH: usize = 2 * CHUNK + 77;
    use_gpu(0);
    let private = Kind::Virtual { is_exportable: false };
    let locals = [Kind::Plain, CHUNKS, private, Kind::Pooled, Kind::Managed, Kind::Host];
    let [theirs, ours] = [1, 2].map(|seed| pattern(seed, LENGTH));
    let padded = |bytes: &[u8]| [&[0; SKIPPED][..], bytes, &[0; 9]].concat();
    let cuts = [0, 0, 1, 4, 4099, CHUNK - 5000, CHUNK + 5000, LENGTH];
    let (owner, mut initiator) = (ipc(), (rank.index == 1).then(Initiator::new));
    for (kind, local) in kinds.iter().flat_map(|&kind| locals.map(|local| (kind, local))) {
        if let Some(initiator) = &mut initiator {
            let (region, buffer) = (initiator.attach(rank), Buffer::new(local, LENGTH));
            let parts: Vec<_> = cuts.windows(2).rev().map(|it| (region, it[0], it[0], it[1] - it[0])).collect();
            assert_eq!(initiator.access(false, &buffer, &parts), None);
            assert!(buffer.read() == theirs, "a get from {kind:?} into {local:?}");
            buffer.write(&ours);
            assert_eq!(initiator.access(true, &buffer, &parts), None);
            rank.meet(&[]);
        } else {
            let buffer = Buffer::holding(kind, &padded(&theirs));
            let made = grant_part(&owner, buffer.address + SKIPPED as u64, LENGTH, BOTH).unwrap();
            rank.meet(made.key.as_bytes());
            rank.meet(&[]);
            assert!(buffer.read() == padded(&ours), "a put from {local:?} into {kind:?}");
            assert!(revoke(&owner, &made));
        }
    }
}

fn every_kind_needs_nothing_of_its_owner(rank: &Rank) {
    exchange(rank, &exportable());
}

fn fabric_memory_needs_nothing_of_its_owner(rank: &Rank) {
    exchange(rank, &[Kind::Fabric, Kind::OwnPool(Export::Fabric)]);
}

/// Grants buffers that hold `pattern(index, length)`, and does nothing more until the next meeting.
fn serve(rank: &Rank, kinds: &[Kind], length: usize) -> Vec<Buffer> {
    let (owner, holding) = (ipc(), |(seed, &kind)| Buffer::holding(kind, &pattern(seed, length)));
    let buffers: Vec<_> = (0..).zip(kinds).map(holding).collect();
    buffers.iter().for_each(|buffer| _ = rank.meet(grant(&owner, buffer).key.as_bytes()));
    rank.meet(&[]);
    buffers
}

fn lists_span_regions_of_every_kind(rank: &Rank) {
    const BLOCK: usize = 2048;
    const BLOCKS: usize = 128;
    use_gpu(0);
    let kinds = exportable().repeat(10);
    if rank.index == 0 {
        return drop(serve(rank, &kinds, BLOCKS * BLOCK));
    }
    let mut initiator = Initiator::new();
    let regions: Vec<_> = kinds.iter().map(|_| initiator.attach(rank)).collect();
    let expected: Vec<_> = (0..regions.len() as u64).flat_map(|seed| pattern(seed, BLOCKS * BLOCK)).collect();
    let part = |at: usize| (regions[at / BLOCKS], at % BLOCKS * BLOCK, at * BLOCK, BLOCK);
    let mut parts: Vec<_> = (0..regions.len() * BLOCKS).map(part).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut parts);
    for kind in [Kind::Plain, Kind::Host] {
        let local = Buffer::holding(kind, &vec![0; expected.len()]);
        for (token, list) in (0..).zip(parts.chunks(1000)) {
            assert_eq!(initiator.post(false, &local, list, token), Ok(Posted::Pending));
        }
        let mut ended = completions(&mut initiator.0, 4);
        ended.sort_by_key(|it| it.0);
        assert_eq!(ended, [0, 1, 2, 3].map(|token| (token, None)));
        assert!(local.read() == expected);
    }
    // Long pieces of pinned memory are copied where they lie.
    let local = Buffer::new(Kind::Host, BLOCKS * BLOCK);
    cu!(cuMemHostRegister_v2(local.address as *mut _, local.length, 3));
    assert_eq!(initiator.access(false, &local, &[(regions[4], 0, 0, local.length)]), None);
    assert!(local.read() == pattern(4, local.length));
    cu!(cuMemHostUnregister(local.address as *mut _));
    rank.meet(&[]);
}

fn a_process_reaches_its_own_grants(_: &Rank) {
    use_gpu(0);
    let (owner, mut initiator, bytes) = (ipc(), Initiator::new(), pattern(1, CHUNK + 100));
    for kind in exportable() {
        let buffer = Buffer::holding(kind, &bytes);
        let made = grant(&owner, &buffer);
        let region = initiator.0.domain().attach(&made.key).unwrap();
        assert!(initiator.get(region, bytes.len()) == bytes);
        assert_eq!(initiator.access(true, &Buffer::holding(Kind::Host, b"new"), &[(region, 0, 0, 3)]), None);
        assert_eq!(buffer.read_first(3), b"new");
        assert!(revoke(&owner, &made));
    }
}

fn memory_that_cannot_be_exported_is_not_granted(_: &Rank) {
    use_gpu(0);
    let (owner, threads) = (ipc(), || fs::read_dir("/proc/self/task").unwrap().flatten());
    let exporters =
        || threads().filter(|it| fs::read(it.path().join("comm")).is_ok_and(|it| it == b"laneway-export\n"));
    let kinds = [Kind::Host, Kind::Managed, Kind::Pooled, Kind::Virtual { is_exportable: false }, CHUNKS, POOLED];
    for kind in kinds.into_iter().filter(|kind| !kind.is_exportable()) {
        let buffer = Buffer::new(kind, 5000);
        assert_eq!(grant_part(&owner, buffer.address, 5000, BOTH).unwrap_err().code(), Code::RefusedBuffer);
    }
    let [plain, chunks] = [Kind::Plain, CHUNKS].map(|kind| Buffer::new(kind, CHUNK));
    assert_eq!(grant_part(&owner, plain.address, CHUNK + 1, BOTH).unwrap_err().code(), Code::RefusedBuffer);
    grant(&owner, &plain);
    assert_eq!(exporters().count(), 0);
    if is_amd() {
        return;
    }
    grant(&owner, &chunks);
    wait_until(|| exporters().count() == 1);
    drop(owner);
    wait_until(|| exporters().count() == 0);
}

fn bounds_and_rights_are_checked(rank: &Rank) {
    use_gpu(0);
    let buffer = Buffer::holding(Kind::Plain, &pattern(rank.index as u64, 3000));
    if rank.index == 0 {
        let owner = ipc();
        for access in [Registration::READ, Registration::WRITE] {
            rank.meet(grant_part(&owner, buffer.address + 1000, 1000, access).unwrap().key.as_bytes());
        }
        rank.meet(&[]);
        return assert!(buffer.read() == pattern(0, 3000));
    }
    let mut initiator = Initiator::new();
    let [readable, writable] = [(); 2].map(|()| initiator.attach(rank));
    for (is_put, allowed, forbidden) in [(false, readable, writable), (true, writable, readable)] {
        for bad in [(forbidden, 0, 0, 1), (allowed, 1, 0, 1000), (allowed, 1001, 0, 0), (allowed, usize::MAX, 0, 2)] {
            assert_eq!(initiator.access(is_put, &buffer, &[(allowed, 0, 0, 8), bad]), Some(Code::Denied));
        }
    }
    assert!(buffer.read() == pattern(1, 3000) && initiator.get(readable, 1000) == pattern(0, 3000)[1000..2000]);
    rank.meet(&[]);
}

/// Posts a put whose kernel cannot start, and then meets the owner.
fn put_on_a_full_gpu(rank: &Rank) -> (Initiator, Buffer, u64, Resident) {
    let (mut initiator, local) = (Initiator::new(), Buffer::holding(Kind::Plain, &pattern(1, 5000)));
    let region = initiator.attach(rank);
    assert!(initiator.get(region, 5000) == pattern(0, 5000));
    let resident = Resident::start(Size::Full);
    assert_eq!(initiator.post(true, &local, &[(region, 0, 0, 5000)], 1), Ok(Posted::Pending));
    rank.meet(&[]);
    (initiator, local, region, resident)
}

/// Begins to revoke a grant that a put is using.
fn revoke_under_a_put(rank: &Rank, kind: Kind) -> (Arc<Domain>, Buffer, Registration) {
    let (owner, buffer) = (ipc(), Buffer::holding(kind, &pattern(0, 5000)));
    let made = grant(&owner, &buffer);
    rank.meet(made.key.as_bytes());
    rank.meet(&[]);
    assert!(!revoke(&owner, &made) && !revoke(&owner, &made));
    rank.meet(&[]);
    (owner, buffer, made)
}

fn revoking_waits_for_a_copy_under_way(rank: &Rank) {
    use_gpu(0);
    for kind in exportable() {
        if rank.index == 0 {
            let (owner, buffer, made) = revoke_under_a_put(rank, kind);
            wait_until(|| revoke(&owner, &made));
            assert!(buffer.read() == pattern(1, 5000));
            buffer.write(&[0; 5000]);
            assert_eq!(ipc().attach(&made.key).unwrap_err().code(), Code::Denied);
            (0..2).for_each(|_| _ = rank.meet(&[]));
            assert!(buffer.read() == [0; 5000], "a revoked kernel has copied");
        } else {
            let (mut initiator, local, region, resident) = put_on_a_full_gpu(rank);
            rank.meet(&[]);
            assert_eq!(initiator.access(true, &local, &[(region, 0, 0, 8)]), Some(Code::Denied));
            // On AMD's GPUs, nothing takes the copy over.
            let mut resident = Some(resident);
            resident.take_if(|_| is_amd()).into_iter().for_each(Resident::stop);
            assert_eq!(completions(&mut initiator.0, 1), [(1, None)]);
            rank.meet(&[]);
            resident.into_iter().for_each(Resident::stop);
            rank.meet(&[]);
        }
    }
}

fn a_killed_initiator_lets_a_grant_end(rank: &Rank) {
    use_gpu(0);
    if rank.index == 1 {
        let _under_way = put_on_a_full_gpu(rank);
        rank.meet(&[]);
        return rank.die();
    }
    let (owner, buffer, made) = revoke_under_a_put(rank, Kind::Plain);
    wait_until(|| revoke(&owner, &made));
    buffer.write(&[0; 5000]);
    thread::sleep(Duration::from_millis(100));
    assert!(buffer.read() == [0; 5000]);
}

fn a_killed_owner_fails_accesses(rank: &Rank) {
    use_gpu(0);
    if rank.index == 0 {
        let (owner, buffers) =
            (ipc(), [Kind::Plain, CHUNKS, POOLED, CHUNKS].map(|it| Buffer::holding(or_plain(it), b"still")));
        buffers.iter().for_each(|buffer| _ = rank.meet(grant(&owner, buffer).key.as_bytes()));
        rank.meet(&[]);
        return rank.die();
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Plain, 5));
    let regions = [(); 4].map(|()| initiator.attach(rank));
    regions[..3].iter().for_each(|&region| assert_eq!(initiator.get(region, 5), b"still"));
    rank.meet(&[]);
    for region in regions {
        wait_until(|| initiator.access(false, &local, &[(region, 0, 0, 5)]) == Some(Code::Unreachable));
    }
    wait_until(|| poll(&mut initiator.0).is_empty() && initiator.0.arm() == Ok(Armed::Asleep(None)));
    assert_eq!(local.read(), b"still");
}

fn a_stopped_owner_hangs_nobody(rank: &Rank) {
    use_gpu(0);
    let pid = i32::from_le_bytes(rank.meet(&process::id().to_le_bytes())[0][..].try_into().unwrap());
    if rank.index == 0 {
        return drop(serve(rank, &[Kind::Plain, CHUNKS], 100));
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Plain, 100));
    let [plain, chunks] = [(); 2].map(|()| initiator.attach(rank));
    // SAFETY: the process is this job's other rank.
    let signal = |signal| assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
    signal(libc::SIGSTOP);
    let is_stopped = |task: fs::DirEntry| fs::read_to_string(task.path().join("stat")).unwrap().contains(") T ");
    wait_until(|| fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(is_stopped));
    for (token, region) in [(1, chunks), (2, chunks), (3, plain)] {
        assert_eq!(initiator.post(false, &local, &[(region, 0, 0, 100)], token), Ok(Posted::Pending));
    }
    let ended = completions(&mut initiator.0, 3);
    signal(libc::SIGCONT);
    assert_eq!(ended, [(3, None), (1, Some(Code::RefusedBuffer)), (2, Some(Code::RefusedBuffer))]);
    assert!(local.read() == pattern(0, 100) && initiator.get(chunks, 100) == pattern(1, 100));
    rank.meet(&[]);
}

/// On a real GPU this counts every process's memory, so it must have the GPU to itself.
fn freed_memory_is_unmapped_and_its_address_carries_current_data(rank: &Rank) {
    use_gpu(0);
    let (owner, mut initiator, mut free_at_first) = (ipc(), Initiator::new(), 0);
    // A pool never gives back memory that has been exported, so the count starts after its rounds.
    const FIRST_COUNTED: u64 = 12;
    for (seed, kind) in (0..).zip([POOLED, Kind::Plain, CHUNKS].into_iter().flat_map(|it| [or_plain(it); 12])) {
        let length = if seed == FIRST_COUNTED { 100 } else { (1 + seed as usize % 3) * 6 * CHUNK };
        if rank.index == 0 {
            let buffer = Buffer::new(kind, length);
            let last = buffer.address + length as u64 - 100;
            cu!(cuMemcpyAsync(last, pattern(seed, 100).leak().as_ptr() as u64, 100, ptr::null_mut()));
            cu!(cuStreamSynchronize(ptr::null_mut()));
            let made = grant_part(&owner, last, 100, BOTH).unwrap();
            rank.meet(made.key.as_bytes());
            rank.meet(&[]);
            assert!(revoke(&owner, &made));
        } else {
            let region = initiator.attach(rank);
            assert!(initiator.get(region, 100) == pattern(seed, 100), "round {seed} of {kind:?}");
            free_at_first = if seed == FIRST_COUNTED { free_memory() } else { free_at_first };
            rank.meet(&[]);
        }
    }
    cu!(cuCtxSynchronize());
    rank.meet(&[]);
    if rank.index == 1 {
        assert!(matches!(initiator.0.arm(), Ok(Armed::Asleep(Some(_)))));
        wait_until(|| poll(&mut initiator.0).is_empty() && free_at_first.saturating_sub(free_memory()) < CHUNK);
    }
    rank.meet(&[]);
}

fn thousands_of_chunks_take_no_descriptors(rank: &Rank) {
    const COUNT: usize = 2000;
    use_gpu(0);
    let (bytes, spacing) = (pattern(1, COUNT * 16), |at: usize| (at + 1) * CHUNK - 8);
    if rank.index == 0 {
        // The stand-in holds a descriptor for each chunk that it has created.
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the structure is valid during both calls.
        unsafe {
            libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
        let (owner, buffer) = (ipc(), Buffer::new(CHUNKS, (COUNT + 1) * CHUNK));
        let (before, mut found) = (descriptors(), vec![0_u8; bytes.len()]);
        rank.meet(grant(&owner, &buffer).key.as_bytes());
        rank.meet(&[]);
        for (at, place) in found.chunks_mut(16).enumerate() {
            cu!(cuMemcpyAsync(place.as_mut_ptr() as u64, buffer.address + spacing(at) as u64, 16, ptr::null_mut()));
        }
        cu!(cuStreamSynchronize(ptr::null_mut()));
        assert!(found == bytes && descriptors() < before + 10);
    } else {
        let (mut initiator, local) = (Initiator::new(), Buffer::holding(Kind::Plain, &bytes));
        let (region, before) = (initiator.attach(rank), descriptors());
        let parts: Vec<_> = (0..COUNT).map(|at| (region, spacing(at), at * 16, 16)).collect();
        assert_eq!(initiator.access(true, &local, &parts), None);
        assert!(descriptors() < before + 10);
        rank.meet(&[]);
    }
}

fn a_full_port_is_busy_and_a_sleeper_wakes(rank: &Rank) {
    use_gpu(0);
    if rank.index == 0 {
        return drop(serve(rank, &[or_plain(CHUNKS)], 1000));
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Plain, 1000));
    let region = initiator.attach(rank);
    let mut post = |at: usize| initiator.post(false, &local, &[(region, at, at, 1)], at as u64).unwrap();
    let taken = (0..1000).take_while(|&at| post(at) == Posted::Pending).count();
    assert!((128..1000).contains(&taken));
    let (start, mut ended) = (Instant::now(), 0);
    while ended < taken {
        assert!(start.elapsed() < DEADLINE);
        if let Armed::Asleep(nap) = initiator.0.arm().unwrap() {
            thread::sleep(nap.filter(|&nap| nap <= Duration::from_millis(1)).unwrap());
        }
        ended += poll(&mut initiator.0).iter().filter(|it| (it.kind, it.status) == (Event::COMPLETION, 0)).count();
    }
    assert!(local.read_first(taken) == pattern(0, 1000)[..taken]);
    rank.meet(&[]);
}

fn accesses_pass_a_full_gpu(rank: &Rank) {
    use_gpu(0);
    if rank.index == 0 {
        return drop(serve(rank, &exportable(), 5000));
    }
    let (mut initiator, locals) = (Initiator::new(), [Kind::Plain, Kind::Host].map(|kind| Buffer::new(kind, 15_000)));
    let parts = [0, 1, 2].map(|at| (initiator.attach(rank), 0, at * 5000, 5000));
    let resident = Resident::start(Size::Full);
    locals.iter().for_each(|local| assert_eq!(initiator.access(false, local, &parts), None));
    resident.stop();
    assert!(locals.iter().all(|local| local.read() == [0, 1, 2].map(|seed| pattern(seed, 5000)).concat()));
    rank.meet(&[]);
}

fn accesses_pass_during_a_capture(rank: &Rank) {
    use_gpu(0);
    let (owner, mut initiator, mut stream) = (ipc(), Initiator::new(), ptr::null_mut());
    let buffers = exportable().map(|kind| Buffer::holding(kind, &pattern(rank.index as u64, 5000)));
    let keys = buffers.each_ref().map(|buffer| grant(&owner, buffer).key);
    cu!(cuStreamCreateWithPriority(&mut stream, 1, 0));
    cu!(cuStreamBeginCapture_v2(stream, cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (buffer, key) in buffers.iter().zip(keys) {
        if rank.index == 0 {
            rank.meet(key.as_bytes());
        } else {
            let region = initiator.attach(rank);
            assert_eq!(initiator.access(false, buffer, &[(region, 0, 0, 5000)]), None);
        }
    }
    rank.meet(&[]);
    cu!(cuStreamEndCapture(stream, &mut ptr::null_mut()));
    assert!(buffers.iter().all(|buffer| buffer.read() == pattern(0, 5000)));
}

fn a_list_takes_one_launch_and_an_allocation_one_mapping(rank: &Rank) {
    use_gpu(0);
    let bytes = pattern(1, 32 * 1000);
    if rank.index == 0 {
        let (owner, buffers) = (ipc(), [Kind::Plain, or_plain(CHUNKS)].map(|kind| Buffer::holding(kind, &bytes)));
        for at in 0..32 {
            let made = grant_part(&owner, buffers[at % 2].address + at as u64 * 1000, 1000, BOTH).unwrap();
            rank.meet(made.key.as_bytes());
        }
        return drop(rank.meet(&[]));
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Plain, bytes.len()));
    let regions: Vec<_> = (0..32).map(|_| initiator.attach(rank)).collect();
    let parts: Vec<_> = (0..3200).map(|at| (regions[at / 100], at % 100 * 10, at * 10, 10)).collect();
    assert_eq!(initiator.access(false, &local, &parts), None);
    assert!(local.read() == bytes);
    assert_eq!(
        [c"cuLaunchKernel", c"cuIpcOpenMemHandle_v2", c"cuMemMap"].map(calls),
        if is_amd() { [1, 2, 0] } else { [1; 3] }
    );
    rank.meet(&[]);
}

fn a_list_spans_gpus(rank: &Rank) {
    let on = |gpu: i32| {
        use_gpu(gpu);
        Buffer::holding(Kind::Plain, &pattern(gpu as u64, 100))
    };
    // In a DGX-1, GPU 0 has links to GPUs 1 to 4.
    let (owner, buffers) = (ipc(), [[0, 1, 5], [2, 6, 0]][rank.index].map(on));
    if rank.index == 0 {
        buffers.iter().for_each(|buffer| _ = rank.meet(grant(&owner, buffer).key.as_bytes()));
        return drop(rank.meet(&[]));
    }
    let mut initiator = Initiator::new();
    let [same, linked, apart] = [(); 3].map(|()| initiator.attach(rank));
    let own = buffers.each_ref().map(|buffer| initiator.0.domain().attach(&grant(&owner, buffer).key).unwrap());
    for kind in [Kind::Plain, Kind::Host] {
        for (regions, gpus) in
            [([same, linked, own[0], own[2]], [0, 1, 2, 0]), ([own[1], same, own[0], linked], [6, 0, 2, 1])]
        {
            let local = Buffer::new(kind, 400);
            let parts: Vec<_> = (0..40).map(|at| (regions[at / 10], at % 10 * 10, at * 10, 10)).collect();
            let outcome = initiator.access(false, &local, &parts);
            // Host memory is copied by the first region's GPU, and GPU 6 has no link to GPU 0.
            assert_eq!(outcome, (kind == Kind::Host && gpus[0] == 6).then_some(Code::RefusedClasses));
            assert!(outcome.is_some() || local.read() == gpus.map(|gpu| pattern(gpu, 100)).concat());
        }
    }
    assert_eq!(initiator.access(false, &buffers[2], &[(apart, 0, 0, 100)]), Some(Code::RefusedClasses));
    rank.meet(&[]);
}

fn memory_that_cannot_be_mapped_is_refused(rank: &Rank) {
    use_gpu(0);
    if rank.index == 0 {
        return drop(serve(rank, &exportable(), 100));
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Plain, 100));
    let regions = [(); 3].map(|()| initiator.attach(rank));
    let functions = [c"cuIpcOpenMemHandle_v2", c"cuMemSetAccess", c"cuMemPoolImportPointer"];
    for ((seed, region), function) in (0..).zip(regions).zip(functions).take(if is_amd() { 1 } else { 3 }) {
        fail(function, CUDA_ERROR_INVALID_VALUE, 1);
        assert_eq!(initiator.access(false, &local, &[(region, 0, 0, 100)]), Some(Code::RefusedClasses));
        assert!(initiator.get(region, 100) == pattern(seed, 100));
    }
    rank.meet(&[]);
}

fn a_process_without_a_context_gets_none(rank: &Rank) {
    if rank.index == 0 {
        use_gpu(0);
        return drop(serve(rank, &[Kind::Plain], 100));
    }
    let (mut initiator, local) = (Initiator::new(), Buffer::new(Kind::Host, 100));
    let region = initiator.attach(rank);
    assert_eq!(initiator.access(false, &local, &[(region, 0, 0, 100)]), Some(Code::RefusedBuffer));
    assert_eq!(calls(c"cuInit"), 0);
    rank.meet(&[]);
}
