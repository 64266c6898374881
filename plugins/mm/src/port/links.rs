//! A port's links, and which of them it polls.
//!
//! A link is watched, and polled directly, from when something happens on it until it falls idle or the port sleeps.
//! The peer of any other link rings the port's doorbell, unless it has missed the change: see [`Rechecks`].

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use laneway_local::link::{Connection, Host};
use laneway_plugin_api::abi::MAX_LINKS;
use laneway_plugin_api::{Code, Error, Events, LinkId, Result};
use slab::Slab;

use super::rechecks::Rechecks;
use crate::atomic::fence;
use crate::doorbell::{self, Doorbell};
use crate::link::{Link, ended};
use crate::offer::Copying;
use crate::peer::{Peer, gone};
use crate::segment::Segment;
use crate::yama;

/// Up to this many idle links cost a poll so little that they are watched for longer.
const FEW: usize = 4;
const IDLE_AMONG_FEW: Duration = Duration::from_millis(100);
const IDLE_AMONG_MANY: Duration = Duration::from_millis(1);

pub struct Links {
    all: Slab<Link>,
    watched: Vec<LinkId>,
    /// The next poll has more than frames to consider.
    is_eventful: bool,
    /// Links that were reported down. Their last frames are on loan until the next poll.
    finished: Vec<LinkId>,
    pub doorbell: Doorbell,
    pub doorbell_file: Arc<OwnedFd>,
    rechecks: Rechecks,
    idle_checked_at: Instant,
    copying: Copying,
    allows_job: bool,
}

impl Links {
    pub fn new(allows_job: bool) -> Result<Links> {
        let (doorbell, doorbell_file) = Doorbell::create()?;
        Ok(Links {
            all: Slab::new(),
            watched: Vec::new(),
            is_eventful: false,
            finished: Vec::new(),
            doorbell,
            doorbell_file: Arc::new(doorbell_file),
            rechecks: Rechecks::default(),
            idle_checked_at: Instant::now(),
            copying: Copying::default(),
            allows_job,
        })
    }

    #[inline(always)]
    pub fn find(&mut self, id: LinkId) -> Option<&mut Link> {
        self.all.get_mut(id as usize)
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Result<&mut Link> {
        self.find(id).ok_or_else(ended)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Link> {
        self.all.iter_mut().map(|(_, link)| link)
    }

    /// Adds a link under the number that [`Host::next_link`] gave.
    pub fn insert(&mut self, link: Link) -> LinkId {
        self.all.insert(link) as LinkId
    }

    /// Changes a link, which is given the port's doorbell, and has the next poll look at it.
    pub fn update(&mut self, id: LinkId, change: impl FnOnce(&mut Link, BorrowedFd<'_>)) {
        if let Some(link) = self.all.get_mut(id as usize) {
            change(link, self.doorbell_file.as_fd());
            watch(link, id, &mut self.watched);
            self.is_eventful = true;
        }
    }

    /// Opens a link to its peer.
    fn connect(&mut self, id: LinkId, peer: Peer) {
        peer.pid().filter(|_| self.allows_job).inspect(|&pid| yama::allow(pid as u32));
        self.update(id, |link, doorbell| link.connect(peer, doorbell));
    }

    /// Has the next poll look at a link.
    pub fn watch(&mut self, id: LinkId) {
        self.update(id, |_, _| ());
    }

    /// Whether [`Links::retire`] or [`Links::answer_doorbell`] has something to do.
    pub fn have_news(&self) -> bool {
        !self.finished.is_empty() || self.doorbell.has_rung()
    }

    /// Drops the links that the last poll reported down, and tells whether there were any.
    pub fn retire(&mut self) -> bool {
        let has_finished = !self.finished.is_empty();
        if has_finished {
            self.finished.drain(..).for_each(|id| drop(self.all.try_remove(id as usize)));
            self.watched.retain(|&id| self.all.contains(id as usize));
        }
        has_finished
    }

    pub fn answer_doorbell(&mut self) {
        if !self.doorbell.has_rung() {
            return;
        }
        for bit in self.doorbell.take() {
            for id in (bit..self.all.capacity()).step_by(doorbell::BITS) {
                if let Some(link) = self.all.get_mut(id) {
                    watch(link, id as LinkId, &mut self.watched);
                }
            }
        }
    }

    /// Reports frames, and says whether that is all that [`Links::poll`] would have done.
    #[inline(always)]
    pub fn read(&mut self, events: &mut Events<'_>) -> bool {
        if self.is_eventful || self.doorbell.has_rung() {
            return false;
        }
        for &id in &self.watched {
            // SAFETY: a link is watched only while it exists.
            if !unsafe { self.all.get_mut(id as usize).unwrap_unchecked() }.read(events) {
                // A link that has filled the poll must let the others have their turn, if there are any.
                self.is_eventful = events.room() > 0 || self.watched.len() > 1;
                return false;
            }
        }
        true
    }

    pub fn poll(&mut self, events: &mut Events<'_>) {
        self.copying.start_poll();
        self.is_eventful = false;
        for (turn, &id) in self.watched.iter().enumerate() {
            if events.room() == 0 || self.copying.is_spent() {
                // Those that had no turn come first next time.
                self.watched.rotate_left(turn);
                self.is_eventful = true;
                return;
            }
            let Some(link) = self.all.get_mut(id as usize) else { continue };
            if (link.is_eventful() || link.has_frames()) && link.poll(&mut self.copying, events) {
                self.finished.push(id);
            }
            self.is_eventful |= link.is_eventful();
        }
    }

    /// Stops watching links on which nothing has happened for a while.
    pub fn unwatch_idle(&mut self, now: Instant) {
        if now - self.idle_checked_at >= if self.watched.len() > FEW { IDLE_AMONG_MANY } else { IDLE_AMONG_FEW } {
            self.idle_checked_at = now;
            self.unwatch(|link| std::mem::replace(&mut link.activity.is_idle, true));
        }
    }

    /// Stops watching every link, unless one has something to do.
    pub fn unwatch_all(&mut self) -> bool {
        if !self.watched.iter().any(|&id| self.all.get(id as usize).is_some_and(Link::is_due)) {
            self.unwatch(|_| true);
        }
        self.watched.is_empty()
    }

    fn unwatch(&mut self, mut chosen: impl FnMut(&mut Link) -> bool) {
        self.watched.retain(|&id| {
            let Some(link) = self.all.get_mut(id as usize) else { return false };
            if !chosen(link) {
                return true;
            }
            link.set_watched(false);
            fence(SeqCst);
            if link.is_due() {
                link.set_watched(true);
            } else {
                self.rechecks.add(id, Instant::now());
            }
            link.watched
        });
    }

    /// Looks again at unwatched links whose turn has come, and watches those that have something to do.
    pub fn recheck(&mut self, now: Instant) {
        while let Some(id) = self.rechecks.next_link(now) {
            if self.find(id).is_some_and(|link| link.is_due()) {
                self.watch(id);
            }
        }
        if self.rechecks.start_sweep(now) {
            for (id, link) in self.all.iter_mut().filter(|(_, link)| link.is_due()) {
                watch(link, id as LinkId, &mut self.watched);
                self.is_eventful = true;
            }
        }
    }

    /// When [`Links::recheck`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.rechecks.deadline().filter(|_| !self.all.is_empty())
    }

    /// Ends a forked child's copy of every link.
    pub fn disown(&mut self, why: &Error) {
        self.watched.clear();
        self.is_eventful = true;
        for (id, link) in &mut self.all {
            link.disown(why.clone());
            link.watched = true;
            self.watched.push(id as LinkId);
        }
    }
}

fn watch(link: &mut Link, id: LinkId, watched: &mut Vec<LinkId>) {
    link.activity.is_idle = false;
    if !link.watched {
        link.set_watched(true);
        watched.push(id);
    }
}

impl Host<2> for Links {
    type Memory = (Segment, Doorbell);

    fn next_link(&self) -> Result<LinkId> {
        let next = LinkId::try_from(self.all.vacant_key()).ok().filter(|&id| id < MAX_LINKS);
        next.ok_or_else(|| Code::Exhausted.because(format!("a worker has at most {MAX_LINKS} mm links")))
    }

    fn join(&self, id: LinkId, [segment, doorbell]: [OwnedFd; 2]) -> Result<Self::Memory> {
        Ok((Segment::join(segment, id)?, Doorbell::open(doorbell)?))
    }

    fn admit(&mut self, (segment, doorbell): Self::Memory, _: u64, connection: Connection) {
        let id = self.insert(Link::new(self.all.vacant_key() as LinkId, &segment, true));
        self.connect(id, Peer::new(connection, Some(doorbell)));
    }

    fn end_dial(&mut self, id: LinkId, outcome: Result<Connection>) {
        match outcome {
            Ok(connection) => self.connect(id, Peer::new(connection, None)),
            Err(error) => self.update(id, |link, _| link.close(error)),
        }
    }

    fn on_readable(&mut self, id: LinkId) {
        self.update(id, |link, doorbell| link.listen(doorbell));
    }

    fn on_exit(&mut self, id: LinkId) {
        self.update(id, |link, _| link.lose_peer(gone()));
    }
}
