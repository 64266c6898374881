//! `libucc.so.1`: the part of UCC's C interface, versions 1.3 to 1.8, that Open MPI calls, on `laneway-collectives`.
//!
//! Whatever answers "not supported" is run by Open MPI itself, so that answer must be the same on every rank of a team.
//! It follows only from the team and from the arguments that MPI makes all ranks agree on.

mod abi;
mod call;
mod context;
mod devices;
mod library;
#[path = "from_ucp/log.rs"]
mod log;
mod open_mpi;
mod queue;
mod request;
mod roster;
mod staging;
mod team;
mod unsupported;
