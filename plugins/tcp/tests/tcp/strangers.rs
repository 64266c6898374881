//! Plain sockets that send what a port never would.

use std::io::Write;

use laneway_plugin_api::{Code, Head, Level};
use laneway_sandbox::alone;

use crate::support::{LOG, Side, assert_says, deliver, noise, pair};

const GREETING: &[u8] = b"LWtcp\x01\0\0";

fn header(data: u64, body: u64) -> Vec<u8> {
    [3, 4, body << 17 | data].map(u64::to_le_bytes).concat()
}

#[test]
fn nonsense_ends_only_its_own_link_and_is_named() {
    let (mut a, ab, mut b, _) = pair();
    let listener = b.listen();
    let cases = [
        (b"GET / HTTP/1.1\r\n".to_vec(), "not Laneway"),
        (b"LWtcp\x07\0\0".to_vec(), "version 7 of the tcp transport and this side version 1"),
        ([GREETING, &header(65_537, 0)].concat(), "65537 bytes"),
        ([GREETING, &header(257, 1)].concat(), "257 bytes"),
    ];
    for (bytes, words) in cases {
        let (mut stream, link) = b.meet_stranger(listener);
        stream.write_all(&bytes).unwrap();
        b.sleep_until(|b| !b.down.is_empty());
        let (down, why) = b.down.pop().unwrap();
        assert_eq!((down, why.code()), (link, Code::Invalid));
        assert_says(&why, words);
        deliver(&mut a, ab, &mut b);
    }
}

#[test]
fn random_bytes_after_a_greeting_end_in_one_link_down() {
    let mut side = Side::new();
    let listener = side.listen();
    for seed in 0..200 {
        let (mut stream, _) = side.meet_stranger(listener);
        stream.write_all(&[GREETING, &header(seed, seed % 3), &noise(seed, 2000)].concat()).unwrap();
        drop(stream);
        side.sleep_until(|side| side.down.len() > seed as usize);
    }
    assert_eq!(side.down.len(), 200);
}

#[test]
fn a_frame_may_arrive_a_byte_at_a_time() {
    let mut side = Side::new();
    let listener = side.listen();
    let (mut stream, _) = side.meet_stranger(listener);
    stream.set_nodelay(true).unwrap();
    for byte in [GREETING, &header(5, 0), b"drips"].concat() {
        assert!(side.frames.is_empty());
        stream.write_all(&[byte]).unwrap();
        side.poll();
    }
    side.sleep_until(|side| !side.frames.is_empty());
    assert_eq!((side.frames[0].head, &side.frames[0].data[..]), (Head(3, 4), &b"drips"[..]));
}

#[test]
fn a_client_of_ucx_is_logged_with_its_address_and_a_crowd_only_once() {
    // A request of UCX's connection manager is its length, a status and padding. Its tcp transport sends a magic number.
    alone(|| {
        for first in [[57u64.to_le_bytes(), [0; 8]].concat(), 0xcafe_babe_1234_5678_u64.to_le_bytes().into()] {
            let mut side = Side::new();
            let listener = side.listen();
            LOG.take();
            let mut addresses = Vec::new();
            for before in 0..20 {
                let (mut stream, _) = side.meet_stranger(listener);
                stream.write_all(&first).unwrap();
                side.sleep_until(|side| side.down.len() > before);
                addresses.push(stream.local_addr().unwrap().to_string());
            }
            let log = LOG.take();
            let words = [&addresses[0], &listener.to_string(), "UCX", "`laneway run`"];
            assert!(matches!(&log[..], [(Level::WARN, only)] if words.iter().all(|it| only.contains(it))), "{log:?}");
        }
    });
}
