//! Sleeping: one descriptor for all of a worker's ports, its timers, and other threads.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use laneway_plugin_api::{Armed, host};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::Ports;
use crate::clock::{self, MILLISECOND, NEVER, Time};
use crate::{Error, Result};

pub(crate) struct Sleeper {
    /// Readable when any of the others is.
    pub epoll: Arc<OwnedFd>,
    pub doorbell: Arc<Doorbell>,
    timer: OwnedFd,
    timer_ends: Time,
    is_armed: bool,
}

/// Other threads ring it, and so does a tool that inspects the worker, which could not open an eventfd. It is a pipe's two ends.
pub(crate) struct Doorbell(pub OwnedFd, OwnedFd);

impl Doorbell {
    fn new() -> rustix::io::Result<Doorbell> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // Each user has only so much room for pipes. It works at any size.
        let _ = fcntl_setpipe_size(&reader, 1);
        Ok(Doorbell(reader, writer))
    }

    pub fn ring(&self) {
        // It fails only if the pipe is full, and then the doorbell is ringing already.
        let _ = rustix::io::write(&self.1, &[0]);
    }

    fn silence(&self) {
        let mut rings = [0; 64];
        while rustix::io::read(&self.0, &mut rings) == Ok(rings.len()) {}
    }
}

impl Sleeper {
    fn new<'a>(mut ports: impl Iterator<Item = &'a host::Port>) -> rustix::io::Result<Sleeper> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let doorbell = Doorbell::new()?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &doorbell.0, EventData::new_u64(0), EventFlags::IN)?;
        epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
        let sleeper =
            Sleeper { epoll: epoll.into(), doorbell: doorbell.into(), timer, timer_ends: NEVER, is_armed: false };
        ports.try_for_each(|port| sleeper.watch(port)).map(|()| sleeper)
    }

    pub(super) fn watch(&self, port: &host::Port) -> rustix::io::Result<()> {
        port.descriptor().map_or(Ok(()), |it| epoll::add(&self.epoll, it, EventData::new_u64(0), EventFlags::IN))
    }

    pub(super) fn forget(&self, port: &host::Port) {
        // It fails only if the descriptor was never added.
        let _ = port.descriptor().map(|descriptor| epoll::delete(&self.epoll, descriptor));
    }

    fn set_timer(&mut self, ends: Time) -> Result<()> {
        // Setting a timer also silences it, so one that may have rung is set even to the same time.
        if ends != self.timer_ends || ends <= clock::now() {
            let it_value = timespec(if ends == NEVER { 0 } else { ends.max(1) });
            timerfd_settime(
                &self.timer,
                TimerfdTimerFlags::ABSTIME,
                &Itimerspec { it_interval: timespec(0), it_value },
            )
            .map_err(|cause| Error::system("set a timer", cause))?;
            self.timer_ends = ends;
        }
        Ok(())
    }

    /// Blocks until `epoll` is readable, a signal arrives, or `until`.
    pub fn sleep(epoll: &OwnedFd, until: Time) {
        let timeout = (until != NEVER).then(|| timespec(until.saturating_sub(clock::now())));
        // Waking early is harmless: the caller polls, and sleeps again.
        let _ = poll(&mut [PollFd::new(epoll, PollFlags::IN)], timeout.as_ref());
    }
}

fn timespec(time: Time) -> Timespec {
    let time = Duration::from_nanos(time);
    Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}

impl Ports {
    /// Made on first use: being watched makes a socket's every wake-up dearer.
    pub fn sleeper(&mut self) -> Result<&mut Sleeper> {
        let sleeper = match self.sleeper.take() {
            Some(sleeper) => sleeper,
            None => Sleeper::new(self.all.iter().map(|port| &port.plugin))
                .map_err(|cause| Error::system("make a descriptor to sleep on", cause))?,
        };
        Ok(self.sleeper.insert(sleeper))
    }

    /// Silences the doorbell after a sleep.
    pub fn wake_up(&mut self) {
        if let Some(sleeper) = self.sleeper.as_mut().filter(|sleeper| sleeper.is_armed) {
            sleeper.is_armed = false;
            sleeper.doorbell.silence();
        }
    }

    /// Prepares to sleep `until` then at the latest, and says whether the worker may. `None` means that it has work.
    pub fn arm(&mut self, until: Option<Time>) -> Result<bool> {
        self.sleeper()?.is_armed = true;
        self.hurry_full_poll();
        let Some(mut until) = until else { return Ok(false) };
        for port in self.all.iter_mut().filter(|port| !port.is_broken) {
            match port.plugin.arm() {
                Ok(Armed::Busy) => return Ok(false),
                Ok(Armed::Asleep(wait)) => until = wait.map_or(until, |wait| until.min(clock::after(wait))),
                // A port that cannot sleep is polled instead.
                Err(_) => until = until.min(clock::now() + MILLISECOND),
            }
        }
        self.sleeper()?.set_timer(until).map(|()| true)
    }
}
