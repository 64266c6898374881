//! The CUDA driver, as Laneway's plugins use it. It is opened at run time, so building needs no CUDA toolkit.
//!
//! Loading the [`Driver`] and asking it about pointers neither initialises CUDA nor creates a context. All else goes
//! through a [`Gpu`], whose primary context is current only for the length of a call.

mod api;
mod copier;
mod driver;
mod engines;
mod event;
mod gather;
mod gpu;
mod host;
mod idle;
mod import;
mod kernel;
mod memory;
mod modules;
mod peers;
mod plain_copies;
mod pointer;
mod reduce;
mod share;
mod stream;

pub use copier::{Copier, Flag, Path};
pub use driver::Driver;
pub use event::Event;
pub use gather::TABLE;
pub use gpu::Gpu;
pub use host::host_range;
pub use import::{Foreign, Import, Retired};
pub use pointer::{Allocation, CUDA, Sharing};
pub use reduce::{Reducer, Work};
pub use share::{Handle, Opaque, Shareable};
pub use stream::nap;
