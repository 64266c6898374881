//! The driver's functions, looked up in `libcuda.so.1` alone.
//!
//! `cudarc` gives only the types. Its loader prefers `libcuda.so`, which may be the toolkit's stub.

#![allow(non_snake_case, reason = "the functions have the driver's names")]

use std::ffi::{CStr, c_char, c_void};
use std::mem;
use std::sync::OnceLock;

use cudarc::driver::sys::*;
use laneway_plugin_api::{Code, Result};

/// A `CUresult`, which a newer driver may extend.
pub(crate) type Status = u32;

pub(crate) const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
pub(crate) const NOT_READY: Status = CUresult::CUDA_ERROR_NOT_READY as Status;
/// Also the answer of a function that the driver lacks.
pub(crate) const NOT_SUPPORTED: Status = CUresult::CUDA_ERROR_NOT_SUPPORTED as Status;

/// The functions that CUDA 12.0 lacks.
const OPTIONAL: [&str; 2] = ["cuCtxRecordEvent", "cuCtxSetFlags"];

static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();

/// Loads the library, once for the process, without initialising it.
pub(crate) fn load() -> Result<()> {
    let open = || {
        // SAFETY: loading NVIDIA's library runs nothing that affects the process. It is never unloaded.
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
        if library.is_null() {
            return Err(Code::Unsupported.because("it has no device here: libcuda.so.1 cannot be loaded"));
        }
        // SAFETY: the library has just been opened.
        unsafe { Functions::find(library) }
    };
    FUNCTIONS.get_or_init(open).as_ref().map(drop).map_err(Clone::clone)
}

/// Whether the driver can change the flags of a context.
pub(crate) fn can_set_flags() -> bool {
    matches!(FUNCTIONS.get(), Some(Ok(Functions { cuCtxSetFlags: Some(_), .. })))
}

/// Null for an optional function that is missing.
///
/// # Safety
/// `library` is open.
unsafe fn look_up(library: *mut c_void, name_and_zero: &str) -> Result<*mut c_void> {
    let symbol = CStr::from_bytes_until_nul(name_and_zero.as_bytes()).unwrap_or_default();
    // SAFETY: the caller vouches for the library.
    let (function, name) = (unsafe { libc::dlsym(library, symbol.as_ptr()) }, symbol.to_string_lossy());
    if function.is_null() && !OPTIONAL.contains(&&*name) {
        return Err(Code::Unsupported.because(format!("the CUDA driver lacks {name}; update it to 12.0 or later")));
    }
    Ok(function)
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is the driver, and open.
            #[allow(clippy::missing_transmute_annotations, reason = "each field has the type")]
            unsafe fn find(library: *mut c_void) -> Result<Functions> {
                // SAFETY: each symbol is null, or a function of the signature that `cuda.h` gives it.
                unsafe {
                    Ok(Functions { $($name: mem::transmute(look_up(library, concat!(stringify!($name), "\0"))?),)* })
                }
            }
        }

        $(
            /// # Safety
            /// As for the driver's function of this name.
            #[allow(clippy::too_many_arguments, reason = "they are the driver's")]
            #[inline]
            pub(crate) unsafe fn $name($($argument: $type),*) -> Status {
                match FUNCTIONS.get() {
                    // SAFETY: the caller vouches for the arguments.
                    Some(Ok(Functions { $name: Some(function), .. })) => unsafe { function($($argument),*) },
                    _ => NOT_SUPPORTED,
                }
            }
        )*
    };
}

functions! {
    cuCtxEnablePeerAccess(peer: CUcontext, flags: u32);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetFlags(flags: *mut u32);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuCtxSetFlags(flags: u32);
    cuCtxSynchronize();
    cuDeviceCanAccessPeer(can: *mut i32, device: CUdevice, peer: CUdevice);
    cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGetP2PAttribute(value: *mut i32, name: CUdevice_P2PAttribute, from: CUdevice, to: CUdevice);
    cuDeviceGetPCIBusId(address: *mut std::ffi::c_char, room: i32, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut u32, is_active: *mut i32);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: u32);
    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventDestroy_v2(event: CUevent);
    cuEventQuery(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuGetErrorName(status: Status, name: *mut *const c_char);
    cuInit(flags: u32);
    cuIpcCloseMemHandle(address: u64);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: CUipcMemHandle, flags: u32);
    cuLaunchKernel(
        function: CUfunction, columns: u32, rows: u32, layers: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    );
    cuLinkAddData_v2(
        link: CUlinkState, kind: CUjitInputType, data: *const c_void, length: usize, name: *const c_char, count: u32,
        options: *mut CUjit_option, values: *mut *mut c_void,
    );
    cuLinkComplete(link: CUlinkState, image: *mut *mut c_void, length: *mut usize);
    cuLinkCreate_v2(count: u32, options: *mut CUjit_option, values: *mut *mut c_void, link: *mut CUlinkState);
    cuLinkDestroy(link: CUlinkState);
    cuMemAddressFree(address: u64, length: usize);
    cuMemAddressReserve(address: *mut u64, length: usize, alignment: usize, hint: u64, flags: u64);
    cuMemAlloc_v2(address: *mut u64, length: usize);
    cuMemExportToShareableHandle(handle: *mut c_void, memory: u64, kind: CUmemAllocationHandleType, flags: u64);
    cuMemFree_v2(address: u64);
    cuMemGetHandleForAddressRange(
        handle: *mut c_void, address: u64, length: usize, kind: CUmemRangeHandleType, flags: u64,
    );
    cuMemHostGetDevicePointer_v2(on_device: *mut u64, address: *mut c_void, flags: u32);
    cuMemHostRegister_v2(address: *mut c_void, length: usize, flags: u32);
    cuMemHostUnregister(address: *mut c_void);
    cuMemImportFromShareableHandle(memory: *mut u64, handle: *mut c_void, kind: CUmemAllocationHandleType);
    cuMemMap(address: u64, length: usize, offset: usize, memory: u64, flags: u64);
    cuMemPoolDestroy(pool: CUmemoryPool);
    cuMemPoolExportPointer(data: *mut CUmemPoolPtrExportData, address: u64);
    cuMemPoolExportToShareableHandle(
        handle: *mut c_void, pool: CUmemoryPool, kind: CUmemAllocationHandleType, flags: u64,
    );
    cuMemPoolImportFromShareableHandle(
        pool: *mut CUmemoryPool, handle: *mut c_void, kind: CUmemAllocationHandleType, flags: u64,
    );
    cuMemPoolImportPointer(address: *mut u64, pool: CUmemoryPool, data: *mut CUmemPoolPtrExportData);
    cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize);
    cuMemRelease(memory: u64);
    cuMemRetainAllocationHandle(memory: *mut u64, address: *mut c_void);
    cuMemSetAccess(address: u64, length: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(address: u64, length: usize);
    cuMemcpyAsync(destination: u64, source: u64, length: usize, stream: CUstream);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleGetGlobal_v2(address: *mut u64, length: *mut usize, module: CUmodule, name: *const c_char);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuPointerGetAttributes(count: u32, names: *mut CUpointer_attribute, places: *mut *mut c_void, address: u64);
    cuPointerSetAttribute(value: *const c_void, name: CUpointer_attribute, address: u64);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cuStreamWaitValue32_v2(stream: CUstream, address: u64, value: u32, flags: u32);
    cuStreamWriteValue32_v2(stream: CUstream, address: u64, value: u32, flags: u32);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
}
