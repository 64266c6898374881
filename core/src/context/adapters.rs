//! Registering a region with the adapters that let peers reach it directly.

use laneway_plugin_api::{Capability, Class, Operation, Registration, Span};

use super::{OpenDevice, Shared};
use crate::memory::{Access, Adapters, Registered};
use crate::{Error, Result};

/// Keeps a key under 1 KiB, which some runtimes need. Peers on further devices go through the target's worker.
const MAX_ADAPTERS: usize = 12;

impl Shared {
    /// Registers a region wherever an adapter can serve it.
    ///
    /// # Safety
    /// The memory must outlive the registrations.
    pub unsafe fn open_to_adapters(
        &self,
        span: Span,
        class: Class,
        access: Access,
    ) -> Result<(Adapters, Vec<Registered>)> {
        let serves = |it: &Capability| match it.operation {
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
        for device in self.devices.iter().filter(|device| span.length > 0 && has(device, &|_| true)).take(MAX_ADAPTERS)
        {
            let (plugin, name) = (&device.model.plugin, &device.model.name);
            let does_atomics = has(device, &|it| it.operation == Operation::ATOMIC)
                && adapters.atomics.as_ref().is_none_or(|chosen| chosen == name);
            let rights = access.0 & (Registration::READ | Registration::WRITE);
            let rights = rights | if does_atomics { Registration::ATOMIC } else { 0 };
            // SAFETY: the caller vouches for the memory.
            match unsafe { Registered::new(&self.engines, &device.domain, span, class, rights) } {
                Ok(registered) => {
                    adapters.atomics = adapters.atomics.or_else(|| does_atomics.then(|| name.clone()));
                    adapters.keys.push((plugin.clone(), name.clone(), registered.made.key.as_bytes().into()));
                    registrations.push(registered);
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
