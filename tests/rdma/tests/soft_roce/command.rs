//! `laneway perf`, between two processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::guest::Guest;

/// The command that was built beside this test, on one device.
fn laneway(device: &str) -> Command {
    let program = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("laneway");
    let mut command = Command::new("timeout");
    command.arg("60").arg(program).args(["perf", "--transport", "rc_verbs"]).env("LANEWAY_DEVICES", device);
    command
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn perf_checks_every_byte_from_rxe0_to_rxe1() {
    let _guest = Guest::enter();
    for test in ["tag_bw", "put_bw"] {
        let mut listener = laneway("rxe1,lo").args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(listener.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address = said.find_map(|line| line.split(' ').find(|word| word.starts_with("127.")).map(String::from));
        let flags = ["--check", "--json", "--size", "8,4k,64k", "-n", "10", "--connect", &address.unwrap()];
        let output = laneway("rxe0,lo").arg(test).args(flags).output().unwrap();
        assert!(
            listener.wait().unwrap().success() && output.status.success(),
            "{output:?} {:?}",
            said.collect::<Vec<_>>()
        );

        let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
        let routes: Vec<_> = rows.map(|row| row.unwrap()["route"].to_string()).collect();
        assert!(routes.len() == 3 && routes.iter().all(|it| it.contains("rxe0") && it.contains("rxe1")), "{routes:?}");
    }
}

/// The guest's kernel has Yama, which binds no process that may trace all others.
#[test]
#[ignore = "needs the soft-RoCE guest"]
fn under_yama_a_job_keeps_its_cross_memory_copies_if_it_allows_them() {
    let _guest = Guest::enter();
    let (scope, program) = ("/proc/sys/kernel/yama/ptrace_scope", laneway("lo").get_args().nth(1).unwrap().to_owned());
    std::fs::write(scope, "1").unwrap();
    let routes = ["off", "on"].map(|allows| {
        let mut command = Command::new("timeout");
        command.args(["60", "setpriv", "--bounding-set=-sys_ptrace"]).arg(&program).env("LANEWAY_MM_ALLOW_JOB", allows);
        let flags = ["perf", "tag_bw", "--transport", "mm", "--check", "--json", "--size", "1M", "-n", "10"];
        let output = command.args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["route"].to_string()
    });
    std::fs::write(scope, "0").unwrap();
    assert!(routes[0].contains("frames") && routes[1].contains("offer"), "{routes:?}");
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn under_yama_a_job_that_allows_its_own_copies_lets_no_other_process_in() {
    let _guest = Guest::enter();
    let (scope, program) = ("/proc/sys/kernel/yama/ptrace_scope", laneway("lo").get_args().nth(1).unwrap().to_owned());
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
