//! An atomic on its way to the target's worker.
//!
//! Its prefix is little-endian words: the region, its secret, the offset, the operand, and the operation with the width
//! above it. So it shares a cache line with its head. A sixth word is what a compare-and-swap expects, unless that is zero.

use super::Violation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AtomicRequest {
    pub offset: u64,
    pub width: u8,
    /// As in the plugin ABI.
    pub operation: u32,
    pub operand: u64,
    pub expected: u64,
}

/// A region's id and its secret.
type RegionName = (u64, u64);

impl AtomicRequest {
    #[inline]
    pub fn with_prefix<R>(&self, (region, secret): RegionName, send: impl FnOnce(&[u8]) -> R) -> R {
        let form = u64::from(self.operation) | u64::from(self.width) << 32;
        let words = [region, secret, self.offset, self.operand, form, self.expected].map(u64::to_le_bytes);
        send(words[..if self.expected == 0 { 5 } else { 6 }].as_flattened())
    }

    #[inline]
    pub fn read(prefix: &[u8]) -> Result<(RegionName, AtomicRequest), Violation> {
        let (words, rest) = prefix.as_chunks().0.split_first_chunk().ok_or(Violation("a prefix is cut short"))?;
        let [region, secret, offset, operand, form] = words.map(u64::from_le_bytes);
        let expected = rest.first().map_or(0, |&word| u64::from_le_bytes(word));
        Ok((
            (region, secret),
            AtomicRequest { offset, width: (form >> 32) as u8, operation: form as u32, operand, expected },
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_back_and_refused_when_cut_short() {
        for (expected, length) in [(0, 40), (u64::MAX, 48)] {
            let atomic = AtomicRequest { offset: 1 << 40, width: 4, operation: 6, operand: u64::MAX - 1, expected };
            let prefix = atomic.with_prefix((7, 9), <[u8]>::to_vec);
            assert_eq!((prefix.len(), AtomicRequest::read(&prefix)), (length, Ok(((7, 9), atomic))));
            assert!(AtomicRequest::read(&prefix[..39]).is_err());
        }
    }
}
