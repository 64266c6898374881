//! Datatypes that are pieces of memory: contiguous, or a list.

use std::ptr;

use crate::abi::*;
use crate::call::Data;
use crate::generic::Session;
use crate::status::{Result, invalid, status, unsupported};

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

pub fn pieces(datatype: u64, Data { memory, count, .. }: Data) -> Result<Vec<Piece>> {
    match contiguous(datatype, count) {
        Some(length) => Ok(vec![Piece { buffer: memory, length }]),
        None if datatype == UCP_DATATYPE_SGL => Err(invalid("the scatter-gather datatype is for puts and gets")),
        None if datatype != UCP_DATATYPE_IOV => Err(unsupported("strided datatypes")),
        None if count == 0 => Ok(Vec::new()),
        None if memory.0.is_null() || count > isize::MAX as usize / size_of::<Piece>() => {
            Err(invalid(format_args!("there cannot be a list of {count} pieces at {:p}", memory.0)))
        }
        // SAFETY: with this datatype, the memory is an array of `count` pieces.
        None => Ok(unsafe { std::slice::from_raw_parts(memory.0.cast(), count) }.to_vec()),
    }
}

pub fn total(pieces: &[Piece]) -> Result<usize> {
    let total = pieces.iter().try_fold(0_usize, |total, piece| total.checked_add(piece.length));
    total.ok_or_else(|| invalid("the lengths in a list overflow when added up"))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attributes: Masked<DatatypeAttributes>) -> Status {
    status(|| {
        if attributes.packed_size().exists() {
            let memory = attributes.buffer().get().unwrap_or(Memory(ptr::null_mut()));
            let data = Data::source(memory, attributes.count().get().unwrap_or(1));
            attributes.packed_size().set(match Session::start(datatype, data)? {
                Some(session) => session.length,
                None => total(&pieces(datatype, data)?)?,
            });
        }
        Ok(())
    })
}
