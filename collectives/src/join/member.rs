//! What a rank tells the others of itself.

use std::sync::Arc;

use laneway::{Address, Worker};
use serde::{Deserialize, Serialize};

use super::cpus::Cpus;
use super::encode;
use crate::{Error, Result};

/// A worker's address, and where it runs. Like the address, it lets whoever has it send to that worker.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "(Vec<u8>, Cpus)", try_from = "(Vec<u8>, Cpus)")]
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
        encode(self).unwrap_or_default()
    }

    /// Reads one, and ignores what follows it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Member> {
        let parts: (Vec<u8>, Cpus) =
            postcard::from_bytes(bytes).or(Err(Error::invalid("a member's bytes are damaged")))?;
        parts.try_into()
    }
}

impl From<Member> for (Vec<u8>, Cpus) {
    fn from(member: Member) -> Self {
        (member.address.to_bytes(), member.cpus)
    }
}

impl TryFrom<(Vec<u8>, Cpus)> for Member {
    type Error = Error;

    fn try_from((address, cpus): (Vec<u8>, Cpus)) -> Result<Member> {
        Ok(Member { address: Arc::new(Address::from_bytes(&address)?), cpus })
    }
}
