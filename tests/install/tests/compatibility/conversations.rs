//! Today's dialler and listener, each against the bytes that the first release's other side sent over tcp.
//!
//! A side's script is the same whether it is being recorded or faces a recording. What the other side says depends on
//! nothing that this one chooses, so a later release is free to choose otherwise.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use laneway::{Context, Endpoint, Error, Worker};
use laneway_plugin_api::abi::{Bytes, Handle, Status, Table};
use laneway_plugin_api::{Code, LinkId};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, settings, step_until};

use crate::record::Parts;

/// The tcp plugin, but with no way to a worker's own ports. The listener's link then carries everything, and the
/// addresses in a recording are never tried.
extern "C" fn only_dialling() -> *const Table {
    extern "C" fn reaches(_: Handle, _: Bytes) -> Status {
        Code::Unreachable as Status
    }
    extern "C" fn connect(_: Handle, _: Bytes, _: *mut LinkId) -> Status {
        Code::Unreachable as Status
    }
    static TABLE: LazyLock<Table> = LazyLock::new(|| {
        // SAFETY: a plugin's table lives as long as the process.
        Table { reaches: Some(reaches), connect: Some(connect), ..unsafe { *laneway_tcp::entry() } }
    });
    &*TABLE
}

struct Story {
    has_key: bool,
    is_accepted: bool,
    /// Whether the turns were there from the start.
    is_replay: bool,
    turns: Mutex<Parts>,
}

/// A worker, and the far end of its connection.
struct Side<'s> {
    story: &'s Story,
    worker: &'s Worker,
    socket: TcpStream,
}

impl Side<'_> {
    /// Takes what the worker says, until `is_whole` and it has fallen silent.
    fn says(&mut self, turn: &str, is_whole: impl Fn(&[u8]) -> bool) {
        let (mut bytes, mut last) = (Vec::new(), Instant::now());
        self.socket.set_nonblocking(true).unwrap();
        step_until(&[self.worker], || {
            let before = bytes.len();
            // It ends by an error whenever the socket is empty for now.
            _ = self.socket.read_to_end(&mut bytes);
            last = if bytes.len() > before { Instant::now() } else { last };
            let silence = Duration::from_millis(if self.story.is_replay { 0 } else { 200 });
            !bytes.is_empty() && is_whole(&bytes) && last.elapsed() >= silence
        });
        if !self.story.is_replay {
            self.story.turns.lock().unwrap().0.push((turn.into(), bytes));
        }
    }

    fn hears(&mut self, turn: &str) {
        step_until(&[], || self.story.turn(turn).is_some());
        self.socket.set_nonblocking(false).unwrap();
        self.socket.write_all(&self.story.turn(turn).unwrap()).unwrap();
    }

    fn sends(&mut self, turn: &str, peer: Endpoint) {
        let sends = [
            peer.send(0x1234_5678_9abc_def0, pattern(1, 300)),
            peer.send(2, Vec::new()),
            peer.send_library(3, b"of a library".to_vec()),
            peer.write(b"a stream".to_vec()),
            peer.send_active(4, b"header", b"payload".to_vec()),
        ];
        self.says(turn, |_| sends.iter().all(|send| send.is_done()));
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }

    fn receives(&mut self, turn: &str, peer: Endpoint) {
        let (arrivals, arrived) = std::sync::mpsc::channel();
        self.worker.set_handler(4, move |_, it| arrivals.send([it.header(), it.payload().unwrap()].concat()).unwrap());
        self.hears(turn);
        for (receive, expected) in [
            (peer.receive(0x1234_5678_9abc_def0, vec![0; 999]), &pattern(1, 300)[..]),
            (peer.receive(2, vec![0; 999]), b""),
            (peer.receive_library(3, vec![0; 999]), b"of a library"),
            (peer.read_exact(vec![0; 8]), b"a stream"),
        ] {
            let received = finish!([self.worker], receive).unwrap();
            assert_eq!(&received.buffer[..received.length], expected);
        }
        step_until(&[self.worker], || arrived.try_recv().map(|it| assert_eq!(it, b"headerpayload")).is_ok());
    }
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

impl Story {
    fn turn(&self, name: &str) -> Option<Vec<u8>> {
        self.turns.lock().unwrap().get(name).map(Vec::from)
    }

    fn worker(&self) -> Worker {
        let key = if self.has_key { "only an example of a key" } else { "none" };
        let settings = settings(&[("shared_key", key), ("rendezvous_threshold", "inf")]);
        // SAFETY: the table is tcp's, but for two functions that only fail.
        unsafe { Context::with_plugins(settings, &[only_dialling]) }.unwrap().worker().unwrap()
    }

    fn dialler(&self) {
        let (worker, door) = (&self.worker(), TcpListener::bind("127.0.0.1:0").unwrap());
        let peer = worker.dial(&door.local_addr().unwrap().to_string(), b"from the dialler").unwrap();
        let mut socket = None;
        door.set_nonblocking(true).unwrap();
        step_until(&[worker], || door.accept().map(|accepted| socket = Some(accepted.0)).is_ok());
        let mut side = Side { story: self, worker, socket: socket.unwrap() };

        side.says("hello", |bytes| contains(bytes, b"from the dialler"));
        if self.has_key {
            side.hears("challenge");
            // The same key and challenge give the same proof, which is the last field of the recorded hello.
            let recorded = self.turn("proof");
            side.says("proof", |bytes| recorded.as_ref().is_none_or(|it| contains(bytes, &it[it.len() - 32..])));
        }
        side.hears("answer");
        let connected = finish!([worker], peer.connected()).map(drop).map_err(Error::from);
        if !self.is_accepted {
            return assert_eq!(connected, Err(Error::Rejected(b"from the listener"[..].into())));
        }
        assert_eq!((connected, peer.private_data()), (Ok(()), b"from the listener".into()));
        side.sends("messages to the listener", peer);
        side.receives("messages to the dialler", peer);
        let closing = peer.close();
        side.says("close", |_| true);
        side.hears("bye");
        finish!([worker], closing).unwrap();
    }

    fn listener(&self) {
        let worker = &self.worker();
        let listener = worker.listen("127.0.0.1:0").unwrap();
        let mut side = Side { story: self, worker, socket: TcpStream::connect(listener.address()).unwrap() };

        side.hears("hello");
        if self.has_key {
            side.says("challenge", |_| true);
            side.hears("proof");
            if self.is_replay {
                // It answers another challenge, so it is read to its end and found wrong.
                side.says("answer", |bytes| contains(bytes, b"`shared_key` differs"));
                return assert!(listener.try_next().is_none());
            }
        }
        finish!([worker], listener.ready()).unwrap();
        let incoming = listener.try_next().unwrap();
        assert_eq!(incoming.private_data(), b"from the dialler");
        if !self.is_accepted {
            incoming.reject(b"from the listener").unwrap();
            return side.says("answer", |bytes| contains(bytes, b"from the listener"));
        }
        let peer = incoming.accept(b"from the listener").unwrap();
        side.says("answer", |bytes| contains(bytes, b"from the listener"));
        side.receives("messages to the listener", peer);
        side.sends("messages to the dialler", peer);
        side.hears("close");
        assert_eq!(finish!([worker], peer.receive(9, ())).map(drop).map_err(Error::from), Err(Error::PeerClosed));
        let _closing = peer.close();
        side.says("bye", |_| true);
    }
}

fn replay(name: &str, has_key: bool, is_accepted: bool) {
    let story = |is_replay, turns| Story { has_key, is_accepted, is_replay, turns: Mutex::new(turns) };
    let turns = Parts::sample(&format!("conversation-{name}.txt"), || {
        let story = story(false, Parts::default());
        std::thread::scope(|threads| {
            threads.spawn(|| story.listener());
            story.dialler();
        });
        story.turns.into_inner().unwrap()
    });
    let story = story(true, turns);
    story.dialler();
    story.listener();
}

#[test]
fn each_side_talks_with_the_first_release() {
    replay("accepted", false, true);
}

#[test]
fn each_side_understands_a_rejection() {
    replay("rejected", false, false);
}

#[test]
fn a_shared_key_is_proven_as_it_was() {
    replay("accepted-with-a-key", true, true);
    replay("rejected-with-a-key", true, false);
}
