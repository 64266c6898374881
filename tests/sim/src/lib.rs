//! Simulated plugins for Laneway's tests: the transport `sim` and the memory engine `simdev`.
//!
//! Both live in a [`World`], which their setting `world` picks, so tests run side by side. A world has no socket and
//! no clock: the same seed and the same calls give the same events. It takes the liberties that the contract allows
//! (busy answers, short reserves, held frames, late completions), and records each call that breaks the contract.
//!
//! ```
//! use laneway_sim::{Call, Fault, Spec, World};
//!
//! let world = World::new(Spec { seed: 7, ..Spec::rdma().with_engine(1) });
//! // Link `transport_entry` and `engine_entry`, and set `sim.world` and `simdev.world` to `world.id()`.
//! world.refuse(Fault::next(Call::Get, laneway_plugin_api::Code::RefusedBuffer).by_completion());
//! let buffer = world.device_buffer(0, 5);
//! buffer.write(b"hello");
//! assert_eq!(buffer.read(), b"hello");
//! assert!(world.violations().is_empty() && world.leaks().is_empty());
//! ```

mod domain;
mod engine;
mod faults;
mod heap;
mod limits;
mod memory;
mod spec;
mod state;
mod transport;
mod world;

pub use engine::entry as engine_entry;
pub use faults::{Call, Fault};
pub use heap::Heap;
pub use spec::{DEVICE_MEMORY, DeviceSpec, PINNED_HOST, Reach, Spec};
pub use state::Tally;
pub use transport::{Madness, entry as transport_entry};
pub use world::{DeviceBuffer, Process, World};
