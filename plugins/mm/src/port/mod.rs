//! A worker's port: polling and sleeping.

mod links;
mod rechecks;
mod transport;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::link::Sockets;
use laneway_plugin_api::{Armed, Code, Error, Events, LinkId, Port, Result, SpareDescriptor};

use self::links::Links;
use crate::direct::Copier;
use crate::link::ended;
use crate::region::Regions;
use crate::ring::LargeRings;
use crate::setup::PROTOCOL;

/// How often to look for memory that idle links can give back.
const SHRINK_EVERY: Duration = Duration::from_secs(1);

/// The settings for copies between processes.
#[derive(Clone, Copy)]
pub struct CrossMemory {
    pub is_on: bool,
    pub threads: usize,
    /// Peers are to be allowed past Yama.
    pub allows_job: bool,
}

pub struct MemoryPort {
    links: Links,
    large_rings: LargeRings,
    /// Links that have answered busy.
    blocked: Vec<LinkId>,
    sockets: Sockets,
    shrink_at: Instant,
    /// Some link's slots may take memory.
    has_slots: bool,
    /// This is a forked child's copy.
    inherited: bool,
    cross_memory: bool,
    regions: Arc<Regions>,
    copier: Copier,
}

impl MemoryPort {
    pub fn open(
        directory: Option<PathBuf>,
        cross_memory: CrossMemory,
        regions: Arc<Regions>,
        spare: Arc<SpareDescriptor>,
    ) -> Result<MemoryPort> {
        Ok(MemoryPort {
            links: Links::new(cross_memory.allows_job)?,
            large_rings: LargeRings::default(),
            blocked: Vec::new(),
            sockets: Sockets::open(&PROTOCOL, directory, spare)?,
            shrink_at: Instant::now() + SHRINK_EVERY,
            has_slots: false,
            inherited: false,
            cross_memory: cross_memory.is_on,
            regions,
            copier: Copier::new(cross_memory.threads),
        })
    }

    /// Whether this is a forked child's copy of the port. If so, its links end here and go on in the parent.
    fn is_inherited(&mut self) -> bool {
        if !self.inherited && self.sockets.is_inherited() {
            self.inherited = true;
            self.links.disown(&inherited());
        }
        self.inherited
    }

    /// The part of a poll that is not about any one link.
    #[inline(never)]
    fn poll_port(&mut self, thorough: bool) {
        if self.links.retire() {
            // A number that stayed in the list would be there twice once a new link had it.
            self.forget_unblocked();
        }
        if self.inherited || thorough && self.is_inherited() {
            return;
        }
        self.links.answer_doorbell();
        if thorough {
            let now = Instant::now();
            self.links.doorbell.wake_up();
            self.sockets.poll(&mut self.links, now);
            self.links.recheck(now);
            self.links.unwatch_idle(now);
            self.shrink(now);
        }
    }

    fn shrink(&mut self, now: Instant) {
        if now >= self.shrink_at {
            self.shrink_at = now + SHRINK_EVERY;
            self.has_slots = self.links.iter().fold(false, |any, link| link.shrink() | any);
            self.forget_unblocked();
        }
    }

    fn forget_unblocked(&mut self) {
        self.blocked.retain(|&id| {
            self.links.find(id).is_some_and(|link| {
                link.listed &= link.writer.is_blocked();
                link.listed
            })
        });
    }

    fn deadline(&self) -> Option<Instant> {
        let shrink = (self.has_slots || self.large_rings.is_used()).then_some(self.shrink_at);
        [self.links.deadline(), self.sockets.deadline(), shrink].into_iter().flatten().min()
    }
}

fn inherited() -> Error {
    Code::LinkDown.because("the worker belongs to the process that forked this one; open a new one here")
}

impl Port for MemoryPort {
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        if thorough || self.links.have_news() {
            self.poll_port(thorough);
        }
        self.links.poll(events);
    }

    #[inline(always)]
    fn try_poll(&mut self, events: &mut Events<'_>) -> bool {
        self.links.read(events)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_fd())
    }

    fn arm(&mut self) -> Armed {
        if self.is_inherited() {
            return if self.links.iter().any(|link| link.is_due()) { Armed::Busy } else { Armed::Asleep(None) };
        }
        self.forget_unblocked();
        let has_room = self.blocked.iter().any(|&id| self.links.find(id).is_some_and(|link| !link.writer.may_sleep()));
        let now = Instant::now();
        self.links.recheck(now);
        if has_room || self.links.have_news() || !self.links.unwatch_all() || !self.links.doorbell.fall_asleep() {
            return Armed::Busy;
        }
        Armed::Asleep(self.deadline().map(|deadline| deadline - now))
    }
}

impl Drop for MemoryPort {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.links.iter().for_each(|link| link.close(ended()));
            self.links.iter().for_each(|link| link.wait_until_quiet());
        }
    }
}
