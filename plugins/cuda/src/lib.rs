//! The CUDA driver, as Laneway's plugins use it. It is opened at run time, so building needs no CUDA toolkit.
//!
//! Loading the [`Driver`] and asking it about pointers neither initialises CUDA nor touches a GPU. All else goes
//! through a [`Gpu`], whose primary context is current only for the length of a call.

mod copier;
mod driver;
mod event;
mod gather;
mod gpu;
mod kernel;
mod memory;
mod pointer;
mod reduce;
mod share;

pub use copier::{Copier, Flag, nap};
pub use driver::Driver;
pub use event::Event;
pub use gather::TABLE;
pub use gpu::Gpu;
pub use pointer::{Allocation, CUDA, Sharing};
pub use reduce::check_reduction;
pub use share::{Handle, Import};
