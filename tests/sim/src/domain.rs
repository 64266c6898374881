//! The domains of both plugins, which differ only in their ports.

use std::marker::PhantomData;

use laneway_plugin_api::{
    Class, Code, Device, Domain, Key, Operation, Pointer, Port, Registration, Result, Setting, SettingKind, Span,
    Values,
};

use crate::memory::Registered;
use crate::state::{Shared, Site, lock};
use crate::{Call, world};

/// The port of one of the two plugins.
pub(crate) trait Role: Port {
    const IS_ENGINE: bool;

    fn open(state: Shared, site: Site) -> Self;
}

pub(crate) struct SimDomain<P> {
    state: Shared,
    site: Site,
    role: PhantomData<fn() -> P>,
}

impl<P: Role> Domain for SimDomain<P> {
    type Port = P;

    const SETTINGS: &'static [Setting] =
        &[Setting::new("world", SettingKind::Count, "0", "The id of the test's world, or 0 for no devices.")];
    const LISTENS: bool = !P::IS_ENGINE;

    fn discover(settings: &Values) -> Result<Vec<Device<Self>>> {
        let id = settings.number("world");
        if id == 0 {
            return Ok(Vec::new());
        }
        let shared = world::find(id).ok_or_else(|| Code::Invalid.because(format!("no live world has the id {id}")))?;
        let mut state = lock(&shared);
        let domain = state.next_serial();
        let own = state.devices.iter().enumerate().filter(|(_, device)| device.is_engine == P::IS_ENGINE);
        let devices = own.map(|(at, device)| {
            let domain = SimDomain { state: shared.clone(), site: Site { device: at, domain }, role: PhantomData };
            let mut found = Device::usable(&device.spec.name, domain, device.spec.capabilities.clone());
            (found.flags, found.staging) = (device.spec.flags, device.spec.staging.clone());
            found
        });
        Ok(devices.collect())
    }

    fn open_port(&self) -> Result<P> {
        Ok(P::open(self.state.clone(), self.site))
    }

    fn query(&self, address: u64, _dmabuf: bool) -> Option<Pointer> {
        lock(&self.state).memory.describe(address).filter(|_| P::IS_ENGINE)
    }

    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        let mut state = lock(&self.state);
        let spec = &state.devices[self.site.device].spec;
        let maps = class.is_host() && spec.capabilities.iter().any(|claim| claim.operation == Operation::MAP);
        if !maps && !spec.staging.contains(class) {
            return Err(state.violation(self.site, format!("{class} is not among its staging classes")));
        }
        state.strike(self.site, Call::Allocate)?;
        state.count(self.site, Call::Allocate, (*class, *class), length as u64);
        state.add_allocation(Some(self.site), *class, length)
    }

    unsafe fn free(&self, memory: Span) {
        let mut state = lock(&self.state);
        if state.memory.retire(Some(self.site), memory).is_none() {
            state.violation(self.site, "memory was freed that is no live allocation of this domain");
        }
    }

    unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        let mut state = lock(&self.state);
        state.side(self.site, &[memory], Some(about.class))?;
        state.strike(self.site, Call::Register)?;
        state.count(self.site, Call::Register, (about.class, about.class), memory.length as u64);
        let handle = state.next_serial();
        state
            .memory
            .registrations
            .insert(handle, Registered { site: self.site, span: memory, access, pins: P::IS_ENGINE });
        Ok(Registration { handle, key: key_of(handle) })
    }

    fn map(&self, key: &Key) -> Result<Span> {
        let known = lock(&self.state).memory.registrations.get(&serial_in(key)).copied();
        known.map(|known| known.span).ok_or_else(|| Code::Denied.because("the key is revoked"))
    }

    fn deregister(&self, registration: u64) {
        let mut state = lock(&self.state);
        if state.memory.registrations.remove(&registration).is_none_or(|known| known.site != self.site) {
            state.violation(self.site, "a registration was ended that is no live one of this domain");
        }
    }

    unsafe fn grant(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        lock(&self.state).grant(self.site, memory, about.class, access)
    }

    fn revoke(&self, grant: u64) -> bool {
        lock(&self.state).revoke(self.site, grant)
    }

    fn attach(&self, key: &Key) -> Result<u64> {
        lock(&self.state).attach(self.site, key)
    }

    unsafe fn detach(&self, attachment: u64) {
        lock(&self.state).detach(self.site, attachment);
    }
}

/// The key or ticket that names a registration or an offer.
pub(crate) fn key_of(serial: u64) -> Key {
    Key::new(&serial.to_le_bytes()).unwrap_or(Key::EMPTY)
}

/// The reverse of [`key_of`]; zero, which names nothing, for any other key.
pub(crate) fn serial_in(key: &Key) -> u64 {
    key.as_bytes().try_into().map_or(0, u64::from_le_bytes)
}
