//! Operations that wait for the caller's work on a device, and keep their place in every order meanwhile.
//!
//! Such an operation is posted with its buffer's class left unknown, which no fast path takes. The queue, matching and
//! the stream each ask for the real buffer before they would touch it, and stand still until it is released.

use super::{Arrival, Work};
use crate::engine::{Engine, RequestKey, Started};
use crate::memory::Data;
use crate::request::State;
use crate::{Error, Result};

impl Engine {
    pub(in crate::engine) fn post_after(
        &mut self,
        work: Work,
        data: Data,
        post: impl FnOnce(&mut Engine, Data) -> Started,
    ) -> Started {
        let started = post(self, data.of_unknown_class());
        if let Started::Pending(id) = started
            && !self.requests.is_done(id.key())
        {
            self.release_after(id.key(), work, data);
            self.settle();
        }
        started
    }

    /// The work that a request waited for has ended, or failed.
    pub(super) fn end_wait(&mut self, request: RequestKey, data: Result<Data>) {
        let data = match data {
            Ok(data) => data,
            Err(error) if self.requests.state(request) == State::Parked => return self.drop_parked(request, error),
            Err(error) => return self.cancel(request, error),
        };
        self.requests.get(request).inspect(|it| it.data.set(data));
        match self.requests.state(request) {
            State::Queued(connection) => self.wake_link(self.connections[connection].control),
            State::Reading(connection) => self.pump_stream(connection),
            State::Parked => {
                if let Some(arrival) = self.parked.remove(&request) {
                    self.requests.set_state(request, State::Detached);
                    self.receive_into(request, arrival, data);
                }
            }
            _ => {}
        }
    }

    /// Keeps a message for the receive that matched it.
    pub(super) fn park(&mut self, request: RequestKey, arrival: Arrival) {
        self.requests.set_state(request, State::Parked);
        self.parked.insert(request, arrival);
    }

    /// An eager message's sender has been told of success, so only the worker's end drops it.
    pub(in crate::engine) fn cancel_parked(&mut self, request: RequestKey, why: Error) {
        if why == Error::Closed || self.parked.get(&request).is_some_and(Arrival::is_announced) {
            self.drop_parked(request, why);
        }
    }

    fn drop_parked(&mut self, request: RequestKey, why: Error) {
        if let Some(arrival) = self.parked.remove(&request) {
            self.acknowledge(&arrival);
            self.decline(arrival, Some(&why));
        }
        self.requests.finish(request, Err(why));
    }
}
