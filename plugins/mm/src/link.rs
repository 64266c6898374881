//! One link: its rings, its transfers, and the steps of its life.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use laneway_plugin_api::{Code, Error, Events, Head, LinkId, Result};

use crate::memory::Shared;
use crate::offer::{Copying, Transfers};
use crate::peer::{Peer, gone};
use crate::ring::{Activity, Corrupt, Reader, ReplyLine, Writer};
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
    id: LinkId,
    pub writer: Writer,
    reader: Reader,
    reply: ReplyLine,
    /// A poll has more than frames to consider.
    eventful: bool,
    /// The port polls it directly.
    pub watched: bool,
    pub activity: Activity,
    /// It is in the port's list of links that wait for room.
    pub listed: bool,
    /// The peer has hung up or exited, so it copies nothing any more.
    peer_gone: bool,
    accepted: bool,
    is_reported: bool,
    phase: Phase,
    peer: Option<Peer>,
    ours: Shared<Notices>,
    theirs: Shared<Notices>,
    transfers: Box<Transfers>,
}

impl Link {
    pub fn new(id: LinkId, segment: &Segment, accepted: bool) -> Link {
        let ours = segment.ours.notices();
        ours.has_doorbell.store(accepted.into(), Relaxed);
        Link {
            id,
            writer: Writer::new(segment),
            reader: Reader::new(segment),
            reply: ReplyLine::new(segment, accepted),
            eventful: true,
            watched: false,
            activity: Activity::ARRIVAL,
            listed: false,
            peer_gone: false,
            accepted,
            is_reported: false,
            phase: Phase::Dialling,
            peer: None,
            ours,
            theirs: segment.theirs.notices(),
            transfers: Box::new(Transfers::new(segment)),
        }
    }

    /// Opens the link. `doorbell` is this port's.
    pub fn connect(&mut self, peer: Peer, doorbell: BorrowedFd<'_>) {
        let was_gone = peer.connection.was_gone();
        (self.peer, self.phase) = (Some(peer), Phase::Open);
        self.reply.set_open(true);
        self.share(doorbell);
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

    /// Sends a frame of one line, if nothing else needs doing.
    #[inline(always)]
    pub fn send_line(&mut self, head: Head, data: &[u8]) -> bool {
        if self.reply.send(head, data) {
            return true;
        }
        let is_sent = self.writer.send_line(head, data);
        if is_sent {
            self.reply.count_sent();
            if self.activity.count_sent() {
                self.writer.prefetch();
            }
        }
        is_sent
    }

    /// Follows any other frame that was put in the ring.
    #[inline(always)]
    pub fn after_frame(&mut self, length: usize) {
        self.reply.count_sent();
        self.notify();
        if self.activity.count_sent() {
            self.writer.prefetch_frame(length);
        } else {
            self.writer.find_room_ahead(length);
        }
    }

    /// Follows a frame that found no room, and says whether the port has yet to list the link.
    pub fn start_waiting(&mut self) -> bool {
        // The room may come only once the peer has read a marker.
        self.notify();
        !std::mem::replace(&mut self.listed, true)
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
    extern "C" fn ring(&self) {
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
        if self.transfers.publish() {
            self.notify();
        }
        result
    }

    /// Reports frames, and says whether that has left nothing to read. An [eventful](Link::is_eventful) link needs a poll too.
    #[inline(always)]
    pub fn read(&mut self, events: &mut Events<'_>) -> bool {
        self.reader.read(&mut self.reply, &self.id, events, &mut self.activity)
    }

    pub fn is_eventful(&self) -> bool {
        self.eventful
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.reader.is_due(&self.reply)
    }

    /// Whether [`Link::poll`] has something to do.
    pub fn is_due(&self) -> bool {
        match self.phase {
            Phase::Dialling | Phase::Down => false,
            Phase::Open => !self.is_reported || self.has_frames() || self.transfers.is_due(),
            Phase::Ending { .. } => self.transfers.is_due() || self.is_quiet(),
        }
    }

    fn is_quiet(&self) -> bool {
        self.peer_gone || !self.transfers.is_peer_copying()
    }

    /// Reports what has happened, given room for an event. Tells whether that included the link's end.
    #[inline(never)]
    pub fn poll(&mut self, copying: &mut Copying, events: &mut Events<'_>) -> bool {
        let wants_frames = match self.phase {
            Phase::Dialling | Phase::Down => return false,
            Phase::Open => true,
            Phase::Ending { wants_frames, .. } => wants_frames,
        };
        if (wants_frames || self.accepted) && !std::mem::replace(&mut self.is_reported, true) {
            self.report_up(events);
        }
        if let (Some(peer), true) = (&self.peer, self.transfers.is_due()) {
            self.activity.is_idle = false;
            self.transfers.advance(peer, copying, events);
            self.with_transfers(|_| ());
        }
        if wants_frames && self.has_frames() {
            match self.reader.clear_way(&self.reply) {
                Ok(writer_sleeps) => {
                    self.peer.iter().filter(|_| writer_sleeps).for_each(Peer::wake);
                    self.read(events);
                }
                Err(Corrupt) => self.close(Code::Invalid.because("the peer has corrupted the link's shared memory")),
            }
        }
        let Phase::Ending { why, wants_frames } = &self.phase else {
            self.eventful = !self.transfers.is_empty();
            return false;
        };
        let unread = *wants_frames && self.has_frames();
        if unread || events.room() == 0 || !self.is_quiet() || self.transfers.is_due() {
            return false;
        }
        events.link_down(self.id, why);
        self.transfers.forget();
        self.phase = Phase::Down;
        true
    }

    fn report_up(&self, events: &mut Events<'_>) {
        let id = self.id;
        match self.peer.as_ref().and_then(Peer::pid) {
            _ if !self.accepted => events.link_up(id),
            Some(pid) => events.accepted(id, 0, &format!("process {pid}")),
            None => events.accepted(id, 0, "a process in another pid namespace"),
        }
    }

    /// Attends to a readable socket. `doorbell` is this port's.
    pub fn listen(&mut self, doorbell: BorrowedFd<'_>) {
        match self.peer.as_mut().map(|peer| peer.listen(&self.ours)) {
            Some(Ok(())) => self.share(doorbell),
            Some(Err(why)) => self.lose_peer(why),
            None => {}
        }
    }

    fn share(&self, doorbell: BorrowedFd<'_>) {
        if self.accepted && self.theirs.has_doorbell.load(Relaxed) == 0 {
            self.peer.iter().for_each(|peer| peer.give_doorbell(doorbell));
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
        self.reply.set_open(false);
        self.eventful = true;
        self.phase = Phase::Ending { why, wants_frames };
    }

    /// Waits until the peer of a closed link has finished its pieces or gone, since its copies cannot be revoked.
    pub fn wait_until_quiet(&mut self) {
        while !self.is_quiet() {
            std::thread::sleep(Duration::from_micros(100));
            self.peer_gone =
                self.peer.as_mut().is_none_or(|peer| peer.listen(&self.ours).is_err() || peer.connection.has_exited());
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
