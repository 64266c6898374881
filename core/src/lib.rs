//! Laneway's workers, planner and protocols. This crate is a part of `laneway`, which adds the plugins, and promises
//! only what that re-exports.
//!
//! From the bottom up: `wire` is the format of everything that crosses to a peer; `planner` turns capabilities into
//! threshold tables; `engine` is one worker's state machine, which runs what the tables say and no user code; and
//! `api` is the safe surface, where handlers and callbacks run.

/// Emits a `tracing` event. A subscriber that panics must not unwind through a protocol step.
macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tracing::$level!($($message)*))))
    };
}

mod address;
mod api;
mod clock;
mod collections;
mod context;
mod engine;
mod error;
mod event;
mod key;
mod limits;
mod memory;
mod message {
    pub(crate) use crate::engine::Arrival;
}
mod planner;
mod request;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod wire;

pub use address::Address;
pub use api::*;
pub use context::{Context, DeviceInfo, PluginInfo};
pub use engine::{Counters, LaneCounters, Selector};
pub use error::{Error, Result};
pub use key::EndpointId;
pub use memory::{Access, AtomicOp, Pack, Unpack};
pub use planner::{Explanation, Rejection, Threshold};

#[cfg(not(feature = "simulation"))]
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
#[cfg(feature = "simulation")]
type Map<K, V> = std::collections::HashMap<K, V, simulation::RandomState>;

/// A random number that a peer cannot guess, and that is never zero.
fn secret() -> Result<u64> {
    #[cfg(feature = "simulation")]
    if let Some(seeded) = simulation::secret() {
        return Ok(seeded);
    }
    let mut bytes = [0; 8];
    // The kernel never cuts short a request this small.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|cause| Error::system("draw a random number", cause))?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}
