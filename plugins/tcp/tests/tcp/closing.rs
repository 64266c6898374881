//! How links end, and when they must not.

use std::time::{Duration, Instant};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::{Code, Head, Posted};

use crate::support::{PATIENCE, Settings, Side, assert_says, drive, join, pair};

#[test]
fn a_graceful_close_with_unread_input_delivers_everything() {
    let (mut a, ab, mut b, ba) = pair();
    let taken = a.fill(ab);
    while b.port.send(ba, Head(0, 0), &[1; 60_000], false) == Posted::Done {}
    a.port.close(ab, true);
    (0..1000).for_each(|_| a.poll());
    assert!(a.down.is_empty());

    drive(&mut a, &mut b, |a, b| {
        b.port.send(ba, Head(0, 0), b"more input", false);
        !a.down.is_empty()
    });
    assert!(a.frames.is_empty());
    drop(a);
    b.sleep_until(|b| !b.down.is_empty());
    assert!(b.frames.iter().map(|frame| frame.head.0).eq(0..taken));
}

#[test]
fn after_a_flush_nothing_depends_on_the_sender() {
    let (mut a, ab, mut b, ba) = pair();
    let taken = a.fill(ab);
    assert_eq!(a.port.flush(ab, 7).unwrap(), Posted::Pending);
    (0..1000).for_each(|_| a.poll());
    assert!(a.completed.is_empty());

    drive(&mut a, &mut b, |a, _| a.completed == [7]);
    assert_eq!(a.port.flush(ab, 8).unwrap(), Posted::Done);
    b.port.send(ba, Head(0, 0), b"never read", false);
    drop(a);
    b.sleep_until(|b| !b.down.is_empty());
    assert!(b.frames.iter().map(|frame| frame.head.0).eq(0..taken));
}

#[test]
fn a_flush_wakes_a_sleeper_though_the_peer_never_polls() {
    let (mut a, ab, _b, _) = pair();
    for token in 0..30 {
        a.port.send(ab, Head(0, 0), b"word", false);
        if a.port.flush(ab, token).unwrap() == Posted::Pending {
            a.sleep_until(|a| a.completed.last() == Some(&token));
        }
    }
}

#[test]
fn a_graceful_close_needs_no_poll_of_the_peer() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let link = a.port.connect(b.port.address()).unwrap();
    a.sleep_until(|a| !a.up.is_empty());
    (0..100).for_each(|_| assert_ne!(a.port.send(link, Head(0, 0), b"word", true), Posted::Busy));
    a.port.close(link, true);
    a.sleep_until(|a| !a.down.is_empty());
    drop(a);
    b.sleep_until(|b| !b.down.is_empty());
    assert_eq!(b.frames.len(), 100);
}

#[test]
fn both_sides_can_close_with_full_buffers_and_a_forced_close_cuts_a_graceful_one_short() {
    let (mut a, ab, mut b, ba) = pair();
    while a.port.send(ab, Head(0, 0), &[1; 60_000], false) != Posted::Busy {}
    while b.port.send(ba, Head(0, 0), &[1; 60_000], false) != Posted::Busy {}
    a.port.close(ab, true);
    b.port.close(ba, true);
    drive(&mut a, &mut b, |a, b| a.down.len() == 1 && b.down.len() == 1);

    let (ab, _) = join(&mut a, &mut b);
    a.fill(ab);
    a.port.close(ab, true);
    a.poll();
    a.port.close(ab, false);
    a.poll();
    assert_eq!(a.down.len(), 2);
    assert_eq!(a.port.reserve(ab, 8).unwrap_err().code(), Code::LinkDown);
}

#[test]
fn frames_come_before_the_end_even_if_a_write_fails_first() {
    let (mut a, ab, mut b, ba) = pair();
    (0..100).for_each(|_| assert_eq!(a.port.send(ab, Head(0, 0), b"last words", false), Posted::Done));
    a.port.close(ab, true);
    a.sleep_until(|a| !a.down.is_empty());
    drop(a);
    let deadline = Instant::now() + PATIENCE;
    while b.port.send(ba, Head(0, 0), b"anyone?", false) != Posted::Busy {
        assert!(Instant::now() < deadline);
    }
    assert_eq!(b.port.reserve(ba, 8).unwrap_err().code(), Code::LinkDown);
    b.sleep_until(|b| !b.down.is_empty());
    assert_eq!(b.frames.len(), 100);
}

#[test]
fn a_frame_stays_readable_after_its_link_is_closed() {
    let (mut a, ab, mut b, ba) = pair();
    let (_, other) = join(&mut a, &mut b);
    a.port.send(ab, Head(0, 0), b"still here", false);
    assert!(b.is_readable_within(PATIENCE));
    let mut events = [Event::NONE; 8];
    assert_eq!(b.port.poll(&mut events, true), Ok(1));
    b.port.close(ba, false);
    b.port.send(other, Head(0, 0), &[0; 1000], false);
    // SAFETY: the port has not been polled since.
    assert_eq!(unsafe { events[0].data.as_slice() }, b"still here");
}

#[test]
fn a_peer_that_does_not_read_is_not_dead() {
    let settings = Settings { keepalive: Duration::from_secs(3), ..Settings::default() };
    let (mut a, mut b) = (Side::open("lo", &settings).unwrap(), Side::open("lo", &settings).unwrap());
    let (ab, ba) = join(&mut a, &mut b);
    while b.port.send(ba, Head(0, 0), &[1; 60_000], false) == Posted::Done {}
    let (taken, began) = (a.fill(ab) as usize, Instant::now());
    let polls = a.sleep_until(|a| !a.down.is_empty() || began.elapsed() > 2 * settings.keepalive);
    assert!(polls < 1000, "a blocked sender woke {polls} times");
    drive(&mut a, &mut b, |_, b| b.frames.len() == taken);
    assert!(a.down.is_empty() && b.down.is_empty());
}

#[test]
fn an_accepted_connect_never_times_out_and_a_refused_one_says_so() {
    let settings = Settings { connect_timeout: Duration::from_millis(20), ..Settings::default() };
    let (mut a, b) = (Side::open("lo", &settings).unwrap(), Side::new());
    let link = a.port.connect(b.port.address()).unwrap();
    assert!(a.is_readable_within(PATIENCE));
    std::thread::sleep(2 * settings.connect_timeout);
    a.poll();
    assert_eq!((&a.up[..], a.down.len()), (&[link][..], 0));

    // The local end of a connection holds a port on which nothing listens.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    a.port.dial(holder.local_addr().unwrap()).unwrap();
    a.sleep_until(|a| !a.down.is_empty());
    assert_eq!(a.down[0].1.code(), Code::Unreachable);
    assert_says(&a.down[0].1, "refused");
}
