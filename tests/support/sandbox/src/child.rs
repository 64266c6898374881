//! A forked process, and a line to it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::{PATIENCE, end_if_hung};

/// A channel between a test and its child.
pub struct Line(UnixStream);

impl Line {
    /// Sends some bytes.
    pub fn say(&mut self, bytes: &[u8]) {
        self.0.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat()).unwrap();
    }

    /// Waits for what the other side says next.
    #[track_caller]
    pub fn hear(&mut self) -> Vec<u8> {
        let mut length = [0; size_of::<usize>()];
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        self.0.read_exact(&mut length).expect("the other process says nothing");
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Whether [`Line::hear`] would return at once.
    pub fn has_news(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

/// A forked process, which is killed if this is dropped first.
pub struct Child {
    pid: Option<Pid>,
    /// The way to talk to it.
    pub line: Line,
}

impl Child {
    /// Runs `body` in a child. It must need no lock that another thread may hold: see [`alone`](crate::alone).
    pub fn fork(body: impl FnOnce(&mut Line)) -> Child {
        let (ours, theirs) = UnixStream::pair().unwrap();
        // SAFETY: the allocator is safe to use after a fork, and the child never returns from here.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "cannot fork");
        if pid == 0 {
            drop(ours);
            end_if_hung();
            let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut Line(theirs))));
            if let Err(panic) = &outcome {
                // The test harness may have captured the panic's own report, in memory that ends here.
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                let report = format!("the child panicked: {}\n", text.unwrap_or_default());
                let _ = rustix::io::write(std::io::stderr(), report.as_bytes());
            }
            // SAFETY: this ends the process.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
        Child { pid: Pid::from_raw(pid), line: Line(ours) }
    }

    /// Sends it `SIGKILL`, and leaves it unreaped until this is dropped.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    /// Stops it wherever it is.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        assert!(waitpid(self.pid, WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    /// Lets it go on after [`Child::stop`].
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid.unwrap(), signal).unwrap();
    }

    /// Waits for it to succeed.
    #[track_caller]
    pub fn join(mut self) {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some((_, status)) = waitpid(self.pid, WaitOptions::NOHANG).unwrap() {
                self.pid = None;
                return assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        panic!("the child hangs");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            let _ = kill_process(pid, Signal::KILL);
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
