//! Blocking until a run has ended.

use rustix::event::{PollFd, PollFlags, poll};

use super::Site;
use crate::Result;

/// How often a waiter polls before it prepares to sleep: spinning on a flag, or yielding its CPU in between.
const SPINS: usize = 1024;
const YIELDS: usize = 64;

impl Site<'_> {
    /// Makes progress until a run has ended, and collects it. `is_crowded` if ranks outnumber CPUs, where spinning would
    /// hold up the very ranks that it waits for.
    pub fn wait(self, at: usize, is_crowded: bool) -> Result<()> {
        let mut state = self.executor.state();
        loop {
            if let Some(result) = state.collect(at) {
                return result;
            }
            let stop = state.watch_flag(at);
            drop(state);
            let Some(flag) = stop else {
                self.wait_for_news(is_crowded);
                state = self.executor.state();
                continue;
            };
            let is_raised = poll_for_a_while(is_crowded, || {
                self.worker.progress();
                flag.is_raised()
            });
            state = self.executor.state();
            if is_raised { state.advance(self, at) } else { state.release(self, at) }
        }
    }

    /// Makes progress until anything happens.
    pub fn wait_for_news(self, is_crowded: bool) {
        let worker = self.worker;
        if !is_crowded {
            worker.wait(None);
        } else if !poll_for_a_while(true, || worker.progress())
            && let (Ok(descriptor), Ok(true)) = (worker.descriptor(), worker.arm())
        {
            // Waking early is harmless: the caller polls, and sleeps again.
            let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None);
        }
    }
}

#[inline(always)]
fn poll_for_a_while(is_crowded: bool, is_over: impl Fn() -> bool) -> bool {
    for _ in 0..if is_crowded { YIELDS } else { SPINS } {
        if is_over() {
            return true;
        }
        if is_crowded {
            std::thread::yield_now();
        }
    }
    false
}
