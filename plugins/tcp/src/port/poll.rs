//! Polling and sleeping.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use laneway_plugin_api::{Armed, Events, LinkId, Port};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

use super::TcpPort;
use super::listeners::{LISTENER, OWN};
use crate::link::{Link, Refusal};

/// While some link is hot and the others are quiet, only one poll in this many asks the epoll set.
const EPOLL_EVERY: u64 = 8;
/// The most sockets that one poll learns of. The kernel names the others first next time.
const MOST_READY: usize = 64;

impl Port for TcpPort {
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.links.begin_poll();
        if thorough {
            self.check_timers();
        }
        let is_set_due = !self.links.has_hot() || self.links.shared.polls.is_multiple_of(EPOLL_EVERY);
        if thorough || is_set_due || self.set_is_busy {
            self.ask_epoll(events);
        }
        self.links.serve(events);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.shared.epoll.as_fd())
    }

    fn arm(&mut self) -> Armed {
        self.links.release();
        if !self.links.has_ready() {
            self.links.cool();
        }
        if self.links.has_ready() {
            return Armed::Busy;
        }
        let examination = (!self.links.is_empty()).then_some(self.next_examination);
        let deadline = [examination, self.links.due, self.listeners.paused_until].into_iter().flatten().min();
        Armed::Asleep(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))
    }
}

impl TcpPort {
    fn check_timers(&mut self) {
        let now = Instant::now();
        self.listeners.resume_if_due(now, &self.links.shared.epoll);
        let examine = self.next_examination <= now;
        if examine {
            self.next_examination = now + self.links.shared.keepalive.period;
            self.links.shared.trim();
        }
        if examine || self.links.due.is_some_and(|due| due <= now) {
            self.links.sweep(now, examine);
        }
    }

    fn ask_epoll(&mut self, events: &mut Events) {
        let mut found = [const { MaybeUninit::uninit() }; MOST_READY];
        let at_once = Timespec { tv_sec: 0, tv_nsec: 0 };
        let Ok((found, _)) = epoll::wait(&self.links.shared.epoll, &mut found, Some(&at_once)) else { return };
        self.set_is_busy = !found.is_empty();
        // However many connect, links that exist keep half of the events.
        let kept = events.room() / 2;
        for &epoll::Event { flags, data, .. } in &*found {
            if data.u64() & LISTENER != 0 {
                self.accept((data.u64() - LISTENER) as usize, events, kept);
                continue;
            }
            let id = data.u64() as LinkId;
            if flags.contains(EventFlags::OUT) {
                self.links.write(id);
            }
            self.links.wake(id);
        }
    }

    /// Accepts links from the listener with this key, until the events have only `kept` room.
    #[cold]
    fn accept(&mut self, key: usize, events: &mut Events, kept: usize) {
        while events.room() > kept {
            if self.links.check_room().is_err() {
                return self.listeners.refuse(key, Refusal::Links, &self.links.shared.epoll);
            }
            let Some((listener, socket, peer)) = self.listeners.accept(key, &self.links.shared.epoll) else { return };
            let id = self.links.insert(Link::accept(socket, peer, listener == OWN, &self.links.shared));
            events.accepted(id, listener, &peer.to_string());
            // Its first frame has often arrived already.
            self.links.wake(id);
        }
    }
}
