//! Laneway's memory engine for the GPUs of any vendor: it recognises device pointers, allocates, copies and reduces.
//!
//! Its one device stands for all GPUs, since counting them would initialise their runtime in a process that may never
//! use one.

mod batch;
mod domain;
mod port;
mod queue;

pub use domain::Engine;
