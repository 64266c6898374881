//! Moving cache lines, and a few bytes within one.

use std::ptr;

#[inline(always)]
pub(super) fn prefetch_to_write(line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub(super) fn prefetch_to_read(line: *const u8) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Copies with a few overlapping moves, in place of a call.
///
/// # Safety
/// `data` must be at most 48 bytes, and `to` must have room for it.
#[inline(always)]
pub(super) unsafe fn copy_short(data: &[u8], to: *mut u8) {
    let (from, length) = (data.as_ptr(), data.len());
    // SAFETY: each arm moves only bytes below `length`.
    let copy =
        |offset: usize, count: usize| unsafe { ptr::copy_nonoverlapping(from.add(offset), to.add(offset), count) };
    if length.wrapping_sub(8) <= 8 {
        copy(0, 8);
        copy(length - 8, 8);
    } else if length > 16 {
        copy(0, 16);
        copy(length / 2 - 8, 16);
        copy(length - 16, 16);
    } else if length >= 4 {
        copy(0, 4);
        copy(length - 4, 4);
    } else if length > 0 {
        copy(0, 1);
        copy(length / 2, 1);
        copy(length - 1, 1);
    }
}
