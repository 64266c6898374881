//! Which of `rc_verbs`' sends are held back to share a request. The software adapter shows each request.

use laneway_testing::pair::pattern;
use mlx5_stand_in::{Control, INFINIBAND, syndrome};

use crate::rig::{Pair, assert_same, bytes, end};
use crate::setup::*;

fn quiet_pair() -> Pair {
    let pair = pair_on(INFINIBAND, VERBS, &[("rc_verbs.keepalive", "1h")]);
    pair.assert_works();
    // Whatever burst that ended with, a short one follows it.
    pair.out().send(2, ()).detach();
    pair.settle();
    pair
}

#[test]
#[ignore = "needs libmlx5"]
fn a_short_burst_leaves_at_once_and_a_long_one_shares_a_request() {
    let control = Control::take();
    let pair = quiet_pair();
    // The sends of each burst, how many are done at once, and how many requests carry them.
    for (sends, done, requests) in [(8, 8, 8), (100, 8, 9), (100, 0, 1), (2, 0, 1), (2, 2, 2)] {
        let packets = record(&control);
        let burst: Vec<_> = (0..sends).map(|serial: u64| pair.out().send_copy(1, &serial.to_le_bytes())).collect();
        assert_eq!(burst.iter().filter(|send| send.is_done()).count(), done);
        pair.sender.progress();
        control.run();
        assert!(burst.iter().all(|send| send.is_done()));
        assert_eq!(packets.lock().unwrap().len(), requests);
        for serial in 0..sends {
            assert_eq!(bytes(end!(pair, pair.receiver().receive(1, vec![0; 8]))), serial.to_le_bytes());
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn frames_keep_their_order_in_and_out_of_bundles() {
    let _control = Control::take();
    let pair = quiet_pair();
    let sizes = || (0..1500).map(|serial| (serial, serial as usize * 37 % if serial % 500 < 250 { 50 } else { 1300 }));
    let sends: Vec<_> = sizes().map(|(serial, size)| pair.out().send(1, pattern(serial, size))).collect();
    for (serial, size) in sizes() {
        assert_same(&bytes(end!(pair, pair.receiver().receive(1, vec![0; size]))), &pattern(serial, size));
    }
    sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
}

#[test]
#[ignore = "needs libmlx5"]
fn arming_releases_what_is_held() {
    let control = Control::take();
    let pair = quiet_pair();
    let packets = record(&control);
    (0..20).for_each(|_| pair.out().send(1, ()).detach());
    assert!(!pair.sender.arm().unwrap(), "the held sends are still to be reported");
    control.run();
    assert_eq!(packets.lock().unwrap().len(), 9);
}

#[test]
#[ignore = "needs libmlx5"]
fn held_sends_end_with_their_link() {
    let control = Control::take();
    let pair = quiet_pair();
    control.watch(|_| Some(syndrome::RETRIES_EXCEEDED));
    // Some are held at every poll, until the link has gone.
    let mut sends = Vec::new();
    pair.until(|| {
        sends.extend((0..20).map(|_| pair.out().send(1, ())));
        pair.out().error().is_some()
    });
    assert!(sends.iter().all(|send| send.is_done()));
}
