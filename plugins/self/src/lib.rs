//! Laneway's transport from a worker to itself.
//!
//! A port reaches only its own address. Connecting makes a pair of links on that one port, and what is sent on either
//! is copied into the other's inbox, from where the next poll reports it.

mod inbox;
mod port;

use laneway_plugin_api::{Capability, Device, DeviceFlags, Domain, Operation, Result, Values, export_plugin};

export_plugin!(transport "self": Loopback);

struct Loopback;

impl Domain for Loopback {
    type Port = port::LoopbackPort;

    fn discover(_: &Values) -> Result<Vec<Device<Loopback>>> {
        let frames =
            Capability { max_size: inbox::MAX_FRAME as u64, ..Capability::new(Operation::FRAMES, 20.0, 5.0, 12.0) };
        let mut device = Device::usable("self", Loopback, vec![frames]);
        device.flags = DeviceFlags::SAME_HOST;
        device.poll_ns = 2;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<Self::Port> {
        Ok(port::LoopbackPort::new())
    }
}
