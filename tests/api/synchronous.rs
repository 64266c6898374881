//! Synchronous sends, which end when they are matched.

use laneway::Error;
use laneway_testing::finish;
use laneway_testing::pair::pattern;

use crate::rig::*;

/// In a cache line, in a frame, in several frames, and by rendezvous.
const LENGTHS: [usize; 5] = [0, 8, 700, 20_000, LARGE];

#[test]
fn a_synchronous_send_waits_for_a_match_and_a_dropped_claim_is_one() {
    for pair in pairs(EVERY_WAY) {
        for length in LENGTHS {
            let send = pair.out().send_synchronous(1, vec![1; length]);
            assert_eq!(pair.find(|| pair.receiver().probe(1)).length, length);
            pair.settle();
            assert!(!send.is_done());
            let claimed = pair.receiver().claim(1).unwrap();
            assert_eq!(claimed.header(), []);
            drop(claimed);
            assert_eq!(end!(pair, send).unwrap().length, length);
        }
    }
}

#[test]
fn only_those_that_were_matched_end_however_many_wait() {
    const COUNT: u64 = 600;
    let payload = |tag| pattern(tag, if tag % 100 == 0 { 20_000 } else { tag as usize % 50 });
    for pair in pairs(EVERY_WAY) {
        let receive = |tag| (tag, pair.receiver().receive(tag, vec![0; 20_000]));
        let early: Vec<_> = (0..COUNT / 2).map(receive).collect();
        let mut sends: Vec<_> = (0..COUNT).map(|tag| pair.out().send_synchronous(tag, payload(tag))).collect();
        let unmatched = sends.split_off(early.len());
        sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
        pair.find(|| pair.receiver().probe(COUNT - 1));
        pair.settle();
        assert!(!unmatched.iter().any(|send| send.is_done()));

        let late: Vec<_> = (COUNT / 2..COUNT).rev().map(receive).collect();
        for (tag, receive) in early.into_iter().chain(late) {
            assert_same(&bytes(end!(pair, receive)), &payload(tag));
        }
        unmatched.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
fn the_late_match_of_an_abandoned_send_ends_no_other() {
    for pair in pairs([SELF, MM, TCP]) {
        let abandoned = pair.out().send_synchronous(1, "first");
        pair.find(|| pair.receiver().probe(1));
        abandoned.cancel();
        assert_eq!(error(end!(pair, abandoned)), Error::Abandoned);
        let next = pair.out().send_synchronous(2, "second");
        assert_eq!(bytes(end!(pair, pair.receiver().receive(1, vec![0; 9]))), b"first");
        pair.settle();
        assert!(!next.is_done());
    }
}

#[test]
fn it_fails_when_a_peer_met_through_a_listener_closes_unmatched() {
    for length in LENGTHS {
        let (client, server) = strangers(TCP);
        let (both, listener) = ([&client, &server], server.listen("127.0.0.1:0").unwrap());
        let out = client.dial(&listener.address().to_string(), &[]).unwrap();
        let back = find(&both, || listener.try_next()).accept(&[]).unwrap();
        let send = out.send_synchronous(1, vec![1; length]);
        find(&both, || server.probe(1));
        finish!(both, back.close()).unwrap();
        assert_eq!(error(finish!(both, send)), Error::PeerClosed);
    }
}
