//! Devices and contexts.

use std::cell::RefCell;
use std::ffi::c_char;

use crate::machine::{MULTIPROCESSORS, Machine};
use crate::plain_copies::SYNC_MEMOPS;
use crate::state::{
    Driver, INVALID_CONTEXT, INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, PEER_ACCESS_ALREADY_ENABLED,
    PEER_ACCESS_UNSUPPORTED, Result, require,
};

thread_local!(static CURRENT: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

pub struct Context {
    pub ordinal: u32,
    is_primary: bool,
    pub flags: u32,
    /// The error that has killed it.
    pub fault: Option<u32>,
}

impl Driver {
    pub fn machine(&self) -> &Machine {
        self.machine.as_ref().unwrap()
    }

    pub fn gpu(&self, ordinal: u32) -> Result<u8> {
        self.machine.as_ref().and_then(|machine| machine.visible.get(ordinal as usize)).copied().ok_or(INVALID_DEVICE)
    }

    /// The thread's context and its GPU's ordinal, if it is alive.
    pub fn current(&self) -> Result<(u64, u32)> {
        let handle = CURRENT.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
        self.is_alive(handle).map(|()| (handle, self.contexts[&handle].ordinal))
    }

    pub fn is_alive(&self, context: u64) -> Result {
        self.contexts[&context].fault.map_or(Ok(()), Err)
    }

    fn add_context(&mut self, ordinal: u32, is_primary: bool) -> Result<u64> {
        let handle = self.gpu(ordinal).map(|_| self.new_handle())?;
        let flags = self.primary_flags.get(&ordinal).filter(|_| is_primary).copied().unwrap_or(0);
        self.contexts.insert(handle, Context { ordinal, is_primary, flags, fault: None });
        Ok(handle)
    }

    fn primary(&self, ordinal: u32) -> Option<u64> {
        self.contexts.iter().find(|(_, it)| it.is_primary && it.ordinal == ordinal).map(|(&handle, _)| handle)
    }

    pub fn primary_or_new(&mut self, ordinal: u32) -> Result<u64> {
        self.primary(ordinal).map_or_else(|| self.add_context(ordinal, true), Ok)
    }

    fn set_flags(&mut self, context: u64, flags: u32) -> Result {
        if flags & !self.contexts[&context].flags & SYNC_MEMOPS != 0 {
            self.finish(&self.end_of_context(context))?;
        }
        self.contexts.get_mut(&context).unwrap().flags = flags;
        Ok(())
    }
}

pub fn within<T>(context: u64, work: impl FnOnce() -> T) -> T {
    CURRENT.with_borrow_mut(|stack| stack.push(context));
    let outcome = work();
    CURRENT.with_borrow_mut(Vec::pop);
    outcome
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(_: u32, name: &mut *const c_char) -> u32 {
    *name = c"the stand-in's error".as_ptr();
    0
}

functions! {
    fn cuInit(driver, _flags: u32) {
        let machine = Machine::from_environment();
        require(!machine.visible.is_empty(), NO_DEVICE)?;
        if driver.machine.is_none() {
            driver.machine = Some(machine);
            std::thread::spawn(crate::streams::run_for_ever);
        }
    }

    fn cuDeviceGet(driver, device: &mut u32, ordinal: u32) {
        *device = driver.gpu(ordinal).map(|_| ordinal)?;
    }

    fn cuDeviceGetCount(driver, count: &mut u32) {
        *count = driver.machine().visible.len() as u32;
    }

    // The only attribute is the number of multiprocessors.
    fn cuDeviceGetAttribute(_, value: &mut u32, name: u32, _device: u32) {
        *value = require(name == 16, INVALID_VALUE).map(|()| MULTIPROCESSORS)?;
    }

    fn cuDeviceCanAccessPeer(driver, can: &mut u32, device: u32, peer: u32) {
        *can = (device != peer && driver.machine().has_access(driver.gpu(device)?, driver.gpu(peer)?)).into();
    }

    // The only attribute is whether atomics cross the link.
    fn cuDeviceGetP2PAttribute(driver, value: &mut u32, name: u32, from: u32, to: u32) {
        require(from != to, INVALID_DEVICE).and(require(name == 3, INVALID_VALUE))?;
        *value = driver.machine().has_nvlink(driver.gpu(from)?, driver.gpu(to)?).into();
    }

    fn cuCtxEnablePeerAccess(driver, peer: u64, _flags: u32) {
        let (from, to) = (driver.current()?.1, driver.contexts.get(&peer).ok_or(INVALID_CONTEXT)?.ordinal);
        require(driver.machine().has_access(driver.gpu(from)?, driver.gpu(to)?), PEER_ACCESS_UNSUPPORTED)?;
        require(driver.peer_access.insert((from, to)), PEER_ACCESS_ALREADY_ENABLED)?;
    }

    // The GPUs of the software adapter's DGX, in capitals as the driver has them.
    fn cuDeviceGetPCIBusId(driver, address: &mut [u8; 13], _room: u32, device: u32) {
        let bus = [0x14, 0x24, 0x34, 0x44, 0x94, 0xa4, 0xb4, 0xc4][driver.gpu(device)? as usize % 8];
        address.copy_from_slice(format!("0000:{bus:02X}:00.0\0").as_bytes());
    }

    fn cuDeviceGetUuid_v2(driver, uuid: &mut [u8; 16], device: u32) {
        *uuid = Machine::uuid(driver.gpu(device)?);
    }

    fn cuDevicePrimaryCtxRetain(driver, context: &mut u64, device: u32) {
        *context = driver.primary_or_new(device)?;
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: u32) {
        driver.primary(device).ok_or(INVALID_CONTEXT)?;
    }

    fn cuDevicePrimaryCtxGetState(driver, device: u32, flags: &mut u32, is_active: &mut u32) {
        (*flags, *is_active) = match driver.primary(device) {
            Some(context) => (driver.contexts[&context].flags, 1),
            None => (driver.primary_flags.get(&device).copied().unwrap_or(0), 0),
        };
    }

    fn cuDevicePrimaryCtxSetFlags_v2(driver, device: u32, flags: u32) {
        driver.primary(device).map(|context| driver.set_flags(context, flags)).transpose()?;
        driver.primary_flags.insert(device, flags);
    }

    fn cuCtxGetFlags(driver, flags: &mut u32) {
        *flags = driver.contexts[&driver.current()?.0].flags;
    }

    fn cuCtxSetFlags(driver, flags: u32) {
        driver.set_flags(driver.current()?.0, flags)?;
    }

    fn cuCtxGetId(driver, _current: u64, id: &mut u64) {
        *id = driver.current()?.0;
    }

    fn cuCtxCreate_v2(driver, context: &mut u64, _flags: u32, device: u32) {
        *context = driver.add_context(device, false)?;
        CURRENT.with_borrow_mut(|stack| stack.push(*context));
    }

    fn cuCtxPushCurrent_v2(driver, context: u64) {
        require(driver.contexts.contains_key(&context), INVALID_CONTEXT)?;
        CURRENT.with_borrow_mut(|stack| stack.push(context));
    }

    fn cuCtxPopCurrent_v2(_, context: &mut u64) {
        *context = CURRENT.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
    }

    fn cuCtxGetCurrent(_, context: &mut u64) {
        *context = CURRENT.with_borrow(|stack| stack.last().copied().unwrap_or(0));
    }

    fn cuCtxGetDevice(driver, device: &mut u32) {
        *device = driver.current()?.1;
    }
}
