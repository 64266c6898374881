//! Compiling the kernels with hipRTC. AMD's GPUs run only code that was made for their own architecture.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::{mem, ptr};

use laneway_gpu::{Library, Module, Symbols};
use laneway_plugin_api::{Code, Result};

use crate::api::{self, Compiler};

/// The compiler of the runtime's own release. Its file lies beside the runtime's, and is named alike.
fn find() -> Result<Compiler> {
    let beside = |runtime: Library| {
        // SAFETY: zeros are a valid structure, which the loader fills with a loaded library's name.
        let file = unsafe {
            let mut about: libc::Dl_info = mem::zeroed();
            (libc::dladdr(runtime.symbol("hipSetDevice")?.as_ptr(), &mut about) != 0)
                .then(|| CStr::from_ptr(about.dli_fname))?
        };
        let file = Path::new(OsStr::from_bytes(file.to_bytes()));
        let name = file.file_name()?.to_str()?.replace("amdhip64", "hiprtc");
        let name = CString::new(file.with_file_name(name).into_os_string().into_vec()).ok()?;
        // SAFETY: loading the compiler initialises nothing.
        unsafe { Library::load(&[&name]) }
    };
    let missing = || Code::Unsupported.because("no libhiprtc can be loaded from beside libamdhip64; install it");
    let symbols = Symbols { name: Some, explain: |_| c"an error of hipRTC".as_ptr(), ..api::COMMON };
    // SAFETY: the table has the signatures of `hiprtc.h`.
    unsafe { Compiler::find(api::library().and_then(beside).ok_or_else(missing)?, &symbols) }
}

/// Makes a code object for an architecture, such as `gfx942:sramecc+:xnack-`. It fails unless HIP has been bound.
///
/// # Safety
/// That release knows the architecture. Its compiler crashes on any other.
pub unsafe fn compile(module: Module, architecture: &str) -> Result<Vec<u8>> {
    let (compiler, mut program, mut length) = (find()?, ptr::null_mut(), 0);
    let options = [&format!("--offload-arch={architecture}\0"), "-O3\0", "-std=c++17\0"];
    let (source, options) = (module.source().as_ptr().cast(), options.map(|option| option.as_ptr().cast()));
    // SAFETY: the texts end with zeros, each result is given the room that it asks for, and the program is live until
    // the last call.
    unsafe {
        compiler
            .hiprtcCreateProgram(&mut program, source, c"laneway.cu".as_ptr(), 0, ptr::null(), ptr::null())
            .check()?;
        let code = match compiler.hiprtcCompileProgram(program, options.len() as i32, options.as_ptr()).check() {
            Ok(()) => compiler.hiprtcGetCodeSize(program, &mut length).check().and_then(|()| {
                let mut code = vec![0; length];
                compiler.hiprtcGetCode(program, code.as_mut_ptr()).check().map(|()| code)
            }),
            Err(cause) => {
                compiler.hiprtcGetProgramLogSize(program, &mut length);
                let mut log = vec![0; length + 1];
                compiler.hiprtcGetProgramLog(program, log.as_mut_ptr());
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                let first = log.lines().find(|line| line.contains("error")).unwrap_or_default();
                Err(Code::Failed.because(format!("{} for {architecture}: {first}", cause.text())))
            }
        };
        compiler.hiprtcDestroyProgram(&mut program);
        code
    }
}
