//! Whose GPUs the plugins of this process drive.
//!
//! On the HIP stand-in, a test's own calls still go by CUDA's names, to the same machine. Laneway finds no
//! `libcuda.so.1`.

use std::ffi::CStr;
use std::{env, mem};

use laneway::Class;

pub(crate) const KIND: &str = "LANEWAY_TEST_KIND";

pub fn is_amd() -> bool {
    env::var_os(KIND).is_some_and(|kind| kind == "rocm")
}

/// The name of their kind of memory.
pub fn kind() -> &'static str {
    if is_amd() { "rocm" } else { "cuda" }
}

/// Exportable memory on the first.
pub fn gpu() -> Class {
    Class::named(kind()).with(Class::EXPORTABLE)
}

/// A setting that names CUDA's plugins or memory, with the vendor's in their place.
pub fn named(setting: &str) -> String {
    setting.replace("cuda", kind())
}

/// Loads a library as a program that is linked to it would, and calls a function of up to five words.
///
/// # Safety
/// The function takes these arguments.
pub unsafe fn call(library: &CStr, function: &CStr, arguments: &[u64]) -> u32 {
    let word = |at: usize| arguments.get(at).copied().unwrap_or(0);
    // SAFETY: the caller vouches for the arguments, and words beyond those are only registers that are not read.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
        assert!(!library.is_null());
        let found: Option<extern "C" fn(u64, u64, u64, u64, u64) -> u32> =
            mem::transmute(libc::dlsym(library, function.as_ptr()));
        found.unwrap()(word(0), word(1), word(2), word(3), word(4))
    }
}

/// Calls HIP, which must succeed.
#[macro_export]
macro_rules! hip {
    ($function:ident($($argument:expr),*)) => {{
        let name = std::ffi::CString::new(stringify!($function)).unwrap();
        // SAFETY: tests pass live handles, memory that they own, and room for each result.
        let status = unsafe { $crate::vendor::call(c"libamdhip64.so.6", &name, &[$($argument as u64),*]) };
        assert_eq!(status, 0, "{name:?}");
    }};
}
