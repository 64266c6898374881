//! What tests can ask beyond the driver's functions.

use std::ffi::{CStr, c_char};

use crate::state::lock;

/// How often a function has been called.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_calls(name: *const c_char) -> u64 {
    // SAFETY: the caller vouches for the string.
    lock().calls.get(&*unsafe { CStr::from_ptr(name) }.to_string_lossy()).copied().unwrap_or(0)
}

/// Makes the next `times` calls of a function fail.
///
/// Three names are not functions. `run` fails any work on a stream, and `run reduce` a reduction kernel; both kill the
/// context. `launch reduce` refuses that kernel's launch, which does not.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_fail(name: *const c_char, status: u32, times: u64) {
    // SAFETY: the caller vouches for the string.
    lock().failures.insert(unsafe { CStr::from_ptr(name) }.to_string_lossy().into(), (status, times));
}
