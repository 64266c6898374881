//! The CUDA driver, as Laneway's plugins use it. The kernels ship as PTX, so running needs no toolkit either.

mod api;
mod plain_copies;
mod pointer;

use std::os::fd::{FromRawFd, OwnedFd};
use std::{ptr, slice};

use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED as NATIVE_ATOMICS;
use cudarc::driver::sys::CUjitInputType::CU_JIT_INPUT_PTX as PTX;
use cudarc::driver::sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD as DMA_BUF;
use laneway_gpu::api::Object;
use laneway_gpu::{Allocation, Context, Driver, Gpu, Library, Module, Profile, Reply, Runtime, Vendor};
use laneway_plugin_api::{Class, Piece, Result};

use crate::api::own;

/// Memory of the first GPU.
pub const CUDA: Class = Class::named(PROFILE.kind);

const PROFILE: Profile = Profile {
    kind: "cuda",
    libraries: &[c"libcuda.so.1"],
    device_file: None,
    symbols: api::COMMON,
    works_when_full: true,
    loading_waits: true,
    waiting_priority: -100,
};

/// NVIDIA's GPUs. A context is a `CUcontext`, and a GPU's is its primary one.
pub struct Cuda;

fn driver() -> Driver {
    Driver::of::<Cuda>()
}

impl Vendor for Cuda {
    fn runtime() -> &'static Runtime {
        static RUNTIME: Runtime = Runtime::new(PROFILE, &Cuda);
        &RUNTIME
    }

    unsafe fn bind(&self, library: Library) -> Result<()> {
        // SAFETY: the caller vouches for the library.
        unsafe { api::bind(library) }
    }

    fn is_running(&self) -> bool {
        // SAFETY: the call writes only the count. Like every other, it fails before `cuInit`.
        unsafe { driver().api().count_devices(&mut 0) }.is_ok()
    }

    fn open(&self, ordinal: u32) -> Result<Context> {
        let (mut device, mut context) = Default::default();
        // SAFETY: each call writes only to the variable that it is given.
        unsafe {
            own().cuInit(0).check()?;
            own().cuDeviceGet(&mut device, ordinal).check()?;
            own().cuDevicePrimaryCtxRetain(&mut context, device).check().map(|()| context)
        }
    }

    fn current(&self) -> Result<Option<Context>> {
        let mut context = Context::default();
        // SAFETY: the call writes only the context.
        unsafe { own().cuCtxGetCurrent(&mut context) }.check().map(|()| (context.0 != 0).then_some(context))
    }

    unsafe fn enter(&self, context: Context) -> Result<Context> {
        // SAFETY: the caller vouches for the context.
        unsafe { own().cuCtxPushCurrent_v2(context) }.check().map(|()| context)
    }

    unsafe fn leave(&self, mut popped: Context) {
        // SAFETY: this pops what was pushed.
        unsafe { own().cuCtxPopCurrent_v2(&mut popped) };
    }

    fn context_id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the call writes only the id. Null stands for the current context.
        unsafe { own().cuCtxGetId(Context::default(), &mut id) }.check().map(|()| id)
    }

    unsafe fn context_of(&self, stream: Object) -> Result<Context> {
        let mut context = Context::default();
        // SAFETY: the caller vouches for the stream.
        unsafe { own().cuStreamGetCtx(stream, &mut context) }.check().map(|()| context)
    }

    fn describe(&self, address: u64) -> Option<Allocation> {
        pointer::describe(address)
    }

    unsafe fn copy(&self, piece: Piece, stream: Object) -> Result<()> {
        // SAFETY: the caller vouches for it all.
        unsafe { own().cuMemcpyAsync(piece.destination, piece.source, piece.length as usize, stream) }.check()
    }

    fn compile(&self, module: Module, _: &Gpu) -> Result<Vec<u8>> {
        let text = match module {
            Module::Copy => concat!(include_str!("../kernels/copy.ptx"), "\0"),
            Module::Reduce => concat!(include_str!("../kernels/reduce.ptx"), "\0"),
        };
        let (mut link, mut image, mut length) = (ptr::null_mut(), ptr::null_mut(), 0);
        let (name, no_options, no_values) = (c"laneway".as_ptr(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the text is only read, and the image is copied while the link that owns it lives.
        unsafe {
            own().cuLinkCreate_v2(0, no_options, no_values, &mut link).check()?;
            let added =
                own().cuLinkAddData_v2(link, PTX, text.as_ptr().cast(), text.len(), name, 0, no_options, no_values);
            let compiled = added
                .check()
                .and_then(|()| own().cuLinkComplete(link, &mut image, &mut length).check())
                .map(|()| slice::from_raw_parts(image.cast::<u8>(), length).to_vec());
            own().cuLinkDestroy(link).check().and(compiled)
        }
    }

    fn dmabuf(&self, allocation: &Allocation) -> Result<(OwnedFd, u64)> {
        // SAFETY: the call has no conditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let offset = allocation.base % page;
        let (first, length) = (allocation.base - offset, (offset + allocation.length).next_multiple_of(page) as usize);
        let mut descriptor = -1;
        // SAFETY: the call writes only the descriptor, which is new.
        unsafe {
            own().cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), first, length, DMA_BUF, 0).check()?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    fn enable_access(&self, other: &Gpu) -> Reply {
        // SAFETY: the context is retained for good.
        unsafe { own().cuCtxEnablePeerAccess(other.context(), 0) }
    }

    /// NVLink shows by its atomics.
    fn is_pcie_only(&self, [from, to]: [u32; 2]) -> bool {
        let mut has_atomics = 1;
        // SAFETY: the call writes only the value.
        unsafe { own().cuDeviceGetP2PAttribute(&mut has_atomics, NATIVE_ATOMICS, from, to) };
        has_atomics == 0
    }

    fn make_copies_synchronous(&self) {
        plain_copies::make_synchronous();
    }

    fn order(&self, allocation: &Allocation, may_be_new: bool) {
        if may_be_new { plain_copies::order_new(allocation) } else { plain_copies::order_known(allocation) }
    }

    fn await_plain_copies(&self) {
        plain_copies::await_all();
    }

    fn may_copy_late(&self, allocation: &Allocation) -> bool {
        plain_copies::may_be_late(allocation)
    }
}
