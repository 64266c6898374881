//! Sleeping: one descriptor for all of a worker's ports, its timers, and other threads.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use laneway_plugin_api::{Armed, host};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::Engine;
use crate::clock::{self, MILLISECOND, NEVER, Time};
use crate::{Error, Result};

pub(crate) struct Sleeper {
    /// Readable when any of the others is.
    pub epoll: Arc<OwnedFd>,
    /// Other threads ring this.
    pub bell: Arc<OwnedFd>,
    timer: OwnedFd,
    timer_ends: Time,
    is_armed: bool,
}

impl Sleeper {
    fn new<'a>(ports: impl Iterator<Item = &'a host::Port>) -> rustix::io::Result<Sleeper> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let add = |descriptor| epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN);
        add(bell.as_fd())?;
        add(timer.as_fd())?;
        for port in ports {
            port.descriptor()
                .map_or(Ok(()), |descriptor| epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN))?;
        }
        Ok(Sleeper { epoll: Arc::new(epoll), bell: Arc::new(bell), timer, timer_ends: NEVER, is_armed: false })
    }

    pub(super) fn watch(&self, port: &host::Port) -> Result<()> {
        let Some(descriptor) = port.descriptor() else { return Ok(()) };
        epoll::add(&self.epoll, descriptor, EventData::new_u64(0), EventFlags::IN)
            .map_err(|cause| Error::system("watch a port", cause))
    }

    pub(super) fn forget(&self, port: &host::Port) {
        // It fails only if the descriptor was never added.
        let _ = port.descriptor().map(|descriptor| epoll::delete(&self.epoll, descriptor));
    }

    pub fn ring(bell: &OwnedFd) {
        // It fails only if the counter is full, and then the bell is ringing already.
        let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
    }

    /// Silences the bell after a sleep.
    pub(super) fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            // It fails only if the bell has not rung.
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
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

impl Engine {
    /// Made on first use: being watched makes a socket's every wake-up dearer.
    pub fn sleeper(&mut self) -> Result<&mut Sleeper> {
        let sleeper = match self.sleeper.take() {
            Some(sleeper) => sleeper,
            None => Sleeper::new(self.ports.iter().map(|port| &port.plugin))
                .map_err(|cause| Error::system("make a descriptor to sleep on", cause))?,
        };
        Ok(self.sleeper.insert(sleeper))
    }

    /// Prepares to sleep, and says whether the worker may.
    pub fn arm(&mut self) -> Result<bool> {
        self.sleeper()?.is_armed = true;
        self.ports.hurry();
        if self.catch_up(true) + self.feed_the_starved() > 0 {
            self.settle();
            return Ok(false);
        }
        let mut until = self.events.next_timer().map_or(NEVER, |(time, _)| time);
        until = until.min(self.requests.next_deadline(clock::now()).map_or(NEVER, |(time, _)| time));
        for port in 0..self.ports.len() {
            match self.ports[port].plugin.arm() {
                Ok(Armed::Busy) => return Ok(false),
                Ok(Armed::Asleep(wait)) => until = wait.map_or(until, |wait| until.min(clock::after(wait))),
                Err(_) if self.ports[port].is_broken => {}
                // A port that cannot sleep is polled instead.
                Err(_) => until = until.min(clock::now() + MILLISECOND),
            }
        }
        self.sleeper()?.set_timer(until).map(|()| true)
    }
}
