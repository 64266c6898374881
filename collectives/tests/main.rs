//! Groups and collectives, as a program uses them.

#[macro_use]
extern crate laneway_cuda_rig;

mod board;
mod devices;
mod failures;
mod groups;
mod reference;
mod requests;
mod results;
mod rig;
