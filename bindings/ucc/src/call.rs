//! From a client's arguments to a collective, if it is one that Laneway has and does faster.

use laneway::{Element, Reduce};
use laneway_collectives::{Collective, Group, RawBuffers};

use crate::abi::*;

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

/// Open MPI lets the senders of a shorter collective with a root run ahead, and Laneway waits for every rank.
const SHORTEST_ROOTED: usize = 32 << 10;
/// Between two ranks, a shorter collective that blocks is one exchange, which Open MPI makes with less ado.
const SHORTEST_IN_A_PAIR: usize = 16 << 10;

enum Kind {
    Allreduce(Reduce),
    Reduce(Reduce, usize),
    /// With the blocks' counts, unless they are equal.
    ReduceScatter(Reduce, Option<Vec<usize>>),
    Allgather(Option<Vec<usize>>),
    AllToAll,
    Broadcast(usize),
    Gather(usize),
    Scatter(usize),
}

/// Some of the client's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub address: *mut u8,
    pub length: usize,
    pub is_known_as_host: bool,
}

pub struct Call {
    kind: Kind,
    pub element: Element,
    /// They are the same in place. One that this rank does not use is empty.
    pub input: Buffer,
    pub output: Buffer,
    /// The output's blocks as an offset and a length each, if they do not lie end to end.
    pub scattered: Option<Vec<(isize, usize)>>,
    /// In place, a root's buffer may be one that cannot be written.
    pub is_written: bool,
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
    const EMPTY: Buffer = Buffer { address: std::ptr::null_mut(), length: 0, is_known_as_host: true };

    fn of(Run { buffer, count, datatype, mem_type }: Run) -> Option<Buffer> {
        let length = usize::try_from(count).ok()?.checked_mul(parts(datatype)?.0)?;
        Some(Buffer { address: buffer, length, is_known_as_host: mem_type == UCC_MEMORY_TYPE_HOST })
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
    pub fn read(arguments: Masked<Arguments>, rank: usize, size: usize) -> Option<Call> {
        let (kind, flags) = (arguments.kind()?, arguments.flags().get().unwrap_or(0));
        if size < 2 || arguments.active_set().exists() {
            return None;
        }
        let is_in_place = flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0;
        let root = || arguments.root().map(|root| root as usize).filter(|&root| root < size);
        let (source, destination) = (|| Buffer::of(arguments.source()?), || Buffer::of(arguments.destination()?));
        let both = || Some([if is_in_place { destination()? } else { source()? }, destination()?]);
        let reduction_of = |run: Option<Run>| reduction(arguments.operation()?, run?.datatype);
        let mut call = Call::plain(Kind::Allreduce(Reduce::Sum));
        (call.kind, [call.input, call.output]) = match kind {
            UCC_COLL_TYPE_BARRIER => return Some(call),
            UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE_SCATTER => {
                let reduce;
                (reduce, call.element) = reduction_of(arguments.destination())?;
                let is_whole = kind == UCC_COLL_TYPE_ALLREDUCE;
                (if is_whole { Kind::Allreduce(reduce) } else { Kind::ReduceScatter(reduce, None) }, both()?)
            }
            UCC_COLL_TYPE_REDUCE => {
                let is_root = root()? == rank;
                let run = if is_root { arguments.destination() } else { arguments.source() };
                let (reduce, element) = reduction_of(run)?;
                call.element = element;
                (Kind::Reduce(reduce, root()?), if is_root { both()? } else { [source()?, Buffer::EMPTY] })
            }
            UCC_COLL_TYPE_ALLGATHER => (Kind::Allgather(None), both()?),
            UCC_COLL_TYPE_ALLTOALL => (Kind::AllToAll, both()?),
            UCC_COLL_TYPE_BCAST => (Kind::Broadcast(root()?), [source()?; 2]),
            UCC_COLL_TYPE_GATHER if root()? == rank => (Kind::Gather(rank), both()?),
            UCC_COLL_TYPE_GATHER => (Kind::Gather(root()?), [source()?, Buffer::EMPTY]),
            UCC_COLL_TYPE_SCATTER if root()? != rank => (Kind::Scatter(root()?), [Buffer::EMPTY, destination()?]),
            UCC_COLL_TYPE_SCATTER if is_in_place => (Kind::Scatter(rank), [source()?; 2]),
            UCC_COLL_TYPE_SCATTER => (Kind::Scatter(rank), both()?),
            UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV => {
                return Call::varying(arguments, flags, rank, size);
            }
            _ => return None,
        };
        call.is_written = !matches!(call.kind, Kind::Broadcast(root) | Kind::Scatter(root) if root == rank)
            || call.input != call.output;
        Some(call)
    }

    fn plain(kind: Kind) -> Call {
        let (input, output) = (Buffer::EMPTY, Buffer::EMPTY);
        Call { kind, element: Element::U8, input, output, scattered: None, is_written: true }
    }

    fn varying(arguments: Masked<Arguments>, flags: u64, rank: usize, size: usize) -> Option<Call> {
        let Blocks { buffer, counts, displacements, datatype, mem_type } = arguments.destination_blocks()?;
        let (width, is_in_place) = (parts(datatype)?.0, flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0);
        let lengths = list(counts, flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT != 0, size, width)?;
        let lengths: Vec<usize> = lengths.into_iter().map(|length| length.try_into().ok()).collect::<Option<_>>()?;
        let length = lengths.iter().try_fold(0_usize, |sum, &length| sum.checked_add(length))?;
        let whole = Buffer { address: buffer, length, is_known_as_host: mem_type == UCC_MEMORY_TYPE_HOST };
        let input = if is_in_place { whole } else { Buffer::of(arguments.source()?)? };
        Some(if arguments.kind()? == UCC_COLL_TYPE_REDUCE_SCATTERV {
            let (reduce, element) = reduction(arguments.operation()?, datatype)?;
            let counts = lengths.iter().map(|length| length / element.width()).collect();
            let output = if is_in_place { whole } else { Buffer { length: lengths[rank], ..whole } };
            Call { element, input, output, ..Call::plain(Kind::ReduceScatter(reduce, Some(counts))) }
        } else {
            let offsets = list(displacements, flags & UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT != 0, size, width)?;
            let blocks: Vec<_> = offsets.into_iter().zip(lengths.iter().copied()).collect();
            let lies_at = |end: usize, &(at, length): &(isize, usize)| {
                (length == 0 || at == end as isize).then_some(end + length)
            };
            let scattered = blocks.iter().try_fold(0, lies_at).is_none().then_some(blocks);
            Call { input, output: whole, scattered, ..Call::plain(Kind::Allgather(Some(lengths))) }
        })
    }

    /// It goes by lengths on which all ranks agree.
    #[inline]
    pub fn is_faster(&self, size: usize, is_blocking: bool) -> bool {
        let (input, output) = (self.input.length, self.output.length);
        match self.kind {
            Kind::Reduce(..) if size == 2 => false,
            Kind::Reduce(..) | Kind::Broadcast(_) => input >= SHORTEST_ROOTED,
            Kind::Gather(_) if output == 0 => input >= SHORTEST_ROOTED,
            Kind::Scatter(_) if input == 0 => output >= SHORTEST_ROOTED,
            Kind::Gather(_) | Kind::Scatter(_) => input.max(output) / size >= SHORTEST_ROOTED,
            _ => size > 2 || !is_blocking || input.max(output) >= SHORTEST_IN_A_PAIR,
        }
    }

    #[inline]
    pub fn start<'g>(&self, group: &'g Group, buffers: RawBuffers) -> Collective<'g, RawBuffers> {
        match self.kind {
            Kind::Allreduce(reduce) => group.allreduce(reduce, buffers),
            Kind::Reduce(reduce, root) => group.reduce(root, reduce, buffers),
            Kind::ReduceScatter(reduce, None) => group.reduce_scatter(reduce, buffers),
            Kind::ReduceScatter(reduce, Some(ref counts)) => group.reduce_scatter_varying(reduce, counts, buffers),
            Kind::Allgather(None) => group.allgather(buffers),
            Kind::Allgather(Some(ref counts)) => group.allgather_varying(counts, buffers),
            Kind::AllToAll => group.all_to_all(buffers),
            Kind::Broadcast(root) => group.broadcast(root, buffers),
            Kind::Gather(root) => group.gather(root, buffers),
            Kind::Scatter(root) => group.scatter(root, buffers),
        }
    }
}
