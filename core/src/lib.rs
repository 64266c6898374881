//! Laneway's workers, planner and protocols. This crate is a part of `laneway`, which adds the plugins, and promises
//! only what that re-exports.
//!
//! Calls go down only, and each module's state is its own. What goes up is a returned value or an `event`, which
//! `worker` dispatches.
//!
//! | Modules, from the top | Job |
//! |---|---|
//! | `api` | the safe surface, where handlers and callbacks run |
//! | `worker` | the step of progress, and the one dispatcher |
//! | `rma`, `tag`, `am`, `stream`; `wireup`; `device` | the protocols; connecting; jobs for memory engines |
//! | `rndv` | moving a payload, eagerly or by rendezvous |
//! | `endpoint` | queue, credit, lanes, routes, flush and close |
//! | `transport` | ports and links |
//! | `request`, `event`, `message`, `inspect` | what all of those share, and what they show an operator |
//! | `context`, `memory`, `planner`, `wire` | plugins and devices, buffers and regions, threshold tables, formats |

/// Emits a `tracing` event that names this process. A subscriber that panics must not unwind through a protocol step.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, target: $target:expr, $($message:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            tracing::$level!(target: $target, "{}: {}", $crate::inspect::Process::here(), format_args!($($message)*))
        })))
    };
    ($level:ident, $($message:tt)*) => {
        $crate::log!($level, target: "laneway", $($message)*)
    };
}

mod address;
mod am;
mod api;
mod clock;
mod collections;
mod context;
mod device;
mod endpoint;
mod error;
mod event;
#[doc(hidden)]
pub mod inspect;
mod key;
mod limits;
mod memory;
mod message;
mod node;
mod planner;
mod process;
mod request;
mod rma;
mod rndv;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod stream;
mod tag;
mod transport;
mod wire;
mod wireup;
mod worker;

pub use address::Address;
pub use api::*;
pub use context::{Context, DeviceInfo, PluginInfo};
pub use endpoint::{Counters, LaneCounters};
pub use error::{Error, Result};
pub use key::EndpointId;
pub use memory::{Access, AtomicOp, Pack, Unpack};
pub use planner::{Explanation, Measurement, Rejection, Threshold};
pub use tag::Selector;

#[cfg(not(feature = "simulation"))]
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
#[cfg(feature = "simulation")]
type Map<K, V> = std::collections::HashMap<K, V, simulation::RandomState>;

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
fn cold() {}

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
