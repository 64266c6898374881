//! The kernels, which ship as PTX.

use std::ffi::CStr;
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use cudarc::driver::sys::{CUfunction, CUjitInputType, CUmodule};
use laneway_plugin_api::Result;

use crate::driver::call;
use crate::stream::Stream;

pub(crate) const THREADS_PER_BLOCK: u32 = 256;

pub(crate) const COPY: &str = concat!(include_str!("../kernels/copy.ptx"), "\0");
pub(crate) const REDUCE: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// Compiles PTX that ends with a zero for the current context's GPU. Unlike loading, that waits for no kernel.
pub(crate) fn compile(text: &str) -> Result<Vec<u8>> {
    let (mut link, mut image, mut length) = (ptr::null_mut(), ptr::null_mut(), 0);
    let (kind, name) = (CUjitInputType::CU_JIT_INPUT_PTX, c"laneway".as_ptr());
    let (no_options, no_values) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the text is only read, and the image is copied while the link that owns it lives.
    unsafe {
        call!(cuLinkCreate_v2(0, no_options, no_values, &mut link))?;
        let compiled =
            call!(cuLinkAddData_v2(link, kind, text.as_ptr().cast(), text.len(), name, 0, no_options, no_values))
                .and_then(|()| call!(cuLinkComplete(link, &mut image, &mut length)))
                .map(|()| slice::from_raw_parts(image.cast::<u8>(), length).to_vec());
        call!(cuLinkDestroy(link)).and(compiled)
    }
}

/// Loads what [`compile`] has made into the current context, for good.
fn load<const N: usize>(image: &[u8], names: [&CStr; N]) -> Result<(CUmodule, [Kernel; N])> {
    let (mut module, mut kernels) = (ptr::null_mut(), [Kernel(ptr::null_mut()); N]);
    // SAFETY: the image is the driver's own, and the calls write only their handles.
    unsafe {
        call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
        for (kernel, name) in kernels.iter_mut().zip(names) {
            call!(cuModuleGetFunction(&mut kernel.0, module, name.as_ptr()))?;
        }
    }
    Ok((module, kernels))
}

pub(crate) fn load_reduce(image: &[u8]) -> Result<Kernel> {
    load(image, [c"reduce"]).map(|(_, [kernel])| kernel)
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
    pub fn load(image: &[u8]) -> Result<CopyKernels> {
        let (module, [few, list, table]) = load(image, [c"copy_few", c"copy_list", c"copy_table"])?;
        let (mut first, mut length) = (0, 0);
        // SAFETY: the module is live, and the call writes only the two variables.
        unsafe { call!(cuModuleGetGlobal_v2(&mut first, &mut length, module, c"guards".as_ptr())) }?;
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
pub(crate) struct Kernel(CUfunction);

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
        let (stream, parameters, extra) = (stream.raw(), parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the call only copies the parameter, and the caller vouches for the rest.
        unsafe {
            call!(cuLaunchKernel(self.0, columns, rows, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, parameters, extra))
        }
    }
}
