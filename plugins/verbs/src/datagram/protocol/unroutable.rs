//! The addresses to which no route was found lately.
//!
//! A search that fails may block the port for a second, and its peer asks again far more often than that.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MOST: usize = 256;

pub(super) struct Unroutable {
    /// Each with the time at which it is forgotten, oldest first.
    addresses: VecDeque<(Vec<u8>, Instant)>,
    /// The last search, whose end is known only at the next look at the clock.
    latest: Option<Vec<u8>>,
    memory: Duration,
}

impl Unroutable {
    /// A peer that was cut off for the whole keepalive goes on asking for half as long again.
    pub fn new(keepalive: Duration) -> Unroutable {
        Unroutable { addresses: VecDeque::new(), latest: None, memory: keepalive / 4 }
    }

    pub fn has(&self, address: &[u8], now: Instant) -> bool {
        self.addresses.iter().any(|(known, until)| now < *until && known == address)
    }

    /// [`Unroutable::keep_time`] must follow before the next search.
    pub fn add(&mut self, address: Vec<u8>) {
        self.latest = Some(address);
    }

    pub fn keep_time(&mut self, now: Instant) {
        let Some(address) = self.latest.take() else { return };
        self.addresses.retain(|(_, until)| now < *until);
        if self.addresses.len() == MOST {
            self.addresses.pop_front();
        }
        self.addresses.push_back((address, now + self.memory));
    }
}
