//! Buffers for held payloads, kept for reuse so that steady traffic allocates nothing.

use laneway_plugin_api::Span;

use super::copy;
use crate::wire::Bytes;

/// The most bytes kept idle.
const LIMIT: usize = 8 << 20;

/// Idle buffers, by the power of two at or below their capacity, so that a reused one is less than twice too large.
#[derive(Default)]
pub(crate) struct Spares {
    bins: Vec<Vec<Vec<u8>>>,
    bytes: usize,
}

impl Spares {
    /// Gives an empty buffer room for `length` bytes.
    #[inline(always)]
    pub fn make_room(&mut self, bytes: &mut Bytes, length: usize) {
        if length > bytes.inline_size() {
            *bytes = Bytes::from_vec(self.take_heap(length));
        }
    }

    /// Makes a buffer a copy of `data`.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn fill(&mut self, bytes: &mut Bytes, data: Span) {
        if bytes.spilled() || data.length > bytes.inline_size() {
            // SAFETY: the caller vouches for the data.
            return unsafe { self.fill_heap(bytes, data) };
        }
        // SAFETY: the buffer has this much room, which is filled at once.
        unsafe {
            bytes.set_len(data.length);
            copy(data.address, bytes.as_mut_ptr(), data.length);
        }
    }

    #[inline(never)]
    unsafe fn fill_heap(&mut self, bytes: &mut Bytes, data: Span) {
        let mut heap = self.take_heap(data.length);
        // SAFETY: the vector has this much room, and the caller vouches for the data.
        unsafe {
            copy(data.address, heap.as_mut_ptr(), data.length);
            heap.set_len(data.length);
        }
        *bytes = Bytes::from_vec(heap);
    }

    /// An empty buffer with room for `length` bytes on the heap, where it stays put when its owner moves.
    pub fn take_heap(&mut self, length: usize) -> Vec<u8> {
        // Less than this would be moved inline, and freed.
        let length = length.max(64);
        let spare = self.bins.get_mut(length.ilog2() as usize).and_then(Vec::pop);
        self.bytes -= spare.as_ref().map_or(0, Vec::capacity);
        spare.filter(|spare| spare.capacity() >= length).unwrap_or_else(|| Vec::with_capacity(length))
    }

    #[inline]
    pub fn give(&mut self, bytes: Bytes) {
        if bytes.spilled() {
            self.give_heap(bytes.into_vec());
        }
    }

    fn give_heap(&mut self, mut buffer: Vec<u8>) {
        if self.bytes + buffer.capacity() <= LIMIT {
            let bin = buffer.capacity().ilog2() as usize;
            self.bins.resize_with(self.bins.len().max(bin + 1), Vec::new);
            self.bytes += buffer.capacity();
            buffer.clear();
            self.bins[bin].push(buffer);
        }
    }
}
