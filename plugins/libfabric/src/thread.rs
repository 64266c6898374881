//! The thread that advances an endpoint while no worker does.
//!
//! Most providers do nothing unless they are called. Without this thread, a frame that was reported sent would wait for
//! its sender's next poll, and a peer that computes would look dead.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use laneway_local::Doorbell;
use laneway_plugin_api::system::with_signals_blocked;
use laneway_plugin_api::{Code, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::engine::Engine;

/// How long the thread leaves the endpoint alone after it has seen a worker poll, and its longest sleep.
const GRACE: Duration = Duration::from_millis(20);

/// The library tears itself down as the process exits, so the threads must be out of it by then.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static AT_WORK: AtomicUsize = AtomicUsize::new(0);

extern "C" fn before_exit() {
    IS_EXITING.store(true, SeqCst);
    // A forked child may have inherited a count that nobody will lower.
    let start = Instant::now();
    while AT_WORK.load(SeqCst) > 0 && start.elapsed() < 10 * GRACE {
        std::thread::yield_now();
    }
}

/// An engine, as the workers and the thread share it.
pub struct Shared {
    engine: Mutex<Engine>,
    /// A worker has polled since the thread last looked.
    pub was_polled: AtomicBool,
    /// Ends the thread.
    closing: Doorbell,
}

impl Shared {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does what is due, and says how long to wait for the provider. `None` means that a worker is at it.
    fn serve(&self) -> Option<Duration> {
        if self.was_polled.swap(false, Relaxed) || IS_EXITING.load(SeqCst) {
            return None;
        }
        let (mut engine, now) = (self.lock(), Instant::now());
        let has_more = engine.progress();
        engine.keep_alive(now);
        Some(if has_more { Duration::ZERO } else { engine.nap(now).unwrap_or_default().min(GRACE) })
    }

    fn run(&self, provider: Option<OwnedFd>) {
        let sources = [self.closing.as_fd()].into_iter().chain(provider.as_ref().map(AsFd::as_fd));
        let mut sources: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        while sources[0].revents().is_empty() {
            AT_WORK.fetch_add(1, SeqCst);
            let wait = self.serve();
            AT_WORK.fetch_sub(1, SeqCst);
            let watched = if wait.is_some() { sources.len() } else { 1 };
            // Waking early is harmless.
            let _ = poll(&mut sources[..watched], wait.unwrap_or(GRACE).try_into().ok().as_ref());
        }
    }
}

/// An engine with its thread, which ends when this is dropped.
pub struct Served {
    pub shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Served {
    pub fn start(engine: Engine) -> Result<Served> {
        static FIRST: Once = Once::new();
        // SAFETY: plugins are never unloaded. The library is loaded already, so its own ending comes later.
        FIRST.call_once(|| _ = unsafe { libc::atexit(before_exit) });
        let not_started = |cause| Code::Exhausted.while_doing("start the thread that advances libfabric", cause);
        let provider =
            engine.endpoint.descriptor().map(|it| it.try_clone_to_owned()).transpose().map_err(not_started)?;
        let shared = Arc::new(Shared { engine: engine.into(), was_polled: false.into(), closing: Doorbell::new()? });
        let (its_own, builder) = (shared.clone(), std::thread::Builder::new().name("laneway-fabric".into()));
        let thread = with_signals_blocked(|| builder.spawn(move || its_own.run(provider))).map_err(not_started)?;
        Ok(Served { shared, thread: Some(thread) })
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.shared.closing.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
