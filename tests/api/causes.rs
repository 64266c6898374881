//! Callbacks and handlers run in the order of their causes, however they nest.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};

use laneway::Raw;
use laneway_testing::pair::{step_until, worker};

use crate::rig::*;

type Log<T> = Arc<Mutex<Vec<T>>>;

fn logger<T>(log: &Log<T>) -> impl Fn(T) + use<T> {
    let log = log.clone();
    move |entry| log.lock().unwrap().push(entry)
}

#[test]
fn a_send_ends_before_the_handler_of_its_answer_runs() {
    static PAYLOAD: [u8; LARGE] = [7; LARGE];
    for (has_token, pair) in [false, true].into_iter().flat_map(|it| pairs(BETWEEN_TWO).map(move |pair| (it, pair))) {
        let log = Log::default();
        pair.receiver().set_handler(1, |_, question| {
            let source = question.source().id();
            question
                .receive(vec![0; LARGE])
                .then(move |worker, _| worker.endpoint(source).send_active(2, &[], ()).detach());
        });
        let note = logger(&log);
        pair.sender.set_handler(2, move |worker, _| {
            worker.next_report().into_iter().for_each(|_| note("sent"));
            note("answered");
        });
        for _ in 0..20 {
            // SAFETY: the payload is static.
            let (send, note) =
                (pair.out().send_active(1, &[], unsafe { Raw::host(PAYLOAD.as_ptr(), LARGE) }), logger(&log));
            if has_token {
                send.report(NonZeroU64::MIN)
            } else {
                send.then(move |_, _| note("sent"))
            }
            // The sender polls rarely, so that the end and the answer are both there when it does.
            step_until(&[&pair.sender], || {
                (0..50).for_each(|_| _ = pair.receiver().progress());
                log.lock().unwrap().contains(&"answered")
            });
            assert_eq!(std::mem::take(&mut *log.lock().unwrap()), ["sent", "answered"]);
        }
    }
}

#[test]
fn a_handler_runs_before_the_callback_of_a_later_message_and_the_loss_comes_last() {
    for pair in pairs(TRANSPORTS) {
        let log = Log::default();
        let [on_active, on_tagged, on_loss] = [(); 3].map(|()| logger(&log));
        pair.receiver().set_handler(1, move |_, message| on_active(message.header()[0]));
        pair.back().receive(1, ()).then(move |_, _| on_tagged(2));
        pair.back().lost().then(move |_, _| on_loss(4));
        let [(sender, out), (receiver, _)] = pair.split();
        let out = sender.endpoint(out);
        out.send_active(1, &[1], ()).detach();
        out.send(1, ()).detach();
        out.send_active(1, &[3], ()).detach();
        sender.close().unwrap();
        step_until(&[&receiver], || log.lock().unwrap().len() == 4);
        assert_eq!(*log.lock().unwrap(), [1, 2, 3, 4]);
    }
}

#[test]
fn messages_that_waited_for_their_handlers_keep_their_order_across_ids() {
    let (pair, log) = (Pair::new(MM), Log::default());
    let send = |numbers: std::ops::Range<u8>| {
        numbers.for_each(|it| pair.out().send_active(u32::from(it % 3), &[it], ()).detach())
    };
    send(0..30);
    end!(pair, pair.out().flush()).unwrap();
    // The handlers are set in the middle of a batch, by its first message.
    let shared = log.clone();
    pair.receiver().set_handler(9, move |worker, _| {
        for id in [1, 2, 0] {
            let note = logger(&shared);
            worker.set_handler(id, move |_, message| note(message.header()[0]));
        }
    });
    pair.out().send_active(9, &[], ()).detach();
    send(30..40);
    pair.until(|| log.lock().unwrap().len() == 40);
    assert!(log.lock().unwrap().iter().copied().eq(0..40), "{log:?}");
}

/// Each callback waits for what only the last one does, so none can be held back.
#[test]
fn twenty_thousand_callbacks_may_wait_within_each_other() {
    const COUNT: u64 = 20_000;
    let order = in_time(|| {
        let (worker, log) = (worker(SELF), Log::default());
        let myself = worker.connect(&worker.address()).unwrap().id();
        for number in 0..COUNT {
            let note = logger(&log);
            worker.copy((), ()).then(move |worker, _| {
                note(number);
                if number + 1 < COUNT {
                    worker.receive(number + 1, ()).wait().unwrap();
                }
                worker.endpoint(myself).send(number, ()).detach();
            });
        }
        worker.receive(0, ()).wait().unwrap();
        std::mem::take(&mut *log.lock().unwrap())
    });
    assert!(order.into_iter().eq(0..COUNT));
}

#[test]
fn a_handler_may_wait_for_a_message_that_had_waited_for_another() {
    let (pair, log) = (Pair::new(TCP), Log::default());
    [1, 2].into_iter().for_each(|id| pair.out().send_active(id, &[], ()).detach());
    pair.settle();
    let (seen, note) = (log.clone(), logger(&log));
    pair.receiver().set_handler(1, move |worker, _| step_until(&[worker], || !seen.lock().unwrap().is_empty()));
    pair.receiver().set_handler(2, move |_, _| note(2));
    pair.receiver().progress();
    assert_eq!(*log.lock().unwrap(), [2]);
}
