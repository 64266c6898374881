//! Collectives on device memory.

use std::mem::ManuallyDrop;
use std::time::Duration;

use laneway::Worker;
use laneway_collectives::{ErrorKind, Group, RawSlice, Reduce};
use laneway_cuda_rig::cuda::{self, Buffer, Kind};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::sys::CUresult;
use laneway_testing::pair::worker;

use crate::reference::*;
use crate::rig::*;

on_both!(4: every_collective_equals_the_reference, a_rank_on_the_host_among_devices_is_named);
on_both!(4: buffers_of_any_kind_are_reduced_though_they_come_and_go, varying_blocks_pass_between_hosts_and_devices);
on_both!(2: a_device_rounds_as_the_host_does);
on_stand_in!(4: one_rank_of_each_gpu_does_the_work, gpus_that_do_not_reach_each_other_exchange_messages);
on_stand_in!(4: a_kernel_that_fails_on_mapped_buffers_does_too);
on_stand_in!(4: a_kernel_that_fails_on_one_rank_fails_all_and_is_logged_once, a_kernel_that_cannot_start_does_too);

fn join<'w>(worker: &'w Worker, rank: &Rank) -> Group<'w> {
    let size = rank.meet(&[]).len();
    let group = meet(worker, rank.index, size, |own| String::from_utf8(rank.meet(own.as_bytes()).remove(0)).unwrap());
    rank.meet(&[]);
    group.unwrap()
}

/// Numbers on the current GPU. None take no memory.
struct OnDevice<T>(Option<Buffer>, RawSlice<T>);

impl<T: Plain> OnDevice<T> {
    fn holding(numbers: &[T]) -> OnDevice<T> {
        OnDevice::of_kind(Kind::Plain, numbers)
    }

    fn of_kind(kind: Kind, numbers: &[T]) -> OnDevice<T> {
        let bytes: Vec<_> =
            numbers.iter().flat_map(|it| it.bits().to_le_bytes().into_iter().take(size_of::<T>())).collect();
        let buffer = (!numbers.is_empty()).then(|| Buffer::holding(kind, &bytes));
        let address = buffer.as_ref().map_or(0, |buffer| buffer.address);
        // SAFETY: tests keep their buffers until their collectives have ended.
        OnDevice(buffer, unsafe { RawSlice::new(address as *const T, numbers.len()) })
    }

    fn read(&self) -> Vec<T> {
        let number = |bytes: &[u8]| T::wild(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)));
        self.0.as_ref().map(Buffer::read).unwrap_or_default().chunks(size_of::<T>()).map(number).collect()
    }
}

fn check<T: Plain>(group: &Group, case: Case) {
    check_on::<T>(Kind::Plain, group, case);
}

fn check_on<T: Plain>(kind: Kind, group: &Group, case: Case) {
    let [input, output, expected] = case.data::<T>(group.rank(), group.size());
    let (from, into) = (OnDevice::of_kind(kind, &input), OnDevice::of_kind(kind, &output));
    if case.is_in_place {
        case.start(group, into.1).wait().unwrap();
    } else {
        case.start(group, (from.1, into.1)).wait().unwrap();
    }
    assert!(into.read() == expected && from.read() == input, "{case:?} on {group:?}");
}

fn every_collective_equals_the_reference(rank: &Rank) {
    cuda::use_gpu(0);
    for changes in EVERY_ALGORITHM.into_iter().chain([&[("transports", "mm,cuda_copy")][..]]) {
        let worker = worker(changes);
        let group = join(&worker, rank);
        let counts = if changes.is_empty() { &[0, 3, 1501][..] } else { &[1501] };
        let cases = counts.iter().flat_map(|&count| Case::all(count, rank.index));
        cases.step_by(if changes.is_empty() { 1 } else { 2 }).for_each(|case| check::<f32>(&group, case));
        if changes.is_empty() {
            check::<u64>(&group, Case::allreduce(Reduce::Sum, 100_003));
        }
    }
}

fn reductions(count: usize, rank: usize) -> impl Iterator<Item = Case> {
    Case::all(count, rank).filter(|case| matches!(case.which, Which::Reduce | Which::Allreduce | Which::ReduceScatter))
}

/// Each collective's buffers are freed at once, so the next ones have the same addresses.
fn buffers_of_any_kind_are_reduced_though_they_come_and_go(rank: &Rank) {
    cuda::use_gpu(0);
    let worker = worker(&[]);
    let group = join(&worker, rank);
    let unshared = if rank.index == 2 { Kind::Pooled } else { Kind::Plain };
    for kind in [Kind::Plain, Kind::Virtual { is_exportable: true }, unshared, Kind::Plain] {
        reductions(301, rank.index).for_each(|case| check_on::<i32>(kind, &group, case));
    }
    let bits = OnDevice::holding(&[1_u16 << rank.index, 0]);
    group.allreduce(Reduce::BitOr, bits.1).wait().unwrap();
    assert_eq!(bits.read(), [15, 0]);
}

fn varying_blocks_pass_between_hosts_and_devices(rank: &Rank) {
    cuda::use_gpu(0);
    let worker = worker(&[]);
    let group = join(&worker, rank);
    let has_private_counts =
        |case: &Case| case.is_varying && !matches!(case.which, Which::ReduceScatter | Which::Allgather);
    for case in [5, 9000].into_iter().flat_map(|count| Case::all(count, rank.index)).filter(has_private_counts) {
        check_on::<u32>(if rank.index.is_multiple_of(2) { Kind::Plain } else { Kind::Host }, &group, case);
    }
}

/// Reduces on these GPUs, and returns how many kernels this rank has launched for one allreduce.
fn launches_on(gpus: [i32; 4], rank: &Rank) -> u64 {
    cuda::use_gpu(gpus[rank.index]);
    let worker = worker(&[]);
    let group = join(&worker, rank);
    reductions(301, rank.index).for_each(|case| check::<f32>(&group, case));
    let [earlier, numbers] = [0, 1].map(|_| OnDevice::holding(&[rank.index as u32; 1000]));
    // One that has ended and is not collected must leave the next one's buffers open, however long that waits.
    let uncollected = group.allreduce(Reduce::Sum, earlier.1);
    poll_until(&worker, || uncollected.is_done());
    std::thread::sleep(Duration::from_millis(if rank.index == 3 { 250 } else { 0 }));
    let before = cuda::calls(c"cuLaunchKernel");
    let sums = group.allreduce(Reduce::Sum, numbers.1);
    assert_eq!(sums.algorithm().unwrap(), "shared, mapped");
    sums.wait().unwrap();
    assert_eq!(numbers.read(), [6; 1000]);
    cuda::calls(c"cuLaunchKernel") - before
}

fn one_rank_of_each_gpu_does_the_work(rank: &Rank) {
    for (gpus, launches) in [([0; 4], [1, 0, 0, 0]), ([1, 1, 2, 1], [1, 0, 1, 0]), ([0, 1, 2, 3], [1; 4])] {
        assert_eq!(launches_on(gpus, rank), launches[rank.index], "on {gpus:?}");
    }
}

fn gpus_that_do_not_reach_each_other_exchange_messages(rank: &Rank) {
    assert!(launches_on([0, 0, 5, 5], rank) > 0);
}

fn a_device_rounds_as_the_host_does(rank: &Rank) {
    fn check<T: Plain>(group: &Group) {
        for reduce in REDUCTIONS {
            let operands = wild_operands::<T>(reduce);
            let numbers = OnDevice::holding(&operands[group.rank()]);
            group.allreduce(reduce, numbers.1).wait().unwrap();
            assert_same_bits(reduce, &numbers.read(), &operands[2]);
        }
    }
    cuda::use_gpu(0);
    let worker = worker(&[("collective_algorithm", "knomial")]);
    let group = join(&worker, rank);
    for_every_number!(check(&group));
}

fn a_rank_on_the_host_among_devices_is_named(rank: &Rank) {
    cuda::use_gpu(0);
    let (worker, mut on_host, on_device) = (worker(&[]), [0_u8; 4], OnDevice::holding(&[0_u8; 4]));
    let group = join(&worker, rank);
    // SAFETY: the array outlives the collective.
    let numbers = if rank.index == 1 { unsafe { RawSlice::new(on_host.as_mut_ptr(), 4) } } else { on_device.1 };
    let error = assert_blames(group.allreduce(Reduce::Sum, numbers).wait(), ErrorKind::Mismatch, 1);
    assert!(error.to_string().contains("on a device"), "{error}");
}

/// With a radix of four, the other ranks have all that they need before rank 2 runs a kernel.
fn fail_on_one_rank(rank: &Rank, changes: Changes, function: &std::ffi::CStr, status: CUresult) {
    log::record();
    cuda::use_gpu(rank.index as i32);
    // A context that has faulted can free nothing.
    let (worker, numbers) = (worker(changes), ManuallyDrop::new(OnDevice::holding(&[1.0_f32; 5000])));
    let (group, logged) = (join(&worker, rank), log::count(""));
    group.allreduce(Reduce::Sum, numbers.1).wait().unwrap();
    rank.meet(&[]);
    if rank.index == 2 {
        cuda::fail(function, status, 1);
    }
    for _ in 0..3 {
        let error =
            assert_blames(group.allreduce(Reduce::Sum, numbers.1).timeout(PROMISE).wait(), ErrorKind::Failed, 2);
        assert!(error.to_string().contains(&format!("({})", status as u32)), "{error}");
    }
    rank.gather(&[], || _ = worker.wait(Some(PROMISE / 200)));
    // A transfer that was under way on the GPU as it faulted may report its own fall, at either end.
    let falls = log::count("refused a buffer").min(1);
    assert_eq!(log::count("") - logged - falls, 1);
}

fn a_kernel_that_fails_on_one_rank_fails_all_and_is_logged_once(rank: &Rank) {
    let changes = [("collective_algorithm", "knomial"), ("collective_radix", "4")];
    fail_on_one_rank(rank, &changes, c"run reduce", CUresult::CUDA_ERROR_LAUNCH_FAILED);
}

fn a_kernel_that_fails_on_mapped_buffers_does_too(rank: &Rank) {
    fail_on_one_rank(rank, &[], c"run reduce", CUresult::CUDA_ERROR_LAUNCH_FAILED);
}

fn a_kernel_that_cannot_start_does_too(rank: &Rank) {
    for changes in EVERY_ALGORITHM {
        fail_on_one_rank(rank, changes, c"launch reduce", CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    }
}
