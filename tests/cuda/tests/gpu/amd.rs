//! What only HIP needs.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY};
use laneway::{Class, Element, Reduce};
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, fail, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, STAGED_MM, WITH_IPC, by_ipc};
use laneway_cuda_rig::resident::{Resident, Size};
use laneway_cuda_rig::vendor::gpu;
use laneway_testing::pair::{DEADLINE, pattern, worker};

use crate::engine::{copy_entry, domain};
use crate::memory::pass_scattered;

on!([hip_stand_in: Hip] 1:
    an_allocation_beyond_4_gib_keeps_its_length,
    memory_that_hip_did_not_allocate_is_the_hosts,
    a_copy_on_a_full_gpu_ends_once_there_is_room,
);
on!([hip_stand_in: Hip] 2: a_thread_keeps_its_device_and_gets_no_error, kernels_that_do_not_compile_are_copied_round);

fn an_allocation_beyond_4_gib_keeps_its_length(_: &Rank) {
    use_gpu(0);
    let buffer = Buffer::new(Kind::Plain, (4 << 30) + 4096);
    let found = domain(copy_entry()).query(buffer.address + (3 << 30), false).unwrap();
    assert_eq!((found.allocation.address as u64, found.allocation.length), (buffer.address, buffer.length));
    assert_eq!(found.class, gpu());
}

fn memory_that_hip_did_not_allocate_is_the_hosts(_: &Rank) {
    use_gpu(0);
    let mut address = 0_u64;
    hip!(hsa_amd_memory_pool_allocate(0, 64 << 20, 0, &raw mut address));
    assert_eq!(worker(&[]).context().class_of(address as *const u8), Class::HOST);
}

fn a_copy_on_a_full_gpu_ends_once_there_is_room(_: &Rank) {
    use_gpu(0);
    let (worker, bytes) = (worker(&[]), pattern(1, 2000));
    let (source, sink) = (Buffer::holding(Kind::Plain, &bytes), Buffer::new(Kind::Plain, 2000));
    let (kernel, start) = (Resident::start(Size::Full), Instant::now());
    let copy = worker.copy(source.whole(), sink.whole());
    // On NVIDIA's GPUs, the copy engines would have taken it over by then.
    while start.elapsed() < Duration::from_millis(50) {
        worker.wait(Some(Duration::from_millis(1)));
    }
    assert!(!copy.is_done());
    kernel.stop();
    copy.timeout(DEADLINE).wait().unwrap();
    assert!(sink.read() == bytes);
}

fn a_thread_keeps_its_device_and_gets_no_error(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    use_gpu(1);
    let buffers = [Kind::Plain, Kind::Pooled].map(|kind| Buffer::holding(kind, &[1; 100]));
    use_gpu(2);
    fail(c"cuStreamCreateWithPriority", CUDA_ERROR_OUT_OF_MEMORY, 1);
    // HIP refuses a handle for the pooled memory, and to enable peer access twice.
    for source in buffers.iter().cycle().take(4) {
        let sink = Buffer::new(Kind::Plain, 100);
        let copy = || party.worker.copy(source.whole(), sink.whole()).timeout(DEADLINE).wait().map(drop);
        copy().or_else(|_| copy()).unwrap();
        assert_eq!(sink.read(), [1; 100]);
    }
    assert_eq!(party.worker.context().class_of(ptr::null()), Class::HOST);
    party.pass((0, 1), Kind::Plain, 1, &[8, 3 << 20]);
    assert!(calls(c"cuCtxEnablePeerAccess") > 1 && by_ipc(party.peer()) > 0);
    let mut device = 0_u32;
    hip!(hipGetLastError());
    hip!(hipGetDevice(&raw mut device));
    assert_eq!(device, 2);
}

fn kernels_that_do_not_compile_are_copied_round(rank: &Rank) {
    use_gpu(0);
    fail(c"hiprtcCompileProgram", CUDA_ERROR_INVALID_VALUE, u64::MAX);
    let party = Party::join(rank, STAGED_MM);
    (0..2).for_each(|_| pass_scattered(&party, Kind::Plain));
    assert_eq!(log::count("for gfx942:sramecc+:xnack-: error: the stand-in's"), 1);
    let numbers = Buffer::new(Kind::Plain, 100);
    let sum = party.worker.reduce(Reduce::Sum, Element::U8, numbers.whole(), numbers.whole(), numbers.whole());
    let error = sum.timeout(DEADLINE).wait().map(drop).unwrap_err().error;
    assert!(error.to_string().contains("hiprtcCompileProgram failed"), "{error}");
    assert_eq!(calls(c"hiprtcCompileProgram"), 2);
}
