//! Received data that a client may keep. It gives back only a pointer to the bytes, so their header lies before them.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::Cell;
use std::ptr::NonNull;

use laneway::{Message, Raw};

use crate::abi::*;
use crate::status::{Failure, Result};

pub struct Header {
    layout: Layout,
    pub length: usize,
    /// The message, if its payload is not in the descriptor.
    pub message: Cell<Option<Message<'static>>>,
    /// The client's handler has it, and has not given it back from within.
    pub is_on_loan: Cell<bool>,
}

/// Owns the bytes that it points to, and their header.
pub struct Descriptor(NonNull<u8>);

impl Descriptor {
    /// Room for `length` bytes. `alignment` is a power of two.
    pub fn new(length: usize, alignment: usize) -> Result<Descriptor> {
        let alignment = alignment.max(16);
        let lead = size_of::<Header>().next_multiple_of(alignment);
        let too_much =
            || Failure::new(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {length} bytes to receive into"));
        let layout = Layout::from_size_align(lead.saturating_add(length), alignment).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty, and has room for an aligned header before the bytes.
        unsafe {
            let bytes = NonNull::new(alloc(layout)).ok_or_else(too_much)?.add(lead);
            bytes.cast::<Header>().sub(1).write(Header {
                layout,
                length,
                message: None.into(),
                is_on_loan: false.into(),
            });
            Ok(Descriptor(bytes))
        }
    }

    pub fn copy_of(bytes: &[u8], alignment: usize) -> Result<Descriptor> {
        let descriptor = Descriptor::new(bytes.len(), alignment)?;
        // SAFETY: it was made with this length.
        unsafe { descriptor.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(descriptor)
    }

    pub fn address(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        // SAFETY: a client has only descriptors that were filled.
        unsafe { std::slice::from_raw_parts(self.address(), self.header().length) }.to_vec()
    }

    pub fn header(&self) -> &Header {
        // SAFETY: it was written as the descriptor was made.
        unsafe { self.0.cast::<Header>().sub(1).as_ref() }
    }

    /// # Safety
    /// The descriptor must outlive the request that uses the result.
    pub unsafe fn raw(&self) -> Raw {
        // SAFETY: the caller vouches for it.
        unsafe { Raw::host(self.address(), self.header().length) }
    }

    /// Hands it to the client.
    pub fn into_address(self) -> *mut u8 {
        std::mem::ManuallyDrop::new(self).address()
    }

    /// # Safety
    /// `address` must be null, or come from [`Descriptor::into_address`] and not have been taken back before.
    pub unsafe fn take_back(address: *mut u8) -> Option<Descriptor> {
        NonNull::new(address).map(Descriptor)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let Header { layout, length, .. } = *self.header();
        // SAFETY: the header is valid, and the bytes are the end of a block with this layout.
        unsafe {
            self.0.cast::<Header>().sub(1).drop_in_place();
            dealloc(self.address().sub(layout.size() - length), layout);
        }
    }
}
