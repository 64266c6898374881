//! Counts the instructions of an 8-byte send with callgrind, on the software adapter, whose own work is left out.
//!
//! `cargo run --release -p laneway-mlx5-tests --example mlx5_instructions` prints the table, and fails if a target is
//! missed. It keeps each profile beside the program, for `callgrind_annotate`.

#[allow(dead_code, reason = "it serves the tests too")]
#[path = "../../tests/mlx5_rings/client/mod.rs"]
mod client;
mod workloads;

use std::path::Path;
use std::process::{Command, ExitCode};

use workloads::{BURST, SENDS};

/// The most instructions of a tagged send, with its share of progress.
const TAGGED_TARGET: f64 = 160.0;
/// A clock that runs as if valgrind slowed nothing down, so that the counts do not depend on the machine's load.
const CLOCK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/examples/instructions/clock.c");

/// Instructions for each send.
#[derive(Clone, Copy)]
struct Count {
    post: f64,
    complete: f64,
}

impl Count {
    fn total(self) -> f64 {
        self.post + self.complete
    }
}

/// What callgrind wrote of one workload.
struct Profile(String);

impl Profile {
    fn of(workload: &str, program: &Path, clock: &Path) -> Profile {
        let file = program.with_file_name(format!("callgrind.{workload}"));
        let status = Command::new("valgrind")
            .env("LD_PRELOAD", clock)
            .args(["--tool=callgrind", "--quiet", "--compress-strings=no"])
            .args(["--toggle-collect=counted_post", "--toggle-collect=counted_complete"])
            .arg(format!("--callgrind-out-file={}", file.display()))
            .args([program.as_os_str(), workload.as_ref()])
            .status();
        assert!(status.expect("this needs valgrind").success(), "{workload} failed");
        Profile(std::fs::read_to_string(file).expect("callgrind writes its file"))
    }

    /// The instructions within all calls of a function, for each send.
    fn within(&self, function: &str) -> f64 {
        let (mut lines, mut sum) = (self.0.lines(), 0);
        // A call is three lines: the function's name, how often it was called, and a position with the cost.
        while lines.any(|line| line.strip_prefix("cfn=").is_some_and(|name| name == function)) {
            sum += lines.nth(1).and_then(|line| line.split(' ').nth(1)?.parse::<u64>().ok()).unwrap_or(0);
        }
        assert!(sum > 0, "{function} was never called");
        sum as f64 / SENDS as f64
    }

    fn whole(&self) -> Count {
        Count { post: self.within("counted_post"), complete: self.within("counted_complete") }
    }

    /// The share of the plugins, from their entry points on.
    fn plugins(&self) -> Count {
        let [post, complete] =
            ["send", "poll"].map(|call| self.within(&format!("laneway_plugin_api::export::port::{call}")));
        Count { post, complete }
    }
}

fn main() -> ExitCode {
    if let Some(workload) = std::env::args().nth(1) {
        workloads::run(&workload);
        return ExitCode::SUCCESS;
    }
    if cfg!(debug_assertions) {
        eprintln!("the counts mean nothing without --release");
        return ExitCode::FAILURE;
    }
    let program = std::env::current_exe().expect("a program has a path");
    let clock = program.with_file_name("clock.so");
    let built = Command::new("cc").args(["-O2", "-shared", "-fPIC", CLOCK, "-o"]).arg(&clock).status();
    assert!(built.expect("this needs a C compiler").success());
    let profile = |workload| Profile::of(workload, &program, &clock);
    let [library_each, rings_each, library, rings] = ["library_each", "rings_each", "library", "rings"].map(profile);
    let [direct, dynamic] = ["rc_mlx5", "dc_mlx5"].map(profile);
    println!("| Instructions for each send | Signalled | Post | Complete | Both |\n|---|---|---|---|---|");
    for (what, run, count) in [
        ("libmlx5's `ibv_post_send` and `ibv_poll_cq`", 1, library_each.whole()),
        ("Laneway's rings", 1, rings_each.whole()),
        ("libmlx5's `ibv_post_send` and `ibv_poll_cq`", BURST, library.whole()),
        ("Laneway's rings", BURST, rings.whole()),
        ("`rc_mlx5`, from the plugin ABI, with flow control", 2 * BURST, direct.plugins()),
        ("a whole tagged send on `rc_mlx5`", 2 * BURST, direct.whole()),
        ("a whole tagged send on `dc_mlx5`", 1, dynamic.whole()),
    ] {
        println!("| {what} | 1 in {run} | {:.0} | {:.0} | {:.0} |", count.post, count.complete, count.total());
    }
    let targets = [
        ("the rings take fewer than libmlx5", rings_each.whole().total() < library_each.whole().total()),
        ("rc_mlx5 takes fewer than libmlx5", direct.plugins().total() < library.whole().total()),
        ("a whole tagged send takes under 160", direct.whole().total() < TAGGED_TARGET),
    ];
    targets.iter().for_each(|(target, is_met)| println!("{}: {target}", if *is_met { "met" } else { "MISSED" }));
    if targets.iter().all(|&(_, is_met)| is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
