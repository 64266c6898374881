//! The part of libibverbs that Laneway uses, opened at run time so that a build needs no RDMA software.
//!
//! Names are those of `<infiniband/verbs.h>`, whose manual pages document them.

#![allow(missing_docs, non_camel_case_types, reason = "these are the C library's names")]

mod constants;
mod declare;
mod library;
mod types;

pub use constants::*;
pub use declare::{Fact, assertions};
pub use library::*;
pub use types::*;

/// Every size, offset and constant that this module relies on.
pub const FACTS: [&[Fact]; 3] = [constants::FACTS, types::FACTS, types::UNION_FACTS];
