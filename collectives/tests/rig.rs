//! Running a function on every rank, in threads or in processes.

use std::panic::resume_unwind;
use std::sync::{Barrier, OnceLock, mpsc};
use std::time::{Duration, Instant};

use laneway::Worker;
use laneway_collectives::{Error, ErrorKind, Group, Outcome};
use laneway_sandbox::{Child, Line};
use laneway_testing::pair::{DEADLINE, worker};

pub type Changes<'a> = &'a [(&'a str, &'a str)];

/// The automatic choice, and each algorithm, with pieces so short that every pipeline fills.
pub const EVERY_ALGORITHM: [Changes; 5] = [
    &[],
    &[("collective_algorithm", "shared"), ("collective_piece", "1k")],
    &[("collective_algorithm", "knomial"), ("collective_radix", "3"), ("collective_piece", "4k")],
    &[("collective_algorithm", "scatter"), ("collective_radix", "2"), ("collective_piece", "2k")],
    &[("collective_algorithm", "ring"), ("collective_piece", "2k"), ("rendezvous_threshold", "1k")],
];

/// Fails the test if `body` outlasts the deadline.
pub fn in_time<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || (body(), alive).0);
    assert_ne!(ended.recv_timeout(2 * DEADLINE), Err(mpsc::RecvTimeoutError::Timeout), "a rank hangs");
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `body` with each index below `count`, a thread each.
pub fn threads<T: Send + 'static>(count: usize, body: impl Fn(usize) -> T + Send + Sync + 'static) -> Vec<T> {
    in_time(move || {
        std::thread::scope(|scope| {
            let body = &body;
            let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        })
    })
}

/// Forms a group on a free port, which rank 0 makes known by `share`, and the others learn from it.
pub fn meet(worker: &Worker, rank: usize, size: usize, share: impl FnOnce(&str) -> String) -> Result<Group<'_>, Error> {
    if rank > 0 {
        return Group::join(worker, &share(""), rank, size);
    }
    let listener = worker.listen("127.0.0.1:0").unwrap();
    share(&listener.address().to_string());
    Group::host(worker, listener, size)
}

/// A way for threads to share an address: whoever has it gives it.
pub fn shared(address: &OnceLock<String>) -> impl FnOnce(&str) -> String {
    |own| if own.is_empty() { address.wait() } else { address.get_or_init(|| own.into()) }.clone()
}

/// `body` starts once the group has formed on all ranks.
pub fn in_threads<T: Send + 'static>(
    size: usize,
    changes: Changes<'static>,
    body: impl Fn(Group) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let (address, formed) = (OnceLock::new(), Barrier::new(size));
    threads(size, move |rank| {
        let worker = worker(changes);
        let group = meet(&worker, rank, size, shared(&address)).unwrap();
        formed.wait();
        body(group)
    })
}

/// Forks the ranks, whose `body` starts once the group has formed on all. The test must be `alone`.
pub fn in_processes(size: usize, changes: Changes, body: impl Fn(Group, &mut Line)) -> Vec<Child> {
    let (mut address, mut children) = (String::new(), Vec::new());
    for rank in 0..size {
        let mut child = Child::fork(|line| {
            let worker = worker(changes);
            let share = |own: &str| {
                line.say(own.as_bytes());
                address.clone()
            };
            let group = meet(&worker, rank, size, share).unwrap();
            line.say(&[]);
            line.hear();
            body(group, line);
        });
        address += &String::from_utf8(child.line.hear()).unwrap();
        children.push(child);
    }
    children.iter_mut().for_each(|child| drop(child.line.hear()));
    children.iter_mut().for_each(|child| child.line.say(&[]));
    children
}

/// Makes progress until `is_over`.
#[track_caller]
pub fn poll_until(worker: &Worker, mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < DEADLINE, "still waiting");
        worker.wait(Some(Duration::from_millis(5)));
    }
}

/// The bound within which every rank must hear of a failure.
pub const PROMISE: Duration = Duration::from_secs(2);

/// The collective failed in this way, and its error names `rank`. A deadline of [`PROMISE`] would give another kind.
#[track_caller]
pub fn assert_blames<B>(outcome: Outcome<B>, kind: ErrorKind, rank: usize) -> Error {
    let error = outcome.err().expect("the collective succeeded").error;
    assert!(error.kind() == kind && error.ranks().contains(&rank), "not {kind:?} by rank {rank}: {error:?}");
    assert!(error.to_string().contains(&format!("rank {rank} ")), "{error}");
    error
}
