//! The suite that every plugin must pass.

use laneway_conformance::Subject;
use laneway_plugin_api::abi::Entry;
use mlx5_stand_in::{Control, Device, INFINIBAND, ROCE};

use crate::datagrams::BadNetwork;

fn check(entry: Entry, device: Device, changes: &[(&str, &str)]) {
    // SAFETY: the plugin is built with this very ABI.
    let subject = unsafe { Subject::link(entry, &format!("{}:1", device.name())) }.unwrap();
    let report = changes.iter().fold(subject, |subject, (name, value)| subject.with(name, value)).run();
    println!("{report}");
    assert!(report.conforms());
}

#[test]
#[ignore = "needs libmlx5"]
fn rc_mlx5_conforms() {
    let _control = Control::take();
    check(laneway_rc_mlx5::entry, INFINIBAND[0], &[]);
}

#[test]
#[ignore = "needs libmlx5"]
fn rc_mlx5_conforms_on_roce_with_shared_doorbells() {
    let control = Control::take();
    control.exhaust_doorbell_pages();
    check(laneway_rc_mlx5::entry, ROCE[0], &[]);
}

#[test]
#[ignore = "needs libmlx5"]
fn dc_mlx5_conforms() {
    let _control = Control::take();
    check(laneway_dc_mlx5::entry, INFINIBAND[0], &[]);
}

#[test]
#[ignore = "needs libmlx5"]
fn dc_mlx5_conforms_on_roce_with_one_initiator() {
    let _control = Control::take();
    check(laneway_dc_mlx5::entry, ROCE[0], &[("dc_mlx5.initiators", "1")]);
}

/// On a good network, and then on a bad one. One case waits out the keepalive.
fn check_datagrams(entry: Entry, keepalive: &str) {
    let control = Control::take();
    check(entry, INFINIBAND[0], &[(keepalive, "2s")]);
    let network = BadNetwork::start(&control);
    check(entry, ROCE[0], &[(keepalive, "2s")]);
    network.assert_it_did_each();
}

#[test]
#[ignore = "needs libmlx5"]
fn ud_verbs_conforms() {
    check_datagrams(laneway_ud_verbs::entry, "ud_verbs.keepalive");
}

#[test]
#[ignore = "needs libmlx5"]
fn ud_mlx5_conforms() {
    check_datagrams(laneway_ud_mlx5::entry, "ud_mlx5.keepalive");
}
