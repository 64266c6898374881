//! Staging for a receiver on the same host: in memory that the sender lends, or on the GPUs.

use std::time::Duration;

use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, fail, is_active, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, STAGED_MM, WITH_IPC, by_ipc, finish};
use laneway_cuda_rig::vendor::gpu;
use laneway_testing::pair::{DEADLINE, pattern, step_until};

on_all!(2: a_piece_that_was_taken_back_is_not_received, long_private_buffers_are_staged_on_the_gpu);
on_stand_ins!(2:
    one_pool_serves_every_size,
    a_pool_that_cannot_be_pinned_is_copied_round,
    staging_stays_on_the_buffers_gpu,
);

const LENGTHS: [usize; 4] = [5000, 300_000, 9 << 20, 70_000];

fn is_lent(party: &Party) -> bool {
    let rows = party.peer().explain(gpu(), gpu()).unwrap().thresholds;
    rows.last().unwrap().route.as_ref().unwrap().contains("> mm/memory map >")
}

fn long_private_buffers_are_staged_on_the_gpu(rank: &Rank) {
    const LONG: usize = (20 << 20) + 5;
    use_gpu(0);
    // On one GPU it is slower, so it has to be asked for.
    let party = Party::join(rank, WITH_IPC);
    party.pass((0, 1), Kind::Pooled, 1, &[LONG]);
    assert_eq!(by_ipc(party.peer()), 0);
    let party = Party::join_with(rank, &[("transports", WITH_IPC), ("staging_memory", "cuda")]);
    for kind in [Kind::Pooled, Kind::Managed, Kind::Virtual { is_exportable: false }] {
        let before = by_ipc(party.peer());
        [(0, 1), (1, 0)].into_iter().for_each(|ends| party.pass(ends, kind, 1, &[LONG; 2]));
        assert_eq!(by_ipc(party.peer()) - before, 4 * LONG, "{kind:?}");
    }
}

fn staging_stays_on_the_buffers_gpu(rank: &Rank) {
    // In a DGX-1, GPU 3 has a link to GPU 2, and none to GPU 5.
    for (gpus, by_gpu) in [([3, 2], 9 << 20), ([3, 5], 0)] {
        use_gpu(gpus[rank.index]);
        let party = Party::join(rank, WITH_IPC);
        party.pass((0, 1), Kind::Pooled, 1, &[9 << 20]);
        assert_eq!(by_ipc(party.peer()), by_gpu);
    }
    assert!(!is_active(0));
}

fn one_pool_serves_every_size(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, STAGED_MM);
    LENGTHS.iter().for_each(|&length| party.pass((0, 1), Kind::Plain, 1, &[length; 2]));
    assert!(is_lent(&party));
    assert_eq!([c"cuMemHostRegister_v2", c"cuMemHostUnregister"].map(calls), [1, 0]);
    drop(party);
    assert_eq!(calls(c"cuMemHostUnregister"), 1);
}

fn a_pool_that_cannot_be_pinned_is_copied_round(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, STAGED_MM);
    fail(c"cuMemHostRegister_v2", CUDA_ERROR_OUT_OF_MEMORY, rank.index as u64);
    (0..2).for_each(|seed| party.pass((0, 1), Kind::Plain, seed, &LENGTHS));
    assert_eq!(log::count("mm/memory map"), 1);
    assert!(!party.is_first() || !is_lent(&party));
}

/// The receiver is told of a piece, and copies it only after the sender has given it up.
fn a_piece_that_was_taken_back_is_not_received(rank: &Rank) {
    const LENGTH: usize = 100_000;
    use_gpu(0);
    let party = Party::join(rank, STAGED_MM);
    party.pass((0, 1), Kind::Plain, 0, &[LENGTH]);
    let (peer, buffers) = (party.peer(), [1, 2].map(|seed| Buffer::holding(Kind::Plain, &pattern(seed, LENGTH))));
    if party.is_first() {
        let [first, second] = [1, 2].map(|tag| peer.send(tag, buffers[tag as usize - 1].whole()));
        let sent = || peer.counters().unwrap().lanes.iter().map(|lane| lane.sent_bytes).sum::<u64>();
        let before = sent();
        rank.meet(&[]);
        rank.meet(&[]);
        step_until(&[&party.worker], || sent() > before);
        assert!(first.timeout(Duration::ZERO).wait().is_err());
        rank.meet(&[]);
        finish(second);
    } else {
        rank.meet(&[]);
        step_until(&[&party.worker], || peer.probe(2).is_some());
        let first = peer.receive(1, buffers[1].whole());
        rank.meet(&[]);
        rank.meet(&[]);
        let second = peer.receive(2, buffers[0].whole());
        assert!(first.timeout(DEADLINE).wait().is_err(), "a piece that was no longer lent has been trusted");
        finish(second);
        assert!(buffers[0].read() == pattern(2, LENGTH));
    }
}
