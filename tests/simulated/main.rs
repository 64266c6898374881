//! The core on simulated plugins, which check every call against what they claimed.

#[macro_use]
mod memory;
mod rig;
mod transfer;

mod accesses;
mod adapters;
mod cache;
mod devices;
mod leaving;
mod limits;
mod local;
mod measured;
mod notifications;
mod order;
mod partings;
mod plugins;
mod rails;
mod refusals;
mod routes;

use laneway_testing::sandbox::log;
