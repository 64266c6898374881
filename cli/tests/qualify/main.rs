//! `laneway qualify` and `laneway perf --device`, on made-up adapters that are sound or broken on purpose.

#[path = "../common/mod.rs"]
mod common;
mod peers;

use std::process::Command;

use common::{Ended, StandIn, compile, laneway, run};
use serde_json::Value;
use tempfile::TempDir;

const KINDS: [&str; 6] = ["tagged", "active", "stream", "put", "get", "atomics"];

/// A folder of plugins, each with the ports `fake0:1` and `fake1:1`.
struct Adapters(TempDir);

impl Adapters {
    /// Takes each plugin's name and fault.
    fn new(plugins: &[(&str, &str)]) -> Adapters {
        let folder = TempDir::new().unwrap();
        for (name, fault) in plugins {
            let definitions =
                [format!("-DNAME={name:?}"), format!("-DENTRY=laneway_plugin_{name}"), format!("-DFAULT={fault}")];
            compile(folder.path(), name, "cli/tests/qualify/adapter.c", &definitions);
        }
        Adapters(folder)
    }

    fn laneway(&self, arguments: &str) -> Command {
        let mut command = laneway(arguments);
        command.env("LANEWAY_PLUGIN_PATH", self.0.path()).env("LANEWAY_DEVICES", "fake*,lo");
        command
    }
}

#[track_caller]
fn failed_report(ended: Ended, words: &str) -> Value {
    ended.assert_fails(1, words);
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(report["qualified"], false);
    report
}

#[track_caller]
fn assert_check(report: &Value, plugin: &str, name: &str, verdict: &str, words: &str) {
    let checks = report["plugins"][plugin]["checks"].as_array().unwrap_or_else(|| panic!("no {plugin}: {report:#}"));
    let is_it = |it: &Value| it["check"] == name && it["verdict"] == verdict;
    let has_words = |it: &Value| it["reason"].as_str().unwrap().contains(words);
    assert!(checks.iter().any(|it| is_it(it) && has_words(it)), "no {name}, {verdict}, {words:?}: {checks:#?}");
}

#[test]
fn perf_goes_through_one_port_or_between_two() {
    let adapters = Adapters::new(&[("sound", "NONE")]);
    let perf = |flags: &str| run(&mut adapters.laneway(&format!("perf tag_bw --size 8 -n 5 --json {flags}")));
    assert_eq!(perf("--transport sound").object()["route"], "eager sound/fake0:1 frames");
    assert_eq!(perf("--transport sound --device fake1").object()["route"], "eager sound/fake1:1 frames");
    assert_eq!(
        perf("--transport sound --device fake1:1,fake0").object()["route"],
        "eager sound/fake1:1->fake0:1 frames"
    );
    perf("--transport sound --device fake0,absent").assert_fails(2, "(absent) leaves it out");
    perf("--transport sound --device a,b,c").assert_fails(2, "one for each side");
    perf("--transport tcp --device lo").assert_fails(2, "must name an RDMA plugin");
    run(adapters.laneway("perf --transport sound").env("LANEWAY_DEVICES", "lo"))
        .assert_fails(1, "no RDMA port is usable");
}

#[test]
fn a_plugin_that_is_off_by_default_and_has_only_frames_is_qualified() {
    let adapters = Adapters::new(&[("sound", "NONE")]);
    let report = run(&mut adapters.laneway("qualify --device fake0,fake1 --json")).object();
    assert!(report["qualified"] == true && report["failed"] == 0 && report["plugins"]["tcp"].is_null(), "{report:#}");
    for port in ["fake0:1", "fake1:1"] {
        assert_check(&report, "sound", &format!("conformance of {port}"), "passed", "cases passed");
    }
    for kind in KINDS {
        assert_check(&report, "sound", &format!("{kind}, host memory"), "passed", "by sound/fake0:1->fake1:1");
    }
    assert_check(&report, "sound", "speed, host memory", "passed", "GB/s");
    assert_check(&report, "sound", "close", "passed", "exited");
    assert_check(&report, "sound", "kill", "passed", "keepalive of 10s");
}

#[test]
fn device_memory_is_tried_where_there_is_a_gpu() {
    let (adapters, driver) = (Adapters::new(&[("sound", "NONE")]), StandIn::new());
    let report = run(driver.add_to(&mut adapters.laneway("qualify --quick --json"))).object();
    for kind in &KINDS[..5] {
        assert_check(&report, "sound", &format!("{kind}, device memory"), "passed", "between cuda:0 and cuda:0");
    }
    assert_check(&report, "sound", "atomics, device memory", "untried", "host memory only");
    assert_check(&report, "sound", "conformance of fake0:1", "untried", "--quick leaves them out");
}

#[test]
fn a_crash_or_wrong_data_costs_only_its_own_plugins_lines() {
    let plugins = [("blind", "CRASH_IN_DISCOVERY"), ("crashes", "CRASH"), ("garbles", "WRONG_BYTE"), ("sound", "NONE")];
    let report = failed_report(run(&mut Adapters::new(&plugins).laneway("qualify --quick --json")), "checks failed");
    assert_check(&report, "blind", "devices", "failed", "SIGABRT");
    assert_check(&report, "crashes", "conformance of fake0:1", "failed", "SIGABRT");
    assert_check(&report, "crashes", "active, host memory", "failed", "SIGABRT");
    assert_check(&report, "crashes", "kill", "untried", "too many checks had failed");
    assert_check(&report, "garbles", "tagged, host memory", "failed", "wrong data");
    assert_check(&report, "sound", "kill", "passed", "noticed");
    assert!(report["plugins"]["sound"]["checks"].as_array().unwrap().iter().all(|it| it["verdict"] != "failed"));
}

#[test]
fn a_hang_costs_only_its_own_plugins_lines() {
    let adapters = Adapters::new(&[("hangs", "HANG"), ("sound", "NONE")]);
    let report = failed_report(run(&mut adapters.laneway("qualify --quick --timeout 5s --json")), "checks failed");
    assert_check(&report, "hangs", "tagged, host memory", "failed", "no result within 5s");
    assert_check(&report, "sound", "tagged, host memory", "passed", "256 KiB");
}

#[test]
fn a_kill_that_goes_unnoticed_fails() {
    let adapters = Adapters::new(&[("deaf", "DEAF")]);
    let flags = "qualify --quick --timeout 5s --json";
    let report = failed_report(run(adapters.laneway(flags).env("LANEWAY_DEAF_KEEPALIVE", "100ms")), "checks failed");
    assert_check(&report, "deaf", "kill", "failed", "not noticed within 800ms");
}

#[test]
fn with_no_adapter_nothing_passes_and_the_report_holds_no_secret() {
    const SECRET: &str = "sixteen-bytes-or-more";
    let ended = run(laneway("qualify").env("LANEWAY_SHARED_KEY", SECRET).env("LANEWAY_TCP_PORT_RANGE", "7000-7100"));
    ended.assert_fails(1, "no transfer could be tried");
    for words in ["NOT QUALIFIED", " 0 passed", "shared_key = (hidden)", "tcp.port_range = 7000", "Linux", "rc_verbs"] {
        assert!(ended.stdout.contains(words), "no {words:?}: {ended:?}");
    }
    assert!(!format!("{ended:?}").contains(SECRET) && !ended.stdout.contains("max_rails"), "{ended:?}");
    run(&mut laneway("qualify --transport ^all")).assert_fails(2, "leaves no plugin");
}
