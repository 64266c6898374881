//! The safe API. It owns the core, and runs handlers, callbacks and wakers with no borrow of it held.

mod bindings;
mod buffer;
mod commands;
mod datatype;
mod device;
mod endpoint;
mod handle;
mod handlers;
mod library;
mod listener;
mod message;
#[doc(hidden)]
pub mod raw;
mod region;
mod reply;
mod request;
mod scope;
mod upcalls;
mod worker;

pub use buffer::{Buffer, List, Raw, Sink, Source};
pub use datatype::{Packed, Unpacked};
pub use device::{After, Element, Reduce};
pub use endpoint::Endpoint;
pub use handle::Handle;
pub use listener::{Incoming, Listener};
pub use message::{KeptMessage, Message, Probe};
pub use region::{Region, RegionSlice, RemoteRegion, Word};
pub use reply::{Pending, Reply};
pub use request::{Completed, Failed, Outcome, Request, RequestId};
pub use scope::{Lent, LentMut, Scope};
pub use worker::Worker;
