//! The settings that choose a way through the fabric.

use laneway_testing::pair::{step_until, worker};

use crate::guest::{Guest, RXE0, RXE1, refusal, run};
use crate::processes::assert_says;

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_chosen_partition_level_and_class_carry_messages() {
    let guest = Guest::enter();
    let changes = [("rc_verbs.gid_index", "1"), ("rc_verbs.pkey", "0x7fff"), ("rc_verbs.service_level", "3")];
    guest.pair(&[&changes[..], &[("rc_verbs.traffic_class", "106")]].concat()).assert_works();
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_setting_that_cannot_work_is_named() {
    let _guest = Guest::enter();
    let peer = worker(RXE1);
    for (name, value, words) in [
        ("rc_verbs.gid_index", "0", "this port is on RoCE v2 over IPv6, and the peer's on RoCE v2 over IPv4"),
        ("rc_verbs.gid_index", "9", "the port has no GID 9"),
        ("rc_verbs.gid_index", "first", "gid_index cannot be \"first\""),
        ("rc_verbs.pkey", "0x8002", "not in the partition 0x8002"),
        ("rc_verbs.service_level", "16", "service_level cannot be 16"),
    ] {
        assert_says(refusal(&worker(&[RXE0, &[(name, value)]].concat()), &peer), &[words]);
    }
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_gid_whose_place_was_given_to_another_is_not_sent_from() {
    let _guest = Guest::enter();
    let change = |verb, address, ending| {
        run("ip", &["address", verb, address, "dev", "roce0"]);
        let entry = || std::fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/gids/2").unwrap_or_default();
        step_until(&[], || entry().trim().ends_with(ending));
    };
    change("add", "192.0.2.17/24", ":0211");
    let (ours, peer) = (worker(&[RXE0, &[("rc_verbs.gid_index", "2")]].concat()), worker(RXE1));
    change("delete", "192.0.2.17/24", ":0000");
    change("add", "192.0.2.18/24", ":0212");
    let why = refusal(&ours, &peer);
    change("delete", "192.0.2.18/24", ":0000");
    assert_says(why, &["the port's GID has changed"]);
}
