//! The domain of a connected transport.

use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Device, DeviceFlags, Pointer, Registration, Result, Setting, Span, Values};

use crate::device::{POLL_NS, capabilities, discover};
use crate::memory::Registrar;
use crate::{DataPath, Port, Site};

/// What the workers on one port of an adapter share: `export_plugin!(transport "name": Domain<MyDataPath>)`.
pub struct Domain<P: DataPath> {
    site: Arc<Site>,
    registrar: Registrar,
    options: P::Options,
}

impl<P: DataPath> Domain<P> {
    fn device(name: &str, site: Site, values: &Values) -> Result<Option<Device<Self>>> {
        let Some((profile, options)) = P::assess(&site, values)? else { return Ok(None) };
        let site = Arc::new(site);
        let registrar = Registrar::new(&site, &profile);
        let paging = if registrar.pages_on_demand { DeviceFlags::ON_DEMAND } else { DeviceFlags::default() };
        let capabilities = capabilities(&site, &profile, &registrar);
        let mut device = Device::usable(name, Domain { site, registrar, options }, capabilities);
        (device.flags, device.poll_ns) = (profile.flags | paging | DeviceFlags::LOCAL_WRITE, POLL_NS);
        Ok(Some(device))
    }
}

impl<P: DataPath> plugin::Domain for Domain<P> {
    type Port = Port<P>;

    const SETTINGS: &'static [Setting] = P::SETTINGS;

    fn discover(values: &Values) -> Result<Vec<Device<Self>>> {
        let mut devices = discover(values, |name, site| Self::device(name, site, values))?;
        for device in &mut devices {
            device.flags = device.flags | DeviceFlags::NETWORK | DeviceFlags::RELAYED;
        }
        Ok(devices)
    }

    fn open_port(&self) -> Result<Port<P>> {
        Port::open(&self.site, &self.options)
    }

    unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        // SAFETY: the host keeps the memory valid until it is deregistered.
        unsafe { self.registrar.register(memory, about, access) }
    }

    fn deregister(&self, registration: u64) {
        // SAFETY: the host ends each registration once.
        unsafe { Registrar::deregister(registration) }
    }
}
