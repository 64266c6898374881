//! A GPU of any [`Vendor`], as Laneway's plugins use it. The vendor's library is found at run time, so building needs
//! no toolkit.
//!
//! A [`Driver`] neither loads nor initialises that library to answer a question: until the program has, there is no
//! device memory. All else goes through a [`Gpu`], whose context is current only for the length of a call.

pub mod api;
mod copier;
mod driver;
mod engines;
mod event;
mod functions;
mod gather;
mod gpu;
mod host;
mod idle;
mod import;
mod kernel;
mod library;
mod memory;
mod modules;
mod peers;
mod pointer;
mod reduce;
mod share;
mod stream;
mod vendor;

pub use copier::{Copier, Flag, Path};
pub use driver::{Driver, Runtime};
pub use event::Event;
pub use functions::{Function, Reply, Symbols};
pub use gather::TABLE;
pub use gpu::{Gpu, MAX_GPUS};
pub use host::host_range;
pub use idle::wait_until;
pub use import::{Foreign, Import, Retired};
pub use kernel::Module;
use laneway_plugin_api::Result;
pub use library::Library;
pub use pointer::{Allocation, Sharing};
pub use reduce::{Reducers, Work};
pub use share::{Handle, Opaque, Shareable};
pub use stream::nap;
pub use vendor::{Context, Profile, Vendor};

/// The place of the first item that `is_wanted`. If there is none, one is made and added.
pub fn find_or_make<T>(
    items: &mut Vec<T>,
    is_wanted: impl FnMut(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<usize> {
    if let Some(at) = items.iter().position(is_wanted) {
        return Ok(at);
    }
    items.push(make()?);
    Ok(items.len() - 1)
}
