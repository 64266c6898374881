//! The kernels, which ship as PTX and are loaded into a context on first use.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{CUfunction, CUstream};
use laneway_plugin_api::Result;

use crate::driver::call;

pub(crate) const THREADS_PER_BLOCK: u32 = 256;

const COPY: &str = concat!(include_str!("../kernels/copy.ptx"), "\0");
const REDUCE: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// The kernels that copy the pieces in a short parameter, in a long one, and in a table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyKernels {
    pub few: Kernel,
    pub list: Kernel,
    pub table: Kernel,
}

pub(crate) fn load_copy() -> Result<CopyKernels> {
    load(COPY, [c"copy_few", c"copy_list", c"copy_table"]).map(|[few, list, table]| CopyKernels { few, list, table })
}

pub(crate) fn load_reduce() -> Result<Kernel> {
    load(REDUCE, [c"reduce"]).map(|[kernel]| kernel)
}

/// Loads PTX that ends with a zero into the current context, for good.
fn load<const N: usize>(text: &str, names: [&CStr; N]) -> Result<[Kernel; N]> {
    let (mut module, mut kernels) = (ptr::null_mut(), [Kernel(ptr::null_mut()); N]);
    // SAFETY: all the texts end with a zero.
    unsafe {
        call!(cuModuleLoadData(&mut module, text.as_ptr().cast()))?;
        for (kernel, name) in kernels.iter_mut().zip(names) {
            call!(cuModuleGetFunction(&mut kernel.0, module, name.as_ptr()))?;
        }
    }
    Ok(kernels)
}

/// A kernel of one parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(CUfunction);

impl Kernel {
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
