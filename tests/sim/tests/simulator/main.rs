//! The simulator: the real core on simulated plugins and a virtual clock.
//!
//! One seed draws a world, settings, a workload and faults. Then the faults stop, and everything has to finish.
//! `LANEWAY_TEST_SEEDS` is a count of seeds, or a range such as `17..18`; a single seed prints its story.

#[allow(dead_code, unused_macros, reason = "the other tests on simulated plugins use the rest")]
#[path = "../../../simulated/memory.rs"]
mod memory;

#[macro_use]
mod requests;

mod checks;
mod crowd;
mod faults;
mod raids;
mod run;
mod setup;
mod sides;
mod workload;

use std::ops::Range;
use std::panic::catch_unwind;
use std::process::Command;

use laneway_sandbox::log;
use laneway_sim::Heap;

#[global_allocator]
static HEAP: Heap = Heap;

const SEEDS: &str = "LANEWAY_TEST_SEEDS";

fn check(seed: u64) {
    let leaks = || {
        let before = Heap::live();
        run::run(seed, false);
        Heap::live() - before
    };
    // A first run may have filled a static.
    if leaks() != 0 {
        assert_eq!(leaks(), 0, "bytes of the heap were leaked");
    }
}

#[test]
fn every_request_ends_rightly_whatever_goes_wrong() {
    // SAFETY: it only keeps the allocator from returning memory to the kernel between runs.
    _ = unsafe {
        [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD, libc::M_TOP_PAD].map(|it| libc::mallopt(it, 32 << 20))
    };
    let seeds = std::env::var(SEEDS).unwrap_or("200".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let seeds: Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let fails =
        |&seed: &u64| catch_unwind(|| check(seed)).inspect_err(|_| eprintln!("{SEEDS}={seed}..{}", seed + 1)).is_err();
    let failing: Vec<_> = seeds.clone().filter(fails).take(40).collect();
    // The story has a run of its own, since printing may take memory.
    if seeds.end - seeds.start == 1 {
        log::take_warnings();
        run::run(seeds.start, true);
    }
    assert_eq!(failing, [0; 0], "these seeds fail");
}

/// Each process has other addresses, other hash seeds and another pace.
#[test]
fn a_seed_tells_the_same_story_in_every_process() {
    let story = |seed: u64| {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.args(["every_request_ends_rightly", "--nocapture"]).env(SEEDS, format!("{seed}..{}", seed + 1));
        let told = String::from_utf8(test.output().unwrap().stdout).unwrap();
        told.split_once("test result").expect("the test ends").0.to_owned()
    };
    let stories: Vec<_> = (0..20).map(story).collect();
    for (seed, first) in (0..).zip(&stories) {
        assert!(first.contains("has ended") && stories.iter().filter(|&other| other == first).count() == 1);
        assert!(story(seed) == *first, "seed {seed} went another way");
    }
}
