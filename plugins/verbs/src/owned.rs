//! Ownership of the library's objects.

use std::io;
use std::ptr::NonNull;

/// An object of libibverbs, destroyed when this is dropped. Drop it before whatever it was made from.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> i32,
    /// A forked child shares the kernel's objects with its parent, and must leave them alone.
    process: u32,
}

// SAFETY: libibverbs is thread-safe, and ties no object to a thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned. Null gives the error in `errno`.
    ///
    /// # Safety
    /// `object` is null, or a new object that `destroy` ends.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> i32) -> io::Result<Owned<T>> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Owned { object, destroy, process: std::process::id() })
    }

    /// The object.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether this process made the object, and did not inherit it.
    pub(crate) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: the object is live, and not used again. This fails only once its device has gone.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// The outcome of a call that answers zero or an `errno`.
#[inline]
pub fn checked(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status)),
    }
}
