//! From a client's arguments to a collective, if it is one that Laneway has.

use std::ops::Range;

use laneway::{Element, Reduce};
use laneway_collectives::{Collective, Group, RawBuffers};

use crate::abi::*;
use crate::team::Team;

pub const KINDS: u32 = UCC_COLL_TYPE_BARRIER
    | UCC_COLL_TYPE_ALLREDUCE
    | UCC_COLL_TYPE_REDUCE
    | UCC_COLL_TYPE_REDUCE_SCATTER
    | UCC_COLL_TYPE_REDUCE_SCATTERV
    | UCC_COLL_TYPE_BCAST
    | UCC_COLL_TYPE_GATHER
    | UCC_COLL_TYPE_SCATTER
    | UCC_COLL_TYPE_ALLGATHER
    | UCC_COLL_TYPE_ALLGATHERV
    | UCC_COLL_TYPE_ALLTOALL;

enum Kind {
    Allreduce(Reduce),
    Reduce(Reduce, usize),
    /// With the blocks' counts, unless they are equal.
    ReduceScatter(Reduce, Option<Vec<usize>>),
    Allgather,
    AllToAll,
    Broadcast(usize),
    Gather(usize),
    Scatter(usize),
}

/// Some of the client's memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Buffer {
    pub address: *mut u8,
    pub length: usize,
    pub is_known_as_host: bool,
    /// Its bytes for each rank, if the client has placed those. Others must not be touched.
    blocks: Option<Box<[Range<usize>]>>,
}

pub struct Call {
    kind: Kind,
    pub element: Element,
    /// They are the same in place. One that this rank does not use is empty.
    pub input: Buffer,
    pub output: Buffer,
    /// UCC's number for its kind.
    pub number: u32,
    /// The bytes in a mean block, or in the whole buffer if that has none. All ranks agree on it.
    pub block: usize,
    /// In place, a root's buffer may be one that cannot be written, and the others' hold nothing yet.
    pub is_written: bool,
    pub is_read: bool,
}

/// A datatype's bytes, and what its sums are made of.
fn parts(datatype: u64) -> Option<(usize, Option<Element>)> {
    let element = match datatype {
        UCC_DT_INT8 => Element::I8,
        UCC_DT_INT16 => Element::I16,
        UCC_DT_INT32 => Element::I32,
        UCC_DT_INT64 => Element::I64,
        UCC_DT_UINT8 => Element::U8,
        UCC_DT_UINT16 => Element::U16,
        UCC_DT_UINT32 => Element::U32,
        UCC_DT_UINT64 => Element::U64,
        UCC_DT_FLOAT16 => Element::F16,
        UCC_DT_BFLOAT16 => Element::Bf16,
        UCC_DT_FLOAT32 => Element::F32,
        UCC_DT_FLOAT64 => Element::F64,
        UCC_DT_FLOAT32_COMPLEX => return Some((8, Some(Element::F32))),
        UCC_DT_FLOAT64_COMPLEX => return Some((16, Some(Element::F64))),
        UCC_DT_INT128 | UCC_DT_UINT128 | UCC_DT_FLOAT128 => return Some((16, None)),
        UCC_DT_FLOAT128_COMPLEX => return Some((32, None)),
        _ => return None,
    };
    Some((element.width(), Some(element)))
}

fn reduction(operation: u32, datatype: u64) -> Option<(Reduce, Element)> {
    let (width, element) = parts(datatype)?;
    let is_real = element?.width() == width;
    let is_integer = !matches!(element?, Element::F16 | Element::Bf16 | Element::F32 | Element::F64);
    let reduce = match operation {
        UCC_OP_SUM => Reduce::Sum,
        UCC_OP_PROD if is_real => Reduce::Product,
        UCC_OP_MAX if is_real => Reduce::Maximum,
        UCC_OP_MIN if is_real => Reduce::Minimum,
        UCC_OP_LAND if is_integer => Reduce::And,
        UCC_OP_LOR if is_integer => Reduce::Or,
        UCC_OP_LXOR if is_integer => Reduce::Xor,
        UCC_OP_BAND if is_integer => Reduce::BitAnd,
        UCC_OP_BOR if is_integer => Reduce::BitOr,
        UCC_OP_BXOR if is_integer => Reduce::BitXor,
        _ => return None,
    };
    Some((reduce, element?))
}

impl Buffer {
    const EMPTY: Buffer = Buffer { address: std::ptr::null_mut(), length: 0, is_known_as_host: true, blocks: None };

    fn of(Run { buffer, count, datatype, mem_type }: Run) -> Option<Buffer> {
        let length = usize::try_from(count).ok()?.checked_mul(parts(datatype)?.0)?;
        Some(Buffer { address: buffer, length, is_known_as_host: mem_type == UCC_MEMORY_TYPE_HOST, blocks: None })
    }

    /// It reaches from the first byte of any block to the last.
    fn placed(blocks: Blocks, flags: u64, size: usize) -> Option<Buffer> {
        let width = parts(blocks.datatype)?.0;
        let lengths = list(blocks.counts, flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT != 0, size, width)?;
        let starts = list(blocks.displacements, flags & UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT != 0, size, width)?;
        let all = || starts.iter().copied().zip(lengths.iter().copied());
        let first = all().filter(|&(_, length)| length > 0).map(|(start, _)| start).min().unwrap_or(0);
        let range = |(start, length): (isize, isize)| {
            let start = if length == 0 { 0 } else { start.abs_diff(first) };
            Some(start..start.checked_add(length.try_into().ok()?)?)
        };
        let ranges = all().map(range).collect::<Option<Box<_>>>()?;
        let (address, length) = (blocks.buffer.wrapping_offset(first), ranges.iter().map(|it| it.end).max()?);
        Some(Buffer {
            address,
            length,
            is_known_as_host: blocks.mem_type == UCC_MEMORY_TYPE_HOST,
            blocks: Some(ranges),
        })
    }

    /// Its blocks, or else all of it.
    pub fn places(&self) -> impl Iterator<Item = Range<usize>> {
        self.blocks.iter().flatten().cloned().chain(self.blocks.is_none().then_some(0..self.length))
    }

    /// Where those would be if they lay end to end.
    pub fn packed(&self) -> impl Iterator<Item = Range<usize>> {
        self.places().scan(0, |end, block| Some(std::mem::replace(end, *end + block.len())..*end))
    }

    #[inline]
    pub fn is_dense(&self) -> bool {
        self.blocks.is_none()
            || self.places().zip(self.packed()).all(|(place, packed)| place.is_empty() || place == packed)
    }
}

/// A list of the client's, of a number for each rank, times `width`.
fn list(numbers: Opaque, is_wide: bool, size: usize, width: usize) -> Option<Vec<isize>> {
    // SAFETY: unless it is null, the list has a number of that width for each rank.
    let number = |rank| unsafe {
        match is_wide {
            true => Place::<isize>::new(numbers.wrapping_byte_add(8 * rank)).get(),
            false => Place::<i32>::new(numbers.wrapping_byte_add(4 * rank)).get().map(|it| it as isize),
        }
    };
    (0..size).map(|rank| number(rank)?.checked_mul(width as isize)).collect()
}

impl Call {
    #[inline]
    pub fn read(arguments: Masked<Arguments>, team: &Team) -> Option<Call> {
        let (number, flags) = (arguments.kind()?, arguments.flags().get().unwrap_or(0));
        let (rank, size) = (team.rank, team.members.len());
        if size < 2 || arguments.active_set().exists() {
            return None;
        }
        let is_in_place = flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0;
        let root = || arguments.root().map(|root| root as usize).filter(|&root| root < size);
        let (source, destination) = (|| Buffer::of(arguments.source()?), || Buffer::of(arguments.destination()?));
        let or_in_place = |output: Buffer| Some([if is_in_place { output.clone() } else { source()? }, output]);
        let both = || or_in_place(destination()?);
        let mut element = Element::U8;
        let mut reduction_of =
            |datatype| reduction(arguments.operation()?, datatype).map(|it| (element = it.1, it.0).1);
        let (kind, [input, output]) = match number {
            UCC_COLL_TYPE_BARRIER => (Kind::Allreduce(Reduce::Sum), [Buffer::EMPTY; 2]),
            UCC_COLL_TYPE_ALLREDUCE => (Kind::Allreduce(reduction_of(arguments.destination()?.datatype)?), both()?),
            UCC_COLL_TYPE_REDUCE_SCATTER => {
                (Kind::ReduceScatter(reduction_of(arguments.destination()?.datatype)?, None), both()?)
            }
            UCC_COLL_TYPE_REDUCE_SCATTERV => {
                let Blocks { buffer, counts, datatype, mem_type, .. } = arguments.destination_blocks()?;
                let (reduce, width) = (reduction_of(datatype)?, parts(datatype)?.0 / element.width());
                let counts = list(counts, flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT != 0, size, width)?;
                let counts: Vec<usize> = counts.into_iter().map(|it| it.try_into().ok()).collect::<Option<_>>()?;
                let own = if is_in_place {
                    counts.iter().try_fold(0_usize, |sum, &it| sum.checked_add(it))?
                } else {
                    counts[rank]
                };
                let output = Buffer::of(Run { buffer, count: (own / width) as u64, datatype, mem_type })?;
                (Kind::ReduceScatter(reduce, Some(counts)), or_in_place(output)?)
            }
            UCC_COLL_TYPE_REDUCE if root()? == rank => {
                (Kind::Reduce(reduction_of(arguments.destination()?.datatype)?, rank), both()?)
            }
            UCC_COLL_TYPE_REDUCE => {
                (Kind::Reduce(reduction_of(arguments.source()?.datatype)?, root()?), [source()?, Buffer::EMPTY])
            }
            UCC_COLL_TYPE_ALLGATHER => (Kind::Allgather, both()?),
            UCC_COLL_TYPE_ALLGATHERV => {
                (Kind::Allgather, or_in_place(Buffer::placed(arguments.destination_blocks()?, flags, size)?)?)
            }
            UCC_COLL_TYPE_ALLTOALL => (Kind::AllToAll, both()?),
            UCC_COLL_TYPE_BCAST => (Kind::Broadcast(root()?), [source()?, source()?]),
            UCC_COLL_TYPE_GATHER if root()? == rank => (Kind::Gather(rank), both()?),
            UCC_COLL_TYPE_GATHER => (Kind::Gather(root()?), [source()?, Buffer::EMPTY]),
            UCC_COLL_TYPE_SCATTER if root()? != rank => (Kind::Scatter(root()?), [Buffer::EMPTY, destination()?]),
            UCC_COLL_TYPE_SCATTER if is_in_place => (Kind::Scatter(rank), [source()?, source()?]),
            UCC_COLL_TYPE_SCATTER => (Kind::Scatter(rank), both()?),
            _ => return None,
        };
        let longer = input.length.max(output.length);
        let block = match kind {
            Kind::Allreduce(_) | Kind::Reduce(..) | Kind::Broadcast(_) => longer,
            Kind::Gather(root) | Kind::Scatter(root) if root != rank => longer,
            Kind::Allgather => output.places().map(|block| block.len()).sum::<usize>().div_ceil(size),
            _ => longer.div_ceil(size),
        };
        let is_written =
            !matches!(kind, Kind::Broadcast(root) | Kind::Scatter(root) if root == rank) || input != output;
        let is_read = !matches!(kind, Kind::Broadcast(root) if root != rank);
        Some(Call { kind, element, input, output, number, block, is_written, is_read })
    }

    /// The output's blocks must lie end to end in `buffers`.
    #[inline]
    pub fn start<'g>(&self, group: &'g Group, buffers: RawBuffers) -> Collective<'g, RawBuffers> {
        match self.kind {
            Kind::Allreduce(reduce) => group.allreduce(reduce, buffers),
            Kind::Reduce(reduce, root) => group.reduce(root, reduce, buffers),
            Kind::ReduceScatter(reduce, None) => group.reduce_scatter(reduce, buffers),
            Kind::ReduceScatter(reduce, Some(ref counts)) => group.reduce_scatter_varying(reduce, counts, buffers),
            Kind::Allgather if self.output.blocks.is_none() => group.allgather(buffers),
            Kind::Allgather => {
                group.allgather_varying(&Vec::from_iter(self.output.places().map(|it| it.len())), buffers)
            }
            Kind::AllToAll => group.all_to_all(buffers),
            Kind::Broadcast(root) => group.broadcast(root, buffers),
            Kind::Gather(root) => group.gather(root, buffers),
            Kind::Scatter(root) => group.scatter(root, buffers),
        }
    }
}
