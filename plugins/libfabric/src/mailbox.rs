//! What waits for a port's next poll, whoever took it from the provider.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use laneway_local::system::failed;
use laneway_plugin_api::{Error, Head, Result, Token};
use rustix::event::{EventfdFlags, eventfd};

pub enum News {
    Up,
    Accepted,
    /// A copy, so that a worker which computes holds no slot.
    Frame(Head, Box<[u8]>),
    Completion(Token, Result<u64>),
    /// A link that answered busy may have room. This only wakes the worker.
    Room,
    Down(Error),
}

pub struct Mailbox {
    /// Each with its link's index.
    pub news: VecDeque<(usize, News)>,
    /// Its worker sleeps, or is about to, and the doorbell is silent.
    pub is_armed: bool,
    pub doorbell: Doorbell,
    /// The number in its port's address, which no later port has.
    pub serial: u64,
}

impl Mailbox {
    pub fn post(&mut self, link: usize, news: News) {
        self.news.push_back((link, news));
        if std::mem::take(&mut self.is_armed) {
            self.doorbell.ring();
        }
    }
}

/// A descriptor that one thread makes readable to wake another.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> Result<Doorbell> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Doorbell).map_err(no_descriptor)
    }

    pub fn ring(&self) {
        // This fails only if the count is full, when the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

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

pub fn no_descriptor(errno: rustix::io::Errno) -> Error {
    failed("make a descriptor to sleep on", errno)
}
