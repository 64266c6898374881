//! Memory as a worker sees it: users' buffers, regions that peers access, and pools.

mod adapters;
mod atomic;
mod bounce;
mod cache;
mod copy;
mod data;
mod engines;
mod grant;
mod mapping;
mod region;
mod remote;
mod staging;

pub(crate) use adapters::Adapters;
pub use atomic::AtomicOp;
pub(crate) use bounce::{Bounce, Slot};
pub(crate) use cache::{Cache, CacheLimits, Registered, Use};
pub(crate) use copy::{copy, copy_mapped, copy_shared};
pub(crate) use data::{Classes, Codec, Data, List, Spans};
pub use data::{Pack, Unpack};
pub(crate) use engines::Engines;
pub(crate) use grant::{Attachment, Grant};
pub(crate) use mapping::{Mapping, RegionMapping};
pub use region::Access;
pub(crate) use region::{Backing, Exposed, Key, Regions, Served, revoked};
pub(crate) use remote::{Action, OneSided, Remote};
pub(crate) use staging::{Block, Staging};
