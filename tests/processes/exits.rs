//! Sends need no further call from their sender, and a fork harms nothing.

use std::thread::sleep;
use std::time::{Duration, Instant};

use laneway::{Access, Error};
use laneway_testing::pair::{DEADLINE, pattern, worker};
use laneway_testing::sandbox::{Child, alone};

use crate::rig::*;

/// A peer posts messages while this side does not poll, names those that completed, drops its worker and exits.
fn outlast_the_sender(transport: Changes, lengths: &[usize], polls_after_the_exit: bool) {
    println!("{transport:?}, {} messages", lengths.len());
    let ours = worker(transport);
    let (mut sender, endpoint) = connected_peer(&ours, transport, |worker, endpoint, line| {
        line.hear();
        let sends: Vec<_> = (0..).zip(lengths).map(|(tag, &length)| endpoint.send(tag, pattern(tag, length))).collect();
        serve_for(worker, Duration::from_millis(20));
        line.say(&sends.into_iter().map(|send| u8::from(send.is_done() && send.wait().is_ok())).collect::<Vec<_>>());
        line.hear();
    });
    sender.line.say(b"send");
    let completed = sender.line.hear();
    assert_eq!(completed[0], 1);
    // A socket that is closed with unread input discards its output.
    endpoint.send(0, "never read").detach();
    sender.line.say(b"exit");
    let leaving = if polls_after_the_exit {
        sender.join();
        None
    } else {
        sleep(Duration::from_millis(200));
        Some(sender)
    };
    // So that the first sign of the exit is a failed send.
    for _ in 0..2 {
        endpoint.send(0, "too late").detach();
        sleep(Duration::from_millis(5));
    }
    for (tag, &length) in (0..).zip(lengths).filter(|&(tag, _)| completed[tag as usize] == 1) {
        assert!(end(endpoint.receive(tag, vec![0; length])).unwrap().buffer == pattern(tag, length));
    }
    // A full lane has no room for the goodbye.
    let error = end(endpoint.receive(u64::MAX, ())).unwrap_err().error;
    assert!(error == Error::PeerClosed || (completed.contains(&0) && matches!(error, Error::PeerLost(_))), "{error}");
    leaving.into_iter().for_each(Child::join);
}

#[test]
fn completed_sends_arrive_though_the_receiver_polls_only_after_the_exit() {
    alone(|| {
        for transport in [MM, MM_BY_FRAMES, TCP] {
            outlast_the_sender(transport, &[8, 0, 1000, 5000, 8], true);
            outlast_the_sender(transport, &[8; 500], true);
        }
    });
}

#[test]
fn completed_sends_arrive_from_a_sender_that_exits_with_full_buffers() {
    alone(|| {
        for transport in [MM, MM_BY_FRAMES, TCP] {
            outlast_the_sender(transport, &[8, 1000, 100, 3000, 100_000].repeat(200), false);
        }
    });
}

#[test]
fn completed_sends_reach_a_slow_receiver_that_still_sends_as_their_sender_leaves() {
    const MESSAGES: u64 = 300;
    const LENGTH: usize = 64 << 10;
    alone(|| {
        for (transport, exits) in [MM, MM_BY_FRAMES, TCP].into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let ours = worker(transport);
            let (sender, endpoint) = connected_peer(&ours, transport, |_, endpoint, _| {
                let sends: Vec<_> = (0..MESSAGES).map(|tag| endpoint.send(tag, pattern(tag, LENGTH))).collect();
                sends.into_iter().for_each(|send| drop(end(send).unwrap()));
                if exits {
                    end(endpoint.close()).unwrap();
                    // SAFETY: it ends a forked child, with its worker as it is.
                    unsafe { libc::_exit(0) };
                }
            });
            for tag in 0..MESSAGES {
                endpoint.send(0, "never read").detach();
                sleep(Duration::from_millis(1));
                receive_pattern(&ours, tag, LENGTH);
            }
            sender.join();
        }
    });
}

#[test]
fn a_few_sends_followed_by_computation_all_leave_at_once() {
    const HALO: [usize; 6] = [8, 8, 512, 512, 2048, 2048];
    alone(|| {
        for transport in [TCP, MM] {
            let ours = worker(transport);
            let (mut sender, endpoint) = connected_peer(&ours, transport, |worker, endpoint, line| {
                for _ in 0..20 {
                    (0..).zip(HALO).for_each(|(tag, length)| endpoint.send(tag, pattern(tag, length)).detach());
                    line.hear();
                    receive_pattern(worker, 9, 8);
                }
            });
            for _ in 0..20 {
                (0..).zip(HALO).for_each(|(tag, length)| _ = receive_pattern(&ours, tag, length));
                sender.line.say(b"all here");
                send_pattern(endpoint, 9, 8);
            }
            sender.join();
        }
    });
}

#[test]
fn a_forked_child_that_drops_all_that_it_inherited_does_no_harm() {
    alone(|| {
        for transport in [MM, TCP] {
            let mut ours = Some(worker(transport));
            let (mut peer, endpoint) = connected_peer(ours.as_ref().unwrap(), transport, |worker, endpoint, line| {
                send_pattern(endpoint, 1, 8);
                let large = endpoint.send(2, pattern(2, 4 * MIB));
                line.say(b"sent");
                let region = worker.context().open_remote(&line.hear()).unwrap();
                assert_eq!(region.mapped().is_some(), transport == MM);
                assert_eq!(end(endpoint.get(&region, 0, vec![0; 4])).unwrap().buffer, b"kept");
                receive_pattern(worker, 3, 4 * MIB);
                end(large).unwrap();
                echo(worker);
            });
            let (id, parent) = (endpoint.id(), ours.as_ref().unwrap());
            peer.line.hear();
            let mut region = Some(parent.context().allocate(4096, Access::ALL).unwrap());
            region.as_ref().unwrap().write(0, b"kept").unwrap();
            let mut held = Some((
                parent.listen("127.0.0.1:0").unwrap(),
                endpoint.receive(2, vec![0; 4 * MIB]),
                endpoint.send(3, pattern(3, 4 * MIB)),
            ));
            serve_until(parent, || parent.probe(1).is_some());
            Child::fork(|_| drop((held.take(), region.take()))).join();
            let (listener, receive, send) = held.unwrap();
            std::net::TcpStream::connect(listener.address()).unwrap();
            drop(listener);
            send.detach();
            receive.then(|_, received| assert!(received.unwrap().buffer == pattern(2, 4 * MIB)));

            let child = Child::fork(|_| {
                ours.take().unwrap().close().unwrap();
                let own = worker(&[]);
                own.connect(&own.address()).unwrap().send(1, pattern(1, 8)).detach();
                receive_pattern(&own, 1, 8);
            });
            child.join();
            let ours = ours.unwrap();
            peer.line.say(&region.as_ref().unwrap().key());
            receive_pattern(&ours, 1, 8);
            try_out(&ours, ours.endpoint(id));
            peer.join();
        }
    });
}

#[test]
fn a_forked_child_does_not_hide_the_death_of_its_parent() {
    alone(|| {
        for transport in [MM, TCP] {
            let ours = worker(transport);
            let (mut peer, endpoint) = connected_peer(&ours, transport, |_, _, line| {
                let _orphan = Child::fork(|_| {
                    line.say(b"forked");
                    line.hear();
                    line.say(b"still here");
                });
                sleep(DEADLINE);
            });
            peer.line.hear();
            peer.kill();
            let killed = Instant::now();
            assert!(matches!(end(endpoint.receive(1, ())).unwrap_err().error, Error::PeerLost(_)));
            assert!(killed.elapsed() < Duration::from_secs(1));
            peer.line.say(b"leave");
            assert_eq!(peer.line.hear(), b"still here");
        }
    });
}
