//! What a rank tells the others of itself.

use std::sync::Arc;

use laneway::{Address, Worker};

use super::cpus::Cpus;
use super::encode;
use crate::{Error, Result};

/// A worker's address, and where it runs. Like the address, it lets whoever has it send to that worker.
#[derive(Clone)]
pub struct Member {
    pub(super) address: Arc<Address>,
    pub(super) cpus: Cpus,
}

impl Member {
    /// A worker of this thread's.
    pub fn of(worker: &Worker) -> Member {
        Member { address: Arc::new(worker.address()), cpus: Cpus::of_this_thread() }
    }

    /// It as bytes, which state their own length.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&(self.address.to_bytes(), &self.cpus)).unwrap_or_default()
    }

    /// Reads one, and ignores what follows it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Member> {
        let damaged = |_| Error::invalid("a member's bytes are damaged");
        let (address, cpus) = postcard::from_bytes(bytes).map_err(damaged)?;
        Ok(Member { address: Arc::new(Address::from_bytes(address)?), cpus })
    }
}
