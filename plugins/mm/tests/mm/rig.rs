//! A port that records its events, and child processes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Domain, Logger, Plugin, Port};
use laneway_plugin_api::{Armed, Class, Device, Error, Head, Key, Level, LinkId, Posted, Result, Span, Token, Value};
use laneway_sandbox::{Child, Line};
use rustix::event::{PollFd, PollFlags, poll};

pub const PATIENCE: Duration = Duration::from_secs(30);

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

pub fn discover(directory: &str, cross_memory: bool) -> Result<Device<Arc<Domain>>> {
    // SAFETY: this crate's plugin keeps the ABI.
    let plugin = unsafe { Plugin::link(laneway_mm::entry) }?;
    let values = [
        Value { text: directory.into(), ..Value::default() },
        Value { number: cross_memory.into(), ..Value::default() },
    ];
    Ok(plugin.discover::<Silent>(&values)?.remove(0))
}

pub fn domain() -> Arc<Domain> {
    discover("", true).unwrap().domain.unwrap()
}

pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn span(bytes: &mut [u8]) -> Span {
    Span { address: bytes.as_mut_ptr(), length: bytes.len() }
}

pub struct Side {
    pub port: Port,
    pub up: Vec<LinkId>,
    pub down: HashMap<LinkId, Error>,
    pub frames: VecDeque<(LinkId, Head, Vec<u8>)>,
    pub ended: HashMap<Token, Result<()>>,
}

impl Side {
    pub fn new() -> Side {
        Side::listening_in("")
    }

    pub fn listening_in(directory: &str) -> Side {
        let port = discover(directory, true).unwrap().domain.unwrap().open_port().unwrap();
        Side { port, up: Vec::new(), down: HashMap::new(), frames: VecDeque::new(), ended: HashMap::new() }
    }

    /// Two ports, on each of which link 0 leads to the other.
    pub fn pair() -> (Side, Side) {
        let (mut near, mut far) = (Side::new(), Side::new());
        near.connect(far.port.address());
        far.accept();
        near.poll(true);
        (near, far)
    }

    pub fn connect(&mut self, address: &[u8]) -> LinkId {
        let link = self.port.connect(address).unwrap();
        self.until(|side| side.up.contains(&link));
        link
    }

    pub fn accept(&mut self) {
        self.until(|side| !side.up.is_empty());
    }

    pub fn poll(&mut self, thorough: bool) -> usize {
        let mut events = [Event::NONE; 32];
        let count = self.port.poll(&mut events, thorough).unwrap();
        for event in &events[..count] {
            // SAFETY: the port has not been polled since.
            let (data, error) = unsafe { (event.data.as_slice(), (event.status != 0).then(|| event.error())) };
            match event.kind {
                Event::FRAME => {
                    assert!(!self.down.contains_key(&event.link), "a frame came after its link's end");
                    self.frames.push_back((event.link, event.head, data.to_vec()));
                }
                Event::COMPLETION => assert!(self.ended.insert(event.head.0, error.map_or(Ok(()), Err)).is_none()),
                Event::LINK_DOWN => assert!(self.down.insert(event.link, error.unwrap()).is_none()),
                _ => {
                    self.down.remove(&event.link);
                    self.up.push(event.link);
                }
            }
        }
        count
    }

    /// Polls, and sleeps whenever the port allows, so that every wait also tests the wake-ups.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Side) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        let mut quiet = false;
        while !done(self) {
            if quiet && let Armed::Asleep(limit) = self.port.arm().unwrap() {
                self.wakes_within(limit.unwrap_or(PATIENCE));
            }
            assert!(Instant::now() < deadline, "the wait timed out");
            quiet = self.poll(true) == 0;
        }
    }

    /// Polls until the port is armed, with a limit to its sleep that `suits`.
    ///
    /// This cannot be a condition of [`Side::until`], whose own arming could be the first to suit, and sleep for good.
    #[track_caller]
    pub fn fall_asleep(&mut self, suits: impl Fn(Option<Duration>) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.port.arm().unwrap() {
                Armed::Asleep(limit) if suits(limit) => return,
                Armed::Asleep(limit) => _ = self.wakes_within(limit.unwrap_or(PATIENCE)),
                Armed::Busy => {}
            }
            assert!(Instant::now() < deadline, "the port does not fall asleep");
            self.poll(true);
        }
    }

    /// Whether the descriptor turns readable in time.
    pub fn wakes_within(&self, time: Duration) -> bool {
        let descriptor = self.port.descriptor().unwrap();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&time.try_into().unwrap())) == Ok(1)
    }

    /// Sends as much of `data` as one frame takes, and tells how much that was.
    pub fn try_send(&mut self, link: LinkId, head: Head, data: &[u8]) -> Option<usize> {
        if self.port.send(link, head, data, false) == Posted::Done {
            return Some(data.len());
        }
        let room = self.port.reserve(link, data.len()).unwrap()?;
        // SAFETY: the room is lent for this, and is no longer than the data.
        unsafe {
            room.address.copy_from(data.as_ptr(), room.length);
            assert_eq!(self.port.commit(link, head, room.length, false), Ok(Posted::Done));
        }
        Some(room.length)
    }

    pub fn send(&mut self, link: LinkId, head: Head, data: &[u8]) {
        self.until(|side| side.try_send(link, head, data).inspect(|&sent| assert_eq!(sent, data.len())).is_some());
    }

    pub fn receive(&mut self) -> (Head, Vec<u8>) {
        self.until(|side| !side.frames.is_empty());
        self.frames.pop_front().map(|(_, head, data)| (head, data)).unwrap()
    }

    /// Offers on link 0. The test keeps the memory until the offer ends.
    pub fn offer(&mut self, from: &[Span], token: Token) -> Key {
        // SAFETY: as the test promises.
        unsafe { self.port.offer(0, from, &Class::HOST, token) }.unwrap().unwrap()
    }

    /// Fetches on link 0. The test keeps the memory until the fetch ends.
    pub fn fetch(&mut self, ticket: &Key, into: &[Span], token: Token) -> Result<()> {
        // SAFETY: as the test promises.
        unsafe { self.port.fetch(0, ticket, into, &Class::HOST, token) }
            .map(|posted| assert_eq!(posted, Posted::Pending))
    }

    /// Offers, and sends the ticket as a frame.
    pub fn send_offer(&mut self, from: &[Span], token: Token) {
        let ticket = self.offer(from, token);
        self.send(0, Head(token, 0), ticket.as_bytes());
    }

    pub fn receive_ticket(&mut self) -> Key {
        Key::new(&self.receive().1).unwrap()
    }

    #[track_caller]
    pub fn outcome(&mut self, token: Token) -> Result<()> {
        self.until(|side| side.ended.contains_key(&token));
        self.ended.remove(&token).unwrap()
    }
}

/// Whether a port that may sleep for so long has nothing left to tidy up.
pub fn is_long(limit: Option<Duration>) -> bool {
    limit.is_none_or(|limit| limit > Duration::from_secs(1))
}

pub fn fork(body: impl FnOnce(&mut Line)) -> Child {
    // The plugin's one-time set-up must not be caught halfway in another test's thread.
    drop(Side::new());
    Child::fork(body)
}

/// A child whose port has link 0 to the port that is returned, where it is link 0 too.
pub fn linked(body: impl FnOnce(&mut Side, &mut Line)) -> (Side, Child) {
    let mut side = Side::new();
    let address = side.port.address().to_vec();
    let child = fork(|line| {
        let mut own = Side::new();
        own.connect(&address);
        body(&mut own, line);
    });
    side.accept();
    (side, child)
}

/// Runs a test in a process of its own, where it may change limits and count mappings.
#[track_caller]
pub fn isolated(test: impl FnOnce()) {
    fork(|_| test()).join();
}

/// The start and the resident bytes of each mapping of a link.
pub fn link_mappings() -> Vec<(usize, usize)> {
    mappings_of("laneway-link")
}

/// The same for any files whose names have this part.
pub fn mappings_of(name: &str) -> Vec<(usize, usize)> {
    let text = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut lines, mut found) = (text.lines(), Vec::new());
    while let Some(line) = lines.find(|line| line.contains(name)) {
        let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let resident = lines.find_map(|line| line.strip_prefix("Rss:")).unwrap();
        found.push((start, resident.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10));
    }
    found
}

/// The mappings of links that `make` has added.
pub fn new_mappings<T>(make: impl FnOnce() -> T) -> (T, Vec<usize>) {
    let starts = || link_mappings().into_iter().map(|(start, _)| start);
    let before: Vec<_> = starts().collect();
    (make(), starts().filter(|start| !before.contains(start)).collect())
}
