//! Cables that are pulled.

use std::time::{Duration, Instant};

use laneway::{Class, Error};
use laneway_testing::pair::{pattern, step_until, worker};

use crate::guest::{BEYOND_KEEPALIVE, Guest, RXE0, WARY, refusal};
use crate::processes::{MIB, assert_says};
use crate::rig::{Pair, assert_matches, assert_same, end, error};

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_transfer_outlives_the_rail_that_is_not_its_control_lane() {
    let guest = Guest::enter();
    let both = || worker(&[RXE0, WARY, &[("devices", "rxe0,rxe1,lo")]].concat());
    let pair = Pair::join(both(), Some(both()));
    let table = pair.out().explain(Class::HOST, Class::HOST).unwrap();
    let cable = usize::from(table.control_lane.contains("rxe0"));
    let (first, second) = (&format!("rxe{}", 1 - cable), &format!("rxe{cable}"));
    assert!(!table.control_lane.contains(second), "{}", table.control_lane);
    let carried = |device: &str| -> u64 {
        let lanes = pair.back().counters().unwrap().lanes;
        lanes.iter().filter(|it| it.lane.contains(device)).map(|it| it.received_bytes).sum()
    };

    let payload = pattern(1, 16 * MIB);
    let post = || (pair.out().send(1, payload.clone()), pair.receiver().receive(1, vec![0; payload.len()]));
    // A rail's link opens on first use, and a transfer does not wait for it.
    let start = Instant::now();
    while carried(second) == 0 {
        assert!(start.elapsed() < laneway_testing::pair::DEADLINE, "the second rail never opens");
        let (send, receive) = (pair.out().send(1, payload[..MIB].to_vec()), pair.receiver().receive(1, vec![0; MIB]));
        end!(pair, receive).and(end!(pair, send)).unwrap();
    }
    pair.assert_works();

    let (before, (send, receive)) = (carried(second), post());
    pair.until(|| carried(second) > before || receive.is_done());
    assert!(!receive.is_done(), "the second rail was never used");
    // Within one device packets need no cable, so the transfer waits until the sender has given the port up.
    let (_pulled, start) = (guest.pull(cable as _), Instant::now());
    step_until(&[&pair.sender], || start.elapsed() > BEYOND_KEEPALIVE);
    assert_same(&end!(pair, receive).unwrap().buffer, &payload);
    end!(pair, send).unwrap();
    assert!(carried(first) > carried(second));
    let rejected = pair.back().explain(Class::HOST, Class::HOST).unwrap().rejected;
    assert!(rejected.iter().any(|it| it.candidate.contains(second) && it.reason.contains("cable")), "{rejected:?}");
    pair.assert_works();
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_pulled_cable_ends_an_idle_link_at_both_ends_and_the_port_works_again_later() {
    let guest = Guest::enter();
    let pair = guest.pair(WARY);
    let pulled = guest.pull(0);
    assert_matches!(error(end!(pair, pair.out().receive(1, ()))), Error::PeerLost(why) if why.contains("cable"));
    assert_matches!(error(end!(pair, pair.back().receive(1, ()))), Error::PeerLost(why) if why.contains("not answer"));
    assert_says(refusal(&pair.sender, pair.receiver()), &["the port is down"]);

    drop(pulled);
    let [(sender, _), (receiver, _)] = pair.split();
    Pair::join(sender, Some(receiver)).assert_works();
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_cable_that_is_put_back_within_the_keepalive_loses_nothing() {
    let guest = Guest::enter();
    let pair = guest.pair(&[]);
    let (pulled, start) = (guest.pull(0), Instant::now());
    let sends = [pair.out(), pair.back()].map(|from| from.send(1, pattern(1, MIB)));
    let receives = [pair.out(), pair.back()].map(|at| at.receive(1, vec![0; MIB]));
    pair.until(|| start.elapsed() > Duration::from_secs(9));
    assert!(!receives.iter().any(|receive| receive.is_done()));
    drop(pulled);
    receives.into_iter().for_each(|receive| assert_same(&end!(pair, receive).unwrap().buffer, &pattern(1, MIB)));
    sends.into_iter().for_each(|send| drop(end!(pair, send).unwrap()));
}
