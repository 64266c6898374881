//! Pointers from a client. Each is null, or valid for as long as the headers say.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

/// Something of the client's that is only handed back.
pub type Opaque = *mut c_void;

/// A value to read or write, unless the pointer is null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Place<T>(*mut T);

impl<T: Copy> Place<T> {
    pub const NOWHERE: Place<T> = Place(ptr::null_mut());

    /// # Safety
    /// The pointer must be null, or stay valid for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(pointer: *const c_void) -> Place<T> {
        Place(pointer.cast_mut().cast())
    }

    #[inline(always)]
    pub fn exists(self) -> bool {
        !self.0.is_null()
    }

    #[inline(always)]
    pub fn get(self) -> Option<T> {
        // SAFETY: it is valid unless it is null.
        self.exists().then(|| unsafe { self.0.read_unaligned() })
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        if self.exists() {
            // SAFETY: it is valid unless it is null.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

/// A structure that begins with a mask. Its other fields may be uninitialised, and in older clients missing, so each is
/// touched alone and only if the mask names it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Masked<T>(*mut T);

impl<T> Masked<T> {
    /// # Safety
    /// The structure, and the pointers in it that its mask names, must stay valid for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(structure: *const T) -> Masked<T> {
        Masked(structure.cast_mut())
    }

    /// One that names no field, in place of null. Its accessors then need not check for that.
    #[inline(always)]
    pub fn or_blank(self) -> Masked<T> {
        static NO_FIELDS: u64 = 0;
        if self.0.is_null() { Masked((&raw const NO_FIELDS).cast_mut().cast()) } else { self }
    }

    #[inline(always)]
    pub(super) fn field<F>(self, offset: usize, is_named: bool) -> Place<F> {
        if is_named && !self.0.is_null() {
            // SAFETY: a field that the mask names lies within the client's structure.
            Place(unsafe { self.0.byte_add(offset) }.cast())
        } else {
            Place(ptr::null_mut())
        }
    }
}

/// A C string.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub const fn new(text: &'static CStr) -> Text {
        Text(text.as_ptr())
    }

    pub fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: it ends in a zero unless it is null.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// A C stream, open for writing.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct File(*mut libc::FILE);

impl File {
    pub fn write(self, text: &str) {
        if !self.0.is_null() {
            // SAFETY: the stream is open, and the text has this length.
            unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
        }
    }
}

/// The memory of an operation. With a count and a datatype it says what is sent or received.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Memory(pub *mut u8);
