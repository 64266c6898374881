//! AMD's HIP runtime, from ROCm 6 on, as Laneway's plugins use it.

pub mod api;
mod compiler;

use std::ffi::CStr;
use std::os::fd::{FromRawFd, OwnedFd};

pub use compiler::compile;
use laneway_gpu::api::{BUFFER_ID, DEVICE_MEMORY, DEVICE_ORDINAL, IS_MANAGED, MEMORY_TYPE, Object};
use laneway_gpu::{Allocation, Context, Driver, Gpu, Library, Module, Profile, Reply, Runtime, Sharing, Vendor};
use laneway_plugin_api::{Piece, Result};

use crate::api::{ANY_DIRECTION, MAJOR_VERSION, PCIE, Properties, hsa, own};

const PROFILE: Profile = Profile {
    kind: "rocm",
    // PyTorch's wheels bring their own, under the last name.
    libraries: &[c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so"],
    device_file: Some("/dev/kfd"),
    symbols: api::COMMON,
    // A stream stores a value, and waits for one, by a kernel.
    works_when_full: false,
    loading_waits: false,
    // Streams of one priority share four queues in the hardware, and a wait holds up its whole queue.
    waiting_priority: 100,
};

/// AMD's GPUs. A thread has a device and no context, so a [`Context`] is an ordinal.
pub struct Rocm;

fn driver() -> Driver {
    Driver::of::<Rocm>()
}

fn current() -> Result<Context> {
    let mut ordinal = 0;
    // SAFETY: the call writes only the ordinal.
    unsafe { driver().api().current_device(&mut ordinal) }.check().map(|()| Context(ordinal as usize))
}

impl Vendor for Rocm {
    fn runtime() -> &'static Runtime {
        static RUNTIME: Runtime = Runtime::new(PROFILE, &Rocm);
        &RUNTIME
    }

    unsafe fn bind(&self, library: Library) -> Result<()> {
        // SAFETY: the caller vouches for the library.
        unsafe { api::bind(library) }
    }

    /// Any question to HIP would initialise it.
    fn is_running(&self) -> bool {
        let mut version = 0_u16;
        // SAFETY: the call writes only the version, which has that type.
        unsafe { hsa().hsa_system_get_info(MAJOR_VERSION, (&raw mut version).cast()) }.is_ok()
    }

    fn open(&self, ordinal: u32) -> Result<Context> {
        // SAFETY: the call writes only the device, whose handle is its ordinal.
        unsafe { own().hipDeviceGet(&mut 0, ordinal) }.check().map(|()| Context(ordinal as usize))
    }

    fn current(&self) -> Result<Option<Context>> {
        current().map(Some)
    }

    /// HIP has a stack of contexts too, but popping that does not bring the earlier device back.
    unsafe fn enter(&self, context: Context) -> Result<Context> {
        let earlier = current()?;
        // SAFETY: the call checks the ordinal.
        unsafe { own().hipSetDevice(context.0 as u32) }.check().map(|()| earlier)
    }

    unsafe fn leave(&self, earlier: Context) {
        // SAFETY: the call checks the ordinal.
        unsafe { own().hipSetDevice(earlier.0 as u32) };
    }

    fn context_id(&self) -> Result<u64> {
        current().map(|context| context.0 as u64)
    }

    unsafe fn context_of(&self, stream: Object) -> Result<Context> {
        let mut ordinal = 0;
        // SAFETY: the caller vouches for the stream.
        unsafe { own().hipStreamGetDevice(stream, &mut ordinal) }.check().map(|()| Context(ordinal as usize))
    }

    fn describe(&self, address: u64) -> Option<Allocation> {
        let [kind, is_managed, gpu, id] =
            driver().attributes(address, [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL, BUFFER_ID])?;
        // HIP calls managed memory the host's.
        if kind != DEVICE_MEMORY && is_managed == 0 {
            return None;
        }
        let (mut base, mut length) = (0, 0);
        // SAFETY: the call writes only the two variables. The attribute for the length has only 32 bits.
        unsafe { own().hipMemGetAddressRange(&mut base, &mut length, address) }.check().ok()?;
        // All that others have allocated through HSA, on the host too, is one object that starts at null.
        if base == 0 {
            return None;
        }
        // No attribute tells whether memory has an IPC handle, so one is made.
        let plain = Allocation { gpu: gpu as u32, id, base, length: length as u64, sharing: Sharing::Plain };
        let is_plain = is_managed == 0 && driver().export(&plain).is_ok();
        Some(if is_plain { plain } else { Allocation { sharing: Sharing::Private, ..plain } })
    }

    unsafe fn copy(&self, Piece { source, destination, length, .. }: Piece, stream: Object) -> Result<()> {
        // SAFETY: the caller vouches for it all.
        unsafe { own().hipMemcpyAsync(destination, source, length as usize, ANY_DIRECTION, stream) }.check()
    }

    fn compile(&self, module: Module, gpu: &Gpu) -> Result<Vec<u8>> {
        let mut properties = Properties { before: [0; 145], architecture: [0; 256], after: [0; 7] };
        // SAFETY: the call writes only the properties.
        unsafe { own().hipGetDevicePropertiesR0600(&mut properties, gpu.ordinal()) }.check()?;
        let architecture = CStr::from_bytes_until_nul(&properties.architecture).unwrap_or_default().to_string_lossy();
        // SAFETY: the runtime has named it, and offers no GPU that its own release cannot compile for.
        unsafe { compile(module, &architecture) }
    }

    /// HIP has a call for this only from ROCm 7 on.
    fn dmabuf(&self, &Allocation { base, length, .. }: &Allocation) -> Result<(OwnedFd, u64)> {
        let (mut descriptor, mut offset) = (-1, 0);
        // SAFETY: the call writes only the two variables, and the descriptor is new.
        unsafe {
            hsa().hsa_amd_portable_export_dmabuf(base, length as usize, &mut descriptor, &mut offset).check()?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    fn enable_access(&self, other: &Gpu) -> Reply {
        // SAFETY: the call checks the ordinal.
        unsafe { own().hipDeviceEnablePeerAccess(other.ordinal(), 0) }
    }

    fn is_pcie_only(&self, [from, to]: [u32; 2]) -> bool {
        let mut kind = 0;
        // SAFETY: the call writes only the two variables.
        unsafe { own().hipExtGetLinkTypeAndHopCount(from, to, &mut kind, &mut 0) }.check().is_ok() && kind == PCIE
    }
}
