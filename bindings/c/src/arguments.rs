//! Turning C's pointers into Rust's references. A null one is an error that names the parameter.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use laneway::{Error, Result};

use crate::status::invalid;

/// Bytes that Laneway lends.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Bytes {
    /// The first byte.
    pub data: *const c_void,
    /// How many there are.
    pub length: usize,
}

/// A run of memory, laid out like `struct iovec`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Span {
    /// The first byte.
    pub address: *mut c_void,
    /// How many bytes there are.
    pub length: usize,
}

impl Bytes {
    pub(crate) fn of(bytes: &[u8]) -> Bytes {
        Bytes { data: bytes.as_ptr().cast(), length: bytes.len() }
    }
}

#[cold]
pub(crate) fn null(name: &str) -> Error {
    invalid(format_args!("`{name}` is null"))
}

/// # Safety
/// Unless it is null, `pointer` must be valid for `'a`. The same holds for the other functions here.
#[inline(always)]
pub(crate) unsafe fn input<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// Where a result goes. Take it before anything is done, so that a null one leaves nothing half done.
#[inline(always)]
pub(crate) unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller vouches for the pointer, and what it points to need not be initialised.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

/// An array, which may be null if it is empty.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if first.is_null() => Err(null(name)),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(invalid(format_args!("`{name}` cannot be {count} long")))
        }
        // SAFETY: the caller vouches for the entries, whose size fits.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}

#[inline]
pub(crate) unsafe fn bytes<'a>(first: *const c_void, length: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller vouches for the bytes.
    unsafe { array(first.cast(), length, name) }
}

pub(crate) unsafe fn text<'a>(first: *const c_char, name: &str) -> Result<&'a str> {
    if first.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller vouches for the string.
    unsafe { CStr::from_ptr(first) }.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))
}

/// Takes back an object that C was given.
pub(crate) unsafe fn owned<T>(pointer: *mut T, name: &str) -> Result<Box<T>> {
    // SAFETY: every object that C holds came from a box, and the caller gives this one up.
    if pointer.is_null() { Err(null(name)) } else { Ok(unsafe { Box::from_raw(pointer) }) }
}

/// A pointer that is only handed back to C, on whichever thread C moves the worker to.
#[derive(Clone, Copy)]
pub(crate) struct Theirs<T>(*mut T);

// SAFETY: C answers for what it points to.
unsafe impl<T> Send for Theirs<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Theirs<T> {}

impl<T> Theirs<T> {
    pub fn new(pointer: *mut T) -> Theirs<T> {
        Theirs(pointer)
    }

    pub fn get(&self) -> *mut T {
        self.0
    }
}
