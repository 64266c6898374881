//! Buffers that a port's links borrow only while they have bytes on hand, so that an idle link has none.

use laneway_plugin_api::{Code, Result};
use memmap2::{Advice, MmapMut};

/// The size of every buffer. Only the pages that were written are resident.
pub const BUFFER: usize = 256 << 10;

const MOST_SPARES: usize = 256;
/// Spares that are kept however long they go unused.
const FEWEST_SPARES: usize = 2;

/// Spare `T`s, each built round one buffer.
pub struct Pool<T> {
    spares: Vec<Box<T>>,
    /// How many of the spares have not been needed since the last trim.
    unused: usize,
}

impl<T: From<MmapMut>> Pool<T> {
    pub fn new() -> Pool<T> {
        Pool { spares: Vec::new(), unused: 0 }
    }

    #[inline]
    pub fn take(&mut self) -> Result<Box<T>> {
        let spare = self.spares.pop();
        self.unused = self.unused.min(self.spares.len());
        spare.map_or_else(Pool::make, Ok)
    }

    #[cold]
    fn make() -> Result<Box<T>> {
        let buffer = MmapMut::map_anon(BUFFER).map_err(|cause| Code::Exhausted.while_doing("map a buffer", cause))?;
        // Neighbouring buffers would merge into huge pages, wholly resident. A kernel without those refuses.
        let _ = buffer.advise(Advice::NoHugePage);
        Ok(Box::new(buffer.into()))
    }

    #[inline]
    pub fn give(&mut self, spare: Box<T>) {
        if self.spares.len() < MOST_SPARES {
            self.spares.push(spare);
        }
    }

    /// Frees the spares that have not been needed since the last call.
    pub fn trim(&mut self) {
        self.spares.drain(..self.unused.saturating_sub(FEWEST_SPARES));
        self.unused = self.spares.len();
    }
}
