//! Cancelling, dropping and deadlines, at every step of every route.

use std::time::Duration;

use laneway::{Access, AtomicOp, Error, Selector};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until};

use crate::layouts::{Flat, Guarded, Layout};
use crate::rig::*;

const TEN_MB: usize = 10_000_000;
const SOON: Duration = Duration::from_millis(5);

/// Runs `trial` with ever more steps before its interruption, until it says that the transfer was over by then.
fn at_each_step(mut trial: impl FnMut(&Pair, &dyn Fn(), &[u8]) -> bool) {
    for pair in pairs(EVERY_WAY) {
        for payload in [100, 100_000, TEN_MB].map(|length| pattern(1, length)) {
            let mut counts = std::iter::successors(Some(0), |&steps| Some(steps + 1 + steps / 3));
            counts.find(|&steps| {
                println!("{} bytes, after {steps} steps", payload.len());
                let advance = || pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
                assert!(steps < 1_000_000, "the transfer never ends");
                trial(&pair, &advance, &payload)
            });
        }
        pair.assert_works();
    }
}

/// Returns once what the sender has sent so far has come to the receiver.
fn catch_up(pair: &Pair) {
    pair.out().send(99, ()).detach();
    end!(pair, pair.receiver().receive(99, ())).unwrap();
}

#[test]
fn a_cancelled_receive_leaves_its_buffer_alone_and_its_message_whole_or_failed_on_both_sides() {
    at_each_step(|pair, advance, payload| {
        let receive = pair.receiver().receive(1, vec![0; payload.len()]);
        let send = pair.out().send(1, payload.to_vec());
        advance();
        let was_over = receive.is_done();
        receive.cancel();
        match end!(pair, receive) {
            Ok(received) => {
                assert_same(&received.buffer, payload);
                end!(pair, send).unwrap();
            }
            Err(mut failed) => {
                assert_eq!(failed.error, Error::Cancelled);
                failed.buffer.fill(0xdd);
                let again = pair.receiver().receive(1, vec![0; payload.len()]);
                match end!(pair, send) {
                    Ok(_) => assert_same(&bytes(end!(pair, again)), payload),
                    Err(failed) => assert_eq!(failed.error, Error::CancelledByPeer),
                }
                catch_up(pair);
                assert_same(&failed.buffer, &vec![0xdd; payload.len()]);
            }
        }
        assert_eq!(pair.receiver().probe(Selector::ANY), None);
        was_over
    });
}

#[test]
fn a_dropped_receive_keeps_its_buffer_until_nothing_writes_to_it() {
    at_each_step(|pair, advance, payload| {
        let sink = Guarded::laid_out::<Flat>(pair.receiver().context(), payload.len());
        let receive = pair.receiver().receive(1, Flat::sink(&sink));
        let send = pair.out().send(1, payload.to_vec());
        advance();
        let was_over = receive.is_done();
        drop(receive);
        pair.until(|| sink.region.is_quiet());
        let poison = vec![0xdd; payload.len()];
        let sink = sink.holding(&poison);
        let again = pair.receiver().receive(1, vec![0; payload.len()]);
        assert_matches!(end!(pair, send).map(drop).map_err(Error::from), Ok(()) | Err(Error::CancelledByPeer));
        catch_up(pair);
        if again.is_done() {
            assert_same(&bytes(again.wait()), payload);
        }
        sink.assert_holds(&poison);
        was_over
    });
}

#[test]
fn a_cancelled_send_is_received_whole_or_not_at_all() {
    at_each_step(|pair, advance, payload| {
        let receive = pair.receiver().receive(1, vec![0; payload.len()]);
        let send = pair.out().send(1, payload.to_vec());
        advance();
        let was_over = send.is_done();
        send.cancel();
        let (mut buffer, failure) = match end!(pair, send) {
            Ok(sent) => (sent.buffer, None),
            Err(failed) => (failed.buffer, Some(failed.error)),
        };
        buffer.fill(0xdd);
        // If the first message was taken back unmatched, the receive gets this one.
        pair.out().send(1, "next").detach();
        let received = end!(pair, receive).map(|received| bytes(Ok(received))).map_err(Error::from);
        match (failure, &received) {
            (None | Some(Error::Abandoned), Ok(whole)) if whole != b"next" => assert_same(whole, payload),
            (Some(Error::Cancelled | Error::Abandoned), Ok(next)) if next == b"next" => return was_over,
            (Some(Error::Cancelled | Error::Abandoned), Err(Error::CancelledByPeer)) => {}
            (sent, received) => panic!("sent {sent:?} but received {:?}", received.as_ref().map(Vec::len)),
        }
        assert_eq!(bytes(end!(pair, pair.receiver().receive(1, vec![0; 9]))), b"next");
        was_over
    });
}

#[test]
fn both_sides_can_cancel_at_once() {
    at_each_step(|pair, advance, payload| {
        let receive = pair.receiver().receive(1, vec![0; payload.len()]);
        let send = pair.out().send(1, payload.to_vec());
        advance();
        let was_over = receive.is_done();
        send.cancel();
        receive.cancel();
        let (sent, received) = (end!(pair, send), end!(pair, receive));
        if let Ok(received) = received {
            assert_same(&received.buffer, payload);
            assert_matches!(sent.map(drop).map_err(Error::from), Ok(()) | Err(Error::Abandoned));
        }
        catch_up(pair);
        drop(pair.receiver().claim(1));
        was_over
    });
}

#[test]
fn a_cancelled_get_leaves_its_buffer_alone() {
    at_each_step(|pair, advance, payload| {
        let region = pair.receiver().context().register(payload.to_vec(), Access::READ).unwrap();
        let remote = pair.sender.context().open_remote(&region.key()).unwrap();
        let get = pair.out().get(&remote, 0, vec![0; payload.len()]);
        advance();
        let was_over = get.is_done();
        get.cancel();
        match end!(pair, get) {
            Ok(got) => assert_same(&got.buffer, payload),
            Err(mut failed) => {
                assert_eq!(failed.error, Error::Cancelled);
                failed.buffer.fill(0xdd);
                end!(pair, pair.out().flush()).unwrap();
                pair.until(|| region.is_quiet());
                assert_same(&failed.buffer, &vec![0xdd; payload.len()]);
            }
        }
        was_over
    });
}

#[test]
fn a_cancelled_put_never_reads_its_buffer_again() {
    at_each_step(|pair, advance, payload| {
        let (region, remote) = pair.region(Backing::Registered, payload.len(), Access::WRITE);
        let put = pair.out().put(&remote, 0, vec![1; payload.len()]);
        advance();
        let was_over = put.is_done();
        put.cancel();
        let (mut buffer, has_succeeded) = end!(pair, put).map_or_else(|it| (it.buffer, false), |it| (it.buffer, true));
        buffer.fill(0xdd);
        let flushed = end!(pair, pair.out().flush());
        pair.until(|| region.is_quiet());
        assert!(!contents(&region).contains(&0xdd));
        if has_succeeded {
            flushed.unwrap();
            assert_same(&contents(&region), &vec![1; payload.len()]);
        }
        was_over
    });
}

#[test]
fn a_cancelled_read_loses_nothing_of_the_stream() {
    at_each_step(|pair, advance, payload| {
        let read = pair.back().read_exact(vec![0; payload.len()]);
        let write = pair.out().write(payload.to_vec());
        advance();
        let was_over = read.is_done();
        read.cancel();
        let (mut first, held) = end!(pair, read).map_or_else(|it| (it.buffer, it.length), |it| (it.buffer, it.length));
        assert_same(&first[..held], &payload[..held]);
        first.fill(0xdd);
        let rest = pair.back().read_exact(vec![0; payload.len() - held]);
        end!(pair, write).unwrap();
        assert_same(&bytes(end!(pair, rest)), &payload[held..]);
        assert_same(&first, &vec![0xdd; payload.len()]);
        was_over
    });
}

#[test]
fn a_cancelled_read_ends_though_it_wants_more_than_was_written() {
    at_each_step(|pair, advance, payload| {
        let read = pair.back().read_exact(vec![0; payload.len() + 1]);
        let write = pair.out().write(payload.to_vec());
        advance();
        read.cancel();
        let failed = end!(pair, read).unwrap_err();
        assert_eq!(failed.error, Error::Cancelled);
        let rest = bytes(end!(pair, pair.back().read_exact(vec![0; payload.len() - failed.length])));
        assert_same(&[&failed.buffer[..failed.length], &rest].concat(), payload);
        end!(pair, write).unwrap();
        rest.is_empty()
    });
}

#[test]
fn either_side_can_cancel_while_the_other_has_stopped_polling() {
    for way in BETWEEN_TWO {
        for steps in 0..8 {
            let pair = Pair::new(way);
            let receive = pair.receiver().receive(1, vec![0; TEN_MB]);
            let send = pair.out().send(1, vec![1; TEN_MB]);
            pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
            receive.cancel();
            step_until(&[pair.receiver()], || receive.is_done());
            send.cancel();
            step_until(&[&pair.sender], || send.is_done());
            pair.assert_works();
        }
    }
}

#[test]
fn a_send_cancelled_before_it_is_matched_is_withdrawn() {
    for pair in pairs(EVERY_WAY) {
        let send = pair.out().send(1, vec![1; LARGE]);
        pair.find(|| pair.receiver().probe(1));
        send.cancel();
        assert_eq!(error(end!(pair, send)), Error::Cancelled);
        catch_up(&pair);
        assert_eq!(pair.receiver().probe(1), None);
    }
}

#[test]
fn a_claimed_message_whose_send_was_cancelled_fails() {
    for pair in pairs(EVERY_WAY) {
        let send = pair.out().send(1, vec![1; LARGE]);
        let message = pair.find(|| pair.receiver().claim(1));
        send.cancel();
        assert_eq!(error(end!(pair, send)), Error::Cancelled);
        assert_eq!(error(end!(pair, message.receive(vec![0; LARGE]))), Error::CancelledByPeer);
    }
}

#[test]
fn a_send_cancelled_in_the_queue_leaves_its_neighbours_in_order() {
    for way in TRANSPORTS {
        let (a, b) = strangers(way);
        let out = a.connect(&b.address()).unwrap();
        let [first, second, third] = ["first", "second", "third"].map(|text| out.send(1, text));
        second.cancel();
        assert_eq!(error(second.wait()), Error::Cancelled);
        for (send, text) in [(first, "first"), (third, "third")] {
            finish!([&a, &b], send).unwrap();
            assert_eq!(bytes(finish!([&a, &b], b.receive(1, vec![0; 9]))), text.as_bytes());
        }
    }
}

#[test]
fn every_operation_meets_its_deadline_when_the_peer_does_not_poll() {
    macro_rules! gives_up {
        ($pair:expr, $request:expr, $error:pat) => {
            assert_matches!(error(finish!([&$pair.sender], $request.timeout(SOON))), $error)
        };
    }
    for (pair, changes) in pairs(BETWEEN_TWO).zip(BETWEEN_TWO) {
        let (out, (_region, remote)) = (pair.out(), pair.region(Backing::Registered, TEN_MB, Access::ALL));
        gives_up!(pair, pair.sender.receive(1, ()), Error::TimedOut);
        gives_up!(pair, out.receive(1, ()), Error::TimedOut);
        gives_up!(pair, out.read(vec![0; 1]), Error::TimedOut);
        gives_up!(pair, out.send(1, vec![0; TEN_MB]), Error::TimedOut);
        gives_up!(pair, out.send_synchronous(2, "short"), Error::TimedOut | Error::Abandoned);
        gives_up!(pair, out.send_active(1, b"header", vec![0; TEN_MB]), Error::TimedOut | Error::Abandoned);
        gives_up!(pair, out.write(vec![0; TEN_MB]), Error::TimedOut);
        // With cross-memory copies, these two need nothing of the peer.
        if changes != MM {
            gives_up!(pair, out.put(&remote, 0, vec![0; TEN_MB]), Error::TimedOut | Error::Abandoned);
            gives_up!(pair, out.get(&remote, 0, vec![0; 8]), Error::TimedOut);
        }
        gives_up!(pair, out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)), Error::TimedOut | Error::Abandoned);
        gives_up!(pair, out.flush(), Error::TimedOut);
        gives_up!(pair, pair.sender.flush(), Error::TimedOut);
        pair.assert_works();
        assert_eq!(pair.receiver().probe(1), None);
    }
}

#[test]
fn connecting_closing_and_listening_meet_their_deadlines() {
    let (a, b) = strangers(TCP);
    let out = a.connect(&b.address()).unwrap();
    assert_eq!(error(finish!([&a], out.connected().timeout(SOON))), Error::TimedOut);
    let send = out.send(1, vec![1; LARGE]);
    assert_matches!(error(finish!([&a], out.close().timeout(SOON))), Error::TimedOut | Error::Abandoned);
    let listener = a.listen("127.0.0.1:0").unwrap();
    assert_eq!(error(finish!([&a], listener.ready().timeout(SOON))), Error::TimedOut);
    assert_eq!(finish!([&a, &b], b.receive(1, vec![0; LARGE])).unwrap().length, LARGE);
    finish!([&a, &b], send).unwrap();
}

#[test]
fn a_deadline_touches_only_its_own_request() {
    let pair = Pair::new(MM);
    let met = pair.receiver().receive(1, vec![0; 4]).timeout(Duration::MAX);
    let missed = pair.receiver().receive(2, ()).timeout(Duration::ZERO);
    pair.out().send(1, "ping").detach();
    assert_eq!(bytes(end!(pair, met)), b"ping");
    assert_eq!(error(end!(pair, missed)), Error::TimedOut);

    drop(pair.receiver().receive(3, ()).timeout(SOON));
    let successor = pair.receiver().receive(3, ());
    assert_eq!(error(end!(pair, pair.receiver().receive(4, ()).timeout(2 * SOON))), Error::TimedOut);
    assert!(!successor.is_done());
}
