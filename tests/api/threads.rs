//! Posting from other threads.

use std::thread;
use std::time::Duration;

use laneway::{Address, Context, Error, Handle, KeptMessage, Pending, Region, RemoteRegion, Selector, Worker};
use laneway_testing::pair::{DEADLINE, worker};

use crate::rig::*;

/// Naming `PROOF` compiles only where one of the two implementations applies, that is, for a type that is not `Sync`.
trait NotSync<Which> {
    const PROOF: () = ();
}

impl<T> NotSync<()> for T {}
impl<T: Sync> NotSync<u8> for T {}

const _: () = {
    const fn moves<T: Send>() {}
    const fn is_shared<T: Send + Sync>() {}
    moves::<(Worker, KeptMessage, Pending<Vec<u8>>)>();
    is_shared::<(Handle, Context, Address, Region, RemoteRegion, Error)>();
    <Worker as NotSync<_>>::PROOF
};

#[test]
fn four_threads_send_through_one_worker_and_each_advances_in_order() {
    const EACH: u64 = 500;
    for way in TRANSPORTS {
        let [(shared, out), (receiver, _)] = Pair::new(way).split();
        let shared = Served::new(shared);
        let senders = [0, 1, 2, 3].map(|sender: u64| {
            let handle = shared.handle.clone();
            thread::spawn(move || {
                for window in 0..EACH / 10 {
                    let sends: Vec<_> =
                        (0..10).map(|at| handle.send(out, sender << 32 | (window * 10 + at), ())).collect();
                    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
                }
            })
        });
        let mut next = [0; 4];
        for _ in 0..4 * EACH {
            let tag = receiver.receive(Selector::ANY, ()).timeout(DEADLINE).wait().unwrap().value;
            assert_eq!(tag as u32, next[(tag >> 32) as usize]);
            next[(tag >> 32) as usize] += 1;
        }
        in_time(|| senders.map(|sender| sender.join().unwrap()));
    }
}

#[test]
fn a_post_wakes_a_worker_that_is_asleep_or_about_to_be() {
    in_time(|| {
        let (served, mut random) = (Served::new(worker(&[])), fastrand::Rng::with_seed(1));
        for turn in 0..2000 {
            thread::sleep(Duration::from_micros(random.u64(..400)));
            assert_eq!(served.handle.run(move |_| turn).wait(), Ok(turn));
        }
    });
}

#[test]
fn a_receive_from_another_thread_is_cancelled_or_dropped() {
    in_time(|| {
        let served = Served::new(worker(&[]));
        let myself = served.handle.run(|worker| worker.connect(&worker.address()).unwrap().id()).wait().unwrap();
        let cancelled = served.handle.receive(1, vec![0; 4]);
        cancelled.cancel();
        assert_eq!(error(cancelled.wait()), Error::Cancelled);
        drop(served.handle.receive(1, vec![0; 4]));
        drop(served.handle.send(myself, 1, "kept"));
        assert_eq!(bytes(served.handle.receive(1, vec![0; 4]).wait()), b"kept");
    });
}

#[test]
fn a_handle_outlives_its_worker() {
    in_time(|| {
        let worker = worker(&[]);
        let (handle, posted) = (worker.handle(), worker.handle().receive(1, vec![7]));
        worker.progress();
        let unseen = handle.receive(1, vec![7]);
        drop(worker);
        for pending in [posted, unseen, handle.receive(1, vec![7])] {
            let failed = pending.wait().unwrap_err();
            assert_eq!((failed.error, failed.buffer), (Error::Closed, vec![7]));
        }
        assert_eq!(handle.run(|_| ()).wait(), Err(Error::Closed));
    });
}

#[test]
fn posts_that_race_the_end_of_the_worker_all_get_an_answer() {
    in_time(|| {
        let context = worker(SELF).context().clone();
        for steps in 0..200 {
            let worker = context.worker().unwrap();
            let handle = worker.handle();
            let poster = thread::spawn(move || (0..50).map(|tag| handle.receive(tag, ())).collect::<Vec<_>>());
            (0..steps).for_each(|_| _ = worker.progress());
            drop(worker);
            poster.join().unwrap().into_iter().for_each(|pending| assert_eq!(error(pending.wait()), Error::Closed));
        }
    });
}

#[test]
fn a_command_may_wait_for_what_the_handler_of_a_waiting_message_causes() {
    let pair = Pair::new(&[]);
    pair.out().send_active(7, &[], "early").detach();
    pair.settle();
    let (worker, (tell, told)) = (pair.receiver(), std::sync::mpsc::channel());
    worker.handle().run(move |worker| {
        tell.send(worker.receive(1, vec![0; 8]).timeout(DEADLINE).wait().map(|done| done.length).ok()).unwrap()
    });
    worker.set_handler(7, |worker, _| worker.connect(&worker.address()).unwrap().send(1, "late").detach());
    worker.progress();
    assert_eq!(told.try_recv(), Ok(Some(4)));
}

#[test]
fn a_receive_from_another_thread_that_is_retracted_is_cancelled() {
    let worker = worker(&[]);
    let (tell, told) = std::sync::mpsc::channel();
    let pending = worker.handle().post(vec![7; 4], move |worker, buffer| {
        let receive = worker.receive(1, buffer);
        tell.send(receive.id()).unwrap();
        receive
    });
    assert!(worker.retract(find(&[&worker], || told.try_recv().ok())));
    find(&[&worker], || pending.is_done().then_some(()));
    let failed = pending.wait().unwrap_err();
    assert_eq!((failed.error, failed.buffer), (Error::Cancelled, vec![7; 4]));
}
