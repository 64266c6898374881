//! A listener's shared key, and floods of strangers.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use laneway::{Error, Listener, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{step_until, worker};
use laneway_testing::sandbox::{Child, alone};

use crate::handshakes::{read_to_end, record_hello};
use crate::rig::*;

const KEY: &str = "correct horse battery staple";

fn holder(key: &str) -> Worker {
    worker(&[("transports", "tcp"), ("shared_key", key)])
}

/// Dials through a relay until the listener has the request, and returns what went to the listener and what came back.
fn overhear(client: &Worker, server: &Worker, listener: &Listener) -> [Vec<u8>; 2] {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = client.dial(&relay.local_addr().unwrap().to_string(), b"private").unwrap();
    let sockets = [relay.accept().unwrap().0, TcpStream::connect(listener.address()).unwrap()];
    let mut heard = [Vec::new(), Vec::new()];
    step_until(&[client, server], || {
        for (from, heard) in heard.iter_mut().enumerate() {
            let before = heard.len();
            sockets[from].set_nonblocking(true).unwrap();
            assert_eq!((&sockets[from]).read_to_end(heard).unwrap_err().kind(), ErrorKind::WouldBlock);
            (&sockets[1 - from]).write_all(&heard[before..]).unwrap();
        }
        listener.try_next().inspect(|incoming| assert_eq!(incoming.private_data(), b"private")).is_some()
    });
    endpoint.abort();
    heard
}

#[test]
fn a_listener_with_a_key_admits_only_its_holders() {
    let server = holder(KEY);
    let listener = server.listen("127.0.0.1:0").unwrap();
    let address = listener.address().to_string();
    for (client, advice) in
        [(worker(TCP), "give this side the setting `shared_key`"), (holder("another, longer key"), "differs")]
    {
        let refused = finish!([&client, &server], client.dial(&address, &[]).unwrap().connected());
        assert!(
            matches!(&refused.as_ref().unwrap_err().error, Error::Unreachable(text) if text.contains(advice)),
            "{refused:?}"
        );
        assert!(listener.try_next().is_none());
    }
    let client = holder(KEY);
    let send = client.dial(&address, &[]).unwrap().send(1, "admitted");
    finish!([&client, &server], listener.ready()).unwrap();
    let receive = listener.try_next().unwrap().accept(&[]).unwrap().receive(1, vec![0; 8]);
    assert_eq!(finish!([&client, &server], receive).unwrap().buffer, b"admitted");
    finish!([&client, &server], send).unwrap();
}

#[test]
fn a_dialler_with_a_key_tells_nothing_to_a_listener_that_cannot_prove_it() {
    let (client, keyless) = (holder(KEY), worker(TCP));
    let listener = keyless.listen("127.0.0.1:0").unwrap();
    let refused = finish!([&client, &keyless], client.dial(&listener.address().to_string(), &[]).unwrap().connected());
    assert_says(refused.unwrap_err().error, &["the listener has no `shared_key`"]);
    assert!(listener.try_next().is_none());

    // An impostor plays back all that a true listener once said.
    let server = holder(KEY);
    let [_, recording] = overhear(&client, &server, &server.listen("127.0.0.1:0").unwrap());
    let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
    let connected = client.dial(&impostor.local_addr().unwrap().to_string(), b"private").unwrap().connected();
    let mut socket = impostor.accept().unwrap().0;
    socket.write_all(&recording).unwrap();
    let heard = read_to_end(&client, &mut socket);
    assert_says(finish!([&client], connected).unwrap_err().error, &["differs"]);
    let secret = &client.address().to_bytes()[14..22];
    assert!(!heard.windows(7).any(|it| it == b"private" || it == &secret[..7]));
}

#[test]
fn the_key_never_crosses_the_wire_and_a_recording_opens_nothing() {
    let (client, server) = (holder(KEY), holder(KEY));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let heard = overhear(&client, &server, &listener);
    assert!(heard.iter().all(|bytes| !bytes.windows(8).any(|it| KEY.as_bytes().windows(8).any(|part| part == it))));

    let mut replay = TcpStream::connect(listener.address()).unwrap();
    replay.write_all(&heard[0]).unwrap();
    assert_says(read_to_end(&server, &mut replay).escape_ascii(), &["differs"]);
    assert!(listener.try_next().is_none());
}

#[test]
fn a_flood_of_strangers_takes_few_descriptors_and_keeps_no_peer_out() {
    const DESCRIPTORS: u64 = 200;
    alone(|| {
        let hello = record_hello();
        let mut flooder = Child::fork(|line| {
            let address = String::from_utf8(line.hear()).unwrap();
            // Silent, stopped in mid-hello, and stopped at the challenge.
            let speeches = [&[][..], &hello[..hello.len() - 1], &hello];
            let knock = |speech: &&[u8]| {
                let mut stranger = TcpStream::connect(&address).unwrap();
                stranger.write_all(speech).unwrap();
                stranger
            };
            let _strangers: Vec<_> = speeches.iter().cycle().take(3 * DESCRIPTORS as usize).map(knock).collect();
            line.say(b"flooded");
            line.hear();
        });
        with_limit(libc::RLIMIT_NOFILE, DESCRIPTORS, || {
            let (client, server) =
                (holder(KEY), worker(&[("transports", "tcp"), ("shared_key", KEY), ("handshake_timeout", "1h")]));
            let listener = server.listen("127.0.0.1:0").unwrap();
            let before = open_descriptors();
            flooder.line.say(listener.address().to_string().as_bytes());
            serve_and_hear(&server, &mut flooder.line);

            let endpoint = client.dial(&listener.address().to_string(), &[]).unwrap();
            finish!([&client, &server], listener.ready()).unwrap();
            listener.try_next().unwrap().accept(&[]).unwrap();
            finish!([&client, &server], endpoint.connected()).unwrap();
            let taken = (open_descriptors() - before) as u64;
            assert!(taken <= DESCRIPTORS / 4 + 4, "{taken} descriptors are taken");
        });
    });
}
