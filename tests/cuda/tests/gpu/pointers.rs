//! Telling device memory from the host's.

use std::{ptr, thread};

use laneway::Class;
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::vendor::{self, gpu};
use laneway_testing::pair::settings;

on_all!(1: device_memory_is_known_on_every_thread);
on_stand_ins!(1: the_heap_static_data_and_the_stack_cost_no_question);
on_stand_in!(1: the_toolkits_stub_is_passed_over);

fn the_heap_static_data_and_the_stack_cost_no_question(_: &Rank) {
    static CONSTANT: [u8; 4] = [1, 2, 3, 4];
    static mut ZEROED: [u8; 1 << 20] = [0; 1 << 20];
    use_gpu(0);
    let (context, on_stack) = (laneway::open_with(settings(&[])).unwrap(), [0_u8; 8]);
    // SAFETY: the call only reads the break. The test's own thread allocates elsewhere.
    let in_heap = unsafe { libc::sbrk(0) }.cast::<u8>().wrapping_sub(1).cast_const();
    let questions = |address| {
        let before = calls(c"cuPointerGetAttributes");
        assert_eq!(context.class_of(address), Class::HOST);
        calls(c"cuPointerGetAttributes") - before
    };
    let in_zeroed = (&raw const ZEROED).cast::<u8>().wrapping_add(1 << 19);
    assert_eq!(questions(vec![0_u8; 64 << 20].as_ptr()), 1);
    assert_eq!([in_heap, CONSTANT.as_ptr(), in_zeroed, on_stack.as_ptr()].map(questions), [0; 4]);
}

/// Threads' stacks and allocations are neighbours, and take over each other's addresses.
fn device_memory_is_known_on_every_thread(_: &Rank) {
    use_gpu(0);
    let (context, mut buffers) = (laneway::open_with(settings(&[])).unwrap(), Vec::new());
    for _ in 0..8 {
        buffers.push(Buffer::new(Kind::Plain, 2 << 20));
        let ends: Vec<_> = buffers.iter().flat_map(|it| [it.address, it.address + it.length as u64 - 1]).collect();
        let check = || ends.iter().for_each(|&address| assert_eq!(context.class_of(address as *const u8), gpu()));
        thread::scope(|scope| _ = scope.spawn(check));
        check();
    }
}

fn the_toolkits_stub_is_passed_over(rank: &Rank) {
    rank.install_stub();
    let (mut context, mut address) = (0_u64, 0_u64);
    // A program is linked to the driver by this name.
    // SAFETY: the library is the stand-in, and each call below has the arguments that it expects.
    let call = |name, first, second| assert_eq!(unsafe { vendor::call(c"libcuda.so.1", name, &[first, second]) }, 0);
    call(c"cuInit", 0, 0);
    call(c"cuDevicePrimaryCtxRetain", ptr::from_mut(&mut context) as u64, 0);
    call(c"cuCtxPushCurrent_v2", context, 0);
    call(c"cuMemAlloc_v2", ptr::from_mut(&mut address) as u64, 4096);
    assert_eq!(laneway::open_with(settings(&[])).unwrap().class_of(address as *const u8), gpu());
}
