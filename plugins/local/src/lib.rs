//! What Laneway's transports have in common on a host: files in memory, links and grants of memory to other processes, and
//! wake-ups.

mod doorbell;
pub mod file;
mod grant;
mod identity;
pub mod link;
pub mod system;

pub use doorbell::Doorbell;
pub use grant::{Grants, Mark, NOTE, Pass, Passes, Terms};
