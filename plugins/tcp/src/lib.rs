//! Laneway's TCP transport: a device for each network interface, and a TCP connection for each link.
//!
//! `net` decides which addresses reach which, `link` turns one socket into frames, `port` schedules a worker's links,
//! and `sys` wraps the system calls. `docs/tcp.md` describes the mechanism and its settings.

mod costs;
mod link;
mod net;
mod pool;
mod port;
mod settings;
mod sys;

use std::sync::Arc;

use laneway_plugin_api::{Code, Device, DeviceFlags, Domain, Result, Setting, SpareDescriptor, Values, export_plugin};

use net::Site;
use port::TcpPort;
use settings::Settings;
use sys::Interface;

export_plugin!(transport "tcp": TcpDomain);

/// What the workers on one interface share.
struct TcpDomain {
    site: Arc<Site>,
    settings: Settings,
    spare: Arc<SpareDescriptor>,
}

impl Domain for TcpDomain {
    type Port = TcpPort;

    const SETTINGS: &'static [Setting] = settings::DECLARED;
    const LISTENS: bool = true;

    fn discover(values: &Values) -> Result<Vec<Device<TcpDomain>>> {
        let settings = Settings::read(values)?;
        let interfaces = sys::interfaces().map_err(|cause| Code::Failed.while_doing("list the interfaces", cause))?;
        Ok(interfaces.into_iter().map(|interface| device(interface, &settings)).collect())
    }

    fn open_port(&self) -> Result<TcpPort> {
        TcpPort::open(self.site.clone(), &self.settings, self.spare.clone())
    }
}

fn device(interface: Interface, settings: &Settings) -> Device<TcpDomain> {
    let name = interface.name.clone();
    let flags =
        if interface.is_loopback { DeviceFlags::NETWORK | DeviceFlags::SAME_HOST } else { DeviceFlags::NETWORK };
    let mut device = match Site::of(interface) {
        Ok(site) => {
            let capabilities = costs::capabilities(&site.interface);
            let domain = TcpDomain { site: Arc::new(site), settings: settings.clone(), spare: Arc::default() };
            Device::usable(name, domain, capabilities)
        }
        Err(problem) => Device::unusable(name, problem),
    };
    device.flags = flags;
    device.poll_ns = costs::POLL_NS;
    device
}
