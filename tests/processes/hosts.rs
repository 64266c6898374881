//! Programs that are set up oddly, or whose own code fails within a call.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use laneway::{Address, Error};
use laneway_testing::pair::{DEADLINE, worker};
use laneway_testing::sandbox::{Child, alone, log};

use crate::rig::*;

/// Talks over each transport to a peer that has been through `prepare`.
fn talk_to_a_host(prepare: impl Fn()) {
    for way in [MM, MM_BY_FRAMES, TCP] {
        let mut peer = Child::fork(|line| {
            prepare();
            let worker = worker(way);
            line.say(&worker.address().to_bytes());
            echo(&worker);
        });
        let ours = worker(way);
        try_out(&ours, ours.connect(&Address::from_bytes(&peer.line.hear()).unwrap()).unwrap());
        peer.join();
    }
}

#[test]
fn a_daemon_may_have_closed_its_standard_descriptors() {
    // SAFETY: the child uses none of them.
    alone(|| talk_to_a_host(|| (0..3).for_each(|descriptor| assert_eq!(unsafe { libc::close(descriptor) }, 0))));
}

#[test]
fn a_program_may_block_every_signal_and_keep_its_files_from_everyone() {
    alone(|| {
        // SAFETY: zeros are a valid set, and only the child changes.
        talk_to_a_host(|| unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            assert_eq!(libc::sigprocmask(libc::SIG_BLOCK, &all, std::ptr::null_mut()), 0);
            libc::umask(0o777);
        })
    });
}

#[test]
fn two_peers_may_share_one_core() {
    alone(|| {
        // SAFETY: zeros are a valid set, and only the test's own process changes.
        unsafe {
            let mut cores = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
        }
        talk_to_a_host(|| {});
    });
}

#[test]
fn a_thread_with_a_small_stack_can_use_a_worker() {
    alone(|| {
        for way in [MM, TCP] {
            let (peer, address) = spawn(way, |worker, _| echo(worker));
            let ours = worker(way);
            let small = std::thread::Builder::new().stack_size(128 << 10);
            small.spawn(move || try_out(&ours, ours.connect(&address).unwrap())).unwrap().join().unwrap();
            peer.join();
        }
    });
}

#[test]
fn a_program_may_exit_while_its_threads_are_in_mid_call() {
    alone(|| {
        for way in [MM, TCP] {
            let ours = worker(way);
            let address = ours.address();
            let mut host = Child::fork(|line| {
                for (tag, address) in (0..4).zip(std::iter::repeat(address)) {
                    std::thread::spawn(move || {
                        let worker = worker(way);
                        loop {
                            send_pattern(worker.connect(&address).unwrap(), tag, MIB);
                        }
                    });
                }
                line.hear();
                std::process::exit(0);
            });
            let receives = [0, 1, 2, 3].map(|tag| receive_pattern(&ours, tag, MIB).receive(4, ()));
            host.line.say(b"exit");
            host.join();
            for error in receives.map(|receive| end(receive).unwrap_err().error) {
                assert!(matches!(error, Error::PeerLost(_)), "{error:?}");
            }
        }
    });
}

#[test]
fn a_forked_child_may_make_a_worker_from_its_parents_context() {
    alone(|| {
        for way in [MM, TCP] {
            let ours = worker(way);
            let address = ours.address();
            let child = Child::fork(|_| {
                let own = ours.context().worker().unwrap();
                try_out(&own, own.connect(&address).unwrap());
            });
            echo(&ours);
            child.join();
        }
    });
}

#[test]
fn a_log_subscriber_that_panics_loses_only_its_line() {
    static LINES: AtomicUsize = AtomicUsize::new(0);
    fn complain(_: tracing::Level, _: &dyn Debug) {
        LINES.fetch_add(1, Relaxed);
        panic!("on purpose");
    }
    alone(|| {
        log::install(complain);
        talk_to_a_host(|| {});
        assert!(LINES.load(Relaxed) >= 3);
    });
}

#[test]
fn a_callback_that_panics_comes_out_of_progress_and_the_others_still_run() {
    let (ours, ran) = (worker(&[]), Arc::new(AtomicUsize::new(0)));
    let myself = ours.connect(&ours.address()).unwrap();
    for (tag, ran) in (0..6).zip(std::iter::repeat(ran.clone())) {
        ours.receive(tag, ()).then(move |_, outcome| {
            ran.fetch_add(outcome.is_ok().into(), Relaxed);
            assert!(tag % 2 == 1, "on purpose");
        });
        myself.send(tag, ()).detach();
    }
    let serve = || catch_unwind(AssertUnwindSafe(|| serve_until(&ours, || ran.load(Relaxed) == 6))).is_ok();
    assert_eq!([(); 4].map(|()| serve()), [false, false, false, true]);
    send_pattern(myself, 9, 8);
    receive_pattern(&ours, 9, 8);
}

#[test]
fn a_post_that_panics_does_so_in_the_thread_that_waits_for_it() {
    let (ours, (answer, answered)) = (worker(&[]), mpsc::channel());
    let handle = ours.handle();
    let asking = std::thread::spawn(move || {
        let pending = handle.post((), |_, ()| panic!("on purpose"));
        let panic = catch_unwind(AssertUnwindSafe(|| pending.wait())).unwrap_err();
        answer.send((panic.downcast_ref::<&str>().copied(), handle.run(|_| 7).wait())).unwrap();
    });
    serve_until(&ours, || asking.is_finished());
    assert_eq!(answered.recv_timeout(DEADLINE), Ok((Some("on purpose"), Ok(7))));
}
