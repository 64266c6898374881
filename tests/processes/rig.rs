//! Peers in forked processes, and waits with a deadline.

use std::time::{Duration, Instant};

use laneway::{Access, Address, Endpoint, Outcome, Region, Request, Source, Worker};
use laneway_testing::pair::{DEADLINE, pattern, worker};
pub use laneway_testing::sandbox::log::take_warnings;
use laneway_testing::sandbox::{Child, Line};

pub type Changes<'a> = &'a [(&'a str, &'a str)];

pub const MM: Changes = &[("transports", "mm")];
pub const MM_BY_FRAMES: Changes = &[("transports", "mm"), ("mm.cross_memory", "off")];
pub const TCP: Changes = &[("transports", "tcp")];

pub const MIB: usize = 1 << 20;

/// Forks a process with a worker, and returns that worker's address.
pub fn spawn(changes: Changes, body: impl FnOnce(&Worker, &mut Line)) -> (Child, Address) {
    let mut child = Child::fork(|line| {
        let worker = worker(changes);
        line.say(&worker.address().to_bytes());
        body(&worker, line);
    });
    let address = Address::from_bytes(&child.line.hear()).unwrap();
    (child, address)
}

/// Forks a peer and connects to it. `body` starts once both sides have their lanes.
pub fn connected_peer<'w>(
    ours: &'w Worker,
    changes: Changes,
    body: impl FnOnce(&Worker, Endpoint, &mut Line),
) -> (Child, Endpoint<'w>) {
    const GREETING: u64 = u64::MAX;
    let (child, address) = spawn(changes, |worker, line| {
        let endpoint = worker.endpoint(end(worker.receive(GREETING, ())).unwrap().source);
        end(endpoint.send(GREETING, ())).unwrap();
        body(worker, endpoint, line);
    });
    let endpoint = ours.connect(&address).unwrap();
    end(endpoint.send(GREETING, ())).unwrap();
    end(endpoint.receive(GREETING, ())).unwrap();
    (child, endpoint)
}

/// Waits for a request, but not for ever.
pub fn end<B: Source>(request: Request<B>) -> Outcome<B> {
    request.timeout(DEADLINE).wait()
}

/// Makes progress, sleeping when idle, until `is_over`.
#[track_caller]
pub fn serve_until(worker: &Worker, mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < DEADLINE, "still waiting after {DEADLINE:?}");
        worker.wait(Some(Duration::from_millis(1)));
    }
}

pub fn serve_for(worker: &Worker, time: Duration) {
    let start = Instant::now();
    serve_until(worker, || start.elapsed() >= time);
}

/// Makes progress until the other process says something.
#[track_caller]
pub fn serve_and_hear(worker: &Worker, line: &mut Line) -> Vec<u8> {
    serve_until(worker, || line.has_news());
    line.hear()
}

/// Sends the pattern that belongs to a tag.
#[track_caller]
pub fn send_pattern(endpoint: Endpoint, tag: u64, length: usize) {
    end(endpoint.send(tag, pattern(tag, length))).unwrap();
}

/// Receives the pattern that belongs to a tag, and returns the endpoint that it came by.
#[track_caller]
pub fn receive_pattern(worker: &Worker, tag: u64, length: usize) -> Endpoint<'_> {
    let received = end(worker.receive(tag, vec![0; length])).unwrap();
    assert!(received.length == length && received.buffer == pattern(tag, length), "message {tag} is damaged");
    worker.endpoint(received.source)
}

const TRIAL_SIZES: [usize; 2] = [8, 4 * MIB];

/// Has a short and a long message sent back by a peer that is in [`echo`].
#[track_caller]
pub fn try_out(worker: &Worker, endpoint: Endpoint) {
    for (tag, length) in (100..).zip(TRIAL_SIZES) {
        send_pattern(endpoint, tag, length);
        receive_pattern(worker, tag, length);
    }
}

/// Answers one [`try_out`].
#[track_caller]
pub fn echo(worker: &Worker) {
    for (tag, length) in (100..).zip(TRIAL_SIZES) {
        send_pattern(receive_pattern(worker, tag, length), tag, length);
    }
}

/// A buffer that can be looked at while requests have it, and that many of them can share.
pub fn open_buffer(worker: &Worker, bytes: Vec<u8>) -> Region {
    worker.context().register(bytes, Access::ALL).unwrap()
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.length()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Whether anything has been written to the word at `offset` of a zeroed buffer.
pub fn is_written(region: &Region, offset: usize) -> bool {
    let mut word = [0; 8];
    region.read(offset, &mut word).unwrap();
    word != [0; 8]
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks some of {words:?}");
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// Runs `body` with another soft limit on a resource.
pub fn with_limit<T>(resource: libc::__rlimit_resource_t, limit: u64, body: impl FnOnce() -> T) -> T {
    let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid during the call.
    let set = |limits| assert_eq!(unsafe { libc::setrlimit(resource, &limits) }, 0, "cannot set the limit");
    // SAFETY: as above.
    assert_eq!(unsafe { libc::getrlimit(resource, &mut before) }, 0);
    set(libc::rlimit { rlim_cur: limit, ..before });
    let outcome = body();
    set(before);
    outcome
}
