//! What a port does of its own accord: notices, probes, deadlines, and going to sleep.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Armed, Code, Events, LinkId, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

use super::landing::Landing;
use super::link::{Link, Links, State};
use super::stock::{Hold, Then};
use super::{ADAPTER_EVENTS, GRANT, News, Port, REFILL};
use crate::wire::Notice;
use crate::{Action, DataPath, Request};

/// How often a port that is awake makes the system call that asks for its adapter's events.
const EVENTS_INTERVAL: Duration = Duration::from_millis(10);

/// A request that a link owes.
#[derive(Clone, Copy)]
enum Chore {
    Goodbye,
    Credit,
    Land,
    Swap,
    Probe,
}

impl<Q> Link<Q> {
    fn next_chore(&self) -> Option<Chore> {
        match self.state {
            State::Open if self.owes_ready || self.owed >= GRANT => Some(Chore::Credit),
            State::Open | State::Parting { .. } if self.landings.is_due() => Some(Chore::Land),
            State::Parting { has_said_so: false } if self.landings.is_empty() => Some(Chore::Goodbye),
            State::Open if self.swap.as_ref().is_some_and(|swap| !swap.is_posted) => Some(Chore::Swap),
            State::Open if self.owes_probe => Some(Chore::Probe),
            _ => None,
        }
    }
}

impl<Q> Links<Q> {
    /// Has each link that awaits nothing ask the peer's adapter, which answers even if its process never polls.
    /// The other links will hear from their own requests.
    pub(super) fn probe_idle(&mut self) {
        for id in self.numbers() {
            if let Some(link) = self.get(id).filter(|link| link.state == State::Open && link.awaited.is_empty()) {
                link.owes_probe = true;
                self.schedule(id);
            }
        }
    }
}

impl<P: DataPath> Port<P> {
    /// Starts a poll that has more to do than to take completions. News that does not fit leaves no room for frames.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, events: &mut Events<'_>) {
        if self.arrivals.buffers.free.len() >= REFILL
            && let Err(why) = self.arrivals.refill(&mut self.path)
        {
            self.give_up(why);
        }
        if !self.links.needs_care {
            return;
        }
        self.end_bursts();
        self.links.reuse_numbers();
        for (id, news) in self.news.drain(..events.room().min(self.news.len())) {
            match news {
                News::Setup(message) => events.setup(id, &message),
                News::Up => events.link_up(id),
                News::Sent(frames) => events.sent(id, frames),
            }
        }
        self.do_chores();
        self.links.needs_care = !self.news.is_empty() || self.links.scheduled() > 0;
    }

    pub(super) fn do_chores(&mut self) {
        for _ in 0..self.links.scheduled() {
            self.links.next_scheduled().into_iter().for_each(|id| self.do_chores_of(id));
        }
    }

    /// Posts what a link owes. What finds no room waits, and the completion that makes room wakes a sleeper.
    pub(super) fn do_chores_of(&mut self, id: LinkId) {
        while let Some(link) = self.links.get(id) {
            if link.state == State::Stopping {
                return self.abort(id);
            }
            let Some(chore) = link.next_chore() else { return };
            if !self.stock.admits_chore(link) || !self.path.has_room(&mut link.queue, 1) {
                return self.links.schedule(id);
            }
            if let Some(Err(why)) = self.post_chore(id, chore) {
                self.links.stop(id, why);
            }
        }
    }

    /// Counts an admitted chore as done, and posts its request.
    fn post_chore(&mut self, id: LinkId, chore: Chore) -> Option<Result<()>> {
        let link = self.links.get(id)?;
        let (action, bytes, then) = match chore {
            Chore::Goodbye => {
                link.state = State::Parting { has_said_so: true };
                (Action::Send(link.to), Notice::Goodbye.to_bytes(), Then::Part)
            }
            Chore::Credit => {
                link.owes_ready = false;
                (Action::Send(link.to), Notice::Credit(std::mem::take(&mut link.owed)).to_bytes(), Then::Nothing)
            }
            Chore::Land => match link.landings.take()? {
                Landing::Flush(token) => (Action::Read(link.presence), [0; 8], Then::CheckPresence(Some(token))),
                Landing::Get(token, local) => {
                    let write = Request { action: Action::Write(link.sink), local };
                    // SAFETY: the byte is the get's, which does not end before this request.
                    return Some(unsafe { self.post(id, &[write], Hold::Nothing, Then::Complete(token)) });
                }
            },
            Chore::Swap => (link.swap.as_mut()?.attempt(), [0; 8], Then::CheckSwap),
            Chore::Probe => {
                link.owes_probe = false;
                link.recall_allowance();
                (Action::Read(link.presence), [0; 8], Then::CheckPresence(None))
            }
        };
        Some(self.post_cell(id, action, bytes, then))
    }

    /// The thorough part of a poll.
    #[inline(never)]
    pub(super) fn keep_time(&mut self, events: &mut Events<'_>) {
        let now = Instant::now();
        // A link that is ending waits for an event.
        if now >= self.next_look_at_events || !self.links.timed.is_empty() {
            self.next_look_at_events = now + EVENTS_INTERVAL;
            self.queues.site.adapter.read_events();
            self.retry_steps();
        }
        self.heed_adapter();
        if self.end_of_patience.take_if(|end| now >= *end).is_some() {
            match self.queues.site.outage() {
                Ok(end) => self.end_of_patience = end,
                Err(why) => self.links.stop_all(&Code::LinkDown.because(why.text().to_owned())),
            }
        }
        if now >= self.next_probe {
            self.next_probe = now + self.queues.site.settings.probe_interval();
            self.links.probe_idle();
        }
        if !self.links.timed.is_empty() {
            let mut timed = std::mem::take(&mut self.links.timed);
            timed.retain(|&id| !self.advance_ending(id, now, events));
            self.links.timed.append(&mut timed);
        }
        self.do_chores();
    }

    /// Acts on the adapter's events, whichever worker has read them.
    pub(super) fn heed_adapter(&mut self) {
        let site = &self.queues.site;
        let now = site.adapter.health.of(site.port);
        let before = std::mem::replace(&mut self.condition, now);
        if now.faults != before.faults {
            self.give_up(Code::LinkDown.because("the adapter has failed; see the kernel's log"));
        } else if now != before {
            if now.outages != before.outages {
                // Requests need not fail while the port is down, so its links get as long as if they did.
                self.end_of_patience = Some(Instant::now() + site.settings.retries.total);
            }
            self.links.probe_idle();
        }
    }

    /// The descriptors are silenced here and not on waking, so that a message waits for no system call.
    pub(super) fn prepare_to_sleep(&mut self) -> Armed {
        self.release_all();
        let mut ready = [MaybeUninit::uninit(); 2];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default())) else {
            return Armed::Busy;
        };
        for event in ready {
            let is_adapters = event.data.u64() == ADAPTER_EVENTS;
            if { event.flags }.intersects(EventFlags::ERR | EventFlags::HUP) {
                // The adapter or its driver was removed, after which its descriptors are ready for ever.
                let adapter = &self.queues.site.adapter;
                let _ = epoll::delete(
                    &self.epoll,
                    if is_adapters { adapter.events() } else { self.queues.channel.as_fd() },
                );
                self.give_up(Code::LinkDown.because("the adapter was removed; see the kernel's log"));
            } else if is_adapters {
                self.queues.site.adapter.read_events();
            } else {
                std::iter::from_fn(|| self.queues.channel.take_event().ok()?).for_each(|queue| self.path.woken(queue));
            }
        }
        self.heed_adapter();
        self.do_chores();
        if self.links.is_empty() {
            return Armed::Asleep(None);
        }
        if !self.news.is_empty() || self.arrivals.has_backlog() || !self.path.arm() {
            return Armed::Busy;
        }
        let deadlines = (0..self.links.timed.len()).filter_map(|at| self.links.get(self.links.timed[at])?.deadline);
        match deadlines
            .chain(self.end_of_patience)
            // Another worker may take the event that says that the port is back.
            .chain((!self.delayed.is_empty()).then_some(self.next_look_at_events))
            .fold(self.next_probe, Instant::min)
            .checked_duration_since(Instant::now())
        {
            Some(wait) => Armed::Asleep(Some(wait)),
            None => Armed::Busy,
        }
    }
}
