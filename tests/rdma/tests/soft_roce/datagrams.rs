//! `ud_verbs`: alone, on a bad network, and as the carrier of set-up.

use std::fs;
use std::time::{Duration, Instant};

use laneway::{Class, Error};
use laneway_conformance::Subject;
use laneway_plugin_api::abi::Entry;
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, step_until, worker};
use laneway_testing::sandbox::{Child, PATIENCE, alone};

use crate::guest::{BEYOND_KEEPALIVE, Guest, run};
use crate::operations::{self, run_up_to};
use crate::processes::*;
use crate::rig::{Pair, assert_matches, error};

const KEEPALIVE: Duration = Duration::from_secs(3);
const WARY: (&str, &str) = ("ud_verbs.keepalive", "3s");
const NEAR: Changes = &[("transports", "ud_verbs"), ("devices", "rxe0,lo")];
const FAR: Changes = &[("transports", "ud_verbs"), ("devices", "rxe1,lo")];

fn wary(side: Changes<'static>) -> Vec<(&'static str, &'static str)> {
    [side, &[WARY]].concat()
}

const FAULTS: &str = "loss 5% duplicate 5% corrupt 1% delay 500us reorder 75%";

/// Has the switch mistreat packets both ways, as netem is told, until this is dropped.
struct BadNetwork;

/// Runs a command line that must succeed.
fn shell(line: String) -> String {
    run("sh", &["-c", &line])
}

impl BadNetwork {
    fn start(_: &Guest, faults: &str) -> BadNetwork {
        // The faults must not hit ARP, which has no checksum and few retries.
        BadNetwork::set_neighbours("permanent");
        (0..2).for_each(|at| drop(shell(format!("tc qdisc add dev port{at} root netem {faults}"))));
        BadNetwork
    }

    fn set_neighbours(state: &str) {
        for (here, there) in [(0, 1), (1, 0)] {
            let entry = format!("192.0.2.{} lladdr $(cat /sys/class/net/roce{there}/address)", there + 1);
            shell(format!("ip neighbour replace {entry} dev roce{here} nud {state}"));
        }
    }

    fn assert_it_lost_packets(&self) {
        for port in ["port0", "port1"] {
            let counts = run("tc", &["-s", "qdisc", "show", "dev", port]);
            assert!(counts.contains("dropped ") && !counts.contains("dropped 0,"), "{counts}");
        }
    }
}

impl Drop for BadNetwork {
    fn drop(&mut self) {
        ["port0", "port1"].into_iter().for_each(|port| drop(run("tc", &["qdisc", "delete", "dev", port, "root"])));
        BadNetwork::set_neighbours("stale");
    }
}

fn assert_conforms(entry: Entry, keepalive: &str) {
    // SAFETY: the plugin is built with this very ABI.
    let subject = unsafe { Subject::link(entry, "rxe0:1") }.unwrap();
    // One case waits out the keepalive.
    let report = subject.with(keepalive, WARY.1).with_patience(DEADLINE).run();
    println!("{report}");
    assert!(report.conforms());
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn ud_verbs_conforms() {
    let _guest = Guest::enter();
    assert_conforms(laneway_ud_verbs::entry, "ud_verbs.keepalive");
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn ud_verbs_conforms_on_a_bad_network() {
    let guest = Guest::enter();
    let network = BadNetwork::start(&guest, FAULTS);
    assert_conforms(crate::across::entry, "across.keepalive");
    network.assert_it_lost_packets();
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn every_operation_works() {
    let _guest = Guest::enter();
    operations::run(&Pair::join(worker(NEAR), Some(worker(FAR))), "ud_verbs/");
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn every_operation_works_on_a_bad_network() {
    let guest = Guest::enter();
    let network = BadNetwork::start(&guest, FAULTS);
    run_up_to(&Pair::join(worker(NEAR), Some(worker(FAR))), "ud_verbs/", 64 << 10);
    network.assert_it_lost_packets();
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn with_no_tcp_socket_it_works_alone_and_sets_rc_verbs_up() {
    let _guest = Guest::enter();
    alone(|| {
        for (transports, carrier) in [("ud_verbs", "ud_verbs/"), ("rc_verbs,ud_verbs", "rc_verbs/")] {
            let [near, far] = [NEAR, FAR].map(|side| worker(&[side, &[("transports", transports)]].concat()));
            let pair = Pair::join(near, Some(far));
            pair.assert_works();
            assert_says(pair.out().explain(Class::HOST, Class::HOST).unwrap().control_lane, &[carrier]);
            let lanes = pair.back().counters().unwrap().lanes;
            let carried = lanes.iter().filter(|it| it.lane.contains(carrier)).map(|it| it.received_bytes);
            assert!(carried.sum::<u64>() >= 100_000, "{lanes:?}");
            assert_eq!(tcp_sockets(), 0);
        }
        let _with_tcp = worker(&[("transports", "tcp")]);
        assert!(tcp_sockets() > 0);
    });
}

/// How many of this process's descriptors are tcp sockets, in any state.
fn tcp_sockets() -> usize {
    let is_tcp = |descriptor: &i32| {
        let (mut protocol, mut length) = (0, size_of::<i32>() as libc::socklen_t);
        // SAFETY: the call writes no more than `length` bytes, and only asks about the descriptor.
        unsafe {
            libc::getsockopt(*descriptor, libc::SOL_SOCKET, libc::SO_PROTOCOL, (&raw mut protocol).cast(), &mut length)
        };
        protocol == libc::IPPROTO_TCP
    };
    (0..1024).filter(is_tcp).count()
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn it_comes_after_mm_and_rc_verbs_and_leaves_to_tcp_what_it_cannot_reach() {
    let _guest = Guest::enter();
    let routes = |transports: &str, gid| {
        let near = worker(&[NEAR, &[("transports", transports), ("ud_verbs.gid_index", gid)]].concat());
        let pair = Pair::join(near, Some(worker(&[FAR, &[("transports", transports)]].concat())));
        [8, 16 << 10, 1 << 20].map(|size| pair.out().route(size).unwrap().to_string())
    };
    // The far port's GID is on IPv4, and the GID 0 on IPv6.
    for (transports, gid, chosen) in
        [("all", "auto", "mm/"), ("^mm", "auto", "rc_verbs/"), ("^mm,rc_verbs", "0", "tcp/")]
    {
        let with_it = routes(transports, gid);
        assert_says(&with_it[0], &[chosen]);
        assert_eq!(with_it, routes(&format!("{transports},^ud_verbs"), gid));
    }
    assert_says(&routes("^mm,rc_verbs", "auto")[0], &["ud_verbs/"]);
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_peer_that_computes_is_not_dead_and_what_it_sent_arrives_despite_loss() {
    const MESSAGES: u64 = 40;
    let guest = Guest::enter();
    alone(|| {
        let ours = worker(&wary(NEAR));
        let (mut peer, endpoint) = connected_peer(&ours, &wary(FAR), |worker, endpoint, line| {
            serve_and_hear(worker, line);
            (0..MESSAGES).for_each(|tag| send_pattern(endpoint, tag, 100));
            line.say(b"sent");
            line.hear();
            receive_pattern(worker, 0, 100);
        });
        let cut = BadNetwork::start(&guest, "loss 100%");
        peer.line.say(b"send");
        peer.line.hear();
        drop(cut);
        (0..MESSAGES).for_each(|tag| _ = receive_pattern(&ours, tag, 100));
        send_pattern(endpoint, 0, 100);
        serve_for(&ours, BEYOND_KEEPALIVE);
        assert!(endpoint.error().is_none());
        peer.line.say(b"go on");
        drop(ours);
        peer.join();
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_sleeper_notices_a_kill_in_time_though_the_peers_forked_child_lives_on() {
    let _guest = Guest::enter();
    alone(|| {
        let ours = worker(&wary(NEAR));
        let (mut victim, endpoint) = connected_peer(&ours, &wary(FAR), |worker, _, line| {
            // It ends with the test, which holds the other end of the line.
            let _heir = Child::fork(|_| drop(line.hear()));
            line.say(b"forked");
            serve_for(worker, PATIENCE);
        });
        serve_and_hear(&ours, &mut victim.line);
        victim.kill();
        let start = Instant::now();
        assert_matches!(error(end(endpoint.receive(1, ()))), Error::PeerLost(why) if why.contains("does not answer"));
        // The margin is for an emulator that stalls.
        assert!(start.elapsed() < 3 * KEEPALIVE);
    });
}

/// The file `status` of each of this process's threads that serve datagrams.
fn threads() -> Vec<String> {
    let status = |task: std::io::Result<fs::DirEntry>| fs::read_to_string(task.ok()?.path().join("status")).ok();
    fs::read_dir("/proc/self/task").unwrap().filter_map(status).filter(|it| it.contains("laneway-ud")).collect()
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim()
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn one_thread_starts_with_the_first_worker_takes_no_signal_sleeps_and_ends() {
    let _guest = Guest::enter();
    alone(|| {
        assert_eq!(threads().len(), 0);
        let (near, far) = (worker(NEAR), worker(FAR));
        step_until(&[], || threads().len() == 1);
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let pinned_kib: u32 = field(&status, "VmPin:").trim_end_matches(" kB").parse().unwrap();
        assert!((1..2 * 200).contains(&pinned_kib), "two idle workers pin {pinned_kib} KiB");

        let pair = Pair::join(near, Some(far));
        assert_eq!(threads().len(), 1);
        let blocked = u64::from_str_radix(field(&threads()[0], "SigBlk:"), 16).unwrap();
        assert!(
            (1..32).all(|signal| blocked >> (signal - 1) & 1 == 1 || [libc::SIGKILL, libc::SIGSTOP].contains(&signal))
        );
        let wakings = || field(&threads()[0], "voluntary_ctxt_switches:").parse::<u64>().unwrap();
        step_until(&[], || {
            let before = wakings();
            std::thread::sleep(Duration::from_millis(500));
            wakings() == before && field(&threads()[0], "State:").starts_with('S')
        });

        let mut inherited = Some(pair);
        let child = Child::fork(|_| {
            drop(inherited.take());
            Pair::join(worker(NEAR), Some(worker(FAR))).assert_works();
        });
        child.join();
        inherited.take().unwrap().assert_works();
        step_until(&[], || threads().is_empty());
    });
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn a_peer_that_has_never_polled_is_not_dead() {
    let _guest = Guest::enter();
    alone(|| {
        let (mut peer, address) = spawn(&wary(FAR), |worker, line| {
            line.hear();
            serve_and_hear(worker, line);
        });
        let ours = worker(&wary(NEAR));
        let endpoint = ours.connect(&address).unwrap();
        serve_for(&ours, BEYOND_KEEPALIVE);
        peer.line.say(b"poll");
        finish!([&ours], endpoint.connected()).unwrap();
        peer.line.say(b"done");
        drop(ours);
        peer.join();
    });
}
