//! Views of shared memory.

use std::ops::{Deref, Range};
use std::sync::Arc;

use laneway_local::file::Mapping;
use laneway_plugin_api::{Code, Result};
use rustix::io::Errno;
use rustix::mm::{self, Advice};

use crate::atomic::AtomicU64;

/// A type that may lie in memory which another process writes.
///
/// # Safety
/// It must consist of atomic integers and padding alone.
pub unsafe trait Atomics: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: an array holds nothing but its entries.
unsafe impl<T: Atomics, const N: usize> Atomics for [T; N] {}

/// Keeps a value off the cache lines of its neighbours, and off those that are fetched along with them.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// A value in a mapping, which it keeps alive.
pub struct Shared<T> {
    value: *const T,
    mapping: Arc<Mapping>,
}

// SAFETY: this is a shared reference to a `Sync` value, and an `Arc`.
unsafe impl<T: Atomics> Send for Shared<T> {}

impl<T: Atomics> Shared<T> {
    /// The value at `offset`, which comes from a fixed layout.
    pub fn at(mapping: &Arc<Mapping>, offset: usize) -> Shared<T> {
        assert!(
            offset.is_multiple_of(align_of::<T>()) && offset + size_of::<T>() <= mapping.length(),
            "the layout is wrong"
        );
        Shared { value: mapping.base().wrapping_add(offset).cast(), mapping: mapping.clone() }
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared { value: self.value, mapping: self.mapping.clone() }
    }
}

impl<T: Atomics> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `at` checked the place, the mapping is alive, and any bytes are valid atomics.
        unsafe { &*self.value }
    }
}

/// Some pages of a mapping, which it keeps alive. They take memory only while they are needed.
pub struct Pages {
    base: *mut u8,
    length: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: this is an address in a mapping, and an `Arc`.
unsafe impl Send for Pages {}

impl Pages {
    /// The pages in `range`, which comes from a fixed layout.
    pub fn at(mapping: &Arc<Mapping>, range: Range<usize>) -> Pages {
        assert!(range.start <= range.end && range.end <= mapping.length(), "the layout is wrong");
        Pages { base: mapping.base().wrapping_add(range.start), length: range.len(), _mapping: mapping.clone() }
    }

    #[inline(always)]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Takes the memory now, when a lack of it is an error and not a signal.
    pub fn populate(&self) -> Result<()> {
        self.populate_first(self.length)
    }

    pub fn populate_first(&self, length: usize) -> Result<()> {
        // SAFETY: the pages are mapped, and their contents stay.
        match unsafe { mm::madvise(self.base.cast(), length.min(self.length), Advice::LinuxPopulateWrite) } {
            // Before Linux 5.14, or where seccomp forbids this, each page is taken when it is first touched.
            Ok(()) | Err(Errno::INVAL | Errno::PERM | Errno::NOSYS) => Ok(()),
            Err(errno) => Err(Code::Exhausted.while_doing("reserve shared memory", errno)),
        }
    }

    /// Gives the memory back, in every process that maps it. It may read as zeros afterwards.
    pub fn release(&self) {
        // SAFETY: the pages stay mapped, and they change no more than a peer could change them.
        let _ = unsafe { mm::madvise(self.base.cast(), self.length, Advice::LinuxRemove) };
    }
}
