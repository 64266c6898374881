//! Laneway's transport from a worker to itself.
//!
//! A port reaches only its own address. Connecting makes a pair of links on that one port, and what is sent on either
//! is copied into the other's inbox, from where the next poll reports it. A long message is offered, and copied once.

mod inbox;
mod offers;
mod port;

use laneway_plugin_api::{Capability, Device, DeviceFlags, Domain, Operation, Result, Values, export_plugin};

export_plugin!(transport "self": Loopback);

struct Loopback;

impl Domain for Loopback {
    type Port = port::LoopbackPort;

    fn discover(_: &Values) -> Result<Vec<Device<Loopback>>> {
        let frames =
            Capability { max_size: inbox::MAX_FRAME as u64, ..Capability::new(Operation::FRAMES, 20.0, 5.0, 12.0) };
        // Its latency is overstated, so that a send of less than 96 KiB ends before it is received.
        let offer =
            Capability { max_list: 1024, piece_size: 4 << 20, ..Capability::new(Operation::OFFER, 4100.0, 50.0, 24.0) };
        let mut device = Device::usable("self", Loopback, vec![frames, offer]);
        device.flags = DeviceFlags::SAME_HOST;
        device.poll_ns = 2;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<Self::Port> {
        Ok(port::LoopbackPort::new())
    }
}
