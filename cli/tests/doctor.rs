//! `laneway doctor`, on a host with one thing wrong at a time, and between hosts.

mod common;

use std::os::unix::process::CommandExt;
use std::process::Command;

use common::{Ended, Running, StandIn, laneway, run};
use laneway_sandbox::{Host, as_root_of_a_namespace};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;

/// Asserts that a check has a finding with this verdict, whose text or remedy has each of the words.
#[track_caller]
fn assert_finds(ended: &Ended, check: &str, verdict: &str, words: &[&str]) {
    let report: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"));
    let findings = report["findings"].as_array().unwrap();
    let is_it = |it: &Value| {
        it["check"] == check && it["verdict"] == verdict && words.iter().all(|word| it.to_string().contains(word))
    };
    assert!(findings.iter().any(is_it), "{report:#}");
    assert_eq!(ended.code, Some(findings.iter().any(|it| it["verdict"] == "problem").into()), "{ended:?}");
}

fn doctor() -> Command {
    laneway("doctor --json")
}

fn limited(resource: Resource, most: u64) -> Ended {
    let limit = Rlimit { current: Some(most), maximum: Some(most) };
    // SAFETY: the closure makes one system call.
    unsafe { run(doctor().pre_exec(move || Ok(setrlimit(resource, limit)?))) }
}

#[test]
fn a_sound_host_passes_whatever_route_is_forced() {
    let ended = run(doctor().env("LANEWAY_ROUTE", "tcp/frames"));
    for check in ["settings", "plugins", "shared memory", "tcp"] {
        assert_finds(&ended, check, "ok", &[]);
    }
    assert_finds(&ended, "interfaces", "warning", &["tcp uses lo", "`devices`"]);
    assert!(run(&mut laneway("doctor")).text().contains("ok       shared memory"));
}

#[test]
fn a_wrong_setting_and_a_broken_plugin_are_findings() {
    assert_finds(&run(doctor().env("LANEWAY_MAX_RAILS", "0")), "settings", "problem", &["LANEWAY_MAX_RAILS"]);
    assert_finds(&run(doctor().env("LANEWAY_TCP_KEEPALIVE", "0")), "plugins", "problem", &["tcp.keepalive"]);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("liblaneway_broken.so"), "no library").unwrap();
    let ended = run(doctor().env("LANEWAY_PLUGIN_PATH", folder.path()));
    assert_finds(&ended, "plugins", "warning", &["liblaneway_broken.so", "ldd"]);
}

#[test]
fn low_limits_get_their_remedies() {
    assert_finds(&limited(Resource::Nofile, 256), "open files", "warning", &["256", "nofile"]);
    assert_finds(&limited(Resource::Fsize, 100 << 10), "shared memory", "problem", &["ulimit -f"]);
    let greedy = run(doctor().env("LANEWAY_UNEXPECTED_LIMIT", "1000T"));
    assert_finds(&greedy, "memory space", "warning", &["unexpected_limit"]);
}

#[test]
fn a_port_range_with_no_room_is_a_problem() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let ended = run(doctor().env("LANEWAY_TCP_PORT_RANGE", taken.local_addr().unwrap().port().to_string()));
    assert_finds(&ended, "tcp", "problem", &["tcp.port_range"]);
}

/// Makes `process_vm_readv` fail in this process and its children, as a container's profile may.
fn forbid_cross_memory_reads() -> std::io::Result<()> {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program and its filter outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn a_forbidden_cross_memory_copy_is_found_by_trying() {
    // SAFETY: the function makes two system calls, and allocates nothing.
    let ended = unsafe { run(doctor().pre_exec(forbid_cross_memory_reads)) };
    assert_finds(&ended, "cross-memory copy", "warning", &["two copies", "seccomp"]);
    assert_finds(&ended, "shared memory", "ok", &[]);
    assert_finds(&run(doctor().env("LANEWAY_MM_CROSS_MEMORY", "off")), "cross-memory copy", "absent", &[]);
}

#[test]
fn gpus_without_peer_access_are_named() {
    let on = |peers| run(StandIn::new().add_to(&mut doctor()).env("LANEWAY_TEST_PEERS", peers));
    assert_finds(&on("11,11"), "GPUs", "ok", &["2 found"]);
    assert_finds(&on("110,110,001"), "GPUs", "warning", &["3 found", "through the host: 0-2 1-2\"", "topo"]);
}

#[test]
fn amds_gpus_are_tried_too() {
    let hip = StandIn::named(["libamdhip64.so.6", "libhiprtc.so.6"]);
    let ended = run(hip.add_to(&mut doctor()).env("LANEWAY_TEST_PEERS", "110,110,001"));
    assert_finds(&ended, "GPUs", "warning", &["AMD: 3 found", "through the host: 0-2 1-2\"", "rocm-smi"]);
}

#[test]
fn a_bad_address_is_a_mistake_in_the_command_line() {
    run(&mut laneway("doctor --connect 127.0.0.1:port")).assert_fails(2, "its port is not a number");
    run(&mut laneway("doctor --listen 127.0.0.1:1 --connect 127.0.0.1:1")).assert_fails(2, "cannot be used with");
}

#[test]
fn a_listener_with_a_key_answers_only_the_doctor_that_has_it() {
    const KEY: (&str, &str) = ("LANEWAY_SHARED_KEY", "the listener's own key");
    let listener = Running::start(doctor().args(["--listen", "127.0.0.1:0"]).envs([KEY]));
    let address = listener.address();
    let call = |key| run(doctor().args(["--connect", &address]).env(KEY.0, key));
    assert_finds(&call("somebody else's key"), "listener", "problem", &["shared_key"]);
    assert_finds(&call(KEY.1), "messages", "ok", &[]);
    assert_finds(&listener.finish(), "messages", "ok", &[]);
}

/// What the doctors at the near host and at the far one, which listens, say.
fn between(near: &Host, far: &Host, seconds: u32) -> (Ended, Ended) {
    let doctor = |role| {
        let mut command = laneway(&format!("doctor --json --timeout {seconds} {role}"));
        command.env_remove("LANEWAY_DEVICES").env("LANEWAY_TCP_PORT_RANGE", "5000-5009");
        command
    };
    far.enter();
    let listener = Running::start(&mut doctor("--listen 0.0.0.0"));
    assert_eq!(listener.address(), "0.0.0.0:7477");
    near.enter();
    (run(&mut doctor("--connect 10.0.0.2")), listener.finish())
}

#[test]
#[ignore = "needs namespaces and ip"]
fn two_sound_hosts_pass_and_each_lane_passed_over_has_its_reason() {
    as_root_of_a_namespace(|| {
        let (near, far) = Host::pair("10.0.0.1/24", "10.0.0.2/24");
        near.dead_end("docker0", "172.17.0.1/16");
        far.dead_end("docker0", "172.17.0.1/16");
        let (connector, listener) = between(&near, &far, 30);
        for check in ["listener", "both hosts", "worker's ports", "messages"] {
            assert_finds(&connector, check, "ok", &[]);
        }
        assert_finds(&connector, "lanes", "ok", &["control lane tcp/eth0", "not tcp/docker0"]);
        assert_finds(&listener, "messages", "ok", &["sent 3 back"]);

        let alone = run(doctor().env_remove("LANEWAY_DEVICES"));
        assert_finds(&alone, "interfaces", "ok", &["eth0"]);
        assert_finds(&alone, "interfaces", "warning", &["^docker0"]);
        let nobody = run(laneway("doctor --json --timeout 1 --connect 10.0.0.2").env_remove("LANEWAY_DEVICES"));
        assert_finds(&nobody, "listener", "problem", &["refused", "--listen"]);
    });
}

#[test]
#[ignore = "needs namespaces and ip"]
fn a_firewall_that_opens_only_the_listeners_port_is_found() {
    as_root_of_a_namespace(|| {
        let (near, far) = Host::pair("10.0.0.1/24", "10.0.0.2/24");
        near.ip("rule add ipproto tcp dport 5000-5009 prohibit");
        far.ip("rule add ipproto tcp dport 5000-5009 prohibit");
        assert_finds(&between(&near, &far, 30).0, "worker's ports", "problem", &["tcp.port_range"]);
    });
}

#[test]
#[ignore = "needs namespaces and ip"]
fn a_switch_that_drops_large_packets_is_found() {
    as_root_of_a_namespace(|| {
        let (near, switch, far) = (Host::make(), Host::make(), Host::make());
        Host::cable("eth0", [(&near, "10.0.0.1/24"), (&switch, "10.9.0.1/32")]);
        Host::cable("eth1", [(&far, "10.0.0.2/24"), (&switch, "10.9.0.2/32")]);
        switch.ip("link add br0 up type bridge; link set eth0 master br0; link set eth1 master br0");
        near.ip("link set eth0 mtu 9000 gso_max_segs 1");
        far.ip("link set eth1 mtu 9000 gso_max_segs 1");
        let (connector, listener) = between(&near, &far, 2);
        assert_finds(&connector, "messages", "problem", &["64 KiB", "MTU"]);
        assert_finds(&listener, "messages", "problem", &[]);
    });
}

#[test]
#[ignore = "needs namespaces"]
fn the_doctor_and_perf_both_heed_the_control_groups_limit_on_memory() {
    const LIMITED: &str = r#"set -e; mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
        echo 16777216 >memory.max; cp memory.max memory/memory.limit_in_bytes; exec "$@""#;
    let limited = |arguments: &str| {
        let mut command = common::command("unshare".as_ref(), "--map-root-user --mount sh -c");
        run(command.args([LIMITED, "sh", common::COMMAND]).args(arguments.split(' ')).env("PATH", "/usr/bin:/bin"))
    };
    assert_finds(&limited("doctor --json"), "memory space", "warning", &["16 MiB is available"]);
    limited("perf tag_bw --size 32M -n 1").assert_fails(1, "need 32 MiB, and 16 MiB of memory is available");
}
