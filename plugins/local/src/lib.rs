//! What Laneway's transports within a host have in common: files in memory, and grants of memory to other processes.

pub mod file;
mod grant;
mod identity;
pub mod system;

pub use grant::{Grants, Mark, NOTE, Pass, Passes, Terms};
