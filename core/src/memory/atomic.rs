//! Atomics on a word of a region. Mapped peers and the target that serves the rest use the same CPU instructions.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use laneway_plugin_api::Atomic;

use crate::wire::AtomicRequest;

/// An atomic operation on a `u32` or a `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp<W> {
    /// Adds, wrapping round.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores.
    Swap(W),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// What it holds afterwards.
        new: W,
    },
}

impl<W: Into<u64>> AtomicOp<W> {
    #[inline]
    pub(crate) fn at(self, offset: u64) -> AtomicRequest {
        let (operation, operand, expected) = match self {
            AtomicOp::Add(operand) => (Atomic::ADD, operand, 0),
            AtomicOp::And(operand) => (Atomic::AND, operand, 0),
            AtomicOp::Or(operand) => (Atomic::OR, operand, 0),
            AtomicOp::Xor(operand) => (Atomic::XOR, operand, 0),
            AtomicOp::Swap(operand) => (Atomic::SWAP, operand, 0),
            AtomicOp::CompareSwap { expected, new } => (Atomic::COMPARE_SWAP, new, expected.into()),
        };
        AtomicRequest { offset, width: size_of::<W>() as u8, operation, operand: operand.into(), expected }
    }
}

impl AtomicRequest {
    /// Applies the operation and returns the word's old value, unless the request makes no sense or is misaligned.
    ///
    /// # Safety
    /// `width` bytes at `offset` from `base` must be valid host memory.
    #[inline]
    pub unsafe fn apply(&self, base: *mut u8) -> Option<u64> {
        let address = base.wrapping_add(self.offset as usize);
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the caller vouches for the word, whose alignment was checked.
                let word = unsafe { <$atomic>::from_ptr(address.cast()) };
                let operand = self.operand as _;
                u64::from(match self.operation {
                    Atomic::ADD => word.fetch_add(operand, SeqCst),
                    Atomic::AND => word.fetch_and(operand, SeqCst),
                    Atomic::OR => word.fetch_or(operand, SeqCst),
                    Atomic::XOR => word.fetch_xor(operand, SeqCst),
                    Atomic::SWAP => word.swap(operand, SeqCst),
                    Atomic::COMPARE_SWAP => {
                        word.compare_exchange(self.expected as _, operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
                    }
                    _ => return None,
                })
            }};
        }
        match self.width {
            4 if address.addr().is_multiple_of(4) => Some(on!(AtomicU32)),
            8 if address.addr().is_multiple_of(8) => Some(on!(AtomicU64)),
            _ => None,
        }
    }
}
