//! Laneway's transport for device memory between the processes of one user on one host, by CUDA IPC.
//!
//! A link is a Unix socket and a segment in shared memory. Each side tells the other over the socket how to map the
//! allocations that it uses. In the segment, either side claims an offer that has been fetched, and its GPU copies it.

mod acceptor;
mod exports;
mod link;
mod lists;
mod message;
mod port;
mod segment;
mod slot;
mod socket;
mod transfers;

use laneway_cuda::{CUDA, Driver};
use laneway_plugin_api::{Capability, Class, Device, DeviceFlags, Domain, Operation, Result, Values, export_plugin};

use crate::port::IpcPort;

export_plugin!(transport "cuda_ipc": Gpus);

const POLL_NS: u32 = 10;
const EXPORTABLE: Class = CUDA.on(Class::ANY_DEVICE).with(Class::EXPORTABLE);
const OFFER: Capability = Capability {
    source: EXPORTABLE,
    destination: EXPORTABLE,
    max_list: lists::MAX_LIST as u32,
    ..Capability::new(Operation::OFFER, 8000.0, 1000.0, 300.0)
};
/// These are for the handshake. Their cost is overstated so that any other transport is preferred as the control lane.
const FRAMES: Capability =
    Capability { max_size: message::MAX_FRAME as u64, ..Capability::new(Operation::FRAMES, 1e7, 1e4, 0.1) };

/// All GPUs of this process as one device. Which pairs reach each other shows when a mapping is opened.
struct Gpus(Driver);

impl Domain for Gpus {
    type Port = IpcPort;

    fn discover(_: &Values) -> Result<Vec<Device<Gpus>>> {
        let mut device = Device::usable("gpus", Gpus(Driver::load()?), vec![FRAMES, OFFER]);
        device.flags = DeviceFlags::SAME_HOST;
        device.poll_ns = POLL_NS;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<IpcPort> {
        IpcPort::open(self.0)
    }
}
