//! A GPU, and borrowing the calling thread for its context.

use std::ffi::CStr;
use std::process;
use std::sync::{Mutex, OnceLock, PoisonError};

use laneway_plugin_api::{Class, Code, Result, seats};

use crate::api::Api;
use crate::modules::Modules;
use crate::{Context, Driver};

/// The most GPUs of one vendor that a process may use.
pub const MAX_GPUS: usize = 64;

/// A GPU whose context is kept for the life of the process.
#[derive(Debug)]
pub struct Gpu {
    driver: Driver,
    ordinal: u32,
    id: u32,
    context: Context,
    pub(crate) modules: Modules,
    process: u32,
}

/// What is known of a GPU without a context.
#[derive(Clone, Copy)]
pub(crate) struct Facts {
    /// See [`Gpu::id`].
    pub id: u32,
    /// The flag of its [seat](Class::seat), or none if sysfs does not show it.
    pub seat: u32,
}

/// One vendor's, by ordinal.
pub(crate) struct Gpus {
    facts: [OnceLock<Facts>; MAX_GPUS],
    open: [OnceLock<Gpu>; MAX_GPUS],
    opening: Mutex<()>,
}

impl Gpus {
    pub const fn new() -> Gpus {
        Gpus {
            facts: [const { OnceLock::new() }; MAX_GPUS],
            open: [const { OnceLock::new() }; MAX_GPUS],
            opening: Mutex::new(()),
        }
    }
}

fn entry<T>(all: &[T], ordinal: u32) -> Result<&T> {
    let beyond = || Code::Invalid.because(format!("GPU {ordinal} is beyond the {MAX_GPUS} that a process may use"));
    all.get(ordinal as usize).ok_or_else(beyond)
}

impl Driver {
    /// The GPU that this process knows by `ordinal`. The first call for each initialises it, which can take long.
    pub fn gpu(self, ordinal: u32) -> Result<&'static Gpu> {
        let known = entry(&self.0.gpus.open, ordinal)?;
        if let Some(gpu) = known.get() {
            return Ok(gpu);
        }
        let _alone = self.0.gpus.opening.lock().unwrap_or_else(PoisonError::into_inner);
        known.get().map_or_else(|| self.open(ordinal).map(|gpu| known.get_or_init(|| gpu)), Ok)
    }

    #[cold]
    fn open(self, ordinal: u32) -> Result<Gpu> {
        self.load()?;
        let (context, id) = (self.beside_captures(|| self.vendor().open(ordinal))?, self.facts(ordinal)?.id);
        Ok(Gpu { driver: self, ordinal, id, context, modules: Modules::default(), process: process::id() })
    }

    #[inline]
    pub(crate) fn facts(self, ordinal: u32) -> Result<Facts> {
        let known = entry(&self.0.gpus.facts, ordinal)?;
        known.get().map_or_else(|| self.learn(ordinal).map(|facts| *known.get_or_init(|| facts)), |&facts| Ok(facts))
    }

    #[cold]
    fn learn(self, ordinal: u32) -> Result<Facts> {
        let (mut uuid, mut address) = ([0; 16], [0_u8; 32]);
        // SAFETY: the first call writes only the UUID, and the second at most as many bytes as it is told.
        unsafe {
            self.api().uuid(&mut uuid, ordinal).check()?;
            // Without an address, it has no seat.
            let _ = self.api().pci_address(address.as_mut_ptr().cast(), 31, ordinal).check();
        }
        let address = CStr::from_bytes_until_nul(&address).unwrap_or_default().to_string_lossy().to_lowercase();
        let seat = seats().iter().position(|folder| folder.file_name().is_some_and(|name| *name == *address));
        let id = hash(uuid.iter().chain(address.as_bytes()));
        Ok(Facts { id, seat: seat.map_or(0, Class::seat) })
    }

    /// How many GPUs the process sees, which is none while the runtime is not running.
    pub fn gpu_count(self) -> u32 {
        let mut count = 0;
        // SAFETY: the call writes only the count.
        if self.is_running() && unsafe { self.api().count_devices(&mut count) }.is_ok() { count } else { 0 }
    }

    /// Whether the program uses a GPU, which is one of those [counted](Driver::gpu_count).
    pub(crate) fn is_active(self, ordinal: u32) -> bool {
        let mut is_active = 0;
        // SAFETY: the call writes only the two variables.
        unsafe { self.api().context_state(ordinal, &mut 0, &mut is_active) }.is_ok() && is_active != 0
    }

    /// Makes the changes to the program's contexts that need them idle, before kernels that wait for messages can
    /// keep them busy. It neither initialises the runtime nor creates a context.
    pub fn prepare_contexts(self) {
        if self.is_running() {
            self.vendor().make_copies_synchronous();
            (0..self.gpu_count()).for_each(|ordinal| self.load_kernels_early(ordinal));
        }
    }

    pub(crate) fn load_kernels_early(self, ordinal: u32) {
        if self.is_active(ordinal) {
            let _ = self.gpu(ordinal).and_then(|gpu| gpu.enter(|| Ok(gpu.copy_kernels())));
        }
    }

    /// The ordinal of the GPU whose context is current on this thread.
    pub fn current_gpu(self) -> Option<u32> {
        let mut ordinal = 0;
        // SAFETY: the call writes only the device, whose handle is its ordinal.
        (self.is_running() && unsafe { self.api().current_device(&mut ordinal) }.is_ok()).then_some(ordinal)
    }

    /// The number of that GPU's [seat](seats).
    pub fn current_seat(self) -> Option<usize> {
        self.memory().with(self.facts(self.current_gpu()?).ok()?.seat).seat_number()
    }
}

/// FNV-1a, which is the same in every build.
fn hash<'a>(bytes: impl Iterator<Item = &'a u8>) -> u32 {
    bytes.fold(0x811c_9dc5, |all: u32, &byte| (all ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

impl Gpu {
    /// Its number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its name in every process: a hash of its UUID, which some GPUs lack, and of its address on the bus.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The context that programs use on it.
    pub fn context(&self) -> Context {
        self.context
    }

    pub(crate) fn driver(&self) -> Driver {
        self.driver
    }

    pub(crate) fn api(&self) -> &'static Api {
        self.driver.api()
    }

    /// Runs `work` with this GPU's context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is kept for good.
        unsafe { self.driver.within(self.context, work) }
    }

    /// Gives something back to the driver. Nothing can be done if that fails, and a forked child must not try.
    pub(crate) fn release(&self, work: impl FnOnce() -> Result<()>) {
        if process::id() == self.process {
            let _ = self.enter(work);
        }
    }
}
