//! `laneway perf` and `laneway qualify`, between two processes.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

use crate::guest::{Guest, run};

/// The command that was built beside this test.
fn program() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("laneway")
}

fn laneway(devices: &str, arguments: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("180").arg(program()).args(arguments.split(' ')).env("LANEWAY_DEVICES", devices);
    command
}

fn objects(output: &Output) -> Vec<Value> {
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

/// Runs a listener on rxe1 and its visitor on rxe0, which must both succeed, and returns what the visitor prints.
fn from_rxe0_to_rxe1(listens: &str, visits: &str) -> Vec<Value> {
    let mut listener =
        laneway("rxe1,lo", listens).args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(listener.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = said.find_map(|line| line.split(' ').find(|word| word.starts_with("127.")).map(String::from));
    let output = laneway("rxe0,lo", visits).args(["--json", "--connect", &address.unwrap()]).output().unwrap();
    let said: Vec<_> = said.collect();
    assert!(listener.wait().unwrap().success() && output.status.success(), "{output:?} {said:?}");
    objects(&output)
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn perf_checks_every_byte_from_rxe0_to_rxe1() {
    let _guest = Guest::enter();
    for test in ["tag_bw", "put_bw"] {
        let visits = format!("perf {test} --transport rc_verbs --check --size 8,4k,64k -n 10");
        let rows = from_rxe0_to_rxe1("perf --transport rc_verbs", &visits);
        let routes: Vec<_> = rows.iter().map(|row| row["route"].to_string()).collect();
        assert!(routes.len() == 3 && routes.iter().all(|it| it.contains("rxe0") && it.contains("rxe1")), "{routes:?}");
    }
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn perf_on_one_host_goes_through_one_port_or_between_two_and_listens_on_loopback_alone() {
    let _guest = Guest::enter();
    for (flag, lane) in [(None, "rc_verbs/rxe0:1 "), (Some("--device=rxe1,rxe0"), "rc_verbs/rxe1:1->rxe0:1 ")] {
        // The first row comes at once, and the run goes on for long after it.
        let mut perf = laneway("all", "perf tag_lat --transport rc_verbs --json --size 8,1M,2M,4M,8M -n 200");
        let mut perf = perf.args(flag).stdout(Stdio::piped()).spawn().unwrap();
        let mut rows = BufReader::new(perf.stdout.take().unwrap()).lines();
        let (row, sockets) = (rows.next().unwrap().unwrap(), run("ss", &["--listening", "--tcp", "--numeric", "-H"]));
        // `timeout` passes this on.
        run("sh", &["-c", &format!("kill {}", perf.id())]);
        perf.wait().unwrap();
        assert!(row.contains(lane), "{row}");
        let is_loopback = |socket: &str| socket.contains(" 127.0.0.1:") || socket.contains(" [::1]:");
        assert!(sockets.lines().count() >= 2 && sockets.lines().all(is_loopback), "{sockets}");
    }
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn qualify_passes_rc_verbs_from_rxe0_to_rxe1() {
    let _guest = Guest::enter();
    let [report] = from_rxe0_to_rxe1("qualify --quick", "qualify --quick").try_into().unwrap();
    let checks = report["plugins"]["rc_verbs"]["checks"].as_array().unwrap();
    let reason = |name: &str| {
        let check = checks.iter().find(|it| it["check"] == name && it["verdict"] == "passed");
        check.unwrap_or_else(|| panic!("{name} has not passed: {report:#}"))["reason"].to_string()
    };
    for kind in ["tagged", "active", "stream", "put", "get", "atomics"] {
        assert!(reason(&format!("{kind}, host memory")).contains("by rc_verbs/rxe0:1->rxe1:1"), "{report:#}");
    }
    assert!(
        reason("conformance of rxe0:1").contains("4 cases")
            && reason("peer's conformance of rxe1:1").contains("4 cases")
    );
    assert!(reason("kill").contains("keepalive of 3s") && reason("speed, host memory").contains("GB/s"));
    let port = &report["peer"]["ports"][1];
    assert!(port["name"] == "rxe1:1" && port["state"] == "ACTIVE" && port["link_layer"] == "Ethernet", "{port}");
    assert!(report["host"]["software"].to_string().contains("libibverbs.so.1."), "{report:#}");
}

/// The guest's kernel has Yama, which binds no process that may trace all others.
#[test]
#[ignore = "needs the soft-RoCE guest"]
fn under_yama_a_job_keeps_its_cross_memory_copies_if_it_allows_them() {
    let _guest = Guest::enter();
    let (scope, program) = ("/proc/sys/kernel/yama/ptrace_scope", program());
    std::fs::write(scope, "1").unwrap();
    let routes = ["off", "on"].map(|allows| {
        let mut command = Command::new("timeout");
        command.args(["60", "setpriv", "--bounding-set=-sys_ptrace"]).arg(&program).env("LANEWAY_MM_ALLOW_JOB", allows);
        let flags = ["perf", "tag_bw", "--transport", "mm", "--check", "--json", "--size", "1M", "-n", "10"];
        let output = command.args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["route"].to_string()
    });
    std::fs::write(scope, "0").unwrap();
    assert!(routes[0].contains("frames") && routes[1].contains("offer"), "{routes:?}");
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn under_yama_a_job_that_allows_its_own_copies_lets_no_other_process_in() {
    let _guest = Guest::enter();
    let (scope, program) = ("/proc/sys/kernel/yama/ptrace_scope", program());
    let unprivileged = |program: &dyn AsRef<std::ffi::OsStr>| {
        let mut command = Command::new("setpriv");
        command.arg("--bounding-set=-sys_ptrace").arg(program).env("LANEWAY_MM_ALLOW_JOB", "on");
        command
    };
    std::fs::write(scope, "1").unwrap();
    let flags = ["perf", "tag_bw", "--transport", "mm", "--json", "--size", "1M,2M,4M,8M", "--time", "3s"];
    let mut job = unprivileged(&program).args(flags).stdout(Stdio::piped()).spawn().unwrap();
    let mut rows = BufReader::new(job.stdout.take().unwrap()).lines();
    // By its first row, the job has named its ancestor.
    rows.next().unwrap().unwrap();
    let can_open = || unprivileged(&"sh").args(["-c", &format!(": </proc/{}/mem", job.id())]).output().unwrap().status;
    let under_yama = can_open().success();
    std::fs::write(scope, "0").unwrap();
    assert!(!under_yama && can_open().success());
    job.kill().and_then(|()| job.wait()).unwrap();
}
