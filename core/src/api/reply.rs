//! What a thread gets back from a worker that it has posted to.

use std::fmt;
use std::marker::PhantomPinned;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::{Handle, Outcome, RequestId};

/// How long a wait spins before it sleeps: a few times what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(50);

/// Where the worker's thread leaves its answer.
pub(super) struct Slot<T> {
    contents: Mutex<Contents<T>>,
    /// It changes under the lock, and stays true after the value is taken.
    is_filled: AtomicBool,
}

struct Contents<T> {
    value: Option<T>,
    waker: Option<Waker>,
    /// The request, once it is posted, and whether dropping cancels it.
    request: Option<(RequestId, bool)>,
}

impl<T> Slot<T> {
    fn lock(&self) -> MutexGuard<'_, Contents<T>> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_request(&self, key: RequestId, is_input: bool) {
        self.lock().request = Some((key, is_input));
    }

    pub fn fill(&self, value: T) {
        let mut contents = self.lock();
        let waker = contents.waker.take();
        contents.value = Some(value);
        self.is_filled.store(true, Release);
        drop(contents);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    fn poll(&self, waker: &Waker) -> Poll<T> {
        let mut contents = self.lock();
        if !self.is_filled.load(Relaxed) {
            contents.waker = Some(waker.clone());
        }
        contents.value.take().map_or(Poll::Pending, Poll::Ready)
    }

    /// Waits for a while without sleeping. It soon yields, in case the worker's thread needs this core.
    fn spin(&self) {
        const SPINS_PER_YIELD: u32 = 128;
        let mut began = None;
        loop {
            for _ in 0..SPINS_PER_YIELD {
                if self.is_filled.load(Relaxed) {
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

    fn wait(&self) -> T {
        struct Unpark(std::thread::Thread);

        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        self.spin();
        if let Some(value) = self.lock().value.take() {
            return value;
        }
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        loop {
            match self.poll(&waker) {
                Poll::Ready(value) => return value,
                Poll::Pending => std::thread::park(),
            }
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
    slot: Arc<Slot<T>>,
    _pinned: PhantomPinned,
}

impl<T> Reply<T> {
    pub(super) fn new() -> (Reply<T>, Arc<Slot<T>>) {
        let contents = Mutex::new(Contents { value: None, waker: None, request: None });
        let slot = Arc::new(Slot { contents, is_filled: AtomicBool::new(false) });
        (Reply { slot: slot.clone(), _pinned: PhantomPinned }, slot)
    }

    /// Blocks until it is there: spinning at first, then sleeping.
    pub fn wait(self) -> T {
        self.slot.wait()
    }
}

impl<T> Future for Reply<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.slot.poll(context.waker())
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
    pub fn wait(self) -> Outcome<B> {
        self.reply.slot.wait().unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.reply.slot.is_filled.load(Acquire)
    }

    /// See [`Request::cancel`](crate::Request::cancel).
    pub fn cancel(&self) {
        self.cancel_if(|_| true);
    }

    fn cancel_if(&self, condition: fn(bool) -> bool) {
        let slot = self.reply.slot.clone();
        self.handle.0.post(Box::new(move |worker| {
            let request = slot.lock().request.filter(|&(_, is_input)| condition(is_input));
            if let Some((worker, (key, _))) = worker.zip(request) {
                worker.cancel(key);
            }
        }));
    }
}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        self.reply.slot.poll(context.waker()).map(|ended| ended.unwrap_or_else(|panic| resume_unwind(panic)))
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
