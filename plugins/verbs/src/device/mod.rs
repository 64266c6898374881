//! Adapters, their ports, and what using them costs.

mod adapter;
mod costs;
mod discovery;
mod fork;
mod health;
pub(crate) mod platform;
mod retries;
mod site;
mod tables;
mod topology;

pub use adapter::Adapter;
pub(crate) use costs::{POLL_NS, capabilities};
pub(crate) use discovery::discover;
pub(crate) use health::Condition;
pub(crate) use retries::{PROBES, Retries, Timer};
pub use site::{Path, Site};
