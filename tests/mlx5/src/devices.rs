//! The devices, each with one port, and their addresses.

/// One of [`DEVICES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device(pub u8);

/// Two devices on an InfiniBand fabric.
pub const INFINIBAND: [Device; 2] = [Device(0), Device(1)];
/// Two devices on an Ethernet fabric.
pub const ROCE: [Device; 2] = [Device(2), Device(3)];
/// All devices.
pub const DEVICES: [Device; 4] = [INFINIBAND[0], INFINIBAND[1], ROCE[0], ROCE[1]];

impl Device {
    /// Its name in libibverbs.
    pub fn name(self) -> String {
        format!("mlx5_{}", self.0)
    }

    /// Whether it is one of [`ROCE`].
    pub fn is_roce(self) -> bool {
        ROCE.contains(&self)
    }

    /// Its local identifier, which only InfiniBand has.
    pub fn lid(self) -> u16 {
        if self.is_roce() { 0 } else { 0x0110 + u16::from(self.0) }
    }

    /// Its one global identifier.
    pub fn gid(self) -> [u8; 16] {
        let prefix: u128 = if self.is_roce() { 0xffff_c000_0200 } else { 0xfe80 << 112 | 0x0002_c903_0000_0000 };
        (prefix + 1 + u128::from(self.0)).to_be_bytes()
    }

    /// Its Ethernet address.
    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.0]
    }

    /// The device of the same fabric at which a packet with these addresses arrives.
    pub(crate) fn route(self, lid: u16, gid: Option<[u8; 16]>) -> Option<Device> {
        if self.is_roce() {
            ROCE.into_iter().find(|to| gid == Some(to.gid()))
        } else {
            INFINIBAND.into_iter().find(|to| lid == to.lid() && gid.is_none_or(|gid| gid == to.gid()))
        }
    }
}
