//! What Laneway's RDMA transports share. A plugin supplies a [`DataPath`] and exports [`Domain`] over it.
//!
//! [`sys`] declares libibverbs, `device` finds the ports of adapters and prices them, and `port` turns a data path
//! into links with ordered frames, flow control and one-sided access. `docs/rdma.md` describes the mechanism.
//! [`datagram`] is the counterpart of `port` for transports that have no connections.

mod channel;
mod data_path;
pub mod datagram;
mod device;
mod domain;
mod memory;
mod owned;
mod pool;
mod port;
mod queue_pair;
mod queues;
mod settings;
pub mod sys;
mod wire;

pub use data_path::{
    Action, DataPath, Introduction, MAX_CHAIN, Profile, Receive, Received, Remote, Request, SEND_DEPTH, Sent,
};
pub use device::{Adapter, Path, Site};
pub use domain::Domain;
pub use laneway_local::system::random;
pub use memory::not_locked;
pub use owned::{Owned, checked};
pub use port::Port;
pub use queue_pair::{QueuePair, modify};
pub use queues::Queues;
pub use settings::Settings;
pub use wire::Name;
