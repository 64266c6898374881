//! Copying a few bytes with no call.

use std::ptr;

/// The most bytes that [`copy_short`] takes.
pub(crate) const SHORT: usize = 32;

/// Copies the first and the last `T`, which may overlap each other.
///
/// # Safety
/// As for [`copy_short`], and `length` is at least the size of a `T`.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, length: usize) {
    let last = length - size_of::<T>();
    // SAFETY: both ends lie within `length` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, to, size_of::<T>());
        ptr::copy_nonoverlapping(from.add(last), to.add(last), size_of::<T>());
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `length` is at most [`SHORT`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: each arm's ends cover its lengths, and go no further.
    unsafe {
        match length {
            8..=16 => copy_ends::<u64>(from, to, length),
            17.. => copy_ends::<u128>(from, to, length),
            4.. => copy_ends::<u32>(from, to, length),
            2.. => copy_ends::<u16>(from, to, length),
            1 => *to = *from,
            0 => {}
        }
    }
}
