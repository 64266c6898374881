//! Stands in for a vendor's driver. Its addresses are not the CPU's: touching one is a fault, as on a real device.
//!
//! Programs call the four `toy_*` functions, as they would call `cudaMalloc` and its kin.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// No process can map memory here.
const FIRST_ADDRESS: u64 = 1 << 60;
const PAGE: u64 = 4096;

struct Memory {
    allocations: BTreeMap<u64, Vec<u8>>,
    /// Addresses are never used twice.
    next: u64,
}

fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: Mutex<Memory> = Mutex::new(Memory { allocations: BTreeMap::new(), next: FIRST_ADDRESS });
    MEMORY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a range of device memory, if one allocation holds it.
fn with_range(address: u64, length: usize, work: impl FnOnce(&mut [u8])) -> bool {
    let mut memory = memory();
    let allocation = memory.allocations.range_mut(..=address).next_back();
    allocation
        .and_then(|(base, bytes)| bytes.get_mut((address - base) as usize..)?.get_mut(..length))
        .map(work)
        .is_some()
}

/// The start and the length of the allocation that holds `address`.
pub fn find(address: u64) -> Option<(u64, usize)> {
    // Laneway asks about host buffers too, and they should not wait for the lock.
    if address < FIRST_ADDRESS {
        return None;
    }
    let (base, length) = memory().allocations.range(..=address).next_back().map(|(&base, it)| (base, it.len()))?;
    (address - base < length as u64).then_some((base, length))
}

/// Allocates device memory. Returns 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn toy_allocate(length: usize) -> u64 {
    let mut bytes = Vec::new();
    if bytes.try_reserve_exact(length).is_err() {
        return 0;
    }
    bytes.resize(length, 0);
    let mut memory = memory();
    let address = memory.next;
    memory.next += (length as u64 + 1).next_multiple_of(PAGE);
    memory.allocations.insert(address, bytes);
    address
}

/// Frees device memory.
#[unsafe(no_mangle)]
pub extern "C" fn toy_free(address: u64) {
    memory().allocations.remove(&address);
}

/// Copies to the device, and says whether the range exists.
///
/// # Safety
/// `from` must have `length` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn toy_write(to: u64, from: *const u8, length: usize) -> bool {
    // SAFETY: the range has `length` bytes, and the caller vouches for `from`.
    with_range(to, length, |range| unsafe { from.copy_to(range.as_mut_ptr(), length) })
}

/// Copies from the device, and says whether the range exists.
///
/// # Safety
/// `to` must have `length` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn toy_read(to: *mut u8, from: u64, length: usize) -> bool {
    // SAFETY: the range has `length` bytes, and the caller vouches for `to`.
    with_range(from, length, |range| unsafe { to.copy_from(range.as_ptr(), length) })
}
