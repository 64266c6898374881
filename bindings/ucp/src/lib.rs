//! `libucp.so.0`: UCX's C interface, versions 1.13 to 1.22, on Laneway's public API.
//!
//! Only C calls the exported functions, and UCX's headers are their contract. The types of their parameters, from
//! `abi`, stand for what that contract promises of each pointer, so most of the functions need no `unsafe`.
//!
//! No borrow is held while a client's code runs: any callback may call any function, except a datatype's `pack` and
//! `unpack`, which run inside the worker as they do in UCX.

mod abi;
mod active;
mod atomics;
mod call;
mod config;
mod context;
mod datatype;
mod deprecated;
mod descriptor;
mod endpoint;
mod generic;
mod libucs;
mod listener;
mod lock;
mod log;
mod memory;
mod packed;
mod print;
mod remote;
mod request;
mod send;
mod sgl;
mod socket;
mod status;
mod stream;
mod tagged;
mod unsupported;
mod wakeup;
mod worker;
