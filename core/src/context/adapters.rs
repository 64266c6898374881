//! Opening a region to the plugins by which peers reach it with no help from its owner.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation, Pointer, Registration, Span};

use super::{OpenDevice, Shared};
use crate::memory::{Access, Adapters, Attachment, Grant, Key, Registered};
use crate::wire::Bytes;
use crate::{Error, Result};

/// Keeps a key under 1 KiB, which some runtimes need. Peers on further devices go through the target's worker.
const MAX_ADAPTERS: usize = 12;

impl Shared {
    /// The devices that make direct accesses to memory of this class.
    fn direct_devices(&self, class: Class) -> impl Iterator<Item = &OpenDevice> {
        let serves = move |it: &Capability| it.operation == Operation::DIRECT && it.source.admits(&class);
        self.devices.iter().filter(move |device| device.model.capabilities.iter().any(serves))
    }

    /// Grants a region to peers on this host, if a plugin can. Also returns that one's name, and its key.
    ///
    /// # Safety
    /// The memory must stay valid until the grant has ended.
    pub unsafe fn grant(&self, span: Span, class: Class, access: Access) -> Option<(Grant, (String, Bytes))> {
        let rights = access.0 & (Registration::READ | Registration::WRITE);
        self.direct_devices(class).filter(|_| span.length > 0 && rights != 0).find_map(
            |OpenDevice { domain, model, .. }| {
                let found = (!class.is_host()).then(|| self.engines.query(span.address, false)).flatten();
                // SAFETY: the caller vouches for the memory.
                let granted =
                    unsafe { Grant::new(domain, span, &found.map_or(Pointer::of(class, span), |it| it.1), rights) };
                let fall = || format!("{} refused a region, so its owner must poll to serve it", model.plugin);
                let (grant, key) = granted.inspect_err(|cause| self.warn_once(&fall(), cause)).ok()?;
                Some((grant, (model.plugin.clone(), key)))
            },
        )
    }

    /// The way to a peer's granted region, unless a forced route rules that out.
    pub fn attachment(&self, key: &Key) -> Option<Attachment> {
        let (plugin, bytes) = key.granted.as_ref().filter(|_| self.access_policy.route.is_none())?;
        let device = self.direct_devices(key.class).find(|device| device.model.plugin == *plugin)?;
        Some(Attachment::new(device.domain.clone(), laneway_plugin_api::Key::new(bytes)?))
    }

    /// Registers a region wherever an adapter can serve it.
    ///
    /// # Safety
    /// The memory must outlive the registrations.
    pub unsafe fn open_to_adapters(
        &self,
        span: Span,
        class: Class,
        access: Access,
    ) -> Result<(Adapters, Vec<Arc<Registered>>)> {
        let serves = |it: &Capability| match it.operation {
            _ if access.has(Access::WITHIN_HOST) => false,
            Operation::PUT => access.has(Access::WRITE) && it.destination.admits(&class),
            Operation::GET => access.has(Access::READ) && it.source.admits(&class),
            Operation::ATOMIC => access.has(Access::ADAPTER_ATOMIC) && it.destination.admits(&class),
            _ => false,
        };
        let has = |device: &OpenDevice, wanted: &dyn Fn(&Capability) -> bool| {
            device
                .model
                .capabilities
                .iter()
                .any(|it| it.flags & Capability::REGISTERED != 0 && serves(it) && wanted(it))
        };
        let base = span.address.expose_provenance() as u64;
        let (mut adapters, mut registrations) = (Adapters { base, class, atomics: None, keys: Vec::new() }, Vec::new());
        let mut refusal = String::from("no adapter here has them");
        let willing = self.devices.iter().filter(|device| !device.model.has(DeviceFlags::NO_REGIONS));
        for device in willing.filter(|device| span.length > 0 && has(device, &|_| true)).take(MAX_ADAPTERS) {
            let (plugin, name) = (&device.model.plugin, &device.model.name);
            let does_atomics = has(device, &|it| it.operation == Operation::ATOMIC)
                && !device.lacks_a_port.load(Ordering::Relaxed)
                && adapters.atomics.as_ref().is_none_or(|chosen| chosen == name);
            let rights = access.0 & (Registration::READ | Registration::WRITE);
            let rights = rights | if does_atomics { Registration::ATOMIC } else { 0 };
            // SAFETY: the caller vouches for the memory.
            match unsafe { Registered::new(&self.engines, &device.domain, span, class, rights) } {
                Ok(registered) => {
                    adapters.atomics = adapters.atomics.or_else(|| does_atomics.then(|| name.clone()));
                    adapters.keys.push((plugin.clone(), name.clone(), registered.made.key.as_bytes().into()));
                    registrations.push(Arc::new(registered));
                }
                Err(cause) => {
                    self.warn_once(
                        &format!("{plugin}/{name} refused a region, so its owner must poll to serve it"),
                        &cause,
                    );
                    refusal = format!("{plugin}/{name}: {cause}");
                }
            }
        }
        if access.has(Access::ADAPTER_ATOMIC) && adapters.atomics.is_none() && span.length > 0 {
            return Err(Error::failed(format_args!("cannot open the region to an adapter's atomics: {refusal}")));
        }
        Ok((adapters, registrations))
    }
}
