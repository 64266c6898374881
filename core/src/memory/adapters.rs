//! A region's registrations with the adapters that let peers reach it directly.

use laneway_plugin_api::{Capability, Class, Operation, Registration, Span};
use serde::{Deserialize, Serialize};

use super::{Access, Registered};
use crate::context::{OpenDevice, Shared};
use crate::wire::Bytes;
use crate::{Error, Result};

/// Keeps a key under 1 KiB, which some runtimes need. Peers on further devices go through the target's worker.
const MAX_ADAPTERS: usize = 12;

/// The part of a region's key for adapters.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Adapters {
    pub base: u64,
    pub class: Class,
    /// The device through which all atomics go, unless the CPU does them.
    pub atomics: Option<String>,
    /// A plugin, its device, and its key.
    keys: Vec<(String, String, Bytes)>,
}

impl Adapters {
    /// Registers a region wherever an adapter can serve it.
    ///
    /// # Safety
    /// The memory must outlive the registrations.
    pub unsafe fn open(
        context: &Shared,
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
        for device in
            context.devices.iter().filter(|device| span.length > 0 && has(device, &|_| true)).take(MAX_ADAPTERS)
        {
            let (plugin, name) = (&device.model.plugin, &device.model.name);
            let does_atomics = has(device, &|it| it.operation == Operation::ATOMIC)
                && adapters.atomics.as_ref().is_none_or(|chosen| chosen == name);
            let rights = access.0 & (Registration::READ | Registration::WRITE);
            let rights = rights | if does_atomics { Registration::ATOMIC } else { 0 };
            // SAFETY: the caller vouches for the memory.
            match unsafe { Registered::new(context, &device.domain, span, class, rights) } {
                Ok(registered) => {
                    adapters.atomics = adapters.atomics.or_else(|| does_atomics.then(|| name.clone()));
                    adapters.keys.push((plugin.clone(), name.clone(), registered.made.key.as_bytes().into()));
                    registrations.push(registered);
                }
                Err(cause) => {
                    context.warn_once(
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

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn key_on(&self, plugin: &str, device: &str) -> Option<laneway_plugin_api::Key> {
        let (.., key) = self.keys.iter().find(|it| (it.0.as_str(), it.1.as_str()) == (plugin, device))?;
        laneway_plugin_api::Key::new(key)
    }
}
