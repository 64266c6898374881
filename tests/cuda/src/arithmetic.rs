//! What the reduction kernel computes, as a plain loop on the host would.

use half::{bf16, f16};

/// `left OP right` for one element, whose bits are the low ones of each word. The numbers are the plugin ABI's.
pub fn combine(operation: u32, (element, width): (u16, u16), left: u64, right: u64) -> u64 {
    let signed = |bits: u64| (bits << (64 - 8 * width)) as i64;
    let value = |bits: u64| match (element, width) {
        (4, _) => bf16::from_bits(bits as u16).to_f64(),
        (_, 2) => f16::from_bits(bits as u16).to_f64(),
        (_, 4) => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    };
    let is_less = |a, b| match element {
        1 => a < b,
        2 => signed(a) < signed(b),
        _ => value(a) < value(b),
    };
    let single = || {
        let (left, right) = (value(left) as f32, value(right) as f32);
        if operation == 1 { left + right } else { left * right }
    };
    match (operation, element, width) {
        (3, ..) if is_less(right, left) => right,
        (4, ..) if is_less(left, right) => right,
        (3 | 4, ..) => left,
        (5, ..) => left & right,
        (6, ..) => left | right,
        (7, ..) => left ^ right,
        (8, ..) => (left != 0 && right != 0).into(),
        (9, ..) => (left != 0 || right != 0).into(),
        (10, ..) => ((left != 0) != (right != 0)).into(),
        (1, 1 | 2, _) => left.wrapping_add(right) & u64::MAX >> (64 - 8 * width),
        (_, 1 | 2, _) => left.wrapping_mul(right) & u64::MAX >> (64 - 8 * width),
        (_, 4, _) => bf16::from_f32(single()).to_bits().into(),
        (.., 2) => f16::from_f32(single()).to_bits().into(),
        (.., 4) => single().to_bits().into(),
        (1, ..) => (value(left) + value(right)).to_bits(),
        _ => (value(left) * value(right)).to_bits(),
    }
}
