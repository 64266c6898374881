//! The transport through its ABI, on loopback and in namespaces that the tests make.

mod batching;
mod closing;
mod errors;
mod listening;
mod namespaces;
mod processes;
mod strangers;
mod support;
mod traffic;

laneway_conformance::suite!(laneway_tcp::entry, "lo");
