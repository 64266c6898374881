//! Sealed memory files, and mappings of them that no peer can make fault.

use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use laneway_plugin_api::{Code, Error, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::atomic::AtomicU64;
use crate::system::failed;

/// Makes a file of `length` zeros, which takes no memory yet and can never change its size.
pub fn sealed_file(name: &str, length: usize) -> Result<OwnedFd> {
    make_file(name, length as u64, SealFlags::GROW)
}

/// The same, but the file can [`grow`].
pub fn growing_file(name: &str, length: u64) -> Result<OwnedFd> {
    make_file(name, length, SealFlags::empty())
}

fn make_file(name: &str, length: u64, seals: SealFlags) -> Result<OwnedFd> {
    // From 6.3, Linux may warn of a file that can be executed, or refuse it. Before, it does not know the flag.
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = match fs::memfd_create(name, flags | MemfdFlags::NOEXEC_SEAL) {
        Err(Errno::INVAL) => fs::memfd_create(name, flags),
        made => made,
    };
    let file = file.map_err(cannot_make)?;
    grow(&file, length)?;
    fs::fcntl_add_seals(&file, seals | SealFlags::SHRINK | SealFlags::SEAL).map_err(cannot_make)?;
    Ok(file)
}

/// Makes a file at least `length` bytes long.
pub fn grow(file: impl AsFd, length: u64) -> Result<()> {
    if is_as_long(&file, length) {
        return Ok(());
    }
    let limit = file_size_limit();
    if limit < length {
        let text = format!("cannot share {length} bytes, as files are limited to {limit}; raise `ulimit -f`");
        return Err(Code::Exhausted.because(text));
    }
    fs::ftruncate(file, length).map_err(cannot_make)
}

/// Passing this limit raises a fatal signal.
pub fn file_size_limit() -> u64 {
    let mut sizes = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the structure is valid during the call. If seccomp forbids that, it stays as it is.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut sizes) };
    sizes.rlim_cur
}

fn is_as_long(file: impl AsFd, length: u64) -> bool {
    fs::fstat(file).is_ok_and(|about| about.st_size as u64 >= length)
}

fn cannot_make(errno: Errno) -> Error {
    failed("make shared memory", errno)
}

/// A shared mapping of a sealed file.
pub struct Mapping {
    base: *mut u8,
    length: usize,
}

// SAFETY: a mapping belongs to the process, and this type touches none of its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `length` bytes of a file, to read and write.
    pub fn new(file: impl AsFd, length: usize) -> Result<Mapping> {
        Mapping::part(file, 0, length, true)
    }

    /// Maps some bytes of a file, once it is certain that they will always exist.
    pub fn part(file: impl AsFd, offset: u64, length: usize, is_writable: bool) -> Result<Mapping> {
        let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !is_as_long(&file, offset.saturating_add(length as u64)) {
            return Err(Code::Invalid.because("the peer's memory is too short, or not sealed against shrinking"));
        }
        let rights = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        match unsafe { mm::mmap(ptr::null_mut(), length, rights, MapFlags::SHARED, file, offset) } {
            Ok(base) => Ok(Mapping { base: base.cast(), length }),
            Err(errno @ Errno::NOMEM) => Err(Code::Exhausted
                .because(format!("cannot map shared memory: {errno}; raise `ulimit -v` or vm.max_map_count"))),
            Err(errno) => Err(failed("map shared memory", errno)),
        }
    }

    pub fn base(&self) -> *mut u8 {
        self.base
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every view holds the mapping alive, so none is left.
        let _ = unsafe { mm::munmap(self.base.cast(), self.length) };
    }
}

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
            offset.is_multiple_of(align_of::<T>()) && offset + size_of::<T>() <= mapping.length,
            "the layout is wrong"
        );
        Shared { value: mapping.base.wrapping_add(offset).cast(), mapping: mapping.clone() }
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
        assert!(range.start <= range.end && range.end <= mapping.length, "the layout is wrong");
        Pages { base: mapping.base.wrapping_add(range.start), length: range.len(), _mapping: mapping.clone() }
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
