//! A GPU, and borrowing the calling thread for its context.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::{mem, process, ptr};

use cudarc::driver::sys::{CUcontext, CUuuid};
use laneway_plugin_api::{Code, Level, Result, log};

use crate::Driver;
use crate::driver::{beside_captures, call};
use crate::kernel::{self, CopyKernels, Kernel};

const MAX_GPUS: usize = 64;

/// A GPU whose primary context is retained for the life of the process.
#[derive(Debug)]
pub struct Gpu {
    ordinal: u32,
    uuid: u128,
    context: CUcontext,
    copy_kernels: OnceLock<Option<CopyKernels>>,
    reduce_kernel: OnceLock<Kernel>,
    process: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Driver {
    /// The GPU that this process knows by `ordinal`. The first call for each initialises it, which can take long.
    pub fn gpu(self, ordinal: u32) -> Result<&'static Gpu> {
        static GPUS: [OnceLock<Gpu>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
        static OPENING: Mutex<()> = Mutex::new(());
        let beyond = || Code::Invalid.because(format!("GPU {ordinal} is beyond the {MAX_GPUS} that a process may use"));
        let known = GPUS.get(ordinal as usize).ok_or_else(beyond)?;
        if let Some(gpu) = known.get() {
            return Ok(gpu);
        }
        let _alone = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        known.get().map_or_else(|| beside_captures(|| Gpu::open(ordinal)).map(|gpu| known.get_or_init(|| gpu)), Ok)
    }

    /// The ordinal of the GPU whose context is current on this thread.
    pub fn current_gpu(self) -> Option<u32> {
        let mut device = 0;
        // SAFETY: the call writes only the device, whose handle is its ordinal.
        unsafe { call!(cuCtxGetDevice(&mut device)) }.ok().map(|()| device as u32)
    }
}

impl Gpu {
    fn open(ordinal: u32) -> Result<Gpu> {
        let (mut device, mut uuid, mut context) = (0, CUuuid { bytes: [0; 16] }, ptr::null_mut());
        // SAFETY: each call writes only to the variable that it is given, and a UUID is 16 plain bytes.
        let uuid = unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            mem::transmute::<CUuuid, u128>(uuid)
        };
        let (copy_kernels, reduce_kernel) = Default::default();
        Ok(Gpu { ordinal, uuid, context, copy_kernels, reduce_kernel, process: process::id() })
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its name in every process.
    pub fn uuid(&self) -> u128 {
        self.uuid
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.context
    }

    /// Runs `work` with this GPU's context current.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for good.
        unsafe { within(self.context, work) }
    }

    /// Gives something back to the driver. Nothing can be done if that fails, and a forked child must not try.
    pub(crate) fn release(&self, work: impl FnOnce() -> Result<()>) {
        if process::id() == self.process {
            let _ = self.enter(work);
        }
    }

    /// The kernels that copy many pieces, if they load.
    pub(crate) fn copy_kernels(&self) -> Option<CopyKernels> {
        let warn = |cause: &_| log(Level::WARN, &format!("GPU {} copies pieces one by one: {cause}", self.ordinal));
        *self.copy_kernels.get_or_init(|| self.enter(kernel::load_copy).inspect_err(warn).ok())
    }

    /// Nothing else can reduce, so a failure to load is not remembered.
    pub(crate) fn reduce_kernel(&self) -> Result<Kernel> {
        let load = || self.enter(kernel::load_reduce).map(|it| *self.reduce_kernel.get_or_init(|| it));
        self.reduce_kernel.get().copied().map_or_else(load, Ok)
    }
}

/// Runs `work` with `context` current, and then gives the thread back the context that it had, or none.
///
/// # Safety
/// The context must be live.
pub(crate) unsafe fn within<T>(context: CUcontext, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the caller vouches for the context.
    unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
    let outcome = beside_captures(work);
    // SAFETY: this pops what was pushed above. The work stands whatever it answers.
    let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    outcome
}
