//! Laneway's transport for device memory between the processes of one user on one host, for any vendor.
//!
//! A link is a Unix socket and a segment in shared memory. Each side tells the other over the socket how to map the
//! allocations that it uses. In the segment, either side claims an offer that has been fetched, and its GPU copies it.
//!
//! Puts and gets on granted memory need no link: the initiator maps the memory, and its GPU copies. It
//! reduces the memory of several grants in the same way.

mod direct;
mod exports;
mod imports;
mod link;
mod links;
mod lists;
mod message;
mod port;
mod remote;
mod segment;
mod slot;
mod transfers;

use std::marker::PhantomData;
use std::sync::Arc;

use laneway_gpu::{Driver, Retired, Vendor};
use laneway_plugin_api::{
    Capability, Class, Device, DeviceFlags, Domain, Key, Operation, Pointer, Registration, Result, Span,
    SpareDescriptor, Values,
};

use crate::direct::{Attachments, Owner};
use crate::port::IpcPort;

const POLL_NS: u32 = 10;
const OFFER: Capability =
    Capability { max_list: lists::MAX_LIST as u32, ..Capability::new(Operation::OFFER, 8000.0, 1000.0, 300.0) };
/// A list of this size keeps a GPU busy for some tens of microseconds, while the caller posts the next.
const DIRECT: Capability =
    Capability { piece_size: 32 << 20, max_list: 4096, ..Capability::new(Operation::DIRECT, 8000.0, 3000.0, 300.0) };
const DIRECT_WITH_HOST: Capability = Capability { bandwidth_gbs: 8.0, ..DIRECT };
/// These are for the handshake. Their cost is overstated so that any other transport is preferred as the control lane.
const FRAMES: Capability =
    Capability { max_size: message::MAX_FRAME as u64, ..Capability::new(Operation::FRAMES, 1e7, 1e4, 0.1) };

/// All of a vendor's GPUs in this process, as one device. Which pairs reach each other shows when a mapping is opened.
pub struct Gpus<V> {
    driver: Driver,
    owner: Owner,
    attachments: Arc<Attachments>,
    spare: Arc<SpareDescriptor>,
    _last: Last,
    vendor: PhantomData<fn() -> V>,
}

/// Closes the mappings that the fields before it have let go of.
struct Last;

impl Drop for Last {
    fn drop(&mut self) {
        Retired::close_idle();
    }
}

impl<V: Vendor + 'static> Domain for Gpus<V> {
    type Port = IpcPort;

    fn discover(_: &Values) -> Result<Vec<Device<Gpus<V>>>> {
        let driver = Driver::discover::<V>()?;
        let gpus = Gpus {
            driver,
            owner: Owner::new(driver),
            attachments: Arc::default(),
            spare: Arc::default(),
            _last: Last,
            vendor: PhantomData,
        };
        let exportable = driver.memory().with(Class::EXPORTABLE);
        let to = |destination, cost| Capability { source: exportable, destination, ..cost };
        let capabilities =
            vec![FRAMES, to(exportable, OFFER), to(driver.memory(), DIRECT), to(Class::HOST, DIRECT_WITH_HOST)];
        let mut device = Device::usable("gpus", gpus, capabilities);
        device.flags = DeviceFlags::SAME_HOST;
        device.poll_ns = POLL_NS;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<IpcPort> {
        IpcPort::open(self.driver, self.attachments.clone(), self.spare.clone())
    }

    unsafe fn grant(&self, memory: Span, _: &Pointer, access: u32) -> Result<Registration> {
        self.owner.grant(memory.address.addr() as u64, memory.length as u64, access)
    }

    fn revoke(&self, grant: u64) -> bool {
        self.owner.revoke(grant)
    }

    fn attach(&self, key: &Key) -> Result<u64> {
        self.attachments.attach(key)
    }

    unsafe fn detach(&self, attachment: u64) {
        // SAFETY: the caller vouches that it came from `attach`, and is not used again.
        unsafe { self.attachments.detach(attachment) }
    }

    fn identify(&self, class: &Class) -> Result<u64> {
        Ok(self.driver.gpu(class.device)?.id().into())
    }
}
