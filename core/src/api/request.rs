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

/// Names a request that is under way, also after it was given a callback or a token. Once that has ended, it names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestId(pub(super) RequestKey);

/// Where a request stands. A whole word, since padding would make moving a request stall the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Stage {
    /// It succeeded as it was posted, and the word is its value.
    Done,
    /// Its buffer has been taken.
    Spent,
    /// The word is its key. Dropping cancels an input, and lets an output go on.
    Input,
    Output,
}

/// An operation under way, which holds its buffer. Wait for it, test it, `.await` it, or give it a callback.
///
/// Dropping a receive or a get cancels it. Anything else goes on, and its buffer is dropped when it ends.
#[must_use = "a request that is dropped reports no error, and a receive is cancelled"]
pub struct Request<'w, B: Buffer> {
    pub(super) worker: &'w Worker,
    stage: Stage,
    word: u64,
    /// Its length if it succeeded as it was posted.
    length: usize,
    buffer: ManuallyDrop<B>,
    /// Only a pinned request can be spent and live on, and no method that takes `self` can be called on that.
    _pinned: PhantomPinned,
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
        let (stage, word) = match started {
            Started::Done(value) => (Stage::Done, value),
            Started::Pending(id) => {
                worker.disturb();
                if let Some((_, scope)) = buffer.loan() {
                    worker.engine().lend(RequestKey::of(id), scope);
                }
                (if is_input { Stage::Input } else { Stage::Output }, id)
            }
        };
        Request { worker, stage, word, length, buffer: ManuallyDrop::new(buffer), _pinned: PhantomPinned }
    }

    #[inline(always)]
    pub(super) fn key(&self) -> Option<RequestKey> {
        matches!(self.stage, Stage::Input | Stage::Output).then(|| RequestKey::of(self.word))
    }

    pub(super) fn is_input(&self) -> bool {
        self.stage == Stage::Input
    }

    /// Takes the buffer, and with it the duty to see the request to its end. Returns its key unless it is done.
    #[inline(always)]
    fn take(&mut self) -> Option<(B, Option<RequestKey>)> {
        let key = self.key();
        // SAFETY: the buffer is there until the request is spent, which it is from here on.
        (std::mem::replace(&mut self.stage, Stage::Spent) != Stage::Spent)
            .then(|| (unsafe { ManuallyDrop::take(&mut self.buffer) }, key))
    }

    #[inline(always)]
    fn status_at_once(&self) -> Status {
        Status { length: self.length, word: self.word, ..Status::default() }
    }

    /// Whether it has ended, so that [`Request::wait`] returns at once. This does not call [`Worker::progress`].
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.key().is_none_or(|key| self.worker.engine().is_done(key))
    }

    /// Makes progress until it ends: spinning at first, then sleeping.
    #[inline(always)]
    pub fn wait(self) -> Outcome<B> {
        // With nothing to clean up after a panic, the request can stay in registers.
        let mut this = ManuallyDrop::new(self);
        let (worker, stage) = (this.worker, this.stage);
        let is_done = this.is_done();
        let (mut buffer, key) = this.take().expect("a request that can move is not spent");
        let Some(key) = key else { return outcome(buffer, (this.status_at_once(), None)) };
        if !is_done {
            buffer = Request {
                worker,
                stage,
                word: this.word,
                length: 0,
                buffer: ManuallyDrop::new(buffer),
                _pinned: PhantomPinned,
            }
            .block();
        }
        outcome(buffer, worker.engine().collect(key))
    }

    /// Makes progress until it is done, and leaves it to be collected. A handler that panics meanwhile drops it.
    #[inline(never)]
    fn block(mut self) -> B {
        self.worker.progress_until(clock::NEVER, |_| self.is_done());
        self.stage = Stage::Spent;
        // SAFETY: the request was not spent, and now is.
        unsafe { ManuallyDrop::take(&mut self.buffer) }
    }

    /// Ends it early, with [`Error::Cancelled`], or [`Error::Abandoned`] if it may still take effect.
    ///
    /// It may succeed all the same. It ends at once, unless a peer or a device is in the middle of copying its buffer.
    pub fn cancel(&self) {
        if let Some(key) = self.key() {
            self.worker.cancel(RequestId(key));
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

    /// Lets it run to its end unobserved, even if it is a receive. If a send or a remote access then fails, so does the
    /// next flush of its endpoint.
    pub fn detach(mut self) {
        if self.is_input() {
            self.stage = Stage::Output;
        }
    }

    /// Its name for [`Worker::cancel`] and [`Worker::retract`].
    #[inline(always)]
    pub fn id(&self) -> RequestId {
        RequestId(self.key().unwrap_or_default())
    }

    /// Has [`Worker::next_report`] return `token` with the outcome. Unlike a callback, this allocates nothing.
    ///
    /// It is for buffers that own nothing: [`Raw`](crate::Raw), static slices and `()`.
    #[inline(always)]
    pub fn report(self, token: NonZeroU64)
    where
        B: Copy,
    {
        // With nothing to clean up after a panic, the request can stay in registers.
        let mut this = ManuallyDrop::new(self);
        let Some((_, key)) = this.take() else { return };
        let mut engine = this.worker.engine();
        let key = match key {
            Some(key) => key,
            None => engine.ended(this.status_at_once(), Ok(())),
        };
        engine.report(key, token);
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
        let Some((buffer, key)) = self.take() else { return RequestKey::default() };
        let key = key.unwrap_or_else(|| self.worker.engine().ended(self.status_at_once(), Ok(())));
        self.worker.call_back(key, Box::new(move |worker, ended| callback(worker, outcome(buffer, ended))));
        key
    }
}

impl<B: Buffer> Drop for Request<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        let is_input = self.is_input();
        if let Some((buffer, Some(key))) = self.take() {
            self.worker.let_go(key, is_input, buffer);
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
        if this.key().is_some_and(|key| !this.worker.poll_request(key, context.waker())) {
            return Poll::Pending;
        }
        this.take().map_or(Poll::Pending, |(buffer, key)| {
            Poll::Ready(outcome(
                buffer,
                key.map_or((this.status_at_once(), None), |key| this.worker.engine().collect(key)),
            ))
        })
    }
}

impl<B: Buffer> fmt::Debug for Request<'_, B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Request").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
