//! What starting up costs. Run it with `--release -- --nocapture` to see the figures.

use std::time::Instant;

use laneway_testing::pair::worker;
use laneway_testing::sandbox::alone;

use crate::rig::*;

/// It leaves out files, of which nearly all is the code of this unoptimised program.
fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let figure = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    ["RssAnon:", "RssShmem:"]
        .map(|name| figure(name).trim_end_matches("kB").trim().parse::<usize>().unwrap())
        .iter()
        .sum()
}

#[test]
fn a_context_a_worker_and_a_first_message_take_under_1_mib() {
    alone(|| {
        let (peer, address) = spawn(&[], |worker, _| send_pattern(receive_pattern(worker, 1, 8), 2, 8));
        let (before, start) = (resident_kib(), Instant::now());
        let ours = worker(&[]);
        let opened = start.elapsed();
        send_pattern(ours.connect(&address).unwrap(), 1, 8);
        receive_pattern(&ours, 2, 8);
        let (answered, added) = (start.elapsed(), resident_kib().saturating_sub(before));
        println!("context and worker: {opened:?}; with a first message and its answer: {answered:?}, {added} KiB");
        assert!(added < 1 << 10);
        peer.join();
    });
}
