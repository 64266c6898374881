//! User code that panics, or that calls back in where it should not.

use laneway::{Error, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{step_until, worker};

#[test]
fn flushing_a_worker_does_not_take_back_a_close() {
    let (a, b) = (worker(&[]), worker(&[]));
    let (to_b, to_a) = (a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap());
    finish!([&a, &b], to_b.write("end")).unwrap();
    finish!([&a, &b], to_b.close()).unwrap();
    finish!([&a, &b], a.flush()).unwrap();
    finish!([&a, &b], to_a.flush()).unwrap();

    assert_eq!(finish!([&a, &b], to_a.read_exact(vec![0; 3])).unwrap().buffer, b"end");
    assert_eq!(finish!([&a, &b], to_a.read(vec![0; 1])).unwrap_err().error, Error::PeerClosed);
}

#[test]
fn a_callback_that_always_posts_again_does_not_keep_a_worker_from_closing() {
    fn rearm(worker: &Worker) {
        worker.endpoint(Default::default()).send(1, "again").then(|worker, _| rearm(worker));
    }
    let (closed, has_closed) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let worker = worker(&[]);
        rearm(&worker);
        closed.send(worker.close()).unwrap();
    });
    assert_eq!(has_closed.recv_timeout(laneway_testing::pair::DEADLINE), Ok(Ok(())));
}

#[test]
fn a_posted_call_that_panics_fails_its_own_reply() {
    let worker = worker(&[]);
    let handle = worker.handle();
    let asking =
        std::thread::spawn(move || (handle.run::<()>(|_| panic!("on purpose")).wait(), handle.run(|_| 7).wait()));
    step_until(&[&worker], || asking.is_finished());
    assert_eq!(asking.join().unwrap(), (Err(Error::Failed("the call panicked".into())), Ok(7)));
}
