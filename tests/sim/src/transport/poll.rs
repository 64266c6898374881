//! One poll of a port: its links advance, and then report.

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Code, Events};
use smallvec::SmallVec;

use super::remote::pop_if;
use super::{At, Link, News, Opening};
use crate::state::{Delay, State};

impl State {
    /// The data of the frames reported goes into `lent`, which the port keeps until its next poll.
    pub(super) fn poll(&mut self, port: u64, events: &mut Events<'_>, lent: &mut Vec<Vec<u8>>) {
        self.poll_direct(port, events);
        let Some(own) = self.network.ports.get_mut(&port) else { return };
        if own.links.is_empty() {
            return;
        }
        let links = &mut self.network.links;
        own.links.retain(|_, &mut at| !links[at].down || links.try_remove(at).is_none());
        own.polls += 1;
        let mut ends: SmallVec<[At; 8]> = own.links.iter().map(|(_, &at)| at).collect();
        // Links take turns to go first, so that none is starved of room.
        let first = own.polls % ends.len().max(1);
        ends.rotate_left(first);
        for &at in &ends {
            if self.is_running(at) {
                self.advance(at);
            } else if self.network.links[at].frames.placement.is_none() {
                self.network.links[at].frames.unplaced.clear();
            }
        }
        for &at in &ends {
            let running = self.is_running(at);
            self.network.links[at].report(events, running, lent);
        }
        let device = ends.first().map(|&at| self.network.links[at].site.device);
        if let Some(madness) = device.and_then(|device| self.devices[device].madness) {
            self.act_madly(port, madness, events);
        }
    }

    /// Lets held frames go, and tells whether a poll would advance or report anything.
    pub(super) fn is_under_way(&mut self, port: u64) -> bool {
        let ends: Vec<At> = self.network.ports[&port].links.iter().map(|(_, &at)| at).collect();
        let running: Vec<At> = ends.iter().copied().filter(|&at| self.is_running(at)).collect();
        running.iter().for_each(|&at| self.move_frames(at));
        let copies = self.network.direct.is_busy(port) && !self.devices[self.site(port).device].paused;
        copies
            || ends.iter().any(|&at| !self.network.links[at].news.is_empty())
            || running.iter().any(|&at| self.has_work(at))
    }

    /// Whether no poll of any port would advance or report anything.
    pub(crate) fn is_still(&self) -> bool {
        self.jobs == 0
            && self.network.direct.is_still()
            && self.network.links.iter().all(|(at, link)| link.news.is_empty() && !self.has_work(at))
    }

    fn is_running(&self, at: At) -> bool {
        let link = &self.network.links[at];
        link.ending.is_some() || !self.devices[link.site.device].paused
    }

    fn has_work(&self, at: At) -> bool {
        let link = &self.network.links[at];
        let (frames, peer) = (&link.frames, link.peer.map(|peer| &self.network.links[peer]));
        let wire_has_room = peer.is_some_and(|peer| peer.frames.inbox.len() < self.spec.queue);
        let receives = link.opening.is_some() || !frames.unplaced.is_empty() || (link.up && !frames.inbox.is_empty());
        let sends = if frames.outbox.is_empty() { link.closed } else { wire_has_room };
        let copies = !link.remote.is_empty() || link.is_being_fetched() || peer.is_some_and(Link::is_being_fetched);
        !link.down && (link.ending.is_some() || receives || sends || copies)
    }

    fn advance(&mut self, at: At) {
        if self.network.links[at].patience.take_if(Delay::is_over).is_some() {
            self.network.sever(at, &Code::Unreachable.because("nothing has answered"));
        }
        self.move_frames(at);
        while self.move_bulk(at).is_some() {
            self.move_frames(at);
        }
        self.move_placement(at);
        self.move_remote(at);
        for owner in [Some(at), self.network.links[at].peer].into_iter().flatten() {
            self.move_offers(owner);
        }
        let link = &mut self.network.links[at];
        if link.closed {
            link.frames.drop_input();
            if link.frames.outbox.is_empty() && link.remote.is_empty() {
                self.network.sever(at, &Code::LinkDown.because("the link was closed"));
            }
        }
    }
}

impl Link {
    /// Reports as much as is due and fits.
    fn report(&mut self, events: &mut Events<'_>, running: bool, lent: &mut Vec<Vec<u8>>) {
        while let Some(news) = pop_if(&mut self.news, |_| events.room() > 0) {
            match news {
                News::Setup(message) => events.setup(self.id, &message),
                News::Sent(frames) => events.sent(self.id, frames),
                News::Completion(token, result) => {
                    self.tokens.remove(&token);
                    events.completion(token, result);
                }
            }
        }
        if !running || events.room() == 0 {
            return;
        }
        if let Some((_, opening)) = self.opening.take_if(|(delay, _)| !self.is_held && delay.is_over()) {
            self.up = true;
            match opening {
                Opening::Up => events.link_up(self.id),
                Opening::Accepted { listener, peer } => events.accepted(self.id, listener, &peer.to_string()),
            }
        }
        let frames = &mut self.frames;
        // Frames behind the first wait at the same time, so they may arrive in a burst.
        frames.inbox.iter_mut().skip(1).for_each(|frame| _ = frame.delay.is_over());
        while self.up
            && frames.unplaced.is_empty()
            && let Some(frame) = pop_if(&mut frames.inbox, |frame| frame.delay.is_over() && events.room() > 0)
        {
            // SAFETY: the data moves into `lent`, which does not move its bytes, and stays there until the next poll.
            unsafe { events.frame(self.id, frame.head, Bytes::new(&frame.data), frame.unplaced.len() as u64) };
            lent.push(frame.data);
            frames.unplaced = frame.unplaced;
        }
        let is_read = frames.unplaced.is_empty() && (frames.inbox.is_empty() || !self.up);
        if let Some(why) = self.ending.as_ref().filter(|_| self.opening.is_none() && is_read && events.room() > 0) {
            events.link_down(self.id, why);
            self.down = true;
            self.tokens.clear();
        }
    }
}
