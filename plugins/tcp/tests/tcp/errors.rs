//! Errors that the manual pages list, and that a healthy host does not produce.

use std::net::TcpStream;

use laneway_plugin_api::{Armed, Head, Posted};
use laneway_sandbox::forbid;

use crate::support::{PATIENCE, Side, assert_says, drive, pair};

/// Runs `work` on a thread where a system call fails.
fn failing<T: Send>(call: libc::c_long, errno: libc::c_int, work: impl FnOnce() -> T + Send) -> T {
    let confined = || {
        forbid(call, errno);
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

#[test]
fn a_link_outlasts_a_kernel_that_is_short_of_memory_or_interrupted() {
    let (mut a, ab, mut b, _) = pair();
    for errno in [libc::ENOBUFS, libc::ENOMEM, libc::EINTR] {
        assert_eq!(failing(libc::SYS_sendto, errno, || a.port.send(ab, Head(0, 0), b"late", false)), Posted::Pending);
        a.poll();
        assert!(b.is_readable_within(PATIENCE));
        failing(libc::SYS_recvfrom, errno, || b.poll());
        assert!(b.frames.is_empty());
        drive(&mut a, &mut b, |_, b| b.frames.pop_front().is_some_and(|frame| frame.data == b"late"));
    }
    assert!(a.down.is_empty() && b.down.is_empty());
}

#[test]
fn a_read_that_fails_for_now_loses_no_frame_of_a_broken_link() {
    let (mut a, ab, mut b, ba) = pair();
    assert_eq!(a.port.send(ab, Head(0, 0), b"last words", false), Posted::Done);
    assert!(b.is_readable_within(PATIENCE));
    failing(libc::SYS_sendto, libc::ECONNRESET, || b.port.send(ba, Head(0, 0), b"anyone?", false));
    failing(libc::SYS_recvfrom, libc::ENOMEM, || b.poll());
    b.sleep_until(|b| !b.down.is_empty());
    assert_eq!(b.frames.len(), 1);
}

#[test]
fn one_connections_network_error_holds_up_no_other() {
    let mut side = Side::new();
    let _waiting = TcpStream::connect(side.listen()).unwrap();
    for errno in [libc::ENETDOWN, libc::EHOSTUNREACH, libc::EPROTO, libc::ECONNABORTED] {
        assert!(side.is_readable_within(PATIENCE));
        failing(libc::SYS_accept4, errno, || side.poll());
        assert_eq!(side.port.arm().unwrap(), Armed::Asleep(None), "accepting has paused");
    }
    side.poll();
    assert_eq!(side.accepted.len(), 1);
}

#[test]
fn running_out_of_local_ports_names_the_remedy() {
    let mut side = Side::new();
    let address = side.listen();
    let refusal = failing(libc::SYS_connect, libc::EADDRNOTAVAIL, || side.port.dial(address).unwrap_err());
    assert_says(&refusal, "ip_local_port_range");
}
