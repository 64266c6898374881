//! The rings of an mlx5 adapter, written and read with no library in between.
//!
//! libmlx5 makes the queues and says where their rings are. A [`SendQueue`] writes work requests and rings the
//! doorbell, a [`CompletionQueue`] reads what the adapter has finished, and [`Rings`] is all that the links of one port
//! share. `docs/mlx5.md` describes the mechanism.

mod bus;
mod completion_queue;
mod copy;
mod doorbell;
mod own_receives;
mod receive_queue;
mod rings;
mod send_queue;
pub mod sys;
mod thread_domain;

pub use completion_queue::{Completion, CompletionQueue};
pub use doorbell::Turn;
pub use own_receives::OwnReceives;
pub use receive_queue::ReceiveQueue;
pub use rings::{Rings, Role, drives, make_queues};
pub use send_queue::{AddressVector, SHORT_DATA, SendQueue};
pub use thread_domain::ThreadDomain;
