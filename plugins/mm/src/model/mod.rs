//! The ring, the reply line, the doorbell and sleeping under loom, on two whole ports. Only the atomics are swapped.
//!
//! A model neither polls thoroughly nor arms twice, since what those do depends on the time. It tries every order
//! with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.

pub mod atomic;

use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Logger, Plugin, Port};
use laneway_plugin_api::{Armed, Head, Level, Posted, Value};
use loom::cell::UnsafeCell;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::atomic::under_loom;
use crate::doorbell::Doorbell;

/// The length of a frame that takes up a seventh of the large ring.
const LONG: usize = (32 << 10) - 24;

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + 'static) -> loom::thread::JoinHandle<T> {
    struct OnOneThread<F>(F);
    // SAFETY: loom's threads are coroutines of one real thread.
    unsafe impl<F> Send for OnOneThread<F> {}
    let work = OnOneThread(work);
    loom::thread::Builder::new().stack_size(1 << 16).spawn(move || ({ work }.0)()).unwrap()
}

fn check(model: fn()) {
    // A model takes over every mapping in the process.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || spawn(model).join().unwrap());
}

/// Runs two sides at once, each with its port.
fn race<A: Send + 'static, B: Send + 'static>(
    [mut one, mut other]: [Port; 2],
    first: impl FnOnce(&mut Port) -> A + 'static,
    second: impl FnOnce(&mut Port) -> B,
) -> ((A, Port), (B, Port)) {
    under_loom(|| {
        let thread = spawn(move || (first(&mut one), one));
        let result = second(&mut other);
        (thread.join().unwrap(), (result, other))
    })
}

/// A sender, and a receiver that holds the reply line. Both are awake, and have long since stopped watching their link.
fn pair() -> [Port; 2] {
    struct Silent;
    impl Logger for Silent {
        fn log(_: Level, _: &str) {}
    }

    // SAFETY: this crate's plugin keeps the ABI.
    let plugin = unsafe { Plugin::link(crate::entry) }.unwrap();
    let domain = plugin.discover::<Silent>(&[Value::default(), Value::default()]).unwrap().remove(0).domain.unwrap();
    let [mut sender, receiver] = [(); 2].map(|()| domain.open_port().unwrap());
    sender.connect(receiver.address()).unwrap();
    let (mut ports, start) = ([sender, receiver], Instant::now());
    loop {
        ports.iter_mut().for_each(|port| drop(frames(port, true)));
        if ports.iter_mut().all(rests) && !ports.iter().any(is_woken) {
            ports.iter_mut().for_each(|port| drop(frames(port, true)));
            return ports;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "the ports never come to rest");
        std::thread::sleep(Duration::from_micros(300));
    }
}

/// Arms a port, and tells whether it has nothing to look at for a long time.
fn rests(port: &mut Port) -> bool {
    matches!(port.arm(), Ok(Armed::Asleep(limit)) if limit.is_none_or(|limit| limit > Duration::from_secs(1)))
}

/// Has a port poll its link directly, as any call on a transfer does.
fn watch(port: &mut Port) {
    port.recall(0, 0);
}

/// The number of each frame that one poll reports.
fn frames(port: &mut Port, thorough: bool) -> Vec<u64> {
    let mut events = [Event::NONE; 8];
    let count = port.poll(&mut events, thorough).unwrap();
    events[..count].iter().filter(|event| event.kind == Event::FRAME).map(|event| event.head.0).collect()
}

fn send(port: &mut Port, number: u64) {
    assert_eq!(port.send(0, Head(number, 0), &[], false), Posted::Done);
}

/// Sends a long frame if there is room, once `fill` has written it.
fn send_long(port: &mut Port, number: u64, fill: impl FnOnce()) -> bool {
    let Some(room) = port.reserve(0, LONG).unwrap() else { return false };
    fill();
    // SAFETY: the room was just reserved, and whatever it holds will do.
    room.length == LONG && unsafe { port.commit(0, Head(number, 0), LONG, false) } == Ok(Posted::Done)
}

fn is_woken(port: &Port) -> bool {
    poll(&mut [PollFd::new(&port.descriptor().unwrap(), PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Stands for a ring's bytes, so that loom sees who touches each frame's room.
fn rooms() -> Rc<[UnsafeCell<u64>; 7]> {
    Rc::new(std::array::from_fn(|at| UnsafeCell::new(at as u64)))
}

fn write(rooms: &[UnsafeCell<u64>], number: u64) {
    // SAFETY: loom reports any access that races with this one.
    rooms[number as usize % rooms.len()].with_mut(|room| unsafe { *room = number });
}

/// Polls a few times, reads each frame while it is on loan, and returns their numbers.
fn read(rooms: &[UnsafeCell<u64>], port: &mut Port, polls: usize) -> Vec<u64> {
    // SAFETY: as above.
    let check = |&number: &u64| assert_eq!(rooms[number as usize % rooms.len()].with(|room| unsafe { *room }), number);
    (0..polls).flat_map(|_| frames(port, false)).inspect(check).collect()
}

fn drain(port: &mut Port) -> Vec<u64> {
    (0..10).flat_map(|_| frames(port, true)).collect()
}

#[test]
fn frames_arrive_whole_and_in_order_across_a_move_to_the_large_ring() {
    check(|| {
        let ([sender, mut receiver], rooms) = (pair(), rooms());
        watch(&mut receiver);
        let theirs = rooms.clone();
        let sends = move |port: &mut Port| {
            for number in 0..2 {
                write(&*theirs, number);
                send(port, number);
            }
            assert!(send_long(port, 2, || write(&*theirs, 2)));
        };
        let (_sender, (early, mut receiver)) = race([sender, receiver], sends, |port| read(&*rooms, port, 2));
        assert_eq!([early, drain(&mut receiver)].concat(), [0, 1, 2]);
    });
}

#[test]
fn the_reply_line_keeps_its_place_among_the_frames_of_the_ring() {
    check(|| {
        let ([mut receiver, sender], rooms) = (pair(), rooms());
        watch(&mut receiver);
        let theirs = rooms.clone();
        let sends = move |port: &mut Port| {
            write(&*theirs, 0);
            port.reserve(0, 0).unwrap().unwrap();
            // SAFETY: the room was just reserved.
            assert_eq!(unsafe { port.commit(0, Head(0, 0), 0, false) }, Ok(Posted::Done));
            for number in 1..3 {
                write(&*theirs, number);
                send(port, number);
            }
        };
        let (_sender, (early, mut receiver)) = race([sender, receiver], sends, |port| read(&*rooms, port, 1));
        assert_eq!([early, drain(&mut receiver)].concat(), [0, 1, 2]);
    });
}

#[test]
fn the_reply_line_goes_there_and_back() {
    check(|| {
        let ([mut server, mut client], rooms) = (pair(), rooms());
        [&mut server, &mut client].into_iter().for_each(watch);
        let theirs = rooms.clone();
        let asks = move |port: &mut Port| {
            write(&*theirs, 0);
            send(port, 0);
            read(&*theirs, port, 1)
        };
        // The answer takes the question's room.
        let answers = |port: &mut Port| {
            let answers: Vec<_> = read(&*rooms, port, 1).iter().map(|question| question + 7).collect();
            for &answer in &answers {
                write(&*rooms, answer);
                send(port, answer);
            }
            answers
        };
        let ((early, mut client), (answers, _server)) = race([client, server], asks, answers);
        assert_eq!([early, drain(&mut client)].concat(), answers);
    });
}

/// A pair whose ring is full with frames 0 to 5, of which the receiver has been lent the first two.
fn full_pair() -> [Port; 2] {
    let [mut sender, mut receiver] = pair();
    assert_eq!((0..).find(|&number| !send_long(&mut sender, number, || ())), Some(6));
    assert_eq!(frames(&mut receiver, false), [0, 1]);
    [sender, receiver]
}

#[test]
fn room_is_written_again_only_once_its_frame_is_back() {
    check(|| {
        let (ports, rooms) = (full_pair(), rooms());
        let theirs = rooms.clone();
        let sends = move |port: &mut Port| (6..8).find(|&number| !send_long(port, number, || write(&*theirs, number)));
        let reads = |port: &mut Port| {
            // SAFETY: as above.
            assert_eq!(rooms[0].with(|room| unsafe { *room }), 0);
            read(&*rooms, port, 1)
        };
        let ((refused, _sender), (early, mut receiver)) = race(ports, sends, reads);
        assert_eq!([early, drain(&mut receiver)].concat(), Vec::from_iter(2..refused.unwrap_or(8)));
    });
}

#[test]
fn a_writer_that_sleeps_for_room_is_woken_when_there_is_some() {
    check(|| {
        let ((armed, sender), _receiver) = race(full_pair(), |port| port.arm().unwrap(), |port| frames(port, false));
        assert!(armed == Armed::Busy || is_woken(&sender));
    });
}

#[test]
fn a_frame_on_an_unwatched_link_rings_the_doorbell_and_wakes_the_reader() {
    check(|| {
        let sleeps = |port: &mut Port| frames(port, false).is_empty() && matches!(port.arm(), Ok(Armed::Asleep(_)));
        let (_sender, (is_asleep, receiver)) = race(pair(), |port| send(port, 0), sleeps);
        assert!(!is_asleep || is_woken(&receiver));
    });
}

#[test]
fn a_frame_that_crosses_with_falling_asleep_is_found_by_the_deadline() {
    check(|| {
        let [sender, mut receiver] = pair();
        watch(&mut receiver);
        let (_sender, (armed, mut receiver)) =
            race([sender, receiver], |port| send(port, 0), |port| port.arm().unwrap());
        if let (Armed::Asleep(limit), false) = (armed, is_woken(&receiver)) {
            std::thread::sleep(limit.expect("it would sleep for ever"));
        }
        assert_eq!(frames(&mut receiver, true), [0]);
    });
}

#[test]
fn no_ring_of_the_doorbell_is_lost_among_others() {
    check(|| {
        let doorbell = Rc::new(Doorbell::create().unwrap().0);
        let (early, is_asleep, wakes) = under_loom(|| {
            let ringers =
                [0, 1].map(|link| (link, doorbell.clone())).map(|(link, doorbell)| spawn(move || doorbell.ring(link)));
            let early: Vec<_> = doorbell.take().collect();
            (early, doorbell.fall_asleep(), ringers.map(|ringer| ringer.join().unwrap()))
        });
        assert!(early.len() == 2 || !is_asleep || wakes.contains(&true));
        let mut rung: Vec<_> = doorbell.take().chain(early).collect();
        rung.sort_unstable();
        assert_eq!(rung, [0, 1]);
    });
}
