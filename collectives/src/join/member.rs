//! What a rank tells the others of itself.

use std::sync::Arc;

use laneway::{Address, Worker};
use laneway_local::system::{boot, mix};

use super::cpus::Cpus;
use super::encode;
use crate::{Error, Result};

/// A worker's address, and where it runs. Like the address, it lets whoever has it send to that worker.
#[derive(Clone)]
pub struct Member(Arc<Facts>);

struct Facts {
    address: Address,
    host: u64,
    cpus: Cpus,
}

/// A number that is the same for all threads that reach each other through shared memory.
///
/// They are those of one user in one network namespace of one machine, and a group takes them for one host.
pub fn this_host() -> u64 {
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |about| about.st_ino);
    mix(boot(), [namespace, rustix::process::geteuid().as_raw().into()])
}

impl Member {
    /// A worker of this thread's.
    pub fn of(worker: &Worker) -> Member {
        Member(Arc::new(Facts { address: worker.address(), host: this_host(), cpus: Cpus::of_this_thread() }))
    }

    /// What [`this_host`] was where it was made.
    pub fn host(&self) -> u64 {
        self.0.host
    }

    pub(crate) fn address(&self) -> &Address {
        &self.0.address
    }

    pub(super) fn cpus(&self) -> &Cpus {
        &self.0.cpus
    }

    /// It as bytes, which state their own length.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&(self.address().to_bytes(), self.host(), self.cpus())).unwrap_or_default()
    }

    /// Reads one, and ignores what follows it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Member> {
        let damaged = |_| Error::invalid("a member's bytes are damaged");
        let (address, host, cpus) = postcard::from_bytes(bytes).map_err(damaged)?;
        Ok(Member(Arc::new(Facts { address: Address::from_bytes(address)?, host, cpus })))
    }
}
