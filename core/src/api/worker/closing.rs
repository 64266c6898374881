//! The end of a worker.

use std::mem::ManuallyDrop;
use std::time::Duration;

use rustix::process::getpid;

use super::Worker;
use crate::clock::{self, Time};
use crate::{Error, Result};

/// The least time that links get to end by force, since a worker whose links have not must be leaked.
const ABORT: Duration = Duration::from_secs(1);

impl Worker {
    /// Waits for the operations under way, such as detached sends, and then ends as dropping does.
    ///
    /// Both steps together take at most the setting `close_timeout`; past that, this fails with [`Error::TimedOut`].
    pub fn close(self) -> Result<()> {
        let deadline = clock::after(self.context.settings().close_timeout());
        let is_idle = !self.is_own() || self.progress_until(deadline, |_| !self.core().has_work());
        if self.leave(deadline) && is_idle { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Whether this is the process that made it, and not a forked child.
    pub(in crate::api) fn is_own(&self) -> bool {
        self.process == getpid()
    }

    /// Ends every link, and says whether all that they took was delivered by `deadline`.
    fn leave(&self, deadline: Time) -> bool {
        if !self.is_own() || self.core().endpoints().is_leaving() {
            return true;
        }
        self.refuse_commands();
        self.progress_quietly_until(deadline, || !self.core().endpoints().has_unconfirmed_sends());
        self.core().leave();
        let is_quiet = |_| self.core().is_quiet();
        let has_delivered = self.progress_until(deadline, is_quiet);
        if !has_delivered {
            log!(warn, "a worker closed before its peers had taken all that it sent; `close_timeout` sets the wait");
            self.core().end_links(|transport, link| transport.abort(link, "the worker was closed"));
            self.progress_until(clock::after(self.context.settings().close_timeout().max(ABORT)), is_quiet);
        }
        // A callback that posts again, whatever its outcome, must not keep the worker alive.
        self.requests.cancel_reservations();
        self.run_upcalls(|message| self.handle_active(message));
        self.core().report_end();
        has_delivered
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.leave(clock::after(self.context.settings().close_timeout()));
        // A forked child must leave its parent's links alone, and a peer that is stopped in mid-copy its buffers.
        if self.is_own() && self.core().is_quiet() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.core) };
        }
    }
}
