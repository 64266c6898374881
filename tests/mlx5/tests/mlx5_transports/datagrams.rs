//! `ud_verbs` and `ud_mlx5`: on a bad network, after failures, and as the carriers of set-up.

mod adapter;
#[allow(dead_code, unused_imports, reason = "it serves more tests than these")]
#[path = "../mlx5_rings/client/mod.rs"]
mod client;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use laneway::{Class, Operation};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until};
use laneway_testing::sandbox::alone;
use laneway_verbs::sys::{IBV_FORK_DISABLED, Library};
use mlx5_stand_in::{Control, Fate, INFINIBAND, MANAGEMENT, RAILS, ROCE, syndrome};

use crate::operations::run_up_to;
use crate::rig::{Pair, assert_same, bytes, end};
use crate::setup::*;
use crate::topology::worker_in;

pub const UD_VERBS: &str = "ud_verbs";
pub const UD_MLX5: &str = "ud_mlx5";
const BOTH: [&str; 2] = [UD_VERBS, UD_MLX5];

/// Loses 5% of the datagrams, repeats 5% and holds a quarter back.
pub struct BadNetwork(Arc<[AtomicUsize; 3]>);

impl BadNetwork {
    pub fn start(control: &Control) -> BadNetwork {
        let counts = Arc::<[AtomicUsize; 3]>::default();
        let (kept, mut state) = (counts.clone(), 1_u64);
        control.mistreat_datagrams(move |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let (kind, fate) = match (state >> 33) % 20 {
                0 => (0, Fate::Lost),
                1 => (1, Fate::Repeated),
                2..7 => (2, Fate::Late(Duration::from_micros(state >> 55))),
                _ => return Fate::Delivered,
            };
            kept[kind].fetch_add(1, Relaxed);
            fate
        });
        BadNetwork(counts)
    }

    pub fn assert_it_did_each(&self) {
        assert!(self.0.iter().all(|count| count.load(Relaxed) > 10), "{:?}", self.0);
    }
}

fn control_lane(pair: &Pair) -> String {
    pair.out().explain(Class::HOST, Class::HOST).unwrap().control_lane
}

fn has_tcp_socket() -> bool {
    let is_tcp = |descriptor| {
        let (mut protocol, mut length) = (0, size_of::<i32>() as libc::socklen_t);
        // SAFETY: the call writes no more than `length` bytes, and only asks about the descriptor.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PROTOCOL, (&raw mut protocol).cast(), &mut length)
        };
        protocol == libc::IPPROTO_TCP
    };
    (3..1024).any(is_tcp)
}

#[test]
#[ignore = "needs libmlx5"]
fn every_operation_works_on_a_bad_network() {
    let control = Control::take();
    for (transport, devices) in [(UD_VERBS, INFINIBAND), (UD_MLX5, INFINIBAND), (UD_MLX5, ROCE)] {
        let network = BadNetwork::start(&control);
        run_up_to(&pair_on(devices, transport, &[]), &format!("{transport}/"), 256 << 10);
        network.assert_it_did_each();
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn they_carry_the_set_up_of_connections_with_no_tcp() {
    alone(|| {
        let control = Control::take();
        for (carrier, carried) in [(UD_VERBS, VERBS), (UD_MLX5, RC), (UD_MLX5, DC)] {
            for devices in [INFINIBAND, ROCE] {
                control.forget_usage();
                let pair = pair_on(devices, &format!("{carried},{carrier}"), &[]);
                pair.assert_works();
                assert!(control_lane(&pair).starts_with(carried), "{}", control_lane(&pair));
                assert!(control.usage(devices[0]).datagrams_sent > 0 && !has_tcp_socket());
            }
        }
        let _with_tcp = worker_on(NEAR, RC, &[]);
        assert!(has_tcp_socket());
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn ud_mlx5_is_used_only_if_named_and_then_before_ud_verbs() {
    let control = Control::take();
    for (transports, chosen, queue_pairs) in [("^mm,rc_verbs", UD_VERBS, 1), ("ud_verbs,ud_mlx5", UD_MLX5, 2)] {
        let pair = pair_on(INFINIBAND, transports, &[]);
        assert!(control_lane(&pair).starts_with(chosen), "{}", control_lane(&pair));
        assert_eq!(control.census(NEAR).datagram, queue_pairs);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn connections_come_first_on_a_slow_port_too() {
    on_machine("dgx", || {
        let _control = Control::take();
        for (transports, chosen) in [("rc_verbs,ud_verbs", VERBS), ("rc_mlx5,ud_mlx5", RC)] {
            let lane = control_lane(&pair_on([MANAGEMENT, RAILS[0]], transports, &[]));
            assert!(lane.starts_with(chosen), "{lane}");
        }
    });
}

/// The core starts a lane every 50 ms until one answers, so six take 0.3 s. There are 81.
#[test]
#[ignore = "needs libmlx5"]
fn on_isolated_rails_few_lanes_are_tried_before_one_answers() {
    on_machine("dgx-rails", || {
        let control = Control::take();
        for (transports, chosen) in [("rc_verbs,ud_verbs", VERBS), ("rc_mlx5,ud_mlx5", RC), (UD_VERBS, UD_VERBS)] {
            for sockets in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                let [ours, theirs] = sockets.map(|socket| worker_in(socket, &[("transports", transports)]));
                let (ways, start) = (Arc::new(Mutex::new(BTreeSet::new())), Instant::now());
                let kept = ways.clone();
                control.watch(move |packet| {
                    kept.lock()
                        .unwrap()
                        .insert([packet.sender.min(packet.receiver), packet.sender.max(packet.receiver)]);
                    None
                });
                let pair = Pair::join(ours, Some(theirs));
                let lanes = ways.lock().unwrap().len();
                println!("{transports} between the sockets {sockets:?} tried {lanes} lanes in {:?}", start.elapsed());
                assert!((1..=6).contains(&lanes));
                assert!(control_lane(&pair).starts_with(chosen) && !has_tcp_socket());
                pair.assert_works();
            }
        }
    });
}

/// The fabric passes only what bears the settings of `[rc_verbs]`, so no datagram arrives.
#[test]
#[ignore = "needs libmlx5"]
fn tcp_sets_rc_verbs_up_where_only_that_has_the_fabrics_settings() {
    let control = Control::take();
    control.mistreat_datagrams(|_| Fate::Lost);
    let changes = [
        ("rc_verbs.gid_index", "0"),
        ("rc_verbs.pkey", "0xffff"),
        ("rc_verbs.service_level", "3"),
        ("rc_verbs.traffic_class", "104"),
        // To wait for the datagrams to give up would pass the tests' deadline.
        ("ud_verbs.keepalive", "1h"),
    ];
    for devices in [INFINIBAND, ROCE] {
        let pair = pair_on(devices, "^mm", &changes);
        assert!(control_lane(&pair).starts_with(VERBS), "{}", control_lane(&pair));
        assert!(control.usage(devices[0]).datagrams_sent > 0);
        pair.assert_works();
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn tcp_does_not_wait_for_every_pair_of_ports_that_drops_datagrams() {
    on_machine("dgx", || {
        let control = Control::take();
        control.mistreat_datagrams(|_| Fate::Lost);
        let [ours, theirs] = [0, 0].map(|socket| worker_in(socket, &[("transports", "rc_verbs,ud_verbs,tcp")]));
        let rejected = meet(&ours, &theirs).explain(Class::HOST, Class::HOST).unwrap().rejected;
        let tried = rejected.iter().filter(|it| it.candidate.starts_with(UD_VERBS) && it.reason.contains("as soon as"));
        assert!((1..40).contains(&tried.count()), "{rejected:#?}");
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn they_claim_only_frames_though_an_adapter_is_far() {
    on_machine("dgx", || {
        let _control = Control::take();
        let worker = worker_in(0, &[("transports", "rc_verbs,ud_verbs,ud_mlx5,pretend_gpu")]);
        let claims = |name: &str| -> Vec<Operation> {
            let plugin = worker.context().plugins().iter().find(|plugin| plugin.name == name).unwrap();
            plugin.devices.iter().flat_map(|device| &device.capabilities).map(|claim| claim.operation).collect()
        };
        assert!(claims(VERBS).contains(&Operation::REACH));
        assert_eq!(BOTH.map(claims), [[Operation::FRAMES; RAILS.len() + 1]; 2]);
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn each_link_has_the_ports_traffic_class_and_a_flow_label_of_its_own() {
    let control = Control::take();
    for transport in BOTH {
        for (setting, classes) in [("auto", [106, 160]), ("104", [104, 104])] {
            let changes = [(&*format!("{transport}.traffic_class"), setting)];
            let (hub, peer) = (worker_on(ROCE[0], transport, &changes), worker_on(ROCE[1], transport, &changes));
            control.forget_usage();
            for _ in 0..8 {
                meet(&hub, &peer.context().worker().unwrap());
            }
            let found: BTreeSet<_> = control.routes().iter().map(|route| (route.from, route.traffic_class)).collect();
            assert_eq!(found, ROCE.into_iter().zip(classes).collect());
            let labels: BTreeSet<_> = control.routes().iter().map(|route| route.flow_label).collect();
            // Two of 16 may be the same by chance.
            assert!(labels.len() >= 15, "{labels:?}");
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn on_an_old_kernel_the_library_is_told_to_keep_the_rings_from_children() {
    alone(|| {
        let control = Control::take();
        control.age_kernel();
        // SAFETY: the call has no arguments, and may be made at any time.
        let is_told = || unsafe { Library::get().unwrap().ibv_is_fork_initialized.unwrap()() } != IBV_FORK_DISABLED;
        assert!(!is_told());
        pair_on(INFINIBAND, UD_VERBS, &[]).assert_works();
        assert!(is_told());
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_peer_that_has_never_polled_is_not_dead() {
    let _control = Control::take();
    for transport in BOTH {
        let changes = [(&*format!("{transport}.keepalive"), "1s")];
        let [ours, theirs] = INFINIBAND.map(|device| worker_on(device, transport, &changes));
        let (endpoint, start) = (ours.connect(&theirs.address()).unwrap(), Instant::now());
        step_until(&[&ours], || start.elapsed() > Duration::from_secs(2));
        finish!([&ours, &theirs], endpoint.connected()).unwrap();
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_queue_pair_whose_requests_fail_is_restarted_and_loses_no_message() {
    let control = Control::take();
    for transport in BOTH {
        let (pair, seen) = (pair_on(INFINIBAND, transport, &[]), Arc::new(AtomicUsize::new(0)));
        let counted = seen.clone();
        control.watch(move |_| (counted.fetch_add(1, Relaxed) % 100 == 99).then_some(syndrome::LOCAL_PROTECTION));
        for tag in 0..20 {
            pair.out().send(tag, pattern(tag, 100_000)).detach();
            assert_same(&bytes(end!(pair, pair.back().receive(tag, vec![0; 100_000]))), &pattern(tag, 100_000));
        }
        assert!(seen.load(Relaxed) >= 500);
        control.watch(|_| None);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn short_frames_go_inline_with_or_without_a_register_of_their_own() {
    let control = Control::take();
    for shares_register in [false, true] {
        if shares_register {
            control.exhaust_doorbell_pages();
        }
        let pair = pair_on(INFINIBAND, UD_MLX5, &[]);
        let packets = record(&control);
        for length in 0..200 {
            pair.out().send(1, pattern(1, length)).detach();
            assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; length]))), &pattern(1, length));
        }
        let packets = packets.lock().unwrap();
        assert!([188, 189].iter().all(|&edge| packets.iter().any(|packet| packet.length == edge)));
        assert!(packets.iter().all(|packet| packet.is_inline == (packet.length <= 188)));
    }
}
