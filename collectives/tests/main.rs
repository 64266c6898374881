//! Groups and collectives, as a program uses them.

#[macro_use]
extern crate laneway_cuda_rig;

mod devices;
mod failures;
mod groups;
mod hosts;
mod reference;
mod requests;
mod results;
mod rig;
mod segment;
