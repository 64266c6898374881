//! Connections to a worker's ports that do not come from Laneway.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::FromRawFd;
use std::time::Duration;

use laneway_testing::pair::worker;
use laneway_testing::sandbox::alone;

use crate::handshakes::{GREETING, read_to_end, record_hello};
use crate::rig::*;

/// Where this process listens for tcp connections.
fn own_ports() -> Vec<SocketAddr> {
    let listening = (0..256).filter(|&descriptor| {
        let (mut listens, mut size) = (0, size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the option is an integer, and its size is given.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, (&raw mut listens).cast(), &mut size)
        };
        listens == 1
    });
    // SAFETY: the descriptor is open, and is not closed here.
    let borrow = |descriptor| ManuallyDrop::new(unsafe { TcpListener::from_raw_fd(descriptor) });
    listening.filter_map(|descriptor| borrow(descriptor).local_addr().ok()).collect()
}

#[test]
fn strangers_are_dropped_and_disturb_nobody() {
    alone(|| {
        take_warnings();
        let (inherited, hello) = (own_ports(), record_hello());
        let ours = worker(&[("transports", "tcp"), ("handshake_timeout", "500ms")]);
        let (peer, endpoint) = connected_peer(&ours, TCP, |worker, _, _| (0..2).for_each(|_| echo(worker)));
        let listener = ours.listen("127.0.0.1:0").unwrap();
        let ports: Vec<_> = own_ports().into_iter().filter(|it| !inherited.contains(it)).collect();
        assert!(ports.len() >= 2 && ports.iter().all(|port| port.ip().is_loopback()), "{ports:?}");

        let mut random = fastrand::Rng::with_seed(1);
        let mut noise = |length| (0..length).map(|_| random.u8(..)).collect::<Vec<_>>();
        let mut speeches = vec![Vec::new(), b"GET / HTTP/1.1\r\n\r\n".to_vec(), noise(3), noise(5000)];
        speeches.push([&hello[..GREETING], &[0; 4096]].concat());
        // Each begins as a hello does, for a little longer than the last.
        speeches.extend((GREETING..GREETING + 32).map(|length| [&hello[..length], &noise(2000)].concat()));
        let mut strangers = Vec::new();
        for (port, speech) in ports.iter().flat_map(|port| speeches.iter().map(move |speech| (port, speech))) {
            let mut stranger = TcpStream::connect(port).unwrap();
            stranger.write_all(speech).unwrap();
            strangers.push(stranger);
            ours.progress();
        }
        try_out(&ours, endpoint);
        strangers.iter_mut().for_each(|stranger| drop(read_to_end(&ours, stranger)));
        serve_for(&ours, Duration::from_millis(10));
        assert!(listener.try_next().is_none());
        try_out(&ours, endpoint);
        peer.join();
        let logged = take_warnings();
        assert!(logged.len() <= 3, "{logged:#?}");
    });
}

#[test]
fn a_hello_without_the_secret_is_turned_away() {
    alone(|| {
        let (inherited, hello) = (own_ports(), record_hello());
        let ours = worker(TCP);
        let port = own_ports().into_iter().find(|it| !inherited.contains(it)).unwrap();
        let mut stranger = TcpStream::connect(port).unwrap();
        stranger.write_all(&hello).unwrap();
        assert_says(read_to_end(&ours, &mut stranger).escape_ascii(), &["another worker answers there"]);
    });
}
