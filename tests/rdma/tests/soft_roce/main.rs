//! `rc_verbs` and `ud_verbs` on real verbs: soft-RoCE, in the guest that `with-soft-roce` boots. `tests/rdma/run` runs these.
//!
//! They take turns, since some pull a cable.

mod absent;
mod across;
mod command;
mod conformance;
mod datagrams;
mod guest;
mod matrix;
mod memory;
mod peers;
mod rails;
mod settings;

#[path = "../../../api/layouts.rs"]
mod layouts;
use laneway_testing::sandbox::log;
#[path = "../../../api/operations.rs"]
mod operations;
#[allow(dead_code, unused_imports, unused_macros, reason = "it serves more tests than these")]
#[path = "../../../processes/rig.rs"]
mod processes;
#[allow(dead_code, unused_imports, unused_macros, reason = "it serves more tests than these")]
#[path = "../../../api/rig.rs"]
mod rig;
