//! Sleeping until a worker has something to do.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use laneway::Handle;
use rustix::event::{PollFd, PollFlags, epoll, poll};

use crate::abi::*;
use crate::status::{Failure, Result, given, invalid, status};
use crate::worker::Worker;

pub struct Wakeup {
    /// The thread that has armed the worker, until the next call that changes what it was armed for.
    sleeper: Cell<Option<ThreadId>>,
    /// A signal counts until an arm has seen it, whatever progress is made in between.
    is_signalled: AtomicBool,
    handle: Handle,
}

impl Wakeup {
    pub fn new(worker: &laneway::Worker, params: Masked<WorkerParams>) -> Result<Wakeup> {
        if let Some(set) = params.event_fd().get() {
            let is_edge = params.events().get().unwrap_or(0) & UCP_WAKEUP_EDGE != 0;
            let flags = if is_edge { epoll::EventFlags::IN | epoll::EventFlags::ET } else { epoll::EventFlags::IN };
            let data = epoll::EventData::new_ptr(params.user_data().get().unwrap_or_default());
            // SAFETY: the client keeps its descriptor open for as long as the worker.
            let set = given((set >= 0).then(|| unsafe { BorrowedFd::borrow_raw(set) }), "open event descriptor")?;
            epoll::add(set, worker.descriptor()?, data, flags)
                .map_err(|cause| invalid(format_args!("cannot add the worker to the event descriptor: {cause}")))?;
        }
        Ok(Wakeup { sleeper: Cell::new(None), is_signalled: AtomicBool::new(false), handle: worker.handle() })
    }

    /// The worker is about to change. A thread that sleeps on it has to arm it again.
    #[inline(always)]
    pub fn stir(&self) {
        if self.sleeper.get().is_some() {
            self.wake_other();
        }
    }

    #[cold]
    fn wake_other(&self) {
        if self.sleeper.take() != Some(thread::current().id()) {
            self.handle.wake();
        }
    }
}

impl Worker {
    /// Says whether the caller may sleep.
    fn arm(&self) -> Result<bool> {
        let _entered = self.enter();
        let is_signalled = || self.wakeup.is_signalled.swap(false, Ordering::SeqCst);
        let is_armed = !is_signalled() && self.inner.arm()?;
        self.wakeup.sleeper.set(Some(thread::current().id()));
        Ok(is_armed)
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let _entered = self.enter();
        Ok(self.inner.descriptor()?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Option<&'static Worker>, descriptor: Place<c_int>) -> Status {
    status(|| given(worker, "worker")?.descriptor().map(|it| descriptor.set(it.as_raw_fd())))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Option<&'static Worker>) -> Status {
    status(|| if given(worker, "worker")?.arm()? { Ok(()) } else { Err(Failure(UCS_ERR_BUSY)) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Option<&'static Worker>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        if worker.arm()? {
            // Waking early is harmless: the caller makes progress, and waits again.
            let _ = poll(&mut [PollFd::from_borrowed_fd(worker.descriptor()?, PollFlags::IN)], None);
        }
        Ok(())
    })
}

/// It may return at any time, and a store to memory wakes nobody.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Opaque, _address: Opaque) {
    std::hint::spin_loop();
}

/// Any thread may call this at any time.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: Option<&'static Worker>) -> Status {
    status(|| {
        let wakeup = &given(worker, "worker")?.wakeup;
        wakeup.is_signalled.store(true, Ordering::SeqCst);
        wakeup.handle.wake();
        Ok(())
    })
}
