//! Laneway's shared-memory transport, for peers of one user on one host.
//!
//! A link is a Unix socket, which carries set-up, wake-ups and the notice of death, and a segment of shared memory.
//! Frames cross in the segment's rings. Large messages are offered, and then copied once by both sides together.

mod direct;
mod domain;
mod doorbell;
mod link;
mod memory;
#[cfg(all(test, feature = "loom"))]
mod model;
mod offer;
mod peer;
mod port;
mod process;
mod region;
mod ring;
mod segment;
mod setup;
mod yama;

#[cfg(not(all(test, feature = "loom")))]
use std::sync::atomic;

#[cfg(all(test, feature = "loom"))]
use model::atomic;

laneway_plugin_api::export_plugin!(transport "mm": domain::Memory);
