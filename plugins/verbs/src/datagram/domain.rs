//! A datagram device for each port of each adapter.

use std::marker::PhantomData;
use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Device, DeviceFlags, Operation, Result, Setting, Values};

use super::protocol::MAX_FRAME;
use super::{Driver, Port};
use crate::Site;
use crate::device::{capabilities, discover};
use crate::memory::Registrar;

/// An empty poll: a lock, and a look at one completion queue.
const POLL_NS: u32 = 40;
/// What a core moves when it copies each byte twice and handles each datagram.
const CORE_GBS: f64 = 3.0;
/// What the headers and the acknowledgements leave of the bandwidth of a connected queue pair's frames.
const PAYLOAD_SHARE: f64 = 0.9;

/// What the workers on one port of an adapter share: `export_plugin!(transport "name": Domain<MyDriver>)`.
pub struct Domain<D> {
    site: Arc<Site>,
    driver: PhantomData<fn() -> D>,
}

impl<D: Driver> Domain<D> {
    fn device(name: &str, site: Site) -> Device<Self> {
        let site = Arc::new(site);
        let mut claims = capabilities(&site, &D::PROFILE, &Registrar::new(&site, &D::PROFILE));
        claims.retain(|claim| claim.operation == Operation::FRAMES);
        for frames in &mut claims {
            frames.max_size = MAX_FRAME as u64;
            frames.bandwidth_gbs = (frames.bandwidth_gbs * PAYLOAD_SHARE).min(CORE_GBS);
        }
        Device::usable(name, Domain { site, driver: PhantomData }, claims)
    }
}

impl<D: Driver> plugin::Domain for Domain<D> {
    type Port = Port<D>;

    const SETTINGS: &'static [Setting] = crate::settings!();

    fn discover(values: &Values) -> Result<Vec<Device<Self>>> {
        let mut devices = discover(values, |name, site| Ok(D::drives(&site).then(|| Self::device(name, site))))?;
        for device in &mut devices {
            (device.flags, device.poll_ns) =
                (D::PROFILE.flags | DeviceFlags::NETWORK | DeviceFlags::AUTHENTICATED, POLL_NS);
        }
        Ok(devices)
    }

    fn open_port(&self) -> Result<Port<D>> {
        // SAFETY: only the sites that `D` drives become devices.
        unsafe { Port::open(&self.site) }
    }
}
