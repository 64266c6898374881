//! Sleeping until a worker has something to do.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use crate::abi::*;
use crate::status::{Failure, Result, given, status};
use crate::worker::Worker;

pub struct Wakeup {
    /// The thread that has armed the worker, until the next call that changes what it was armed for.
    sleeper: Cell<Option<ThreadId>>,
    /// Only arming silences it. Laneway's own would be silenced by progress, perhaps before a sleeper has heard it.
    bell: OwnedFd,
    has_rung: AtomicBool,
    /// The bell and Laneway's descriptor as one, for a client that sleeps by itself.
    both: OnceCell<OwnedFd>,
}

fn refused(cause: Errno) -> Failure {
    Failure::new(UCS_ERR_IO_ERROR, format_args!("cannot set up a descriptor to sleep on: {cause}"))
}

impl Wakeup {
    pub fn new(worker: &laneway::Worker, params: Masked<WorkerParams>) -> Result<Wakeup> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(refused)?;
        let wakeup = Wakeup { sleeper: Cell::new(None), bell, has_rung: AtomicBool::new(false), both: OnceCell::new() };
        if let Some(set) = params.event_fd().get() {
            let is_edge = params.events().get().unwrap_or(0) & UCP_WAKEUP_EDGE != 0;
            // SAFETY: the client's descriptor is open during the call.
            let set = given((set >= 0).then(|| unsafe { BorrowedFd::borrow_raw(set) }), "open event descriptor")?;
            let flags = if is_edge { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
            wakeup.add_to(set, worker, params.user_data().get().unwrap_or_default(), flags)?;
        }
        Ok(wakeup)
    }

    fn add_to(&self, set: BorrowedFd, worker: &laneway::Worker, data: Opaque, flags: EventFlags) -> Result<()> {
        let add = |descriptor| epoll::add(set, descriptor, EventData::new_ptr(data), flags).map_err(refused);
        [worker.descriptor()?, self.bell.as_fd()].into_iter().try_for_each(add)
    }

    /// The worker is about to change, so whoever has armed it must arm it again.
    #[inline(always)]
    pub fn stir(&self) {
        if self.sleeper.get().is_some() {
            self.sleeper.set(None);
            self.ring();
        }
    }

    /// The same before a step of progress, which the sleeper itself takes once it is awake.
    #[inline(always)]
    pub fn stir_others(&self) {
        if self.sleeper.get().is_some() {
            self.wake_other();
        }
    }

    #[cold]
    fn wake_other(&self) {
        if self.sleeper.take() != Some(thread::current().id()) {
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        // It fails only if the counter is full, and then the bell is ringing already.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        self.has_rung.store(true, Ordering::SeqCst);
    }

    /// Says whether the bell had rung.
    fn silence(&self) -> bool {
        self.has_rung.swap(false, Ordering::SeqCst) && rustix::io::read(&self.bell, &mut [0; 8]).is_ok()
    }
}

impl Worker {
    /// Laneway's descriptor, if the caller may sleep.
    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        let _entered = self.enter();
        if self.wakeup.silence() || !self.inner.arm()? {
            return Ok(None);
        }
        self.wakeup.sleeper.set(Some(thread::current().id()));
        Ok(Some(self.inner.descriptor()?))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Option<&'static Worker>, descriptor: Place<c_int>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        let (_entered, wakeup) = (worker.enter(), &worker.wakeup);
        let both = match wakeup.both.get() {
            Some(both) => both,
            None => {
                let both = epoll::create(CreateFlags::CLOEXEC).map_err(refused)?;
                wakeup.add_to(both.as_fd(), &worker.inner, Opaque::default(), EventFlags::IN)?;
                wakeup.both.get_or_init(|| both)
            }
        };
        descriptor.set(both.as_raw_fd());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Option<&'static Worker>) -> Status {
    status(|| given(worker, "worker")?.arm()?.map(drop).ok_or(Failure(UCS_ERR_BUSY)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Option<&'static Worker>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        if let Some(descriptor) = worker.arm()? {
            let both = [descriptor, worker.wakeup.bell.as_fd()];
            // Waking early is harmless: the caller makes progress, and waits again.
            let _ = poll(&mut both.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)), None);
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
    status(|| given(worker, "worker").map(|worker| worker.wakeup.ring()))
}
