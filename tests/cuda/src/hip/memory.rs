//! Allocations, pins, and what is known about each address.

use std::alloc::{Layout, alloc_zeroed};

use super::{DEVICE, finish_device, status};
use crate::memory::*;
use crate::sharing::*;
use crate::state::{INVALID_VALUE, NOT_FOUND, PEER_ACCESS_UNSUPPORTED, lock, require};
use crate::streams::cuMemcpyAsync;

const INVALID_DEVICE_POINTER: u32 = 17;
const ANY_DIRECTION: u32 = 4;
/// The id of the one object that stands for all that others have allocated through HSA.
const ARENA: u64 = 1;

/// A `hipPointer_attribute`'s value and width, unless HIP lacks it.
fn attribute(name: u32, range: Option<&Range>, is_in_arena: bool) -> Option<(u64, usize)> {
    let kind = range.map(|range| range.kind);
    Some(match name {
        2 if is_in_arena => (2, 4),
        2 => (kind.map_or(0, |it| if matches!(it, Kind::Pinned | Kind::Alias(_) | Kind::Managed) { 1 } else { 2 }), 4),
        7 => (range.map_or(if is_in_arena { ARENA } else { 0 }, |range| range.id), 4),
        8 => ((kind == Some(Kind::Managed)).into(), 1),
        9 => (range.map_or(-2_i64 as u64, |range| range.ordinal.unwrap_or(0).into()), 4),
        12 => (range.map_or(0, |range| range.length as u64), 4),
        _ => return None,
    })
}

fn is_in_arena(address: u64) -> bool {
    lock().arena.iter().any(|range| range.contains(&address))
}

hip_functions! {
    fn hipMalloc(address: &mut u64, length: usize) {
        status(cuMemAlloc_v2(address, length))?;
        lock().active.insert(DEVICE.get());
    }

    fn hipFree(address: u64) {
        finish_device().and_then(|()| status(cuMemFree_v2(address)))?;
    }

    fn hipMemcpyAsync(destination: u64, source: u64, length: usize, direction: u32, stream: u64) {
        require(direction == ANY_DIRECTION, INVALID_VALUE)?;
        status(cuMemcpyAsync(destination, source, length, stream))?;
    }

    // Kernels reach the memory only at another address.
    fn hipHostRegister(address: u64, length: usize, flags: u32) {
        status(cuMemHostRegister_v2(address, length, flags))?;
        let mut driver = lock();
        let alias = driver.add_range(reserve(length), length, Kind::Alias(address), None);
        driver.ranges.get_mut(&address).unwrap().alias = Some(alias);
    }

    fn hipHostGetDevicePointer(on_device: &mut u64, address: u64, _flags: u32) {
        let driver = lock();
        let (base, range) = driver.range_at(address).ok_or(INVALID_VALUE)?;
        *on_device = range.alias.unwrap_or(base) + (address - base);
    }

    fn hipHostUnregister(address: u64) {
        // The memory of a device that has faulted is released all the same.
        let _ = finish_device();
        let alias = lock().ranges.get(&address).and_then(|range| range.alias).ok_or(INVALID_VALUE)?;
        status(cuMemHostUnregister(address))?;
        unmap(alias, lock().remove_range(alias, |_| true)?);
    }

    // It succeeds for attributes that it lacks, such as those that tell how memory can be shared, and writes nothing.
    fn hipDrvPointerGetAttributes(count: u32, names: *const u32, places: *const *mut u8, address: u64) {
        require(address != 0, INVALID_VALUE)?;
        let (is_in_arena, mut driver) = (is_in_arena(address), lock());
        driver.admit("cuPointerGetAttributes")?;
        let range = driver.range_at(address).map(|(_, range)| range);
        for at in 0..count as usize {
            if let Some((value, width)) = attribute(*names.add(at), range, is_in_arena) {
                (*places.add(at)).copy_from(value.to_le_bytes().as_ptr(), width);
            }
        }
    }

    fn hipMemGetAddressRange(base: &mut u64, length: &mut usize, address: u64) {
        let arena = is_in_arena(address).then_some((0, usize::MAX));
        let found = lock().range_at(address).map(|(base, range)| (base, range.length));
        (*base, *length) = found.or(arena).ok_or(NOT_FOUND)?;
    }

    // A handle holds the address's offset in its allocation.
    fn hipIpcGetMemHandle(handle: *mut Opaque, address: u64) {
        let base = lock().range_at(address).ok_or(INVALID_VALUE)?.0;
        status(cuIpcGetMemHandle(handle, base))?;
        (&raw mut (*handle).offset).write_unaligned(address - base);
    }

    // No status tells that the GPUs lack peer access.
    fn hipIpcOpenMemHandle(address: &mut u64, handle: Opaque, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        let outcome = status(cuIpcOpenMemHandle_v2(address, handle, flags));
        outcome.map_err(|it| if it == PEER_ACCESS_UNSUPPORTED { INVALID_DEVICE_POINTER } else { it })?;
        *address += handle.offset;
    }

    fn hipIpcCloseMemHandle(address: u64) {
        status(cuIpcCloseMemHandle(address))?;
    }

    fn hsa_amd_portable_export_dmabuf(address: u64, length: usize, descriptor: &mut i32, offset: &mut u64) {
        *offset = 0;
        status(cuMemGetHandleForAddressRange(descriptor, address, length.next_multiple_of(4096), 1, 0))?;
    }

    // It gives memory of the host's, for good.
    fn hsa_amd_memory_pool_allocate(_pool: u64, length: usize, _flags: u32, address: &mut u64) {
        *address = alloc_zeroed(Layout::from_size_align(length.max(1), 4096).unwrap()) as u64;
        lock().arena.push(*address..*address + length as u64);
    }
}
