//! Datatypes: contiguous, a list of pieces, or generic, with the client's own functions to pack and unpack.
//!
//! A generic datatype is packed whole before it is sent, and unpacked whole once it has arrived. Those of MPI libraries
//! work only on whole elements and in order, which the pieces of a transfer do not respect.

use std::ptr;

use crate::abi::*;
use crate::call::Data;
use crate::request::Ending;
use crate::status::{Failure, Result, given, invalid, status, unsupported};

pub const BYTES: u64 = of_size(1);

/// The contiguous datatype whose elements have this size.
pub const fn of_size(size: usize) -> u64 {
    (size as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// The length of `count` elements, if the datatype is contiguous. One that overflows is more than any buffer may have.
#[inline(always)]
pub fn contiguous(datatype: u64, count: usize) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then(|| ((datatype >> UCP_DATATYPE_SHIFT) as usize).saturating_mul(count))
}

/// What a generic datatype's number points to.
#[derive(Clone, Copy)]
struct Generic {
    codec: Codec,
    context: Opaque,
}

fn generic(datatype: u64) -> Option<*mut Generic> {
    let address = ptr::with_exposed_provenance_mut::<Generic>((datatype & !UCP_DATATYPE_CLASS_MASK) as usize);
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC && !address.is_null()).then_some(address)
}

/// One use of a generic datatype, from its start to its finish.
struct Session {
    codec: Codec,
    state: Opaque,
}

impl Session {
    fn start(generic: *mut Generic, data: Data) -> Result<Session> {
        // SAFETY: a client uses a datatype only until it destroys it.
        let Generic { codec, context } = unsafe { *generic };
        let start = if data.is_sink { codec.unpack.and(codec.start_unpack) } else { codec.pack.and(codec.start_pack) };
        Ok(Session { codec, state: given(start, "function for its datatype")?(context, data.memory, data.count) })
    }

    fn length(&self) -> usize {
        self.codec.packed_size.map_or(0, |size| size(self.state))
    }

    /// Packs into `room` bytes, and returns how many there were. The client may stop short of what it promised.
    fn pack(&self, into: *mut u8, room: usize) -> usize {
        let mut length = 0;
        while let Some(pack) = self.codec.pack.filter(|_| length < room) {
            match pack(self.state, length, into.wrapping_add(length), room - length) {
                0 => break,
                packed => length += packed.min(room - length),
            }
        }
        length
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.codec.finish.inspect(|finish| finish(self.state));
    }
}

/// The packed form of a generic datatype, and the session that will unpack it. Any other datatype has neither.
#[derive(Default)]
pub struct Staged {
    /// Its capacity is the room.
    bytes: Vec<u8>,
    unpacker: Option<Session>,
}

impl Staged {
    /// Unpacks what was received, and returns how that went.
    pub fn finish(self, ending: Ending) -> Ending {
        let Some(session) = self.unpacker.as_ref().filter(|_| ending.status == UCS_OK && ending.length > 0) else {
            return ending;
        };
        let unpack =
            |unpack: extern "C" fn(_, _, _, _) -> _| unpack(session.state, 0, self.bytes.as_ptr(), ending.length);
        Ending { status: session.codec.unpack.map_or(UCS_OK, unpack).min(UCS_OK), ..ending }
    }
}

/// Data of any type as pieces of memory.
pub struct Layout {
    pub pieces: Vec<Piece>,
    pub length: usize,
    pub staged: Staged,
}

impl Layout {
    pub fn of(datatype: u64, data: Data) -> Result<Layout> {
        let mut staged = Staged::default();
        let pieces = if let Some(generic) = generic(datatype) {
            let session = Session::start(generic, data)?;
            let room = session.length();
            staged.bytes.try_reserve_exact(room).map_err(|_| {
                Failure::new(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {room} bytes to pack a datatype"))
            })?;
            let buffer = Memory(staged.bytes.as_mut_ptr());
            let length = if data.is_sink { room } else { session.pack(buffer.0, room) };
            staged.unpacker = data.is_sink.then_some(session);
            vec![Piece { buffer, length }]
        } else {
            pieces(datatype, data)?
        };
        Ok(Layout { length: total(&pieces)?, pieces, staged })
    }
}

fn pieces(datatype: u64, Data { memory, count, .. }: Data) -> Result<Vec<Piece>> {
    match contiguous(datatype, count) {
        Some(length) => Ok(vec![Piece { buffer: memory, length }]),
        None if datatype != UCP_DATATYPE_IOV => Err(unsupported("strided and scatter-gather datatypes")),
        None if count == 0 => Ok(Vec::new()),
        None if memory.0.is_null() || count > isize::MAX as usize / size_of::<Piece>() => {
            Err(invalid(format_args!("there cannot be a list of {count} pieces at {:p}", memory.0)))
        }
        // SAFETY: with this datatype, the memory is an array of `count` pieces.
        None => Ok(unsafe { std::slice::from_raw_parts(memory.0.cast(), count) }.to_vec()),
    }
}

fn total(pieces: &[Piece]) -> Result<usize> {
    let total = pieces.iter().try_fold(0_usize, |total, piece| total.checked_add(piece.length));
    total.ok_or_else(|| invalid("the lengths in a list overflow when added up"))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(codec: Place<Codec>, context: Opaque, datatype: Place<u64>) -> Status {
    status(|| {
        let codec = given(codec.get().filter(|it| it.packed_size.is_some()), "functions for the datatype")?;
        // A box of pointers is aligned, which leaves the low bits for the class.
        let address = Box::into_raw(Box::new(Generic { codec, context })).expose_provenance();
        datatype.set(address as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    // SAFETY: it came from a box, and a session has its own copy.
    drop(generic(datatype).map(|generic| unsafe { Box::from_raw(generic) }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attributes: Masked<DatatypeAttributes>) -> Status {
    status(|| {
        if attributes.packed_size().exists() {
            let memory = attributes.buffer().get().unwrap_or(Memory(ptr::null_mut()));
            let data = Data::source(memory, attributes.count().get().unwrap_or(1));
            attributes.packed_size().set(match generic(datatype) {
                Some(generic) => Session::start(generic, data)?.length(),
                None => total(&pieces(datatype, data)?)?,
            });
        }
        Ok(())
    })
}
