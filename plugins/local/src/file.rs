//! Sealed memory files, mappings of them that no peer can make fault, and opening another process's.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;

use laneway_plugin_api::{Code, Error, Result, system};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::system::{failed, last_errno};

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
    if let Some(limit) = system::file_size_limit().filter(|&limit| limit < length) {
        let text = format!("cannot share {length} bytes, as files are limited to {limit}; raise `ulimit -f`");
        return Err(Code::Exhausted.because(text));
    }
    fs::ftruncate(file, length).map_err(cannot_make)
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

    /// Its first byte.
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    /// Its length.
    pub fn length(&self) -> usize {
        self.length
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every view holds the mapping alive, so none is left.
        let _ = unsafe { mm::munmap(self.base.cast(), self.length) };
    }
}

/// This process's number in `/proc`, which may belong to an outer pid namespace.
pub fn listed_pid() -> u64 {
    let listed = std::fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
    listed.unwrap_or(std::process::id().into())
}

/// Opens the memory file that a process has as `descriptor`, if it has this name.
pub fn open_theirs(pid: u64, descriptor: u64, name: &str, rights: OFlags) -> Result<OwnedFd> {
    let refused = |errno| match errno {
        Errno::NOENT | Errno::SRCH => stale(),
        Errno::ACCESS | Errno::PERM => Code::Unreachable
            .because("the memory's owner is not dumpable, is another user, or is in another user namespace"),
        _ => failed("open a peer's memory", errno),
    };
    // The number may by now stand for a device or a pipe, so it is identified before it is really opened.
    let theirs = format!("/proc/{pid}/fd/{descriptor}");
    let handle = fs::open(theirs, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(refused)?;
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let target = fs::readlink(&path, Vec::new()).map_err(refused)?;
    if target.as_bytes() != format!("/memfd:{name} (deleted)").as_bytes() {
        return Err(stale());
    }
    fs::open(&path, rights | OFlags::CLOEXEC, Mode::empty()).map_err(refused)
}

/// Whether a process is known no longer to have a memory file of this name as `descriptor`.
pub fn has_closed(pid: u64, descriptor: u64, name: &str) -> bool {
    match fs::readlink(format!("/proc/{pid}/fd/{descriptor}"), Vec::new()) {
        Ok(target) => target.as_bytes() != format!("/memfd:{name} (deleted)").as_bytes(),
        // The descriptors of a process that has exited and is yet to be reaped belong to root.
        Err(errno) => matches!(errno, Errno::NOENT | Errno::SRCH | Errno::ACCESS),
    }
}

/// The error for a key that leads nowhere.
pub fn stale() -> Error {
    Code::Denied.because("the key is revoked, or its owner has exited or is in another pid namespace")
}

/// Locks some bytes through an open file. The kernel keeps the lock for as long as that is open or mapped.
pub fn lock(file: impl AsFd, offset: u64, length: u64, is_exclusive: bool) -> rustix::io::Result<()> {
    let kind = if is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
    ask_about_lock(file, libc::F_OFD_SETLK, kind, offset, length).map(drop)
}

/// Whether it is certain that no other open file has a lock on any of these bytes.
pub fn is_unlocked(file: impl AsFd, offset: u64, length: u64) -> bool {
    ask_about_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, offset, length) == Ok(libc::F_UNLCK)
}

/// Returns the kind of lock that the kernel answers.
fn ask_about_lock(file: impl AsFd, request: i32, kind: i32, offset: u64, length: u64) -> rustix::io::Result<i32> {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    let mut lock = libc::flock { l_type, l_whence, l_start: offset as _, l_len: length as _, l_pid: 0 };
    // SAFETY: both requests take this structure, which is valid during the call.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), request, &mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(last_errno()),
    }
}
