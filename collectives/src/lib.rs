//! Groups and collectives for Laneway, on host and device memory.
//!
//! Every rank of a [`Group`] starts the same collectives in the same order. Each returns a [`Collective`], which holds
//! its buffers until it ends. If one rank fails, dies or passes other arguments, all get an [`Error`] that names it.
//!
//! ```no_run
//! use laneway_collectives::{Group, Reduce};
//!
//! # fn main() -> laneway_collectives::Result<()> {
//! let worker = laneway::open()?.worker()?;
//! let group = Group::from_env(&worker)?;
//! let sums = group.allreduce(Reduce::Sum, vec![1.0_f32; 1024]).wait()?;
//! assert_eq!(sums[0], group.size() as f32);
//! # Ok(())
//! # }
//! ```

mod buffer;
mod call;
mod collective;
mod error;
mod executor;
mod group;
mod join;
mod operations;
mod schedule;

pub use buffer::{Buffer, Buffers, Number, RawBuffers, RawSlice};
pub use collective::{Collective, Failed, Outcome};
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use half::{bf16, f16};
pub use join::{Member, this_host};
pub use laneway::Reduce;

/// FNV-1a with a last scramble. Ranks compare these, so unlike the standard hash it is the same in every build.
fn hash(seed: u64, bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = seed.to_le_bytes().into_iter().chain(bytes).fold(0xcbf2_9ce4_8422_2325, step);
    (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Manual;
