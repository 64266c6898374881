//! Compiling, loading and launching. A code object is its source, and the kernels are the same imitations.

use std::ffi::{CStr, CString, c_char, c_void};
use std::slice;

use crate::kernels::*;
use crate::state::{lock, require};

const ARCHITECTURE: &CStr = c"gfx942:sramecc+:xnack-";
/// Where `hipDeviceProp_tR0600` has it, and the length of that.
const ARCHITECTURE_AT: usize = 1160;
const PROPERTIES: usize = 1472;
const COMPILATION_FAILED: u32 = 6;
const LOG: &CStr = c"a warning\nerror: the stand-in's\nanother line";

hip_aliases! {
    hipModuleGetFunction = cuModuleGetFunction(function: &mut u64, module: u64, name: *const c_char);
    hipModuleGetGlobal = cuModuleGetGlobal_v2(address: &mut u64, length: &mut usize, module: u64, name: u64);
    hipModuleLaunchKernel = cuLaunchKernel(
        function: u64, columns: u32, rows: u32, layers: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: u64, parameter: &*const c_void, extra: u64,
    );
}

hip_functions! {
    fn hipGetDevicePropertiesR0600(properties: &mut [u8; PROPERTIES], _device: u32) {
        properties.fill(0xff);
        properties[ARCHITECTURE_AT..][..=ARCHITECTURE.count_bytes()].copy_from_slice(ARCHITECTURE.to_bytes_with_nul());
    }

    // It waits for no kernel.
    fn hipModuleLoadData(module: &mut u64, code: *const c_char) {
        let mut driver = lock();
        driver.admit("cuModuleLoadData")?;
        *module = driver.load_module(CStr::from_ptr(code))?;
    }

    fn hiprtcCreateProgram(
        program: &mut *mut CString, source: *const c_char, _name: u64, _count: i32, _headers: u64, _names: u64,
    ) {
        *program = Box::into_raw(Box::new(CStr::from_ptr(source).into()));
    }

    fn hiprtcDestroyProgram(program: &mut *mut CString) {
        drop(Box::from_raw(*program));
    }

    // With no architecture, it would load whichever runtime is named `libamdhip64.so` to ask for one.
    fn hiprtcCompileProgram(_program: &CString, count: i32, options: *const *const c_char) {
        lock().admit("hiprtcCompileProgram")?;
        let wanted = [b"--offload-arch=", ARCHITECTURE.to_bytes()].concat();
        let mut options = slice::from_raw_parts(options, count as usize).iter();
        require(options.any(|&option| CStr::from_ptr(option).to_bytes() == wanted), COMPILATION_FAILED)?;
    }

    fn hiprtcGetCodeSize(program: &CString, length: &mut usize) {
        *length = program.count_bytes() + 1;
    }

    fn hiprtcGetCode(program: &CString, code: *mut c_char) {
        code.copy_from(program.as_ptr(), program.count_bytes() + 1);
    }

    fn hiprtcGetProgramLogSize(_program: &CString, length: &mut usize) {
        *length = LOG.count_bytes();
    }

    fn hiprtcGetProgramLog(_program: &CString, log: *mut c_char) {
        log.copy_from(LOG.as_ptr(), LOG.count_bytes());
    }
}
