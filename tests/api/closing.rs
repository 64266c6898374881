//! Flushing, closing and aborting endpoints, and the end of a worker.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use laneway::{Access, Class, Error, Selector};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, pattern, step_until};

use crate::rig::*;

#[test]
fn a_flush_waits_for_messages_to_arrive_but_not_to_be_matched() {
    for pair in pairs(EVERY_WAY) {
        for flush_all in [false, true] {
            (0..300).for_each(|tag| pair.out().send(tag, vec![1; 2000]).detach());
            let long = pair.out().send(300, vec![1; LARGE]);
            end!(pair, if flush_all { pair.sender.flush() } else { pair.out().flush() }).unwrap();
            assert_eq!(std::iter::from_fn(|| pair.receiver().claim(Selector::ANY)).count(), 301);
            end!(pair, long).unwrap();
        }
    }
}

#[test]
fn a_close_waits_for_the_endpoints_operations() {
    for pair in pairs(BETWEEN_TWO) {
        let (send, named) = (pair.out().send(1, pattern(1, LARGE)), pair.out().receive(1, ()));
        let close = pair.out().close();
        assert_eq!(error(end!(pair, named)), Error::Closed);
        assert_eq!(error(end!(pair, pair.out().send(1, ()))), Error::Closed);
        assert_eq!(pair.out().error(), Some(Error::Closed));
        pair.settle();
        assert!(!close.is_done());
        assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; LARGE]))), &pattern(1, LARGE));
        end!(pair, close).unwrap();
        assert!(send.is_done() && send.wait().is_ok());
        assert_eq!(error(end!(pair, pair.back().receive(1, ()))), Error::PeerClosed);
    }
}

#[test]
fn a_close_while_connecting_still_delivers_and_the_messages_outlive_it() {
    for way in TRANSPORTS {
        let (a, b) = strangers(way);
        let (out, address) = (a.connect(&b.address()).unwrap(), a.address());
        (0..3).for_each(|tag| out.send(tag, "kept").detach());
        finish!([&a, &b], out.close()).unwrap();
        settle(&[&a, &b]);
        let first = finish!([&b], b.receive(0, vec![0; 4])).unwrap();
        assert_eq!(bytes(finish!([&b], b.endpoint(first.source).receive(1, vec![0; 4]))), b"kept");
        assert_eq!(bytes(finish!([&b], b.connect(&address).unwrap().receive(2, vec![0; 4]))), b"kept");
    }
}

#[test]
fn the_peer_can_go_on_sending_after_a_close() {
    for pair in pairs(BETWEEN_TWO) {
        end!(pair, pair.out().close()).unwrap();
        pair.settle();
        assert_eq!(pair.back().error(), None);
        assert_carries([pair.receiver(), &pair.sender], pair.back());
        end!(pair, pair.back().close()).unwrap();
    }
}

#[test]
fn an_endpoint_to_itself_closes_and_opens_again() {
    for way in [SELF, MM, TCP] {
        let (worker, _) = strangers(way);
        for pause in 0..6 {
            let myself = worker.connect(&worker.address()).unwrap();
            assert_carries([&worker, &worker], myself);
            finish!([&worker], myself.close()).unwrap();
            (0..pause).for_each(|_| _ = worker.progress());
        }
        worker.connect(&worker.address()).unwrap().abort();
        assert_carries([&worker, &worker], worker.connect(&worker.address()).unwrap());
    }
}

#[test]
fn closing_and_connecting_again_in_any_interleaving_loses_and_reorders_nothing() {
    let numbered = |number: u32| number.to_le_bytes().repeat(if number % 5 == 4 { 20_000 } else { 1 });
    for way in [MM, TCP, MM_AND_TCP] {
        for seed in 0..60 {
            println!("\nseed {seed}, where + connects, - closes, > sends, and a bare name makes progress");
            let (a, b) = strangers(way);
            let (workers, mut random) = ([&a, &b], fastrand::Rng::with_seed(seed));
            let (mut ends, mut sends, mut closes) = ([None, None], [Vec::new(), Vec::new()], Vec::new());
            let mut receives = [Vec::new(), Vec::new()];
            for _ in 0..150 {
                let side = random.usize(..2);
                let connect = || workers[side].connect(&workers[1 - side].address()).unwrap();
                let action = random.u8(..8 + seed as u8 % 4 * 8);
                print!("{}{} ", ["a", "b"][side], ["+", "-", "-", ">"].get(usize::from(action)).unwrap_or(&""));
                match action {
                    0 => _ = ends[side].get_or_insert_with(connect),
                    1 | 2 => closes.extend(ends[side].take().map(|end| end.close())),
                    3 => {
                        let payload = numbered(sends[side].len() as u32);
                        sends[side].push(ends[side].get_or_insert_with(connect).send(1, payload));
                        receives[side].push(workers[1 - side].receive(1, vec![0; 80_000]));
                    }
                    _ => _ = workers[side].progress(),
                }
            }
            sends.into_iter().flatten().for_each(|send| drop(finish!(workers, send).unwrap()));
            for receives in receives {
                let received: Vec<_> = receives.into_iter().map(|receive| bytes(finish!(workers, receive))).collect();
                let order: Vec<_> = received.iter().map(|payload| payload[0]).collect();
                assert!(order.is_sorted(), "they came in the order {order:?}");
                (0..).zip(received).for_each(|(number, payload)| assert_same(&payload, &numbered(number)));
            }
            for close in closes {
                assert_matches!(finish!(workers, close).map(drop).map_err(Error::from), Ok(()) | Err(Error::Abandoned));
            }
        }
    }
}

#[test]
fn a_directed_receive_works_again_once_the_peer_has_reconnected() {
    for pair in pairs(TRANSPORTS) {
        end!(pair, pair.out().close()).unwrap();
        assert_eq!(error(end!(pair, pair.back().receive(1, ()))), Error::PeerClosed);
        let again = pair.sender.connect(&pair.receiver().address()).unwrap();
        assert_ne!(again.id(), pair.out().id());
        assert_carries(pair.workers(), again);
        let receive = pair.back().receive(1, vec![0; 5]);
        again.send(1, "again").detach();
        assert_eq!(bytes(end!(pair, receive)), b"again");
    }
}

#[test]
fn an_abort_at_any_step_ends_every_request_on_both_sides() {
    for way in BETWEEN_TWO {
        for steps in 0..10 {
            let pair = Pair::new(way);
            let (out, back) = (pair.out(), pair.back());
            let wildcard = pair.receiver().receive(9, ());
            let moving = [out, back].map(|end| [end.receive(1, vec![0; 4 * LARGE]), end.send(1, vec![1; 4 * LARGE])]);
            let [ours, theirs] = [out, back]
                .map(|end| [end.receive(2, vec![0; 1]), end.read(vec![0; 1]), end.send_synchronous(3, vec![0; 1])]);
            pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
            out.abort();
            ours.into_iter().for_each(|request| assert_eq!(error(end!(pair, request)), Error::Closed));
            theirs.into_iter().for_each(|request| assert_matches!(error(end!(pair, request)), Error::PeerLost(_)));
            for request in moving.into_iter().flatten() {
                match end!(pair, request) {
                    Ok(whole) => assert_same(&whole.buffer, &vec![1; 4 * LARGE]),
                    Err(failed) => assert_matches!(failed.error, Error::Closed | Error::PeerLost(_)),
                }
            }
            assert!(!wildcard.is_done());
            assert_matches!(back.error(), Some(Error::PeerLost(_)));
            end!(pair, back.close()).unwrap();
            assert_carries(pair.workers(), pair.sender.connect(&pair.receiver().address()).unwrap());
        }
    }
}

#[test]
fn connecting_straight_after_an_abort_starts_afresh() {
    for way in BETWEEN_TWO {
        let (a, b) = strangers(way);
        for steps in 0..12 {
            let doomed = a.connect(&b.address()).unwrap();
            doomed.send(1, ()).detach();
            [&a, &b].iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
            doomed.abort();
            let fresh = a.connect(&b.address()).unwrap();
            assert_carries([&a, &b], fresh);
            fresh.abort();
        }
    }
}

#[test]
fn completed_sends_outlive_their_worker_and_the_rest_fail() {
    for pair in pairs([MM, MM_TWO_COPIES, TCP, TCP_FRAMES]) {
        let [(sender, out), (receiver, back)] = pair.split();
        let (out, back) = (sender.endpoint(out), receiver.endpoint(back));
        let (tell, told) = mpsc::channel();
        let waiting = [back.receive(1000, vec![]), back.send(1, vec![0; LARGE])];
        (0..50).for_each(|tag| _ = finish!([&sender, &receiver], out.send(tag, ())).unwrap());
        out.send(50, vec![0; LARGE]).then(move |_, outcome| tell.send(error(outcome)).unwrap());
        drop(sender);
        assert_eq!(told.try_recv(), Ok(Error::Closed));
        waiting.into_iter().for_each(|request| assert_eq!(error(finish!([&receiver], request)), Error::PeerClosed));
        (0..50).for_each(|tag| _ = finish!([&receiver], back.receive(tag, ())).unwrap());
        assert_eq!(error(finish!([&receiver], back.receive(50, vec![0; LARGE]))), Error::PeerClosed);
        assert_eq!(error(finish!([&receiver], back.send(1, ()))), Error::PeerClosed);
    }
}

#[test]
fn routes_can_be_asked_for_after_the_peer_has_closed() {
    for pair in pairs([MM, TCP]) {
        let (_region, remote) = pair.region(Backing::Registered, 8, Access::ALL);
        let [(worker, out), (peer, _)] = pair.split();
        let out = worker.endpoint(out);
        let control_lane = || out.explain(Class::HOST, Class::HOST).map(|it| it.control_lane);
        let routes = || [out.route(8), out.route(LARGE as u64), out.route_of_put(&remote, 8), control_lane()];
        let before = routes().map(Result::unwrap);
        drop(peer);
        assert_eq!(error(finish!([&worker], out.lost())), Error::PeerClosed);
        assert_eq!(routes(), before.map(Ok));
    }
}

#[test]
fn closing_a_worker_waits_for_its_detached_sends() {
    for way in BETWEEN_TWO {
        let (a, b) = strangers(&[way, &[("close_timeout", "60s")]].concat());
        let (out, lengths) = (a.connect(&b.address()).unwrap(), [[3000; 500].as_slice(), &[LARGE, 8]].concat());
        lengths.iter().for_each(|&length| out.send(1, vec![7; length]).detach());
        let closing = thread::spawn(move || a.close());
        for length in lengths {
            assert_same(&bytes(b.receive(1, vec![0; length]).timeout(DEADLINE).wait()), &vec![7; length]);
        }
        find(&[&b], || closing.is_finished().then_some(()));
        closing.join().unwrap().unwrap();
    }
}

#[test]
fn closing_a_worker_gives_up_on_a_send_that_nobody_receives() {
    for way in TRANSPORTS {
        let [(sender, out), _receiver] = Pair::new(&[way, &[("close_timeout", "50ms")]].concat()).split();
        sender.endpoint(out).send(1, vec![0; LARGE]).detach();
        assert_eq!(sender.close(), Err(Error::TimedOut));
    }
}

#[test]
fn an_impatient_close_loses_nothing_whose_receiver_is_only_computing() {
    const PATIENCE: Duration = Duration::from_millis(1);
    for (way, dials, is_stream) in [MM, TCP].into_iter().flat_map(|it| [0, 1, 2, 3].map(|at| (it, at > 1, at % 2 > 0)))
    {
        let (sender, receiver) = strangers(way);
        let (workers, listener) = ([&sender, &receiver], receiver.listen("127.0.0.1:0").unwrap());
        let (out, back) = if dials {
            let out = sender.dial(&listener.address().to_string(), &[]).unwrap();
            (out, find(&workers, || listener.try_next()).accept(&[]).unwrap())
        } else {
            (sender.connect(&receiver.address()).unwrap(), receiver.connect(&sender.address()).unwrap())
        };
        assert_carries(workers, out);
        let (sink, out) = (vec![0; 4 * LARGE], out.id());
        let receive = if is_stream { back.read_exact(sink) } else { receiver.receive(1, sink) };
        let leaving = thread::spawn(move || {
            let (out, source) = (sender.endpoint(out), pattern(1, 4 * LARGE));
            if is_stream { out.write(source) } else { out.send(1, source) }.detach();
            out.send(2, vec![0; LARGE]).detach();
            out.close_within(PATIENCE).timeout(DEADLINE).wait().unwrap();
        });
        thread::sleep(100 * PATIENCE);
        assert_same(&bytes(finish!([&receiver], receive)), &pattern(1, 4 * LARGE));
        step_until(&[&receiver], || leaving.is_finished());
        leaving.join().unwrap();
    }
}

#[test]
fn no_failure_that_nobody_saw_hides_behind_a_flush_or_a_close() {
    // A put that times out half-way.
    let pair = Pair::new(TCP);
    let (region, remote) = pair.region(Backing::Registered, 64 * LARGE, Access::ALL);
    let put = pair.out().put(&remote, 0, vec![1; 64 * LARGE]);
    let (id, mut first) = (put.id(), [0]);
    put.detach();
    pair.until(|| region.read(0, &mut first).is_ok() && first == [1]);
    pair.sender.cancel(id);
    assert_eq!(error(end!(pair, pair.out().flush())), Error::Abandoned);

    // A write that the peer declines as it closes its own endpoint.
    pair.out().write(vec![1; LARGE]).detach();
    pair.until(|| pair.back().readable() > 0);
    end!(pair, pair.back().close()).unwrap();
    assert_eq!(error(end!(pair, pair.out().flush())), Error::PeerClosed);

    // A get whose target leaves.
    let [(sender, out), (receiver, _)] = pair.split();
    let out = sender.endpoint(out);
    out.get(&remote, 0, vec![0; 8]).detach();
    drop(receiver);
    step_until(&[&sender], || out.error().is_some());
    assert_matches!(error(finish!([&sender], out.close())), Error::PeerClosed | Error::PeerLost(_));
}

#[test]
fn closing_a_dead_endpoint_spares_the_receives_of_its_successor() {
    for pair in pairs(TRANSPORTS) {
        let old = pair.out();
        pair.back().abort();
        pair.until(|| old.error().is_some());
        let new = pair.sender.connect(&pair.receiver().address()).unwrap();
        let receive = new.receive(1, vec![0; 4]);
        old.abort();
        pair.receiver().connect(&pair.sender.address()).unwrap().send(1, "kept").detach();
        assert_eq!(bytes(end!(pair, receive)), b"kept");
    }
}
