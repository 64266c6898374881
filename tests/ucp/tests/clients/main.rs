//! Unmodified clients of UCX, on Laneway.

#[path = "../../../../bindings/ucp/src/abi/mod.rs"]
#[allow(dead_code, unused_imports, reason = "only its tables are read")]
mod abi;
mod interface;
mod mpi;
mod nixl;
mod tools;
mod wheels;
