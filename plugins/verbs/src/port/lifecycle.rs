//! How links begin and end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Error, Events, LinkId, Result};

use super::completions::on_sent;
use super::greetings::Step;
use super::link::{Link, MAX_LINKS, State};
use super::{News, Port, RECEIVES_PER_LINK};
use crate::pool::Pinned;
use crate::sys::IBV_ACCESS_REMOTE_READ;
use crate::wire::{Address, Greeting};
use crate::{Adapter, DataPath, Name, Remote};

/// How long a forced close waits for its goodbye to arrive. A peer that misses it finds out by a probe.
const GRACE: Duration = Duration::from_millis(50);
/// How long an aborted queue is left alone before each look at whether it is flushed, and how long it has in all. Not
/// every driver says when it is.
const LINGER: Duration = Duration::from_millis(1);
const LONGEST_LINGER: Duration = Duration::from_millis(100);

/// The generation of each link that lasts, or zero, for peers to read with no help from this process.
pub(super) struct Presence(Pinned);

impl Presence {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Presence> {
        Pinned::new(adapter, MAX_LINKS * size_of::<u16>(), IBV_ACCESS_REMOTE_READ).map(Presence)
    }

    /// Sets a link's word, and says where that is.
    fn set(&self, name: Name, generation: u16) -> Remote {
        let word = self.0.memory.as_mut_ptr().cast::<u16>().wrapping_add(name.link() as usize);
        // SAFETY: there is an aligned word for every number that a name can hold.
        unsafe { AtomicU16::from_ptr(word) }.store(generation.to_le(), Ordering::Release);
        Remote { address: word.addr() as u64, key: self.0.registered.remote_key }
    }
}

impl<P: DataPath> Port<P> {
    /// Fails if a link to `peer` is certain not to work.
    pub(super) fn check_reach(&self, peer: &Address) -> Result<()> {
        let site = &self.queues.site;
        site.address.reaches(peer)?;
        match &self.ruin {
            Some(why) => Err(Code::Unreachable.because(why.text().to_owned())),
            None => site.outage().map(drop),
        }
    }

    /// Ends every link, and allows no more: a shared queue that has failed would never complete their requests.
    #[cold]
    pub(super) fn give_up(&mut self, why: Error) {
        self.links.stop_all(&why);
        self.ruin = Some(why);
    }

    /// Starts a link to `peer`, in answer to its greeting if there is one.
    pub(super) fn start(&mut self, peer: &Address, greeting: Option<Greeting>) -> Result<LinkId> {
        // What the adapter has yet to tell of concerns only the older links.
        self.queues.site.adapter.read_events();
        self.heed_adapter();
        self.check_reach(peer)?;
        let mut introduction = Default::default();
        let link = self.links.add(|name| {
            let queue;
            (queue, introduction) = self.path.open_queue(name)?;
            Ok(Link::new(name, queue, State::Calling))
        })?;
        let (name, id) = (link.name, link.name.link());
        let presence = self.presence.set(name, name.generation());
        let sink =
            Remote { address: self.sink.memory.as_mut_ptr().addr() as u64, key: self.sink.registered.remote_key };
        let ours = Greeting { address: self.queues.site.address, name, presence, sink, introduction };
        let step = match greeting {
            Some(theirs) => Step::Answer { ours, theirs },
            None => Step::Call { ours },
        };
        if let Err(why) = self.take_step(id, step) {
            self.links.stop(id, why);
        }
        if self.arrivals.buffers.len() < self.links.len() * RECEIVES_PER_LINK + self.arrivals.at_risk {
            self.arrivals.buffers.grow();
        }
        Ok(id)
    }

    pub(super) fn part(&mut self, id: LinkId, graceful: bool) {
        self.release_all();
        let Some(link) = self.links.get(id) else { return };
        let why = Code::LinkDown.because("the link was closed");
        link.reports_frames = false;
        link.recall_allowance();
        match link.state {
            State::Open | State::Answering | State::Parting { .. } => {
                // An answer may not have arrived, so nothing need be there to take the goodbye.
                let is_patient = graceful && link.state != State::Answering;
                if !matches!(link.state, State::Parting { .. }) {
                    (link.state, link.why) = (State::Parting { has_said_so: false }, Some(why.into()));
                }
                if !is_patient && link.deadline.is_none() {
                    self.links.set_deadline(id, Instant::now() + GRACE);
                }
            }
            _ => self.links.stop(id, why),
        }
        self.news.retain(|(about, news)| *about != id || matches!(news, News::Sent(_)));
        self.do_chores_of(id);
    }

    /// Aborts the queue of a link that is stopping.
    pub(super) fn abort(&mut self, id: LinkId) {
        let Some(link) = self.links.get(id) else { return };
        self.delayed.remove(&id);
        self.presence.set(link.name, 0);
        self.path.abort(&mut link.queue);
        let now = Instant::now();
        link.state = State::Lingering(now + LONGEST_LINGER);
        self.links.set_deadline(id, now + LINGER);
    }

    /// Takes the next step of a link that is on its way out by the clock, and says whether it has gone.
    pub(super) fn advance_ending(&mut self, id: LinkId, now: Instant, events: &mut Events<'_>) -> bool {
        let Some(link) = self.links.get(id) else { return true };
        match link.state {
            _ if link.deadline.is_some_and(|deadline| now < deadline) => {}
            State::Parting { .. } => self.links.stop(id, Code::LinkDown.because("the link was closed")),
            State::Lingering(_) if self.path.is_drained(&link.queue) => link.state = State::Draining(self.tally),
            State::Lingering(until) => {
                let is_told = &self.queues.site.adapter.health.tells_of_last_receives;
                if now < until && is_told.load(Ordering::Relaxed) {
                    link.deadline = Some(now + LINGER);
                } else {
                    is_told.store(false, Ordering::Relaxed);
                    link.state = State::Draining(self.tally);
                }
            }
            State::Draining(since) if self.tally.has_passed(since) && events.room() > 0 => {
                self.destroy(id).into_iter().for_each(|why| events.link_down(id, &why));
                return true;
            }
            _ => {}
        }
        false
    }

    /// Makes a link quiet, and says why it ended.
    fn destroy(&mut self, id: LinkId) -> Option<Box<Error>> {
        let mut link = self.links.remove(id)?;
        // Nothing takes from the stock before the queue is closed too.
        self.stock.reclaim(&mut link);
        self.path.close_queue(link.queue);
        let site = &self.queues.site;
        self.arrivals.at_risk += usize::from(site.adapter.drops_flushed_receives());
        // A request that fails while this port is down, or has lost its address, fails for that reason.
        let trouble = (link.is_broken && self.ruin.is_none()).then(|| site.check_unchanged().err()).flatten();
        trouble.map(|why| Code::LinkDown.because(why.text().to_owned()).into()).or(link.why)
    }

    /// Ends every link as the port closes, with a goodbye to each peer that takes one at once.
    pub(super) fn leave(&mut self) {
        self.links.numbers().for_each(|id| self.part(id, false));
        let deadline = Instant::now() + GRACE;
        while self.links.numbers().any(|id| self.links.get(id).is_some_and(|link| !link.is_ending()))
            && Instant::now() < deadline
        {
            self.path.poll_sent(usize::MAX, |sent| drop(on_sent(&mut self.links, &mut self.stock, sent)));
            self.do_chores();
            std::thread::yield_now();
        }
        self.links.stop_all(&Code::LinkDown.because("the port was closed"));
        self.do_chores();
        self.links.numbers().for_each(|id| drop(self.destroy(id)));
    }
}
