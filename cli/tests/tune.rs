//! `laneway tune`. Its figures depend on the machine, so only their form and their effect are checked.

mod common;

use std::process::Command;

use common::{Running, laneway, run};
use serde_json::{Value, json};

fn tune(flags: &str) -> Command {
    laneway(&format!("tune --force --rounds 1 --time 1us {flags}"))
}

#[test]
fn a_busy_host_gives_no_costs() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| cpus.is_set(cpu)).unwrap();
    let spin = ["-c", &cpu.to_string(), "timeout", "100", "sh", "-c", "while :; do :; done"];
    let mut rival = Command::new("taskset").args(spin).spawn().unwrap();
    let last = (0..1024).rfind(|&cpu| cpus.is_set(cpu)).unwrap();
    let output = laneway(&format!("tune --transport mm --rounds 1 --time 1us --cpus {cpu},{last}")).output().unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_child(&rival), rustix::process::Signal::TERM).unwrap();
    rival.wait().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty() && said.contains("other work took"), "{said}");
}

fn keys(costs: &Value) -> Vec<String> {
    let key = |it: &Value| ["plugin", "device", "operation"].map(|key| it[key].as_str().unwrap()).join(" ");
    costs.as_array().unwrap().iter().map(key).collect()
}

#[test]
fn costs_appended_to_a_file_replace_the_plugins_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "route = frames\ntransports = self,tcp\n[tcp]\nkeepalive = 20").unwrap();
    let with_file = |command: &mut Command| run(command.env("LANEWAY_CONFIG", file.path()));
    let text = std::fs::read_to_string(&file).unwrap() + &with_file(&mut tune("")).text();
    std::fs::write(&file, text).unwrap();

    let costs = run(laneway("config --json --check").arg(file.path())).object()["costs"].take();
    assert_eq!(keys(&costs), ["tcp lo frames", "tcp lo bulk"]);
    let info = with_file(&mut laneway("info --json")).object();
    let find =
        |list: &Value, key: &str, name: &Value| list.as_array().unwrap().iter().rfind(|it| it[key] == *name).cloned();
    for cost in costs.as_array().unwrap() {
        let device =
            find(&find(&info["plugins"], "name", &cost["plugin"]).unwrap()["devices"], "name", &cost["device"]);
        let capability = find(&device.unwrap()["capabilities"], "operation", &cost["operation"]).unwrap();
        for figure in ["latency_ns", "overhead_ns", "bandwidth_gbs"] {
            assert!(cost[figure].is_number() && capability[figure] == cost[figure], "{cost} {capability}");
        }
    }
}

#[test]
fn a_lane_to_a_listening_perf_is_measured() {
    let listener = Running::start(&mut laneway("perf --listen 127.0.0.1:0"));
    let address = listener.address();
    let mut command = tune(&format!("--json --transport mm --connect {address}"));
    assert_eq!(keys(&run(command.env("LANEWAY_MM_CROSS_MEMORY", "off")).object()["costs"]), ["mm memory frames"]);
    listener.finish().text();
}

#[test]
fn verifying_times_each_side_of_each_threshold() {
    let table = run(&mut laneway("explain --json --transport mm")).object();
    let first = table["thresholds"][1]["first"].as_u64().unwrap();
    let rows = run(&mut tune("--verify --json --transport mm")).object()["sizes"].take();
    let sizes: Value = rows.as_array().unwrap().iter().map(|row| row["size"].clone()).collect();
    assert_eq!(sizes, json!([first - 1, first, first + 1]));
    assert_eq!(rows[0]["route"], table["thresholds"][0]["route"]);
    assert!(
        rows[2]["latency"]["ratio"].as_f64().unwrap() > 0.0 && rows[2]["stream"]["best_route"].is_string(),
        "{rows}"
    );
}

#[test]
fn with_nothing_to_measure_it_says_so() {
    run(tune("").env("LANEWAY_TRANSPORTS", "self")).assert_fails(1, "no transport here reaches another process");
    run(&mut tune("--transport tpc")).assert_fails(2, "did you mean tcp?");
}
