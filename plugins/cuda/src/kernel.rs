//! The kernels, which ship as PTX and are loaded into a context on first use.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{CUfunction, CUstream};
use laneway_plugin_api::Result;

use crate::driver::call;

pub(crate) const THREADS_PER_BLOCK: u32 = 256;

/// A kernel's name, and its PTX with a zero at the end.
pub(crate) struct Source(&'static CStr, &'static str);

pub(crate) const COPY: Source = Source(c"copy_pieces", concat!(include_str!("../kernels/copy.ptx"), "\0"));
pub(crate) const REDUCE: Source = Source(c"reduce", concat!(include_str!("../kernels/reduce.ptx"), "\0"));

/// A kernel of one parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(CUfunction);

impl Kernel {
    /// Loads a kernel into the current context, for good.
    pub fn load(Source(name, text): &Source) -> Result<Kernel> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both texts end with a zero.
        unsafe {
            call!(cuModuleLoadData(&mut module, text.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        }
        Ok(Kernel(function))
    }

    /// Starts a grid of so many columns and rows of blocks.
    ///
    /// # Safety
    /// `parameter` has the layout that the kernel expects, and the memory that it names lasts until the kernel ends.
    /// The stream is live, and its context is the kernel's and is current.
    pub unsafe fn launch<T>(self, (columns, rows): (u32, u32), stream: CUstream, parameter: &T) -> Result<()> {
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast()];
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the call only copies the parameter, and the caller vouches for the rest.
        unsafe {
            call!(cuLaunchKernel(self.0, columns, rows, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, parameters, extra))
        }
    }
}
