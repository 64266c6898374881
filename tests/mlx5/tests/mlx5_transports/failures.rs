//! Error completions, and peers that go away.

mod endings;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use laneway::{Access, AtomicOp, Endpoint, Error, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Census, Control, INFINIBAND, syndrome};

use crate::rig::{assert_carries, assert_matches, assert_same, bytes, contents, error, find};
use crate::setup::*;

const WARY: Changes = &[("rc_mlx5.keepalive", "100ms"), ("dc_mlx5.keepalive", "100ms"), ("dc_mlx5.initiators", "1")];
const SIZES: [usize; 6] = [8, 150, 5000, 20_000, 300_000, 8];

/// Starts one of each operation, waits for all to end, and checks those that succeed. Tells whether all did.
fn work(workers: [&Worker; 2], out: Endpoint, back: Endpoint) -> bool {
    let region = workers[1].context().register(vec![0; 50_000], Access::ALL | Access::ADAPTER_ATOMIC).unwrap();
    region.write(8, &pattern(1, 10_000)).unwrap();
    let remote = workers[0].context().open_remote(&region.key()).unwrap();
    let receives = SIZES.map(|size| back.receive(1, vec![0; size]));
    let sends = SIZES.map(|size| out.send(1, pattern(size as u64, size)));
    let (put, get) = (out.put(&remote, 20_000, pattern(2, 30_000)), out.get(&remote, 8, vec![0; 10_000]));
    let (atomic, flush) = (out.fetch_atomic(&remote, 0, AtomicOp::Add(7_u64)), out.flush());

    let mut is_whole = sends.map(|send| finish!(workers, send).is_ok()) == [true; SIZES.len()];
    for (size, receive) in SIZES.into_iter().zip(receives) {
        is_whole &=
            finish!(workers, receive).map(|done| assert_same(&bytes(Ok(done)), &pattern(size as u64, size))).is_ok();
    }
    is_whole &= finish!(workers, put).is_ok();
    is_whole &= finish!(workers, get).map(|done| assert_same(&done.buffer, &pattern(1, 10_000))).is_ok();
    is_whole &= finish!(workers, atomic).map(|done| assert_eq!(done.value, 0)).is_ok();
    is_whole & finish!(workers, flush).map(|_| assert_same(&contents(&region)[20_000..], &pattern(2, 30_000))).is_ok()
}

#[test]
#[ignore = "needs libmlx5"]
fn an_error_completion_at_any_step_ends_its_link_and_no_other() {
    const SYNDROMES: [u8; 4] = [syndrome::RETRIES_EXCEEDED, syndrome::REMOTE_ACCESS, syndrome::LOCAL_PROTECTION, 0x7f];
    let control = Control::take();
    for transport in [RC, DC] {
        // The bystander's device is that of the hub, so that its packets are known by their two ends.
        let [hub, bystander] = [(); 2].map(|()| worker_on(NEAR, transport, WARY));
        let spared = meet(&hub, &bystander);
        let (mut step, mut failures) = (0, 0);
        loop {
            let victim = worker_on(FAR, transport, WARY);
            let out = meet(&hub, &victim);
            let back = victim.connect(&hub.address()).unwrap();
            let (has_struck, mut left) = (Arc::new(AtomicBool::new(false)), step);
            let strike = has_struck.clone();
            control.watch(move |packet| {
                left -= i32::from(packet.from != packet.to);
                (left == -1 && !strike.swap(true, SeqCst)).then_some(SYNDROMES[step as usize % SYNDROMES.len()])
            });
            // These wait for the initiator that is about to fail.
            let sends: Vec<_> = (0..100_u64).map(|serial| spared.send_copy(2, &serial.to_le_bytes())).collect();
            let is_whole = work([&hub, &victim], out, back);
            control.watch(|_| None);

            for (serial, send) in (0_u64..).zip(sends) {
                finish!([&hub, &bystander], send).unwrap();
                assert_eq!(bytes(finish!([&hub, &bystander], bystander.receive(2, vec![0; 8]))), serial.to_le_bytes());
            }
            if !has_struck.load(SeqCst) {
                assert!(is_whole);
                break;
            }
            for end in [out, back] {
                assert_matches!(find(&[&hub, &victim], || end.error()), Error::PeerLost(_));
                end.abort();
            }
            (step, failures) = (step + 1, failures + i32::from(!is_whole));
        }
        println!("{transport}: {failures} of {step} errors failed a request");
        assert!(failures > 10);
        assert_carries([&hub, &bystander], spared);
    }
    assert_eq!(INFINIBAND.map(|device| control.census(device)), [Census::default(); 2]);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_pulled_cable_fails_both_ends_though_they_sleep_and_a_new_link_works() {
    let control = Control::take();
    for transport in [RC, DC] {
        let pair = pair_on(INFINIBAND, transport, WARY);
        pair.assert_works();
        control.unplug(FAR, true);
        for (worker, end, cause) in [(&pair.sender, pair.out(), "does not answer"), (pair.receiver(), pair.back(), "")]
        {
            let receive = end.receive(1, ());
            step_until(&[], || receive.is_done() || (worker.wait(Some(Duration::from_secs(30))) && receive.is_done()));
            assert_matches!(error(receive.wait()), Error::PeerLost(why) if why.contains(cause));
            end.abort();
        }
        control.unplug(FAR, false);
        assert_carries(pair.workers(), meet(&pair.sender, pair.receiver()));
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn unloading_the_driver_fails_a_sleepers_links_and_lets_it_sleep_again() {
    let control = Control::take();
    for transport in [RC, DC, VERBS] {
        let pair = pair_on(INFINIBAND, transport, &[]);
        pair.assert_works();
        let (worker, receive) = (&pair.sender, pair.out().receive(1, ()));
        control.unload_driver();
        step_until(&[], || worker.wait(Some(Duration::from_millis(100))) && receive.is_done());
        assert_matches!(error(receive.wait()), Error::PeerLost(why) if why.contains("removed"));
        step_until(&[worker], || worker.arm().unwrap() && !is_woken_within(worker, 50));
    }
}

/// A target lets a peer read after its link has ended, when the buffer is its owner's again.
#[test]
#[ignore = "needs libmlx5"]
fn a_buffer_that_an_abort_has_handed_back_is_never_received() {
    const LENGTH: usize = 300_000;
    let _control = Control::take();
    for transport in [RC, DC] {
        let pair = pair_on(INFINIBAND, transport, &[("route", "get")]);
        let region = pair.sender.context().register(vec![1; LENGTH], Access::ALL).unwrap();
        let send = pair.out().send(1, region.slice(0..LENGTH).unwrap());
        let message = pair.find(|| pair.receiver().claim(1));
        pair.settle();
        pair.out().abort();
        assert!(finish!([&pair.sender], send).is_err());
        region.write(0, &vec![2; LENGTH]).unwrap();
        assert!(finish!([pair.receiver()], message.receive(vec![0; LENGTH])).is_err());
    }
}
