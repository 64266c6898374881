//! Ending a request early. Its buffer comes back as soon as nothing can touch it, which rarely needs the peer.

use super::link::Owner;
use super::{Engine, RequestKey};
use crate::Error;
use crate::request::State;

impl Engine {
    /// Cancels a request with the error `why`, or with [`Error::Abandoned`] if it may still take effect.
    pub fn cancel(&mut self, key: RequestKey, why: Error) {
        match self.requests.state(key) {
            State::Done | State::Committed => {}
            State::Detached => self.requests.finish(key, Err(why)),
            State::Posted(tags) => {
                self.matching[tags as usize].posted.remove(key);
                self.requests.finish(key, Err(why));
            }
            State::Queued(connection) => {
                self.requests.finish(key, Err(why));
                self.forget_cancelled(connection);
            }
            State::Leaving(link) => {
                if self.take_back(link, Owner::Request(key)) {
                    self.requests.finish(key, Err(Error::Abandoned));
                }
            }
            State::Landing(link) => self.cancel_landing(link, why),
            State::Sending(send) => self.withdraw(send, why),
            State::Fetching(fetch) => self.cancel_fetch(fetch, why),
            State::Reading(connection) => self.cancel_stream_receive(connection, key, why),
            State::Unanswered(connection) => self.cancel_question(connection, key, why),
            State::Working(job) => self.cancel_job(job, why),
            State::Parked => self.cancel_parked(key, why),
        }
        self.settle();
    }
}
