//! The CPU's copy.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use laneway_plugin_api::system::copy_crawls;

/// Up to this length, C libraries copy by a loop, and beyond it by the processor's string instruction.
const LOOPED: usize = 2048;

/// Copies bytes, the usual few of them without a call. The two may overlap, as they can when a region is put to itself.
///
/// # Safety
/// Both must be valid for `length` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for `length` bytes, and the two words lie within them.
    unsafe {
        if (8..=16).contains(&length) {
            let words = [0, length - 8].map(|at| (at, from.add(at).cast::<u64>().read_unaligned()));
            for (at, word) in words {
                to.add(at).cast::<u64>().write_unaligned(word);
            }
        } else if length <= LOOPED {
            move_opaquely(from, to, length);
        } else {
            copy_shared(from, to, length);
        }
    }
}

/// The C library's `memmove`, called so that the compiler cannot know it for a copy. To Rust it is then foreign code
/// that may move each byte atomically, and a race with it tears the bytes but is not undefined.
#[inline(always)]
unsafe fn move_opaquely(from: *const u8, to: *mut u8, length: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: a static is always readable, and the caller vouches for `length` bytes.
    unsafe { ptr::read_volatile(&MEMMOVE)(to.cast(), from.cast(), length) };
}

/// A put to `shared` memory or a get from it: [`copy_shared`], with no call for one aligned word.
///
/// # Safety
/// Both must be valid for `length` bytes.
#[inline(always)]
pub(crate) unsafe fn copy_mapped<const IS_PUT: bool>(local: *mut u8, shared: *mut u8, length: usize) {
    // SAFETY: the caller vouches for `length` bytes, and the word is aligned.
    unsafe {
        match (length == 8 && shared.addr().is_multiple_of(8), IS_PUT) {
            (true, true) => AtomicU64::from_ptr(shared.cast()).store(local.cast::<u64>().read_unaligned(), Relaxed),
            (true, false) => local.cast::<u64>().write_unaligned((*shared.cast::<AtomicU64>()).load(Relaxed)),
            (false, true) => copy_shared(local, shared, length),
            (false, false) => copy_shared(shared, local, length),
        }
    }
}

/// Copies bytes that another thread or a peer may be changing meanwhile, as a region's can be.
///
/// It goes in short pieces where one long copy [would crawl](copy_crawls), as a block from `malloc` does against a region.
///
/// # Safety
/// Both must be valid for `length` bytes.
#[inline(never)]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, length: usize) {
    let ahead = to.addr().wrapping_sub(from.addr());
    // SAFETY: the caller vouches for `length` bytes. Pieces go in order only if none overwrites a later one's source.
    unsafe {
        if length <= LOOPED || !copy_crawls(from, to) || ahead < length {
            return move_opaquely(from, to, length);
        }
        for at in (0..length).step_by(LOOPED) {
            move_opaquely(from.add(at), to.add(at), LOOPED.min(length - at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_moves_what_memmove_does_at_any_distance_and_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(1 << 15).collect();
        for _ in 0..1000 {
            let [from, to] = [(); 2].map(|()| random.usize(..4) * 4096 + random.usize(..40));
            let length = random.usize(..12_000) >> random.u32(..11);
            let (mut ours, mut right) = (bytes.clone(), bytes.clone());
            let base = ours.as_mut_ptr();
            // SAFETY: both ranges lie within the vector.
            unsafe { copy(base.add(from), base.add(to), length) };
            right.copy_within(from..from + length, to);
            assert!(ours == right, "{length} bytes from {from} to {to}");
        }
    }
}
