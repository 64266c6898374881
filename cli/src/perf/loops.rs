//! The timed loops. None allocates once it has begun, and those of the one-way tests read the clock once a batch.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use laneway::{Completed, Endpoint, Raw, Request, Source, Worker};
use rustix::event::{PollFd, PollFlags, poll};

use super::stopwatch::Stopwatch;

/// What a thread does when a poll finds nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    Spin,
    Yield,
    Sleep,
}

/// A thread's worker and its endpoint to the other side.
#[derive(Clone, Copy)]
pub struct Driver<'w> {
    pub worker: &'w Worker,
    pub peer: Endpoint<'w>,
    pub idle: Idle,
}

impl<'w> Driver<'w> {
    #[inline(always)]
    pub fn step(self) -> Result<()> {
        if self.worker.progress() || self.idle == Idle::Spin { Ok(()) } else { self.rest() }
    }

    #[inline(never)]
    fn rest(self) -> Result<()> {
        if self.idle == Idle::Yield {
            std::thread::yield_now();
        } else if self.worker.arm()? {
            let descriptor = self.worker.descriptor()?;
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None))?;
        }
        Ok(())
    }

    /// Waits for a request, and takes what is needed from its outcome in place, which saves copying the whole.
    #[inline(always)]
    fn finish_with<B: Source, T>(self, request: Request<'w, B>, take: impl FnOnce(Completed<B>) -> T) -> Result<T> {
        self.spin(&request)?;
        Self::take(request, take)
    }

    #[inline(always)]
    fn spin<B: Source>(self, request: &Request<'w, B>) -> Result<()> {
        while !request.is_done() {
            self.step()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn take<B: Source, T>(request: Request<'w, B>, take: impl FnOnce(Completed<B>) -> T) -> Result<T> {
        match request.wait() {
            Ok(completed) => Ok(take(completed)),
            Err(failed) => Err(failed.error.into()),
        }
    }

    #[inline(always)]
    pub fn finish<B: Source>(self, request: Request<'w, B>) -> Result<()> {
        self.finish_with(request, drop)
    }

    /// Finishes a receive, which must fill its buffer.
    #[inline(always)]
    pub fn finish_receive(self, request: Request<'w, Raw>, size: usize) -> Result<()> {
        let length = self.finish_with(request, |completed| completed.length)?;
        ensure!(length == size, "wrong data: a message of {size} bytes arrived with {length}");
        Ok(())
    }
}

/// A way to move messages. They are numbered from zero in each round, and completed in order.
pub trait Exchange<'w> {
    /// A receive that has been posted.
    type Posted;

    fn send(&mut self, message: u64) -> Request<'w, Raw>;
    fn post(&mut self, message: u64) -> Self::Posted;
    fn complete(&mut self, message: u64, posted: Self::Posted) -> Result<()>;
}

/// Sends each message once the last one's answer is here, and times each round trip.
#[inline(never)]
pub fn ping<'w>(driver: Driver<'w>, mut way: impl Exchange<'w>, count: u64, watch: &mut Stopwatch) -> Result<()> {
    for message in 0..count {
        let sent = way.send(message);
        let posted = way.post(message);
        driver.finish(sent)?;
        way.complete(message, posted)?;
        watch.lap();
    }
    Ok(())
}

/// Answers each message.
#[inline(never)]
pub fn pong<'w>(driver: Driver<'w>, mut way: impl Exchange<'w>, count: u64) -> Result<()> {
    let mut posted = way.post(0);
    for message in 0..count - 1 {
        way.complete(message, posted)?;
        let sent = way.send(message);
        posted = way.post(message + 1);
        driver.finish(sent)?;
    }
    way.complete(count - 1, posted)?;
    driver.finish(way.send(count - 1))
}

/// How many operations a one-way test starts, how many may be under way, and how many make a lap.
#[derive(Clone, Copy)]
pub struct Burst {
    pub count: u64,
    pub window: usize,
    pub batch: u64,
}

impl Burst {
    pub fn new(count: u64, window: usize) -> Burst {
        Burst { count, window, batch: (count / 1024).max(1).next_multiple_of(window as u64).min(count) }
    }

    /// Starts every operation. One that completes as it is started takes no place in the window.
    #[inline(never)]
    pub fn issue<'w, B: Source>(
        self,
        driver: Driver<'w>,
        watch: &mut Stopwatch,
        mut start: impl FnMut(u64) -> Request<'w, B>,
        mut done: impl FnMut(u64, Completed<B>),
    ) -> Result<()> {
        let mut pending = VecDeque::with_capacity(self.window);
        for first in (0..self.count).step_by(self.batch as usize) {
            for message in first..self.count.min(first + self.batch) {
                let request = start(message);
                if request.is_done() {
                    Driver::take(request, |it| done(message, it))?;
                    continue;
                }
                pending.push_back((message, request));
                if pending.len() == self.window
                    && let Some((oldest, request)) = pending.pop_front()
                {
                    driver.finish_with(request, |it| done(oldest, it))?;
                }
            }
            if first + self.batch < self.count {
                watch.lap();
            }
        }
        pending.into_iter().try_for_each(|(message, request)| driver.finish_with(request, |it| done(message, it)))
    }

    /// Posts a window of receives and one of sends, finishes them all, and so on. The other side does the same.
    #[inline(never)]
    pub fn swap<'w>(self, driver: Driver<'w>, watch: &mut Stopwatch, mut way: impl Exchange<'w>) -> Result<()> {
        let (mut posted, mut sent) = (Vec::with_capacity(self.window), Vec::with_capacity(self.window));
        for first in (0..self.count).step_by(self.window) {
            if first > 0 && first % self.batch == 0 {
                watch.lap();
            }
            let messages = first..self.count.min(first + self.window as u64);
            posted.extend(messages.clone().map(|message| way.post(message)));
            sent.extend(messages.clone().map(|message| way.send(message)));
            messages.zip(posted.drain(..)).try_for_each(|(message, posted)| way.complete(message, posted))?;
            sent.drain(..).try_for_each(|request| driver.finish(request))?;
        }
        Ok(())
    }

    /// Receives every message, with a window of receives posted ahead.
    #[inline(never)]
    pub fn absorb<'w>(self, mut way: impl Exchange<'w>) -> Result<()> {
        let ahead = self.count.min(self.window as u64);
        let mut window: Vec<_> = (0..ahead).map(|message| Some(way.post(message))).collect();
        for first in (0..self.count).step_by(window.len().max(1)) {
            for (message, slot) in (first..).zip(&mut window) {
                let Some(oldest) = slot.take() else { break };
                way.complete(message, oldest)?;
                if message + ahead < self.count {
                    *slot = Some(way.post(message + ahead));
                }
            }
        }
        Ok(())
    }
}
