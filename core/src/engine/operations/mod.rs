//! What the operations mean. Each sends messages, and says where an arriving payload goes and what its arrival completes.

mod active;
mod after;
mod arrival;
mod direct;
mod local;
mod mapped;
mod order;
mod question;
mod remote;
mod run;
mod serve;
mod stream;
mod synchronous;
mod tagged;
mod window;

pub(super) use active::IdleBoxes;
pub(crate) use arrival::Arrival;
pub(super) use arrival::{Body, Goal};
pub(super) use direct::Accesses;
pub(super) use local::Jobs;
pub use local::Work;
pub(super) use mapped::Mapped;
use mapped::copy_on_host;
pub(super) use order::{Group, Order};
pub(super) use question::Question;
pub(super) use remote::Direct;
pub(crate) use remote::Remote;
pub(super) use stream::Stream;
