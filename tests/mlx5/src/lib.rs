//! A stand-in for mlx5 adapters and their kernel driver, under the stock libibverbs and libmlx5.
//!
//! Link this crate into a program, or name it in `LD_PRELOAD`, and the program finds the four [`DEVICES`] in place of
//! the machine's own, or those of another [`Machine`]. They reach each other within the process. The mock kernel
//! answers the library's commands, and the software adapter executes the rings that those commands describe. It shares
//! no code with the plugins.
//!
//! What a real adapter would punish in some undefined way, such as a malformed request or an overrun completion
//! queue, aborts the process with the reason. Barriers, firmware and speed are not modelled.

mod adapter;
mod control;
mod devices;
mod fabric;
mod hooks;
mod kernel;
mod usage;

pub use adapter::{Fate, syndrome};
pub use control::{Census, Control, Packet};
pub use devices::{DEVICES, Device, GPUS, INFINIBAND, MANAGEMENT, Machine, RAILS, ROCE};
pub use usage::{Registration, Route, Usage};
