//! What the operations mean. Each sends messages, and says where an arriving payload goes and what its arrival completes.

mod active;
mod after;
mod arrival;
mod direct;
mod local;
mod order;
mod remote;
mod run;
mod serve;
mod stream;
mod synchronous;
mod tagged;

pub(super) use active::Mailroom;
pub(crate) use arrival::Arrival;
pub(super) use arrival::{Body, Goal};
pub(super) use direct::Accesses;
pub(super) use local::Jobs;
pub use local::Work;
pub(super) use order::{Group, Order};
pub(crate) use remote::Remote;
use remote::copy_on_host;
pub(super) use remote::{Direct, Mapped, Question};
pub(super) use stream::Stream;
