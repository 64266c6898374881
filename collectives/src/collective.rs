//! A collective under way, and its outcome.

use std::fmt;
use std::marker::PhantomPinned;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use laneway::{Request, Worker};

use crate::call::Kind;
use crate::{Buffers, Error, Group, Result};

/// How a collective ended. Either way its buffers come back, and are never touched again.
pub type Outcome<B> = Result<B, Failed<B>>;

/// A collective that failed, and with it its group. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why.
    pub error: Error,
    /// The collective's buffers. The output may hold anything.
    pub buffers: B,
}

#[inline]
fn outcome<B>(buffers: B, result: Result<()>) -> Outcome<B> {
    match result {
        Ok(()) => Ok(buffers),
        Err(error) => Err(Failed { error, buffers }),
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

/// A collective under way, which holds its buffers. Wait for it, test it, `.await` it, or give it a callback.
///
/// It moves in any call that makes [progress](Worker::progress) on the group's worker. If it is dropped it goes on,
/// since the other ranks count on it, and its buffers are dropped when it ends.
#[must_use = "a collective that is dropped reports no error"]
pub struct Collective<'g, B: Send + 'static> {
    group: &'g Group<'g>,
    /// Its run, or why it never started.
    run: Result<usize>,
    /// Taken once the run has been collected, or has a callback.
    buffers: Option<B>,
    /// What a task that awaits it sleeps on.
    awaited: Option<Pin<Box<Request<'g, ()>>>>,
    /// Only a pinned collective can return its outcome and live on, and `wait` cannot be called on that.
    _pinned: PhantomPinned,
}

impl<'g, B: Buffers> Collective<'g, B> {
    #[inline(always)]
    pub(crate) fn start(group: &'g Group<'g>, kind: Kind, mut buffers: B) -> Collective<'g, B> {
        // SAFETY: the buffers are held by this or by the run's callback until the run has ended, or else are leaked.
        let run = unsafe { group.state().start(group.site(), kind, buffers.element(), buffers.memories()) };
        Collective::holding(group, run, buffers)
    }
}

impl<'g, B: Send + 'static> Collective<'g, B> {
    #[inline]
    pub(crate) fn holding(group: &'g Group<'g>, run: Result<usize>, buffers: B) -> Collective<'g, B> {
        Collective { group, run, buffers: Some(buffers), awaited: None, _pinned: PhantomPinned }
    }

    /// Its run, while that is its own.
    fn run(&self) -> Option<usize> {
        self.buffers.as_ref().and(self.run.as_ref().ok().copied())
    }

    /// Takes its outcome, if it has ended.
    fn collect(&mut self) -> Option<Outcome<B>> {
        self.buffers.as_ref().filter(|_| self.is_done())?;
        let result = match &self.run {
            Ok(run) => self.group.state().collect(*run)?,
            Err(error) => Err(error.clone()),
        };
        Some(outcome(self.buffers.take()?, result))
    }

    /// Whether it has ended, so that [`Collective::wait`] returns at once. This does not call [`Worker::progress`].
    ///
    /// Ask before sleeping on the worker: after false, the worker wakes for whatever the collective needs.
    pub fn is_done(&self) -> bool {
        self.run().is_none_or(|run| self.group.state().test(self.group.site(), run))
    }

    /// Makes [progress](Worker::progress) once, and says whether it has ended.
    ///
    /// It is for a loop that spins, and is quicker there than [`Collective::is_done`], since it watches shared memory itself.
    /// Ask that before sleeping.
    #[inline]
    pub fn progress(&self) -> bool {
        self.run().is_none_or(|run| {
            let poll = || self.group.state().poll(self.group.site(), run);
            poll() || (self.group.worker().progress() && poll())
        })
    }

    /// The algorithm that was chosen, in words such as `knomial, radix 4`. There is none if it never started.
    pub fn algorithm(&self) -> Option<String> {
        self.group.state().algorithm(self.run()?)
    }

    /// Makes progress until it ends: spinning at first, or yielding if ranks outnumber CPUs, and then sleeping.
    #[inline]
    pub fn wait(mut self) -> Outcome<B> {
        let result = self.run.clone().and_then(|run| self.group.site().wait(run, self.group.is_crowded));
        outcome(self.buffers.take().expect("only a pinned collective outlives its outcome"), result)
    }

    /// Fails the group, with [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut), if this has not ended after `limit`.
    pub fn timeout(self, limit: Duration) -> Self {
        if let Some(run) = self.run() {
            self.group.state().set_deadline(self.group.site(), run, limit);
        }
        self
    }

    /// Has a later [`Worker::progress`] call `callback` with the outcome. It may use the worker freely.
    pub fn then(mut self, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static) {
        let Some(outcome) = self.collect() else { return self.hand_over(callback) };
        self.group.worker().ready().then(move |worker, _| callback(worker, outcome));
    }

    #[inline(never)]
    fn let_go(&mut self) {
        if self.collect().is_none() {
            self.hand_over(|_, _| {});
        }
    }

    /// Leaves the buffers with a run that has not ended.
    fn hand_over(&mut self, callback: impl FnOnce(&Worker, Outcome<B>) + Send + 'static) {
        if let Some((run, buffers)) = self.run().zip(self.buffers.take()) {
            self.group
                .state()
                .call_back(run, Box::new(move |worker, result| callback(worker, outcome(buffers, result))));
        }
    }
}

impl<B: Send + 'static> Drop for Collective<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.buffers.is_some() {
            self.let_go();
        }
    }
}

/// With a task in [`Worker::drive`], an awaited collective sleeps. Without one it polls the worker itself, and yields.
///
/// To await it by reference, pin it. It then cannot be waited for a second time:
///
/// ```compile_fail,E0277
/// # async fn twice(mut barrier: laneway_collectives::Collective<'_, ()>) {
/// (&mut barrier).await;
/// barrier.wait();
/// # }
/// ```
impl<B: Send + 'static> Future for Collective<'_, B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        // SAFETY: no field is pinned along with the collective, which itself stays in place.
        let this = unsafe { self.get_unchecked_mut() };
        let group = this.group;
        while let Some(run) = this.run().filter(|_| !this.is_done()) {
            let awaited = this.awaited.get_or_insert_with(|| Box::pin(group.state().await_end(group.worker(), run)));
            if awaited.as_mut().poll(context).is_pending() {
                if group.is_crowded {
                    std::thread::yield_now();
                }
                return Poll::Pending;
            }
            this.awaited = None;
        }
        this.collect().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B: Send + 'static> fmt::Debug for Collective<'_, B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Collective").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
