//! Cables that are pulled.

use laneway::{Class, Error};
use laneway_testing::pair::{pattern, worker};

use crate::guest::{Guest, RXE0, WARY, refusal};
use crate::processes::{MIB, assert_says};
use crate::rig::{Pair, assert_matches, assert_same, end, error};

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_transfer_outlives_the_rail_that_is_not_its_control_lane() {
    let guest = Guest::enter();
    let both = || worker(&[RXE0, &[("devices", "rxe0,rxe1,lo")]].concat());
    let pair = Pair::join(both(), Some(both()));
    let table = pair.out().explain(Class::HOST, Class::HOST).unwrap();
    assert!(!table.control_lane.contains("rxe1"), "{}", table.control_lane);
    let carried = |device: &str| -> u64 {
        let lanes = pair.back().counters().unwrap().lanes;
        lanes.iter().filter(|it| it.lane.contains(device)).map(|it| it.received_bytes).sum()
    };

    let payload = pattern(1, 16 * MIB);
    let post = || (pair.out().send(1, payload.clone()), pair.receiver().receive(1, vec![0; payload.len()]));
    // A rail's link opens on first use, and a transfer does not wait for it.
    let start = std::time::Instant::now();
    while carried("rxe1") == 0 {
        assert!(start.elapsed() < laneway_testing::pair::DEADLINE, "the second rail never opens");
        let (send, receive) = (pair.out().send(1, payload[..MIB].to_vec()), pair.receiver().receive(1, vec![0; MIB]));
        end!(pair, receive).and(end!(pair, send)).unwrap();
    }
    pair.assert_works();

    let (before, (send, receive)) = (carried("rxe1"), post());
    pair.until(|| carried("rxe1") > before || receive.is_done());
    assert!(!receive.is_done(), "the second rail was never used");
    let _pulled = guest.pull(1);
    assert_same(&end!(pair, receive).unwrap().buffer, &payload);
    end!(pair, send).unwrap();
    assert!(carried("rxe0") > carried("rxe1"));
    let rejected = pair.back().explain(Class::HOST, Class::HOST).unwrap().rejected;
    assert!(rejected.iter().any(|it| it.candidate.contains("rxe1") && it.reason.contains("cable")), "{rejected:?}");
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
