//! `laneway perf` on collectives.

mod common;

use common::{Running, eventually, laneway, run};
use rustix::process::{Pid, Signal, kill_process};

#[test]
fn every_collective_is_measured_and_checked_in_place_and_not() {
    let names = [
        "barrier",
        "broadcast",
        "reduce",
        "allreduce",
        "reduce_scatter",
        "allgather",
        "all_to_all",
        "gather",
        "scatter",
    ];
    for (name, place) in names.into_iter().flat_map(|name| [(name, ""), (name, "--in-place --check")]) {
        let rows = run(&mut laneway(&format!("perf {name} --ranks 3 --size 0,8,8k -n 3 --json {place}"))).objects();
        assert_eq!(rows.len(), if name == "barrier" { 1 } else { 3 });
        for row in rows {
            assert!(row["test"] == name && row["ranks"] == 3 && row["iterations"] == 3, "{row}");
            assert!(row["latency_us"].as_f64().unwrap() > 0.0, "{row}");
        }
    }
}

#[test]
fn the_table_shows_the_algorithm_that_the_settings_force() {
    let table = run(laneway("perf allreduce --size 8 --time 1ms").env("LANEWAY_COLLECTIVE_ALGORITHM", "ring")).text();
    assert!(table.starts_with("allreduce among 2 ranks") && table.contains("ring\n"), "{table}");
}

#[test]
fn a_check_covers_every_iteration() {
    let table = run(&mut laneway("perf allreduce --size 8,64k --time 5ms --check")).text();
    assert!(table.ends_with("on every rank, in every iteration.\n"), "{table}");
}

#[test]
fn a_collective_goes_by_its_usual_names_and_a_wrong_one_is_the_error() {
    for (typed, name) in [("alltoall", "all_to_all"), ("bcast", "broadcast"), ("reduce-scatter", "reduce_scatter")] {
        assert_eq!(run(&mut laneway(&format!("perf {typed} --ranks 2 --size 8 -n 1 --json"))).object()["test"], name);
    }
    for arguments in ["altoall --ranks 4", "altoall --in-place", "altoall --launched", "--ranks 4 all_to_all"] {
        let ended = run(&mut laneway(&format!("perf {arguments}")));
        ended.assert_fails(2, "invalid value 'al");
        ended.assert_fails(2, "allgather, all_to_all");
    }
    run(&mut laneway("perf tag_lat --ranks 4")).assert_fails(2, "are for collectives");
}

#[test]
fn what_cannot_be_measured_is_refused() {
    run(&mut laneway("perf allreduce --size 6")).assert_fails(2, "whole number of f32");
    run(&mut laneway("perf allreduce --ranks 0")).assert_fails(2, "--ranks");
    run(&mut laneway("perf allreduce --size 100T")).assert_fails(1, "smaller --size");
    run(&mut laneway("perf allreduce --memory nonesuch")).assert_fails(1, "nonesuch");
    run(&mut laneway("perf allreduce --launched")).assert_fails(1, "no launcher");
}

#[test]
fn a_rank_that_is_killed_ends_the_run_and_is_named() {
    let running = Running::start(&mut laneway("perf allreduce --ranks 3 --size 8 --time 1h"));
    eventually("the table's head", || running.stdout().contains("algorithm").then_some(()));
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", running.child.id())).unwrap();
    let last = children.split_whitespace().last().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(last).unwrap(), Signal::KILL).unwrap();
    running.finish().assert_fails(1, "error: rank 2 is gone");
}
