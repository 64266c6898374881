//! Two connected workers in one thread, and the settings that steer their traffic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use laneway::{Access, Endpoint, EndpointId, Error, Handle, KeptMessage, Outcome, Region, RemoteRegion, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, step_until, worker};

/// Long enough to go by rendezvous under any settings.
pub const LARGE: usize = (1 << 20) + 4321;

pub type Changes = &'static [(&'static str, &'static str)];

pub const SELF: Changes = &[("transports", "self")];
pub const MM: Changes = &[("transports", "mm")];
pub const MM_TWO_COPIES: Changes = &[("transports", "mm"), ("mm.cross_memory", "off")];
pub const TCP: Changes = &[("transports", "tcp")];
pub const TCP_FRAMES: Changes = &[("transports", "tcp"), ("route", "frames")];
/// Headers and payloads on different lanes, so that even short messages go by rendezvous.
pub const MM_AND_TCP: Changes = &[("transports", "mm,tcp"), ("route", "tcp/bulk")];

pub const TRANSPORTS: [Changes; 2] = [MM, TCP];
pub const BETWEEN_TWO: [Changes; 5] = [MM, MM_TWO_COPIES, TCP, TCP_FRAMES, MM_AND_TCP];
pub const EVERY_WAY: [Changes; 6] = [SELF, MM, MM_TWO_COPIES, TCP, TCP_FRAMES, MM_AND_TCP];

/// A sender and a receiver, which are one worker on the `self` transport.
pub struct Pair {
    pub sender: Worker,
    other: Option<Worker>,
    out: EndpointId,
    back: EndpointId,
}

/// A pair for each of the settings in turn.
pub fn pairs<const N: usize>(ways: [Changes; N]) -> impl Iterator<Item = Pair> {
    ways.into_iter().map(Pair::new)
}

/// Two workers that have not met. The settings are printed, to be shown if the test fails.
pub fn strangers(changes: &[(&str, &str)]) -> (Worker, Worker) {
    println!("with {changes:?}");
    (worker(changes), worker(changes))
}

impl Pair {
    pub fn new(changes: &[(&str, &str)]) -> Pair {
        let (sender, receiver) = strangers(changes);
        Pair::join(sender, (!changes.contains(&SELF[0])).then_some(receiver))
    }

    pub fn join(sender: Worker, other: Option<Worker>) -> Pair {
        let receiver = other.as_ref().unwrap_or(&sender);
        let out = sender.connect(&receiver.address()).unwrap();
        finish!([&sender, receiver], out.connected()).unwrap();
        let back = receiver.connect(&sender.address()).unwrap();
        finish!([&sender, receiver], back.connected()).unwrap();
        let (out, back) = (out.id(), back.id());
        Pair { sender, other, out, back }
    }

    /// The two workers, each with its endpoint to the other.
    pub fn split(self) -> [(Worker, EndpointId); 2] {
        [(self.sender, self.out), (self.other.unwrap(), self.back)]
    }

    pub fn receiver(&self) -> &Worker {
        self.other.as_ref().unwrap_or(&self.sender)
    }

    pub fn workers(&self) -> [&Worker; 2] {
        [&self.sender, self.receiver()]
    }

    /// The sender's endpoint.
    pub fn out(&self) -> Endpoint<'_> {
        self.sender.endpoint(self.out)
    }

    /// The receiver's endpoint.
    pub fn back(&self) -> Endpoint<'_> {
        self.receiver().endpoint(self.back)
    }

    #[track_caller]
    pub fn until(&self, is_over: impl FnMut() -> bool) {
        step_until(&self.workers(), is_over);
    }

    /// Steps until `look` finds something.
    #[track_caller]
    pub fn find<T>(&self, look: impl FnMut() -> Option<T>) -> T {
        find(&self.workers(), look)
    }

    pub fn settle(&self) {
        settle(&self.workers());
    }

    /// Shows that messages still pass, both short and long.
    #[track_caller]
    pub fn assert_works(&self) {
        assert_carries(self.workers(), self.out());
    }

    /// The receiver's active messages with this id, as its handler puts them aside.
    pub fn inbox(&self, id: u32) -> Receiver<KeptMessage> {
        let (keep, kept) = mpsc::channel();
        self.receiver().set_handler(id, move |_, message| drop(keep.send(message.keep())));
        kept
    }

    /// A zeroed region of the receiver's, and the sender's view of it.
    pub fn region(&self, backing: Backing, length: usize, access: Access) -> (Region, RemoteRegion) {
        let context = self.receiver().context();
        let region = match backing {
            Backing::Allocated => context.allocate(length, access).unwrap(),
            Backing::Registered => context.register(vec![0; length], access).unwrap(),
        };
        let remote = self.sender.context().open_remote(&region.key()).unwrap();
        (region, remote)
    }
}

/// Steps a pair until a request ends, and gives its outcome.
macro_rules! end {
    ($pair:expr, $request:expr) => {
        laneway_testing::finish!($pair.workers(), $request)
    };
}

pub(crate) use end;

/// Runs `body` on a thread of its own, for waits that take no deadline.
#[track_caller]
pub fn in_time<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    let (tell, told) = mpsc::channel();
    std::thread::spawn(move || tell.send(body()));
    told.recv_timeout(DEADLINE).expect("the thread hangs or has panicked")
}

/// A worker that makes progress on a thread of its own, until this is dropped.
pub struct Served {
    pub handle: Handle,
    is_stopped: Arc<AtomicBool>,
}

impl Served {
    pub fn new(worker: Worker) -> Served {
        let served = Served { handle: worker.handle(), is_stopped: Arc::default() };
        let is_stopped = served.is_stopped.clone();
        std::thread::spawn(move || {
            while !is_stopped.load(Ordering::SeqCst) {
                worker.wait(None);
            }
        });
        served
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let is_stopped = self.is_stopped.clone();
        self.handle.run(move |_| is_stopped.store(true, Ordering::SeqCst));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    Allocated,
    Registered,
}

pub const BACKINGS: [Backing; 2] = [Backing::Allocated, Backing::Registered];

#[track_caller]
pub fn find<T>(workers: &[&Worker], mut look: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    step_until(workers, || {
        found = look();
        found.is_some()
    });
    found.unwrap()
}

/// Steps until nothing has happened for long enough that every lane has been polled.
#[track_caller]
pub fn settle(workers: &[&Worker]) {
    let (start, mut last_move, mut quiet_steps) = (Instant::now(), Instant::now(), 0);
    while quiet_steps < 100 || last_move.elapsed() < Duration::from_millis(3) {
        assert!(start.elapsed() < DEADLINE, "the workers never fall quiet");
        quiet_steps += 1;
        if workers.iter().filter(|worker| worker.progress()).count() > 0 {
            (last_move, quiet_steps) = (Instant::now(), 0);
        }
    }
}

/// Sends a short and a long message from the first worker to the second.
#[track_caller]
pub fn assert_carries(workers: [&Worker; 2], endpoint: Endpoint) {
    const TAG: u64 = 0x0ca5_51e5;
    for length in [9, 100_000] {
        let send = endpoint.send(TAG, vec![0x3c; length]);
        let receive = workers[1].receive(TAG, vec![0; length]);
        finish!(workers, send).unwrap();
        assert_same(&bytes(finish!(workers, receive)), &vec![0x3c; length]);
    }
}

/// What a receive that succeeded holds.
#[track_caller]
pub fn bytes(outcome: Outcome<Vec<u8>>) -> Vec<u8> {
    let mut received = outcome.unwrap();
    received.buffer.truncate(received.length);
    received.buffer
}

/// Why a request failed.
#[track_caller]
pub fn error<B>(outcome: Outcome<B>) -> Error {
    outcome.err().expect("the request should have failed").error
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.length()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
        panic!("{} bytes differ from the {} expected, first at {at:?}", actual.len(), expected.len());
    }
}

macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match &$value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}

pub(crate) use assert_matches;
