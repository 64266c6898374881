//! What `laneway perf` measures and prints.

mod common;

use common::{laneway, run};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const TESTS: &str = "tag_lat tag_bw tag_bibw am_lat am_bw stream_lat stream_bw put_lat put_bw get fadd sgl_bw";

fn run_every_test(transport: &str, flags: &str) {
    for test in TESTS.split(' ') {
        let sizes: &[u64] = if test == "fadd" { &[4, 8] } else { &[1, 1001, 200_003] };
        let list = sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let rows = run(&mut laneway(&format!("perf {test} --transport {transport} --size {list} --json {flags}")));
        let rows = rows.objects();
        assert_eq!(rows.iter().map(|row| row["size"].as_u64().unwrap()).collect::<Vec<_>>(), sizes);
        for row in rows {
            let route = row["route"].as_str().unwrap();
            assert!(route.contains(transport) || (transport, route) == ("mm", "mapped memory"), "{row}");
            assert_eq!(row["test"], test);
            let [latency, p99, bandwidth, rate, size] =
                ["latency_us", "p99_us", "bandwidth_gbs", "rate_mps", "size"].map(|key| row[key].as_f64().unwrap());
            assert!(0.0 < latency && latency <= p99 && rate > 0.0, "{row}");
            assert!((bandwidth * 1e9 / (rate * 1e6 * size) - 1.0).abs() < 1e-9, "{row}");
        }
    }
}

#[test]
fn every_test_checks_out_on_mm() {
    run_every_test("mm", "--check -n 40");
}

#[test]
fn every_test_checks_out_on_tcp() {
    run_every_test("tcp", "--check -n 40");
}

#[test]
fn every_test_runs_asleep_on_two_threads_on_mm() {
    run_every_test("mm", "--sleep --threads 2 -n 40");
}

#[test]
fn every_test_runs_asleep_on_tcp() {
    run_every_test("tcp", "--sleep -n 40");
}

#[test]
fn every_test_runs_on_one_cpu() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut only = CpuSet::new();
    only.set((0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap());
    sched_setaffinity(None, &only).unwrap();
    run_every_test("mm", "-n 12");
}

#[test]
fn buffers_that_are_read_and_rotate_hold_the_right_data() {
    for test in ["tag_lat", "tag_bw", "tag_bibw"] {
        let flags = "--transport mm --sleep --size 0,1001,50003 -n 150 --read --rotate 64k";
        let text = run(&mut laneway(&format!("perf {test} {flags}"))).text();
        assert!(
            text.contains("reading every byte, rotating through 64 KiB") && text.contains("Data checked"),
            "{text}"
        );
    }
}

#[test]
fn the_default_run_shows_both_transports_and_their_libraries() {
    let text = run(&mut laneway("perf --size 0,64k --time 2ms")).text();
    for words in ["liblaneway_mm.so", "liblaneway_tcp.so", "mm/memory", "tcp/lo", "0 B", "64 KiB", "Data checked"] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
    assert!(!text.contains('\x1b'), "{text}");
}

#[test]
fn the_default_run_keeps_to_the_operators_transports_and_to_loopback() {
    let mut command = laneway("perf --size 8 -n 5 --json");
    let rows = run(command.env("LANEWAY_TRANSPORTS", "^mm").env("LANEWAY_DEVICES", "no_such_device")).objects();
    assert_eq!(rows.iter().map(|row| row["test"].as_str().unwrap()).collect::<Vec<_>>(), ["tag_lat", "tag_bw"]);
    assert!(rows.iter().all(|row| row["route"].as_str().unwrap().contains("tcp/lo")), "{rows:?}");
}

#[test]
fn the_rate_counts_every_thread_and_both_directions() {
    for test in ["tag_lat", "tag_bibw"] {
        let row = run(&mut laneway(&format!("perf {test} --size 8 -n 7 --threads 3 --sleep --json"))).object();
        let messages = row["rate_mps"].as_f64().unwrap() * 1e6 * row["seconds"].as_f64().unwrap();
        assert_eq!((messages.round(), row["iterations"].as_u64()), (42.0, Some(7)));
    }
}

#[test]
fn bad_flags_are_usage_errors_that_say_what_is_accepted() {
    for (flags, words) in [
        ("tag_latt", "tag_lat"),
        ("--size 8x", "such as 8, 64k"),
        ("--size 1M..8", "ends before it starts"),
        ("fadd --size 16", "4 or 8"),
        ("put_lat --size 0", "at least 1"),
        ("put_bw --read", "for the tag tests"),
        ("--read --memory cuda", "host memory only"),
        ("--rotate 2T", "at most 1 TiB"),
        ("--window 0", "--window"),
        ("tag_lat --window 4", "one-way tests"),
        ("--threads 0", "--threads"),
        ("--time 0", "above zero"),
        ("--cpus 0,99999", "choose among"),
        ("--transport tpc", "did you mean tcp"),
        ("--listen 127.0.0.1:0 --connect 127.0.0.1:1", "cannot be used with"),
        ("--listen 127.0.0.1:99999", "HOST:PORT"),
    ] {
        run(&mut laneway(&format!("perf {flags}"))).assert_fails(2, words);
    }
}

#[test]
fn a_size_beyond_memory_is_an_error() {
    run(&mut laneway("perf tag_bw --size 200T")).assert_fails(1, "smaller --size");
}

#[test]
fn transports_that_cannot_reach_another_process_are_an_error() {
    run(&mut laneway("perf tag_lat --transport self")).assert_fails(1, "cannot reach the peer");
}
