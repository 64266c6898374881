//! The facts of UCX's binary interface, and the kinds of pointer that cross it. Names are those of the headers.

#[macro_use]
mod tables;
mod constants;
mod pointers;
mod structures;

pub use constants::*;
pub use pointers::*;
pub use structures::*;
