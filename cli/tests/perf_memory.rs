//! `laneway perf --memory`, on the stand-in CUDA driver.

mod common;

use common::{StandIn, laneway, run};

const TESTS: [&str; 8] = ["tag_lat", "tag_bw", "am_lat", "am_bw", "stream_bw", "put_lat", "get", "sgl_bw"];

/// The route of a short run, whose data has been verified.
fn route(driver: &StandIn, flags: &str) -> String {
    let mut command = laneway(&format!("perf {flags} --size 100k -n 40 --sleep --json"));
    run(driver.add_to(&mut command)).object()["route"].as_str().unwrap().into()
}

#[test]
fn every_test_runs_on_device_memory() {
    let driver = StandIn::new();
    for test in TESTS {
        assert!(route(&driver, &format!("{test} --memory cuda")).contains("cuda_ipc"), "{test}");
        assert!(route(&driver, &format!("{test} --memory host,cuda --check")).contains("mm/memory"), "{test}");
    }
}

#[test]
fn gpus_with_no_peer_access_show_their_staged_route() {
    assert!(route(&StandIn::new(), "tag_bw --memory cuda:0,cuda:5").contains("> mm/memory map >"));
}

#[test]
fn memory_that_cannot_serve_is_an_error() {
    run(&mut laneway("perf fadd --memory cuda")).assert_fails(2, "host memory only");
    run(&mut laneway("perf --memory cuda:x")).assert_fails(2, "a kind of memory");
    run(&mut laneway("perf tag_lat --memory cuda --transport mm")).assert_fails(1, "--transport must not leave");
}
