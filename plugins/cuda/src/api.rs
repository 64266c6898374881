//! The driver's functions, looked up in `libcuda.so.1` alone.
//!
//! `cudarc` gives only the types. Its loader prefers `libcuda.so`, which may be the toolkit's stub.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::*;
use laneway_gpu::api::Object;
use laneway_gpu::{Context, Library, Symbols};
use laneway_plugin_api::Result;

/// Those of the functions that all vendors have.
pub const COMMON: Symbols =
    Symbols { name, optional: &["cuCtxRecordEvent", "cuCtxSetFlags"], oldest: "CUDA 12.0", explain };

static OWN: OnceLock<Own> = OnceLock::new();

/// # Safety
/// The library is the driver.
pub unsafe fn bind(library: Library) -> Result<()> {
    // SAFETY: the table has the signatures of `cuda.h`.
    unsafe { Own::find(library, &Symbols { name: Some, ..COMMON }) }.map(|own| _ = OWN.set(own))
}

#[inline]
pub fn own() -> &'static Own {
    OWN.get().unwrap_or(&Own::ABSENT)
}

fn explain(status: u32) -> *const c_char {
    let mut name = ptr::null();
    // SAFETY: the call writes only the pointer.
    unsafe { own().cuGetErrorName(status, &mut name) };
    name
}

fn name(function: &str) -> Option<&'static str> {
    Some(match function {
        "allocate" => "cuMemAlloc_v2",
        "can_access_peer" => "cuDeviceCanAccessPeer",
        "capture_status" => "cuStreamIsCapturing",
        "close_handle" => "cuIpcCloseMemHandle",
        "context_state" => "cuDevicePrimaryCtxGetState",
        "count_devices" => "cuDeviceGetCount",
        "create_event" => "cuEventCreate",
        "create_stream" => "cuStreamCreateWithPriority",
        "current_device" => "cuCtxGetDevice",
        "destroy_event" => "cuEventDestroy_v2",
        "destroy_stream" => "cuStreamDestroy_v2",
        "device_address" => "cuMemHostGetDevicePointer_v2",
        "exchange_capture_mode" => "cuThreadExchangeStreamCaptureMode",
        "find_global" => "cuModuleGetGlobal_v2",
        "find_kernel" => "cuModuleGetFunction",
        "free" => "cuMemFree_v2",
        "launch" => "cuLaunchKernel",
        "load_module" => "cuModuleLoadData",
        "make_handle" => "cuIpcGetMemHandle",
        "open_handle" => "cuIpcOpenMemHandle_v2",
        "pci_address" => "cuDeviceGetPCIBusId",
        "pin" => "cuMemHostRegister_v2",
        "pointer_attributes" => "cuPointerGetAttributes",
        "query_event" => "cuEventQuery",
        "query_stream" => "cuStreamQuery",
        "record_event" => "cuEventRecord",
        "store_value" => "cuStreamWriteValue32_v2",
        "unpin" => "cuMemHostUnregister",
        "uuid" => "cuDeviceGetUuid_v2",
        "wait_for_context" => "cuCtxSynchronize",
        "wait_for_event" => "cuStreamWaitEvent",
        "wait_for_stream" => "cuStreamSynchronize",
        "record_context" => "cuCtxRecordEvent",
        "wait_for_value" => "cuStreamWaitValue32_v2",
        "export_chunk" => "cuMemExportToShareableHandle",
        "free_range" => "cuMemAddressFree",
        "import_chunk" => "cuMemImportFromShareableHandle",
        "map_chunk" => "cuMemMap",
        "release_chunk" => "cuMemRelease",
        "reserve_range" => "cuMemAddressReserve",
        "retain_chunk" => "cuMemRetainAllocationHandle",
        "set_range_access" => "cuMemSetAccess",
        "unmap_range" => "cuMemUnmap",
        "destroy_pool" => "cuMemPoolDestroy",
        "export_pool" => "cuMemPoolExportToShareableHandle",
        "export_pooled" => "cuMemPoolExportPointer",
        "import_pool" => "cuMemPoolImportFromShareableHandle",
        "import_pooled" => "cuMemPoolImportPointer",
        "set_pool_access" => "cuMemPoolSetAccess",
        _ => return None,
    })
}

laneway_gpu::functions! {
    pub struct Own {
        cuCtxEnablePeerAccess(peer: Context, flags: u32);
        cuCtxGetCurrent(context: *mut Context);
        cuCtxGetFlags(flags: *mut u32);
        cuCtxGetId(context: Context, id: *mut u64);
        cuCtxPopCurrent_v2(context: *mut Context);
        cuCtxPushCurrent_v2(context: Context);
        cuCtxSetFlags(flags: u32);
        cuDeviceGet(device: *mut u32, ordinal: u32);
        cuDeviceGetP2PAttribute(value: *mut i32, name: CUdevice_P2PAttribute, from: u32, to: u32);
        cuDevicePrimaryCtxRelease_v2(device: u32);
        cuDevicePrimaryCtxRetain(context: *mut Context, device: u32);
        cuDevicePrimaryCtxSetFlags_v2(device: u32, flags: u32);
        cuGetErrorName(status: u32, name: *mut *const c_char);
        cuInit(flags: u32);
        cuLinkAddData_v2(
            link: CUlinkState, kind: CUjitInputType, data: *const c_void, length: usize, name: *const c_char,
            count: u32, options: *mut CUjit_option, values: *mut *mut c_void,
        );
        cuLinkComplete(link: CUlinkState, image: *mut *mut c_void, length: *mut usize);
        cuLinkCreate_v2(count: u32, options: *mut CUjit_option, values: *mut *mut c_void, link: *mut CUlinkState);
        cuLinkDestroy(link: CUlinkState);
        cuMemGetHandleForAddressRange(
            handle: *mut c_void, address: u64, length: usize, kind: CUmemRangeHandleType, flags: u64,
        );
        cuMemcpyAsync(destination: u64, source: u64, length: usize, stream: Object);
        cuPointerSetAttribute(value: *const c_void, name: CUpointer_attribute, address: u64);
        cuStreamGetCtx(stream: Object, context: *mut Context);
    }
}
