//! Buffers of any MPI datatype, as bytes. Those whose bytes are not their packed form pass through a copy that is.

use std::ffi::c_int;
use std::ptr;

use super::OpenMpi;
use crate::abi::*;

/// Open MPI's numbers for the ways in which a datatype was made.
const NAMED: c_int = 0;
const DUPLICATE: c_int = 1;
const CONTIGUOUS: c_int = 2;

/// Where a buffer's blocks are, in elements.
#[derive(Clone, Copy)]
pub enum Layout<'a> {
    /// So many blocks of one count, end to end.
    Equal {
        blocks: usize,
        count: c_int,
    },
    Varying {
        counts: &'a [c_int],
        starts: &'a [c_int],
    },
}

/// One of a call's buffers.
pub struct Side<'a> {
    mpi: &'a OpenMpi,
    address: Opaque,
    datatype: Opaque,
    layout: Layout<'a>,
    /// The bytes in an element, and from one to the next.
    size: isize,
    extent: isize,
    /// The packed blocks, end to end, if the buffer cannot be used as it is.
    copy: Option<Vec<u8>>,
    /// Of varying blocks, the bytes in each and before each.
    lists: [Vec<isize>; 2],
}

impl OpenMpi {
    /// # Safety
    /// The datatype must be live, as for the other functions here.
    pub(super) unsafe fn size_of(&self, datatype: Opaque) -> isize {
        let mut size = 0;
        // SAFETY: the caller vouches for the datatype.
        unsafe { (self.functions.PMPI_Type_size_x)(datatype, &mut size) };
        size
    }

    unsafe fn extent_of(&self, datatype: Opaque) -> isize {
        let mut extent = 0;
        // SAFETY: the caller vouches for the datatype.
        unsafe { (self.functions.PMPI_Type_get_extent)(datatype, &mut 0, &mut extent) };
        extent
    }

    /// Whether it is a run of one of MPI's own types. Others may reorder their bytes, even if they have no gaps.
    unsafe fn is_run(&self, datatype: Opaque) -> bool {
        let (contents, mut combiner, mut inner) = (self.functions.ompi_datatype_get_args, -1, ptr::null_mut());
        // SAFETY: the caller vouches for the datatype, which keeps its inner one live. Either kind of derived one has one of
        // those, and at most one number. Unlike MPI's functions, this one may fail, as it does for Open MPI's own making.
        unsafe {
            contents(datatype, 0, &mut 0, &mut 0, &mut 0, &mut 0, &mut 0, &mut inner, &mut combiner);
            match combiner {
                DUPLICATE | CONTIGUOUS => {
                    contents(datatype, 1, &mut 1, &mut 0, &mut 0, ptr::null_mut(), &mut 1, &mut inner, &mut 0) == 0
                        && self.is_run(inner)
                }
                _ => combiner == NAMED,
            }
        }
    }

    /// Lends `length` packed bytes as a count and a datatype, which for one count could be too many.
    fn as_packed(&self, length: isize, work: impl FnOnce(c_int, Opaque)) {
        const PART: isize = 1 << 30;
        if let Ok(count) = length.try_into() {
            return work(count, self.packed);
        }
        let starts = Vec::from_iter((0..length).step_by(PART as usize));
        let (counts, mpi) =
            (Vec::from_iter(starts.iter().map(|start| PART.min(length - start) as c_int)), &self.functions);
        let mut whole = ptr::null_mut();
        // SAFETY: both lists have that many entries, and the new datatype is freed after its only use.
        unsafe {
            (mpi.PMPI_Type_create_hindexed)(
                counts.len() as c_int,
                counts.as_ptr(),
                starts.as_ptr(),
                self.packed,
                &mut whole,
            );
            (mpi.PMPI_Type_commit)(&mut whole);
            work(1, whole);
            (mpi.PMPI_Type_free)(&mut whole);
        }
    }
}

impl<'a> Side<'a> {
    /// # Safety
    /// It must be a buffer of an MPI call that is under way, and that outlasts the result.
    pub unsafe fn new(mpi: &'a OpenMpi, address: Opaque, datatype: Opaque, layout: Layout<'a>) -> Side<'a> {
        // SAFETY: the caller vouches for the datatype.
        let (size, extent) = unsafe { (mpi.size_of(datatype), mpi.extent_of(datatype)) };
        let mut side = Side { mpi, address, datatype, layout, size, extent, copy: None, lists: Default::default() };
        // SAFETY: as above.
        if size != extent || !unsafe { mpi.is_run(datatype) } {
            side.copy = Some(Vec::new());
        }
        if let Layout::Varying { .. } = layout {
            let place =
                |[before, start, count]: [isize; 3]| (count * size, if side.copy.is_some() { before } else { start });
            side.lists = <[_; 2]>::from(side.blocks().map(place).collect::<(Vec<_>, Vec<_>)>());
        }
        side
    }

    /// For each block, the bytes before it in the packed form and in the buffer, and its elements.
    fn blocks(&self) -> impl Iterator<Item = [isize; 3]> {
        let block = |at: usize| match self.layout {
            Layout::Equal { blocks, count } => (at < blocks).then(|| [at as isize * count as isize, count as isize]),
            Layout::Varying { counts, starts } => Some([*starts.get(at)? as isize, counts[at] as isize]),
        };
        (0..).map_while(block).scan(0, |end, [start, count]| {
            Some([std::mem::replace(end, *end + count * self.size), start * self.extent, count])
        })
    }

    pub fn length(&self) -> usize {
        match self.layout {
            Layout::Equal { blocks, count } => blocks * count as usize * self.size as usize,
            Layout::Varying { .. } => self.lists[0].iter().sum::<isize>() as usize,
        }
    }

    /// It as UCC has it. A copy gets its memory here, but not its contents.
    pub fn describe(&mut self) -> Option<Blocks> {
        let length = self.length();
        let (buffer, mem_type) = match &mut self.copy {
            Some(copy) => (copy.try_reserve_exact(length).ok().map(|()| copy.as_mut_ptr())?, UCC_MEMORY_TYPE_HOST),
            None => (self.address.cast(), UCC_MEMORY_TYPE_UNKNOWN),
        };
        let [counts, displacements] = self.lists.each_ref().map(|list| list.as_ptr().cast_mut().cast());
        Some(match self.layout {
            Layout::Equal { .. } => Run { buffer, count: length as u64, datatype: UCC_DT_UINT8, mem_type }.into(),
            Layout::Varying { .. } => Blocks { buffer, counts, displacements, datatype: UCC_DT_UINT8, mem_type },
        })
    }

    /// Fills its copy from the buffer, or the reverse. It must have been described.
    pub fn convert(&mut self, is_packing: bool) {
        let Some(copy) = self.copy.as_mut().map(Vec::as_mut_ptr) else { return };
        for [before, start, count] in self.blocks().filter(|block| block[2] > 0) {
            let theirs = (self.address.wrapping_byte_offset(start), count as c_int, self.datatype);
            self.mpi.as_packed(count * self.size, |count, datatype| {
                let ours = (copy.wrapping_offset(before).cast(), count, datatype);
                let [from, to] = if is_packing { [theirs, ours] } else { [ours, theirs] };
                // SAFETY: the call is under way, and the copy has room for every block.
                unsafe { (self.mpi.functions.ompi_datatype_sndrcv)(from.0, from.1, from.2, to.0, to.1, to.2) };
            });
        }
    }
}
