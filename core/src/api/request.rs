//! Requests and their outcomes.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Worker;
use super::buffer::sealed::Buffer;
use crate::engine::{RequestKey, Started, Status};
use crate::{EndpointId, Error, clock};

/// How a request ended. Either way its buffer comes back, and is never touched again.
pub type Outcome<B> = Result<Completed<B>, Failed<B>>;

/// A request that succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed<B> {
    /// The request's buffer.
    pub buffer: B,
    /// How many bytes were sent or received.
    pub length: usize,
    /// A received message's tag, or the word's old value after a fetching atomic.
    pub value: u64,
    /// Where a received message came from.
    pub source: EndpointId,
}

/// A request that failed. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why.
    pub error: Error,
    /// The request's buffer.
    pub buffer: B,
    /// How many bytes a truncated receive, or a stream receive, holds.
    pub length: usize,
    /// The tag of the message that a receive had matched, if any.
    pub value: u64,
    /// Where that message came from.
    pub source: EndpointId,
}

#[inline(always)]
pub(super) fn outcome<B>(buffer: B, (status, error): (Status, Option<Error>)) -> Outcome<B> {
    let Status { length, word: value, peer: source } = status;
    match error {
        None => Ok(Completed { buffer, length, value, source }),
        Some(error) => Err(Failed { error, buffer, length, value, source }),
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.error, out)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.error, out)
    }
}

impl<B> std::error::Error for Failed<B> {}

/// What dropping a request does. A whole word, since padding would make moving a request stall the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum OnDrop {
    GoOn,
    Cancel,
}

/// An operation under way, which holds its buffer. Wait for it, test it, `.await` it, or give it a callback.
///
/// Dropping a receive or a get cancels it. Anything else goes on, and its buffer is dropped when it ends.
#[must_use = "a request that is dropped reports no error, and a receive is cancelled"]
pub struct Request<'w, B: Buffer> {
    worker: &'w Worker,
    started: Started,
    /// Its length if it succeeded as it was posted.
    length: usize,
    on_drop: OnDrop,
    /// Taken only as the request is consumed.
    buffer: Option<B>,
}

impl<'w, B: Buffer> Request<'w, B> {
    #[inline(always)]
    pub(super) fn new(
        worker: &'w Worker,
        started: Started,
        length: usize,
        is_input: bool,
        buffer: B,
    ) -> Request<'w, B> {
        if let Started::Pending(id) = started {
            worker.disturb();
            if let Some((_, scope)) = buffer.loan() {
                worker.engine().lend(id.key(), scope);
            }
        }
        let on_drop = if is_input { OnDrop::Cancel } else { OnDrop::GoOn };
        Request { worker, started, length, on_drop, buffer: Some(buffer) }
    }

    #[inline(always)]
    fn key(&self) -> Option<RequestKey> {
        if let Started::Pending(id) = self.started { Some(id.key()) } else { None }
    }

    pub(super) fn is_input(&self) -> bool {
        self.on_drop == OnDrop::Cancel
    }

    /// Whether it has ended, so that [`Request::wait`] returns at once. This does not call [`Worker::progress`].
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.key().is_none_or(|key| self.worker.engine().is_done(key))
    }

    /// Makes progress until it ends: spinning at first, then sleeping.
    #[inline(always)]
    pub fn wait(self) -> Outcome<B> {
        if let Some(key) = self.key().filter(|_| !self.is_done()) {
            self.worker.wait_for(key);
        }
        ManuallyDrop::new(self).collect()
    }

    /// Takes the outcome of a request that is done.
    #[inline(always)]
    fn collect(&mut self) -> Outcome<B> {
        let ended = match std::mem::replace(&mut self.started, Started::Done(0)) {
            Started::Done(word) => (Status { length: self.length, word, ..Status::default() }, None),
            Started::Pending(id) => self.worker.engine().collect(id.key()),
        };
        outcome(self.buffer.take().expect("a request was polled after it had returned its outcome"), ended)
    }

    /// Ends it early, with [`Error::Cancelled`], or [`Error::Abandoned`] if it may still take effect.
    ///
    /// It may succeed all the same. It ends at once, unless a peer or a device is in the middle of copying its buffer.
    pub fn cancel(&self) {
        if let Some(key) = self.key() {
            self.worker.cancel(key);
        }
    }

    /// Cancels it, with [`Error::TimedOut`], if it has not ended after `limit`.
    pub fn timeout(self, limit: Duration) -> Self {
        if let Some(key) = self.key() {
            self.worker.engine().set_deadline(key, clock::after(limit));
            self.worker.disturb();
        }
        self
    }

    /// Lets it run to its end unobserved, even if it is a receive.
    pub fn detach(mut self) {
        self.on_drop = OnDrop::GoOn;
    }

    /// Has a later [`Worker::progress`] call `callback` with the outcome. It may use the worker freely.
    pub fn then(self, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static)
    where
        B: Send + 'static,
    {
        self.then_by_key(callback);
    }

    pub(super) fn then_by_key(mut self, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static) -> RequestKey
    where
        B: Send + 'static,
    {
        let key = match std::mem::replace(&mut self.started, Started::Done(0)) {
            Started::Done(word) => {
                self.worker.engine().ended(Status { length: self.length, word, ..Status::default() }, Ok(()))
            }
            Started::Pending(id) => id.key(),
        };
        if let Some(buffer) = self.buffer.take() {
            self.worker.call_back(key, Box::new(move |worker, ended| callback(worker, outcome(buffer, ended))));
        }
        key
    }
}

impl<B: Buffer> Drop for Request<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = self.key() {
            self.worker.let_go(key, self.is_input(), self.buffer.take());
        }
    }
}

/// The buffer is never pinned.
impl<B: Buffer> Unpin for Request<'_, B> {}

/// With a task in [`Worker::drive`], an awaited request sleeps. Without one it polls the worker itself, and yields.
impl<B: Buffer> Future for Request<'_, B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        if let Some(key) = self.key()
            && !self.worker.poll_request(key, context.waker())
        {
            return Poll::Pending;
        }
        Poll::Ready(self.collect())
    }
}

impl<B: Buffer> fmt::Debug for Request<'_, B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Request").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
