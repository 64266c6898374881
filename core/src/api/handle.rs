//! Posting from other threads.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::buffer::sealed::Buffer;
use super::commands::Commands;
use super::request::outcome;
use super::{Pending, Reply, Request, Sink, Source, Worker};
use crate::request::{Status, Watcher};
use crate::{EndpointId, Error, Result, Selector};

/// Posts to a worker from any thread, in order. The worker's own thread must keep making progress, or waiting.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Commands>);

impl Handle {
    /// Runs `call` on the worker's thread. The reply is [`Error::Closed`] if the worker has closed, and
    /// [`Error::Failed`] if `call` panics.
    pub fn run<R: Send + 'static>(&self, call: impl FnOnce(&Worker) -> R + Send + 'static) -> Reply<Result<R>> {
        self.0.post(move |worker, filler| {
            // The worker serves other threads too, so the panic goes to the one that asked.
            let run = |worker| {
                catch_unwind(AssertUnwindSafe(|| call(worker))).map_err(|_| Error::failed("the call panicked"))
            };
            filler.fill(worker.map_or(Err(Error::Closed), run));
        })
    }

    /// Starts any operation on the worker's thread: `post` is given the worker and `buffer`.
    ///
    /// If `post` panics, the buffer is gone, and the panic goes on in whoever waits for the result.
    pub fn post<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        post: impl for<'w> FnOnce(&'w Worker, B) -> Request<'w, B> + Send + 'static,
    ) -> Pending<B> {
        let reply = self.0.post(move |worker, filler| {
            let Some(worker) = worker else {
                return filler.fill(Ok(outcome(buffer, (Status::default(), Some(Error::Closed.into())))));
            };
            let request = match catch_unwind(AssertUnwindSafe(|| post(worker, buffer))) {
                Ok(request) => request,
                Err(panic) => return filler.fill(Err(panic)),
            };
            if !request.is_done() {
                filler.0.answer.note_request(request.id(), request.is_input());
            }
            request.then_as(Watcher::Thread, move |_, outcome| filler.fill(Ok(outcome)));
        });
        Pending { reply, handle: self.clone() }
    }

    /// Ends the worker's sleep, or else keeps it from the next one until it has made progress.
    pub fn wake(&self) {
        self.0.signal();
    }

    /// See [`Endpoint::send`](crate::Endpoint::send).
    pub fn send<B: Source + Send + 'static>(&self, to: EndpointId, tag: u64, buffer: B) -> Pending<B> {
        self.post(buffer, move |worker, buffer| worker.endpoint(to).send(tag, buffer))
    }

    /// See [`Worker::receive`].
    pub fn receive<B: Sink + Send + 'static>(&self, tags: impl Into<Selector>, buffer: B) -> Pending<B> {
        let tags = tags.into();
        self.post(buffer, move |worker, buffer| worker.receive(tags, buffer))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Handle").finish_non_exhaustive()
    }
}
