//! Real handshakes are recorded on a loopback socket, changed, and played back.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use laneway::{Error, Listener, Worker};
use laneway_testing::pair::{step_until, worker};

use crate::rig::*;

/// The tcp transport's greeting, which ends with its version and two more bytes.
pub const GREETING: usize = 8;
const TRANSPORT_VERSION: usize = 5;
/// A frame's header is three words: the packet's kind and lengths, the wire version, and the length of the data.
const PREFIX_LENGTH: usize = GREETING + 1;
const WIRE_VERSION: usize = GREETING + 8;
const DATA_LENGTH: usize = GREETING + 16;
const DATA: usize = GREETING + 24;
const FUTURE: u8 = 77;

/// Adds what has arrived to `bytes`, and says whether the connection has ended.
fn read_some(socket: &mut TcpStream, bytes: &mut Vec<u8>) -> bool {
    socket.set_nonblocking(true).unwrap();
    !socket.read_to_end(bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Runs the worker until it closes the connection.
pub fn read_to_end(worker: &Worker, socket: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    serve_until(worker, || read_some(socket, &mut bytes));
    bytes
}

fn read_first_frame(worker: &Worker, socket: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    step_until(&[worker], || {
        read_some(socket, &mut bytes);
        bytes.len() > DATA && bytes[DATA_LENGTH..DATA] == ((bytes.len() - DATA) as u64).to_le_bytes()
    });
    bytes
}

pub fn record_hello() -> Vec<u8> {
    let (dialer, recorder) = (worker(TCP), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = dialer.dial(&recorder.local_addr().unwrap().to_string(), b"private").unwrap();
    let hello = read_first_frame(&dialer, &mut recorder.accept().unwrap().0);
    endpoint.abort();
    hello
}

fn play(listener: &Listener, hello: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(listener.address()).unwrap();
    socket.write_all(hello).unwrap();
    socket
}

/// Plays an intact hello, which must be accepted, and returns the answer.
fn record_welcome(server: &Worker, listener: &Listener) -> Vec<u8> {
    let mut socket = play(listener, &record_hello());
    end(listener.ready()).unwrap();
    let incoming = listener.try_next().unwrap();
    assert_eq!(incoming.private_data(), b"private");
    let endpoint = incoming.accept(b"answer").unwrap();
    let welcome = read_first_frame(server, &mut socket);
    endpoint.abort();
    welcome
}

/// Also gives the version that it had.
fn with_future_version(handshake: &[u8], place: usize) -> (Vec<u8>, String) {
    let mut changed = handshake.to_vec();
    let present = std::mem::replace(&mut changed[place], FUTURE);
    assert!((1..10).contains(&present));
    (changed, format!("version {present}"))
}

/// Every way to cut its data short within a frame that is still well formed.
fn shortened(handshake: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..handshake.len() - DATA).map(|length| {
        let mut short = handshake[..DATA + length].to_vec();
        for place in [PREFIX_LENGTH, DATA_LENGTH] {
            short[place..place + 2].copy_from_slice(&(length as u16).to_le_bytes());
        }
        short
    })
}

/// How a dial fails when every connection that it makes is given this answer and then closed.
fn dial_error(dialer: &Worker, answer: &[u8]) -> Error {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let endpoint = dialer.dial(&server.local_addr().unwrap().to_string(), &[]).unwrap();
    let (send, mut sockets) = (endpoint.send(1, "queued"), Vec::new());
    step_until(&[dialer], || {
        if let Ok((mut socket, _)) = server.accept() {
            read_first_frame(dialer, &mut socket);
            socket.write_all(answer).unwrap();
            socket.shutdown(Shutdown::Write).unwrap();
            sockets.push(socket);
        }
        send.is_done()
    });
    endpoint.abort();
    let error = send.wait().unwrap_err().error;
    assert!(matches!(error, Error::Unreachable(_)), "{error:?}");
    error
}

#[test]
fn a_hello_from_a_future_version_is_answered_with_both_versions() {
    let server = worker(TCP);
    let listener = server.listen("127.0.0.1:0").unwrap();
    let (hello, present) = with_future_version(&record_hello(), WIRE_VERSION);
    let answer = read_to_end(&server, &mut play(&listener, &hello));
    assert!(listener.try_next().is_none());
    assert_says(dial_error(&worker(TCP), &answer), &["version 77", &present]);
}

#[test]
fn every_truncation_of_a_hello_is_turned_away() {
    let (server, hello) = (worker(TCP), record_hello());
    let listener = server.listen("127.0.0.1:0").unwrap();
    for length in 0..hello.len() {
        let mut socket = play(&listener, &hello[..length]);
        socket.shutdown(Shutdown::Write).unwrap();
        read_to_end(&server, &mut socket);
    }
    for short in shortened(&hello) {
        assert_says(read_to_end(&server, &mut play(&listener, &short)).escape_ascii(), &["damaged", "cut short"]);
    }
    assert!(listener.try_next().is_none());
    record_welcome(&server, &listener);
}

#[test]
fn a_dial_answered_by_a_future_version_fails_naming_both() {
    let server = worker(TCP);
    let welcome = record_welcome(&server, &server.listen("127.0.0.1:0").unwrap());
    for place in [WIRE_VERSION, TRANSPORT_VERSION] {
        let (welcome, present) = with_future_version(&welcome, place);
        assert_says(dial_error(&worker(TCP), &welcome), &["version 77", &present]);
    }
}

#[test]
fn a_dial_answered_by_any_truncation_of_a_welcome_fails() {
    let (server, dialer) = (worker(TCP), worker(TCP));
    let welcome = record_welcome(&server, &server.listen("127.0.0.1:0").unwrap());
    for length in 0..welcome.len() {
        assert_says(dial_error(&dialer, &welcome[..length]), &["127.0.0.1", "closed"]);
    }
    for short in shortened(&welcome) {
        assert_says(dial_error(&dialer, &short), &["damaged", "cut short"]);
    }
}
