//! The libfabric transport on real providers, and under `strict.c`. `.ci/suites/libfabric` installs what these need.

mod guest;
mod headers;
mod memory;
mod peers;
mod providers;
mod setup;
mod startup;

#[path = "../../../api/layouts.rs"]
mod layouts;
#[path = "../../../api/operations.rs"]
mod operations;
#[allow(dead_code, reason = "it serves more tests than these")]
#[path = "../../../mlx5/tests/mlx5_transports/pretend_gpu.rs"]
mod pretend_gpu;
#[allow(dead_code, unused_imports, unused_macros, reason = "it serves more tests than these")]
#[path = "../../../processes/rig.rs"]
mod processes;
#[allow(dead_code, unused_imports, unused_macros, reason = "it serves more tests than these")]
#[path = "../../../api/rig.rs"]
mod rig;
