//! The programs that come with UCX.

use laneway_ucp_tests::{on_laneway, shell};

/// Runs `ucx_perftest` with each list of arguments.
fn perftest(program: &str, runs: &[String]) {
    let run = |arguments| format!("pair 127.0.0.1 {program} -n 100 -w 10 -t {arguments}\n");
    for text in on_laneway(120, 2 * runs.len(), &runs.iter().map(run).collect::<String>()) {
        assert_eq!(text.matches("Final:").count(), runs.len(), "{text}");
        assert!(!text.contains("ERROR") && !text.contains("WARN"), "{text}");
    }
}

fn every_test(program: &str) {
    let help = shell(60, &[], &format!("{program} -h || true"));
    let tests: Vec<_> = help.lines().filter_map(|line| Some(line.split_once(" - UCP ")?.0.trim())).collect();
    assert!(tests.len() >= 15, "{help}");
    let is_atomic = |test: &str| ["add", "swap"].iter().any(|end| test.ends_with(end));
    let sizes = |test| if is_atomic(test) { [4, 8] } else { [8, 300_000] };
    let runs = tests.iter().flat_map(|test| sizes(test).map(|size| format!("{test} -s {size}")));
    perftest(program, &runs.collect::<Vec<_>>());
}

const PERFTEST: &str = r#""$OMPI/bin/ucx_perftest""#;

#[test]
#[ignore = "needs UCX"]
fn every_test_of_ucx_perftest_runs() {
    every_test(PERFTEST);
}

#[test]
#[ignore = "needs Debian's UCX"]
fn every_test_of_an_old_ucx_perftest_runs() {
    every_test("/usr/bin/ucx_perftest");
}

#[test]
#[ignore = "needs UCX"]
fn ucx_perftest_runs_with_each_of_its_options() {
    let runs = [
        "tag_bw -C -U",
        "tag_bw -D iov,iov -s 16,48,8192,100000",
        "tag_bw -M multi -e -z",
        "tag_lat -I -E sleep -M serialized",
        "tag_sync_bw -I -E sleep -s 100000",
        "stream_bw -r recv_data",
        "stream_lat -r recv_data -s 300000",
        "ucp_am_bw -H 100 -y",
        "ucp_am_lat -H 8000 -s 100000",
        "ucp_put_bw -B -z -s 4096",
    ];
    perftest(PERFTEST, &runs.map(String::from));
}

fn example(name: &str) -> String {
    format!(r#"build "$OMPI" "$OMPI/share/ucx/examples/{name}.c" -lucp -lucs -o example"#)
}

#[test]
#[ignore = "needs UCX"]
fn the_hello_world_example_runs_however_it_waits() {
    let runs = r#"for waiting in -b -w -f; do UCX_PROTO_INFO=y pair "-n 127.0.0.1" ./example $waiting -s 100000; done"#;
    for text in on_laneway(40, 6, &format!("{}; {runs}", example("ucp_hello_world"))) {
        assert_eq!(text.matches("UCP TEST SUCCESS").count(), 3);
        assert!(text.contains("control lane: "), "{text}");
    }
}

#[test]
#[ignore = "needs UCX"]
fn the_client_server_example_serves_one_client_after_another() {
    let runs = r#"for kind in stream tag am; do
        laneway run -- ./example -l 127.0.0.1 -c $kind -s 100000 -v 2 >served &
        await_server
        for _ in 1 2; do laneway run -- ./example -a 127.0.0.1 -c $kind -s 100000 -v 2 | cut -c -80; done
        kill $!
        wait $! || true
    done"#;
    for text in on_laneway(40, 9, &format!("set -o pipefail; {}; {runs}", example("ucp_client_server"))) {
        assert_eq!(text.matches("received FIN message").count(), 6, "{text}");
    }
}

#[test]
#[ignore = "needs UCX"]
fn io_demo_finds_its_data_intact() {
    let script = r#"for interface in "" -A; do
        laneway run -- "$OMPI/bin/io_demo" -p 13337 -d 8:300000 -q $interface &
        await_server
        laneway run -- "$OMPI/bin/io_demo" -p 13337 -d 8:300000 -q $interface -o read,write -i 300 -w 4 127.0.0.1
        kill $!
        wait $! || true
    done"#;
    for text in on_laneway(40, 4, script) {
        assert_eq!(text.matches("Client exit with status 'OK'").count(), 2, "{text}");
    }
}

#[test]
#[ignore = "needs UCX"]
fn ucx_info_describes_laneway() {
    let text = shell(60, &[], r#"laneway run -- "$OMPI/bin/ucx_info" -p -w -e -u t -m 4k"#);
    for words in ["context of Laneway", "-- tcp/lo", "UCP worker", "UCP endpoint", "4096 bytes of host memory"] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
}
