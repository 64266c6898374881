//! One link: its rings, its transfers, and the steps of its life.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use laneway_plugin_api::{Code, Error, Events, LinkId, Result};

use crate::memory::Shared;
use crate::offer::{Transfers, Workshop};
use crate::peer::{Peer, gone};
use crate::ring::{Baton, Corrupt, Reader, Writer};
use crate::segment::{Notices, Segment};

enum Phase {
    Dialling,
    Open,
    /// It is reported down once its frames are read, if they are wanted, and the peer's pieces are finished.
    Ending {
        why: Error,
        wants_frames: bool,
    },
    Down,
}

pub struct Link {
    pub writer: Writer,
    reader: Reader,
    pub baton: Baton,
    /// A poll has more than frames to consider.
    eventful: bool,
    /// The port polls it directly.
    pub watched: bool,
    /// Something has happened since the port last looked for idle links.
    pub active: bool,
    /// It is in the port's list of links that wait for room.
    pub listed: bool,
    /// The peer has hung up or exited, so it copies nothing any more.
    peer_gone: bool,
    accepted: bool,
    announced: bool,
    phase: Phase,
    peer: Option<Peer>,
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
    transfers: Box<Transfers>,
}

impl Link {
    pub fn new(segment: &Segment, accepted: bool) -> Link {
        let ours = segment.ours.notices();
        ours.has_bell.store(accepted.into(), Relaxed);
        Link {
            writer: Writer::new(segment),
            reader: Reader::new(segment),
            baton: Baton::new(segment, accepted),
            eventful: true,
            watched: false,
            active: true,
            listed: false,
            peer_gone: false,
            accepted,
            announced: false,
            phase: Phase::Dialling,
            peer: None,
            ours,
            theirs: segment.theirs.notices(),
            transfers: Box::new(Transfers::new(segment)),
        }
    }

    /// Opens the link. `bell` is this port's.
    pub fn connect(&mut self, peer: Peer, bell: BorrowedFd<'_>) {
        let was_gone = peer.was_gone();
        (self.peer, self.phase) = (Some(peer), Phase::Open);
        self.baton.set_open(true);
        self.share(bell);
        if was_gone {
            self.lose_peer(gone());
        }
    }

    /// Whether the link carries frames yet. It is an error if it does no longer.
    #[inline]
    pub fn is_open(&self) -> Result<bool> {
        match &self.phase {
            Phase::Open => Ok(true),
            Phase::Dialling => Ok(false),
            Phase::Ending { why, .. } => Err(Code::LinkDown.because(why.text().to_owned())),
            Phase::Down => Err(ended()),
        }
    }

    pub fn is_dialling(&self) -> bool {
        matches!(self.phase, Phase::Dialling)
    }

    /// Makes sure that the peer looks at what this side has just published.
    ///
    /// With no fence here, this may miss a flag that the peer is just setting while the peer misses the news. The peer
    /// makes up for that by looking again, for as long as the link lasts.
    #[inline(always)]
    pub fn notify(&self) {
        compiler_fence(SeqCst);
        if self.theirs.unwatched.0.load(Relaxed) != 0 {
            self.ring();
        }
    }

    #[cold]
    #[inline(never)]
    fn ring(&self) {
        if let (Some(peer), 1..) = (&self.peer, self.theirs.unwatched.0.swap(0, SeqCst)) {
            peer.ring(&self.theirs);
        }
    }

    /// Tells the peer whether this side polls the link directly.
    pub fn set_watched(&mut self, watched: bool) {
        self.watched = watched;
        self.ours.unwatched.0.store((!watched).into(), if watched { Relaxed } else { SeqCst });
    }

    /// Calls on the transfers, and lets the peer know what came of it.
    pub fn with_transfers<T>(&mut self, call: impl FnOnce(&mut Transfers) -> T) -> T {
        let result = call(&mut self.transfers);
        self.eventful |= !self.transfers.is_empty();
        if self.transfers.announce() {
            self.notify();
        }
        result
    }

    /// Whether [`Link::glance`] has anything to do.
    #[inline(always)]
    pub fn may_be_due(&self) -> bool {
        self.eventful || self.reader.is_due(&self.baton)
    }

    /// Reports a lone answer, which is the usual case, and says whether [`Link::poll`] may have more to do.
    #[inline(always)]
    pub fn glance(&mut self, id: LinkId, events: &mut Events<'_>) -> bool {
        self.eventful || self.reader.glance(&mut self.baton, id, events, &mut self.active)
    }

    /// Whether [`Link::poll`] has something to do.
    pub fn is_due(&self) -> bool {
        match self.phase {
            Phase::Dialling | Phase::Down => false,
            Phase::Open => !self.announced || self.reader.is_due(&self.baton) || self.transfers.is_due(),
            Phase::Ending { .. } => self.transfers.is_due() || self.is_quiet(),
        }
    }

    fn is_quiet(&self) -> bool {
        self.peer_gone || !self.transfers.is_peer_copying()
    }

    /// Reports what has happened, given room for an event. Tells whether that included the link's end.
    #[inline(always)]
    pub fn poll(&mut self, id: LinkId, workshop: &mut Workshop, events: &mut Events<'_>) -> bool {
        if self.eventful {
            return self.poll_everything(id, workshop, events);
        }
        self.read(id, events);
        false
    }

    #[inline(always)]
    fn read(&mut self, id: LinkId, events: &mut Events<'_>) {
        self.active = true;
        if let Err(Corrupt) = self.reader.read(&mut self.baton, id, events, || self.peer.iter().for_each(Peer::wake)) {
            self.close(Code::Invalid.because("the peer has corrupted the link's shared memory"));
        }
    }

    #[inline(never)]
    fn poll_everything(&mut self, id: LinkId, workshop: &mut Workshop, events: &mut Events<'_>) -> bool {
        let wants_frames = match self.phase {
            Phase::Dialling | Phase::Down => return false,
            Phase::Open => true,
            Phase::Ending { wants_frames, .. } => wants_frames,
        };
        if (wants_frames || self.accepted) && !std::mem::replace(&mut self.announced, true) {
            self.announce(id, events);
        }
        if let (Some(peer), true) = (&self.peer, self.transfers.is_due()) {
            self.active = true;
            self.transfers.advance(peer, workshop, events);
            self.with_transfers(|_| ());
        }
        if wants_frames && self.reader.is_due(&self.baton) {
            self.read(id, events);
        }
        let Phase::Ending { why, wants_frames } = &self.phase else {
            self.eventful = !self.transfers.is_empty();
            return false;
        };
        let unread = *wants_frames && self.reader.is_due(&self.baton);
        if unread || events.room() == 0 || !self.is_quiet() || self.transfers.is_due() {
            return false;
        }
        events.link_down(id, why);
        self.transfers.forget();
        self.phase = Phase::Down;
        true
    }

    fn announce(&self, id: LinkId, events: &mut Events<'_>) {
        match self.peer.as_ref().and_then(Peer::pid) {
            _ if !self.accepted => events.link_up(id),
            Some(pid) => events.accepted(id, 0, &format!("process {pid}")),
            None => events.accepted(id, 0, "a process in another pid namespace"),
        }
    }

    /// Attends to a readable socket. `bell` is this port's.
    pub fn listen(&mut self, bell: BorrowedFd<'_>) {
        match self.peer.as_mut().map(|peer| peer.listen(&self.ours)) {
            Some(Ok(())) => self.share(bell),
            Some(Err(why)) => self.lose_peer(why),
            None => {}
        }
    }

    fn share(&self, bell: BorrowedFd<'_>) {
        if self.accepted && self.theirs.has_bell.load(Relaxed) == 0 {
            self.peer.iter().for_each(|peer| peer.give_bell(bell));
        }
    }

    /// Ends the link because the peer has hung up or exited.
    pub fn lose_peer(&mut self, why: Error) {
        self.peer_gone = true;
        if let Phase::Open = self.phase {
            self.end(why, true);
        }
        self.transfers.close();
    }

    /// Ends the link from this side. Frames that it has sent stay in memory that the peer holds.
    #[cold]
    pub fn close(&mut self, why: Error) {
        match &mut self.phase {
            Phase::Dialling | Phase::Open => self.end(why, false),
            Phase::Ending { wants_frames, .. } => *wants_frames = false,
            Phase::Down => return,
        }
        self.with_transfers(Transfers::close);
        self.peer.iter().for_each(Peer::hang_up);
    }

    /// Ends a forked child's copy of the link, and leaves alone all that it shares with the original.
    pub fn disown(&mut self, why: Error) {
        if !matches!(self.phase, Phase::Down) {
            self.transfers.forget();
            self.end(why, false);
        }
    }

    fn end(&mut self, why: Error, wants_frames: bool) {
        self.writer.halt();
        self.baton.set_open(false);
        self.eventful = true;
        self.phase = Phase::Ending { why, wants_frames };
    }

    /// Waits until the peer of a closed link has finished its pieces or gone, since its copies cannot be revoked.
    pub fn wait_until_quiet(&mut self) {
        while !self.is_quiet() {
            std::thread::sleep(Duration::from_micros(100));
            self.peer_gone =
                self.peer.as_mut().is_none_or(|peer| peer.listen(&self.ours).is_err() || peer.has_exited());
        }
    }

    /// Gives back memory that has hardly been used since the last call. Tells whether slots still take any.
    pub fn shrink(&mut self) -> bool {
        if !matches!(self.phase, Phase::Open) {
            return false;
        }
        if self.writer.shrink() {
            self.notify();
        }
        self.transfers.shrink()
    }
}

/// The error for a call on a link that is gone.
#[cold]
pub fn ended() -> Error {
    Code::LinkDown.because("the link has ended")
}
