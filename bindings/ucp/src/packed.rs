//! Addresses and keys as clients carry them. They come back with no length, so each states its own.

use std::slice;

use crate::abi::*;
use crate::status::{Failure, Result, invalid};

/// What comes before the content: four bytes that tell its kind, and its length in two.
const LEAD: usize = 6;

pub struct Format {
    what: &'static str,
    magic: [u8; 4],
    /// The fewest bytes to allocate.
    room: usize,
}

/// MPICH copies 4096 bytes of an address, whatever its length.
pub const ADDRESS: Format = Format { what: "address", magic: *b"LWua", room: 4096 };
pub const KEY: Format = Format { what: "remote key", magic: *b"LWuk", room: 0 };

impl Format {
    /// Hands `content` to the client, who gives it back to [`release`].
    pub fn wrap(&self, content: &[u8], buffer: Place<Opaque>, length: Place<usize>) -> Result<()> {
        let stated =
            u16::try_from(content.len()).map_err(|_| invalid(format_args!("the {} is too long", self.what)))?;
        let bytes = [&self.magic[..], &stated.to_le_bytes(), content].concat();
        // SAFETY: allocating has no conditions.
        let block = unsafe { libc::calloc(bytes.len().max(self.room), 1) };
        if block.is_null() {
            return Err(Failure(UCS_ERR_NO_MEMORY));
        }
        // SAFETY: the block is at least as long as the bytes.
        unsafe { block.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        buffer.set(block);
        length.set(bytes.len());
        Ok(())
    }

    /// # Safety
    /// `buffer` must be null, or hold a whole address or key, UCX's or Laneway's, for as long as the result is used.
    pub unsafe fn open<'a>(&self, buffer: Opaque) -> Result<&'a [u8]> {
        let bytes = buffer.cast::<u8>();
        // SAFETY: each byte is read only if those before it are ours, and then the caller vouches for the whole.
        unsafe {
            if bytes.is_null() || self.magic.iter().enumerate().any(|(at, &byte)| *bytes.add(at) != byte) {
                let cause = format!("the {} is not Laneway's; start every process with `laneway run`", self.what);
                return Err(Failure::new(UCS_ERR_INVALID_ADDR, cause));
            }
            let length = u16::from_le_bytes(*bytes.add(self.magic.len()).cast());
            Ok(slice::from_raw_parts(bytes.add(LEAD), length.into()))
        }
    }
}

/// # Safety
/// `buffer` must be null or come from [`Format::wrap`], and not be used again.
pub unsafe fn release(buffer: Opaque) {
    // SAFETY: it came from `calloc`.
    unsafe { libc::free(buffer) }
}
