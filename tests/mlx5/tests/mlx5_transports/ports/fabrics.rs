//! What a fabric, a host or another vendor's adapter needs of a port.

use std::collections::BTreeSet;

use laneway_testing::pair::pattern;
use laneway_testing::sandbox::alone;
use mlx5_stand_in::{Control, INFINIBAND, ROCE};

use crate::rig::{assert_same, bytes, end};
use crate::setup::*;

#[test]
#[ignore = "needs libmlx5"]
fn roce_has_the_class_of_the_settings_or_else_the_ports_or_else_106() {
    let control = Control::take();
    for transport in [VERBS, RC, DC] {
        for (setting, classes) in [("auto", [106, 160]), ("0", [0, 0]), ("0x68", [104, 104])] {
            control.forget_usage();
            pair_on(ROCE, transport, &[(&format!("{transport}.traffic_class"), setting)]).assert_works();
            let found: BTreeSet<_> = control.routes().iter().map(|route| (route.from, route.traffic_class)).collect();
            assert_eq!(found, ROCE.into_iter().zip(classes).collect());
        }
    }
    control.forget_usage();
    pair_on(INFINIBAND, VERBS, &[("rc_verbs.gid_index", "0")]).assert_works();
    assert_eq!(control.routes().iter().map(|route| route.traffic_class).max(), Some(0));
}

#[test]
#[ignore = "needs libmlx5"]
fn the_first_links_of_different_workers_have_different_flow_labels() {
    let control = Control::take();
    for transport in [VERBS, DC] {
        control.forget_usage();
        for _ in 0..16 {
            let [ours, theirs] = ROCE.map(|device| worker_on(device, transport, &[]));
            meet(&ours, &theirs);
        }
        let labels: BTreeSet<_> = control.routes().iter().map(|route| route.flow_label).collect();
        // Two of 32 may be the same by chance.
        assert!(labels.len() >= 29, "{labels:?}");
    }
}

/// Whether each ring is kept from a forked child.
fn fork_advice(control: &Control) -> BTreeSet<bool> {
    let (maps, rings) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), control.rings());
    let (mut advice, mut has_ring) = (BTreeSet::new(), false);
    for line in maps.lines() {
        let mut bounds = line.split(['-', ' ']).map_while(|digits| usize::from_str_radix(digits, 16).ok());
        if let Some((start, end)) = bounds.next().zip(bounds.next()) {
            has_ring = rings.iter().any(|ring| (start..end).contains(ring));
        } else if has_ring && line.starts_with("VmFlags:") {
            advice.insert(line.split(' ').any(|flag| flag == "dc"));
        }
    }
    advice
}

#[test]
#[ignore = "needs libmlx5"]
fn a_kernel_that_would_share_the_rings_with_a_forked_child_is_told_not_to() {
    alone(|| {
        let control = Control::take();
        control.age_kernel();
        let pair = pair_on(INFINIBAND, VERBS, &[]);
        pair.assert_works();
        assert_eq!(fork_advice(&control), [true].into());
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn an_adapter_that_takes_less_inline_is_used_to_its_limit_and_asked_only_once() {
    let control = Control::take();
    control.pose_as_broadcom();
    let pair = pair_on(INFINIBAND, VERBS, &[("rc_verbs.keepalive", "1h")]);
    pair.settle();
    let packets = record(&control);
    pair.out().send(1, pattern(1, 80)).detach();
    assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; 80]))), &pattern(1, 80));
    assert!(packets.lock().unwrap().iter().any(|packet| packet.length >= 80 && packet.is_inline));

    let refused = control.usage(NEAR).queue_pairs_refused;
    meet(&pair.sender, &worker_on(FAR, VERBS, &[]));
    assert!(refused > 0 && control.usage(NEAR).queue_pairs_refused == refused);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_frame_of_48_bytes_arrives_in_its_completion() {
    let control = Control::take();
    for transport in [RC, DC] {
        let pair = pair_on(INFINIBAND, transport, &[]);
        pair.settle();
        for length in 0..=49 {
            control.forget_usage();
            pair.out().send(1, pattern(2, length)).detach();
            assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; length]))), &pattern(2, length));
            assert_eq!(control.usage(FAR).scattered, usize::from(length <= 48), "{length} bytes");
        }
    }
}
