//! verbs;ofi_rxm on soft-RoCE, with the system's libfabric and rdma-core.

use laneway_testing::pair::worker;

use crate::operations::run_up_to;
use crate::processes::Changes;
use crate::rig::Pair;
use crate::setup::conforms;

/// Fails anywhere but in the guest, since these tests must not touch another network.
fn on_device(device: &str) -> [(&str, &str); 3] {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(host.trim(), "soft-roce", "this is not the guest; use .ci/suites/libfabric");
    [("transports", "libfabric"), ("libfabric.providers", "verbs;ofi_rxm"), ("devices", device)]
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn verbs_conforms() {
    conforms(&on_device("rxe0"));
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn verbs_carries_every_operation() {
    for forced in [&[][..], &[("route", "get"), ("rendezvous_threshold", "0")]] as [Changes; 2] {
        let [sender, receiver] = ["rxe0", "rxe1"].map(|device| worker(&[&on_device(device), forced].concat()));
        let (route, longest) = if forced.is_empty() { ("libfabric/", 64 << 10) } else { ("libfabric/ get", 256) };
        run_up_to(&Pair::join(sender, Some(receiver)), route, longest);
    }
}
