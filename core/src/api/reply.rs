//! What a thread gets back from a worker that it has posted to.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomPinned;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::commands::Job;
use super::{Handle, Outcome, RequestId};
use crate::key::RequestKey;

/// How long a thread spins for its reply before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// The bits of an answer's state. Neither is ever cleared.
const HAS_WAKER: u8 = 1;
const FILLED: u8 = 2;

/// Where a command leaves its result. Only a wait that sleeps takes a lock.
pub(super) struct Answer<T> {
    state: AtomicU8,
    /// Its command's until it is filled, and then its reply's.
    value: UnsafeCell<Option<T>>,
    waker: Mutex<Option<Waker>>,
    /// The request that it waits for, and whether dropping cancels that. Only the worker's thread uses them.
    request: AtomicU64,
    is_input: AtomicBool,
}

impl<T> Default for Answer<T> {
    fn default() -> Answer<T> {
        let (state, value, waker, request, is_input) = Default::default();
        Answer { state, value, waker, request, is_input }
    }
}

impl<T> Answer<T> {
    pub fn note_request(&self, request: RequestId, is_input: bool) {
        self.request.store(request.0.0, Relaxed);
        self.is_input.store(is_input, Relaxed);
    }

    fn is_filled(&self) -> bool {
        self.state.load(Acquire) & FILLED != 0
    }

    fn swap_waker(&self, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.waker.lock().unwrap_or_else(PoisonError::into_inner), waker)
    }

    /// Waits for a while without sleeping. It soon yields, in case the worker's thread needs this core.
    fn spin(&self) {
        const SPINS_PER_YIELD: u32 = 128;
        let mut began = None;
        loop {
            for _ in 0..SPINS_PER_YIELD {
                if self.is_filled() {
                    return;
                }
                std::hint::spin_loop();
            }
            if began.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return;
            }
            std::thread::yield_now();
        }
    }
}

/// The right to give a job its answer.
pub(super) struct Filler<T>(pub Arc<Job<T>>);

impl<T> Filler<T> {
    pub fn fill(self, value: T) {
        let answer = &self.0.answer;
        // SAFETY: a job has one filler, and its reply touches the value only once it has seen the bit.
        unsafe { *answer.value.get() = Some(value) };
        if answer.state.fetch_or(FILLED, AcqRel) & HAS_WAKER != 0
            && let Some(waker) = answer.swap_waker(None)
        {
            waker.wake();
        }
    }
}

/// What [`Handle::run`] will return. Await it, or wait for it on any thread but the worker's.
///
/// To await it by reference, pin it. It then cannot be waited for a second time:
///
/// ```compile_fail,E0277
/// # async fn twice(mut reply: laneway_core::Reply<u8>) {
/// (&mut reply).await;
/// reply.wait();
/// # }
/// ```
pub struct Reply<T> {
    job: Arc<Job<T>>,
    _pinned: PhantomPinned,
}

impl<T> Reply<T> {
    pub(super) fn new(job: Arc<Job<T>>) -> Reply<T> {
        Reply { job, _pinned: PhantomPinned }
    }

    fn take(&mut self) -> Option<T> {
        let answer = &self.job.answer;
        // SAFETY: the filler is done with the value, and a job has one reply.
        answer.is_filled().then(|| unsafe { (*answer.value.get()).take() })?
    }

    fn take_or_wake(&mut self, waker: &Waker) -> Poll<T> {
        let answer = &self.job.answer;
        if !answer.is_filled() {
            answer.swap_waker(Some(waker.clone()));
            answer.state.fetch_or(HAS_WAKER, AcqRel);
        }
        self.take().map_or(Poll::Pending, Poll::Ready)
    }

    fn block(&mut self) -> T {
        struct Unpark(std::thread::Thread);

        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        self.job.answer.spin();
        self.take().unwrap_or_else(|| {
            let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
            loop {
                match self.take_or_wake(&waker) {
                    Poll::Ready(value) => return value,
                    Poll::Pending => std::thread::park(),
                }
            }
        })
    }

    /// Blocks until it is there: spinning at first, then sleeping.
    pub fn wait(mut self) -> T {
        self.block()
    }
}

impl<T> Future for Reply<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // SAFETY: no field is pinned along with the reply, which itself stays in place.
        unsafe { self.get_unchecked_mut() }.take_or_wake(context.waker())
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// A [`Request`](crate::Request) that another thread posted. Await it, or wait for it on any thread but the worker's.
/// Dropping it does what dropping the request does.
#[must_use = "a request that is dropped reports no error, and a receive is cancelled"]
pub struct Pending<B: Send + 'static> {
    pub(super) reply: Reply<std::thread::Result<Outcome<B>>>,
    pub(super) handle: Handle,
}

impl<B: Send + 'static> Pending<B> {
    /// Blocks until it ends: spinning at first, then sleeping.
    pub fn wait(mut self) -> Outcome<B> {
        self.reply.block().unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.reply.job.answer.is_filled()
    }

    /// See [`Request::cancel`](crate::Request::cancel).
    pub fn cancel(&self) {
        self.cancel_if(|_| true);
    }

    fn cancel_if(&self, condition: fn(bool) -> bool) {
        let job = self.reply.job.clone();
        self.handle.0.post::<(), _>(move |worker, _| {
            if let Some(worker) = worker.filter(|_| condition(job.answer.is_input.load(Relaxed))) {
                worker.cancel(RequestId(RequestKey(job.answer.request.load(Relaxed))));
            }
        });
    }
}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        // SAFETY: as for a reply.
        let polled = unsafe { self.get_unchecked_mut() }.reply.take_or_wake(context.waker());
        polled.map(|ended| ended.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<B: Send + 'static> Drop for Pending<B> {
    fn drop(&mut self) {
        if !self.is_done() {
            self.cancel_if(|is_input| is_input);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
