//! A memory engine's reductions.

use laneway_plugin_api::{Capability, Code, Operation, Reduction, Span};

use super::limits::{Shape, hold};
use crate::report::{Check, require};
use crate::rig::{Memory, NEAR, Rig};

/// The bytes of a small whole number.
type Encode = fn(i64) -> Vec<u8>;
type Combine = fn(i64, i64) -> i64;

/// Types as a [`Reduction`] names them. An engine may lack some, and then says that they are unsupported.
const ELEMENTS: [(u16, u16, Encode); 4] = [
    (3, 4, |value| (value as f32).to_ne_bytes().into()),
    (3, 8, |value| (value as f64).to_ne_bytes().into()),
    (2, 4, |value| (value as i32).to_ne_bytes().into()),
    (2, 8, |value| value.to_ne_bytes().into()),
];

const OPERATIONS: [(&str, Combine); 4] =
    [("sum", i64::wrapping_add), ("product", i64::wrapping_mul), ("minimum", i64::min), ("maximum", i64::max)];

/// Odd numbers of either sign, whose products have no zero to get the sign of wrong.
fn operands(at: i64) -> (i64, i64) {
    (at * 7 % 61 * 2 - 61, at * 11 % 59 * 2 - 59)
}

fn series(length: usize, encode: Encode, value: impl Fn((i64, i64)) -> i64) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(operands).map(value).flat_map(encode).collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

pub(super) fn reductions_are_right_within_their_limits(rig: &mut Rig) -> Check {
    hold(rig, Operation::REDUCE, |rig, claim, Shape { length, entries }| {
        let claim = Capability { alignment: claim.alignment.max(8), ..*claim };
        // Enough whole elements to tell the operations apart.
        let size = (length.max(512).min(claim.max_size as usize) / 8 * 8)
            .max(claim.min_size.max(1).next_multiple_of(8) as usize);
        let mut supported = 0;
        for (operation, (name, combine)) in (1..).zip(OPERATIONS) {
            for (element, width, encode) in ELEMENTS {
                // A limit does not depend on the arithmetic, and the greatest is dear.
                if supported > 0 && (size > 4096 || entries > 1) {
                    return Ok(());
                }
                let left = Memory { entries, ..rig.provide(NEAR, &claim, claim.source, size, None)? };
                let right = rig.provide(NEAR, &claim, claim.source, size, None)?;
                // Every other one is in place.
                let into = if width == 4 { rig.provide(NEAR, &claim, claim.source, size, None)? } else { left };
                rig.store(&left, &series(size, encode, |(left, _)| left))?;
                rig.store(&right, &series(size, encode, |(_, right)| right))?;
                let reduction = |span: &Span| {
                    let at = |memory: Memory| {
                        (memory.span.address.addr() + span.address.addr() - left.span.address.addr()) as u64
                    };
                    let count = span.length as u64 / u64::from(width);
                    Reduction {
                        operation,
                        element,
                        width,
                        left: at(left),
                        right: at(right),
                        destination: at(into),
                        count,
                    }
                };
                let work: Vec<_> = left.cut(&claim).iter().map(reduction).collect();
                let reducing = rig.reduce(&work, &left.class)?;
                if rig.outcome(reducing)?.is_err_and(|error| error.code() == Code::Unsupported) {
                    continue;
                }
                rig.succeed(reducing)?;
                let is_right = rig.load(&into)? == series(size, encode, |(left, right)| combine(left, right));
                require!(is_right, "the {name} of elements of type {element} and {width} bytes is wrong");
                supported += 1;
            }
        }
        require!(supported > 0, "it supports no operation on floats or signed integers of 4 or 8 bytes");
        Ok(())
    })
}
