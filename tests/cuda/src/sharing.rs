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

#[repr(C)]
struct IpcHandle {
    process: u64,
    descriptor: u64,
    inode: u64,
    address: u64,
    unused: [u64; 4],
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
}

fn open(process: u64, descriptor: u64) -> Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}")).or(Err(INVALID_HANDLE))
}

fn inode(file: &File) -> u64 {
    file.metadata().unwrap().ino()
}

impl Driver {
    fn check_access(&self, ordinal: u32, memory: &Physical) -> Result {
        require(self.machine.as_ref().unwrap().has_access(self.gpu(ordinal)?, memory.gpu), PEER_ACCESS_UNSUPPORTED)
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
    fn cuIpcGetMemHandle(driver, handle: *mut IpcHandle, address: u64) {
        driver.current()?;
        let file = &driver.memory_at(address, Kind::Plain)?.file;
        let (process, descriptor) = (process::id().into(), file.as_raw_fd() as u64);
        let made = IpcHandle { process, descriptor, inode: inode(file), address, unused: [0; 4] };
        // SAFETY: the caller gives room for a handle, which is only bytes to it.
        unsafe { handle.write_unaligned(made) };
    }

    fn cuIpcOpenMemHandle_v2(driver, address: &mut u64, handle: IpcHandle, _flags: u32) {
        let ((_, ordinal), kind) = (driver.current()?, Kind::Opened(handle.process, handle.address));
        require(handle.process != process::id().into(), INVALID_CONTEXT)?;
        let file = open(handle.process, handle.descriptor)?;
        require(inode(&file) == handle.inode, INVALID_HANDLE)?;
        let mut at_same_address = driver.ranges.values().filter(|it| it.kind == kind).flat_map(|it| &it.memory);
        require(at_same_address.all(|memory| inode(&memory.file) == handle.inode), ALREADY_MAPPED)?;
        let memory = Physical::open(file, false);
        driver.check_access(ordinal, &memory)?;
        *address = driver.add_range(reserve(memory.length), memory.length, kind, Some((ordinal, memory)));
    }

    fn cuIpcCloseMemHandle(driver, address: u64) {
        driver.current()?;
        unmap(address, driver.remove_range(address, |kind| matches!(kind, Kind::Opened(..)))?);
    }

    // The descriptor is the memory's own file, so an imitated adapter can map it.
    fn cuMemGetHandleForAddressRange(
        driver, descriptor: &mut i32, address: u64, length: usize, _type: u32, _flags: u64,
    ) {
        driver.current()?;
        let memory = driver.memory_at(address, Kind::Plain).or_else(|_| driver.memory_at(address, Kind::Virtual))?;
        require(length == memory.length.next_multiple_of(4096), INVALID_VALUE)?;
        *descriptor = memory.file.try_clone().unwrap().into_raw_fd();
    }

    fn cuMemCreate(driver, handle: &mut u64, length: usize, properties: &Properties, _flags: u64) {
        *handle = driver.hold(Physical::new(driver.gpu(properties.location[1])?, length, properties.handle_types == 1));
    }

    fn cuMemRetainAllocationHandle(driver, handle: &mut u64, address: u64) {
        *handle = driver.hold(driver.memory_at(address, Kind::Virtual)?);
    }

    fn cuMemRelease(driver, handle: u64) {
        driver.physical.remove(&handle).ok_or(INVALID_VALUE)?;
    }

    fn cuMemExportToShareableHandle(driver, descriptor: &mut i32, handle: u64, _type: u32, _flags: u64) {
        let memory = driver.physical.get(&handle).filter(|memory| memory.has_descriptor).ok_or(INVALID_VALUE)?;
        *descriptor = memory.file.try_clone().unwrap().into_raw_fd();
    }

    fn cuMemImportFromShareableHandle(driver, handle: &mut u64, descriptor: u64, _type: u32) {
        *handle = driver.hold(Physical::open(open(process::id().into(), descriptor)?, true));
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
        driver.check_access(access[1], &*driver.memory_at(address, Kind::Virtual)?)?;
        driver.ranges.get_mut(&address).unwrap().ordinal = Some(access[1]);
    }

    fn cuMemUnmap(driver, address: u64, _length: usize) {
        driver.remove_range(address, |kind| kind == Kind::Virtual)?;
    }
}
