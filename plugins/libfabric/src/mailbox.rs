//! What waits for a port's next poll, whoever took it from the provider.

use std::collections::VecDeque;

use laneway_local::Doorbell;
use laneway_plugin_api::{Error, Head, Result, Token};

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
