//! A port with a record of its events, and ways to drive a few of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Domain, Logger, Plugin, Port};
use laneway_plugin_api::{Armed, Device, Error, Head, Level, LinkId, Posted, Result, Span, Token, Value};
use rustix::event::{PollFd, PollFlags, Timespec};

pub const PATIENCE: Duration = Duration::from_secs(20);

pub struct Settings {
    pub port_range: RangeInclusive<u16>,
    pub connect_timeout: Duration,
    pub keepalive: Duration,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { port_range: 0..=0, connect_timeout: Duration::from_secs(10), keepalive: Duration::from_secs(30) }
    }
}

thread_local! {
    /// What the plugin has logged, in a test that runs `alone`. Elsewhere another test may have set its logger.
    pub static LOG: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
}

struct Print;

impl Logger for Print {
    fn log(level: Level, text: &str) {
        println!("{text}");
        LOG.with_borrow_mut(|log| log.push((level, text.into())));
    }
}

pub fn discover(settings: &Settings) -> Result<Vec<Device<Arc<Domain>>>> {
    let time = |time: Duration| Value { number: time.as_nanos() as u64, ..Value::default() };
    let (number, last) = ((*settings.port_range.start()).into(), (*settings.port_range.end()).into());
    let values = [Value { number, last, ..Value::default() }, time(settings.connect_timeout), time(settings.keepalive)];
    // SAFETY: the plugin under test is built against this ABI.
    unsafe { Plugin::link(laneway_tcp::entry) }?.discover::<Print>(&values)
}

#[derive(Debug)]
pub struct Frame {
    pub link: LinkId,
    pub head: Head,
    pub data: Vec<u8>,
    pub unplaced: u64,
}

pub struct Side {
    pub port: Port,
    pub up: Vec<LinkId>,
    pub accepted: Vec<(LinkId, u64, String)>,
    pub frames: VecDeque<Frame>,
    pub sent: u64,
    pub completed: Vec<Token>,
    pub down: Vec<(LinkId, Error)>,
}

impl Side {
    pub fn new() -> Side {
        Side::open("lo", &Settings::default()).unwrap()
    }

    pub fn open(device: &str, settings: &Settings) -> Result<Side> {
        let device = discover(settings)?.into_iter().find(|found| found.name == device).unwrap();
        let (up, accepted, frames, completed, down) = Default::default();
        Ok(Side { port: device.domain.unwrap().open_port()?, up, accepted, frames, sent: 0, completed, down })
    }

    pub fn poll(&mut self) {
        self.poll_with(true);
    }

    pub fn poll_with(&mut self, thorough: bool) {
        let mut events = [Event::NONE; 32];
        let count = self.port.poll(&mut events, thorough).unwrap();
        for event in &events[..count] {
            // SAFETY: the port has not been polled since.
            let (data, error) = unsafe { (event.data.as_slice(), (event.status != 0).then(|| event.error())) };
            let Event { link, head, value, .. } = *event;
            match event.kind {
                Event::FRAME => self.frames.push_back(Frame { link, head, data: data.into(), unplaced: value }),
                Event::SENT => self.sent += value,
                Event::COMPLETION if error.is_none() => self.completed.push(head.0),
                Event::LINK_UP => self.up.push(link),
                Event::ACCEPTED => self.accepted.push((link, head.0, String::from_utf8_lossy(data).into())),
                Event::LINK_DOWN => self.down.push((link, error.unwrap())),
                _ => panic!("unexpected {event:?}"),
            }
        }
    }

    /// Sleeps and polls, as a worker would, until `is_done`. A lost wake-up fails the test. Counts the polls.
    pub fn sleep_until(&mut self, mut is_done: impl FnMut(&mut Side) -> bool) -> usize {
        let (deadline, mut polls) = (Instant::now() + PATIENCE, 0);
        while !is_done(self) {
            if let Armed::Asleep(wait) = self.port.arm().unwrap() {
                self.is_readable_within(wait.unwrap_or(PATIENCE));
            }
            assert!(Instant::now() < deadline, "timed out; links down: {:?}", self.down);
            self.poll();
            polls += 1;
        }
        polls
    }

    pub fn is_readable_within(&self, wait: Duration) -> bool {
        let descriptor = self.port.descriptor().unwrap();
        let wait = Timespec::try_from(wait).unwrap();
        rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&wait)) == Ok(1)
    }

    /// Sends full frames, numbered from zero, until the link stays busy. Answers how many were taken.
    pub fn fill(&mut self, link: LinkId) -> u64 {
        let (data, mut taken, mut refusals) = (vec![7; 60_000], 0, 0);
        while refusals < 5 {
            assert!(taken < 10_000, "the link takes frames without bound");
            if self.port.send(link, Head(taken, 0), &data, false) == Posted::Busy {
                refusals += 1;
                std::thread::sleep(Duration::from_millis(20));
                self.poll();
            } else {
                (taken, refusals) = (taken + 1, 0);
            }
        }
        taken
    }

    /// Listens on a free loopback port under the name 1.
    pub fn listen(&mut self) -> SocketAddr {
        self.port.listen(1, "127.0.0.1:0".parse().unwrap()).unwrap()
    }

    /// A plain socket's connection to this side, and its link here.
    pub fn meet_stranger(&mut self, listener: SocketAddr) -> (TcpStream, LinkId) {
        let (stream, before) = (TcpStream::connect(listener).unwrap(), self.accepted.len());
        self.sleep_until(|side| side.accepted.len() > before);
        (stream, self.accepted[before].0)
    }
}

/// Polls both sides until `is_done`.
pub fn drive(a: &mut Side, b: &mut Side, mut is_done: impl FnMut(&mut Side, &mut Side) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done(a, b) {
        assert!(Instant::now() < deadline, "timed out; links down: {:?} and {:?}", a.down, b.down);
        a.poll();
        b.poll();
    }
}

/// Opens a link from `a` to `b`, and answers its number on each side.
pub fn join(a: &mut Side, b: &mut Side) -> (LinkId, LinkId) {
    let (link, up, accepted) = (a.port.connect(b.port.address()).unwrap(), a.up.len(), b.accepted.len());
    drive(a, b, |a, b| a.up.len() > up && b.accepted.len() > accepted);
    (link, b.accepted[accepted].0)
}

/// Two sides on loopback, each with its number for the link between them.
pub fn pair() -> (Side, LinkId, Side, LinkId) {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (ab, ba) = join(&mut a, &mut b);
    (a, ab, b, ba)
}

/// Sends a frame and waits for it.
pub fn deliver(from: &mut Side, link: LinkId, to: &mut Side) {
    assert_eq!(from.port.send(link, Head(1, 2), b"hello", false), Posted::Done);
    drive(from, to, |_, to| !to.frames.is_empty());
    assert_eq!(to.frames.pop_front().unwrap().data, b"hello");
}

pub fn span(bytes: &mut [u8]) -> Span {
    Span { address: bytes.as_mut_ptr(), length: bytes.len() }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn assert_says(error: &Error, words: &str) {
    assert!(error.text().contains(words), "{error:?} does not say {words:?}");
}
