//! What the planner is told.

use std::sync::Arc;

use laneway_config::{Cost, ForcedRoute};
use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation, Registration, Span};
use serde::{Deserialize, Serialize};

use crate::memory::CacheLimits;

/// Within a host, round trips cost little beside a payload this long, and one that overflows the queue between the two
/// processes can take twice as long eagerly as by rendezvous. A socket's holds 416 KiB under Linux's default limits.
const LOCAL_EAGER_LIMIT: u64 = 384 << 10;

/// What one worker can do. It travels in the handshake.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Side {
    /// One for each of the worker's ports, in their order.
    pub devices: Vec<DeviceModel>,
    /// The longest payload that the worker takes unasked.
    pub eager_limit: u64,
    /// The longest piece that it stages.
    pub staging_piece: u64,
    pub cache: CacheLimits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceModel {
    pub plugin: String,
    pub name: String,
    pub is_transport: bool,
    pub flags: u32,
    pub capabilities: Vec<Capability>,
    /// The plugin's own capabilities if stored costs have changed those above, and otherwise empty.
    pub claimed: Vec<Capability>,
    pub staging: Vec<Class>,
}

/// Whether a plugin's or a device's name is fit to print.
pub(crate) fn is_name(name: &str) -> bool {
    name.len() <= 255 && !name.contains(char::is_control)
}

impl Side {
    /// The most devices that a worker opens.
    pub const MAX_DEVICES: usize = 64;
    /// Whether a peer's description stays within the limits that keep planning quick.
    pub fn is_sane(&self) -> bool {
        self.devices.len() <= Side::MAX_DEVICES
            && self.staging_piece > 0
            && self.devices.iter().all(DeviceModel::is_sane)
    }

    /// The same with no stored cost.
    pub fn as_claimed(&self) -> Side {
        let mut side = self.clone();
        for device in side.devices.iter_mut().filter(|it| !it.capabilities.is_empty() && !it.claimed.is_empty()) {
            device.capabilities = std::mem::take(&mut device.claimed);
        }
        side
    }
}

impl DeviceModel {
    /// The least right with which its gets can write to memory here.
    pub fn right_to_get_into(&self) -> u32 {
        if self.has(DeviceFlags::LOCAL_WRITE) { Registration::LOCAL_WRITE } else { Registration::WRITE }
    }

    pub const MAX_CAPABILITIES: usize = 64;
    pub const MAX_STAGING: usize = 8;

    pub fn is_sane(&self) -> bool {
        is_name(&self.plugin)
            && is_name(&self.name)
            && self.capabilities.len().max(self.claimed.len()) <= DeviceModel::MAX_CAPABILITIES
            && self.staging.len() <= DeviceModel::MAX_STAGING
            && self.capabilities.iter().chain(&self.claimed).all(Capability::is_sane)
    }

    pub fn has(&self, flags: DeviceFlags) -> bool {
        DeviceFlags(self.flags).has(flags)
    }

    /// The capabilities for `operation` from one class to another.
    pub fn serving(&self, operation: Operation, from: Class, to: Class) -> impl Iterator<Item = &Capability> {
        let serves =
            move |it: &&Capability| it.operation == operation && it.source.admits(&from) && it.destination.admits(&to);
        self.capabilities.iter().filter(serves)
    }

    /// The device's `operation` between host memories.
    pub fn on_host(&self, operation: Operation) -> Option<&Capability> {
        self.serving(operation, Class::HOST, Class::HOST).next()
    }

    /// A capability whose limits allow one call on exactly these spans.
    #[inline]
    pub fn fitting(&self, operation: Operation, from: Class, to: Class, spans: &[Span]) -> Option<&Capability> {
        let add = |(length, addresses), span: &Span| (length + span.length as u64, addresses | span.address.addr());
        let (length, addresses) = spans.iter().fold((0, 0), add);
        self.serving(operation, from, to).find(|it| {
            (it.min_size..=it.max_size).contains(&length)
                && spans.len() <= it.max_list as usize
                && addresses.is_multiple_of(it.alignment as usize)
        })
    }
}

/// A device on each side, of one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Lane {
    pub sender: u8,
    pub receiver: u8,
}

impl Lane {
    pub fn reversed(self) -> Lane {
        Lane { sender: self.receiver, receiver: self.sender }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum End {
    Sender,
    Receiver,
}

/// What matters about a user's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Buffer {
    pub class: Class,
    /// It is packed, or in short segments that only a local copy or a device's own gathering handles well.
    pub scattered: bool,
}

impl Buffer {
    pub const HOST: Buffer = Buffer::of(Class::HOST);

    pub const fn of(class: Class) -> Buffer {
        Buffer { class, scattered: false }
    }
}

/// A memory engine's copy between a user's buffer and staging memory of `class`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Stage {
    pub device: u8,
    pub class: Class,
}

/// An edge of the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Hop {
    Cross { lane: Lane, operation: Operation, from: Class, to: Class },
    Copy { end: End, device: u8, from: Class, to: Class },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Lane(Lane),
    Hop(Hop),
}

/// Something that was tried, or is known, not to work.
#[derive(Clone, Debug)]
pub(crate) struct Disabled {
    pub what: Part,
    pub reason: Arc<str>,
}

/// How a sender would have its payload cross: the first lane, and the operation.
pub(crate) type Wish = (Lane, Operation);

/// Which routes are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Goal {
    /// A sender's choice, eager or not.
    Send,
    /// A receiver's choice for a payload that waits at its sender. Only the settings overrule that one's wish.
    Fetch(Option<Wish>),
    /// From host memory that holds an eager payload into the receiver's buffer.
    Unload,
    /// The adapters that put or get alone, between the two buffers themselves. The sender puts, and the receiver gets.
    Put,
    Get,
}

impl Goal {
    /// The end that plans for it.
    pub fn end(self) -> End {
        if matches!(self, Goal::Send | Goal::Put) { End::Sender } else { End::Receiver }
    }

    /// The operation, if it is for adapters alone.
    pub(super) fn one_sided(self) -> Option<Operation> {
        match self {
            Goal::Put => Some(Operation::PUT),
            Goal::Get => Some(Operation::GET),
            _ => None,
        }
    }
}

/// The settings that steer routes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub route: Option<ForcedRoute>,
    pub rendezvous_threshold: Option<u64>,
    pub local_rendezvous_threshold: Option<u64>,
    pub prefer_eager: u64,
    /// Their figures are in the capabilities already; only their limits are read here.
    pub costs: Vec<Cost>,
    pub staging_memory: Option<String>,
    pub max_rails: usize,
}

/// Everything that a table depends on.
#[derive(Clone, Copy)]
pub(crate) struct Problem<'a> {
    pub sender: &'a Side,
    pub receiver: &'a Side,
    pub control: Lane,
    pub source: Buffer,
    pub destination: Buffer,
    pub goal: Goal,
    pub disabled: &'a [Disabled],
    pub policy: &'a Policy,
    /// How many peers the worker has.
    pub peers: usize,
}

impl<'a> Problem<'a> {
    pub fn side(&self, end: End) -> &'a Side {
        match end {
            End::Sender => self.sender,
            End::Receiver => self.receiver,
        }
    }

    pub fn device(&self, end: End, index: u8) -> Option<&'a DeviceModel> {
        self.side(end).devices.get(usize::from(index))
    }

    /// Whether the two sides are on one host.
    pub fn is_local(&self) -> bool {
        self.device(End::Sender, self.control.sender).is_some_and(|it| it.has(DeviceFlags::SAME_HOST))
    }

    /// The size from which the settings want rendezvous, for a peer at this distance.
    pub fn rendezvous_threshold(&self) -> Option<u64> {
        if self.is_local() { self.policy.local_rendezvous_threshold } else { self.policy.rendezvous_threshold }
    }

    /// The longest payload that goes eagerly by `operation`. A threshold in the settings overrules what was measured.
    pub fn eager_limit(&self, operation: Operation) -> u64 {
        let device = self.device(End::Sender, self.control.sender).filter(|_| self.rendezvous_threshold().is_none());
        let applies = |cost: &&Cost| device.is_some_and(|it| cost.is_for(&it.plugin, &it.name, operation.name()));
        let measured = self.policy.costs.iter().rev().filter(applies).find_map(|cost| cost.eager_limit);
        let usual = device.filter(|it| it.has(DeviceFlags::SAME_HOST)).map(|_| LOCAL_EAGER_LIMIT);
        measured.or(usual).unwrap_or(u64::MAX).min(self.receiver.eager_limit)
    }

    pub fn find_disabled(&self, what: Part) -> Option<&'a Disabled> {
        self.disabled.iter().find(|disabled| disabled.what == what)
    }
}
