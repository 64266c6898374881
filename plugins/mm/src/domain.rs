//! The plugin's one device: its settings and capabilities.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use laneway_local::{Grants, NOTE, Passes, Terms};
use laneway_plugin_api::{
    Capability, Class, Device, DeviceFlags, Domain, Key, Operation, Pointer, Registration, Result, Setting,
    SettingKind, Span, SpareDescriptor, Values,
};

use crate::direct::Attached;
use crate::port::{CrossMemory, MemoryPort};
use crate::region::Regions;
use crate::{offer, ring, setup, yama};

const POLL_NS: u32 = 5;
/// An offer overtakes these at about 20 KiB. That is the least seen on any machine, since only eager routes can replace
/// what the plugins' costs choose.
const FRAMES: Capability = Capability {
    max_size: ring::MAX_FRAME as u64,
    piece_size: 8 << 10,
    ..Capability::new(Operation::FRAMES, 100.0, 15.0, 5.0)
};
const OFFER: Capability = Capability {
    flags: Capability::MANY_OFFERS,
    max_list: offer::MAX_LIST as u32,
    ..Capability::new(Operation::OFFER, 2450.0, 300.0, 16.0)
};
/// A batch of this length takes a few milliseconds, which is how long a peer that revokes has to wait for it.
const DIRECT: Capability =
    Capability { piece_size: 32 << 20, max_list: 4096, ..Capability::new(Operation::DIRECT, 0.0, 1000.0, 10.0) };
const MAP: Capability = Capability::new(Operation::MAP, 80.0, 2.0, 20.0);

/// The host's memory, as a device.
pub struct Memory {
    directory: Option<PathBuf>,
    cross_memory: CrossMemory,
    regions: Arc<Regions>,
    grants: Grants,
    passes: Passes,
    spare: Arc<SpareDescriptor>,
}

impl Domain for Memory {
    type Port = MemoryPort;

    const SETTINGS: &'static [Setting] = &[
        Setting::new(
            "directory",
            SettingKind::Text,
            "",
            "A directory to listen in as well, for peers that share it but not the network namespace.",
        ),
        Setting::new(
            "cross_memory",
            SettingKind::Switch,
            "true",
            "Copy large messages straight between processes, with process_vm_readv and process_vm_writev.",
        ),
        Setting::new(
            "copy_threads",
            SettingKind::Count,
            "3",
            "The most threads that a long burst of puts or gets may start, while the host has cores that are idle.",
        ),
        Setting::new(
            "allow_job",
            SettingKind::Switch,
            "false",
            "Where kernel.yama.ptrace_scope is 1, let the processes of this one's job trace it, which cross-memory \
             copies need. Under libucp it is on unless it is set.",
        ),
    ];

    fn discover(settings: &Values) -> Result<Vec<Device<Memory>>> {
        let directory = Some(settings.text("directory")).filter(|text| !text.is_empty()).map(PathBuf::from);
        directory.as_deref().map(setup::check_directory).transpose()?;
        let cross_memory = settings.switch("cross_memory");
        let capabilities = if cross_memory { vec![FRAMES, OFFER, DIRECT, MAP] } else { vec![FRAMES, MAP] };
        let (regions, passes, spare) = Default::default();
        let (threads, grants) = (settings.number("copy_threads") as usize, Grants::new(Duration::ZERO));
        let allows_job = cross_memory && settings.switch("allow_job") && yama::is_relational();
        let cross_memory = CrossMemory { is_on: cross_memory, threads, allows_job };
        let memory = Memory { directory, cross_memory, regions, grants, passes, spare };
        let mut device = Device::usable("memory", memory, capabilities);
        device.flags = DeviceFlags::SAME_HOST;
        device.poll_ns = POLL_NS;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<MemoryPort> {
        MemoryPort::open(self.directory.clone(), self.cross_memory, self.regions.clone(), self.spare.clone())
    }

    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        self.regions.allocate(class, length)
    }

    unsafe fn free(&self, memory: Span) {
        self.regions.free(memory);
    }

    unsafe fn register(&self, memory: Span, _: &Pointer, access: u32) -> Result<Registration> {
        self.regions.register(memory, access)
    }

    fn deregister(&self, registration: u64) {
        self.regions.deregister(registration);
    }

    fn map(&self, key: &Key) -> Result<Span> {
        self.regions.map(key)
    }

    unsafe fn unmap(&self, memory: Span) {
        self.regions.unmap(memory);
    }

    unsafe fn grant(&self, memory: Span, _: &Pointer, access: u32) -> Result<Registration> {
        // A key may be used before any link has shown who the peers are. As a rule they have this process's parent.
        if self.cross_memory.allows_job {
            yama::allow(std::os::unix::process::parent_id());
        }
        let (address, length) = (memory.address.expose_provenance() as u64, memory.length as u64);
        self.grants.grant(Terms { address, length, access, note: [0; NOTE] })
    }

    fn revoke(&self, grant: u64) -> bool {
        self.grants.revoke(grant)
    }

    fn attach(&self, key: &Key) -> Result<u64> {
        Ok(Box::into_raw(Box::new(Attached::new(self.passes.open(key)?)?)).expose_provenance() as u64)
    }

    unsafe fn detach(&self, attachment: u64) {
        // SAFETY: the caller vouches that it came from `attach`, and is not used again.
        drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Attached>(attachment as usize)) });
    }
}
