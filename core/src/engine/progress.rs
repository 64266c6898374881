//! The step of progress: poll, dispatch, and write what is waiting.

use laneway_plugin_api as plugin;
use laneway_plugin_api::abi::Event;

use super::ports::{Purpose, Round};
use super::{CallKey, Engine, key_of};
use crate::Error;
use crate::clock;

/// The most events that one poll of a port reports.
pub(crate) const BATCH: usize = 32;

use crate::event::Timer;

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
        self.finish_call();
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
        while let Some(request) = self.requests.take_expired(now) {
            self.cancel(request, Error::TimedOut);
            events += 1;
        }
        while let Some(timer) = self.events.take_expired(now) {
            events += 1;
            match timer {
                Timer::Wireup(connection) => self.advance_attempt(connection),
                Timer::Link(link) => self.link_is_silent(link),
                // Catching up, below, takes the step.
                Timer::Close(_) => {}
            }
        }
        self.context.0.sweep_cache(now);
        self.requests.expire_reservations(now);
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

    /// A poll most often has one run of messages, so that comes first, with the least in its way.
    #[inline(never)]
    fn dispatch(&mut self, port: usize, events: &[Event]) -> usize {
        self.ports.used(port);
        // SAFETY: a frame's data stays readable until the port's next poll.
        let taken = unsafe { self.receive_run(port, events) };
        if let Some(rest @ [_, ..]) = events.get(taken..) {
            self.dispatch_rest(port, rest, taken > 0);
        }
        events.len()
    }

    /// Takes runs where it can, and any other event the general way.
    #[inline(never)]
    fn dispatch_rest(&mut self, port: usize, mut events: &[Event], mut may_run: bool) {
        while let [event, ..] = events {
            // SAFETY: as above.
            let taken = if may_run { unsafe { self.receive_run(port, events) } } else { 0 };
            if taken == 0 {
                self.on_event(port, event);
                self.dispatch_events();
            }
            (events, may_run) = (&events[taken.max(1)..], true);
        }
    }

    fn on_event(&mut self, port: usize, event: &Event) {
        let link = self.ports.link(port, event.link);
        // SAFETY: an event's data lasts until the port's next poll, and neither of these outlives this call.
        let (data, error) = (unsafe { event.data.as_slice() }, || unsafe { event.error() });
        match event.kind {
            // SAFETY: as above.
            Event::FRAME => unsafe { self.on_frame(link, event) },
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
        // Their fast paths point into the plugin's port.
        for connection in self.connections.values_mut().filter(|it| it.fast.port == port) {
            connection.shut_fast_path();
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
