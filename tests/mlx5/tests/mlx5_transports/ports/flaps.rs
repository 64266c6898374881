//! A port that goes down while links are set up, or more than once.

use std::time::{Duration, Instant};

use laneway_plugin_api::abi::{Entry, Event};
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Head, Posted};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Control, INFINIBAND};

use super::{connect, poll, ports_with_keepalive};
use crate::datagrams::{UD_MLX5, UD_VERBS};
use crate::rig::{assert_same, bytes};
use crate::setup::*;

const CONNECTED: [Entry; 2] = [laneway_rc_mlx5::entry, laneway_dc_mlx5::entry];
const FLAP: Duration = Duration::from_millis(50);
/// The least keepalive, and how long the firmware's retries then take.
const WARY: Duration = Duration::from_millis(100);
const RETRIES: Duration = Duration::from_nanos(1 << 30);

/// The data of the next event of a kind.
fn next(port: &mut Port, kind: u16) -> Vec<u8> {
    let mut found = None;
    step_until(&[], || {
        found = poll(port, kind).pop();
        found.is_some()
    });
    found.unwrap()
}

/// Polls for a while, in which there must be no event of a kind.
fn assert_none(port: &mut Port, kind: u16, time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        assert!(poll(port, kind).is_empty());
    }
}

fn assert_refuses(near: &mut Port, far: &Port) {
    let refusal = near.connect(far.address()).unwrap_err();
    assert!(refusal.text().contains("cable"), "{refusal}");
}

#[test]
#[ignore = "needs libmlx5"]
fn a_flap_at_any_step_of_set_up_only_delays_the_link() {
    let control = Control::take();
    for (entry, cut) in CONNECTED.into_iter().flat_map(|entry| [0, 1, 2].map(|cut| (entry, cut))) {
        let [mut near, mut far] = ports_with_keepalive(entry, Duration::from_secs(10));
        let step = |number, port: &mut Port, call: &dyn Fn(&mut Port) -> u32, outcome| {
            if number == cut {
                control.unplug(NEAR, true);
                assert_none(port, outcome, FLAP);
            }
            let link = call(port);
            if number == cut {
                assert_none(port, outcome, FLAP);
                control.unplug(NEAR, false);
            }
            (link, next(port, outcome))
        };
        let (link, call) = step(0, &mut near, &|near| near.connect(far.address()).unwrap(), Event::SETUP);
        let (_, answer) = step(1, &mut far, &|far| far.setup(None, &call).unwrap(), Event::SETUP);
        step(2, &mut near, &|near| near.setup(Some(link), &answer).unwrap(), Event::LINK_UP);
        assert!(near.send(link, Head(1, 2), b"first", false) == Posted::Done);
        assert_eq!(next(&mut far, Event::FRAME), b"first");
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_flap_before_connecting_loses_nothing_though_the_workers_sleep() {
    const LENGTH: usize = 300_000;
    let control = Control::take();
    control.keep_hardware_time();
    for transport in [VERBS, RC, DC, UD_VERBS, UD_MLX5] {
        for cut in INFINIBAND {
            println!("{transport} with {cut:?} cut");
            let [ours, theirs] = INFINIBAND.map(|device| worker_on(device, transport, &[]));
            let nap = || [&ours, &theirs].map(|worker| worker.wait(Some(Duration::from_millis(5))));
            control.unplug(cut, true);
            let (endpoint, start) = (ours.connect(&theirs.address()).unwrap(), Instant::now());
            let (send, receive) = (endpoint.send(1, pattern(1, LENGTH)), theirs.receive(1, vec![0; LENGTH]));
            while start.elapsed() < 4 * FLAP {
                nap();
            }
            assert!(!receive.is_done() && endpoint.error().is_none(), "{:?}", endpoint.error());
            control.unplug(cut, false);
            step_until(&[], || {
                nap();
                receive.is_done()
            });
            assert_same(&bytes(receive.wait()), &pattern(1, LENGTH));
            finish!([&ours, &theirs], send).unwrap();
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_port_that_stays_down_ends_the_links_that_wait_and_then_refuses_at_once() {
    let control = Control::take();
    for entry in [laneway_rc_mlx5::entry, laneway_dc_mlx5::entry, laneway_ud_mlx5::entry] {
        let ([mut near, far], start) = (ports_with_keepalive(entry, WARY), Instant::now());
        control.unplug(NEAR, true);
        near.connect(far.address()).unwrap();
        next(&mut near, Event::LINK_DOWN);
        assert!(start.elapsed() >= WARY);
        std::thread::sleep(RETRIES);
        assert_refuses(&mut near, &far);
        control.unplug(NEAR, false);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_port_with_no_links_knows_how_long_it_has_been_down() {
    let control = Control::take();
    let [mut near, far] = ports_with_keepalive(laneway_rc_mlx5::entry, WARY);
    control.unplug(NEAR, true);
    std::thread::sleep(FLAP);
    (0..1000).for_each(|_| drop(poll(&mut near, Event::LINK_DOWN)));
    std::thread::sleep(RETRIES);
    assert_refuses(&mut near, &far);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_second_flap_just_as_the_wait_for_the_first_ends_loses_nothing() {
    let control = Control::take();
    control.keep_hardware_time();
    let [mut near, mut far] = ports_with_keepalive(laneway_rc_mlx5::entry, WARY);
    let link = connect(&mut near, &mut far);
    [true, false].into_iter().for_each(|is_unplugged| control.unplug(NEAR, is_unplugged));
    std::thread::sleep(FLAP);
    let start = Instant::now();
    poll(&mut near, Event::LINK_DOWN);
    // The port looks at its events here, and is not due to again until that wait has ended.
    std::thread::sleep((RETRIES - Duration::from_millis(7)).saturating_sub(start.elapsed()));
    poll(&mut near, Event::LINK_DOWN);
    control.unplug(NEAR, true);
    assert_none(&mut near, Event::LINK_DOWN, FLAP);
    control.unplug(NEAR, false);
    assert!(near.send(link, Head(1, 2), b"after", false) == Posted::Done);
    assert_eq!(next(&mut far, Event::FRAME), b"after");
}
