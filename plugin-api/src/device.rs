//! How a plugin describes a device.

use std::ops::BitOr;

use crate::{Capability, Class};

/// Properties of a device as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceFlags(pub u32);

impl DeviceFlags {
    /// A network interface or adapter port, which the `devices` setting chooses among.
    pub const NETWORK: DeviceFlags = DeviceFlags(1);
    /// Its links never leave the host, so one that is up has reached the port that the address named.
    pub const SAME_HOST: DeviceFlags = DeviceFlags(2);
    /// Its links come up only through set-up messages that the host relays over another link.
    pub const RELAYED: DeviceFlags = DeviceFlags(4);
    /// Its registrations of host memory follow the process's mappings, so a host may keep them without watching.
    pub const ON_DEMAND: DeviceFlags = DeviceFlags(8);
    /// It is used only where the setting `transports` names its plugin.
    pub const OPT_IN: DeviceFlags = DeviceFlags(16);
    /// A peer's put may land after this end of its link is down, so hosts take no messages by puts.
    pub const CONNECTIONLESS: DeviceFlags = DeviceFlags(32);
    /// It knows the right [`Registration::LOCAL_WRITE`](crate::Registration::LOCAL_WRITE). Not for an adapter whose gets
    /// land only in memory that peers may write, such as iWARP's. Since version 1.1.
    pub const LOCAL_WRITE: DeviceFlags = DeviceFlags(64);
    /// It is used only where the setting `devices` names it. Since version 1.1.
    pub const SPARE: DeviceFlags = DeviceFlags(128);
    /// It does not refuse an access to memory that is no longer registered, so hosts open no region to it. Its puts and
    /// gets still carry messages. Since version 1.1.
    pub const NO_REGIONS: DeviceFlags = DeviceFlags(256);
    /// It accepts a link only from a peer that has shown a secret in the port's address. Such a link may stay silent for as
    /// long as that peer lives, and does not count towards the limit on links from strangers.
    pub const AUTHENTICATED: DeviceFlags = DeviceFlags(512);

    /// Whether all of `flags` are set.
    pub fn has(self, flags: DeviceFlags) -> bool {
        self.0 & flags.0 == flags.0
    }
}

impl BitOr for DeviceFlags {
    type Output = DeviceFlags;

    fn bitor(self, other: DeviceFlags) -> DeviceFlags {
        DeviceFlags(self.0 | other.0)
    }
}

/// One device of a plugin. Start from [`Device::usable`] or [`Device::unusable`], then set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device<D> {
    /// Its name, such as `eth0` or `mlx5_0:1`.
    pub name: String,
    /// Its domain, or why it cannot be used.
    pub domain: Result<D, String>,
    /// Its properties.
    pub flags: DeviceFlags,
    /// What an empty poll costs, in nanoseconds. A host polls dear ports less often while they are quiet.
    pub poll_ns: u32,
    /// What it can do.
    pub capabilities: Vec<Capability>,
    /// The classes that [`Domain::allocate`](crate::Domain::allocate) provides for staging. One on
    /// [any device](Class::ANY_DEVICE) is asked for on the staged buffer's own.
    pub staging: Vec<Class>,
}

impl<D> Device<D> {
    /// A device that works.
    pub fn usable(name: impl Into<String>, domain: D, capabilities: Vec<Capability>) -> Device<D> {
        Device { domain: Ok(domain), capabilities, ..Device::unusable(name, "") }
    }

    /// A device that exists but has a `problem`, which operators get to see.
    pub fn unusable(name: impl Into<String>, problem: impl Into<String>) -> Device<D> {
        Device {
            name: name.into(),
            domain: Err(problem.into()),
            flags: DeviceFlags::default(),
            poll_ns: 0,
            capabilities: Vec::new(),
            staging: Vec::new(),
        }
    }
}
