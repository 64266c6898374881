//! One link's protocol: order, credit, flushes and life. It owns no provider and no clock.

use std::collections::{BTreeMap, VecDeque};

use laneway_plugin_api::{Code, Error, Head, LinkId, Result, Token};

use crate::mailbox::News;
use crate::slots::Slot;
use crate::wire::{Header, Kind, cost};

/// How far a sender may be beyond what the peer's worker has read, before its last frame.
const WINDOW: u64 = 512 << 10;
/// The most puts, gets and flushes under way.
const MOST_PENDING: usize = 128;
/// A status follows so many bytes of puts, since the answer to a probe would wait behind all that are queued.
const STATUS_EVERY: usize = 4 << 20;
/// There are so many ticks in the setting `keepalive`.
pub const TICKS: u32 = 8;
/// After so many ticks of silence a peer is probed, and after so many it is dead.
const PROBED: u8 = 3;
pub const DEAD: u8 = TICKS as u8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Open,
    /// Its worker has closed it, and it ends once the peer has all.
    Draining,
    /// It stays until it is quiet, its worker has heard, and the peer has been told.
    Ended,
}

enum Pending {
    Access(Token),
    /// It also waits until the peer has the frames up to this position.
    Flush(Token, u64),
}

#[derive(Default)]
pub struct Link {
    /// Its index in the low half, and random bits in the high one.
    pub name: u64,
    /// The peer's name for it, once that is known.
    pub remote: Option<u64>,
    /// The peer's secret, the number to send to, and the port that was asked for.
    pub peer: u64,
    pub target: u64,
    pub their_port: u64,
    /// Its port, until that has reported it down or has closed.
    pub mailbox: Option<usize>,
    pub id: LinkId,
    pub phase: Phase,
    /// Its worker has closed it, and takes no more frames.
    pub is_closed: bool,
    /// Why it ended, until that is news.
    why: Option<Error>,

    /// The positions up to which frames were taken, have reached the peer, and were read there.
    sent: u64,
    confirmed: u64,
    credited: u64,
    /// The positions up to which frames have arrived, were read, and are known to the peer as read.
    received: u64,
    consumed: u64,
    told: u64,
    /// Frames that have overtaken others, by position.
    early: BTreeMap<u64, (Head, Box<[u8]>)>,
    /// The position that a probe waits for.
    probed: Option<u64>,

    /// A frame that the provider has not taken yet.
    pub held: Option<Slot>,
    /// A bit for each kind of message that is still to be sent.
    owed: u8,
    pending: VecDeque<Pending>,
    was_busy: bool,
    /// It is on the list of those that the provider has made wait.
    pub is_stuck: bool,
    /// The ticks since the peer was last heard.
    pub silence: u8,
    /// A put or a get of either side was seen under way since the last tick.
    pub saw_access: bool,
    /// The bytes that were put since the last status that was owed for them.
    unannounced: usize,
}

impl Link {
    /// A link that this side asks for, or with the peer's name for it, accepts.
    pub fn new(name: u64, peer: u64, target: u64, remote: Option<u64>) -> Link {
        let first = if remote.is_some() { Kind::Welcome } else { Kind::Hello };
        Link { name, peer, target, remote, owed: 1 << first as u8, ..Link::default() }
    }

    fn owe(&mut self, kind: Kind) {
        self.owed |= 1 << kind as u8;
    }

    fn owes(&self, kind: Kind) -> bool {
        self.owed & 1 << kind as u8 != 0
    }

    /// The next message to send after the held frame. Only a hello can go before the peer has answered.
    pub fn due(&self) -> Option<Kind> {
        let first = Kind::ALL.get(self.owed.trailing_zeros() as usize).copied();
        first.filter(|&kind| kind == Kind::Hello || self.remote.is_some())
    }

    /// Whether there is nothing to send, and nobody waits for room.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.owed == 0 && self.held.is_none() && !self.was_busy
    }

    pub fn header(&self, kind: Kind) -> Header {
        let head = match kind {
            Kind::Hello => Head(self.their_port, self.name),
            Kind::Welcome => Head(self.name, 0),
            Kind::Status => Head(self.received, self.has_accesses().into()),
            _ => Head(self.received, 0),
        };
        Header::new(kind, self.remote.unwrap_or(self.peer), self.sent, self.consumed, head)
    }

    pub fn has_sent(&mut self, kind: Kind) {
        (self.owed, self.told) = (self.owed & !(1 << kind as u8), self.consumed);
    }

    /// Whether a frame may be sent now.
    #[inline]
    pub fn admits_frame(&mut self) -> bool {
        let admits = self.has_room();
        self.was_busy |= !admits;
        admits
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.sent - self.credited < WINDOW && self.held.is_none() && self.remote.is_some() && !self.owes(Kind::Welcome)
    }

    /// Counts a frame as sent, and gives its header.
    #[inline]
    pub fn frame(&mut self, head: Head, length: usize) -> Header {
        let header = Header::new(Kind::Frame, self.remote.unwrap_or(0), self.sent, self.consumed, head);
        (self.sent, self.told) = (self.sent + cost(length), self.consumed);
        header
    }

    /// The worker has read a frame.
    #[inline(always)]
    pub fn consume(&mut self, length: usize) {
        self.consumed += cost(length);
        if self.consumed - self.told >= WINDOW / 4 && self.phase != Phase::Ended {
            self.owe(Kind::Status);
        }
    }

    /// Whether a put, a get or a flush may be posted now. The end of one wakes the worker.
    pub fn admits_pending(&self) -> bool {
        self.pending.len() < MOST_PENDING
    }

    pub fn begin_access(&mut self, token: Token) {
        self.pending.push_back(Pending::Access(token));
    }

    /// Counts a put that was posted, and says whether a status is to follow it.
    pub fn count_put(&mut self, length: usize) -> bool {
        self.unannounced += length;
        if self.unannounced < STATUS_EVERY {
            return false;
        }
        self.unannounced = 0;
        self.owe(Kind::Status);
        true
    }

    pub fn end_access(&mut self, token: Token, result: Result<u64>, mut post: impl FnMut(News)) {
        let place = self.pending.iter().position(|it| matches!(*it, Pending::Access(other) if other == token));
        if place.and_then(|place| self.pending.remove(place)).is_some() && self.phase != Phase::Ended {
            post(News::Completion(token, result));
        }
    }

    /// Whether the provider holds memory of its worker's.
    pub fn has_accesses(&self) -> bool {
        self.pending.iter().any(|it| matches!(it, Pending::Access(_)))
    }

    /// Starts a flush, and says whether there is anything to wait for.
    pub fn flush(&mut self, token: Token) -> bool {
        let waits = self.confirm() || !self.pending.is_empty();
        self.pending.extend(waits.then_some(Pending::Flush(token, self.sent)));
        waits
    }

    /// Asks the peer whether it has all frames, and says whether that was in doubt.
    fn confirm(&mut self) -> bool {
        let is_in_doubt = self.confirmed < self.sent;
        if is_in_doubt {
            self.owe(Kind::Probe);
        }
        is_in_doubt
    }

    pub fn close(&mut self, graceful: bool) {
        self.is_closed = true;
        if !graceful {
            self.end(Code::LinkDown.because("this side closed the link"));
        } else if self.phase == Phase::Open {
            self.phase = Phase::Draining;
            self.confirm();
        }
    }

    /// Ends the link, and tells the peer unless that has never heard of it.
    pub fn end(&mut self, why: Error) {
        if self.phase != Phase::Ended {
            self.owed = if self.owes(Kind::Hello) { 0 } else { 1 << Kind::Reset as u8 };
            (self.phase, self.why, self.was_busy) = (Phase::Ended, Some(why), false);
            self.pending.retain(|it| matches!(it, Pending::Access(_)));
            self.early.clear();
        }
    }

    /// Ends the link without a word to the peer.
    pub fn drop_out(&mut self, why: Error) {
        self.end(why);
        self.owed = 0;
    }

    /// The peer is gone, so what the provider still holds will never be touched.
    pub fn abandon(&mut self, why: Error) {
        self.drop_out(why);
        self.pending.clear();
    }

    /// Whether nothing needs the link any more.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Ended && self.mailbox.is_none() && self.is_settled() && self.pending.is_empty()
    }

    /// Whether the peer has been silent for so long that trying it at every poll is no use.
    pub fn is_doubtful(&self) -> bool {
        self.silence >= PROBED
    }

    /// Some link to the same peer has seen a put or a get, behind which this one's probe or its answer may wait.
    pub fn excuse_silence(&mut self) {
        if self.phase != Phase::Ended && self.early.is_empty() && self.probed.is_none() {
            self.silence = self.silence.min(PROBED);
        }
    }

    pub fn tick(&mut self) {
        self.silence = self.silence.saturating_add(1);
        if self.silence >= DEAD {
            self.end(match self.remote {
                Some(_) => Code::LinkDown.because("the peer has not answered within libfabric.keepalive"),
                None => Code::Unreachable.because("nobody has answered at that address within libfabric.keepalive"),
            });
        }
        // One that waits for its accesses goes on probing, so that the provider finds out too.
        if self.is_doubtful() && (self.phase != Phase::Ended || self.has_accesses()) {
            self.owe(Kind::Probe);
        }
        // The peer's probe may wait behind the data of gets.
        if self.phase != Phase::Ended && self.has_accesses() {
            self.owe(Kind::Status);
        }
        if self.silence > DEAD && !self.has_accesses() {
            self.owed = 0;
        }
    }

    /// Takes a message if it is the next frame and nothing else follows from it. The worker must read it at once.
    #[inline(always)]
    pub fn receive_next(&mut self, header: &Header, length: usize) -> bool {
        let is_plain = self.phase == Phase::Open && self.early.is_empty() && self.probed.is_none();
        let is_next = is_plain && self.remote.is_some() && header.is_frame_at(self.received);
        if is_next {
            self.take_credit(header);
            (self.received, self.silence) = (self.received + cost(length), 0);
            self.consume(length);
        }
        is_next
    }

    #[inline(always)]
    fn take_credit(&mut self, header: &Header) {
        self.credited = self.sent.min(self.credited + header.credit(self.credited));
    }

    /// Takes any message of the peer's. Messages may end in any order, and whatever they say is checked.
    pub fn receive(&mut self, header: &Header, data: &[u8], mut post: impl FnMut(News)) {
        let (lead, before) = (header.lead(self.received), self.received);
        self.take_credit(header);
        match header.kind() {
            Some(Kind::Welcome) if self.remote.is_none() => {
                self.remote = Some(header.head.0);
                if self.phase != Phase::Ended {
                    post(News::Up);
                }
            }
            Some(Kind::Reset) if self.remote.is_none() => {
                self.drop_out(Code::Unreachable.because("the worker at that address has closed"));
            }
            Some(Kind::Reset) => {
                self.confirmed = self.confirmed.max(header.head.0);
                self.review(&mut post);
                self.drop_out(Code::LinkDown.because("the peer closed the link"));
            }
            _ if self.phase == Phase::Ended => return,
            Some(Kind::Frame) if lead >= 0 && self.fits(self.received + lead as u64, data.len()) => {
                self.early.insert(self.received + lead as u64, (header.head, data.into()));
            }
            Some(Kind::Probe) => self.probed = self.probed.max(Some(self.received + lead.max(0) as u64)),
            Some(Kind::Status) => {
                self.confirmed = self.confirmed.max(header.head.0);
                self.saw_access |= header.head.1 != 0;
            }
            _ => self.end(Code::Invalid.because("the peer broke the protocol of the libfabric plugin")),
        }
        while self.remote.is_some()
            && let Some((head, data)) = self.early.remove(&self.received)
        {
            self.received += cost(data.len());
            post(News::Frame(head, data));
        }
        if self.probed.take_if(|position| *position <= self.received).is_some() && self.phase != Phase::Ended {
            self.owe(Kind::Status);
        }
        // What comes after a gap is no sign of life, or a lost frame would hold the link up for ever.
        if lead <= 0 || self.received > before {
            self.silence = 0;
        }
    }

    /// Whether a frame starts within the window and overlaps no other. Only that bounds `early`.
    fn fits(&self, position: u64, length: usize) -> bool {
        let last_before_end = self.early.range(..position + cost(length)).next_back();
        position - self.consumed < WINDOW
            && last_before_end.is_none_or(|(start, (_, data))| start + cost(data.len()) <= position)
    }

    /// Reports whatever has become true.
    pub fn review(&mut self, mut post: impl FnMut(News)) {
        while let Some(&Pending::Flush(token, position)) = self.pending.front()
            && position <= self.confirmed
        {
            self.pending.pop_front();
            post(News::Completion(token, Ok(0)));
        }
        if self.was_busy && self.has_room() {
            self.was_busy = false;
            post(News::Room);
        }
        if self.phase == Phase::Draining && self.confirmed >= self.sent && self.pending.is_empty() {
            self.end(Code::LinkDown.because("this side closed the link"));
        }
        if let Some(why) = self.why.take_if(|_| self.pending.is_empty()) {
            post(News::Down(why));
        }
    }
}

#[cfg(test)]
mod tests;
