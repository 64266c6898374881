//! Peers that die, that do not poll, and that are many.

use std::time::{Duration, Instant};

use laneway::{Access, AtomicOp, Error};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, PATIENCE, alone};

use crate::guest::{BEYOND_KEEPALIVE, Guest, RXE0, RXE1, WARY};
use crate::processes::*;
use crate::rig::{assert_matches, assert_same, error};

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_killed_peer_fails_each_request_and_spares_other_peers() {
    let _guest = Guest::enter();
    alone(|| {
        let ours = worker(RXE0);
        let (bystander, spared) = connected_peer(&ours, RXE1, |worker, _, _| echo(worker));
        let (victim, endpoint) = connected_peer(&ours, RXE1, |worker, _, line| drop(serve_and_hear(worker, line)));
        let long: Vec<_> = (0..8).map(|tag| endpoint.send(tag, vec![1; MIB])).collect();
        let receives: Vec<_> = (0..300).map(|tag| endpoint.receive(tag, vec![0; 8])).collect();
        victim.kill();
        let short: Vec<_> = (0..300).map(|tag| endpoint.send_synchronous(tag, vec![1; 8])).collect();
        for request in long.into_iter().chain(receives).chain(short) {
            assert_matches!(error(end(request)), Error::PeerLost(_));
        }
        try_out(&ours, spared);
        drop(ours);
        bystander.join();
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_sleeper_on_an_idle_link_notices_a_kill_though_the_peers_forked_child_lives_on() {
    let _guest = Guest::enter();
    alone(|| {
        let ours = worker(&[RXE0, WARY].concat());
        let (mut victim, endpoint) = connected_peer(&ours, RXE1, |worker, _, line| {
            // It ends with the test, which holds the other end of the line.
            let _heir = Child::fork(|_| drop(line.hear()));
            line.say(b"forked");
            serve_for(worker, PATIENCE);
        });
        serve_and_hear(&ours, &mut victim.line);
        serve_for(&ours, Duration::from_millis(200));
        victim.kill();
        assert_matches!(error(end(endpoint.receive(1, ()))), Error::PeerLost(why) if why.contains("does not answer"));
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_stopped_peer_is_not_dead_and_its_regions_still_serve() {
    // More than the window, and too long to share a request.
    const MESSAGES: u64 = 300;
    const LENGTH: usize = 1100;
    let _guest = Guest::enter();
    alone(|| {
        let ours = worker(&[RXE0, WARY].concat());
        let (mut peer, endpoint) = connected_peer(&ours, RXE1, |worker, _, line| {
            let region = worker.context().register(vec![0; MIB], Access::ALL | Access::ADAPTER_ATOMIC).unwrap();
            line.say(&region.key());
            (0..MESSAGES).for_each(|tag| _ = receive_pattern(worker, tag, LENGTH));
            assert_same(&contents(&region)[8..], &pattern(1, MIB - 8));
        });
        let remote = ours.context().open_remote(&serve_and_hear(&ours, &mut peer.line)).unwrap();
        // A flush vouches for messages too, which only the peer's worker can do.
        end(endpoint.flush()).unwrap();
        peer.stop();

        end(endpoint.put(&remote, 8, pattern(1, MIB - 8))).unwrap();
        end(endpoint.atomic(&remote, 0, AtomicOp::Add(5_u64))).unwrap();
        end(endpoint.flush()).unwrap();
        assert_eq!(end(endpoint.fetch_atomic(&remote, 0, AtomicOp::Xor(1_u64))).unwrap().value, 5);
        assert_same(&end(endpoint.get(&remote, 8, vec![0; MIB - 8])).unwrap().buffer, &pattern(1, MIB - 8));

        let sends: Vec<_> = (0..MESSAGES).map(|tag| endpoint.send(tag, pattern(tag, LENGTH))).collect();
        serve_for(&ours, BEYOND_KEEPALIVE);
        assert!(endpoint.error().is_none() && !sends.iter().all(|send| send.is_done()));
        peer.resume();
        sends.into_iter().for_each(|send| drop(end(send).unwrap()));
        drop(ours);
        peer.join();
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn senders_that_overflow_the_shared_receive_queue_wait_for_its_owner() {
    // Together, their windows are more than the queue can ever hold.
    const SENDERS: usize = 12;
    const MESSAGES: u64 = 190;
    let guest = Guest::enter();
    let [first, receiver] = guest.workers(WARY);
    let senders: Vec<_> = (0..SENDERS).map(|_| first.context().worker().unwrap()).collect();
    let everyone: Vec<_> = senders.iter().chain([&receiver]).collect();
    let endpoints: Vec<_> = senders.iter().map(|sender| sender.connect(&receiver.address()).unwrap()).collect();
    endpoints.iter().for_each(|endpoint| _ = finish!(everyone, endpoint.flush()).unwrap());

    for (tag, endpoint) in (0..).zip(&endpoints) {
        for serial in 0..MESSAGES {
            endpoint.send_copy(tag, &serial.to_le_bytes()).detach();
            // With no burst, each takes a buffer of its own.
            senders[tag as usize].progress();
        }
    }
    let start = Instant::now();
    step_until(&everyone[..SENDERS], || start.elapsed() > BEYOND_KEEPALIVE);
    for tag in 0..SENDERS as u64 {
        for serial in 0..MESSAGES {
            assert_eq!(finish!(everyone, receiver.receive(tag, vec![0; 8])).unwrap().buffer, serial.to_le_bytes());
        }
    }
    assert!(endpoints.iter().all(|endpoint| endpoint.error().is_none()));
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn atomics_that_verbs_lacks_lose_no_update_to_a_rival() {
    let guest = Guest::enter();
    let [first, owner] = guest.workers(&[]);
    let second = first.context().worker().unwrap();
    let region = owner.context().register(vec![0; 8], Access::ADAPTER_ATOMIC | Access::READ).unwrap();
    let remote = first.context().open_remote(&region.key()).unwrap();
    let rivals = [&first, &second].map(|rival| rival.connect(&owner.address()).unwrap());
    rivals.iter().for_each(|rival| _ = finish!([&first, &second, &owner], rival.connected()).unwrap());

    let set = |bit: usize| rivals[bit % 2].fetch_atomic(&remote, 0, AtomicOp::Or(1_u64 << bit));
    let requests: Vec<_> = (0..64).map(set).collect();
    let mut found: Vec<_> =
        requests.into_iter().map(|request| finish!([&first, &second], request).unwrap().value.count_ones()).collect();
    found.sort();
    assert_eq!(found, (0..64).collect::<Vec<_>>());
    assert_eq!(contents(&region), [0xff; 8]);
}
