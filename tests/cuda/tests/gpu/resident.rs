//! Transfers while a kernel stays on the GPU.

use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED;
use laneway::{Access, Element, List, Reduce};
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, fail, free_memory, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, STAGED_MM, STAGED_TCP, WITH_IPC, by_ipc, finish, finish_all};
use laneway_cuda_rig::resident::{Resident, Size};
use laneway_testing::pair::{DEADLINE, pattern, step_until, worker};

on_all!(2:
    no_transfer_waits_for_the_kernels_to_load,
    memory_that_a_peer_has_freed_is_unmapped_after_the_kernel,
);
on_all!(1:
    reductions_are_loaded_with_the_worker,
);
on_stand_in!(2: kernels_serve_once_the_gpu_is_free, an_old_driver_is_not_waited_for_either);
on_both!(2: no_transfer_waits_for_a_kernel_to_start, a_worker_opens_beside_a_full_gpu);
on_both!(1: batch_after_batch_is_taken_over, a_reduction_that_cannot_run_holds_up_no_copy);

const LENGTH: usize = 8 << 20;
const POISON: u8 = 0xee;

/// Sends from the first rank's buffer to the second's: short messages at once, a long one, and a list.
fn pass_every_shape(party: &Party, buffer: &Buffer) {
    let (peer, bytes) = (party.peer(), pattern(1, LENGTH));
    buffer.write(&if party.is_first() { bytes.clone() } else { vec![0; LENGTH] });
    let post =
        |range| if party.is_first() { peer.send(1, buffer.part(range)) } else { peer.receive(1, buffer.part(range)) };
    finish_all((0..4).map(|at| post(at * 4096..(at + 1) * 4096)));
    finish(post(1 << 20..LENGTH));
    let list = List::new((4..256).map(|at| buffer.part(at * 4096..(at + 1) * 4096)));
    finish(if party.is_first() { peer.send(1, list) } else { peer.receive(1, list) });
    assert!(buffer.read() == bytes);
}

/// Passes messages beside a kernel, and then gives Laneway's kernels that could not start the chance to do harm.
fn pass_beside(size: Size, party: &Party, buffer: &Buffer) {
    let kernel = Resident::start(size);
    party.meet(&[]);
    pass_every_shape(party, buffer);
    let poison = vec![POISON + party.rank.index as u8; LENGTH];
    buffer.write(&poison);
    party.meet(&[]);
    kernel.stop();
    party.meet(&[]);
    assert!(buffer.read() == poison, "a late kernel has touched a buffer that was handed back");
}

fn no_transfer_waits_for_the_kernels_to_load(rank: &Rank) {
    let parties = [WITH_IPC, STAGED_MM].map(|transports| Party::join(rank, transports));
    use_gpu(0);
    let (buffer, kernel) = (Buffer::new(Kind::Plain, LENGTH), Resident::start(Size::OneBlock));
    for party in &parties {
        party.meet(&[]);
        pass_every_shape(party, &buffer);
        party.meet(&[]);
    }
    kernel.stop();
    assert_eq!(by_ipc(parties[0].peer()), LENGTH);
}

fn no_transfer_waits_for_a_kernel_to_start(rank: &Rank) {
    use_gpu(0);
    for transports in [STAGED_MM, STAGED_TCP, WITH_IPC] {
        let (party, buffer) = (Party::join(rank, transports), Buffer::new(Kind::Plain, LENGTH));
        for _ in 0..2 {
            pass_every_shape(&party, &buffer);
            party.meet(&[]);
            pass_beside(Size::Full, &party, &buffer);
        }
    }
}

fn a_worker_opens_beside_a_full_gpu(rank: &Rank) {
    use_gpu(0);
    let (buffer, kernel) = (Buffer::new(Kind::Plain, LENGTH), Resident::start(Size::Full));
    let party = Party::join(rank, WITH_IPC);
    pass_every_shape(&party, &buffer);
    party.meet(&[]);
    kernel.stop();
}

fn memory_that_a_peer_has_freed_is_unmapped_after_the_kernel(rank: &Rank) {
    use_gpu(0);
    let (party, buffer) = (Party::join(rank, WITH_IPC), Buffer::new(Kind::Plain, LENGTH));
    let (context, freed) = (party.worker.context(), Buffer::new(Kind::Plain, 16 * LENGTH));
    // SAFETY: the buffer outlives the region and its accesses.
    let region = unsafe { context.register_raw(freed.address as *mut u8, LENGTH, Access::ALL) }.unwrap();
    let remote = context.open_remote(&party.meet(&region.key())[1]).unwrap();
    party.is_first().then(|| finish(party.peer().get(&remote, 0, buffer.whole())));
    party.meet(&[]);
    drop((remote, region, freed));
    let (kernel, start) = (party.is_first().then(|| Resident::start(Size::OneBlock)), Instant::now());
    // The mapping is found to be stale within this time.
    while start.elapsed() < Duration::from_millis(600) {
        party.worker.wait(Some(Duration::from_millis(10)));
    }
    pass_every_shape(&party, &buffer);
    if let Some(kernel) = kernel {
        let free_before = free_memory();
        kernel.stop();
        step_until(&[&party.worker], || free_memory() > free_before + 8 * LENGTH);
    }
}

/// Passes messages until a rank has copied some by a kernel.
fn await_launch(party: &Party) {
    let (before, start) = (calls(c"cuLaunchKernel"), Instant::now());
    while !party.meet(&[(calls(c"cuLaunchKernel") > before).into()]).concat().contains(&1) {
        assert!(start.elapsed() < DEADLINE, "the copy engines still serve");
        party.pass((0, 1), Kind::Plain, 1, &[8, 8]);
    }
}

fn kernels_serve_once_the_gpu_is_free(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    use_gpu(0);
    let buffer = Buffer::new(Kind::Plain, LENGTH);
    for size in [Size::OneBlock, Size::Full] {
        pass_beside(size, &party, &buffer);
        await_launch(&party);
    }
}

fn an_old_driver_is_not_waited_for_either(rank: &Rank) {
    fail(c"cuCtxRecordEvent", CUDA_ERROR_NOT_SUPPORTED, u64::MAX);
    kernels_serve_once_the_gpu_is_free(rank);
}

fn batch_after_batch_is_taken_over(_: &Rank) {
    use_gpu(0);
    let (worker, bytes) = (worker(&[]), pattern(1, 2000));
    let (source, sink) = (Buffer::holding(Kind::Plain, &bytes), Buffer::new(Kind::Plain, 2000));
    let kernel = Resident::start(Size::Full);
    let start = |at| {
        let copy = worker.copy(source.part(at..at + 100), sink.part(at..at + 100));
        worker.progress();
        copy
    };
    for copy in (0..2000).step_by(100).map(start).collect::<Vec<_>>() {
        copy.timeout(DEADLINE).wait().unwrap();
    }
    assert!(sink.read() == bytes);
    sink.write(&[POISON; 2000]);
    kernel.stop();
    assert_eq!(sink.read(), [POISON; 2000]);
}

fn a_reduction_that_cannot_run_holds_up_no_copy(_: &Rank) {
    let worker = worker(&[]);
    use_gpu(0);
    // The first time its module cannot be loaded, and the second time its kernel cannot start.
    for size in [Size::OneBlock, Size::Full] {
        let [left, right, source, sink] = [1, 2, 3, 4].map(|byte| Buffer::holding(Kind::Plain, &[byte; 100]));
        let kernel = Resident::start(size);
        let sum = worker.reduce(Reduce::Sum, Element::U8, left.whole(), right.whole(), left.whole());
        worker.copy(source.whole(), sink.whole()).timeout(DEADLINE).wait().unwrap();
        assert_eq!(sink.read(), [3; 100]);
        kernel.stop();
        sum.timeout(DEADLINE).wait().unwrap();
        assert_eq!(left.read(), [3; 100]);
    }
}

fn reductions_are_loaded_with_the_worker(_: &Rank) {
    use_gpu(0);
    let (worker, numbers) = (worker(&[]), Buffer::holding(Kind::Plain, &[2; 100]));
    let kernel = Resident::start(Size::OneBlock);
    let sum = worker.reduce(Reduce::Sum, Element::U8, numbers.whole(), numbers.whole(), numbers.whole());
    sum.timeout(DEADLINE).wait().unwrap();
    kernel.stop();
    assert_eq!(numbers.read(), [4; 100]);
}
