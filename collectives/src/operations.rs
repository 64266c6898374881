//! The collectives.

use laneway::{Element, Reduce};

use crate::buffer::Memory;
use crate::call::Kind;
use crate::{Buffers, Collective, Group};

/// Each takes one buffer to work in place, or a pair `(input, output)`; ranks may differ in that. Counts are in
/// elements. A buffer of blocks holds one for each rank, in their order and with no gaps.
impl Group<'_> {
    /// Completes once every rank has called it.
    pub fn barrier(&self) -> Collective<'_, ()> {
        // SAFETY: there is no memory.
        let run = unsafe { self.state().start(self.site(), Kind::Barrier, Element::U8, [Memory::EMPTY; 2]) };
        Collective::holding(self, run, ())
    }

    /// Copies the input of `root` to every rank's output. The other ranks' inputs are ignored, and may be empty.
    #[inline]
    pub fn broadcast<B: Buffers>(&self, root: usize, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Broadcast { root }, buffers)
    }

    /// Combines all inputs, element by element, into the output of `root`. The other outputs are left as they are, and
    /// may be empty.
    #[inline]
    pub fn reduce<B: Buffers>(&self, root: usize, reduce: Reduce, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Reduce { reduce, root }, buffers)
    }

    /// Combines all inputs, element by element, into every output. All ranks get the same bits.
    #[inline]
    pub fn allreduce<B: Buffers>(&self, reduce: Reduce, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Allreduce { reduce }, buffers)
    }

    /// Combines all inputs, which are equal blocks, and gives each rank its block of the result.
    ///
    /// In place, that replaces the rank's own block, and the others stay as they are.
    #[inline]
    pub fn reduce_scatter<B: Buffers>(&self, reduce: Reduce, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::ReduceScatter { reduce, counts: None }, buffers)
    }

    /// Like [`Group::reduce_scatter`], with blocks of these lengths.
    pub fn reduce_scatter_varying<B: Buffers>(
        &self,
        reduce: Reduce,
        counts: &[usize],
        buffers: B,
    ) -> Collective<'_, B> {
        Collective::start(self, Kind::ReduceScatter { reduce, counts: Some(counts.into()) }, buffers)
    }

    /// Copies each rank's input to its block in every output, whose blocks are equal.
    ///
    /// In place, the input is the rank's own block.
    #[inline]
    pub fn allgather<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Allgather { counts: None }, buffers)
    }

    /// Like [`Group::allgather`], with blocks of these lengths.
    pub fn allgather_varying<B: Buffers>(&self, counts: &[usize], buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Allgather { counts: Some(counts.into()) }, buffers)
    }

    /// Copies each rank's input to its block in the output of `root`, whose blocks are equal. The other outputs are left as
    /// they are, and may be empty.
    ///
    /// In place, the root's input is its own block, and another rank's is its whole buffer.
    #[inline]
    pub fn gather<B: Buffers>(&self, root: usize, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Gather { root, counts: None }, buffers)
    }

    /// Like [`Group::gather`], with blocks of these lengths. Only the root's `counts` are read.
    pub fn gather_varying<B: Buffers>(&self, root: usize, counts: &[usize], buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Gather { root, counts: Some(counts.into()) }, buffers)
    }

    /// Copies each block of the input of `root`, which are equal, to its rank's output. The other inputs are ignored, and
    /// may be empty.
    ///
    /// In place, the root's buffer stays as it is, and another rank's is its output.
    #[inline]
    pub fn scatter<B: Buffers>(&self, root: usize, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Scatter { root, counts: None }, buffers)
    }

    /// Like [`Group::scatter`], with blocks of these lengths. Only the root's `counts` are read.
    pub fn scatter_varying<B: Buffers>(&self, root: usize, counts: &[usize], buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::Scatter { root, counts: Some(counts.into()) }, buffers)
    }

    /// Copies block `j` of rank `i`'s input to block `i` of rank `j`'s output. All blocks are equal.
    #[inline]
    pub fn all_to_all<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::AllToAll { counts: None }, buffers)
    }

    /// Like [`Group::all_to_all`], where this rank sends `sent[j]` elements to rank `j` and gets `received[j]` from it.
    ///
    /// In place, the two must be the same.
    pub fn all_to_all_varying<B: Buffers>(&self, sent: &[usize], received: &[usize], buffers: B) -> Collective<'_, B> {
        Collective::start(self, Kind::AllToAll { counts: Some(Box::new([sent.into(), received.into()])) }, buffers)
    }
}
