//! Calling the driver, and turning its statuses into errors.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};
use laneway_plugin_api::{Code, Error, Result};

use crate::api::{self, NOT_READY, SUCCESS, Status};

/// Proof that the driver's library is loaded, and has every function that is needed.
#[derive(Clone, Copy, Debug)]
pub struct Driver(());

impl Driver {
    /// Loads the library, once for the process, without initialising it.
    pub fn load() -> Result<Driver> {
        api::load().map(Driver)
    }
}

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), $crate::api::$function($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(function: &str, status: Status) -> Result<()> {
    if status == SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

/// Makes calls that have nothing to do with a graph that the program may be capturing. By default, a capture on any
/// thread makes queries, waits and allocations fail, and is itself spoilt by them.
pub(crate) fn beside_captures<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps the thread's mode with the variable's, or fails and changes nothing.
    let mut exchange = || unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) } == SUCCESS;
    let is_relaxed = exchange();
    let outcome = work();
    if is_relaxed {
        exchange();
    }
    outcome
}

/// Reads the answer to a query: whether the work has finished.
pub(crate) fn is_finished(function: &str, status: Status) -> Result<bool> {
    if status == NOT_READY { Ok(false) } else { check(function, status).map(|()| true) }
}

#[cold]
fn failure(function: &str, status: Status) -> Error {
    let mut name = ptr::null();
    // SAFETY: the driver gives a static string, or null.
    let name = unsafe {
        api::cuGetErrorName(status, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    let between_gpus = [
        CUresult::CUDA_ERROR_INVALID_DEVICE,
        CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
        CUresult::CUDA_ERROR_TOO_MANY_PEERS,
    ];
    let code = match status {
        _ if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status => Code::Exhausted,
        _ if between_gpus.map(|it| it as Status).contains(&status) => Code::RefusedClasses,
        _ => Code::Failed,
    };
    code.because(format!("{function} failed with {} ({status})", name.to_string_lossy()))
}
