//! The RDMA transports, as they are shipped, on the software adapter.

mod atomics;
mod bundling;
mod choosing;
mod conformance;
mod datagrams;
mod dynamic;
mod failures;
mod matrix;
mod memory;
mod ports;
mod pretend_gpu;
mod rails;
mod registration;
mod setup;
mod topology;

#[path = "../../../api/layouts.rs"]
mod layouts;
#[path = "../../../api/operations.rs"]
mod operations;
#[allow(dead_code, unused_imports, unused_macros, reason = "it serves more tests than these")]
#[path = "../../../api/rig.rs"]
mod rig;
