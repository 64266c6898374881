//! What is particular to dynamic connections.

use std::collections::{BTreeMap, BTreeSet};

use laneway::{Class, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Census, Control, INFINIBAND};

use crate::rig::{assert_carries, assert_same, bytes, end, settle};
use crate::setup::*;

#[test]
#[ignore = "needs libmlx5"]
fn two_hundred_and_fifty_six_peers_share_eight_initiators_fairly_in_fixed_memory() {
    const MESSAGES: u64 = 100;
    let control = Control::take();
    let (peers, hub) = (crowd(256, DC), worker_on(NEAR, DC, &[("dc_mlx5.initiators", "8")]));
    let mut endpoints: Vec<_> = peers[..16].iter().map(|peer| meet(&hub, peer)).collect();
    let with_few = control.census(NEAR);
    endpoints.extend(peers[16..].iter().map(|peer| meet(&hub, peer)));
    assert_eq!(with_few, Census { connected: 0, initiators: 8, targets: 1, ..with_few });

    // Each peer is offered all its messages before the next is offered any.
    let packets = record(&control);
    for (number, endpoint) in (0_u64..).zip(&endpoints) {
        (0..MESSAGES).for_each(|serial| endpoint.send_copy(1, &(number << 32 | serial).to_le_bytes()).detach());
    }
    let last = endpoints.iter().map(|endpoint| endpoint.send(1, ())).collect::<Vec<_>>();
    step_until(&[&hub], || last.iter().all(|send| send.is_done()));
    for (number, peer) in (0_u64..).zip(&peers) {
        for serial in 0..MESSAGES {
            assert_eq!(
                bytes(finish!([&hub, peer], peer.receive(1, vec![0; 8]))),
                (number << 32 | serial).to_le_bytes()
            );
        }
    }
    assert_eq!(control.census(NEAR), with_few);

    let packets = packets.lock().unwrap().clone();
    assert_eq!(packets.iter().map(|packet| packet.sender).collect::<BTreeSet<_>>().len(), 8);
    let mut spans = BTreeMap::new();
    for (at, packet) in packets.iter().enumerate() {
        spans.entry(packet.receiver).or_insert((at, at)).1 = at;
    }
    // The first eight had the pool to themselves. Of the others, all have begun before any has finished.
    let mut spans: Vec<_> = spans.into_values().collect();
    spans.sort();
    assert_eq!(spans.len(), 256);
    assert!(spans[8..].iter().all(|&(_, end)| end > spans[255].0));

    // And all answer at once, through the one target.
    let everyone: Vec<&Worker> = peers.iter().chain([&hub]).collect();
    let answer = |(number, peer): (u64, &Worker)| {
        peer.connect(&hub.address()).unwrap().send(2, pattern(number, 40_000)).detach()
    };
    (0..).zip(&peers).for_each(answer);
    let receives: Vec<_> = endpoints.iter().map(|endpoint| endpoint.receive(2, vec![0; 40_000])).collect();
    (0..).zip(receives).for_each(|(number, it)| assert_same(&bytes(finish!(everyone, it)), &pattern(number, 40_000)));
}

#[test]
#[ignore = "needs libmlx5"]
fn a_sleeper_is_woken_for_each_links_turn() {
    let _control = Control::take();
    let (peers, hub) =
        (crowd(12, DC), worker_on(NEAR, DC, &[("dc_mlx5.initiators", "2"), ("dc_mlx5.keepalive", "1h")]));
    let endpoints: Vec<_> = peers.iter().map(|peer| meet(&hub, peer)).collect();
    settle(&peers.iter().chain([&hub]).collect::<Vec<_>>());
    let sends: Vec<_> = endpoints.iter().flat_map(|to| (0..60).map(|_| to.send_copy(1, b"x"))).collect();
    // Some links give up their place in line.
    sends[4 * 60..8 * 60].iter().for_each(|send| send.cancel());
    while !sends.iter().all(|send| send.is_done()) {
        if !hub.progress() && hub.arm().unwrap() {
            assert!(is_woken_within(&hub, 10_000), "the sender was not woken");
        }
    }
    assert_carries([&hub, &peers[5]], endpoints[5]);
    peers.iter().for_each(|peer| _ = peer.progress());
}

#[test]
#[ignore = "needs libmlx5"]
fn a_message_is_never_put_since_a_target_cannot_stop_that() {
    let _control = Control::take();
    let pair = pair_on(INFINIBAND, DC, &[("route", "put")]);
    let explanation = pair.out().explain(Class::HOST, Class::HOST).unwrap();
    assert!(explanation.thresholds.iter().all(|row| !row.route.as_ref().unwrap().contains("put")));
    assert!(explanation.rejected.iter().any(|it| it.candidate.contains("put") && it.reason.contains("after its link")));
    pair.assert_works();
}

#[test]
#[ignore = "needs libmlx5"]
fn an_active_message_of_exactly_two_frames_arrives_once_and_can_be_answered_with_zero_copy_forced() {
    const SEND: u8 = 0x0b;
    /// A frame with its head.
    const FULL: usize = 8192 + 64;
    let control = Control::take();
    let mut has_met_two_full_frames = false;
    // Zero copy from the first byte contradicts having no rendezvous, so one of the two gives way.
    for changes in [&[("rendezvous_threshold", "inf"), ("route", "get")][..], &[("rendezvous_threshold", "inf")]] {
        let pair = pair_on(INFINIBAND, DC, changes);
        let inbox = pair.inbox(5);
        for length in 2 * FULL - 64..=2 * FULL {
            let (payload, packets) = (pattern(length as u64, length), record(&control));
            let send = pair.out().send_active(5, b"header", payload.clone());
            let message = pair.find(|| inbox.try_recv().ok()).resume(pair.receiver()).unwrap();
            let frames = packets.lock().unwrap().clone().into_iter().filter(|it| it.opcode == SEND && it.length > 8);
            has_met_two_full_frames |= frames.map(|packet| packet.length).eq([FULL; 2]);

            let source = message.source();
            assert_eq!(message.header(), b"header");
            assert_same(&bytes(end!(pair, message.receive(vec![0; length]))), &payload);
            end!(pair, send).unwrap();
            source.send(6, "reply").detach();
            assert_eq!(bytes(end!(pair, pair.out().receive(6, vec![0; 9]))), b"reply");
            assert!(inbox.try_recv().is_err());
        }
    }
    assert!(has_met_two_full_frames);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_worker_has_an_initiator_for_each_peer_up_to_thirty_two() {
    let control = Control::take();
    let (peers, hub) = (crowd(34, DC), worker_on(NEAR, DC, &[]));
    for (count, peer) in (1..).zip(&peers) {
        meet(&hub, peer);
        assert_eq!(control.census(NEAR).initiators, count.min(32));
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn an_adapter_that_allows_initiators_fewer_reads_is_asked_for_fewer() {
    let control = Control::take();
    control.limit_dc_reads(4);
    pair_on(INFINIBAND, DC, &[]).assert_works();
}
