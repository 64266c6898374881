//! The bindings, against those that were generated from AMD's headers, and against AMD's libraries with no GPU.
//!
//! `CUBECL_HIP_SYS_HIP_VERSION_OVERRIDE` chooses the headers' release when this is built. The default is the latest.

use std::collections::BTreeMap;
use std::mem::offset_of;

use cubecl_hip_sys::*;
use laneway_gpu::api::{self as common, Api, IpcHandle};
use laneway_gpu::{Driver, Library, Module};
use laneway_rocm::Rocm;
use laneway_rocm::api::{ANY_DIRECTION, COMMON, Compiler, Own, Properties};
use object::{Object, ObjectSection, ObjectSymbol};

/// Gives each function's name and the sizes of its arguments, of which it has one for each letter.
macro_rules! signatures {
    ($($name:ident($($argument:ident)*))*) => {
        BTreeMap::from([$({
            fn sizes<$($argument),*>(_: unsafe extern "C" fn($($argument),*) -> u32) -> Vec<usize> {
                vec![$(size_of::<$argument>()),*]
            }
            (stringify!($name), sizes($name))
        }),*])
    };
}

#[test]
fn every_function_takes_what_the_headers_say() {
    let generated = signatures! {
        hipDeviceCanAccessPeer(A B C) hipDeviceEnablePeerAccess(A B) hipDeviceGet(A B) hipDeviceGetPCIBusId(A B C)
        hipDeviceGetUuid(A B) hipDevicePrimaryCtxGetState(A B C) hipDeviceSynchronize()
        hipDrvPointerGetAttributes(A B C D) hipEventCreateWithFlags(A B) hipEventDestroy(A) hipEventQuery(A)
        hipEventRecord(A B) hipExtGetLinkTypeAndHopCount(A B C D) hipFree(A) hipGetDevice(A) hipGetDeviceCount(A)
        hipGetDevicePropertiesR0600(A B) hipGetLastError() hipHostGetDevicePointer(A B C) hipHostRegister(A B C)
        hipHostUnregister(A) hipIpcCloseMemHandle(A) hipIpcGetMemHandle(A B) hipIpcOpenMemHandle(A B C) hipMalloc(A B)
        hipMemGetAddressRange(A B C) hipMemcpyAsync(A B C D E) hipModuleGetFunction(A B C) hipModuleGetGlobal(A B C D)
        hipModuleLaunchKernel(A B C D E F G H I J K) hipModuleLoadData(A B) hipSetDevice(A)
        hipStreamCreateWithPriority(A B C) hipStreamDestroy(A) hipStreamGetDevice(A B) hipStreamIsCapturing(A B)
        hipStreamQuery(A) hipStreamSynchronize(A) hipStreamWaitEvent(A B C) hipStreamWriteValue32(A B C D)
        hipThreadExchangeStreamCaptureMode(A) hiprtcCompileProgram(A B C) hiprtcCreateProgram(A B C D E F)
        hiprtcDestroyProgram(A) hiprtcGetCode(A B) hiprtcGetCodeSize(A B) hiprtcGetProgramLog(A B)
        hiprtcGetProgramLogSize(A B)
    };
    let shared = Api::SIGNATURES.iter().filter_map(|&(function, sizes)| Some(((COMMON.name)(function)?, sizes)));
    let all = shared.chain([Own::SIGNATURES, Compiler::SIGNATURES].concat());
    assert_eq!(BTreeMap::from_iter(all.map(|(name, sizes)| (name, sizes.to_vec()))), generated);
}

#[test]
fn layouts_and_numbers_are_the_headers() {
    assert_eq!(
        [size_of::<Properties>(), align_of::<Properties>(), offset_of!(Properties, architecture)],
        [
            size_of::<hipDeviceProp_tR0600>(),
            align_of::<hipDeviceProp_tR0600>(),
            offset_of!(hipDeviceProp_tR0600, gcnArchName)
        ]
    );
    assert_eq!([size_of::<IpcHandle>(), 16], [size_of::<hipIpcMemHandle_t>(), size_of::<hipUUID>()]);
    for (at, (ours, theirs)) in [
        (common::OUT_OF_MEMORY, hipError_t_hipErrorOutOfMemory),
        (common::INVALID_DEVICE, hipError_t_hipErrorInvalidDevice),
        (common::PEER_ACCESS_UNSUPPORTED, hipError_t_hipErrorPeerAccessUnsupported),
        (common::NOT_READY, hipError_t_hipErrorNotReady),
        (common::PEER_ACCESS_ALREADY_ENABLED, hipError_t_hipErrorPeerAccessAlreadyEnabled),
        (common::NOT_SUPPORTED, hipError_t_hipErrorNotSupported),
        (common::CONTEXT, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_CONTEXT),
        (common::MEMORY_TYPE, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_MEMORY_TYPE),
        (common::BUFFER_ID, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_BUFFER_ID),
        (common::IS_MANAGED, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_IS_MANAGED),
        (common::DEVICE_ORDINAL, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL),
        (common::ALLOWED_HANDLE_TYPES, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES),
        (common::POOL, hipPointer_attribute_HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE),
        (common::HOST_MEMORY as u32, hipMemoryType_hipMemoryTypeHost),
        (common::DEVICE_MEMORY as u32, hipMemoryType_hipMemoryTypeDevice),
        (common::NON_BLOCKING_STREAM, hipStreamNonBlocking),
        (common::UNTIMED_EVENT, hipEventDisableTiming),
        (common::NO_CAPTURE, hipStreamCaptureStatus_hipStreamCaptureStatusNone),
        (common::RELAXED_CAPTURE, hipStreamCaptureMode_hipStreamCaptureModeRelaxed),
        (common::PORTABLE_AND_MAPPED, hipHostRegisterPortable | hipHostRegisterMapped),
        (common::LAZY_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess),
        (ANY_DIRECTION, hipMemcpyKind_hipMemcpyDefault),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(ours, theirs, "pair {at}");
    }
}

/// A kernel's descriptor starts with its bytes of shared memory, of scratch memory for each thread, and of parameters.
fn needs_of(code: &object::File, kernel: &str) -> [u32; 3] {
    let descriptor = code.symbol_by_name(&format!("{kernel}.kd")).unwrap();
    let section = code.section_by_index(descriptor.section_index().unwrap()).unwrap();
    let words = section.data_range(descriptor.address(), 12).unwrap().unwrap().as_chunks().0;
    [0, 1, 2].map(|at| u32::from_le_bytes(words[at]))
}

/// One test, since its steps change the process in this order.
#[test]
#[ignore = "needs ROCm's libraries on the library path, and no AMD GPU"]
fn the_real_library_is_found_bound_and_compiles_the_kernels() {
    let driver = Driver::discover::<Rocm>().unwrap();
    let (libraries, mapped) = (driver.profile().libraries, vec![0_u8; 64 << 20]);
    assert!(driver.find(mapped.as_ptr() as u64).is_none() && Library::loaded(libraries).is_none());

    // SAFETY: loading it initialises nothing.
    unsafe { Library::load(libraries) }.unwrap();
    Driver::discover::<Rocm>().unwrap();
    assert!(!driver.vendor().is_running());
    assert_eq!(driver.gpu(0).unwrap_err().text(), "hipDeviceGet failed with hipErrorNoDevice (100)");

    for (architecture, machine) in [("gfx90a:sramecc+:xnack-", 0x3f), ("gfx942:sramecc+:xnack-", 0x4c)] {
        let copying = &[("copy_few", 800), ("copy_list", 4088), ("copy_table", 48)][..];
        for (module, kernels) in [(Module::Copy, copying), (Module::Reduce, &[("reduce", 288)])] {
            // SAFETY: ROCm 6 knows both.
            let bytes = unsafe { laneway_rocm::compile(module, architecture) }.unwrap();
            let code = object::File::parse(&bytes[..]).unwrap();
            assert!(matches!(code.flags(), object::FileFlags::Elf { e_flags, .. } if e_flags & 0xff == machine));
            for &(kernel, parameter) in kernels {
                // The compiler adds parameters of its own. One that was copied to scratch memory would crawl.
                let [_, scratch, parameters] = needs_of(&code, kernel);
                assert_eq!((scratch, parameters - 256), (0, parameter), "{kernel} for {architecture}");
            }
            let guards = code.symbol_by_name("guards").map(|symbol| symbol.size());
            assert_eq!(guards, matches!(module, Module::Copy).then_some(65536));
        }
    }
}
