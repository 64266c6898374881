//! Errors of the driver, cancelled requests and dead peers.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY};
use laneway::Error;
use laneway_testing::pair::{DEADLINE, pattern, step_until};

use crate::memory::pass_scattered;
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, fail, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, STAGED_MM, WITH_IPC, by_ipc, finish};

on_all!(2: a_cancelled_receive_leaves_its_buffer_alone, a_dead_peer_fails_every_request);
on_stand_ins!(2:
    a_failed_call_costs_only_speed,
    handles_that_do_not_open_are_staged_round,
    a_pair_that_cannot_be_mapped_is_tried_once,
    an_allocation_that_cannot_be_mapped_is_tried_once,
    memory_that_cannot_be_pinned_is_staged_round,
    a_kernel_that_does_not_load_is_copied_round,
    a_faulted_gpu_fails_both_sides,
);

const WINDOW: [usize; 6] = [8, 8, 5000, 5000, 5000, 3 << 20];

fn a_failed_call_costs_only_speed(rank: &Rank) {
    use_gpu(0);
    let staging = [c"cuStreamCreateWithPriority", c"cuEventCreate", c"cuEventRecord", c"cuMemHostRegister_v2"];
    let ipc = [c"cuStreamCreateWithPriority", c"cuIpcGetMemHandle", c"cuMemHostRegister_v2", c"cuLaunchKernel"];
    let cases = staging.map(|function| (STAGED_MM, function)).into_iter().chain(ipc.map(|it| (WITH_IPC, it)));
    for (transports, function) in cases {
        let (party, before) = (Party::join(rank, transports), calls(function));
        fail(function, CUDA_ERROR_OUT_OF_MEMORY, 1);
        party.pass((0, 1), Kind::Plain, 1, &WINDOW);
        let was_called = party.meet(&[(calls(function) > before).into()]).concat();
        assert!(was_called.contains(&1), "{function:?} had no chance to fail");
        fail(function, CUDA_ERROR_OUT_OF_MEMORY, 0);
    }
}

/// Passes messages while a function always fails.
fn without<'r>(function: &CStr, rank: &'r Rank, transports: &str) -> Party<'r> {
    use_gpu(0);
    fail(function, CUDA_ERROR_OUT_OF_MEMORY, u64::MAX);
    let party = Party::join(rank, transports);
    party.pass((0, 1), Kind::Plain, 1, &WINDOW);
    assert!(party.meet(&[(calls(function) > 0).into()]).concat().contains(&1));
    party
}

fn handles_that_do_not_open_are_staged_round(rank: &Rank) {
    assert_eq!(by_ipc(without(c"cuIpcOpenMemHandle_v2", rank, WITH_IPC).peer()), 0);
}

/// Sends many messages from one buffer while no handle opens, and says how often this side has tried one.
fn count_attempts(party: &Party) -> u64 {
    let (buffer, before) = (Buffer::new(Kind::Plain, 5000), calls(c"cuIpcOpenMemHandle_v2"));
    fail(c"cuIpcOpenMemHandle_v2", CUDA_ERROR_INVALID_VALUE, u64::MAX);
    for seed in 0..50 {
        if party.is_first() {
            buffer.write(&pattern(seed, 5000));
            finish(party.peer().send(seed, buffer.whole()));
        } else {
            finish(party.peer().receive(seed, buffer.whole()));
            assert!(buffer.read() == pattern(seed, 5000));
        }
    }
    let attempts = calls(c"cuIpcOpenMemHandle_v2") - before;
    fail(c"cuIpcOpenMemHandle_v2", CUDA_ERROR_INVALID_VALUE, 0);
    party.meet(&[]);
    attempts
}

fn a_pair_that_cannot_be_mapped_is_tried_once(rank: &Rank) {
    use_gpu(rank.index as i32);
    let party = Party::join(rank, WITH_IPC);
    assert!(count_attempts(&party) <= 1);
    party.pass((0, 1), Kind::Plain, 1, &[5000]);
    assert_eq!(by_ipc(party.peer()), 0);
}

fn an_allocation_that_cannot_be_mapped_is_tried_once(rank: &Rank) {
    use_gpu(rank.index as i32);
    let party = Party::join(rank, WITH_IPC);
    // Either side may copy a message, and each has to learn that the two GPUs reach each other.
    let start = Instant::now();
    while party.meet(&[(calls(c"cuIpcOpenMemHandle_v2") > 0).into()]).concat().contains(&0) {
        assert!(start.elapsed() < DEADLINE);
        [(0, 1), (1, 0)].into_iter().for_each(|ends| party.pass(ends, Kind::Plain, 1, &[8]));
    }
    // Each side tries the buffer, and the staging memory on the GPU.
    assert!(count_attempts(&party) <= 4);
    let before = by_ipc(party.peer());
    party.pass((0, 1), Kind::Plain, 1, &[5000]);
    assert_eq!(by_ipc(party.peer()) - before, 5000);
}

fn memory_that_cannot_be_pinned_is_staged_round(rank: &Rank) {
    without(c"cuMemHostRegister_v2", rank, STAGED_MM);
}

fn a_kernel_that_does_not_load_is_copied_round(rank: &Rank) {
    use_gpu(0);
    fail(c"cuModuleLoadData", CUDA_ERROR_OUT_OF_MEMORY, u64::MAX);
    let party = Party::join(rank, STAGED_MM);
    (0..2).for_each(|_| pass_scattered(&party, Kind::Plain));
    // Each of the two modules is tried once.
    assert_eq!((calls(c"cuModuleLoadData"), log::count("one by one")), (2, 1));
}

fn a_faulted_gpu_fails_both_sides(rank: &Rank) {
    for (gpu, transports) in (0..).zip([STAGED_MM, WITH_IPC]) {
        use_gpu(gpu);
        // Memory of a dead context cannot be freed.
        let (party, buffer) = (Party::join(rank, transports), ManuallyDrop::new(Buffer::new(Kind::Plain, 1 << 20)));
        fail(c"run", CUDA_ERROR_ILLEGAL_ADDRESS, u64::MAX);
        let peer = party.peer();
        let request = if party.is_first() { peer.send(1, buffer.whole()) } else { peer.receive(1, buffer.whole()) };
        let error = request.timeout(DEADLINE).wait().unwrap_err().error;
        assert!(error.to_string().contains("(700)"), "{error}");
        party.pass((0, 1), Kind::Host, 2, &WINDOW);
    }
}

fn a_cancelled_receive_leaves_its_buffer_alone(rank: &Rank) {
    use_gpu(0);
    for transports in [STAGED_MM, WITH_IPC] {
        let (party, length) = (Party::join(rank, transports), 5 << 20);
        let (bytes, poison, buffer) = (pattern(1, length), vec![0xee; length], Buffer::new(Kind::Plain, length));
        party.pass((0, 1), Kind::Plain, 100, &[8]);
        for tag in 0..12 {
            buffer.write(&bytes);
            let has_succeeded = if party.is_first() {
                party.peer().send(tag, buffer.whole()).timeout(DEADLINE).wait().is_ok()
            } else {
                buffer.write(&poison);
                step_until(&[&party.worker], || party.peer().probe(tag).is_some());
                let request = party.peer().receive(tag, buffer.whole());
                let has_succeeded = request.timeout(Duration::from_micros(4 << tag)).wait().is_ok();
                assert!(!has_succeeded || buffer.read() == bytes);
                buffer.write(&poison);
                has_succeeded
            };
            let outcomes = party.meet(&[has_succeeded.into()]);
            assert_eq!(outcomes[0], outcomes[1]);
            assert!(party.is_first() || buffer.read() == poison);
        }
    }
}

fn a_dead_peer_fails_every_request(rank: &Rank) {
    use_gpu(0);
    let (party, buffer) = (Party::join(rank, WITH_IPC), Buffer::new(Kind::Plain, 200 << 16));
    party.pass((0, 1), Kind::Plain, 0, &[8]);
    let (peer, part) = (party.peer(), |at: usize| buffer.part(at << 16..(at + 1) << 16));
    // Each side matches only some of the other's sends, so that there are requests at every stage.
    let sends = (0..100).map(|at| peer.send(1 + at as u64 % 2, part(at)));
    let mut requests: Vec<_> = sends.chain((100..200).map(|at| peer.receive(1, part(at)))).collect();
    if !party.is_first() {
        finish(requests.remove(100));
        rank.die();
    }
    let errors = requests.into_iter().filter_map(|request| request.timeout(DEADLINE).wait().err());
    let errors: Vec<_> = errors.map(|failed| failed.error).collect();
    assert!(errors.len() >= 100 && errors.iter().all(|error| matches!(error, Error::PeerLost(_))), "{errors:?}");
}
