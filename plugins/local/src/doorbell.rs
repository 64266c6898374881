//! Waking a thread that sleeps on descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use laneway_plugin_api::Result;
use rustix::event::{EventfdFlags, eventfd};

use crate::system::failed;

/// A descriptor that one thread makes readable to wake another.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// One that is silent.
    pub fn new() -> Result<Doorbell> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        made.map(Doorbell).map_err(|errno| failed("make a descriptor to sleep on", errno))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // This fails only if the count is full, when the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Undoes every ring so far.
    pub fn silence(&self) {
        // This fails only if it was silent.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
