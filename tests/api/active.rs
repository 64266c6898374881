//! Active messages.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use laneway::Error;
use laneway_testing::pair::{DEADLINE, pattern};

use crate::rig::*;

#[test]
fn handlers_run_in_the_order_sent_whatever_the_size_or_id() {
    for pair in pairs(EVERY_WAY) {
        let (tell, told) = mpsc::channel();
        for id in [0, u32::MAX] {
            let tell = tell.clone();
            pair.receiver().set_handler(id, move |_, it| tell.send((it.tag(), it.header()[0], it.length())).unwrap());
        }
        let sent = |turn: u8| ([0, u32::MAX][usize::from(turn % 2)], [8, LARGE, 0, 40_000, 300][usize::from(turn % 5)]);
        for (turn, (id, length)) in (0..40).map(|turn| (turn, sent(turn))) {
            pair.out().send_active(id, &[turn], vec![0; length]).detach();
        }
        for (turn, (id, length)) in (0..40).map(|turn| (turn, sent(turn))) {
            assert_eq!(pair.find(|| told.try_recv().ok()), (id.into(), turn, length));
        }
    }
}

#[test]
fn a_handler_fetches_the_payload_and_replies() {
    for pair in pairs(EVERY_WAY) {
        pair.receiver().set_handler(1, |_, message| {
            let (source, buffer) = (message.source().id(), vec![0; message.length()]);
            message.receive(buffer).then(move |worker, it| worker.endpoint(source).send(2, bytes(it)).detach());
        });
        for length in [0, 8, 2 * (32 << 10), LARGE] {
            pair.out().send_active(1, b"echo", pattern(1, length)).detach();
            assert_same(&bytes(end!(pair, pair.out().receive(2, vec![0; length]))), &pattern(1, length));
        }
    }
}

#[test]
fn a_header_may_be_as_long_as_a_mebibyte() {
    for way in EVERY_WAY {
        for cap in ["256M", "64k"] {
            let pair = Pair::new(&[way, &[("unexpected_limit", cap)]].concat());
            let inbox = pair.inbox(1);
            for (header, length) in [(1 << 20, 0), (1 << 20, LARGE), (65_537, 9), (32 << 10, 1), (255, 1), (256, 1)] {
                let send = pair.out().send_active(1, &pattern(1, header), pattern(2, length));
                let message = pair.find(|| inbox.try_recv().ok()).resume(pair.receiver()).unwrap();
                assert_same(message.header(), &pattern(1, header));
                assert_same(&bytes(end!(pair, message.receive(vec![0; length]))), &pattern(2, length));
                end!(pair, send).unwrap();
            }
            assert_matches!(
                error(end!(pair, pair.out().send_active(1, &vec![0; (1 << 20) + 1], ()))),
                Error::Invalid(_)
            );
        }
    }
}

#[test]
fn messages_wait_for_a_late_handler() {
    for pair in pairs(EVERY_WAY) {
        drop(pair.inbox(1));
        pair.receiver().remove_handler(1);
        [5, LARGE, 7].into_iter().for_each(|length| pair.out().send_active(1, &[], vec![0; length]).detach());
        end!(pair, pair.out().flush()).unwrap();
        let inbox = pair.inbox(1);
        pair.out().send_active(1, &[], vec![0; 9]).detach();
        for length in [5, LARGE, 7, 9] {
            assert_eq!(pair.find(|| inbox.try_recv().ok()).resume(pair.receiver()).unwrap().length(), length);
        }
    }
}

#[test]
fn kept_messages_are_fetched_later_in_any_order() {
    for pair in pairs(EVERY_WAY) {
        let (inbox, lengths) = (pair.inbox(1), [LARGE, 8, 200_000, 2000]);
        let sends = lengths.map(|length| pair.out().send_active(1, &[], pattern(5, length)));
        let kept = lengths.map(|length| (pair.find(|| inbox.try_recv().ok()), length));
        pair.assert_works();
        assert!(!sends[0].is_done());
        for (message, length) in kept.into_iter().rev() {
            let receive = message.resume(pair.receiver()).unwrap().receive(vec![0; LARGE]);
            assert_same(&bytes(end!(pair, receive)), &pattern(5, length));
        }
        sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
fn the_sender_of_a_dropped_message_succeeds() {
    for pair in pairs(BETWEEN_TWO) {
        pair.receiver().set_handler(1, |_, message| assert_eq!(message.payload(), None));
        end!(pair, pair.out().send_active(1, &[], vec![0; LARGE])).unwrap();

        let inbox = pair.inbox(1);
        let sends = [(); 2].map(|()| pair.out().send_active(1, &[], vec![0; LARGE]));
        let [first, second] = [(); 2].map(|()| pair.find(|| inbox.try_recv().ok()));
        std::thread::spawn(|| drop(first)).join().unwrap();
        assert_matches!(second.resume(&pair.sender), Err(Error::Invalid(_)));
        sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
fn a_kept_message_whose_sender_has_gone_is_whole_or_fails() {
    for pair in pairs(BETWEEN_TWO) {
        let inbox = pair.inbox(1);
        pair.out().send_active(1, b"header", ()).detach();
        pair.out().send_active(1, &[], vec![0; LARGE]).detach();
        let [short, long] = [(); 2].map(|()| pair.find(|| inbox.try_recv().ok()));
        pair.out().abort();
        pair.find(|| pair.back().error());
        assert_eq!(short.resume(pair.receiver()).unwrap().header(), b"header");
        let receive = long.resume(pair.receiver()).unwrap().receive(vec![0; LARGE]);
        assert_matches!(error(end!(pair, receive)), Error::PeerLost(_));
    }
}

#[test]
fn a_handler_that_waits_is_not_entered_again_and_keeps_its_order() {
    let pair = Pair::new(SELF);
    let (tell, told) = mpsc::channel();
    pair.receiver().set_handler(1, move |_, message| {
        tell.send(None).unwrap();
        tell.send(Some(bytes(message.receive(vec![0; 2 * LARGE]).timeout(DEADLINE).wait()).len())).unwrap();
    });
    let lengths = [LARGE, 1, LARGE + 1, 2];
    lengths.into_iter().for_each(|length| pair.out().send_active(1, &[], vec![0; length]).detach());
    for step in lengths.into_iter().flat_map(|length| [None, Some(length)]) {
        assert_eq!(pair.find(|| told.try_recv().ok()), step);
    }
}

#[test]
fn a_handler_can_replace_or_remove_itself() {
    let pair = Pair::new(MM);
    let (tell, told) = mpsc::channel();
    pair.receiver().set_handler(1, move |worker, message| {
        tell.send(("first", message.header()[0])).unwrap();
        let tell = tell.clone();
        worker.set_handler(1, move |worker, message| {
            tell.send(("second", message.header()[0])).unwrap();
            worker.remove_handler(1);
        });
    });
    (0..3).for_each(|turn| pair.out().send_active(1, &[turn], ()).detach());
    end!(pair, pair.out().flush()).unwrap();
    assert_eq!(told.try_iter().collect::<Vec<_>>(), [("first", 0), ("second", 1)]);
    let inbox = pair.inbox(1);
    assert_eq!(pair.find(|| inbox.try_recv().ok()).resume(pair.receiver()).unwrap().header(), [2]);
}

#[test]
fn a_handler_that_panics_loses_only_its_own_message() {
    let pair = Pair::new(MM);
    let (tell, told) = mpsc::channel();
    (0..3).for_each(|turn| pair.out().send_active(1, &[turn], ()).detach());
    end!(pair, pair.out().flush()).unwrap();
    pair.receiver().set_handler(1, move |_, message| {
        assert_ne!(message.header(), [0], "this handler is meant to panic");
        tell.send(message.header()[0]).unwrap();
    });
    assert!(catch_unwind(AssertUnwindSafe(|| pair.settle())).is_err());
    pair.settle();
    assert_eq!(told.try_iter().collect::<Vec<_>>(), [1, 2]);
}
