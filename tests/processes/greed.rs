//! A peer that asks without end. A relay on loopback records one request, and plays it back again and again.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;

use laneway::{AtomicOp, Context, Error};
use laneway_plugin_api::abi::{Bytes, Handle, Status, Table};
use laneway_plugin_api::{Code, LinkId};
use laneway_testing::pair::{settings, step_until, worker};

use crate::rig::*;

/// The tcp plugin, but with no way to a worker's own ports, so that the link through the relay carries everything.
extern "C" fn only_dialling() -> *const Table {
    extern "C" fn connect(_: Handle, _: Bytes, _: *mut LinkId) -> Status {
        Code::Unreachable as Status
    }
    // SAFETY: a plugin's table lives as long as the process.
    static TABLE: LazyLock<Table> =
        LazyLock::new(|| Table { connect: Some(connect), ..unsafe { *laneway_tcp::entry() } });
    &*TABLE
}

/// Passes on what has arrived, and returns it.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).unwrap_err();
    to.write_all(&bytes).unwrap();
    bytes
}

#[test]
fn a_peer_that_goes_on_asking_and_reads_no_answer_is_dropped() {
    // SAFETY: the plugin is built with this very ABI.
    let client = unsafe { Context::with_plugins(settings(TCP), &[only_dialling]) }.unwrap().worker().unwrap();
    let server = worker(TCP);
    let (listener, front) = (server.listen("127.0.0.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let region = open_buffer(&server, vec![0; 8]);
    let remote = client.context().open_remote(&region.key()).unwrap();
    let out = client.dial(&front.local_addr().unwrap().to_string(), &[]).unwrap();
    let (near, mut far) = (front.accept().unwrap().0, TcpStream::connect(listener.address()).unwrap());
    [&near, &far].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());

    let (mut back, mut request) = (None, Vec::new());
    for _ in 0..2 {
        let add = out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64));
        request.clear();
        step_until(&[&client, &server], || {
            request.extend(relay(&near, &far));
            relay(&far, &near);
            back = back.or_else(|| listener.try_next().map(|incoming| incoming.accept(&[]).unwrap()));
            add.is_done()
        });
    }
    let (back, requests, mut written) = (back.unwrap(), request.repeat(1000), 0);
    step_until(&[&server], || {
        written += far.write(&requests[written % requests.len()..]).unwrap_or(0);
        assert!(written < 4_000_000 * request.len(), "the target still takes requests");
        back.error().is_some()
    });
    assert!(matches!(back.error(), Some(Error::PeerLost(_))));
    assert_says(back.error().unwrap(), &["does not read the answers"]);
    out.abort();
}
