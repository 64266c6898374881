//! One end of a link: its handshake, what it owes the peer, and what it has to tell its user.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Error, Head, Posted, Result, Token};

use super::inbox::Inbox;
use super::outbox::{Due, Outbox};
use super::retries::{Retries, Verdict};
use super::wire::{Contact, HEADER, Header, Kind};
use super::{DataPath, Event, WINDOW};

/// How long a report waits for a segment to ride on, and how many arrivals or reads end the wait.
const REPORT_DELAY: Duration = Duration::from_micros(500);
const REPORT_EVERY: u64 = WINDOW / 4;
const MAX_FLUSHES: usize = 64;
const LEAST_MTU: usize = 256;

const NO_ANSWER: &str = "the peer does not answer; it has died or is stopped, or the way to it is cut";
const NEVER_ANSWERED: &str = "the peer does not answer; it has gone or is stopped, or no way leads to it";

enum State<R> {
    /// This end is to ask for the link once it has a route to this address. Its own port is down.
    Routing {
        secret: u64,
        address: Box<[u8]>,
    },
    /// This end asks for the link, with the secret of the peer's port.
    Connecting {
        secret: u64,
        route: R,
    },
    /// This end has accepted, and awaits proof that the request was not a stale one.
    Accepting,
    Open,
    /// It ends once the peer has all that was taken.
    Closing,
    Ended(Error),
}

pub(super) struct Link<R> {
    pub key: u64,
    /// The peer's key and the way to it, once the peer was heard.
    peer: Option<(u64, R)>,
    state: State<R>,
    /// How the link came up, until its user is told.
    opening: Option<Event>,
    /// Its user knows of it, or is about to.
    is_known: bool,
    outbox: Outbox,
    inbox: Inbox,
    retries: Retries,
    /// Each with the count of segments that it waits for.
    flushes: VecDeque<(u64, Token)>,
    /// The length of the frame that was last refused, until its user is told of room.
    refused: Option<usize>,
    /// A datagram must go now, even with no segment; and it must ask for a report.
    owes_datagram: bool,
    asks: bool,
    report_at: Option<Instant>,
    /// The inbox's counts at the last report.
    reported: (u64, u64),
    /// The peer still has to be told that this end has gone.
    owes_reset: bool,
}

/// Which end of a link this is. A route comes with the longest datagram that it takes.
pub(super) enum Role<'a, R> {
    Connects { to: &'a Contact<'a>, route: Option<(R, usize)> },
    Accepts { peer_key: u64, route: (R, usize) },
}

impl<R: Clone> Link<R> {
    pub fn new(key: u64, role: Role<R>, keepalive: Duration, now: Instant) -> Link<R> {
        let (state, peer, mtu) = match role {
            Role::Connects { to, route: Some((route, mtu)) } => {
                (State::Connecting { secret: to.secret, route }, None, mtu)
            }
            Role::Connects { to, route: None } => {
                (State::Routing { secret: to.secret, address: to.path.into() }, None, LEAST_MTU)
            }
            Role::Accepts { peer_key, route: (route, mtu) } => (State::Accepting, Some((peer_key, route)), mtu),
        };
        Link {
            key,
            is_known: peer.is_none(),
            peer,
            state,
            opening: None,
            outbox: Outbox::new(mtu - HEADER),
            inbox: Inbox::default(),
            retries: Retries::new(keepalive, now),
            flushes: VecDeque::new(),
            refused: None,
            owes_datagram: true,
            asks: false,
            report_at: None,
            reported: (0, 0),
            owes_reset: false,
        }
    }

    pub fn peer_key(&self) -> Option<u64> {
        self.peer.as_ref().map(|&(key, _)| key)
    }

    /// Searches for the route if it still lacks one. False means that the search failed, which may have taken long.
    pub fn find_route(&mut self, path: &mut impl DataPath<Route = R>) -> bool {
        let State::Routing { secret, address } = &self.state else { return true };
        match path.route(address) {
            Ok(None) => {}
            Ok(Some((route, mtu))) => {
                (self.state, self.outbox) = (State::Connecting { secret: *secret, route }, Outbox::new(mtu - HEADER));
            }
            Err(why) => self.end(why),
        }
        !self.has_ended()
    }

    /// Whether it has ended without ever coming to its user's notice.
    pub fn is_stillborn(&self) -> bool {
        !self.is_known && self.has_ended()
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    fn is_waiting(&self) -> bool {
        matches!(self.state, State::Routing { .. } | State::Connecting { .. } | State::Accepting)
            || !self.outbox.is_empty()
            || self.refused.is_some()
    }

    /// Fails once it takes no more frames, and otherwise says whether it takes them yet.
    fn is_open(&self) -> Result<bool> {
        match &self.state {
            State::Ended(why) => Err(Code::LinkDown.because(why.text().to_owned())),
            State::Closing => Err(Code::LinkDown.because("the link is closing")),
            state => Ok(matches!(state, State::Open)),
        }
    }

    /// Whether a frame with that much data would be taken. If not, [`Event::Room`] follows when it would.
    pub fn admits(&mut self, length: usize, now: Instant) -> Result<bool> {
        let (is_open, has_room) = (self.is_open()?, self.outbox.has_room(length));
        if !self.is_waiting() {
            self.retries.restart(now);
        }
        if !has_room {
            self.refused = Some(length);
        }
        Ok(is_open && has_room)
    }

    pub fn send(&mut self, head: Head, data: &[u8], now: Instant) -> Result<Posted> {
        if !self.admits(data.len(), now)? {
            return Ok(Posted::Busy);
        }
        self.outbox.push(head, data);
        Ok(Posted::Done)
    }

    pub fn flush(&mut self, token: Token) -> Result<Posted> {
        self.is_open()?;
        if self.outbox.is_empty() {
            return Ok(Posted::Done);
        } else if self.flushes.len() == MAX_FLUSHES {
            return Ok(Posted::Busy);
        }
        self.flushes.push_back((self.outbox.taken(), token));
        self.ask();
        Ok(Posted::Pending)
    }

    fn ask(&mut self) {
        (self.owes_datagram, self.asks) = (true, true);
    }

    pub fn close(&mut self, graceful: bool) {
        (self.opening, self.refused) = (None, None);
        self.discard_frames();
        if graceful && !self.outbox.is_empty() && !self.has_ended() {
            self.state = State::Closing;
            self.ask();
        } else {
            self.end(closed());
        }
    }

    fn discard_frames(&mut self) {
        while self.inbox.read().is_some() {}
    }

    pub fn end(&mut self, why: Error) {
        if !self.has_ended() {
            self.owes_reset = self.is_known;
            (self.state, self.refused) = (State::Ended(why), None);
        }
    }

    /// The header that tells the peer of this end's ending, once, and its route.
    pub fn take_reset(&mut self) -> Option<(Header, R)> {
        let (to, route) = self.peer.as_ref().filter(|_| std::mem::take(&mut self.owes_reset))?.clone();
        Some((Header { to, kind: Kind::Reset, asks: false, number: 0, report: self.inbox.report() }, route))
    }

    /// Takes a datagram that bears this end's key.
    pub fn receive(&mut self, header: Header, body: &[u8], now: Instant) {
        match (&self.state, header.kind) {
            (State::Ended(_), _) | (_, Kind::Connect) | (State::Accepting, Kind::Accept) => return,
            (State::Connecting { route, .. }, Kind::Accept) => {
                self.peer = Some((header.number, route.clone()));
                (self.state, self.opening) = (State::Open, Some(Event::Up));
            }
            (State::Routing { .. } | State::Connecting { .. }, _) => return,
            (State::Accepting, _) => {
                (self.state, self.opening, self.is_known) = (State::Open, Some(Event::Accepted), true);
            }
            _ => {}
        }
        self.retries.hear(now);
        if self.outbox.acknowledge(header.report) {
            self.retries.restart(now);
        }
        self.owes_datagram |= header.asks;
        match header.kind {
            Kind::Part | Kind::Last => match self.inbox.accept(header.number, body, header.kind == Kind::Last) {
                Ok(true) => self.owe_report(now),
                Ok(false) => self.owes_datagram = true,
                Err(why) => self.end(why),
            },
            Kind::Reset => {
                self.end(Code::LinkDown.because("the peer closed the link"));
                self.owes_reset = false;
            }
            _ => {}
        }
        if matches!(self.state, State::Closing) {
            self.discard_frames();
            if self.outbox.is_empty() {
                self.end(closed());
            }
        }
    }

    fn owe_report(&mut self, now: Instant) {
        let (arrived, read) = self.inbox.counts();
        self.owes_datagram |= (arrived - self.reported.0).max(read - self.reported.1) >= REPORT_EVERY;
        self.report_at.get_or_insert(now + REPORT_DELAY);
    }

    /// When [`Link::keep_time`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let retry = self.retries.deadline(self.is_waiting());
        (!self.has_ended()).then(|| self.report_at.map_or(retry, |report| report.min(retry)))
    }

    pub fn keep_time(&mut self, now: Instant) {
        self.owes_datagram |= self.report_at.take_if(|due| *due <= now).is_some();
        match self.retries.check(self.is_waiting(), now) {
            Verdict::Wait => {}
            Verdict::Ask => {
                self.outbox.time_out();
                self.ask();
            }
            Verdict::Dead if self.peer.is_none() => self.end(Code::Unreachable.because(NEVER_ANSWERED)),
            Verdict::Dead => self.end(Code::LinkDown.because(NO_ANSWER)),
        }
    }

    /// Sends what is due. False means that the data path had no room for all of it.
    pub fn transmit(&mut self, path: &mut impl DataPath<Route = R>) -> bool {
        let (to, route, kind) = match (&self.state, &self.peer) {
            (State::Connecting { secret, route }, _) => (*secret, route, Kind::Connect),
            (State::Accepting, Some((key, route))) => (*key, route, Kind::Accept),
            (State::Open | State::Closing, Some((key, route))) => (*key, route, Kind::Ack),
            _ => return true,
        };
        let header = Header { to, kind, asks: self.asks || kind != Kind::Ack, number: 0, report: self.inbox.report() };
        let mut has_sent = false;
        let mut had_room = self.outbox.transmit(|Due { number, bytes, is_last, is_urgent }| {
            let (kind, asks) = (if is_last { Kind::Last } else { Kind::Part }, header.asks || is_urgent);
            let is_sent = path.send(route, &Header { kind, asks, number, ..header }.to_bytes(), bytes);
            has_sent |= is_sent;
            is_sent
        });
        if self.owes_datagram && !has_sent {
            let body = if kind == Kind::Connect { path.address().to_vec() } else { Vec::new() };
            has_sent = path.send(route, &Header { number: self.key, ..header }.to_bytes(), &body);
            had_room &= has_sent;
        }
        if has_sent {
            (self.owes_datagram, self.asks, self.report_at, self.reported) = (false, false, None, self.inbox.counts());
        }
        had_room
    }

    fn has_flushed(&self) -> bool {
        self.flushes.front().is_some_and(|&(count, _)| count <= self.outbox.acknowledged())
    }

    fn has_regained_room(&self) -> bool {
        self.refused.is_some_and(|length| self.outbox.has_room(length))
    }

    pub fn has_event(&self) -> bool {
        self.inbox.has_frame()
            || self.opening.is_some()
            || self.has_flushed()
            || self.has_regained_room()
            || self.has_ended()
    }

    pub fn next_event(&mut self, now: Instant) -> Option<Event> {
        if let Some(opening) = self.opening.take() {
            Some(opening)
        } else if self.has_flushed() {
            self.flushes.pop_front().map(|(_, token)| Event::Flushed(token))
        } else if self.has_regained_room() {
            self.refused = None;
            Some(Event::Room)
        } else if let Some(frame) = self.inbox.read() {
            self.owe_report(now);
            Some(Event::Frame(frame))
        } else if let State::Ended(why) = &self.state {
            Some(Event::Down(why.clone()))
        } else {
            None
        }
    }
}

fn closed() -> Error {
    Code::LinkDown.because("the link was closed")
}
