//! Unmodified clients of UCX, on Laneway.

#[path = "../../../../bindings/ucp/src/abi/mod.rs"]
#[allow(dead_code, unused_imports, reason = "only its tables are read")]
mod abi;
mod interface;
mod mpi;
mod nixl;
mod osu;
mod tools;
mod ucc;
#[path = "../../../../bindings/ucc/src/abi.rs"]
#[allow(dead_code, unused_imports, clippy::duplicate_mod, reason = "only its tables are read")]
mod ucc_abi;
mod wheels;
