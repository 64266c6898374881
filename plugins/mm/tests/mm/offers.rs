//! Copies between address spaces.

use std::time::{Duration, Instant};

use laneway_plugin_api::{Class, Code, Head, Key, Result, Span};
use laneway_sandbox::{Child, forbid};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::rig::{PATIENCE, Side, isolated, linked, mappings_of, pattern, span};

const SIZES: [usize; 9] = [0, 1, 4097, 16 << 10, (64 << 10) + 1, 999_999, 1 << 20, (1 << 20) + 1, 5 << 20];

fn code(outcome: Result<()>) -> Option<Code> {
    outcome.err().map(|error| error.code())
}

/// Cuts memory into `count` spans, some of them empty.
fn scatter(bytes: &mut [u8], count: usize, seed: u64) -> Vec<Span> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut bounds: Vec<_> = (1..count).map(|_| random.usize(..=bytes.len())).chain([0, bytes.len()]).collect();
    bounds.sort();
    let base = bytes.as_mut_ptr();
    bounds.windows(2).map(|pair| Span { address: base.wrapping_add(pair[0]), length: pair[1] - pair[0] }).collect()
}

#[test]
fn a_window_of_lists_crosses_between_processes() {
    let messages = || (0..36).map(|token| (token, SIZES[token as usize % 9], [1, 2, 77, 1024][token as usize % 4]));
    let (mut side, child) = linked(|side, _| {
        let mut sources: Vec<_> = messages().map(|(token, length, _)| pattern(token, length)).collect();
        for ((token, _, count), from) in messages().zip(&mut sources) {
            side.send_offer(&scatter(from, count, token), token);
        }
        messages().for_each(|(token, ..)| side.outcome(token).unwrap());
    });
    let mut copies: Vec<_> = messages().map(|(_, length, _)| vec![0; length]).collect();
    for ((token, ..), into) in messages().zip(&mut copies) {
        let ticket = side.receive_ticket();
        side.fetch(&ticket, &scatter(into, [1024, 1, 5][token as usize % 3], !token), token).unwrap();
    }
    messages().for_each(|(token, ..)| side.outcome(token).unwrap());
    assert!(messages().zip(copies).all(|((token, length, _), copy)| copy == pattern(token, length)));
    child.join();
}

#[test]
fn either_side_finishes_alone() {
    let (mut near, mut far) = Side::pair();
    for (length, sender_polls) in SIZES.into_iter().flat_map(|length| [(length, true), (length, false)]) {
        let (mut from, mut into) = (pattern(1, length), vec![0; length]);
        far.fetch(&near.offer(&[span(&mut from)], 1), &[span(&mut into)], 1).unwrap();
        let [first, second] = if sender_polls { [&mut near, &mut far] } else { [&mut far, &mut near] };
        first.outcome(1).unwrap();
        assert!(from == into);
        second.outcome(1).unwrap();
    }
}

#[test]
fn a_message_beyond_4_gib_arrives_in_the_right_places() {
    // Both lists name one buffer again and again, but for their last spans.
    const BLOCK: usize = 4 << 20;
    let (mut near, mut far) = Side::pair();
    let (mut from, mut into) = ([pattern(1, BLOCK + 8192), pattern(2, 777)], [vec![0; BLOCK + 8192], vec![0; 777]]);
    let list = |[block, tail]: &mut [Vec<u8>; 2]| [vec![span(block); 1023], vec![span(tail)]].concat();
    assert!(list(&mut from).iter().map(|span| span.length).sum::<usize>() > 4 << 30);
    far.fetch(&near.offer(&list(&mut from), 1), &list(&mut into), 1).unwrap();
    assert_eq!((far.outcome(1), near.outcome(1)), (Ok(()), Ok(())));
    assert!(from == into);
}

#[test]
fn a_bad_buffer_fails_its_own_transfer_alone() {
    let (mut near, mut far) = Side::pair();
    for sender_polls in [true, false] {
        let (mut from, mut into) = (pattern(1, 40_000), [(); 3].map(|()| vec![0; 40_000]));
        let unmapped = Span { address: std::ptr::without_provenance_mut(8), length: 100 };
        for (token, into) in (0..).zip(&mut into) {
            let bad = [span(&mut from[..30_000]), unmapped, span(&mut from[30_100..])];
            let ticket = if token == 1 { near.offer(&bad, token) } else { near.offer(&[span(&mut from)], token) };
            far.fetch(&ticket, &[span(into)], token).unwrap();
        }
        for side in if sender_polls { [&mut near, &mut far] } else { [&mut far, &mut near] } {
            assert_eq!([0, 1, 2].map(|token| code(side.outcome(token))), [None, Some(Code::RefusedBuffer), None]);
        }
        assert!(into[0] == from && into[2] == from);
    }
}

#[test]
fn a_forged_stale_or_misused_ticket_is_an_error() {
    let (mut near, mut far) = Side::pair();
    let (mut from, mut into) = (pattern(1, 100), vec![0; 100]);
    let (from, into) = ([span(&mut from)], [span(&mut into)]);
    let ticket = near.offer(&from, 1);
    for bit in 0..8 * ticket.as_bytes().len() {
        let mut forged = ticket.as_bytes().to_vec();
        forged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(code(far.fetch(&Key::new(&forged).unwrap(), &into, 1)), Some(Code::Invalid));
    }
    assert_eq!(code(near.fetch(&ticket, &into, 2)), Some(Code::Invalid));
    assert_eq!(code(far.fetch(&ticket, &[Span { length: 99, ..into[0] }], 1)), Some(Code::Invalid));
    far.fetch(&ticket, &into, 1).unwrap();
    assert_eq!(code(far.fetch(&ticket, &into, 2)), Some(Code::Invalid));
    assert_eq!((far.outcome(1), near.outcome(1)), (Ok(()), Ok(())));
    near.offer(&from, 2);
    assert_eq!(code(far.fetch(&ticket, &into, 2)), Some(Code::Recalled));
}

#[test]
fn a_recall_at_any_moment_ends_both_sides_alike_and_frees_the_buffers() {
    const LENGTH: usize = 3 << 20;
    let maybe_recall = |side: &mut Side, token: u64, turn: u64| {
        (0..token % 7).for_each(|_| _ = side.poll(false));
        if token % 2 == turn {
            side.port.recall(0, token);
        }
    };
    let (mut side, child) = linked(|side, _| {
        let mut from = vec![0; LENGTH];
        for token in 0..300 {
            from.fill(1);
            side.send_offer(&[span(&mut from)], token);
            if token % 3 > 0 {
                side.receive();
            }
            maybe_recall(side, token, 0);
            let outcome = code(side.outcome(token));
            from.fill(2);
            side.send(0, Head(outcome.is_none().into(), 0), &[]);
            while side.receive().0 != Head(1, 1) {}
        }
    });
    let (mut into, poison, whole) = (vec![0; LENGTH], vec![3; LENGTH], vec![1; LENGTH]);
    for token in 0..300 {
        let ticket = side.receive_ticket();
        let fetched = side.fetch(&ticket, &[span(&mut into)], token);
        side.send(0, Head(0, 0), &[]);
        maybe_recall(&mut side, token, 1);
        let outcome = code(fetched.and_then(|()| side.outcome(token)));
        assert!(outcome == Some(Code::Recalled) || (outcome.is_none() && into == whole));
        into.fill(3);
        assert_eq!(side.receive().0, Head(outcome.is_none().into(), 0));
        assert!(into == poison);
        side.send(0, Head(1, 1), &[]);
    }
    child.join();
}

/// Leaves a child stopped in the middle of writing a piece of `into`, whose fetch has been recalled.
fn stop_a_pusher(into: &mut [u8]) -> (Side, Child, u64) {
    let length = into.len();
    let (mut side, child) = linked(|side, _| {
        let mut from = vec![1; length];
        for token in 0.. {
            side.send_offer(&[span(&mut from)], token);
            let _ = side.outcome(token);
        }
    });
    let deadline = Instant::now() + PATIENCE;
    for token in 0.. {
        assert!(Instant::now() < deadline, "the child was never caught in a piece");
        let ticket = side.receive_ticket();
        side.fetch(&ticket, &[span(into)], token).unwrap();
        std::thread::sleep(Duration::from_millis(1));
        child.stop();
        side.port.recall(0, token);
        side.poll(true);
        if !side.ended.contains_key(&token) {
            return (side, child, token);
        }
        child.resume();
    }
    unreachable!()
}

#[test]
fn a_recall_waits_for_a_peer_that_is_stopped_in_a_piece() {
    let mut into = vec![0; 32 << 20];
    let (mut side, child, token) = stop_a_pusher(&mut into);
    child.resume();
    assert_eq!(code(side.outcome(token)), Some(Code::Recalled));
}

#[test]
fn a_close_waits_until_a_peer_that_is_stopped_in_a_piece_has_died() {
    let mut into = vec![0; 32 << 20];
    let (mut side, child, _) = stop_a_pusher(&mut into);
    side.port.close(0, false);
    assert_eq!(side.poll(true) + side.poll(true), 0);
    child.kill();
    side.until(|side| !side.down.is_empty());
}

#[test]
fn a_finished_offer_is_reported_although_its_receiver_has_died() {
    let (mut side, child) = linked(|side, _| {
        let (ticket, mut into) = (side.receive_ticket(), vec![0; 100_000]);
        side.fetch(&ticket, &[span(&mut into)], 1).unwrap();
        side.outcome(1).unwrap();
    });
    let mut from = pattern(1, 100_000);
    side.send_offer(&[span(&mut from)], 1);
    side.offer(&[span(&mut from)], 2);
    child.join();
    side.until(|side| !side.down.is_empty());
    assert_eq!(side.ended.into_iter().collect::<Vec<_>>(), [(1, Ok(()))]);
}

#[test]
fn a_process_that_turns_undumpable_can_still_receive_but_not_offer() {
    isolated(|| {
        // SAFETY: this changes only the user of this child. It fails harmlessly for all but root, who is exempt from
        // the check under test.
        unsafe { (libc::setgid(65534), libc::setuid(65534)) };
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        let (mut from, mut into) = (pattern(1, 8 << 20), vec![0; 8 << 20]);
        let (mut side, mut child) = linked(|side, line| {
            side.send_offer(&[span(&mut from)], 1);
            line.hear();
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            line.say(b"hidden");
            line.hear();
            let ticket = side.receive_ticket();
            assert_eq!(code(side.outcome(1)), Some(Code::RefusedClasses));
            side.fetch(&ticket, &[span(&mut into)], 2).unwrap();
            assert!(side.outcome(2).is_ok() && into == from);
        });
        let ticket = side.receive_ticket();
        side.fetch(&ticket, &[span(&mut into)], 1).unwrap();
        side.poll(false);
        assert!(into[..1000] == from[..1000]);
        child.line.say(b"hide");
        child.line.hear();
        // The child would finish the transfer alone, were it polling before this side has met the refusal.
        let error = side.outcome(1).unwrap_err();
        assert!(error.code() == Code::RefusedClasses && error.text().contains("dumpable"), "{error}");
        child.line.say(b"refused");
        side.send_offer(&[span(&mut from)], 2);
        side.outcome(2).unwrap();
        child.join();
    });
}

#[test]
fn offers_that_nobody_fetches_hold_up_no_later_one() {
    const LENGTH: usize = 20_000;
    let (mut near, mut far) = Side::pair();
    let (mut from, mut into) = (pattern(1, LENGTH), vec![vec![0; LENGTH]; 2048]);
    let tickets: Vec<_> = (0..2048).map(|token| near.offer(&[span(&mut from)], token)).collect();
    // SAFETY: it is refused for lack of room.
    assert!(unsafe { near.port.offer(0, &[span(&mut from)], &Class::HOST, 2048) }.unwrap().is_none());
    let mut order: Vec<u64> = (0..2048).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    for (round, tokens) in order.chunks(300).enumerate() {
        let (recalled, fetched) = tokens.split_at(20);
        for &token in fetched {
            far.fetch(&tickets[token as usize], &[span(&mut into[token as usize])], token).unwrap();
        }
        recalled.iter().for_each(|&token| _ = near.port.recall(0, token));
        for side in if round % 2 == 0 { [&mut near, &mut far] } else { [&mut far, &mut near] } {
            fetched.iter().for_each(|&token| side.outcome(token).unwrap());
        }
        assert!(recalled.iter().all(|&token| code(near.outcome(token)) == Some(Code::Recalled)));
        assert!(fetched.iter().all(|&token| into[token as usize] == from));
    }
}

/// Memory that a side has allocated, and the part of it from an odd offset.
fn allocate(side: &Side, length: usize) -> (Span, &'static mut [u8]) {
    let memory = side.port.domain().allocate(&Class::HOST, length + 77).unwrap();
    // SAFETY: the tests use the bytes only until they free them.
    (memory, unsafe { std::slice::from_raw_parts_mut(memory.address.add(77), length) })
}

#[test]
fn allocations_are_copied_with_no_system_call_and_return_when_freed() {
    isolated(|| {
        let (mut near, mut far) = Side::pair();
        [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]
            .into_iter()
            .for_each(|call| forbid(call, libc::EPERM));
        // More allocations than files, so that those grow, and one that is longer than a window.
        let lengths = SIZES.repeat(3).into_iter().chain([330 << 20]);
        let mut kept = Vec::new();
        for (seed, length) in (0..).zip(lengths) {
            let ((source, from), (sink, into)) = (allocate(&near, length), allocate(&far, length));
            let mut heap = pattern(seed, length);
            from.copy_from_slice(&heap);
            far.fetch(&near.offer(&[span(from)], 1), &[span(into)], 1).unwrap();
            near.poll(false);
            assert_eq!((far.outcome(1), near.outcome(1)), (Ok(()), Ok(())));
            assert!(into == heap);

            heap.fill(0);
            far.fetch(&near.offer(&[span(from)], 2), &scatter(&mut heap, 5, seed), 2).unwrap();
            near.poll(false);
            assert_eq!((far.outcome(2), near.outcome(2)), (Ok(()), Ok(())));
            into.fill(0);
            far.fetch(&near.offer(&scatter(&mut heap, 9, seed), 3), &[span(into)], 3).unwrap();
            assert_eq!((near.outcome(3), far.outcome(3)), (Ok(()), Ok(())));
            assert!(into == from);
            kept.push([source, sink]);
        }
        for [source, sink] in kept {
            // SAFETY: each is its domain's, and no longer in use.
            unsafe { (near.port.domain().free(source), far.port.domain().free(sink)) };
        }
        let resident = mappings_of("laneway-region");
        assert!(!resident.is_empty() && resident.iter().all(|&(_, bytes)| bytes == 0), "{resident:?}");
    });
}
