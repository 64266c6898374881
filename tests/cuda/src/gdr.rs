//! A stand-in for `libgdrapi.so.2`, which is this same library under another name.
//!
//! A pin keeps its memory after that has been freed, so a stale mapping gives stale data. The CPU faults at a mapping:
//! only the library's own copies, which know how to fence, may use it.

use std::sync::Arc;

use crate::memory::{GPU_PAGE, Kind, Physical, reserve, unmap};
use crate::state::{Driver, Result, lock, require};

const EINVAL: u32 = libc::EINVAL as u32;

pub struct Pin {
    session: u64,
    memory: Arc<Physical>,
    offset: usize,
    length: usize,
    mapping: Option<u64>,
}

impl Driver {
    fn pin(&mut self, session: u64, handle: u64) -> Result<&mut Pin> {
        self.pins.get_mut(&handle).filter(|pin| pin.session == session).ok_or(EINVAL)
    }

    /// Where the bytes at an address of a mapping really are.
    fn behind(&self, handle: u64, address: u64, length: usize) -> Result<*mut u8> {
        let pin = self.pins.get(&handle).ok_or(EINVAL)?;
        let offset = pin.mapping.and_then(|mapping| address.checked_sub(mapping)).ok_or(EINVAL)? as usize;
        require(offset + length <= pin.length && pin.offset + offset + length <= pin.memory.length, EINVAL)?;
        Ok((pin.memory.shadow as usize + pin.offset + offset) as *mut u8)
    }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> u64 {
    let mut driver = lock();
    driver.admit("gdr_open").map_or(0, |()| driver.new_handle())
}

functions! {
    fn gdr_get_attribute(_, _session: u64, name: u32, value: &mut u32) {
        require(name == 3, EINVAL)?;
        *value = std::env::var_os("GDRCOPY_USE_DMABUF_MMAP").is_some().into();
    }

    fn gdr_close(driver, session: u64) {
        assert!(driver.pins.values().all(|pin| pin.session != session), "a session was closed before its pins");
    }

    fn gdr_pin_buffer(driver, session: u64, address: u64, length: usize, _token: u64, _space: u32, handle: &mut u64) {
        require(address.is_multiple_of(GPU_PAGE as u64) && length.is_multiple_of(GPU_PAGE), EINVAL)?;
        let (base, range) = driver.range_at(address).ok_or(EINVAL)?;
        require(matches!(range.kind, Kind::Plain | Kind::Virtual), EINVAL)?;
        require((address - base) as usize + length <= range.length.next_multiple_of(GPU_PAGE), EINVAL)?;
        // With no kernel module, GDRCopy pins through whatever context is current.
        assert_eq!(driver.current().ok().map(|it| it.1), range.ordinal, "memory was pinned in the wrong context");
        let (memory, offset) = (range.memory.clone().ok_or(EINVAL)?, (address - base) as usize);
        *handle = driver.new_handle();
        driver.pins.insert(*handle, Pin { session, memory, offset, length, mapping: None });
    }

    fn gdr_unpin_buffer(driver, session: u64, handle: u64) {
        assert!(driver.pin(session, handle)?.mapping.is_none(), "memory was unpinned before it was unmapped");
        driver.pins.remove(&handle);
    }

    fn gdr_map(driver, session: u64, handle: u64, mapping: &mut u64, length: usize) {
        let pin = driver.pin(session, handle)?;
        require(pin.mapping.is_none() && length == pin.length, EINVAL)?;
        *mapping = *pin.mapping.insert(reserve(length));
    }

    fn gdr_unmap(driver, session: u64, handle: u64, mapping: u64, length: usize) {
        driver.pin(session, handle)?.mapping.take_if(|known| *known == mapping).ok_or(EINVAL)?;
        unmap(mapping, length);
    }

    fn gdr_copy_to_mapping(driver, handle: u64, mapped: u64, host: *const u8, length: usize) {
        // SAFETY: the pin holds the one, and the caller vouches for the other.
        unsafe { driver.behind(handle, mapped, length)?.copy_from(host, length) };
    }

    fn gdr_copy_from_mapping(driver, handle: u64, host: *mut u8, mapped: u64, length: usize) {
        // SAFETY: as above.
        unsafe { host.copy_from(driver.behind(handle, mapped, length)?, length) };
    }
}
