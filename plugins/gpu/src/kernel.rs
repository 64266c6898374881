//! The kernels.

use std::ffi::CStr;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use laneway_plugin_api::Result;

use crate::Gpu;
use crate::api::Object;
use crate::stream::Stream;

pub(crate) const THREADS_PER_BLOCK: u32 = 256;

/// Kernels that are compiled and loaded together.
#[derive(Clone, Copy, Debug)]
pub enum Module {
    /// `kernels/copy.cu`.
    Copy,
    /// `kernels/reduce.cu`.
    Reduce,
}

impl Module {
    /// Its source, which is both CUDA and HIP, with a zero at the end.
    pub fn source(self) -> &'static str {
        match self {
            Module::Copy => concat!(include_str!("../kernels/copy.cu"), "\0"),
            Module::Reduce => concat!(include_str!("../kernels/reduce.cu"), "\0"),
        }
    }
}

/// Loads what the vendor has compiled into a GPU's context, for good. That must be current.
fn load<const N: usize>(gpu: &Gpu, image: &[u8], names: [&CStr; N]) -> Result<(Object, [Kernel; N])> {
    let (mut module, mut kernels) = (ptr::null_mut(), [Kernel(ptr::null_mut()); N]);
    // SAFETY: the image is the vendor's own, and the calls write only their handles.
    unsafe {
        gpu.api().load_module(&mut module, image.as_ptr().cast()).check()?;
        for (kernel, name) in kernels.iter_mut().zip(names) {
            gpu.api().find_kernel(&mut kernel.0, module, name.as_ptr()).check()?;
        }
    }
    Ok((module, kernels))
}

pub(crate) fn load_reduce(gpu: &Gpu, image: &[u8]) -> Result<Kernel> {
    load(gpu, image, [c"reduce"]).map(|(_, [kernel])| kernel)
}

/// Device memory by which one stream's launches are revoked, as `kernels/copy.cu` tells. It is never freed, since a
/// revoked kernel may start at any time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Guard {
    pub address: u64,
    /// Only a launch of this epoch copies.
    pub epoch: u32,
}

impl Guard {
    const SIZE: usize = 16;
    /// The offsets of its words.
    pub const ACTIVE: u64 = 0;
    pub const EPOCH: u64 = 4;
    pub const FINISHED: u64 = 8;
}

/// The kernels that copy the pieces in a short parameter, in a long one, and in a table.
#[derive(Debug)]
pub(crate) struct CopyKernels {
    pub few: Kernel,
    pub list: Kernel,
    pub table: Kernel,
    free_guards: Mutex<Vec<Guard>>,
}

impl CopyKernels {
    pub fn load(gpu: &Gpu, image: &[u8]) -> Result<CopyKernels> {
        let (module, [few, list, table]) = load(gpu, image, [c"copy_few", c"copy_list", c"copy_table"])?;
        let (mut first, mut length) = (0, 0);
        // SAFETY: the module is live, and the call writes only the two variables.
        unsafe { gpu.api().find_global(&mut first, &mut length, module, c"guards".as_ptr()).check() }?;
        let guards = (0..length).step_by(Guard::SIZE).map(|at| Guard { address: first + at as u64, epoch: 0 });
        Ok(CopyKernels { few, list, table, free_guards: Mutex::new(guards.collect()) })
    }

    pub fn take_guard(&self) -> Option<Guard> {
        self.free_guards.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }

    /// Takes back a guard that has no launch of its epoch under way.
    pub fn return_guard(&self, guard: Guard) {
        self.free_guards.lock().unwrap_or_else(PoisonError::into_inner).push(guard);
    }
}

/// A kernel of one parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Object);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Starts a grid of so many columns and rows of blocks.
    ///
    /// # Safety
    /// `parameter` has the layout that the kernel expects, and the memory that it names lasts until the kernel ends.
    /// The stream's context is the kernel's, and is current.
    pub unsafe fn launch<T>(self, (columns, rows): (u32, u32), stream: &Stream, parameter: &T) -> Result<()> {
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast()];
        let (gpu, stream, parameters, extra) = (stream.gpu, stream.raw(), parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the call only copies the parameter, and the caller vouches for the rest.
        unsafe {
            gpu.api().launch(self.0, columns, rows, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, parameters, extra).check()
        }
    }
}
