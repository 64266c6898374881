//! The made-up machines, their devices, each with one port, and the devices' addresses.

use std::ffi::CStr;
use std::sync::OnceLock;

/// The device `mlx5_N` of the [chosen](Machine::chosen) machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub u8);

/// The plain machine's two devices on an InfiniBand fabric.
pub const INFINIBAND: [Device; 2] = [Device(0), Device(1)];
/// The plain machine's two devices on an Ethernet fabric. The second has the global traffic class 160.
pub const ROCE: [Device; 2] = [Device(2), Device(3)];
/// All devices of the plain machine.
pub const DEVICES: [Device; 4] = [INFINIBAND[0], INFINIBAND[1], ROCE[0], ROCE[1]];

/// The DGX's 400 Gb/s adapters. The first four are on socket 0, and each shares a PCIe switch with one GPU.
pub const RAILS: [Device; 8] = [Device(0), Device(1), Device(2), Device(3), Device(4), Device(5), Device(6), Device(7)];
/// The DGX's 25 Gb/s port, on the root complex of socket 0.
pub const MANAGEMENT: Device = Device(8);
/// The PCI address of the GPU beside each of the [`RAILS`].
pub const GPUS: [&str; 8] = [
    "0000:14:00.0",
    "0000:24:00.0",
    "0000:34:00.0",
    "0000:44:00.0",
    "0000:94:00.0",
    "0000:a4:00.0",
    "0000:b4:00.0",
    "0000:c4:00.0",
];

/// What the stand-in pretends to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// The four [`DEVICES`], with no place on a bus.
    Plain,
    /// `epyc`: the plain machine, with AMD's CPUs.
    Epyc,
    /// `grace`: the plain machine, with NVIDIA's.
    Grace,
    /// `dgx`: the [`RAILS`] and [`MANAGEMENT`], all on one InfiniBand fabric.
    Dgx,
    /// `dgx-rails`: the same, but each device reaches only itself, and retries take as long as on hardware.
    DgxRails,
}

impl Machine {
    /// The one that `LANEWAY_TEST_MACHINE` names when this is first asked, which is at the first verbs call.
    pub fn chosen() -> Machine {
        static CHOSEN: OnceLock<Machine> = OnceLock::new();
        *CHOSEN.get_or_init(|| {
            // SAFETY: the answer is null or a C string. `env::var` would take a lock that the caller may hold.
            let name = unsafe { getenv(c"LANEWAY_TEST_MACHINE".as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
            match name.map_or(&[][..], CStr::to_bytes) {
                b"" => Machine::Plain,
                b"epyc" => Machine::Epyc,
                b"grace" => Machine::Grace,
                b"dgx" => Machine::Dgx,
                b"dgx-rails" => Machine::DgxRails,
                _ => panic!("LANEWAY_TEST_MACHINE is {name:?}; expected epyc, grace, dgx or dgx-rails"),
            }
        })
    }

    /// Its devices.
    pub fn devices(self) -> impl Iterator<Item = Device> {
        (0..if self.is_dgx() { RAILS.len() + 1 } else { DEVICES.len() } as u8).map(Device)
    }

    fn is_dgx(self) -> bool {
        matches!(self, Machine::Dgx | Machine::DgxRails)
    }

    pub(crate) fn is_roce(self, device: Device) -> bool {
        !self.is_dgx() && ROCE.contains(&device)
    }

    pub(crate) fn gid(self, device: Device) -> [u8; 16] {
        let prefix: u128 = if self.is_roce(device) { 0xffff_c000_0200 } else { 0xfe80 << 112 | 0x0002_c903_0000_0000 };
        (prefix + 1 + u128::from(device.0)).to_be_bytes()
    }
}

unsafe extern "C" {
    fn getenv(name: *const std::ffi::c_char) -> *const std::ffi::c_char;
}

impl Device {
    /// Its name in libibverbs.
    pub fn name(self) -> String {
        format!("mlx5_{}", self.0)
    }

    /// Whether its port is an Ethernet one.
    pub fn is_roce(self) -> bool {
        Machine::chosen().is_roce(self)
    }

    /// Its local identifier, which only InfiniBand has.
    pub fn lid(self) -> u16 {
        if self.is_roce() { 0 } else { 0x0110 + u16::from(self.0) }
    }

    /// Its one global identifier.
    pub fn gid(self) -> [u8; 16] {
        Machine::chosen().gid(self)
    }

    /// Its Ethernet address.
    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.0]
    }

    /// Its port's `ibv_mtu`.
    pub(crate) fn mtu(self) -> u8 {
        if self.is_roce() { 3 } else { 5 }
    }

    /// Its port's `active_width` and `active_speed`.
    pub(crate) fn width_and_speed(self) -> [u8; 2] {
        const ONE_LANE: u8 = 1;
        const FOUR_LANES: u8 = 2;
        const EDR: u8 = 32;
        const NDR: u8 = 128;
        match (Machine::chosen().is_dgx(), self) {
            (false, _) => [FOUR_LANES, EDR],
            (_, MANAGEMENT) => [ONE_LANE, EDR],
            _ => [FOUR_LANES, NDR],
        }
    }

    /// The device of the same fabric at which a packet with these addresses arrives.
    pub(crate) fn route(self, lid: u16, gid: Option<[u8; 16]>) -> Option<Device> {
        let machine = Machine::chosen();
        let is_joined = |to: &Device| to.is_roce() == self.is_roce() && (machine != Machine::DgxRails || *to == self);
        machine.devices().filter(is_joined).find(|to| {
            if self.is_roce() {
                gid == Some(to.gid())
            } else {
                lid == to.lid() && gid.is_none_or(|gid| gid == to.gid())
            }
        })
    }
}
