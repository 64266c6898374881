//! The table's calls on a plugin as a whole and on its domains.

use std::sync::Mutex;

use super::port::Opened;
use super::{answer, guard, guard_unit};
use crate::abi::{self, Array, Bytes, Handle, Host, RawDevice, RawSetting, RawValue, Status};
use crate::{Class, Code, Device, Domain, Key, Pointer, Registration, Result, Setting, Span, Value, Values, logging};

pub(super) extern "C" fn settings<D: Domain>() -> Array<RawSetting> {
    /// The C form of each plugin's settings in this library, made once and kept for good.
    struct Made(Vec<(&'static [Setting], Vec<RawSetting>)>);
    // SAFETY: the pointers inside lead to immutable statics.
    unsafe impl Send for Made {}
    static MADE: Mutex<Made> = Mutex::new(Made(Vec::new()));

    let Made(made) = &mut *MADE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some((_, raw)) = made.iter().find(|(declared, _)| std::ptr::eq(*declared, D::SETTINGS)) {
        return Array::new(raw);
    }
    let raw: Vec<_> = D::SETTINGS.iter().map(Setting::to_raw).collect();
    let array = Array::new(&raw);
    made.push((D::SETTINGS, raw));
    array
}

pub(super) unsafe extern "C" fn discover<D: Domain, const IS_NAMED: bool>(
    host: *const Host,
    values: Array<RawValue>,
    devices: *mut RawDevice,
    stride: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the host keeps the ABI, so `devices` has `*count` entries at this stride.
    guard(|| unsafe {
        logging::attach(*host);
        let parsed = |raw: &RawValue| Value { number: raw.number, last: raw.last, text: raw.text.to_text() };
        let values = values.to_vec().iter().map(parsed).collect();
        let mut found = D::discover(&Values { declared: D::SETTINGS, values, is_named: IS_NAMED })?;
        // If some must be left out, let it be those that cannot be used.
        found.sort_by_key(|device| device.domain.is_err());
        found.truncate(*count);
        *count = found.len();
        for (at, device) in found.into_iter().enumerate() {
            devices.byte_add(at * stride).write(leak(device));
        }
        Ok(abi::DONE)
    })
}

/// Moves a device to the heap, from where [`close`] takes it back.
fn leak<D>(device: Device<D>) -> RawDevice {
    RawDevice {
        name: Bytes::new(device.name.as_bytes()),
        problem: device.domain.as_ref().err().map_or(Bytes::EMPTY, |problem| Bytes::new(problem.as_bytes())),
        flags: device.flags.0,
        poll_ns: device.poll_ns,
        capabilities: Array::new(&device.capabilities),
        staging: Array::new(&device.staging),
        domain: Box::into_raw(Box::new(device)).cast(),
    }
}

/// # Safety
/// `domain` must come from [`leak`] for this `D`, and stay open for `'a`.
unsafe fn opened<'a, D>(domain: Handle) -> Result<&'a D> {
    // SAFETY: the caller vouches for the handle.
    let device = unsafe { &*domain.cast::<Device<D>>() };
    device.domain.as_ref().map_err(|problem| Code::Invalid.because(problem.clone()))
}

pub(super) unsafe extern "C" fn close<D: Domain>(domain: Handle) {
    // SAFETY: the host closes each domain once, and never uses it again.
    guard_unit(|| drop(unsafe { Box::from_raw(domain.cast::<Device<D>>()) }));
}

pub(super) unsafe extern "C" fn open_port<D: Domain>(domain: Handle, port: *mut Handle) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(port, Opened::leak(opened::<D>(domain)?.open_port()?)) })
}

pub(super) unsafe extern "C" fn query<D: Domain>(
    domain: Handle,
    address: u64,
    dmabuf: u32,
    found: *mut Pointer,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe {
        let Ok(domain) = &(*domain.cast::<Device<D>>()).domain else { return Ok(Code::Unsupported as Status) };
        if let Some(range) = domain.host_range(address) {
            return answer(found, Pointer::of(Class::HOST, range)).map(|_| abi::HOST_RANGE);
        }
        match domain.query(address, dmabuf != 0) {
            Some(pointer) => answer(found, pointer),
            None => Ok(Code::Unsupported as Status),
        }
    })
}

pub(super) unsafe extern "C" fn allocate<D: Domain>(
    domain: Handle,
    class: *const Class,
    length: usize,
    memory: *mut Span,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(memory, opened::<D>(domain)?.allocate(&*class, length)?) })
}

pub(super) unsafe extern "C" fn free<D: Domain>(domain: Handle, memory: Span) {
    // SAFETY: the host keeps the ABI, and frees only what this domain allocated.
    guard(|| unsafe { opened::<D>(domain).map(|domain| domain.free(memory)).map(|()| abi::DONE) });
}

pub(super) unsafe extern "C" fn register<D: Domain>(
    domain: Handle,
    memory: Span,
    about: *const Pointer,
    access: u32,
    made: *mut Registration,
) -> Status {
    // SAFETY: the host keeps the ABI, and keeps the memory valid while it is registered.
    guard(|| unsafe { answer(made, opened::<D>(domain)?.register(memory, &*about, access)?) })
}

pub(super) unsafe extern "C" fn deregister<D: Domain>(domain: Handle, registration: u64) {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { opened::<D>(domain) }.map(|domain| domain.deregister(registration)).map(|()| abi::DONE));
}

pub(super) unsafe extern "C" fn map<D: Domain>(domain: Handle, key: *const Key, memory: *mut Span) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(memory, opened::<D>(domain)?.map(&*key)?) })
}

pub(super) unsafe extern "C" fn unmap<D: Domain>(domain: Handle, memory: Span) {
    // SAFETY: the host keeps the ABI, and unmaps only what this domain mapped.
    guard(|| unsafe { opened::<D>(domain).map(|domain| domain.unmap(memory)).map(|()| abi::DONE) });
}

pub(super) unsafe extern "C" fn grant<D: Domain>(
    domain: Handle,
    memory: Span,
    about: *const Pointer,
    access: u32,
    made: *mut Registration,
) -> Status {
    // SAFETY: the host keeps the ABI, and keeps the memory valid while it is granted.
    guard(|| unsafe { answer(made, opened::<D>(domain)?.grant(memory, &*about, access)?) })
}

pub(super) unsafe extern "C" fn revoke<D: Domain>(domain: Handle, grant: u64) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| Ok(if unsafe { opened::<D>(domain) }?.revoke(grant) { abi::DONE } else { abi::BUSY }))
}

pub(super) unsafe extern "C" fn attach<D: Domain>(domain: Handle, key: *const Key, attachment: *mut u64) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(attachment, opened::<D>(domain)?.attach(&*key)?) })
}

pub(super) unsafe extern "C" fn identify<D: Domain>(domain: Handle, class: *const Class, device: *mut u64) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(device, opened::<D>(domain)?.identify(&*class)?) })
}

pub(super) unsafe extern "C" fn detach<D: Domain>(domain: Handle, attachment: u64) {
    // SAFETY: the host keeps the ABI, and detaches only what this domain attached.
    guard(|| unsafe { opened::<D>(domain).map(|domain| domain.detach(attachment)).map(|()| abi::DONE) });
}
