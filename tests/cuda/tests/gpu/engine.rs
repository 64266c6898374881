//! The memory engine, through the plugin ABI.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use laneway_conformance::{Subject, Verdict};
use laneway_plugin_api::abi::{Entry, Event};
use laneway_plugin_api::host::{Domain, Logger, Plugin, Port};
use laneway_plugin_api::{Armed, Class, Code, Level, Piece, Posted, Token};
use laneway_testing::pair::{DEADLINE, pattern};

use laneway_cuda_rig::cuda::{Buffer, CHUNK, Gate, Kind, calls, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::vendor::{gpu, is_amd};

on_all!(1:
    both_plugins_conform,
    gathered_pieces_keep_their_bounds,
    uneven_pieces_are_copied_within_a_gpu,
    a_wait_ends_after_the_callers_work,
    asking_for_a_dmabuf_does_no_harm,
    each_chunk_of_virtual_memory_is_an_allocation,
);
on_stand_ins!(1: ready_pieces_share_a_launch, copies_cross_between_gpus, a_dmabuf_holds_the_allocation);

const PINNED: Class = Class::HOST.with(Class::PINNED);

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

pub fn copy_entry() -> Entry {
    if is_amd() { laneway_rocm_copy::entry } else { laneway_cuda_copy::entry }
}

pub fn ipc_entry() -> Entry {
    if is_amd() { laneway_rocm_ipc::entry } else { laneway_cuda_ipc::entry }
}

pub fn domain(entry: Entry) -> Arc<Domain> {
    // SAFETY: the plugin is built with this ABI.
    let mut devices = unsafe { Plugin::link(entry) }.unwrap().discover::<Silent>(&[]).unwrap();
    devices.remove(0).domain.unwrap()
}

pub fn open(entry: Entry) -> Port {
    domain(entry).open_port().unwrap()
}

pub fn poll(port: &mut Port) -> Vec<Event> {
    let mut events = [Event::NONE; 8];
    let count = port.poll(&mut events, true).unwrap();
    events[..count].to_vec()
}

/// Polls until so many operations have ended, and gives each one's token and error.
#[track_caller]
pub fn completions(port: &mut Port, count: usize) -> Vec<(Token, Option<Code>)> {
    let (start, mut ended) = (Instant::now(), Vec::new());
    while ended.len() < count {
        assert!(start.elapsed() < DEADLINE, "only {ended:?} have ended");
        let events = poll(port).into_iter().filter(|event| event.kind == Event::COMPLETION);
        ended.extend(events.map(|it| (it.head.0, (it.status != 0).then(|| Code::from_status(it.status())))));
    }
    ended
}

fn both_plugins_conform(_: &Rank) {
    assert_conforms(copy_entry(), "copies_wake_a_sleeper");
    assert_conforms(ipc_entry(), "room_wakes_a_busy_sender");
}

/// Runs the conformance suite, with the memory engine to provide device memory.
pub fn assert_conforms(entry: Entry, telling_case: &'static str) {
    // SAFETY: the plugins are built with this ABI.
    let (subject, engine) = unsafe { (Subject::link(entry, "gpus"), Plugin::link(copy_entry())) };
    let report = subject.unwrap().with_engine(engine.unwrap()).run();
    assert!(report.conforms() && report.0.contains(&(telling_case, Verdict::Passed)), "{report}");
}

/// Posts a copy to the device for each source offset, destination offset and length, and checks every byte.
fn copy_each(parts: &[(usize, usize, usize)]) {
    use_gpu(0);
    let length = parts.iter().map(|&(from, to, length)| from.max(to) + length).max().unwrap() + 64;
    let (mut port, bytes, mut expected) = (open(copy_entry()), pattern(1, length), vec![0; length]);
    let (source, sink) = (port.domain().allocate(&PINNED, length).unwrap(), Buffer::holding(Kind::Plain, &expected));
    // SAFETY: the memory has that length.
    unsafe { source.address.copy_from(bytes.as_ptr(), length) };
    for (token, &(from, to, length)) in (0..).zip(parts) {
        expected[to..to + length].copy_from_slice(&bytes[from..from + length]);
        let (source, destination) = (source.address as u64 + from as u64, sink.address + to as u64);
        let piece = Piece { source, destination, length: length as u64, registration: 0 };
        // SAFETY: both buffers outlive the copy.
        assert_eq!(unsafe { port.copy(&[piece], &PINNED, &gpu(), token) }, Ok(Posted::Pending));
    }
    assert!(completions(&mut port, parts.len()).iter().all(|(_, error)| error.is_none()));
    assert!(sink.read() == expected);
}

fn gathered_pieces_keep_their_bounds(_: &Rank) {
    for length in [0, 1, 3, 15, 16, 17, 31, 4099, 40_001] {
        let stride = usize::next_multiple_of(length + 32, 16);
        copy_each(&(0..256).map(|at| (at % 16, at * stride + at / 16, length)).collect::<Vec<_>>());
    }
}

fn uneven_pieces_are_copied_within_a_gpu(_: &Rank) {
    use_gpu(0);
    let mut port = open(copy_entry());
    for lengths in [vec![(9 << 20) + 5], vec![3, (9 << 20) + 5, 70_000], [vec![40; 3001], vec![3 << 20]].concat()] {
        let total = lengths.iter().sum::<usize>() + lengths.len();
        let (bytes, mut expected, mut pieces, mut at) = (pattern(1, total), vec![0; total], Vec::new(), 0);
        let [source, sink] = [&bytes, &expected].map(|bytes| Buffer::holding(Kind::Plain, bytes));
        for length in lengths {
            expected[at..at + length].copy_from_slice(&bytes[at..at + length]);
            let [source, destination] = [&source, &sink].map(|buffer| buffer.address + at as u64);
            pieces.push(Piece { source, destination, length: length as u64, registration: 0 });
            at += length + 1;
        }
        // SAFETY: both buffers outlive the copy.
        unsafe { port.copy(&pieces, &gpu(), &gpu(), 1) }.unwrap();
        assert_eq!(completions(&mut port, 1), [(1, None)]);
        assert!(sink.read() == expected);
    }
}

fn ready_pieces_share_a_launch(_: &Rank) {
    copy_each(&(0..150).map(|at| (at * 100, at * 128, 100)).collect::<Vec<_>>());
    assert_eq!(calls(c"cuLaunchKernel"), 1);
}

fn copies_cross_between_gpus(_: &Rank) {
    let (mut port, bytes) = (open(copy_entry()), pattern(1, 300));
    for gpus in [[2, 2], [2, 3], [0, 5]] {
        let [source, sink] = [(gpus[0], &bytes), (gpus[1], &vec![0; 300])].map(|(gpu, bytes)| {
            use_gpu(gpu as i32);
            Buffer::holding(Kind::Plain, bytes)
        });
        let piece =
            |at| Piece { source: source.address + at, destination: sink.address + at, length: 100, registration: 0 };
        // SAFETY: both buffers outlive the copy.
        unsafe { port.copy(&[0, 100, 200].map(piece), &gpu().on(gpus[0]), &gpu().on(gpus[1]), 1) }.unwrap();
        assert_eq!(completions(&mut port, 1), [(1, None)]);
        assert!(sink.read() == bytes, "{gpus:?}");
    }
}

/// The dma-buf of an allocation that holds a pattern, and its offset there.
fn dmabuf_of(kind: Kind) -> Option<(File, u64)> {
    let (port, buffer) = (open(copy_entry()), Buffer::holding(kind, &pattern(1, 5000)));
    assert_eq!(port.domain().query(buffer.address + 77, false).unwrap().dmabuf, -1);
    let found = port.domain().query(buffer.address + 77, true).unwrap();
    assert!(found.allocation.address as u64 == buffer.address && buffer.read() == pattern(1, 5000));
    // SAFETY: the descriptor is the caller's.
    (found.dmabuf != -1).then(|| (unsafe { File::from_raw_fd(found.dmabuf) }, found.dmabuf_offset))
}

fn asking_for_a_dmabuf_does_no_harm(_: &Rank) {
    use_gpu(0);
    for kind in [Kind::Plain, Kind::Virtual { is_exportable: true }, Kind::Managed] {
        let about = dmabuf_of(kind).map(|(file, offset)| (file.metadata().unwrap().len(), offset));
        println!("{kind:?}: {about:?}");
        assert!(about.is_none_or(|(length, offset)| length >= offset + 5000));
    }
}

fn a_dmabuf_holds_the_allocation(_: &Rank) {
    use_gpu(0);
    let ((file, offset), mut bytes) = (dmabuf_of(Kind::Plain).unwrap(), vec![0; 5000]);
    file.read_exact_at(&mut bytes, offset).unwrap();
    assert!(bytes == pattern(1, 5000) && calls(c"cuPointerSetAttribute") == u64::from(!is_amd()));
    assert!(dmabuf_of(Kind::Managed).is_none());
}

/// A registration is kept while its allocation's id stands, so that id must speak for all of it.
fn each_chunk_of_virtual_memory_is_an_allocation(_: &Rank) {
    use_gpu(0);
    let port = open(copy_entry());
    for is_exportable in [false, true] {
        let buffer = Buffer::new(Kind::Virtual { is_exportable }, 2 * CHUNK);
        let ids = [buffer.address, buffer.address + CHUNK as u64].map(|base| {
            let found = port.domain().query(base + 77, false).unwrap();
            assert_eq!((found.allocation.address as u64, found.allocation.length), (base, CHUNK));
            found.buffer_id
        });
        assert_ne!(ids[0], ids[1]);
    }
}

fn a_wait_ends_after_the_callers_work(_: &Rank) {
    use_gpu(0);
    let (mut port, mut stream, mut event) = (open(copy_entry()), ptr::null_mut(), ptr::null_mut());
    cu!(cuStreamCreateWithPriority(&mut stream, 1, 0));
    cu!(cuEventCreate(&mut event, 2));
    for stream in [stream, ptr::null_mut()] {
        let gate = Gate::on(stream);
        cu!(cuEventRecord(event, stream));
        for (token, object, is_event) in [(1, stream as u64, false), (2, event as u64, true)] {
            // SAFETY: both are live.
            assert_eq!(unsafe { port.wait_for(object, is_event, token) }, Ok(Posted::Pending));
        }
        for _ in 0..20 {
            let Ok(Armed::Asleep(Some(nap))) = port.arm() else { panic!("the port does not sleep with a deadline") };
            std::thread::sleep(nap);
            assert!(poll(&mut port).is_empty(), "a wait has ended early");
        }
        gate.open();
        let ended = completions(&mut port, 2);
        assert!(ended.contains(&(1, None)) && ended.contains(&(2, None)));
        assert_eq!(port.arm(), Ok(Armed::Asleep(None)));
    }
}
