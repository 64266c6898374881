//! GPU memory, as a program uses it.
//!
//! Each test runs as a few processes. Its `stand_in` form loads this crate as CUDA's driver, and its `hip_stand_in`
//! form as HIP. Its `real_gpu` form is ignored unless asked for: `cargo test -p laneway-cuda-stand-in -- --ignored
//! real_gpu`.

#[macro_use]
extern crate laneway_cuda_rig;

mod amd;
mod combining;
mod direct;
mod engine;
mod failures;
mod gdr;
mod guest;
mod links;
mod lists;
mod memory;
mod offers;
mod operations;
mod ordering;
mod plain_copies;
mod pointers;
mod reductions;
mod resident;
mod routes;
mod staging;
mod vendors;
