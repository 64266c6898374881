//! The C view of a plugin: one [`Table`] of functions, and the plain data that they exchange.
//!
//! The library `liblaneway_NAME.so` exports `laneway_plugin_NAME`, an [`Entry`] that returns the table. Nothing
//! Rust-only crosses: enums are integers, and arrays of structures carry their stride. Within a major version, the
//! table and the structures in arrays grow only at the end, and zero means "absent" in every appended field.
//! A plugin is never unloaded.

mod capability;
mod data;
mod first;
mod table;

pub use capability::{Capability, Class, Operation};
pub(crate) use data::read_prefix;
pub use data::{
    Array, Atomic, Bytes, Combination, Event, Head, Key, Level, LinkId, Operand, Piece, Pointer, RawDevice, RawSetting,
    RawValue, Reduction, Registration, SocketAddress, Span, Token,
};
pub use table::{Entry, Handle, Host, Table};

/// The ABI's major version. A host refuses a plugin with another.
pub const MAJOR: u16 = 1;
/// The ABI's minor version, which rises when something is appended.
pub const MINOR: u16 = 1;

/// What a call answers: [`DONE`], [`PENDING`], [`BUSY`], or a negative [`Code`](crate::Code).
pub type Status = i32;
/// The operation has finished, and no event will follow.
pub const DONE: Status = 0;
/// The operation was taken, and an event will report its end.
pub const PENDING: Status = 1;
/// Nothing was done for lack of room. Try again after a poll.
pub const BUSY: Status = 2;
/// A query's answer for an address in a [range of host memory](crate::Domain::host_range). Since version 1.1.
pub const HOST_RANGE: Status = 3;

/// The frame size that every link carries once it has room.
pub const MIN_FRAME: usize = 256;
/// The longest address of a port.
pub const MAX_ADDRESS: usize = 255;
/// The most devices that one plugin reports.
pub const MAX_DEVICES: usize = 256;
/// Link numbers stay below this, and are dense, so that a host can index an array by them.
pub const MAX_LINKS: u32 = 1 << 22;
