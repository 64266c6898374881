//! Copying and combining host memory, by the same rules as a memory engine's reduction.

use std::ops::{Add, Mul, Range};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use laneway::{Element, Reduce};
use laneway_plugin_api::system::copy_crawls;

/// Combines `length` bytes at each operand, from the first to the last, into `into`. That is the same as an operand, or apart.
///
/// It reads a little of each operand in turn. Where they are in other cores' caches, that is nearly twice as fast as one by one.
///
/// # Safety
/// There must be an operand. All must be aligned and readable, and the result writable.
pub(super) type Kernel = unsafe fn(operands: &[*const u8], into: *mut u8, length: usize);

type Operands<'a> = (&'a [*const u8], *mut u8, usize);

/// A [`Kernel`] that runs one of the loops below with the widest vectors that the CPU has.
macro_rules! kernel {
    ($each:ident, $operation:expr) => {{
        unsafe fn plain(operands: &[*const u8], into: *mut u8, length: usize) {
            let operation = $operation;
            // SAFETY: the caller vouches for the memory.
            unsafe { $each((operands, into, length), operation) }
        }
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
        unsafe fn wide(operands: &[*const u8], into: *mut u8, length: usize) {
            let operation = $operation;
            // SAFETY: as above.
            unsafe { $each((operands, into, length), operation) }
        }
        if has_avx2() { wide as Kernel } else { plain as Kernel }
    }};
}

#[inline]
fn has_avx2() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

pub(super) fn kernel(reduce: Reduce, element: Element) -> Option<Kernel> {
    macro_rules! by {
        ($number:ty, $each:ident, $sum:expr, $product:expr, $is_less:expr) => {
            match reduce {
                Reduce::Sum => kernel!($each, $sum),
                Reduce::Product => kernel!($each, $product),
                Reduce::Minimum => kernel!(each, |a: $number, b| if $is_less(b, a) { b } else { a }),
                Reduce::Maximum => kernel!(each, |a: $number, b| if $is_less(a, b) { b } else { a }),
                _ => return None,
            }
        };
    }
    macro_rules! integer {
        ($number:ty) => {
            match reduce {
                Reduce::BitAnd => kernel!(each, |a: $number, b| a & b),
                Reduce::BitOr => kernel!(each, |a: $number, b| a | b),
                Reduce::BitXor => kernel!(each, |a: $number, b| a ^ b),
                Reduce::And => kernel!(each, |a: $number, b| <$number>::from((a != 0) & (b != 0))),
                Reduce::Or => kernel!(each, |a: $number, b| <$number>::from((a != 0) | (b != 0))),
                Reduce::Xor => kernel!(each, |a: $number, b| <$number>::from((a != 0) ^ (b != 0))),
                _ => by!($number, each, <$number>::wrapping_add, <$number>::wrapping_mul, is_less),
            }
        };
    }
    Some(match element {
        Element::U8 => integer!(u8),
        Element::U16 => integer!(u16),
        Element::U32 => integer!(u32),
        Element::U64 => integer!(u64),
        Element::I8 => integer!(i8),
        Element::I16 => integer!(i16),
        Element::I32 => integer!(i32),
        Element::I64 => integer!(i64),
        Element::F16 => by!(i16, each_f16, f32::add, f32::mul, is_less_as_float::<0x7c00>),
        Element::Bf16 => by!(i16, each_bf16, f32::add, f32::mul, is_less_as_float::<0x7f80>),
        Element::F32 => by!(f32, each, f32::add, f32::mul, is_less),
        Element::F64 => by!(f64, each, f64::add, f64::mul, is_less),
        _ => return None,
    })
}

/// The C library's `rep movsb` writes whole lines without taking them from their last reader, which is up to four times as
/// fast. Where it would crawl, vectors copy instead.
///
/// # Safety
/// The source must be readable, the destination writable, and the two apart.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, into: *mut u8, length: usize) {
    let most = if copy_crawls(from, into) { length / 256 * 256 } else { 0 };
    // SAFETY: arrays of bytes need no alignment, and the caller vouches for the memory.
    unsafe {
        if most > 0 {
            kernel!(each, |word: [u8; 8], _| word)(&[from], into, most);
        }
        into.add(most).copy_from(from.add(most), length - most);
    }
}

#[inline(always)]
fn is_less<T: PartialOrd>(left: T, right: T) -> bool {
    left < right
}

/// Compares the bits of two 16-bit floats. Converting them instead would change a signalling NaN that is kept.
#[inline(always)]
fn is_less_as_float<const INFINITY: i16>(left: i16, right: i16) -> bool {
    let signed = |bits: i16| if bits < 0 { -(bits & i16::MAX) } else { bits };
    (left & i16::MAX <= INFINITY) & (right & i16::MAX <= INFINITY) & (signed(left) < signed(right))
}

/// A block is read whole before it is written, so the compiler can use vectors though the result may be an operand.
/// One loop serves in place and not, so that ranks agree even on which NaN survives.
#[inline(always)]
unsafe fn each<T: Copy>((operands, into, length): Operands, operation: impl Fn(T, T) -> T) {
    let count = length / size_of::<T>();
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let done = in_blocks::<T, 32>(operands, into, 0..count, &operation);
        let done = in_blocks::<T, 4>(operands, into, done..count, &operation);
        in_blocks::<T, 1>(operands, into, done..count, &operation);
    }
}

/// Does as many of these elements as make whole blocks, and returns the first that is left.
#[inline(always)]
unsafe fn in_blocks<T: Copy, const N: usize>(
    operands: &[*const u8],
    into: *mut u8,
    Range { start: mut at, end }: Range<usize>,
    operation: impl Fn(T, T) -> T,
) -> usize {
    let Some((first, rest)) = operands.split_first() else { return end };
    while end - at >= N {
        // SAFETY: the block is within the range, and the caller vouches for the memory.
        unsafe {
            let mut block = first.cast::<T>().add(at).cast::<[T; N]>().read();
            for next in rest {
                let right = next.cast::<T>().add(at).cast::<[T; N]>().read();
                for lane in 0..N {
                    block[lane] = operation(block[lane], right[lane]);
                }
            }
            into.cast::<T>().add(at).cast::<[T; N]>().write(block);
        }
        at += N;
    }
    at
}

#[inline(always)]
unsafe fn each_bf16(operands: Operands, operation: impl Fn(f32, f32) -> f32) {
    let widen = |number: bf16| f32::from_bits(u32::from(number.to_bits()) << 16);
    // SAFETY: the caller vouches for the memory.
    unsafe { each(operands, |left, right| bf16::from_f32(operation(widen(left), widen(right)))) }
}

/// The CPU's own conversions are reached only a slice at a time.
#[inline(always)]
unsafe fn each_f16((operands, into, length): Operands, operation: impl Fn(f32, f32) -> f32) {
    const BLOCK: usize = 256;
    let (mut wide, mut narrow, count) = ([[0.0; BLOCK]; 2], [f16::ZERO; BLOCK], length / size_of::<f16>());
    for at in (0..count).step_by(BLOCK) {
        let length = BLOCK.min(count - at);
        let ([lefts, rights], results) = (wide.each_mut().map(|wide| &mut wide[..length]), &mut narrow[..length]);
        // SAFETY: the block is within the count, and no slice of an operand is left as the results are written.
        unsafe {
            let block = |operand: *const u8| std::slice::from_raw_parts(operand.cast::<f16>().add(at), length);
            results.copy_from_slice(block(operands[0]));
            for &next in &operands[1..] {
                results.convert_to_f32_slice(lefts);
                block(next).convert_to_f32_slice(rights);
                lefts.iter_mut().zip(&*rights).for_each(|(left, right)| *left = operation(*left, *right));
                results.convert_from_f32_slice(lefts);
            }
            into.cast::<f16>().add(at).copy_from_nonoverlapping(results.as_ptr(), length);
        }
    }
}
