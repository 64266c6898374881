//! Allocations, and what is known about each address.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::state::{Driver, ILLEGAL_ADDRESS, INVALID_VALUE, Result, require};

const CAPACITY: usize = 80 << 30;
const DEFAULT_POOL: u64 = 1;
pub const GPU_PAGE: usize = 64 << 10;

fn map(length: usize, rights: i32, flags: i32, file: i32) -> u64 {
    // SAFETY: the kernel chooses a free address.
    let address = unsafe { libc::mmap(ptr::null_mut(), length, rights, flags, file, 0) };
    assert_ne!(address, libc::MAP_FAILED);
    address as u64
}

/// Addresses at which the CPU faults, from the start of a GPU's page.
pub fn reserve(length: usize) -> u64 {
    let length = length.next_multiple_of(4096);
    let first = map(length + GPU_PAGE, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
    let spare = first.next_multiple_of(GPU_PAGE as u64) - first;
    unmap(first, spare as usize);
    unmap(first + spare + length as u64, GPU_PAGE - spare as usize);
    first + spare
}

pub fn unmap(address: u64, length: usize) {
    // SAFETY: callers pass what `map` gave, once nothing uses it.
    unsafe { libc::munmap(address as *mut _, length) };
}

/// A GPU's memory: a file, whose last byte says which GPU's.
pub struct Physical {
    /// As with the driver, what has been imported holds no descriptor.
    file: Option<File>,
    pub inode: u64,
    pub gpu: u8,
    pub length: usize,
    /// The ways in which it may be exported.
    pub handle_types: u32,
    /// Where the stand-in itself reaches the bytes.
    pub shadow: u64,
}

pub fn new_file(contents: &[u8], offset: u64) -> File {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"stand-in".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0);
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all_at(contents, offset).unwrap();
    file
}

impl Physical {
    pub fn new(gpu: u8, length: usize, handle_types: u32) -> Arc<Physical> {
        let file = new_file(&[gpu], length as u64);
        let mut memory = Physical::open(&file);
        (memory.file, memory.handle_types) = (Some(file), handle_types);
        Arc::new(memory)
    }

    pub fn open(file: &File) -> Physical {
        let (about, mut gpu) = (file.metadata().unwrap(), [0]);
        let length = about.len() as usize - 1;
        file.read_exact_at(&mut gpu, length as u64).unwrap();
        let shadow = map(length, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd());
        Physical { file: None, inode: about.ino(), gpu: gpu[0], length, handle_types: 0, shadow }
    }

    pub fn file(&self) -> Result<&File> {
        self.file.as_ref().ok_or(INVALID_VALUE)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        unmap(self.shadow, self.length);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pinned,
    /// The address by which kernels know the pinned memory at this one.
    Alias(u64),
    Plain,
    Managed,
    /// From this pool.
    Pooled(u64),
    Virtual,
    /// Another process's plain allocation: that process, and the address there.
    Opened(u64, u64),
    /// From another process's pool: that pool's handle here, and the address there.
    Imported(u64, u64),
}

pub struct Range {
    pub kind: Kind,
    pub length: usize,
    pub id: u64,
    /// The context that allocated it, unless it is pooled or virtual.
    context: u64,
    /// Plain copies that involve it do not return early.
    pub sync_memops: bool,
    /// The GPU whose kernels reach it, unless it is pinned.
    pub ordinal: Option<u32>,
    pub memory: Option<Arc<Physical>>,
    /// Where kernels reach it instead, if HIP has pinned it.
    pub alias: Option<u64>,
    /// How often an IPC handle has been opened and not closed.
    pub opens: u32,
}

impl Driver {
    pub fn add_range(&mut self, base: u64, length: usize, kind: Kind, on: Option<(u32, Arc<Physical>)>) -> u64 {
        let (id, (ordinal, memory)) = (self.new_handle(), on.unzip());
        let context = self
            .current()
            .ok()
            .filter(|_| !matches!(kind, Kind::Pooled(_) | Kind::Imported(..) | Kind::Virtual))
            .map_or(0, |it| it.0);
        self.ranges.insert(
            base,
            Range { kind, length, id, context, sync_memops: false, ordinal, memory, alias: None, opens: 1 },
        );
        base
    }

    pub fn remove_range(&mut self, base: u64, is_right: impl Fn(Kind) -> bool) -> Result<usize> {
        require(self.ranges.get(&base).is_some_and(|range| is_right(range.kind)), INVALID_VALUE)?;
        Ok(self.ranges.remove(&base).unwrap().length)
    }

    pub fn range_at(&self, address: u64) -> Option<(u64, &Range)> {
        let (&base, range) = self.ranges.range(..=address).next_back()?;
        (address - base < range.length as u64).then_some((base, range))
    }

    pub fn allocate(&mut self, length: usize, kind: Kind) -> Result<u64> {
        let (_, ordinal) = self.current()?;
        require(length > 0, INVALID_VALUE)?;
        let pool = if let Kind::Pooled(pool) = kind { self.pools.get(&pool) } else { None };
        let memory = Physical::new(self.gpu(ordinal)?, length, pool.map_or(0, |it| it.handle_types));
        Ok(self.add_range(reserve(length), length, kind, Some((ordinal, memory))))
    }

    /// Where the bytes at an address really are, and how many follow. A kernel reaches less than a plain copy.
    fn locate(&self, address: u64, kernel_on: Option<u32>) -> Result<(*mut u8, usize)> {
        let Some((base, range)) = self.range_at(address) else {
            return require(kernel_on.is_none(), ILLEGAL_ADDRESS).map(|()| (address as *mut u8, usize::MAX));
        };
        let by_peer = |pair| range.kind == Kind::Plain && self.peer_access.contains(&pair);
        let is_reached = range.ordinal == kernel_on || kernel_on.zip(range.ordinal).is_some_and(by_peer);
        let is_mapped = matches!(range.kind, Kind::Pinned | Kind::Alias(_)) && range.alias.is_none();
        require(kernel_on.is_none() || is_mapped || is_reached, ILLEGAL_ADDRESS)?;
        let on_host = if let Kind::Alias(on_host) = range.kind { on_host } else { base };
        let (first, offset) = (range.memory.as_ref().map_or(on_host, |memory| memory.shadow), address - base);
        Ok(((first + offset) as *mut u8, range.length - offset as usize))
    }

    /// A word of pinned or device memory.
    pub fn word(&self, address: u64) -> Result<&AtomicU32> {
        self.range_at(address).ok_or(ILLEGAL_ADDRESS)?;
        // SAFETY: the memory stays valid while the driver, which is borrowed, knows its range.
        self.locate(address, None).map(|(word, _)| unsafe { AtomicU32::from_ptr(word.cast()) })
    }

    /// The GPU that holds an address, as the machine numbers it.
    pub fn holder(&self, address: u64) -> Option<u8> {
        self.range_at(address)?.1.memory.as_ref().map(|memory| memory.gpu)
    }

    /// Fails unless a kernel on a GPU reaches all of some memory.
    pub fn check_reach(&self, mut address: u64, length: u64, ordinal: u32) -> Result {
        let end = address + length;
        while address < end {
            address += self.locate(address, Some(ordinal))?.1 as u64;
        }
        Ok(())
    }

    pub fn copy(&self, [mut source, mut destination, length]: [u64; 3], kernel_on: Option<u32>) -> Result {
        let end = source + length;
        while source < end {
            let ((from, readable), (to, writable)) =
                (self.locate(source, kernel_on)?, self.locate(destination, kernel_on)?);
            let part = readable.min(writable).min((end - source) as usize);
            // SAFETY: each is a live range's own memory, or ordinary memory that the driver's caller vouches for.
            unsafe { to.copy_from(from, part) };
            (source, destination) = (source + part as u64, destination + part as u64);
        }
        Ok(())
    }
}

functions! {
    fn cuMemAlloc_v2(driver, address: &mut u64, length: usize) {
        *address = driver.allocate(length, Kind::Plain)?;
    }

    fn cuMemAllocManaged(driver, address: &mut u64, length: usize, _flags: u32) {
        *address = driver.allocate(length, Kind::Managed)?;
    }

    fn cuMemAllocAsync(driver, address: &mut u64, length: usize, _stream: u64) {
        *address = driver.allocate(length, Kind::Pooled(DEFAULT_POOL))?;
    }

    fn cuMemFree_v2(driver, address: u64) {
        driver.current()?;
        let is_allocated = |kind| matches!(kind, Kind::Plain | Kind::Managed | Kind::Pooled(_) | Kind::Imported(..));
        unmap(address, driver.remove_range(address, is_allocated)?);
    }

    fn cuMemHostRegister_v2(driver, address: u64, length: usize, _flags: u32) {
        driver.current()?;
        require(driver.range_at(address).is_none(), INVALID_VALUE)?;
        driver.add_range(address, length, Kind::Pinned, None);
    }

    fn cuMemHostUnregister(driver, address: u64) {
        driver.remove_range(address, |kind| kind == Kind::Pinned)?;
    }

    fn cuMemHostGetDevicePointer_v2(driver, on_device: &mut u64, address: u64, _flags: u32) {
        *on_device = driver.range_at(address).map(|_| address).ok_or(INVALID_VALUE)?;
    }

    // Counts what this process keeps from being freed, whoever allocated it.
    fn cuMemGetInfo_v2(driver, free: &mut usize, total: &mut usize) {
        let held: usize = driver.ranges.values().filter(|it| it.memory.is_some()).map(|it| it.length).sum();
        (*free, *total) = (CAPACITY - held, CAPACITY);
    }

    fn cuPointerGetAttributes(driver, count: u32, names: *const u32, places: *const *mut u8, address: u64) {
        let found = driver.range_at(address);
        for at in 0..count as usize {
            // SAFETY: the caller gives `count` of each.
            let (name, place) = unsafe { (*names.add(at), *places.add(at)) };
            let (value, width) = found.map_or(Ok((0, 4)), |found| attribute(driver, name, found))?;
            // SAFETY: the caller's place is as wide as the attribute, and none is narrower than 4 bytes.
            unsafe { place.copy_from(value.to_le_bytes().as_ptr(), width) };
        }
    }
}

/// A `CUpointer_attribute`'s value and width.
fn attribute(driver: &Driver, name: u32, (base, range): (u64, &Range)) -> Result<(u64, usize)> {
    let reservation = || driver.reservations.range(..=base).next_back().unwrap();
    Ok(match name {
        1 => (range.context, 8),
        2 => (if range.kind == Kind::Pinned { 1 } else { 2 }, 4),
        6 => (range.sync_memops.into(), 4),
        7 => (range.id, 8),
        8 => ((range.kind == Kind::Managed).into(), 4),
        9 => (range.ordinal.unwrap_or(0).into(), 4),
        10 => ((range.kind == Kind::Plain).into(), 4),
        11 if range.kind == Kind::Virtual => (*reservation().0, 8),
        12 if range.kind == Kind::Virtual => (*reservation().1 as u64, 8),
        11 | 19 => (base, 8),
        12 | 18 => (range.length as u64, 8),
        14 => (range.memory.as_ref().map_or(0, |memory| memory.handle_types).into(), 8),
        17 => (if let Kind::Pooled(pool) | Kind::Imported(pool, _) = range.kind { pool } else { 0 }, 8),
        _ => return Err(INVALID_VALUE),
    })
}
