//! The step of progress: poll, dispatch, and write what is waiting.

use laneway_plugin_api as plugin;
use laneway_plugin_api::abi::Event;

use super::ports::{Purpose, Round};
use super::{CallKey, ConnectionKey, Engine, LinkKey, RequestKey, key_of};
use crate::Error;
use crate::clock;
use crate::wire::{Header, Kind};

/// The most events that one poll of a port reports.
pub(crate) const BATCH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Deadline(RequestKey),
    /// The next candidate's turn, or the end of waiting for a better one.
    Attempt(ConnectionKey),
    /// A link has been silent for too long.
    Link(LinkKey),
}

impl Engine {
    /// Takes one step, and says whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let mut events = match self.ports.round() {
            Round::Hot => 0,
            Round::Visit(port) => self.poll(port, true),
            Round::Patrol => self.patrol(),
        };
        let mut at = 0;
        while let Some(&port) = self.ports.hot.get(at) {
            events += self.poll(port, false);
            at += 1;
        }
        if self.unsent.len() | self.blocked.len() | self.transfers.stalled() | self.accesses.stalled() != 0
            || (events > 0 && !self.closing.is_empty())
        {
            events += self.catch_up(false);
        }
        events > 0
    }

    /// Retries what was held up, and returns how much of it moved.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, thorough: bool) -> usize {
        let mut moved = self.retry_stalled(thorough) + self.retry_blocked() + self.retry_jobs() + self.retry_accesses();
        self.settle();
        if !self.closing.is_empty() {
            moved += self.advance_closing();
            self.settle();
        }
        moved
    }

    #[cold]
    fn patrol(&mut self) -> usize {
        if let Some(sleeper) = &mut self.sleeper {
            sleeper.wake();
        }
        let mut events: usize = (0..self.ports.len()).map(|port| self.poll(port, true)).sum();
        let now = clock::now();
        while let Some(&(time, timer)) = self.timers.first().filter(|&&(time, _)| time <= now) {
            self.timers.remove(&(time, timer));
            events += 1;
            match timer {
                Timer::Deadline(request) => self.cancel(request, Error::TimedOut),
                Timer::Attempt(connection) => self.advance_attempt(connection),
                Timer::Link(link) => self.link_is_silent(link),
            }
        }
        self.context.0.sweep_cache(now);
        self.narrow_windows();
        self.feed_the_starved();
        self.ports.replan(now);
        events + self.catch_up(false)
    }

    #[inline(always)]
    fn poll(&mut self, port: usize, thorough: bool) -> usize {
        if thorough && self.ports[port].is_broken {
            return 0;
        }
        let mut batch = [const { std::mem::MaybeUninit::uninit() }; BATCH];
        match self.ports[port].plugin.poll_into(&mut batch, thorough) {
            Ok([]) => 0,
            Ok(events) => self.dispatch(port, events),
            Err(cause) => self.break_port(port, &cause),
        }
    }

    /// Tagged messages that are expected come first, with the least in their way.
    #[inline(never)]
    fn dispatch(&mut self, port: usize, events: &[Event]) -> usize {
        self.ports.used(port);
        let tagged =
            events.first().filter(|it| it.kind == Event::FRAME && Header::from_head(it.head).kind == Kind::TAGGED);
        let taken = match tagged.and_then(|first| self.between_messages(self.ports.link(port, first.link))) {
            // SAFETY: a frame's data stays readable until the port's next poll.
            Some(connection) => unsafe { self.expected_run(connection, events) },
            None => 0,
        };
        if let Some(rest @ [_, ..]) = events.get(taken..) {
            self.dispatch_any(port, rest);
        }
        events.len()
    }

    #[inline(never)]
    fn dispatch_any(&mut self, port: usize, events: &[Event]) {
        let mut left = events;
        while let Some(event) = left.first() {
            let taken = if event.kind == Event::FRAME {
                // SAFETY: a frame's data stays readable until the port's next poll.
                unsafe { self.on_frames(self.ports.link(port, event.link), event, left) }
            } else {
                self.on_other_event(port, event);
                1
            };
            left = &left[taken..];
        }
    }

    #[inline(never)]
    fn on_other_event(&mut self, port: usize, event: &Event) {
        let link = self.ports.link(port, event.link);
        // SAFETY: an event's data lasts until the port's next poll, and neither of these outlives this call.
        let (data, error) = (unsafe { event.data.as_slice() }, || unsafe { event.error() });
        match event.kind {
            Event::SENT => self.on_sent(link, event.value),
            Event::COMPLETION => {
                self.on_completion(
                    port,
                    key_of(event.head.0),
                    if event.status == 0 { Ok(event.value) } else { Err(error()) },
                );
            }
            Event::LINK_UP => self.on_link_up(link),
            Event::ACCEPTED => self.on_accepted(port, event.link, event.head.0, data),
            Event::LINK_DOWN => self.on_link_down(link, &error()),
            Event::SETUP => self.relay_setup(link, data),
            _ => {}
        }
    }

    pub(super) fn on_completion(&mut self, port: usize, key: CallKey, result: plugin::Result<u64>) {
        let Some(call) = self.ports.end_call(port, key) else { return };
        let (value, result) = (*result.as_ref().unwrap_or(&0), result.map(drop));
        match call.purpose {
            Purpose::Access(access) => self.on_access_call(access, result.map(|()| value)),
            Purpose::Bulk => self.on_bulk_sent(call.link, key, result),
            Purpose::Place => self.on_placed(call.link, result),
            Purpose::EarlyOffer(send) => self.end_early_offer(send, result.is_ok()),
            Purpose::EarlyFetch(fetch) => self.on_early_fetch_call(fetch, result),
            Purpose::Send(piece) => self.on_send_call(piece, result),
            Purpose::Fetch(piece) => self.on_fetch_call(piece, result),
            Purpose::Job(job) => self.on_job_call(job, result),
        }
    }

    /// Gives up a port whose plugin has failed, with all that was on it.
    #[cold]
    pub(super) fn break_port(&mut self, port: usize, cause: &plugin::Error) -> usize {
        let model = &self.ports[port].model;
        log!(error, "going on without {}/{}: {cause}", model.plugin, model.name);
        self.ports[port].is_broken = true;
        self.ports.hot.retain(|&hot| hot != port);
        if let Some(sleeper) = &self.sleeper {
            sleeper.forget(&self.ports[port].plugin);
        }
        self.ports[port].plugin.shut();
        for link in self.ports[port].links.clone() {
            self.on_link_down(link, cause);
        }
        for call in self.ports.calls_on(port) {
            self.on_completion(port, call, Err(cause.clone()));
        }
        1
    }
}
