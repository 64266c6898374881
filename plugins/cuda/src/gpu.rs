//! A GPU, and borrowing the calling thread for its context.

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{process, ptr};

use cudarc::driver::sys::{CUcontext, CUuuid};
use laneway_plugin_api::{Class, Code, Result, seats};

use crate::Driver;
use crate::driver::{beside_captures, call};
use crate::modules::Modules;

pub(crate) const MAX_GPUS: usize = 64;

/// A GPU whose primary context is retained for the life of the process.
#[derive(Debug)]
pub struct Gpu {
    ordinal: u32,
    id: u32,
    context: CUcontext,
    pub(crate) modules: Modules,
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

    /// How many GPUs the process sees, which is none while it has not initialised CUDA.
    pub(crate) fn gpu_count(self) -> i32 {
        let mut count = 0;
        // SAFETY: the call writes only the count.
        unsafe { call!(cuDeviceGetCount(&mut count)) }.map_or(0, |()| count)
    }

    /// The flags of a GPU's primary context, and whether that exists.
    pub(crate) fn primary_context(self, device: i32) -> Result<(u32, bool)> {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the call writes only the two variables.
        unsafe { call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)) }?;
        Ok((flags, is_active != 0))
    }

    /// Makes the changes to the program's contexts that need them idle, before kernels that wait for messages can
    /// keep them busy. It neither initialises CUDA nor creates a context.
    pub fn prepare_contexts(self) {
        self.make_copies_synchronous();
        (0..self.gpu_count()).for_each(|device| self.load_kernels_early(device));
    }

    pub(crate) fn load_kernels_early(self, device: i32) {
        if let Ok((_, true)) = self.primary_context(device) {
            let _ = self.gpu(device as u32).and_then(|gpu| gpu.enter(|| Ok(gpu.copy_kernels())));
        }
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
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: each call writes only to the variable that it is given.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Gpu { ordinal, id: id_of(device)?, context, modules: Modules::default(), process: process::id() })
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its name in every process: its UUID, folded into a word.
    pub fn id(&self) -> u32 {
        self.id
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.context
    }

    /// Runs `work` with this GPU's context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for good.
        unsafe { within(self.context, work) }
    }

    /// Gives something back to the driver. Nothing can be done if that fails, and a forked child must not try.
    pub(crate) fn release(&self, work: impl FnOnce() -> Result<()>) {
        if process::id() == self.process {
            let _ = self.enter(work);
        }
    }
}

/// See [`Gpu::id`].
pub(crate) fn id_of(device: i32) -> Result<u32> {
    let mut uuid = CUuuid { bytes: [0; 16] };
    // SAFETY: the call writes only the UUID.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(uuid.bytes.iter().fold(0, |all: u32, byte| all.rotate_left(8) ^ u32::from(byte.to_ne_bytes()[0])))
}

/// The flag of a GPU's [seat](Class::seat), or none if sysfs does not show it.
pub(crate) fn seat(ordinal: u32) -> u32 {
    static SEATS: [OnceLock<u32>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
    let find = || {
        let mut address = [0_u8; 32];
        // SAFETY: the call writes at most as many bytes as it is told.
        unsafe { call!(cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 31, ordinal as i32)) }.ok()?;
        let address = CStr::from_bytes_until_nul(&address).ok()?.to_str().ok()?.to_lowercase();
        seats().iter().position(|folder| folder.ends_with(&address))
    };
    SEATS.get(ordinal as usize).map_or(0, |known| *known.get_or_init(|| find().map_or(0, Class::seat)))
}

/// The id of the current context. Unlike its handle, that is never used again, not even after a reset.
pub(crate) fn context_id() -> Result<u64> {
    let mut id = 0;
    // SAFETY: the call writes only the id. Null stands for the current context.
    unsafe { call!(cuCtxGetId(ptr::null_mut(), &mut id)) }.map(|()| id)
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
