//! The lock of a worker that threads share.
//!
//! NIXL posts from one thread while another spins on progress and arm. Each turn of the spinner would cut the poster's
//! batch short and cost it system calls, so a thread that only polls gives way to one that has work.

use std::hint::spin_loop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::lock_api::GetThreadId;
use parking_lot::{RawThreadId, ReentrantMutex, ReentrantMutexGuard};

/// A burst has ended once nothing has been posted for this long. Each look costs the poster a cache line.
const GAP: Duration = Duration::from_micros(5);
/// The longest that a thread gives way, so that an endless burst does not stop all progress.
const PATIENCE: Duration = Duration::from_millis(1);
/// Up to this many accesses, it is ten times as long. The first of a burst are copied one by one, which may take long.
const YOUNG: usize = 16;
/// How long a thread spins for the lock before it sleeps: about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(20);

pub type Guard<'a> = ReentrantMutexGuard<'a, ()>;

/// It is held over callbacks, which may call in again.
#[derive(Default)]
pub struct Lock {
    mutex: ReentrantMutex<()>,
    waiters: AtomicUsize,
    /// The accesses since the worker was last polled, and the thread that posted the first.
    burst: AtomicUsize,
    poster: AtomicUsize,
}

fn this_thread() -> usize {
    RawThreadId.nonzero_thread_id().get()
}

fn spin_for(time: Duration) {
    let ends = Instant::now() + time;
    while Instant::now() < ends {
        spin_loop();
    }
}

impl Lock {
    #[inline(never)]
    pub fn take(&self) -> Guard<'_> {
        self.mutex.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_> {
        self.waiters.fetch_add(1, Relaxed);
        let ends = Instant::now() + SPIN;
        while self.mutex.is_locked() && Instant::now() < ends {
            spin_loop();
        }
        let guard = self.mutex.lock();
        self.waiters.fetch_sub(1, Relaxed);
        guard
    }

    /// Takes it to make progress or to arm, after those that wait for it and another thread's burst.
    pub fn take_to_poll(&self) -> Guard<'_> {
        let is_in_burst = self.burst.load(Relaxed) > 0 && self.poster.load(Relaxed) != this_thread();
        if (is_in_burst || self.is_wanted()) && !self.mutex.is_owned_by_current_thread() {
            self.give_way();
        }
        let guard = self.take();
        self.burst.store(0, Relaxed);
        guard
    }

    #[cold]
    fn give_way(&self) {
        let start = Instant::now();
        loop {
            let before = self.burst.load(Relaxed);
            spin_for(GAP);
            let patience = if (1..YOUNG).contains(&before) { 10 * PATIENCE } else { PATIENCE };
            if (self.burst.load(Relaxed) == before && !self.mutex.is_locked()) || start.elapsed() >= patience {
                return;
            }
        }
    }

    /// Takes it for a put or a get.
    #[inline(always)]
    pub fn take_to_access(&self) -> Guard<'_> {
        let (guard, before) = (self.take(), self.burst.load(Relaxed));
        if before == 0 {
            self.poster.store(this_thread(), Relaxed);
        }
        self.burst.store(before.wrapping_add(1), Relaxed);
        guard
    }

    /// Whether another thread waits for it.
    pub fn is_wanted(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }
}
