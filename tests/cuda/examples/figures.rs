//! Measures the figures in `docs/gpu.md`, with two processes on GPU 0.

use std::time::Instant;

use laneway::{Access, List, Raw, Request, Source};
use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Logger, Plugin};
use laneway_plugin_api::{Class, Key, Level, Piece, Pointer, Registration, Span};

use laneway_cuda_rig::cuda::{Buffer, Kind, use_gpu};
use laneway_cuda_rig::job::{Platform, Rank};
use laneway_cuda_rig::party::{Party, STAGED_MM, STAGED_TCP, WITH_IPC};

fn main() {
    laneway_cuda_rig::job::run("figures::rank", 2, Platform::Real, measure);
}

fn measure(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    detection(&party, "CUDA not loaded");
    use_gpu(0);
    detection(&party, "CUDA initialised");
    for length in [8, 64 << 10, 1 << 20] {
        latency(&party, "ipc", Kind::Plain, length);
    }
    for (length, window, rounds) in [(8, 64, 200), (64 << 10, 64, 200), (64 << 20, 8, 20)] {
        stream(&party, "ipc", Kind::Plain, length, window, rounds);
    }
    list_put(&party);
    direct(&party);
    drop(party);
    for memory in ["host", "cuda"] {
        let party = Party::join_with(rank, &[("transports", WITH_IPC), ("staging_memory", memory)]);
        let label = format!("default pool, staged in {memory} memory");
        for length in [8, 256 << 10, 2 << 20, 16 << 20, 128 << 20] {
            latency(&party, &label, Kind::Pooled, length);
        }
    }
    for (transports, length, rounds) in [(STAGED_MM, 64 << 20, 1), (STAGED_TCP, 1_000_000, 30)] {
        let party = Party::join(rank, transports);
        first_stream(&party, transports, length);
        latency(&party, transports, Kind::Plain, 8);
        for kind in [Kind::Plain, Kind::Host] {
            stream(&party, transports, kind, length, 8, rounds);
        }
    }
}

fn spin<B: Source>(party: &Party, request: Request<'_, B>) {
    while !request.is_done() {
        party.worker.progress();
    }
    laneway_cuda_rig::party::finish(request);
}

/// Waits for the other process, serving it at full speed meanwhile.
fn meet(party: &Party) {
    [party.peer().send(2, ()), party.peer().receive(2, ())].into_iter().for_each(|request| spin(party, request));
}

/// Microseconds for one round: the median of five runs, after one to warm up.
fn time(party: &Party, rounds: u32, mut round: impl FnMut()) -> f64 {
    let mut run = || {
        meet(party);
        let start = Instant::now();
        (0..rounds).for_each(|_| round());
        start.elapsed().as_secs_f64() * 1e6 / f64::from(rounds)
    };
    let mut times = [(); 6].map(|()| run());
    times[1..].sort_by(f64::total_cmp);
    times[3]
}

fn report(party: &Party, line: String) {
    if party.is_first() {
        println!("{line}");
    }
}

fn latency(party: &Party, label: &str, kind: Kind, length: usize) {
    let (peer, buffer) = (party.peer(), Buffer::new(kind, length));
    let round_trip = time(party, if kind == Kind::Plain { 300 } else { 20 }, || {
        for sends in [party.is_first(), !party.is_first()] {
            spin(party, if sends { peer.send(0, buffer.whole()) } else { peer.receive(0, buffer.whole()) });
        }
    });
    report(party, format!("{label}: latency, {length} B: {:.1} us", round_trip / 2.0));
}

/// Microseconds for each message of a window, which the receiver acknowledges as a whole.
fn windows(party: &Party, parts: &[Raw], rounds: u32) -> f64 {
    let peer = party.peer();
    let window = time(party, rounds, || {
        let post = |&part| if party.is_first() { peer.send(0, part) } else { peer.receive(0, part) };
        parts.iter().map(post).collect::<Vec<_>>().into_iter().for_each(|request| spin(party, request));
        spin(party, if party.is_first() { peer.receive(1, ()) } else { peer.send(1, ()) });
    });
    window / parts.len() as f64
}

fn stream(party: &Party, label: &str, kind: Kind, length: usize, window: usize, rounds: u32) {
    let buffers: Vec<_> = (0..window).map(|_| Buffer::holding(kind, &vec![1; length])).collect();
    let each = windows(party, &buffers.iter().map(Buffer::whole).collect::<Vec<_>>(), rounds);
    let (rate, bandwidth) = (each.recip(), length as f64 / each / 1e3);
    report(party, format!("{label}: {kind:?}, windows of {window} x {length} B: {rate:.2} M/s, {bandwidth:.2} GB/s"));
}

/// One stream on a new endpoint with nothing to warm it up, so that connecting and pinning count.
fn first_stream(party: &Party, label: &str, length: usize) {
    const MESSAGES: usize = 100;
    let (peer, buffer) = (party.peer(), Buffer::new(Kind::Plain, length));
    meet(party);
    let (start, mut first) = (Instant::now(), None);
    let post = |_| if party.is_first() { peer.send(0, buffer.whole()) } else { peer.receive(0, buffer.whole()) };
    for request in (0..MESSAGES).map(post).collect::<Vec<_>>() {
        spin(party, request);
        first.get_or_insert_with(|| start.elapsed());
    }
    let bandwidth = (MESSAGES * length) as f64 / start.elapsed().as_secs_f64() / 1e9;
    report(
        party,
        format!("{label}: the first {MESSAGES} x {length} B: {bandwidth:.2} GB/s, the first after {first:.1?}"),
    );
}

fn detection(party: &Party, label: &str) {
    // One so long is a mapping of its own, which has to be asked about.
    let buffer = Buffer::new(Kind::Host, 64 << 20);
    let unknown: Vec<_> = (0..64).map(|at| buffer.part(at * 8..at * 8 + 8)).collect();
    // SAFETY: the buffer outlives the requests.
    let declared: Vec<_> = (0..64).map(|at| unsafe { Raw::host((buffer.address + at * 8) as *const u8, 8) }).collect();
    let [declared, unknown] = [declared, unknown].map(|parts| 1e3 * windows(party, &parts, 5000));
    report(party, format!("host, 8 B, {label}: {declared:.0} ns a message by Raw::host, {unknown:.0} by Raw::new"));
}

fn list_put(party: &Party) {
    let (context, buffer) = (party.worker.context(), Buffer::new(Kind::Plain, 4096 * 4096));
    // SAFETY: the buffer outlives the region and its accesses.
    let region = unsafe { context.register_raw(buffer.address as *mut u8, buffer.length, Access::ALL) }.unwrap();
    let remote = context.open_remote(&party.meet(&region.key())[1]).unwrap();
    let ranges: Vec<_> = (0..4096).map(|at| at * 4096..at * 4096 + 2048).collect();
    let mut list = Some(List::new(ranges.iter().map(|range| buffer.part(range.start as usize..range.end as usize))));
    let each = time(party, 100, || {
        if let Some(pieces) = list.take().filter(|_| party.is_first()) {
            let (put, flush) = (party.peer().put_list(&remote, &ranges, pieces), party.peer().flush());
            spin(party, flush);
            list = put.wait().ok().map(|done| done.buffer);
            assert!(list.is_some());
        }
    });
    meet(party);
    report(party, format!("list put and flush, 4096 x 2 KiB: {each:.0} us"));
}

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

/// Gets from 32 regions by cuda_ipc alone, with no core above it.
fn direct(party: &Party) {
    const REGIONS: usize = 32;
    const LENGTH: usize = 40 << 20;
    let class = Class::named("cuda").with(Class::EXPORTABLE);
    // SAFETY: the plugin is built with this ABI.
    let mut devices = unsafe { Plugin::link(laneway_cuda_ipc::entry) }.unwrap().discover::<Silent>(&[]).unwrap();
    let domain = devices.remove(0).domain.unwrap();
    let (mut port, mut events) = (domain.open_port().unwrap(), [Event::NONE; 64]);
    for kind in [Kind::Plain, Kind::Virtual { is_exportable: true }] {
        let buffers: Vec<_> = (0..REGIONS).map(|_| Buffer::new(kind, LENGTH)).collect();
        let attach = |buffer: &Buffer| {
            let memory = Span { address: buffer.address as *mut u8, length: LENGTH };
            // SAFETY: the buffers outlive the peer's gets.
            let made = unsafe { domain.grant(memory, &Pointer::of(class, memory), Registration::READ) }.unwrap();
            domain.attach(&Key::new(&party.meet(made.key.as_bytes())[1]).unwrap()).unwrap()
        };
        let regions: Vec<_> = buffers.iter().map(attach).collect();
        for (count, length) in [(32, 4096), (4096, 2048), (4096, 32 << 10), (65_536, 4096), (64, 2 << 20)] {
            let piece = |at: usize| {
                let (region, source) = (at / (count / REGIONS), (at % (count / REGIONS) * 2 * length) as u64);
                let destination = buffers[region].address + source;
                Piece { source, destination, length: length as u64, registration: regions[region] }
            };
            let (pieces, mut posting, mut first) = ((0..count).map(piece).collect::<Vec<_>>(), 0.0, None);
            let each = time(party, 20, || {
                let (start, mut pending) = (Instant::now(), 0);
                for list in pieces.chunks(4096.min((32 << 20) / length)).filter(|_| party.is_first()) {
                    // SAFETY: the buffers outlive the get.
                    unsafe { port.access(list, &class, false, pending as u64) }.unwrap();
                    pending += 1;
                }
                posting = start.elapsed().as_secs_f64() * 1e6;
                while pending > 0 {
                    let ended = port.poll(&mut events, false).unwrap();
                    assert!(events[..ended].iter().all(|event| event.status == 0));
                    pending -= ended;
                }
                first.get_or_insert_with(|| start.elapsed());
            });
            let times = format!("{each:.1} us, posted in {posting:.1}, the first after {first:.1?}");
            report(party, format!("cuda_ipc alone: {kind:?}, get of {count} x {length} B: {times}"));
        }
        meet(party);
    }
}
