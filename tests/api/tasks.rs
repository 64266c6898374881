//! Awaiting requests.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use laneway::{Error, Worker};
use laneway_testing::pair::{pattern, worker};
use tokio::io::{Interest, unix::AsyncFd};

use crate::rig::*;

/// Runs a task with no timer of its own, whose expiry would poll it and hide a lost wake-up.
fn run(task: impl AsyncFnOnce() + Send + 'static) {
    in_time(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(task()));
}

async fn drive(worker: &Worker) -> Error {
    // SAFETY: the descriptor stays open for as long as the worker, which outlives this borrow of it.
    let descriptor =
        unsafe { AsyncFd::register_with_interest(worker.descriptor().unwrap(), Interest::READABLE) }.unwrap();
    worker.drive(async || descriptor.readable().await.map(|mut ready| ready.clear_ready())).await
}

async fn echo(pair: &Pair) {
    for (tag, length) in (0..).zip([8, 40_000, 0, LARGE].repeat(10)) {
        let (sent, received) =
            tokio::join!(pair.out().send(tag, pattern(tag, length)), pair.back().receive(tag, vec![0; length]));
        assert_eq!(sent.unwrap().length, length);
        assert_same(&bytes(received), &pattern(tag, length));
    }
}

#[test]
fn awaited_requests_make_progress_with_no_driver() {
    run(async || {
        let pair = Pair::new(SELF);
        echo(&pair).await;
        assert_eq!(error(pair.back().receive(1, ()).timeout(Duration::from_millis(2)).await), Error::TimedOut);
    });
}

#[test]
fn drivers_carry_awaited_requests() {
    run(async || {
        for pair in pairs(BETWEEN_TWO) {
            tokio::select! {
                why = drive(&pair.sender) => panic!("{why}"),
                why = drive(pair.receiver()) => panic!("{why}"),
                () = echo(&pair) => {}
            }
        }
    });
}

#[test]
fn with_a_driver_a_waiting_task_is_not_polled_and_without_one_it_goes_on_alone() {
    run(async || {
        let worker = worker(&[]);
        let (mut receive, polls) = (pin!(worker.receive(1, vec![0; 4])), Cell::new(0));
        let mut counted = pin!(std::future::poll_fn(|context| {
            polls.set(polls.get() + 1);
            receive.as_mut().poll(context)
        }));
        tokio::select! {
            biased;
            why = drive(&worker) => panic!("{why}"),
            _ = &mut counted => panic!("nothing was sent"),
            () = tokio::time::sleep(Duration::from_millis(100)) => {}
        }
        assert!(polls.get() < 50, "it was polled {} times", polls.get());
        worker.connect(&worker.address()).unwrap().send(1, "late").detach();
        assert_eq!(bytes(counted.await), b"late");
    });
}

#[test]
fn a_sleeping_driver_wakes_for_what_another_task_posts() {
    run(async || {
        let [(client, out), (server, _)] = Pair::new(TCP).split();
        server.set_handler(1, |_, message| message.source().send(2, ()).detach());
        let _served = Served::new(server);
        let calls = async {
            for burst in [1, 50, 50, 1] {
                tokio::time::sleep(Duration::from_millis(5)).await;
                (0..burst).for_each(|_| client.endpoint(out).send_active(1, &[], ()).detach());
                for _ in 0..burst {
                    client.receive(2, ()).await.unwrap();
                }
            }
            assert_eq!(error(client.receive(2, ()).timeout(Duration::from_millis(5)).await), Error::TimedOut);
        };
        tokio::select! {
            biased;
            why = drive(&client) => panic!("{why}"),
            () = calls => {}
        }
    });
}

#[test]
fn a_handles_requests_can_be_awaited_on_another_thread() {
    run(async || {
        let [(sender, out), (receiver, _)] = Pair::new(MM).split();
        let (sender, receiver) = (Served::new(sender), Served::new(receiver));
        let send = tokio::spawn(sender.handle.send(out, 1, pattern(1, LARGE)));
        assert_same(&bytes(receiver.handle.receive(1, vec![0; LARGE]).await), &pattern(1, LARGE));
        send.await.unwrap().unwrap();
    });
}

#[test]
fn a_driver_that_stops_leaves_no_other_asleep_to_what_is_posted_later() {
    run(async || {
        let worker = worker(&[]);
        // Two registrations of one descriptor would clash.
        let twin = worker.descriptor().unwrap().try_clone_to_owned().unwrap();
        // SAFETY: it owns the descriptor.
        let twin = unsafe { AsyncFd::register_with_interest(twin, Interest::READABLE) }.unwrap();
        let task = async {
            tokio::select! {
                why = worker.drive(async || twin.readable().await.map(|mut ready| ready.clear_ready())) => panic!("{why}"),
                () = tokio::time::sleep(Duration::from_millis(20)) => {}
            }
            worker.receive(1, ()).timeout(Duration::from_millis(1)).await
        };
        tokio::select! {
            why = drive(&worker) => panic!("{why}"),
            outcome = task => assert_eq!(error(outcome), Error::TimedOut),
        }
    });
}
