//! Sleeping until a worker has something to do.
//!
//! UCX's descriptor stays readable from an event until the next arm, so a client may arm once and rely on it for ever.
//! Laneway's own is of use only until the next step of progress. So that step arms the worker again if
//! nothing has happened, and otherwise the client's descriptor is held readable.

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

/// A client that makes more idle steps than this after arming is spinning, and should not pay for an arm in each.
const LAST_LOOKS: u8 = 8;

pub struct Wakeup {
    /// The thread that has armed the worker, until the next call that changes what it was armed for.
    sleeper: Cell<Option<ThreadId>>,
    /// Its steps since then.
    last_looks: Cell<u8>,
    /// Only arming silences it. Laneway's own would be silenced by progress, perhaps before a sleeper has heard it.
    doorbell: OwnedFd,
    has_rung: AtomicBool,
    /// Readable while `is_awake`. Only a worker whose client sleeps by itself has one.
    awake: OnceCell<OwnedFd>,
    /// The client has tried to arm the worker, which is not armed now.
    is_awake: Cell<bool>,
    /// Those two and Laneway's descriptor as one, for a client that sleeps by itself.
    all: OnceCell<OwnedFd>,
}

fn refused(cause: Errno) -> Failure {
    Failure::new(UCS_ERR_IO_ERROR, format_args!("cannot set up a descriptor to sleep on: {cause}"))
}

fn new_eventfd() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(refused)
}

fn raise(eventfd: &OwnedFd) {
    // It fails only if the counter is full, and then it is readable already.
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}

/// Says whether it was readable.
fn lower(eventfd: &OwnedFd) -> bool {
    rustix::io::read(eventfd, &mut [0; 8]).is_ok()
}

impl Wakeup {
    pub fn new(worker: &laneway::Worker, params: Masked<WorkerParams>) -> Result<Wakeup> {
        let (sleeper, last_looks, has_rung, awake, is_awake, all) = Default::default();
        let wakeup = Wakeup { sleeper, last_looks, doorbell: new_eventfd()?, has_rung, awake, is_awake, all };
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
        let awake = match self.awake.get() {
            Some(awake) => awake,
            None => new_eventfd().map(|made| self.awake.get_or_init(|| made))?,
        };
        if self.is_awake.get() {
            raise(awake);
        }
        let add = |descriptor| epoll::add(set, descriptor, EventData::new_ptr(data), flags).map_err(refused);
        [worker.descriptor()?, self.doorbell.as_fd(), awake.as_fd()].into_iter().try_for_each(add)
    }

    #[inline]
    pub fn is_armed(&self) -> bool {
        self.sleeper.get().is_some()
    }

    /// The worker is about to change, so whoever has armed it must arm it again.
    #[inline(always)]
    pub fn disarm(&self) {
        if self.sleeper.get().is_some() {
            self.sleeper.set(None);
            self.ring();
        }
    }

    /// The same before a step of progress, which the sleeper itself takes once it is awake. Says whether this
    /// thread is the sleeper, which must then call [`Worker::stay_armed`] after the step.
    #[inline(always)]
    pub fn disarm_others(&self) -> bool {
        self.sleeper.get().is_some() && self.end_sleep()
    }

    #[cold]
    fn end_sleep(&self) -> bool {
        let is_sleeper = self.sleeper.take() == Some(thread::current().id());
        if !is_sleeper {
            self.ring();
        }
        is_sleeper
    }

    /// Unlike the doorbell, this does not make the next arm fail.
    fn set_awake(&self, is_awake: bool) {
        match self.awake.get().filter(|_| self.is_awake.get() != is_awake) {
            Some(awake) if is_awake => raise(awake),
            Some(awake) => drop(lower(awake)),
            None => {}
        }
        self.is_awake.set(is_awake);
    }

    #[cold]
    fn ring(&self) {
        raise(&self.doorbell);
        self.has_rung.store(true, Ordering::SeqCst);
    }

    /// Says whether the doorbell had rung.
    fn silence(&self) -> bool {
        self.has_rung.swap(false, Ordering::SeqCst) && lower(&self.doorbell)
    }
}

impl Worker {
    #[cold]
    pub fn stay_armed(&self, moved: bool) {
        // Only a client that sleeps by itself can rely on an earlier arm.
        let may_sleep = !moved && self.wakeup.awake.get().is_some() && self.wakeup.last_looks.get() < LAST_LOOKS;
        let is_armed = may_sleep && self.arm_inner().unwrap_or(false);
        self.wakeup.last_looks.update(|looks| looks + 1);
        self.wakeup.sleeper.set(is_armed.then(|| thread::current().id()));
        self.wakeup.set_awake(!is_armed);
    }

    /// Arming looks for answers for a while, but not while another thread waits to enter.
    fn arm_inner(&self) -> laneway::Result<bool> {
        self.inner.arm_unless(|| self.lock.is_wanted())
    }

    /// Laneway's descriptor, if the caller may sleep.
    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        let _entered = self.enter_to_poll();
        let is_busy = self.wakeup.silence() || !self.arm_inner()?;
        self.wakeup.set_awake(is_busy);
        self.wakeup.sleeper.set((!is_busy).then(|| thread::current().id()));
        self.wakeup.last_looks.set(0);
        Ok((!is_busy).then(|| self.inner.descriptor()).transpose()?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Option<&'static Worker>, descriptor: Place<c_int>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        let (_entered, wakeup) = (worker.enter(), &worker.wakeup);
        let all = match wakeup.all.get() {
            Some(all) => all,
            None => {
                let all = epoll::create(CreateFlags::CLOEXEC).map_err(refused)?;
                wakeup.add_to(all.as_fd(), &worker.inner, Opaque::default(), EventFlags::IN)?;
                wakeup.all.get_or_init(|| all)
            }
        };
        descriptor.set(all.as_raw_fd());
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
            let both = [descriptor, worker.wakeup.doorbell.as_fd()];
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
