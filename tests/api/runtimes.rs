//! What a runtime needs to keep its own requests, handlers and endpoints.

use std::num::NonZeroU64;

use laneway::{Error, Raw};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, worker};

use crate::rig::*;

const TOKEN: NonZeroU64 = NonZeroU64::new(77).unwrap();

#[test]
fn a_token_is_reported_once_whenever_its_request_ends() {
    for pair in pairs(BETWEEN_TWO) {
        for (length, error) in [(8, None), (9, Some(Error::Truncated { length: 9, capacity: 8 }))] {
            let mut sink = [0; 8];
            // SAFETY: the array outlives the request, whose report is awaited below.
            pair.receiver().receive(5, unsafe { Raw::host(sink.as_mut_ptr(), 8) }).report(TOKEN);
            pair.out().send(5, &[3; 9][..length]).report(TOKEN);
            assert!(pair.find(|| pair.sender.next_report()).1.is_ok());
            let (token, outcome) = pair.find(|| pair.receiver().next_report());
            assert_eq!((token, outcome.err().map(|failed| failed.error), sink), (TOKEN, error, [3; 8]));
            assert!(pair.workers().iter().all(|worker| worker.next_report().is_none()));
        }
        let receive = pair.receiver().receive(6, ());
        let id = receive.id();
        receive.report(TOKEN);
        pair.receiver().cancel(id);
        assert!(!pair.receiver().arm().unwrap());
        assert_eq!(error(pair.receiver().next_report().unwrap().1), Error::Cancelled);
    }
}

#[test]
fn only_a_receive_that_nothing_has_matched_is_retracted() {
    for pair in pairs(TRANSPORTS) {
        let unmatched = pair.receiver().receive(1, ());
        let id = unmatched.id();
        unmatched.report(TOKEN);
        assert!(pair.receiver().retract(id) && !pair.receiver().retract(id));

        let send = pair.out().send(1, pattern(1, LARGE));
        pair.find(|| pair.receiver().probe(1));
        let matched = pair.receiver().receive(1, vec![0; LARGE]);
        assert!(!pair.receiver().retract(matched.id()) && !pair.sender.retract(send.id()));
        assert_same(&bytes(end!(pair, matched)), &pattern(1, LARGE));
        assert!(pair.receiver().next_report().is_none());
    }
}

#[test]
fn a_retracted_receive_that_is_still_held_ends_as_cancelled() {
    let worker = worker(TCP);
    let receive = worker.receive(1, vec![7; 8]);
    assert!(worker.retract(receive.id()));
    let failed = receive.wait().unwrap_err();
    assert_eq!((failed.error, failed.buffer), (Error::Cancelled, vec![7; 8]));
}

#[test]
fn the_id_of_a_request_means_nothing_to_another_worker() {
    let (a, b) = strangers(TCP);
    let (of_a, of_b) = (a.receive(1, ()), b.receive(1, ()));
    b.cancel(of_a.id());
    assert!(!b.retract(of_a.id()) && !of_a.is_done() && !of_b.is_done());
}

#[test]
fn one_handler_takes_the_active_messages_of_every_id_in_order() {
    for pair in pairs(TRANSPORTS) {
        let (ids, mut seen) = ([4, 9, 4, 70_000], Vec::new());
        ids.iter().for_each(|&id| pair.out().send_active(id, &[], "data").detach());
        laneway_testing::pair::step_until(&[&pair.sender], || {
            pair.receiver().progress_with(|message| seen.push(message.tag()));
            seen.len() == ids.len()
        });
        assert_eq!(seen, ids.map(u64::from));
    }
}

#[test]
fn a_stream_says_how_much_of_a_write_is_left() {
    for pair in pairs(TRANSPORTS) {
        assert_eq!(pair.back().readable(), 0);
        (0..3).for_each(|_| pair.out().write("alike").detach());
        pair.settle();
        for _ in 0..3 {
            assert_eq!(pair.back().readable(), 5);
            end!(pair, pair.back().read_exact(vec![0; 5])).unwrap();
        }
        pair.out().write(pattern(1, LARGE)).detach();
        pair.until(|| pair.back().readable() == LARGE);
        end!(pair, pair.back().read_exact(vec![0; 100])).unwrap();
        assert_eq!(pair.back().readable(), LARGE - 100);
    }
}

#[test]
fn the_loss_of_an_idle_endpoint_is_told() {
    for pair in pairs(TRANSPORTS) {
        let lost = pair.out().lost();
        pair.settle();
        assert!(!lost.is_done());
        pair.back().abort();
        assert_matches!(error(end!(pair, lost)), Error::PeerLost(_));
    }
}

#[test]
fn a_connection_is_accepted_on_another_worker_than_its_listeners() {
    for way in TRANSPORTS {
        let ((client, front), server) = (strangers(way), worker(way));
        let listener = front.listen("127.0.0.1:0").unwrap();
        let knock = || {
            let out = client.dial(&listener.address().to_string(), b"who").unwrap();
            (out, find(&[&client, &front], || listener.try_next()).accept_on(&server).unwrap())
        };
        let (out, back) = knock();
        assert_eq!(back.private_data(), b"who");
        assert_carries([&server, &client], back);
        assert_carries([&client, &server], out);
        let lost = back.lost();
        finish!([&client, &server], out.close()).unwrap();
        assert_eq!(error(finish!([&client, &server], lost)), Error::PeerClosed);

        let (out, back) = knock();
        back.abort();
        assert_matches!(error(finish!([&client, &server], out.connected())), Error::PeerLost(_));
    }
}
