//! Sleeping on the descriptor and in `wait`.

use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use laneway::{Request, Worker};
use laneway_testing::pair::{DEADLINE, worker};

use crate::rig::*;

fn is_readable_within(worker: &Worker, limit: Duration) -> bool {
    let mut watched = libc::pollfd { fd: worker.descriptor().unwrap().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry, and told so.
    unsafe { libc::poll(&mut watched, 1, limit.as_millis() as i32) == 1 }
}

/// Sleeps at every chance until a request ends, with no deadline in the worker that could hide a lost wake-up.
fn sleep_through(worker: &Worker, request: Request<Vec<u8>>) -> Vec<u8> {
    while !request.is_done() {
        if !worker.progress() && worker.arm().unwrap() {
            assert!(is_readable_within(worker, DEADLINE), "a wake-up was lost");
        }
    }
    request.wait().unwrap().buffer
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Two threads, from their first contact, pass a message to and fro with pauses round the time that `wait` spins.
fn ping_pong(way: Changes, rounds: u64, finish: fn(&Worker, Request<Vec<u8>>) -> Vec<u8>) {
    let (a, b) = strangers(way);
    let play = move |worker: Worker, peer, serves: bool| {
        let (out, mut random) = (worker.connect(&peer).unwrap(), fastrand::Rng::with_seed(serves.into()));
        for round in 0..2 * rounds {
            let ball = vec![round as u8; [8, 8, 2000, 8, 300_000, 8, 8][round as usize % 7]];
            if (round % 2 == 0) == serves {
                if random.u8(..4) == 0 {
                    thread::sleep(Duration::from_micros(random.u64(..600)));
                }
                finish(&worker, out.send(round, ball));
            } else {
                assert_same(&finish(&worker, out.receive(round, vec![0; ball.len()])), &ball);
            }
        }
    };
    let addresses = (a.address(), b.address());
    let other = thread::spawn(move || play(b, addresses.0, false));
    in_time(move || play(a, addresses.1, true));
    in_time(|| other.join().unwrap());
}

#[test]
fn no_wake_up_is_lost_on_the_descriptor() {
    for way in [&[], MM_TWO_COPIES, TCP, MM_AND_TCP] {
        ping_pong(way, 1000, sleep_through);
    }
}

#[test]
fn no_wake_up_is_lost_in_a_wait() {
    for way in [&[], TCP] {
        ping_pong(way, 1000, |_, request| request.wait().unwrap().buffer);
    }
}

#[test]
fn a_message_to_itself_or_a_deadline_keeps_a_worker_from_sleeping_through_it() {
    let worker = worker(&[]);
    let myself = worker.connect(&worker.address()).unwrap();
    for length in [8, LARGE] {
        myself.send(1, vec![1; length]).detach();
        assert_same(&sleep_through(&worker, worker.receive(1, vec![0; length])), &vec![1; length]);
    }
    let late = worker.receive(2, ()).timeout(Duration::from_millis(20));
    while !late.is_done() {
        assert!(worker.progress() || !worker.arm().unwrap() || is_readable_within(&worker, DEADLINE));
    }
}

#[test]
fn an_idle_worker_uses_under_a_hundredth_of_a_core() {
    let pair = Pair::new(&[]);
    let by_tcp = worker(TCP);
    assert_carries([&pair.sender, &by_tcp], pair.sender.connect(&by_tcp.address()).unwrap());
    pair.assert_works();
    let (start, used_before) = (Instant::now(), cpu_time());
    while let Some(left) = Duration::from_secs(2).checked_sub(start.elapsed()) {
        pair.sender.wait(Some(left));
    }
    let used = cpu_time() - used_before;
    assert!(used < start.elapsed() / 100, "it used {used:?}");
}

#[test]
fn a_sender_blocked_on_a_full_lane_sleeps_until_there_is_room() {
    for way in TRANSPORTS {
        // With no cap to run into, it is the lane that fills.
        let settings = [way, &[("unexpected_limit", "inf"), ("rendezvous_threshold", "inf")]].concat();
        let [(sender, out), (receiver, _)] = Pair::new(&settings).split();
        let payload: std::sync::Arc<[u8]> = vec![1; 30_000].into();
        (0..1000).for_each(|_| sender.endpoint(out).send(1, payload.clone()).detach());
        let last = sender.endpoint(out).send(2, vec![1; 8]);
        while sender.wait(Some(Duration::from_millis(50))) {}
        let (start, used_before) = (Instant::now(), cpu_time());
        while let Some(left) = Duration::from_millis(500).checked_sub(start.elapsed()) {
            sender.wait(Some(left));
        }
        let used = cpu_time() - used_before;
        assert!(!last.is_done() && used < start.elapsed() / 20, "it used {used:?}");
        let _served = Served::new(receiver);
        sleep_through(&sender, last);
    }
}
