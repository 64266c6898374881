//! The same machine as `libamdhip64.so.6`, with the parts of HSA and hipRTC that go with that.
//!
//! Most functions call their CUDA counterparts, and are counted and made to fail under those names. The rest have the
//! quirks that AMD's source shows, each beside its function. These hold for all:
//!
//! - Any call initialises the machine.
//! - A thread has a device, which is 0 at first, and no context.
//! - An error stays with the thread until `hipGetLastError` takes it, as from ROCm 7 on.

use std::cell::Cell;
use std::ffi::c_char;

use crate::contexts::*;
use crate::state::{INVALID_DEVICE, NOT_READY, Result, lock, require};

/// Defines HIP functions, whose bodies run with the primary context of the thread's device current.
macro_rules! hip_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "only some bodies need it")]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: HIP asks of its caller what CUDA does.
            $crate::hip::call(|| unsafe {
                $body
                Ok(())
            })
        }
    )*};
}

/// Defines those that are no more than their counterparts.
macro_rules! hip_aliases {
    ($($name:ident = $counterpart:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        hip_functions! {$(fn $name($($argument: $type),*) { $crate::hip::status($counterpart($($argument),*))?; })*}
    };
}

mod kernels;
mod memory;
mod streams;

/// `HSA_AMD_LINK_INFO_TYPE_PCIE` and `HSA_AMD_LINK_INFO_TYPE_XGMI`.
const LINKS: [u32; 2] = [2, 4];
const HSA_NOT_INITIALIZED: u32 = 0x100b;

thread_local! {
    static DEVICE: Cell<u32> = const { Cell::new(0) };
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
}

fn status(status: u32) -> Result {
    require(status == 0, status)
}

fn call(body: impl FnOnce() -> Result) -> u32 {
    let is_running = lock().machine.is_some();
    // SAFETY: the call has no conditions.
    let started = if is_running { Ok(()) } else { status(unsafe { cuInit(0) }) };
    let context = started.and_then(|()| lock().primary_or_new(DEVICE.get()));
    let failure = context.and_then(|context| within(context, body)).err();
    failure.filter(|&it| it != NOT_READY).inspect(|&it| LAST_ERROR.set(it));
    failure.unwrap_or(0)
}

/// Blocks until the thread's device has done all its work.
fn finish_device() -> Result {
    let mut driver = lock();
    let end = driver.end_of_context(driver.current()?.0);
    driver.finish(&end)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(_: u32) -> *const c_char {
    c"the stand-in's error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    call(|| Ok(()));
    LAST_ERROR.take()
}

/// It is the only call that tells whether the machine runs, and leaves it as it is.
#[unsafe(no_mangle)]
extern "C" fn hsa_system_get_info(_major_version: u32, value: &mut u16) -> u32 {
    *value = 1;
    if lock().machine.is_some() { 0 } else { HSA_NOT_INITIALIZED }
}

hip_aliases! {
    hipDeviceCanAccessPeer = cuDeviceCanAccessPeer(can: &mut u32, device: u32, peer: u32);
    hipDeviceGet = cuDeviceGet(device: &mut u32, ordinal: u32);
    hipDeviceGetPCIBusId = cuDeviceGetPCIBusId(address: &mut [u8; 13], room: u32, device: u32);
    hipGetDeviceCount = cuDeviceGetCount(count: &mut u32);
}

hip_functions! {
    fn hipGetDevice(device: &mut u32) {
        *device = DEVICE.get();
    }

    fn hipSetDevice(device: u32) {
        lock().gpu(device).map(|_| DEVICE.set(device))?;
    }

    // A device is active from its first allocation or stream on.
    fn hipDevicePrimaryCtxGetState(device: u32, flags: &mut u32, is_active: &mut u32) {
        (*flags, *is_active) = (0, lock().active.contains(&device).into());
    }

    // A GPU with no serial number has this one.
    fn hipDeviceGetUuid(uuid: &mut [u8; 16], _device: u32) {
        *uuid = *b"XX\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    }

    fn hipDeviceEnablePeerAccess(peer: u32, flags: u32) {
        let context = lock().primary_or_new(peer)?;
        status(cuCtxEnablePeerAccess(context, flags))?;
    }

    // Atomics cross PCIe too, so only this tells the two kinds of link apart.
    fn hipExtGetLinkTypeAndHopCount(from: u32, to: u32, kind: &mut u32, hops: &mut u32) {
        let driver = require(from != to, INVALID_DEVICE).map(|()| lock())?;
        (*kind, *hops) = (LINKS[usize::from(driver.machine().has_nvlink(driver.gpu(from)?, driver.gpu(to)?))], 1);
    }
}
