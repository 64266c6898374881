//! Links that lose their way for a while, and what a link's end leaves behind.

use std::time::{Duration, Instant};

use laneway::Error;
use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Head, Posted};
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::datagrams::{UD_MLX5, UD_VERBS};
use crate::ports::{connect, poll, ports_of};
use crate::rig::{assert_matches, assert_same, bytes, end};
use crate::setup::*;

#[test]
#[ignore = "needs libmlx5"]
fn a_link_that_flaps_for_the_keepalive_loses_nothing() {
    // The retries for this much end 0.45 s later, which a loaded machine may need to put the cable back.
    const KEEPALIVE: Duration = Duration::from_millis(1700);
    const LENGTH: usize = 300_000;
    let control = Control::take();
    control.keep_hardware_time();
    for transport in [VERBS, RC, DC, UD_VERBS, UD_MLX5] {
        let pair = pair_on(INFINIBAND, transport, &[(&format!("{transport}.keepalive"), &format!("{KEEPALIVE:?}"))]);
        control.unplug(FAR, true);
        let start = Instant::now();
        let sends = [pair.out(), pair.back()].map(|from| from.send(1, pattern(1, LENGTH)));
        let receives = [pair.out(), pair.back()].map(|at| at.receive(1, vec![0; LENGTH]));
        pair.until(|| start.elapsed() > KEEPALIVE);
        assert!(!receives.iter().any(|receive| receive.is_done()));
        control.unplug(FAR, false);
        receives.into_iter().for_each(|receive| assert_same(&bytes(end!(pair, receive)), &pattern(1, LENGTH)));
        sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_cut_is_noticed_within_twice_the_keepalive_though_the_firmware_has_a_least_timeout() {
    // It leaves a loaded machine most of a second, and twice it is short of seven of the firmware's timeouts.
    const KEEPALIVE: Duration = Duration::from_millis(1550);
    let control = Control::take();
    control.keep_hardware_time();
    let pair = pair_on(INFINIBAND, RC, &[("rc_mlx5.keepalive", "1550ms")]);
    control.unplug(FAR, true);
    let start = Instant::now();
    // With a request under way, the time is that of its retries alone.
    let _sends = [pair.out(), pair.back()].map(|from| from.send(1, ()));
    pair.until(|| pair.out().error().is_some() || pair.back().error().is_some());
    assert!(start.elapsed() > KEEPALIVE, "{:?}", start.elapsed());
    pair.until(|| pair.out().error().is_some() && pair.back().error().is_some());
    assert!(start.elapsed() < 2 * KEEPALIVE, "{:?}", start.elapsed());
    assert_matches!(pair.out().error(), Some(Error::PeerLost(why)) if why.contains("does not answer"));
    assert_matches!(pair.back().error(), Some(Error::PeerLost(why)) if why.contains("cable"));
}

/// Ends more links, one after another, than a port has receive buffers at first. A frame must still get through.
fn outlast_links([mut near, mut far]: [Port; 2]) {
    for _ in 0..300 {
        let link = connect(&mut near, &mut far);
        step_until(&[], || {
            poll(&mut near, Event::FRAME);
            near.send(link, Head(1, 2), b"frame", false) == Posted::Done
        });
        step_until(&[], || poll(&mut far, Event::FRAME) == [b"frame"]);
        near.close(link, false);
        let mut ends = 0;
        step_until(&[], || {
            ends += poll(&mut near, Event::LINK_DOWN).len() + poll(&mut far, Event::LINK_DOWN).len();
            ends == 2
        });
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_receive_that_is_flushed_late_is_not_lost() {
    let control = Control::take();
    control.delay_flushes(Duration::from_millis(5));
    outlast_links(ports_of(laneway_rc_mlx5::entry));
}

#[test]
#[ignore = "needs libmlx5"]
fn receives_that_a_driver_drops_are_replaced() {
    let control = Control::take();
    control.pose_as_broadcom();
    outlast_links(ports_of(laneway_rc_verbs::entry));
}
