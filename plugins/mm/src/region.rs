//! Memory that peers map from a key alone, by opening the owner's descriptor under `/proc`.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use laneway_plugin_api::{Class, Code, Key, Registration, Result, Span};
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use crate::memory::{Mapping, sealed_file};
use crate::system::{boot, decode, encode, failed, random};

const KEY_VERSION: u64 = 1;

struct Allocation {
    _mapping: Mapping,
    file: OwnedFd,
    /// The unguessable part of the file's name.
    name: u64,
    length: usize,
}

#[derive(Default)]
struct Tables {
    /// By address.
    allocations: HashMap<usize, Allocation>,
    /// By descriptor. Each has a descriptor of its own, so that its key ends with it.
    registrations: HashMap<u64, OwnedFd>,
    /// Peers' memory, by address.
    mappings: HashMap<usize, Mapping>,
}

/// What a domain has allocated, registered and mapped.
#[derive(Default)]
pub struct Regions(Mutex<Tables>);

impl Regions {
    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        if !class.admits(&Class::HOST.with(Class::EXPORTABLE)) {
            return Err(Code::Unsupported.because(format!("mm allocates host memory, not {class}")));
        }
        // The kernel would meet a hopeless request by killing processes.
        let host = rustix::system::sysinfo();
        let most = (host.totalram as u128 + host.totalswap as u128) * u128::from(host.mem_unit);
        if length as u128 > most {
            return Err(Code::Exhausted.because(format!("cannot allocate {length} bytes on a host that has {most}")));
        }
        let (name, size) = (random()?, length.max(1));
        let file = sealed_file(&file_name(name), size)?;
        // Mapping is quick, so a lack of address space shows before the memory is taken.
        let mapping = Mapping::new(&file, size)?;
        reserve(&file, size as u64)
            .map_err(|errno| failed(&format!("reserve {length} bytes of shared memory"), errno))?;

        let address = mapping.base();
        self.tables().allocations.insert(address.addr(), Allocation { _mapping: mapping, file, name, length });
        Ok(Span { address, length })
    }

    pub fn free(&self, memory: Span) {
        self.tables().allocations.remove(&memory.address.addr());
    }

    pub fn register(&self, memory: Span) -> Result<Registration> {
        let mut tables = self.tables();
        let whole = tables.allocations.get(&memory.address.addr()).filter(|found| found.length == memory.length);
        let Some(allocation) = whole else {
            return Err(Code::RefusedBuffer.because("peers can map only a whole allocation that mm has made"));
        };
        let file = fcntl_dupfd_cloexec(&allocation.file, 0).map_err(|errno| failed("register memory", errno))?;
        // `/proc` may belong to an outer pid namespace, where this process has another number.
        let listed = std::fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
        let (pid, handle) = (listed.unwrap_or(u64::from(std::process::id())), file.as_raw_fd() as u64);
        let key = encode(&[KEY_VERSION, boot(), pid, handle, allocation.name, memory.length as u64]);
        tables.registrations.insert(handle, file);
        Ok(Registration { handle, key: Key::new(&key).unwrap_or(Key::EMPTY) })
    }

    pub fn deregister(&self, registration: u64) {
        self.tables().registrations.remove(&registration);
    }

    /// Holds a mapping until it is [forgotten](Regions::forget).
    pub fn keep(&self, mapping: Mapping, length: usize) -> Span {
        let address = mapping.base();
        self.tables().mappings.insert(address.addr(), mapping);
        Span { address, length }
    }

    pub fn forget(&self, memory: Span) {
        self.tables().mappings.remove(&memory.address.addr());
    }
}

/// Gives a file its pages. On many kernels any signal undoes the whole call, so under a profiler's timer a long one
/// would never succeed.
fn reserve(file: &OwnedFd, size: u64) -> rustix::io::Result<()> {
    let (mut done, mut step) = (0, size);
    while done < size {
        let length = step.min(size - done);
        match fs::fallocate(file, FallocateFlags::empty(), done, length) {
            Ok(()) => done += length,
            Err(Errno::INTR) => step = (length / 2).max(4096),
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

fn file_name(name: u64) -> String {
    format!("laneway-region-{name:016x}")
}

/// Maps what a key names, and gives its length.
pub fn open(key: &Key) -> Result<(Mapping, usize)> {
    let Some([KEY_VERSION, host, pid, descriptor, name, length]) = decode(key.as_bytes()) else {
        return Err(Code::Invalid.because(format!("the key is damaged, or not of mm's version {KEY_VERSION}")));
    };
    if host != boot() {
        return Err(Code::Unreachable.because("the key is from another host"));
    }
    let stale = || Code::Denied.because("the key is revoked, or its owner has exited or is in another pid namespace");
    let refused = |errno| match errno {
        Errno::NOENT | Errno::SRCH => stale(),
        Errno::ACCESS | Errno::PERM => Code::Unreachable
            .because("the memory's owner is not dumpable, is another user, or is in another user namespace"),
        _ => failed("open a peer's memory", errno),
    };
    // The number may by now stand for a device or a pipe, so it is identified before it is really opened.
    let handle = fs::open(format!("/proc/{pid}/fd/{descriptor}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let handle = handle.map_err(refused)?;
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let target = fs::readlink(&path, Vec::new()).map_err(refused)?;
    if target.as_bytes() != format!("/memfd:{} (deleted)", file_name(name)).as_bytes() {
        return Err(stale());
    }
    let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map_err(refused)?;
    if !fs::fstat(&file).is_ok_and(|about| about.st_size as u64 == length.max(1)) {
        return Err(Code::Invalid.because("the key is damaged: its length is not that of the memory"));
    }
    Ok((Mapping::new(file, length.max(1) as usize)?, length as usize))
}
