//! Loading the driver, and turning its statuses into errors.

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use laneway_plugin_api::{Code, Error, Result};

/// Every function that this crate calls. `cudarc` panics at a missing one, so they are looked up first.
const FUNCTIONS: &str = "\
    cuCtxGetCurrent cuCtxGetDevice cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDeviceGet cuDeviceGetUuid_v2 \
    cuDevicePrimaryCtxRetain cuEventCreate cuEventDestroy_v2 cuEventQuery cuEventRecord cuGetErrorName cuInit \
    cuIpcCloseMemHandle cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuLaunchKernel cuMemAddressFree cuMemAddressReserve \
    cuMemAlloc_v2 cuMemExportToShareableHandle cuMemFree_v2 cuMemGetHandleForAddressRange \
    cuMemHostGetDevicePointer_v2 cuMemHostRegister_v2 cuMemHostUnregister cuMemImportFromShareableHandle cuMemMap \
    cuMemRelease cuMemRetainAllocationHandle cuMemSetAccess cuMemUnmap cuMemcpyAsync cuModuleGetFunction \
    cuModuleLoadData cuPointerGetAttributes cuPointerSetAttribute cuStreamCreateWithPriority cuStreamDestroy_v2 \
    cuStreamGetCtx cuStreamIsCapturing cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuStreamWriteValue32_v2 \
    cuThreadExchangeStreamCaptureMode";

/// Proof that the driver's library is loaded, and has every function that is needed.
#[derive(Clone, Copy, Debug)]
pub struct Driver(());

impl Driver {
    /// Loads the library, once for the process, without initialising it.
    pub fn load() -> Result<Driver> {
        static LOADED: OnceLock<Result<Driver>> = OnceLock::new();
        LOADED.get_or_init(open).clone()
    }
}

fn open() -> Result<Driver> {
    // Every driver has this name. Trying it alone spares a host with none the dozens of names that `cudarc` tries.
    // SAFETY: loading NVIDIA's library runs nothing that affects the process. It is never unloaded.
    if unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null() {
        return Err(Code::Unsupported.because("it has no device here: libcuda.so.1 cannot be loaded"));
    }
    // SAFETY: as above. That name is among those that `culib` tries, so it does not panic.
    let library = unsafe { sys::culib() };
    // SAFETY: the symbols are only looked up.
    let is_missing = |name: &&str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_err();
    match FUNCTIONS.split(' ').find(is_missing) {
        Some(name) => {
            Err(Code::Unsupported.because(format!("the CUDA driver lacks {name}; update it to 12.0 or later")))
        }
        None => Ok(Driver(())),
    }
}

/// Calls one of [`FUNCTIONS`], and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

/// Makes calls that have nothing to do with a graph that the program may be capturing. By default, a capture on any
/// thread makes queries, waits and allocations fail, and is itself spoilt by them.
pub(crate) fn beside_captures<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps the thread's mode with the variable's, or fails and changes nothing.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) } == CUresult::CUDA_SUCCESS;
    let is_relaxed = exchange();
    let outcome = work();
    if is_relaxed {
        exchange();
    }
    outcome
}

/// Reads the answer to a query: whether the work has finished.
pub(crate) fn is_finished(function: &str, status: CUresult) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(function, status).map(|()| true) }
}

#[cold]
fn failure(function: &str, status: CUresult) -> Error {
    let mut name = ptr::null();
    // SAFETY: the driver has just answered, so it is loaded. It gives a static string, or null.
    let name = unsafe {
        sys::cuGetErrorName(status, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    let between_gpus = [
        CUresult::CUDA_ERROR_INVALID_DEVICE,
        CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
        CUresult::CUDA_ERROR_TOO_MANY_PEERS,
    ];
    let code = match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Code::Exhausted,
        _ if between_gpus.contains(&status) => Code::RefusedClasses,
        _ => Code::Failed,
    };
    code.because(format!("{function} failed with {} ({})", name.to_string_lossy(), status as u32))
}
