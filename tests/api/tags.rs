//! Tag matching.

use std::collections::VecDeque;

use laneway::{Error, Selector};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, worker};

use crate::layouts::{Datatype, Flat, Guarded, Layout, Scattered};
use crate::rig::*;

#[test]
fn a_mask_picks_the_bits_that_must_agree() {
    for pair in pairs(EVERY_WAY) {
        let high = pair.receiver().receive(Selector::masked(0xab00_0000_0000_00ff, 0xff << 56), ());
        for tag in [0xac << 56, 0xab << 56 | 7, u64::MAX, 0] {
            pair.out().send(tag, ()).detach();
        }
        assert_eq!(end!(pair, high).unwrap().value, 0xab << 56 | 7);
        assert_eq!(end!(pair, pair.receiver().receive(0, ())).unwrap().value, 0);
        assert_eq!(end!(pair, pair.receiver().receive(Selector::masked(1, 1), ())).unwrap().value, u64::MAX);
        assert_eq!(end!(pair, pair.receiver().receive(Selector::ANY, ())).unwrap().value, 0xac << 56);
    }
}

#[test]
fn short_and_long_messages_match_in_the_order_sent() {
    let lengths = [LARGE, 1, 70_000, 0, LARGE + 1, 3000, 8, 300_000, 2];
    for pair in pairs(EVERY_WAY) {
        for are_expected in [true, false] {
            let post = || lengths.map(|_| pair.receiver().receive(1, vec![0; LARGE + 1]));
            let early = are_expected.then(post);
            let sends = lengths.map(|length| pair.out().send(1, pattern(length as u64, length)));
            pair.settle();
            for (receive, length) in early.unwrap_or_else(post).into_iter().zip(lengths) {
                assert_same(&bytes(end!(pair, receive)), &pattern(length as u64, length));
            }
            sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
        }
    }
}

/// Random sends from two peers and random receives pair up as two plain queues say that they must.
#[test]
fn wildcard_and_directed_receives_match_in_mpi_order() {
    const MARK: u64 = 1 << 40;
    let receiver = worker(&[]);
    let senders = TRANSPORTS.map(worker);
    let all = [&receiver, &senders[0], &senders[1]];
    let outs = [0, 1].map(|at| senders[at].connect(&receiver.address()).unwrap());
    let backs = [0, 1].map(|at| receiver.connect(&senders[at].address()).unwrap());
    let fits = |(tag, mask, from): (u64, u64, Option<usize>), (sent, peer): (u64, usize)| {
        sent & mask == tag & mask && from.is_none_or(|from| from == peer)
    };
    let mut random = fastrand::Rng::with_seed(1);
    let (mut posted, mut unexpected) = (VecDeque::new(), VecDeque::new());
    for turn in 0..4000_u64 {
        let (tag, peer) = (random.u64(..16), random.usize(..2));
        // Each queue in turn grows long enough to be indexed.
        let matched = if random.u8(..10) < if turn / 250 % 2 == 0 { 8 } else { 2 } {
            let payload = pattern(turn, if random.u8(..8) == 0 { 100_000 } else { 8 });
            outs[peer].send(tag, payload.clone()).detach();
            outs[peer].send(MARK, ()).detach();
            finish!(all, backs[peer].receive(MARK, ())).unwrap();
            match posted.iter().position(|&(wanted, _)| fits(wanted, (tag, peer))) {
                Some(at) => Some((posted.remove(at).unwrap().1, peer, payload)),
                None => {
                    unexpected.push_back(((tag, peer), payload));
                    None
                }
            }
        } else {
            let (mask, from) = ([u64::MAX, u64::MAX, !3, !12, !15][random.usize(..5)], random.bool().then_some(peer));
            let (tags, buffer) = (Selector::masked(tag, mask), vec![0; 100_000]);
            let receive =
                if from.is_some() { backs[peer].receive(tags, buffer) } else { receiver.receive(tags, buffer) };
            match unexpected.iter().position(|&(sent, _)| fits((tag, mask, from), sent)) {
                Some(at) => unexpected.remove(at).map(|((_, peer), payload)| (receive, peer, payload)),
                None => {
                    posted.push_back(((tag, mask, from), receive));
                    None
                }
            }
        };
        if let Some((receive, peer, payload)) = matched {
            let received = finish!(all, receive).unwrap();
            assert_eq!(received.source, backs[peer].id());
            assert_same(&received.buffer[..received.length], &payload);
        }
        if random.u8(..20) == 0 && !posted.is_empty() {
            assert!(!posted.remove(random.usize(..posted.len())).unwrap().1.is_done());
        }
    }
}

#[test]
fn a_probe_leaves_a_message_and_a_claim_takes_it() {
    for pair in pairs(EVERY_WAY) {
        assert_eq!(pair.receiver().probe(Selector::ANY), None);
        let sends = [LARGE, 5].map(|length| pair.out().send(7, pattern(1, length)));
        let seen = pair.find(|| pair.receiver().probe(Selector::ANY));
        assert_eq!((seen.tag, seen.length, seen.source), (7, LARGE, pair.back().id()));
        assert_eq!((pair.back().probe(7), pair.back().probe(8)), (Some(seen), None));

        let claimed = pair.receiver().claim(7).unwrap();
        assert_eq!((claimed.tag(), claimed.length(), claimed.source().id()), (7, LARGE, pair.back().id()));
        assert_eq!(bytes(end!(pair, pair.receiver().receive(7, vec![0; LARGE]))), pattern(1, 5));
        assert_same(&bytes(end!(pair, claimed.receive(vec![0; LARGE]))), &pattern(1, LARGE));
        sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
fn a_long_message_is_cut_to_fit_and_its_sender_succeeds() {
    fn cut<L: Layout>(pair: &Pair, length: usize, capacity: usize) {
        for is_expected in [true, false] {
            let sink = Guarded::laid_out::<L>(pair.receiver().context(), capacity);
            let send = pair.out().send(6, pattern(2, length));
            if !is_expected {
                pair.find(|| pair.receiver().probe(6));
            }
            let failed = end!(pair, pair.receiver().receive(Selector::ANY, L::sink(&sink))).err().unwrap();
            assert_eq!(failed.error, Error::Truncated { length, capacity });
            assert_eq!((failed.length, failed.value, failed.source), (capacity, 6, pair.back().id()));
            end!(pair, send).unwrap();
            sink.assert_holds(&pattern(2, length)[..capacity]);
        }
    }
    for pair in pairs(EVERY_WAY) {
        for length in [2, 3000, 40_000, 200_000, LARGE] {
            for capacity in [0, 1, length / 2, length - 1] {
                cut::<Flat>(&pair, length, capacity);
                cut::<Scattered<3>>(&pair, length, capacity);
                cut::<Datatype>(&pair, length, capacity);
            }
        }
    }
}

#[test]
fn a_copied_send_needs_its_slice_no_longer() {
    for pair in pairs(EVERY_WAY) {
        for length in [0, 8, 5000, LARGE] {
            let send = pair.out().send_copy(1, &pattern(4, length));
            assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; LARGE]))), &pattern(4, length));
            assert_eq!(end!(pair, send).unwrap().length, length);
        }
    }
}

#[test]
fn many_long_messages_cross_at_once_and_are_received_in_any_order() {
    for pair in pairs(BETWEEN_TWO) {
        let ends = [pair.out(), pair.back()];
        let payloads = [0, 1, 2, 3].map(|seed| pattern(seed, 70_000));
        let sends =
            ends.map(|end| (0..400).map(|tag| end.send(tag, payloads[tag as usize % 4].clone())).collect::<Vec<_>>());
        let receives = ends.map(|end| (0..400).rev().map(|tag| end.receive(tag, vec![0; 70_000])).collect::<Vec<_>>());
        for receive in receives.into_iter().flatten() {
            let received = end!(pair, receive).unwrap();
            assert_same(&received.buffer, &payloads[received.value as usize % 4]);
        }
        sends.into_iter().flatten().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
fn a_flood_stays_under_the_cap_and_drains_in_order() {
    const CAP: usize = 1 << 20;
    for way in EVERY_WAY {
        let pair = Pair::new(&[way, &[("unexpected_limit", "1M")]].concat());
        let numbered = |number: u32| number.to_le_bytes().repeat(250);
        for _ in 0..2 {
            let sends: Vec<_> = (0..2000).map(|number| pair.out().send(1, numbered(number))).collect();
            let later = pair.out().send(2, "later");
            assert_eq!(bytes(end!(pair, pair.receiver().receive(2, vec![0; 9]))), b"later");
            end!(pair, later).unwrap();

            let messages: Vec<_> = std::iter::from_fn(|| pair.receiver().claim(1)).collect();
            let held: usize = messages.iter().filter_map(|message| message.payload()).map(<[u8]>::len).sum();
            assert!(messages.len() == 2000 && held <= CAP, "{} messages hold {held} bytes", messages.len());
            for (number, message) in (0..).zip(messages) {
                assert_same(&bytes(end!(pair, message.receive(vec![0; 1000]))), &numbered(number));
            }
            sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
        }
    }
}

#[test]
fn any_cap_on_unexpected_messages_lets_them_through() {
    for way in TRANSPORTS {
        for cap in ["0", "1", "5000", "inf"] {
            let pair = Pair::new(&[way, &[("unexpected_limit", cap)]].concat());
            pair.assert_works();
            pair.out().send(1, ()).detach();
            end!(pair, pair.receiver().receive(1, ())).unwrap();
        }
    }
}

#[test]
fn libraries_tags_and_the_callers_never_meet() {
    for pair in pairs(EVERY_WAY) {
        for length in [8, LARGE] {
            let anything = pair.receiver().receive(Selector::ANY, vec![0; length]);
            let early = pair.back().receive_library(1, vec![0; length]);
            pair.out().send_library(2, pattern(2, length)).detach();
            pair.out().send_library(1, pattern(1, length)).detach();
            assert_same(&bytes(end!(pair, early)), &pattern(1, length));
            assert!(!anything.is_done() && pair.receiver().probe(Selector::ANY).is_none());

            let unmatched = pair.receiver().receive_library(3, ());
            pair.out().send(3, pattern(3, length)).detach();
            assert_same(&bytes(end!(pair, anything)), &pattern(3, length));
            let late = pair.receiver().receive_library(2, vec![0; length]);
            assert_same(&bytes(end!(pair, late)), &pattern(2, length));
            assert!(!unmatched.is_done());
        }
    }
}

#[test]
fn a_request_with_a_callback_is_cancelled_by_its_id() {
    for pair in pairs(EVERY_WAY) {
        let (report, reports) = std::sync::mpsc::channel();
        let receive = pair.back().receive_library(1, ());
        let id = receive.id();
        receive.then(move |_, outcome| report.send(error(outcome)).unwrap());
        pair.receiver().cancel(id);
        assert_eq!(pair.find(|| reports.try_recv().ok()), Error::Cancelled);

        let next = pair.back().receive_library(1, ());
        pair.receiver().cancel(id);
        pair.out().send_library(1, ()).detach();
        end!(pair, next).unwrap();
    }
}
