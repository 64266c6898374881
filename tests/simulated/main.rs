//! The core on simulated plugins, which check every call against what they claimed.

#[macro_use]
mod memory;
mod random;
mod rig;
