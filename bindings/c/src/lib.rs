//! liblaneway: the C interface, on the public APIs of `laneway` and `laneway-collectives` alone.
//!
//! `include/laneway.h` and the Fortran module are generated from these modules, comments included, so the comments
//! speak to C programmers. The header's preface states what a caller promises: pointers that are not null are valid,
//! a worker is used by one thread at a time, and a buffer stays valid until its request ends. Every `unsafe` block
//! here rests on that.

mod arguments;
mod buffer;
mod collectives;
mod context;
mod elements;
mod endpoint;
mod group;
mod inquiries;
mod listener;
mod logging;
mod messages;
mod options;
mod region;
mod remote;
mod request;
mod running;
mod status;
mod worker;
