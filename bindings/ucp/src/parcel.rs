//! Received data that a client may keep. It gives back only a pointer to the bytes, so their label lies before them.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::Cell;
use std::ptr::NonNull;

use laneway::{Message, Raw};

use crate::abi::*;
use crate::status::{Failure, Result};

pub struct Label {
    layout: Layout,
    pub length: usize,
    /// The message, if its payload is not in the parcel.
    pub message: Cell<Option<Message<'static>>>,
    /// The client's handler has it, and has not given it back from within.
    pub is_on_loan: Cell<bool>,
}

/// Owns the bytes that it points to, and their label.
pub struct Parcel(NonNull<u8>);

impl Parcel {
    /// Room for `length` bytes. `alignment` is a power of two.
    pub fn new(length: usize, alignment: usize) -> Result<Parcel> {
        let alignment = alignment.max(16);
        let lead = size_of::<Label>().next_multiple_of(alignment);
        let too_much =
            || Failure::new(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {length} bytes to receive into"));
        let layout = Layout::from_size_align(lead.saturating_add(length), alignment).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty, and has room for an aligned label before the bytes.
        unsafe {
            let bytes = NonNull::new(alloc(layout)).ok_or_else(too_much)?.add(lead);
            bytes.cast::<Label>().sub(1).write(Label {
                layout,
                length,
                message: None.into(),
                is_on_loan: false.into(),
            });
            Ok(Parcel(bytes))
        }
    }

    pub fn copy_of(bytes: &[u8], alignment: usize) -> Result<Parcel> {
        let parcel = Parcel::new(bytes.len(), alignment)?;
        // SAFETY: it was made with this length.
        unsafe { parcel.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(parcel)
    }

    pub fn address(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        // SAFETY: a client has only parcels that were filled.
        unsafe { std::slice::from_raw_parts(self.address(), self.label().length) }.to_vec()
    }

    pub fn label(&self) -> &Label {
        // SAFETY: it was written as the parcel was made.
        unsafe { self.0.cast::<Label>().sub(1).as_ref() }
    }

    /// # Safety
    /// The parcel must outlive the request that uses the result.
    pub unsafe fn raw(&self) -> Raw {
        // SAFETY: the caller vouches for it.
        unsafe { Raw::host(self.address(), self.label().length) }
    }

    /// Hands it to the client.
    pub fn into_address(self) -> *mut u8 {
        std::mem::ManuallyDrop::new(self).address()
    }

    /// # Safety
    /// `address` must be null, or come from [`Parcel::into_address`] and not have been taken back before.
    pub unsafe fn take_back(address: *mut u8) -> Option<Parcel> {
        NonNull::new(address).map(Parcel)
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        let Label { layout, length, .. } = *self.label();
        // SAFETY: the label is valid, and the bytes are the end of a block with this layout.
        unsafe {
            self.0.cast::<Label>().sub(1).drop_in_place();
            dealloc(self.address().sub(layout.size() - length), layout);
        }
    }
}
