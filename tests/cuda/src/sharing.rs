//! IPC handles, and virtual memory.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::process;
use std::sync::Arc;

use crate::memory::{Kind, Physical, reserve, unmap};
use crate::state::{
    ALREADY_MAPPED, Driver, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, PEER_ACCESS_UNSUPPORTED, Result, require,
};

const BY_DESCRIPTOR: u32 = 1;
const BY_FABRIC: u32 = 8;

/// An IPC handle, a fabric handle, or what names a pool's allocation: where to find a file.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Opaque {
    process: u64,
    descriptor: u64,
    inode: u64,
    /// The memory's address in that process.
    pub address: u64,
    /// HIP's alone.
    pub offset: u64,
    unused: [u64; 3],
}

impl Opaque {
    pub fn of(file: &File, address: u64) -> Opaque {
        let (process, descriptor) = (process::id().into(), file.as_raw_fd() as u64);
        Opaque { process, descriptor, inode: file.metadata().unwrap().ino(), address, offset: 0, unused: [0; 3] }
    }

    pub fn open(&self) -> Result<File> {
        let file = open(self.process, self.descriptor)?;
        require(file.metadata().unwrap().ino() == self.inode, INVALID_HANDLE).map(|()| file)
    }
}

/// The start of `CUmemAllocationProp`, and of `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    pub handle_types: u32,
    pub location: [u32; 2],
}

fn open(process: u64, descriptor: u64) -> Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}")).or(Err(INVALID_HANDLE))
}

/// # Safety
/// `to` has room for a handle of that kind.
pub unsafe fn export(file: &File, allowed: u32, to: *mut u8, kind: u32) -> Result {
    // SAFETY: the caller vouches for the room.
    unsafe {
        match kind & allowed {
            BY_DESCRIPTOR => to.cast::<i32>().write(file.try_clone().or(Err(INVALID_VALUE))?.into_raw_fd()),
            BY_FABRIC => to.cast::<Opaque>().write_unaligned(Opaque::of(file, 0)),
            _ => return Err(INVALID_VALUE),
        }
    }
    Ok(())
}

/// # Safety
/// `handle` is a descriptor, or points at a fabric handle, as its kind says.
pub unsafe fn import(handle: *const Opaque, kind: u32) -> Result<File> {
    match kind {
        BY_DESCRIPTOR => open(process::id().into(), handle.addr() as u64),
        // SAFETY: the caller vouches for it.
        BY_FABRIC => unsafe { handle.read_unaligned() }.open(),
        _ => Err(INVALID_VALUE),
    }
}

impl Driver {
    pub fn check_access(&self, ordinal: u32, gpu: u8) -> Result {
        require(self.machine().has_access(self.gpu(ordinal)?, gpu), PEER_ACCESS_UNSUPPORTED)
    }

    fn memory_at(&self, address: u64, kind: Kind) -> Result<Arc<Physical>> {
        let range = self.ranges.get(&address).filter(|range| range.kind == kind);
        range.and_then(|range| range.memory.clone()).ok_or(INVALID_VALUE)
    }

    fn hold(&mut self, memory: Arc<Physical>) -> u64 {
        let handle = self.new_handle();
        self.physical.insert(handle, memory);
        handle
    }
}

functions! {
    fn cuIpcGetMemHandle(driver, handle: *mut Opaque, address: u64) {
        driver.current()?;
        let made = Opaque::of(driver.memory_at(address, Kind::Plain)?.file()?, address);
        // SAFETY: the caller gives room for a handle, which is only bytes to it.
        unsafe { handle.write_unaligned(made) };
    }

    // A context counts its openings of one handle.
    fn cuIpcOpenMemHandle_v2(driver, address: &mut u64, handle: Opaque, _flags: u32) {
        let ((_, ordinal), kind) = (driver.current()?, Kind::Opened(handle.process, handle.address));
        require(handle.process != process::id().into(), INVALID_CONTEXT)?;
        let memory = Physical::open(&handle.open()?);
        driver.check_access(ordinal, memory.gpu)?;
        let opened = driver.ranges.iter_mut().find(|(_, it)| it.kind == kind && it.ordinal == Some(ordinal));
        *address = match opened {
            Some((&base, range)) => {
                require(range.memory.as_ref().unwrap().inode == memory.inode, ALREADY_MAPPED)?;
                range.opens += 1;
                base
            }
            None => driver.add_range(reserve(memory.length), memory.length, kind, Some((ordinal, Arc::new(memory)))),
        };
    }

    fn cuIpcCloseMemHandle(driver, address: u64) {
        driver.finish(&driver.end_of_context(driver.current()?.0))?;
        match driver.ranges.get_mut(&address).filter(|range| range.opens > 1) {
            Some(range) => range.opens -= 1,
            None => unmap(address, driver.remove_range(address, |kind| matches!(kind, Kind::Opened(..)))?),
        }
    }

    // The descriptor is the memory's own file, so an imitated adapter can map it.
    fn cuMemGetHandleForAddressRange(
        driver, descriptor: &mut i32, address: u64, length: usize, _type: u32, _flags: u64,
    ) {
        driver.current()?;
        let memory = driver.memory_at(address, Kind::Plain).or_else(|_| driver.memory_at(address, Kind::Virtual))?;
        require(length == memory.length.next_multiple_of(4096), INVALID_VALUE)?;
        *descriptor = memory.file()?.try_clone().unwrap().into_raw_fd();
    }

    fn cuMemCreate(driver, handle: &mut u64, length: usize, properties: &Properties, _flags: u64) {
        *handle = driver.hold(Physical::new(driver.gpu(properties.location[1])?, length, properties.handle_types));
    }

    fn cuMemRetainAllocationHandle(driver, handle: &mut u64, address: u64) {
        *handle = driver.hold(driver.memory_at(address, Kind::Virtual)?);
    }

    fn cuMemRelease(driver, handle: u64) {
        driver.physical.remove(&handle).ok_or(INVALID_VALUE)?;
    }

    fn cuMemExportToShareableHandle(driver, to: *mut u8, handle: u64, kind: u32, _flags: u64) {
        let memory = driver.physical.get(&handle).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller gives room for that kind.
        unsafe { export(memory.file()?, memory.handle_types, to, kind) }?;
    }

    fn cuMemImportFromShareableHandle(driver, handle: &mut u64, from: *const Opaque, kind: u32) {
        // SAFETY: the caller gives a handle of that kind.
        *handle = driver.hold(Arc::new(Physical::open(&unsafe { import(from, kind) }?)));
    }

    fn cuMemAddressReserve(driver, address: &mut u64, length: usize, _alignment: usize, _hint: u64, _flags: u64) {
        *address = reserve(length);
        driver.reservations.insert(*address, length);
    }

    fn cuMemAddressFree(driver, address: u64, length: usize) {
        require(driver.reservations.remove(&address) == Some(length), INVALID_VALUE)?;
        unmap(address, length);
    }

    fn cuMemMap(driver, address: u64, length: usize, offset: usize, handle: u64, _flags: u64) {
        let memory = driver.physical.get(&handle).filter(|it| offset == 0 && it.length == length).cloned();
        // No GPU reaches it until it is given access.
        driver.add_range(address, length, Kind::Virtual, Some((u32::MAX, memory.ok_or(INVALID_VALUE)?)));
    }

    fn cuMemSetAccess(driver, address: u64, _length: usize, access: &[u32; 3], _count: usize) {
        driver.check_access(access[1], driver.memory_at(address, Kind::Virtual)?.gpu)?;
        driver.ranges.get_mut(&address).unwrap().ordinal = Some(access[1]);
    }

    fn cuMemUnmap(driver, address: u64, length: usize) {
        let mut unmapped = 0;
        while unmapped < length {
            unmapped += driver.remove_range(address + unmapped as u64, |kind| kind == Kind::Virtual)?;
        }
    }
}
