//! The types and the reductions of collectives.

use laneway::{Reduce, Result};

use crate::status::invalid;

/// The type of a collective's elements. Its buffers must be aligned to it.
pub type Element = u32;
/// `uint8_t`, which also serves for plain bytes.
pub const ELEMENT_U8: Element = 1;
/// `uint16_t`.
pub const ELEMENT_U16: Element = 2;
/// `uint32_t`.
pub const ELEMENT_U32: Element = 3;
/// `uint64_t`.
pub const ELEMENT_U64: Element = 4;
/// `int8_t`.
pub const ELEMENT_I8: Element = 5;
/// `int16_t`.
pub const ELEMENT_I16: Element = 6;
/// `int32_t`.
pub const ELEMENT_I32: Element = 7;
/// `int64_t`.
pub const ELEMENT_I64: Element = 8;
/// IEEE 754's 16-bit float.
pub const ELEMENT_F16: Element = 9;
/// The upper half of a `float`.
pub const ELEMENT_BF16: Element = 10;
/// `float`.
pub const ELEMENT_F32: Element = 11;
/// `double`.
pub const ELEMENT_F64: Element = 12;

/// How a collective combines elements. The bitwise and the logical ones take only integers.
pub type Reduction = u32;
/// The sum. Integers wrap round.
pub const REDUCTION_SUM: Reduction = 1;
/// The product. Integers wrap round.
pub const REDUCTION_PRODUCT: Reduction = 2;
/// The least.
pub const REDUCTION_MINIMUM: Reduction = 3;
/// The greatest.
pub const REDUCTION_MAXIMUM: Reduction = 4;
/// Bitwise and.
pub const REDUCTION_BIT_AND: Reduction = 5;
/// Bitwise or.
pub const REDUCTION_BIT_OR: Reduction = 6;
/// Bitwise exclusive or.
pub const REDUCTION_BIT_XOR: Reduction = 7;
/// Whether none is zero.
pub const REDUCTION_AND: Reduction = 8;
/// Whether any is not zero.
pub const REDUCTION_OR: Reduction = 9;
/// Whether an odd number of them are not zero.
pub const REDUCTION_XOR: Reduction = 10;

#[inline]
pub(crate) fn element_of(element: Element) -> Result<laneway::Element> {
    use laneway::Element::*;
    Ok(match element {
        ELEMENT_U8 => U8,
        ELEMENT_U16 => U16,
        ELEMENT_U32 => U32,
        ELEMENT_U64 => U64,
        ELEMENT_I8 => I8,
        ELEMENT_I16 => I16,
        ELEMENT_I32 => I32,
        ELEMENT_I64 => I64,
        ELEMENT_F16 => F16,
        ELEMENT_BF16 => Bf16,
        ELEMENT_F32 => F32,
        ELEMENT_F64 => F64,
        _ => return Err(invalid(format_args!("`element` is {element}, which is no LANEWAY_ELEMENT_*"))),
    })
}

#[inline]
pub(crate) fn reduction_of(reduction: Reduction) -> Result<Reduce> {
    Ok(match reduction {
        REDUCTION_SUM => Reduce::Sum,
        REDUCTION_PRODUCT => Reduce::Product,
        REDUCTION_MINIMUM => Reduce::Minimum,
        REDUCTION_MAXIMUM => Reduce::Maximum,
        REDUCTION_BIT_AND => Reduce::BitAnd,
        REDUCTION_BIT_OR => Reduce::BitOr,
        REDUCTION_BIT_XOR => Reduce::BitXor,
        REDUCTION_AND => Reduce::And,
        REDUCTION_OR => Reduce::Or,
        REDUCTION_XOR => Reduce::Xor,
        _ => return Err(invalid(format_args!("`reduction` is {reduction}, which is no LANEWAY_REDUCTION_*"))),
    })
}
