//! The memory engine's reductions, through the plugin ABI.

use std::mem::ManuallyDrop;

use cuda_stand_in::arithmetic::combine;
use cudarc::driver::sys::CUresult::{CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES};
use laneway_cuda_rig::cuda::{Buffer, Kind, fail, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::vendor::gpu;
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Class, Code, Reduction};

use crate::engine::{completions, copy_entry, open};

on_all!(1: every_format_equals_a_host_loop, ties_zeros_and_nans_follow_the_rules, senseless_reductions_are_refused);
on_stand_ins!(1: a_failed_kernel_is_reported);

/// An element's type and width.
type Format = (u16, u16);
const HALF: Format = (3, 2);
const SINGLE: Format = (3, 4);
const DOUBLE: Format = (3, 8);
const BFLOAT: Format = (4, 2);
const SUM: u32 = 1;
const PRODUCT: u32 = 2;
const MINIMUM: u32 = 3;
const MAXIMUM: u32 = 4;

fn run(port: &mut Port, work: Reduction, class: Class) -> Option<Code> {
    // SAFETY: callers keep the buffers until this returns.
    match unsafe { port.reduce(&[work], &class, 1) } {
        Ok(_) => completions(port, 1)[0].1,
        Err(error) => Some(error.code()),
    }
}

/// Reduces in place. An element after the last must stay as it was.
fn reduce(port: &mut Port, operation: u32, (element, width): Format, pairs: &[[u64; 2]]) -> Vec<u64> {
    let bytes = |word: u64| word.to_le_bytes().into_iter().take(width.into());
    let buffers =
        [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).chain([77 + side as u64]).flat_map(bytes).collect());
    let buffers = buffers.map(|bytes: Vec<u8>| Buffer::holding(Kind::Plain, &bytes));
    let ([left, right], count) = (buffers.each_ref().map(|it| it.address), pairs.len() as u64);
    assert_eq!(run(port, Reduction { operation, element, width, left, right, destination: left, count }, gpu()), None);
    let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let mut results: Vec<_> = buffers[0].read().chunks(width.into()).map(word).collect();
    assert_eq!(results.pop(), Some(77));
    results
}

fn is_nan(format: Format, bits: u64) -> bool {
    let infinity = match format {
        HALF => 0x7c00,
        BFLOAT => 0x7f80,
        SINGLE => f32::INFINITY.to_bits().into(),
        DOUBLE => f64::INFINITY.to_bits(),
        _ => return false,
    };
    bits & u64::MAX >> (65 - 8 * format.1) > infinity
}

fn every_format_equals_a_host_loop(_: &Rank) {
    use_gpu(0);
    let (mut port, mut random) = (open(copy_entry()), fastrand::Rng::with_seed(1));
    let integers = [1, 2].into_iter().flat_map(|element| [1, 2, 4, 8].map(|width| (element, width)));
    for format in integers.chain([HALF, SINGLE, DOUBLE, BFLOAT]) {
        // Operands that differ in only their low bits have like exponents, so that their sums need rounding.
        let mut pair = || {
            let (left, change) = (random.u64(..), random.u64(..) >> random.u32(..16));
            [left, left ^ change].map(|bits| bits >> (64 - 8 * format.1))
        };
        let pairs: Vec<_> = (0..5001).map(|_| pair()).chain([[0, 0], [0, 2], [2, 0], [2, 4]]).collect();
        // Integers also have the bitwise and logical operations.
        for operation in SUM..=if format.0 <= 2 { 10 } else { MAXIMUM } {
            for (result, &[left, right]) in reduce(&mut port, operation, format, &pairs).into_iter().zip(&pairs) {
                let expected = combine(operation, format, left, right);
                let are_nans = operation < MINIMUM && is_nan(format, expected) && is_nan(format, result);
                assert!(result == expected || are_nans, "{operation}, {format:?}: {left:x}, {right:x} gave {result:x}");
            }
        }
    }
}

fn ties_zeros_and_nans_follow_the_rules(_: &Rank) {
    use_gpu(0);
    let mut port = open(copy_entry());
    for (operation, format, pair, expected) in [
        // 2048 + 1 and 2050 + 1, then 256 + 1 and 258 + 1, lie halfway between neighbours.
        (SUM, HALF, [0x6800, 0x3c00], 0x6800),
        (SUM, HALF, [0x6801, 0x3c00], 0x6802),
        (SUM, BFLOAT, [0x4380, 0x3f80], 0x4380),
        (SUM, BFLOAT, [0x4381, 0x3f80], 0x4382),
        (SUM, BFLOAT, [0x7f7f, 0x7f7f], 0x7f80),
        (SUM, SINGLE, [1, 2], 3),
        (PRODUCT, HALF, [0x0400, 0x3800], 0x0200),
        (MINIMUM, SINGLE, [0, 1 << 31], 0),
        (MAXIMUM, DOUBLE, [1 << 63, 0], 1 << 63),
        (MINIMUM, HALF, [0x7c01, 0x3c00], 0x7c01),
        (MAXIMUM, HALF, [0x3c00, 0x7e00], 0x3c00),
        (MINIMUM, (2, 1), [1, 0xff], 0xff),
        (MINIMUM, (1, 1), [1, 0xff], 1),
        (PRODUCT, (2, 2), [0x8000, 0xffff], 0x8000),
    ] {
        assert_eq!(reduce(&mut port, operation, format, &[pair]), [expected], "{operation}, {format:?}: {pair:x?}");
    }
    assert!(reduce(&mut port, SUM, SINGLE, &[]).is_empty());
}

fn sum_within(buffer: &Buffer) -> Reduction {
    let at = buffer.address;
    Reduction { operation: SUM, element: 1, width: 4, left: at, right: at + 8, destination: at + 16, count: 1 }
}

fn senseless_reductions_are_refused(_: &Rank) {
    use_gpu(0);
    let (mut port, buffer) = (open(copy_entry()), Buffer::new(Kind::Plain, 24));
    let sum = sum_within(&buffer);
    assert_eq!(run(&mut port, Reduction { right: sum.right + 2, ..sum }, gpu()), Some(Code::Invalid));
    assert_eq!(run(&mut port, Reduction { element: 4, ..sum }, gpu()), Some(Code::Unsupported));
    assert_eq!(run(&mut port, Reduction { width: 0, ..sum }, gpu()), Some(Code::Unsupported));
    assert_eq!(run(&mut port, Reduction { operation: 11, ..sum }, gpu()), Some(Code::Unsupported));
    assert_eq!(run(&mut port, Reduction { operation: 5, element: 3, ..sum }, gpu()), Some(Code::Unsupported));
    assert_eq!(run(&mut port, sum, Class::HOST), Some(Code::RefusedClasses));
    assert_eq!(run(&mut port, sum, gpu()), None);
}

fn a_failed_kernel_is_reported(_: &Rank) {
    use_gpu(3);
    // Opening the port tries both modules.
    fail(c"cuModuleLoadData", CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, 2);
    // Memory of a dead context cannot be freed.
    let (mut port, buffer) = (open(copy_entry()), ManuallyDrop::new(Buffer::new(Kind::Plain, 24)));
    let mut twice = || [(); 2].map(|()| run(&mut port, sum_within(&buffer), gpu().on(3)));
    for function in [c"cuModuleLoadData", c"launch reduce"] {
        fail(function, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, 1);
        assert_eq!(twice(), [Some(Code::Failed), None]);
    }
    fail(c"run reduce", CUDA_ERROR_LAUNCH_FAILED, 1);
    assert_eq!(twice(), [Some(Code::Failed); 2]);
}
