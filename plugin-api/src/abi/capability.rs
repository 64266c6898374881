//! What a device can do, and what that costs.

use std::fmt;

use abi_stable::StableAbi;
use serde::{Deserialize, Serialize};

/// A class of memory: a kind that a plugin names, the device that holds it, and flags.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, StableAbi, Serialize, Deserialize)]
pub struct Class {
    /// The kind's name in ASCII, padded with zeros. The CPU touches only the kind `host`.
    pub kind: [u8; 16],
    /// The device's number within its kind, or [`Class::ANY_DEVICE`] in a capability.
    pub device: u32,
    /// Properties such as [`Class::PINNED`]. In a capability, those that memory must have.
    pub flags: u32,
}

impl Class {
    /// Ordinary memory.
    pub const HOST: Class = Class::named("host");
    /// Stands for every device of a kind.
    pub const ANY_DEVICE: u32 = u32::MAX;
    /// Another process can map this memory.
    pub const EXPORTABLE: u32 = 1;
    /// This memory is locked in place for a device's copies.
    pub const PINNED: u32 = 2;
    /// The flag of the first [seat](Class::seat). Each higher bit is the next one's. Since version 1.1.
    pub const FIRST_SEAT: u32 = 256;

    /// Device 0 of the kind `name`, cut to 16 bytes, with no flags.
    pub const fn named(name: &str) -> Class {
        let mut kind = [0; 16];
        let mut at = 0;
        while at < name.len() && at < kind.len() {
            kind[at] = name.as_bytes()[at];
            at += 1;
        }
        Class { kind, device: 0, flags: 0 }
    }

    /// The same kind on another device.
    pub const fn on(self, device: u32) -> Class {
        Class { device, ..self }
    }

    /// The same class with more flags.
    pub const fn with(self, flags: u32) -> Class {
        Class { flags: self.flags | flags, ..self }
    }

    /// The flag that says that memory is on the host's accelerator with this [number](crate::seats). Unlike a device's
    /// number, that is the same in every process. Only the first 24 have one.
    pub const fn seat(number: usize) -> u32 {
        if number < 24 { Class::FIRST_SEAT << number } else { 0 }
    }

    /// The number of its [seat](Class::seat), if it has one.
    pub fn seat_number(&self) -> Option<usize> {
        (self.flags / Class::FIRST_SEAT).checked_ilog2().map(|number| number as usize)
    }

    /// The same class with no seat.
    pub const fn anywhere(self) -> Class {
        Class { flags: self.flags % Class::FIRST_SEAT, ..self }
    }

    /// Whether the CPU can read and write this memory.
    pub fn is_host(&self) -> bool {
        self.kind == Class::HOST.kind
    }

    /// Whether a capability that names this class serves `memory`.
    pub fn admits(&self, memory: &Class) -> bool {
        self.kind == memory.kind
            && (self.device == Class::ANY_DEVICE || self.device == memory.device || self.is_host())
            && self.flags & !memory.flags == 0
    }

    /// This class as staging memory for a `buffer`. One on any device serves only its own kind, on the buffer's device.
    pub fn beside(&self, buffer: &Class) -> Option<Class> {
        if self.device == Class::ANY_DEVICE {
            (self.kind == buffer.kind).then(|| self.on(buffer.device))
        } else {
            Some(*self)
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = self.kind.split(|&byte| byte == 0).next().unwrap_or_default();
        write!(out, "{}", name.escape_ascii())?;
        if !self.is_host() && self.device != Class::ANY_DEVICE {
            write!(out, ":{}", self.device)?;
        } else if let Some(seat) = self.seat_number() {
            write!(out, " in seat {seat}")?;
        }
        for (flag, word) in [(Class::PINNED, "pinned"), (Class::EXPORTABLE, "exportable")] {
            if self.flags & flag != 0 {
                write!(out, "+{word}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Class {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// What a [`Capability`] describes. A host ignores numbers that it does not know.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, StableAbi, Serialize, Deserialize)]
pub struct Operation(pub u32);

impl Operation {
    /// Ordered frames, copied in and out by the CPU. `max_size` is the largest frame's data.
    pub const FRAMES: Operation = Operation(1);
    /// A frame whose body leaves from, and lands in, the users' own memory.
    pub const BULK: Operation = Operation(2);
    /// A write to registered memory of the peer.
    pub const PUT: Operation = Operation(3);
    /// A read from registered memory of the peer.
    pub const GET: Operation = Operation(4);
    /// A copy that the sender offers and the receiver fetches, which either can recall.
    pub const OFFER: Operation = Operation(5);
    /// An atomic on registered memory of the peer. The sizes are the word's.
    pub const ATOMIC: Operation = Operation(6);
    /// Memory that this domain allocates can be mapped by a peer on the same host. An engine can pin such memory.
    pub const MAP: Operation = Operation(7);
    /// A memory engine's local copy.
    pub const COPY: Operation = Operation(8);
    /// A memory engine's local reduction.
    pub const REDUCE: Operation = Operation(9);
    /// Puts and gets on a peer's granted memory, with no link and no help from that peer. The source is the class of that
    /// memory and the destination the class of this side's, whichever way the bytes go. Since version 1.1.
    pub const DIRECT: Operation = Operation(10);
    /// Not a call, but the way from a transport's device to this side's memory of the source class. Its puts and gets on
    /// that memory take `latency_ns` longer, and reach `bandwidth_gbs` at most. The first that fits counts. Since version 1.1.
    pub const REACH: Operation = Operation(11);

    /// The operation's name in output and settings.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 11] =
            ["frames", "bulk", "put", "get", "offer", "atomic", "map", "copy", "reduce", "direct", "reach"];
        NAMES.get((self.0 as usize).wrapping_sub(1)).copied().unwrap_or("unknown")
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// One operation in one direction: its limits and its cost.
///
/// Moving `n` bytes alone takes `latency_ns + overhead_ns + n / bandwidth_gbs` nanoseconds.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, StableAbi, Serialize, Deserialize)]
pub struct Capability {
    /// The operation.
    pub operation: Operation,
    /// Any of [`Capability::REGISTERED`], [`Capability::MANY_OFFERS`], [`Capability::LOGIC`] and [`Capability::TWO_LINKS`].
    pub flags: u32,
    /// The memory that bytes leave.
    pub source: Class,
    /// The memory that bytes reach.
    pub destination: Class,
    /// The fewest bytes in one call.
    pub min_size: u64,
    /// The most bytes in one call.
    pub max_size: u64,
    /// The size into which a host should cut a long transfer. Zero leaves it at `max_size`. A long message's frames
    /// may be longer than this.
    pub piece_size: u64,
    /// What addresses must be a multiple of: a power of two.
    pub alignment: u32,
    /// The most entries in one call's list.
    pub max_list: u32,
    /// Delay that overlaps with other calls.
    pub latency_ns: f64,
    /// CPU time for each call, which does not overlap.
    pub overhead_ns: f64,
    /// Added latency for each peer that the worker has.
    pub per_peer_ns: f64,
    /// Bytes per nanosecond, which is also 10^9 bytes per second.
    pub bandwidth_gbs: f64,
    /// The cost of each registration.
    pub registration_ns: f64,
    /// The cost of each registered byte.
    pub registration_ns_per_byte: f64,
}

impl Capability {
    /// Memory on both sides must be registered with the domain first.
    pub const REGISTERED: u32 = 1;
    /// A link has room for 2,048 offers in each direction, where it must have for 128. Since version 1.1.
    pub const MANY_OFFERS: u32 = 2;
    /// Reductions of integers may be bitwise or logical. Since version 1.1.
    pub const LOGIC: u32 = 4;
    /// It takes two links at once to reach the bandwidth. Since version 1.1.
    pub const TWO_LINKS: u32 = 8;

    /// `operation` between host memories, with no limit on size and one list entry.
    pub const fn new(operation: Operation, latency_ns: f64, overhead_ns: f64, bandwidth_gbs: f64) -> Capability {
        Capability {
            operation,
            flags: 0,
            source: Class::HOST,
            destination: Class::HOST,
            min_size: 0,
            max_size: u64::MAX,
            piece_size: 0,
            alignment: 1,
            max_list: 1,
            latency_ns,
            overhead_ns,
            per_peer_ns: 0.0,
            bandwidth_gbs,
            registration_ns: 0.0,
            registration_ns_per_byte: 0.0,
        }
    }

    /// Whether the figures make sense. A host drops a capability, its own or a peer's, whose figures do not.
    #[doc(hidden)]
    pub fn is_sane(&self) -> bool {
        let costs =
            [self.latency_ns, self.overhead_ns, self.per_peer_ns, self.registration_ns, self.registration_ns_per_byte];
        costs.iter().all(|cost| (0.0..1e12).contains(cost))
            && (1e-9..1e9).contains(&self.bandwidth_gbs)
            && self.min_size <= self.max_size
            && self.max_size > 0
            && self.alignment.is_power_of_two()
            && self.max_list > 0
    }
}
