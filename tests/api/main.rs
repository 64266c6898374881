//! The public API on the real plugins, within one process.

mod active;
mod cancel;
mod closing;
mod connecting;
mod layouts;
mod matrix;
mod rig;
mod streams;
mod tags;
