//! `ucs_log_dispatch(file, line, function, level, component, format, ...)`, which Rust cannot define.
//!
//! Its entry saves the registers that carry arguments, as a C compiler's would. A `va_list` is then made of those.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr;

use super::{Record, dispatch};
use crate::abi::{Opaque, Text};

/// The registers, as the entry stores them. A narrow argument lies in the low bytes of its own.
#[repr(C)]
struct Saved {
    file: Text,
    line: c_uint,
    function: Text,
    level: c_uint,
    component: Opaque,
    format: *const c_char,
    #[cfg(target_arch = "aarch64")]
    integers: [u64; 2],
    vectors: [[u8; 16]; 8],
}

#[cfg(target_arch = "x86_64")]
#[repr(C)]
struct VaList {
    next_integer: c_uint,
    next_vector: c_uint,
    stack: Opaque,
    saved: *const Saved,
}

#[cfg(target_arch = "x86_64")]
impl VaList {
    fn new(saved: &Saved, stack: Opaque) -> VaList {
        // The named arguments fill all six integer registers.
        VaList { next_integer: 48, next_vector: 48, stack, saved }
    }
}

// SAFETY: it keeps the calling convention: the stack is aligned for the call and then restored, and no other register
// that a callee must keep is touched.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 184",
        ".cfi_def_cfa_offset 192",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
        "movups [rsp + 48], xmm0; movups [rsp + 64], xmm1; movups [rsp + 80], xmm2; movups [rsp + 96], xmm3",
        "movups [rsp + 112], xmm4; movups [rsp + 128], xmm5; movups [rsp + 144], xmm6; movups [rsp + 160], xmm7",
        "mov rdi, rsp",
        "lea rsi, [rsp + 192]",
        "call {}",
        "add rsp, 184",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
        sym format_and_dispatch,
    )
}

#[cfg(target_arch = "aarch64")]
#[repr(C)]
struct VaList {
    stack: Opaque,
    integers_end: *const u64,
    vectors_end: *const [u8; 16],
    next_integer: c_int,
    next_vector: c_int,
}

#[cfg(target_arch = "aarch64")]
impl VaList {
    fn new(saved: &Saved, stack: Opaque) -> VaList {
        let (integers_end, vectors_end) = (saved.integers.as_ptr_range().end, saved.vectors.as_ptr_range().end);
        VaList { stack, integers_end, vectors_end, next_integer: -16, next_vector: -128 }
    }
}

// SAFETY: it keeps the calling convention: the stack stays aligned, and is restored with the frame and link
// registers.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -208]!",
        ".cfi_def_cfa_offset 208; .cfi_offset x29, -208; .cfi_offset x30, -200",
        "mov x29, sp",
        "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
        "stp q0, q1, [sp, 80]; stp q2, q3, [sp, 112]; stp q4, q5, [sp, 144]; stp q6, q7, [sp, 176]",
        "add x0, sp, 16",
        "add x1, sp, 208",
        "bl {}",
        "ldp x29, x30, [sp], 208",
        ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
        "ret",
        ".cfi_endproc",
        sym format_and_dispatch,
    )
}

unsafe extern "C" {
    /// Both architectures pass a `va_list` by its address.
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, arguments: *mut VaList) -> c_int;
}

/// `stack` is where the arguments begin that no register holds.
extern "C" fn format_and_dispatch(saved: &Saved, stack: Opaque) {
    let (&Saved { file, line, function, level, component, format, .. }, mut text) = (saved, ptr::null_mut());
    // SAFETY: the client's arguments are those that its format names. After success, the text is this caller's to free.
    unsafe {
        if !format.is_null() && vasprintf(&mut text, format, &mut VaList::new(saved, stack)) >= 0 {
            dispatch(Record { file, line, function, level, component }, CStr::from_ptr(text));
            libc::free(text.cast());
        }
    }
}
