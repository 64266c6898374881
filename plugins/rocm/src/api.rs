//! HIP's functions and numbers, and those of HSA, which lies beneath it.

#![allow(missing_docs, reason = "they are AMD's, who document them")]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use laneway_gpu::api::Object;
use laneway_gpu::{Library, Symbols};
use laneway_plugin_api::Result;

/// `hipMemcpyDefault`.
pub const ANY_DIRECTION: u32 = 4;
/// `HSA_AMD_LINK_INFO_TYPE_PCIE`.
pub const PCIE: u32 = 2;
/// `HSA_SYSTEM_INFO_VERSION_MAJOR`.
pub const MAJOR_VERSION: u32 = 0;

/// `hipDeviceProp_tR0600`.
#[repr(C)]
pub struct Properties {
    pub before: [u64; 145],
    /// `gcnArchName`.
    pub architecture: [u8; 256],
    pub after: [u64; 7],
}

/// Those of the functions that all vendors have.
pub const COMMON: Symbols = Symbols { name, optional: &[], oldest: "ROCm 6.0", explain };

struct Bound {
    library: Library,
    own: Own,
    hsa: Hsa,
    error_name: Option<extern "C" fn(u32) -> *const c_char>,
}

static BOUND: OnceLock<Bound> = OnceLock::new();

/// # Safety
/// The library is HIP's. Only that of ROCm 6 and later has `hipGetDevicePropertiesR0600`, and these layouts.
pub(crate) unsafe fn bind(library: Library) -> Result<()> {
    // SAFETY: these are the signatures of AMD's headers.
    let bound = unsafe {
        Bound {
            library,
            own: Own::find(library, &Symbols { name: Some, ..COMMON })?,
            hsa: Hsa::find(library, &Symbols { name: Some, explain: |_| c"an error of HSA".as_ptr(), ..COMMON })?,
            error_name: library.symbol("hipGetErrorName").map(|function| mem::transmute_copy(&function)),
        }
    };
    BOUND.get_or_init(|| bound);
    Ok(())
}

pub(crate) fn library() -> Option<Library> {
    BOUND.get().map(|it| it.library)
}

#[inline]
pub(crate) fn own() -> &'static Own {
    BOUND.get().map_or(&Own::ABSENT, |it| &it.own)
}

#[inline]
pub(crate) fn hsa() -> &'static Hsa {
    BOUND.get().map_or(&Hsa::ABSENT, |it| &it.hsa)
}

/// It takes the error from the thread too, where the program's next `hipGetLastError` would find it.
fn explain(status: u32) -> *const c_char {
    // SAFETY: the call has no conditions.
    unsafe { own().hipGetLastError() };
    BOUND.get().and_then(|it| it.error_name).map_or(ptr::null(), |name| name(status))
}

/// Chunks and pools are left out. HIP does not say which memory is either, and asking for a chunk's handle crashes on
/// other memory.
fn name(function: &str) -> Option<&'static str> {
    Some(match function {
        "allocate" => "hipMalloc",
        "can_access_peer" => "hipDeviceCanAccessPeer",
        "capture_status" => "hipStreamIsCapturing",
        "close_handle" => "hipIpcCloseMemHandle",
        "context_state" => "hipDevicePrimaryCtxGetState",
        "count_devices" => "hipGetDeviceCount",
        "create_event" => "hipEventCreateWithFlags",
        "create_stream" => "hipStreamCreateWithPriority",
        "current_device" => "hipGetDevice",
        "destroy_event" => "hipEventDestroy",
        "destroy_stream" => "hipStreamDestroy",
        "device_address" => "hipHostGetDevicePointer",
        "exchange_capture_mode" => "hipThreadExchangeStreamCaptureMode",
        "find_global" => "hipModuleGetGlobal",
        "find_kernel" => "hipModuleGetFunction",
        "free" => "hipFree",
        "launch" => "hipModuleLaunchKernel",
        "load_module" => "hipModuleLoadData",
        "make_handle" => "hipIpcGetMemHandle",
        "open_handle" => "hipIpcOpenMemHandle",
        "pci_address" => "hipDeviceGetPCIBusId",
        "pin" => "hipHostRegister",
        "pointer_attributes" => "hipDrvPointerGetAttributes",
        "query_event" => "hipEventQuery",
        "query_stream" => "hipStreamQuery",
        "record_event" => "hipEventRecord",
        "store_value" => "hipStreamWriteValue32",
        "unpin" => "hipHostUnregister",
        "uuid" => "hipDeviceGetUuid",
        "wait_for_context" => "hipDeviceSynchronize",
        "wait_for_event" => "hipStreamWaitEvent",
        "wait_for_stream" => "hipStreamSynchronize",
        _ => return None,
    })
}

laneway_gpu::functions! {
    /// Any of these initialises HIP.
    pub struct Own {
        hipDeviceEnablePeerAccess(peer: u32, flags: u32);
        hipDeviceGet(device: *mut u32, ordinal: u32);
        hipExtGetLinkTypeAndHopCount(from: u32, to: u32, kind: *mut u32, hops: *mut u32);
        hipGetDevicePropertiesR0600(properties: *mut Properties, device: u32);
        hipGetLastError();
        hipMemGetAddressRange(base: *mut u64, length: *mut usize, address: u64);
        hipMemcpyAsync(destination: u64, source: u64, length: usize, direction: u32, stream: Object);
        hipSetDevice(device: u32);
        hipStreamGetDevice(stream: Object, device: *mut u32);
    }
}

laneway_gpu::functions! {
    /// These fail until something has initialised HSA, as HIP does.
    pub struct Hsa {
        hsa_amd_portable_export_dmabuf(address: u64, length: usize, descriptor: *mut i32, offset: *mut u64);
        hsa_system_get_info(name: u32, value: *mut c_void);
    }
}

laneway_gpu::functions! {
    /// The compiler's.
    pub struct Compiler {
        hiprtcCompileProgram(program: Object, count: i32, options: *const *const c_char);
        hiprtcCreateProgram(
            program: *mut Object, source: *const c_char, name: *const c_char, count: i32,
            headers: *const *const c_char, header_names: *const *const c_char,
        );
        hiprtcDestroyProgram(program: *mut Object);
        hiprtcGetCode(program: Object, code: *mut u8);
        hiprtcGetCodeSize(program: Object, length: *mut usize);
        hiprtcGetProgramLog(program: Object, log: *mut u8);
        hiprtcGetProgramLogSize(program: Object, length: *mut usize);
    }
}
