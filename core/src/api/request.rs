//! Requests and their outcomes.

use std::fmt;
use std::marker::PhantomPinned;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Worker;
use super::buffer::sealed::Buffer;
use crate::key::RequestKey;
use crate::request::{Pooled, Started, Status, Watcher};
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
    /// Where a received message came from. A stream's reads do not say.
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
pub(super) fn outcome<B>(buffer: B, (status, error): (Status, Option<Box<Error>>)) -> Outcome<B> {
    let Status { length, word: value, source } = status;
    match error {
        None => Ok(Completed { buffer, length, value, source }),
        Some(error) => Err(Failed { error: *error, buffer, length, value, source }),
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

/// Names a request that is under way, also after it was given a callback or a token. Once that has ended, it names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestId(pub(super) RequestKey);

#[derive(Clone, Copy)]
enum Stage {
    /// It succeeded as it was posted, with this value.
    Done(u64),
    /// Its buffer has been taken.
    Spent,
    /// Dropping cancels an input, and lets an output go on.
    Input(Pooled),
    Output(Pooled),
}

/// An operation under way, which holds its buffer. Wait for it, test it, `.await` it, or give it a callback.
///
/// Dropping a receive or a get cancels it. Anything else goes on, and its buffer is dropped when it ends.
#[must_use = "a request that is dropped reports no error, and a receive is cancelled"]
pub struct Request<'w, B: Buffer> {
    pub(super) worker: &'w Worker,
    stage: Stage,
    /// Its length if it succeeded as it was posted.
    length: usize,
    buffer: ManuallyDrop<B>,
    /// Only a pinned request can be spent and live on, and no method that takes `self` can be called on that.
    _pinned: PhantomPinned,
}

impl<'w, B: Buffer> Request<'w, B> {
    #[inline(always)]
    pub(super) fn new(worker: &'w Worker, started: Started, length: usize, is_input: bool, buffer: B) -> Self {
        let stage = match started {
            Started::Done(value) => Stage::Done(value),
            Started::Pending(slot) if is_input => Stage::Input(slot),
            Started::Pending(slot) => Stage::Output(slot),
        };
        Request { worker, stage, length, buffer: ManuallyDrop::new(buffer), _pinned: PhantomPinned }
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> Option<Pooled> {
        if let Stage::Input(slot) | Stage::Output(slot) = self.stage { Some(slot) } else { None }
    }

    /// Has the endpoint's next flush report its failure, should it be dropped.
    #[inline(always)]
    pub(super) fn on(self, endpoint: EndpointId, is_access: bool) -> Self {
        if let Some(slot) = self.slot() {
            self.worker.requests.attribute(slot, endpoint.key, is_access);
        }
        self
    }

    pub(super) fn is_input(&self) -> bool {
        matches!(self.stage, Stage::Input(_))
    }

    /// Takes the buffer, and with it the duty to see the request to its end. Without a slot, the status is given.
    #[inline(always)]
    fn take(&mut self) -> Option<(B, Result<Pooled, Status>)> {
        let state = match std::mem::replace(&mut self.stage, Stage::Spent) {
            Stage::Done(word) => Err(Status { length: self.length, word, ..Status::default() }),
            Stage::Input(slot) | Stage::Output(slot) => Ok(slot),
            Stage::Spent => return None,
        };
        // SAFETY: the buffer is there until the request is spent, which it is from here on.
        Some((unsafe { ManuallyDrop::take(&mut self.buffer) }, state))
    }

    /// The same, for a request that can move and so is not spent. With nothing to drop, it can stay in registers.
    #[inline(always)]
    fn into_parts(self) -> (B, Result<Pooled, Status>) {
        ManuallyDrop::new(self).take().expect("a request that can move is not spent")
    }

    /// The same, with a slot in any case.
    #[inline(always)]
    pub(super) fn into_slot(self) -> (B, Pooled) {
        let (requests, (buffer, state)) = (&self.worker.requests, self.into_parts());
        (buffer, state.unwrap_or_else(|status| requests.ended(status, Ok(()))))
    }

    /// Whether it has ended, so that [`Request::wait`] returns at once. This does not call [`Worker::progress`].
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.slot().is_none_or(|slot| slot.is_done())
    }

    /// Makes progress until it ends: spinning at first, then sleeping.
    #[inline(always)]
    pub fn wait(self) -> Outcome<B> {
        let (worker, is_input) = (self.worker, self.is_input());
        match self.into_parts() {
            (buffer, Err(status)) => outcome(buffer, (status, None)),
            (mut buffer, Ok(slot)) => {
                if !slot.is_done() {
                    buffer = Request::new(worker, Started::Pending(slot), 0, is_input, buffer).block();
                }
                outcome(buffer, worker.requests.collect(slot))
            }
        }
    }

    /// Makes progress until it is done, and leaves it to be collected. A handler that panics meanwhile drops it.
    #[inline(never)]
    fn block(self) -> B {
        self.worker.progress_until(clock::NEVER, |_| self.is_done());
        self.into_parts().0
    }

    /// Ends it early, with [`Error::Cancelled`], or [`Error::Abandoned`] if it may still take effect.
    ///
    /// It may succeed all the same. It ends at once, unless a peer or a device is in the middle of copying its buffer.
    pub fn cancel(&self) {
        self.worker.cancel(self.id());
    }

    /// Cancels it, with [`Error::TimedOut`], if it has not ended after `limit`.
    #[inline(always)]
    pub fn timeout(self, limit: Duration) -> Self {
        if let Some(slot) = self.slot() {
            self.worker.requests.set_deadline(slot, clock::nanoseconds(limit));
            self.worker.wake_driver();
        }
        self
    }

    /// Lets it run to its end unobserved, even if it is a receive. If a send or a remote access then fails, so does the
    /// next flush of its endpoint.
    pub fn detach(mut self) {
        if let Stage::Input(slot) = self.stage {
            self.stage = Stage::Output(slot);
        }
    }

    /// Its name for [`Worker::cancel`] and [`Worker::retract`].
    #[inline(always)]
    pub fn id(&self) -> RequestId {
        RequestId(self.slot().map_or(RequestKey::NONE, |slot| slot.key()))
    }

    /// Has [`Worker::next_report`] return `token` with the outcome.
    ///
    /// It is for buffers that own nothing: [`Raw`](crate::Raw), static slices and `()`.
    #[inline(always)]
    pub fn report(self, token: NonZeroU64)
    where
        B: Copy,
    {
        self.worker.report(self.into_slot().1, token);
    }

    /// Has a later [`Worker::progress`] call `callback` with the outcome. It may use the worker freely.
    #[inline(always)]
    pub fn then(self, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static)
    where
        B: Send + 'static,
    {
        self.then_as(Watcher::Callback, callback);
    }

    #[inline(always)]
    pub(super) fn then_as(self, watcher: Watcher, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static)
    where
        B: Send + 'static,
    {
        let (worker, (buffer, slot)) = (self.worker, self.into_slot());
        worker.call_back(slot, watcher, move |worker, ended| callback(worker, outcome(buffer, ended)));
    }
}

impl<B: Buffer> Drop for Request<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        let is_input = self.is_input();
        if let Some((buffer, Ok(slot))) = self.take() {
            self.worker.let_go(slot, is_input, buffer);
        }
    }
}

/// With a task in [`Worker::drive`], an awaited request sleeps. Without one it polls the worker itself, and yields.
///
/// To await it by reference, pin it. It can then still be cancelled, but not waited for a second time:
///
/// ```compile_fail,E0277
/// # async fn twice(mut request: laneway_core::Request<'_, ()>) {
/// (&mut request).await;
/// request.wait();
/// # }
/// ```
impl<B: Buffer> Future for Request<'_, B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        // SAFETY: no field is pinned along with the request, which itself stays in place.
        let this = unsafe { self.get_unchecked_mut() };
        if this.slot().is_some_and(|slot| !this.worker.poll_request(slot, context.waker())) {
            return Poll::Pending;
        }
        match this.take() {
            Some((buffer, Ok(slot))) => Poll::Ready(outcome(buffer, this.worker.requests.collect(slot))),
            Some((buffer, Err(status))) => Poll::Ready(outcome(buffer, (status, None))),
            None => Poll::Pending,
        }
    }
}

impl<B: Buffer> fmt::Debug for Request<'_, B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Request").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
