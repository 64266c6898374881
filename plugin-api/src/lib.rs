//! Laneway's plugin ABI, with safe traits over it.
//!
//! A plugin is a [`Transport`], which reaches peers, or a [`MemoryEngine`], which knows a kind of memory. Either
//! describes its devices with [`Capability`] values, opens one thread-safe [`Domain`] for each device, and gives each
//! worker a [`Port`] on that domain. [`export_plugin!`] turns these traits into the C table in [`abi`].
//!
//! A plugin never calls into its host, except to [`log`]. Posting answers done, pending or busy, and everything that
//! happens later is reported by [`Port::poll`].

pub mod abi;
mod device;
mod error;
mod events;
mod export;
#[doc(hidden)]
pub mod host;
mod logging;
mod seats;
mod settings;
mod spare;
#[doc(hidden)]
pub mod system;
mod traits;

pub use abi::{
    Atomic, Capability, Class, Combination, Head, Key, Level, LinkId, Operand, Operation, Piece, Pointer, Reduction,
    Registration, Span, Token,
};
pub use device::{Device, DeviceFlags};
pub use error::{Code, Error, Result};
pub use events::Events;
pub use logging::log;
pub use seats::seats;
#[doc(hidden)]
pub use settings::Value;
pub use settings::{Setting, SettingKind, Values};
#[doc(hidden)]
pub use spare::SpareDescriptor;
pub use traits::{Armed, Domain, MemoryEngine, Port, Posted, Transport};
