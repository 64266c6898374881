//! A link's state, and the table of a port's links.

use std::collections::VecDeque;
use std::time::Instant;

use laneway_plugin_api::{Code, Error, LinkId, Result};

use super::WINDOW;
use super::bundling::Burst;
use super::completions::Tally;
use super::landing::Landings;
use super::remote::Swap;
use super::stock::Awaited;
use crate::{Name, Remote};

/// The most links of a port: what a [`Name`] has room for.
pub(super) const MAX_LINKS: usize = 1 << 16;

/// A link's life, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Its queue is not connected: this side awaits the peer's greeting, or the end of an outage.
    Calling,
    /// This side has answered, and must not send before the peer says that it can receive.
    Answering,
    Open,
    /// It was closed here, and ends once the peer's adapter has taken the goodbye, and so all before it.
    Parting {
        has_said_so: bool,
    },
    /// Its queue is to be aborted.
    Stopping,
    /// The adapter has until then to flush the queue.
    Lingering(Instant),
    /// Completions may be waiting for it until the port's tally passes this one.
    Draining(Tally),
}

pub(super) struct Link<Q> {
    /// How many unsignalled sends may go with no other check. They are already counted as credits used and as
    /// requests outstanding. Zero unless the link is open.
    pub allowance: u32,
    /// What the peer calls it.
    pub to: Name,
    pub queue: Q,

    pub name: Name,
    pub reports_frames: bool,
    /// Frames received for which the peer has had no new credit.
    pub owed: u32,

    pub state: State,
    pub credits: u32,
    /// The allowance when the last signalled request was posted. The next one retires what has gone of it since.
    pub last_allowance: u32,
    pub outstanding: usize,
    /// The signalled requests, oldest first.
    pub awaited: VecDeque<Awaited>,
    /// How many send buffers they hold.
    pub buffers: usize,
    pub burst: Burst,
    /// The peer's word that holds `to`'s generation.
    pub presence: Remote,
    /// The peer's sink.
    pub sink: Remote,
    pub landings: Landings,
    /// An atomic that is a loop of compare-and-swaps.
    pub swap: Option<Box<Swap>>,
    pub owes_ready: bool,
    pub owes_probe: bool,
    /// A request has failed, so no later completion says anything.
    pub is_broken: bool,
    pub deadline: Option<Instant>,
    pub why: Option<Box<Error>>,
    is_scheduled: bool,
}

impl<Q> Link<Q> {
    pub fn new(name: Name, queue: Q, state: State) -> Link<Q> {
        Link {
            allowance: 0,
            to: Name::default(),
            queue,
            name,
            reports_frames: false,
            owed: 0,
            state,
            credits: WINDOW,
            last_allowance: 0,
            outstanding: 0,
            awaited: VecDeque::new(),
            buffers: 0,
            burst: Burst::default(),
            presence: Remote::default(),
            sink: Remote::default(),
            landings: Landings::default(),
            swap: None,
            owes_ready: false,
            owes_probe: false,
            is_broken: false,
            deadline: None,
            why: None,
            is_scheduled: false,
        }
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.state, State::Stopping | State::Lingering(_) | State::Draining(_))
    }

    /// Turns the allowance back into credits. The next signalled request retires the room that it took.
    pub fn recall_allowance(&mut self) {
        self.credits += std::mem::take(&mut self.allowance);
    }
}

pub(super) struct Links<Q> {
    slots: Vec<Option<Link<Q>>>,
    free: Vec<u16>,
    /// Numbers that the last poll reported down, which are not free before the next.
    released: Vec<u16>,
    generation: u16,
    /// The links that have something to post, or a queue to abort.
    scheduled: VecDeque<LinkId>,
    /// The links that are on their way out by the clock.
    pub timed: Vec<LinkId>,
    /// The next poll has more to do than to take completions.
    pub needs_care: bool,
}

impl<Q> Links<Q> {
    pub fn new() -> Links<Q> {
        let (slots, free, released, timed) = Default::default();
        Links { slots, free, released, generation: 0, scheduled: VecDeque::new(), timed, needs_care: false }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len() - self.released.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every number that may have a link.
    pub fn numbers(&self) -> std::ops::Range<LinkId> {
        0..self.slots.len() as LinkId
    }

    #[inline(always)]
    pub fn get(&mut self, id: LinkId) -> Option<&mut Link<Q>> {
        self.slots.get_mut(id as usize)?.as_mut()
    }

    #[inline(always)]
    pub fn named(&mut self, name: Name) -> Option<&mut Link<Q>> {
        self.get(name.link()).filter(|link| link.name == name)
    }

    /// A link to post to, or `None` if it is not up yet.
    #[inline]
    pub fn open(&mut self, id: LinkId) -> Result<Option<&mut Link<Q>>> {
        match self.get(id) {
            Some(link) if link.state == State::Open => Ok(Some(link)),
            Some(Link { state: State::Calling | State::Answering, .. }) => Ok(None),
            link => Err(ended(link.and_then(|link| link.why.as_deref()))),
        }
    }

    /// Adds the link that `make` builds for a fresh name. No generation is zero.
    pub fn add(&mut self, make: impl FnOnce(Name) -> Result<Link<Q>>) -> Result<&mut Link<Q>> {
        if self.free.is_empty() {
            let number = u16::try_from(self.slots.len())
                .map_err(|_| Code::Exhausted.because(format!("a port has at most {MAX_LINKS} links")))?;
            self.free.push(number);
            self.slots.push(None);
        }
        let number = self.free[self.free.len() - 1];
        self.generation = self.generation % Name::GENERATIONS + 1;
        let link = make(Name::new(number, self.generation))?;
        self.free.pop();
        Ok(self.slots[usize::from(number)].insert(link))
    }

    pub fn remove(&mut self, id: LinkId) -> Option<Link<Q>> {
        let link = self.slots.get_mut(id as usize)?.take()?;
        self.released.push(id as u16);
        self.needs_care = true;
        Some(link)
    }

    /// Starts a poll's care: frees the numbers that the last poll released.
    pub fn reuse_numbers(&mut self) {
        self.free.append(&mut self.released);
    }

    /// Has a link's chores done soon.
    pub fn schedule(&mut self, id: LinkId) {
        if self.get(id).is_some_and(|link| !std::mem::replace(&mut link.is_scheduled, true)) {
            self.scheduled.push_back(id);
            self.needs_care = true;
        }
    }

    pub fn scheduled(&self) -> usize {
        self.scheduled.len()
    }

    pub fn next_scheduled(&mut self) -> Option<LinkId> {
        let id = self.scheduled.pop_front()?;
        self.get(id)?.is_scheduled = false;
        Some(id)
    }

    pub fn set_deadline(&mut self, id: LinkId, deadline: Instant) {
        if self.get(id).is_some_and(|link| link.deadline.replace(deadline).is_none()) {
            self.timed.push(id);
        }
    }

    /// Starts a link's end. The first reason is the one that is reported.
    #[cold]
    pub fn stop(&mut self, id: LinkId, why: Error) {
        if let Some(link) = self.get(id).filter(|link| !link.is_ending()) {
            link.recall_allowance();
            link.state = State::Stopping;
            link.why.get_or_insert_with(|| why.into());
            self.schedule(id);
        }
    }

    pub fn stop_all(&mut self, why: &Error) {
        self.numbers().for_each(|id| self.stop(id, why.clone()));
    }
}

/// The error of a call on a link that has ended.
#[cold]
fn ended(why: Option<&Error>) -> Error {
    Code::LinkDown.because(why.map_or("the link has ended", Error::text).to_owned())
}
