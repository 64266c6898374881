//! Laneway's transport over libfabric's reliable datagram (RDM) endpoints. `docs/libfabric.md` describes it.
//!
//! From the bottom: `sys` declares the library, `startup` loads it, `providers` finds the devices, and `endpoint` makes
//! the calls. `link` is one connection's protocol, and `engine` runs all those of an endpoint. `domain` and `port` face
//! the host.

mod domain;
mod endpoint;
mod engine;
mod link;
mod mailbox;
mod peers;
mod port;
mod providers;
mod slots;
mod startup;
#[doc(hidden)]
pub mod sys;
mod thread;
mod wire;

laneway_plugin_api::export_plugin!(transport "libfabric": domain::Domain);
