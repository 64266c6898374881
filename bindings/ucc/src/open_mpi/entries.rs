//! Functions that take the place of those by which Open MPI 5 calls UCC.
//!
//! There each rank decides alone whether to call, and does not with a derived datatype, or to reduce-scatter in place. MPI lets
//! the ranks of most collectives differ in those things, and then they would wait for each other for ever. So such a
//! collective is served only from here, where every rank comes. In a build that keeps its own functions, none is.

use std::cell::Cell;
use std::ffi::c_int;
use std::slice;

use super::datatypes::{Layout, Side};
use super::{FOUND, Object, OpenMpi, team_of};
use crate::abi::*;
use crate::call::Call;
use crate::request::Request;
use crate::team::{Team, runs_ahead};
use crate::{context, log};

const IN_PLACE: usize = 1;

thread_local! {
    /// This thread is within a reduce-scatter that every rank will bring to UCC.
    static IS_WITHIN_ENTRY: Cell<bool> = const { Cell::new(false) };
}

/// Whether all ranks make a call that Open MPI has made on this one.
#[inline]
pub fn is_called_by_all(kind: u32) -> bool {
    const AGREED: u32 =
        UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_REDUCE_SCATTER;
    kind & AGREED != 0 || (kind == UCC_COLL_TYPE_REDUCE_SCATTERV && IS_WITHIN_ENTRY.take())
}

/// A collective that only moves data, on a communicator that has a team.
#[derive(Clone, Copy)]
struct Entry {
    mpi: &'static OpenMpi,
    team: &'static Team,
    kind: u32,
}

/// A number of Open MPI's, which fills only a part of its word.
fn int(word: Opaque) -> c_int {
    word.addr() as c_int
}

/// # Safety
/// Each of these functions must be given the arguments of a call that is under way.
impl Entry {
    /// There is none if the length of a block, as a count and a datatype, shows at once that Open MPI is faster.
    #[inline]
    unsafe fn of(communicator: Opaque, kind: u32, block: Option<[Opaque; 2]>) -> Option<Entry> {
        let mpi = FOUND.get()?.as_ref().filter(|mpi| mpi.is_fifth)?;
        // SAFETY: the caller vouches for the arguments.
        let block = block.map(|[count, datatype]| int(count) as usize * unsafe { mpi.size_of(datatype) } as usize);
        if block.is_some_and(|block| runs_ahead(kind, block)) {
            return None;
        }
        // SAFETY: as above.
        let team = unsafe { team_of(communicator) }?;
        block.is_none_or(|block| team.is_faster(kind, block, true)).then_some(Entry { mpi, team, kind })
    }

    /// A buffer of one block, or of one for each rank. There is none in place.
    unsafe fn equal(self, [address, count, datatype]: [Opaque; 3], is_of_all: bool) -> Option<Side<'static>> {
        let layout = Layout::Equal { blocks: if is_of_all { self.team.members.len() } else { 1 }, count: int(count) };
        // SAFETY: the caller vouches for the arguments.
        (address.addr() != IN_PLACE).then(|| unsafe { Side::new(self.mpi, address, datatype, layout) })
    }

    unsafe fn list(self, numbers: Opaque) -> &'static [c_int] {
        // SAFETY: it has a number for each rank.
        unsafe { slice::from_raw_parts(numbers.cast(), self.team.members.len()) }
    }

    /// Whether Laneway is the faster for blocks of these counts. It spares a call that is left to Open MPI their lists.
    unsafe fn is_faster(self, counts: Opaque, datatype: Opaque) -> bool {
        // SAFETY: the caller vouches for the arguments.
        let (counts, size) = unsafe { (self.list(counts), self.mpi.size_of(datatype)) };
        let bytes = counts.iter().map(|&count| count as usize).sum::<usize>() * size as usize;
        self.team.is_faster(self.kind, bytes.div_ceil(counts.len()), true)
    }

    unsafe fn varying(self, [address, counts, starts, datatype]: [Opaque; 4]) -> Option<Side<'static>> {
        // SAFETY: the caller vouches for the arguments.
        (address.addr() != IN_PLACE).then(|| unsafe {
            Side::new(
                self.mpi,
                address,
                datatype,
                Layout::Varying { counts: self.list(counts), starts: self.list(starts) },
            )
        })
    }

    fn is_root(self, root: Opaque) -> bool {
        int(root) as usize == self.team.rank
    }

    /// Runs it to its end, unless it is left to Open MPI. `input` and `output` are as UCC has them.
    fn run(
        self,
        root: Option<Opaque>,
        mut input: Option<Side<'static>>,
        mut output: Option<Side<'static>>,
    ) -> Option<()> {
        let coll_type = self.kind;
        let is_served = root.is_none_or(|root| self.is_root(root));
        let is_in_place = is_served && coll_type != UCC_COLL_TYPE_BCAST && (input.is_none() || output.is_none());
        let [src, dst] = [&mut input, &mut output].map(|side| {
            side.as_mut().map_or(Some(Blocks::NONE), Side::describe).unwrap_or_else(|| {
                log::fault(&"libucc is out of memory for packing a datatype");
                self.mpi.abort();
                Blocks::NONE
            })
        });
        let wide = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
        let flags = wide | if is_in_place { UCC_COLL_ARGS_FLAG_IN_PLACE } else { 0 };
        let arguments =
            Arguments { coll_type, src, dst, flags, root: root.map_or(0, int) as u64, ..Arguments::with_flags() };
        // SAFETY: the arguments and the lists in them outlive the reading.
        let call = Call::read(unsafe { Masked::new(&arguments) }, self.team)?;
        // With no data, other ranks' counts may be zero, and those never come here.
        let call = Some(call).filter(|call| call.block > 0 && self.team.serves(call, true))?;
        let (from, mut into) = match coll_type == UCC_COLL_TYPE_BCAST && !is_served {
            true => (None, input.as_mut()),
            false => (input.as_mut(), output.as_mut()),
        };
        from.or(into.as_deref_mut().filter(|_| is_in_place)).into_iter().for_each(|side| side.convert(true));
        let request = Request::new(self.team, call, None);
        // SAFETY: the request stays here until it has ended.
        if unsafe { request.post() } != UCC_OK {
            return None;
        }
        while !request.has_ended() {
            context::progress(&self.team.context);
            // SAFETY: it may be called wherever MPI waits.
            unsafe { (self.mpi.functions.opal_progress)() };
        }
        into.into_iter().for_each(|side| side.convert(false));
        Some(())
    }
}

/// Defines the functions. Each passes its call on if its body gives nothing. Its arguments are words, in any version.
macro_rules! entries {
    ($(fn $name:ident($($argument:ident),*) $(with $original:ident)? $body:block)*) => {
        pub(super) struct Originals {
            $($name: Option<unsafe extern "C" fn($($argument: Opaque),*) -> c_int>,)*
        }

        impl Originals {
            pub(super) fn of(object: Object) -> Originals {
                // SAFETY: Open MPI's function of each name has that many arguments, none of which is wider than a word.
                unsafe { Originals { $($name: object.function(stringify!($name)),)* } }
            }
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: Opaque),*) -> c_int {
                let Some(original) = FOUND.get().and_then(|mpi| mpi.as_ref()?.originals.$name) else {
                    log::fault(&"Laneway's libucc is loaded, but Open MPI does not use it; take it out of LD_PRELOAD");
                    return -1;
                };
                $(let $original = original;)?
                // SAFETY: the arguments are those of a call that is under way.
                unsafe {
                    let serve = || $body;
                    serve().unwrap_or_else(|| original($($argument),*))
                }
            }
        )*
    };
}

entries! {
    fn mca_coll_ucc_bcast(buffer, count, datatype, root, communicator, module) {
        let it = Entry::of(communicator, UCC_COLL_TYPE_BCAST, Some([count, datatype]))?;
        it.run(Some(root), it.equal([buffer, count, datatype], false), None).map(|()| 0)
    }

    fn mca_coll_ucc_allgather(from, sent, of_type, into, received, as_type, communicator, module) {
        let it = Entry::of(communicator, UCC_COLL_TYPE_ALLGATHER, Some([received, as_type]))?;
        let (input, output) = (it.equal([from, sent, of_type], false), it.equal([into, received, as_type], true));
        it.run(None, input, output).map(|()| 0)
    }

    fn mca_coll_ucc_allgatherv(from, sent, of_type, into, received, starts, as_type, communicator, module) {
        let it = Entry::of(communicator, UCC_COLL_TYPE_ALLGATHERV, None).filter(|it| it.is_faster(received, as_type))?;
        let (input, output) = (it.equal([from, sent, of_type], false), it.varying([into, received, starts, as_type]));
        it.run(None, input, output).map(|()| 0)
    }

    fn mca_coll_ucc_alltoall(from, sent, of_type, into, received, as_type, communicator, module) {
        let it = Entry::of(communicator, UCC_COLL_TYPE_ALLTOALL, Some([received, as_type]))?;
        let (input, output) = (it.equal([from, sent, of_type], true), it.equal([into, received, as_type], true));
        it.run(None, input, output).map(|()| 0)
    }

    fn mca_coll_ucc_gather(from, sent, of_type, into, received, as_type, root, communicator, module) {
        let block = if from.addr() == IN_PLACE { [received, as_type] } else { [sent, of_type] };
        let it = Entry::of(communicator, UCC_COLL_TYPE_GATHER, Some(block))?;
        let output = it.is_root(root).then(|| it.equal([into, received, as_type], true)).flatten();
        it.run(Some(root), it.equal([from, sent, of_type], false), output).map(|()| 0)
    }

    fn mca_coll_ucc_scatter(from, sent, of_type, into, received, as_type, root, communicator, module) {
        let block = if into.addr() == IN_PLACE { [sent, of_type] } else { [received, as_type] };
        let it = Entry::of(communicator, UCC_COLL_TYPE_SCATTER, Some(block))?;
        let input = it.is_root(root).then(|| it.equal([from, sent, of_type], true)).flatten();
        it.run(Some(root), input, it.equal([into, received, as_type], false)).map(|()| 0)
    }

    // Open MPI's own algorithms also work in place by taking the output for the input, so they can still take over.
    fn mca_coll_ucc_reduce_scatter(from, into, counts, datatype, operation, communicator, module) with original {
        let from = if from.addr() == IN_PLACE { into } else { from };
        IS_WITHIN_ENTRY.set(true);
        let status = original(from, into, counts, datatype, operation, communicator, module);
        IS_WITHIN_ENTRY.set(false);
        Some(status)
    }
}
