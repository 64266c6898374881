//! One link: its messages, and its life until it is quiet.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use laneway_gpu::Driver;
use laneway_local::link::Connection;
use laneway_local::link::socket::lacks_room;
use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Armed, Code, Error, Events, Head, LinkId, Posted, Result, Span, Token};
use rustix::net::{Shutdown, shutdown};
use rustix::process::getpid;

use crate::message::{Message, Outbox};
use crate::remote::{AFTERLIFE, RECHECK};
use crate::segment::Segment;
use crate::transfers::{Relation, Ticket, Transfers};

/// How often a sleeper looks for what has no descriptor: room in the socket, and the end of a closing link's copies.
const RETRY: Duration = Duration::from_millis(1);
const MESSAGES_PER_POLL: usize = 64;

pub struct Link {
    connection: Connection,
    transfers: Transfers,
    outbox: Outbox,
    /// Frames that were pending and have left, and are still to be reported.
    frames_sent: u64,
    /// The peer's count of messages when the socket was last read dry, or `None` if it must be read anyway.
    messages_seen: Option<u64>,
    is_announced: bool,
    /// This side has closed it, and reports no more frames.
    is_closed: bool,
    /// Why it goes down, once it is quiet.
    ending: Option<Error>,
    /// When the socket ended. A peer that is alive ends it only once its copies have finished.
    hung_up: Option<Instant>,
}

impl Link {
    pub fn new(driver: Driver, connection: Connection, segment: Segment, this_side_is_elected: bool) -> Link {
        let relation = if connection.pid() == Some(getpid()) {
            Relation::SameProcess
        } else {
            Relation::OtherProcess { this_side_is_elected }
        };
        let transfers = Transfers::new(driver, segment, relation);
        let (outbox, frames_sent, messages_seen, is_announced, is_closed, ending, hung_up) = Default::default();
        let mut link = Link {
            connection,
            transfers,
            outbox,
            frames_sent,
            messages_seen,
            is_announced,
            is_closed,
            ending,
            hung_up,
        };
        if link.connection.was_gone() {
            link.lose_peer();
        }
        link
    }

    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    pub fn has_room(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn send(&mut self, head: Head, data: Vec<u8>) -> Posted {
        self.outbox.push_back(Message::Frame(head, data));
        self.flush();
        if !self.has_room() {
            return Posted::Pending;
        }
        self.frames_sent -= 1;
        Posted::Done
    }

    pub fn offer(&mut self, from: &[Span], token: Token) -> Result<Option<Ticket>> {
        let ticket = self.transfers.offer(from, token, &mut self.outbox);
        self.flush();
        ticket
    }

    pub fn fetch(&mut self, ticket: Ticket, into: &[Span], token: Token) -> Result<()> {
        let fetched = self.transfers.fetch(ticket, into, token, &mut self.outbox);
        self.flush();
        fetched
    }

    pub fn recall(&mut self, token: Token) {
        self.transfers.recall(token);
    }

    pub fn close(&mut self, graceful: bool) {
        self.is_closed = true;
        self.outbox.retain(|message| graceful && matches!(message, Message::Frame(..)));
        self.end(Code::LinkDown.because("this side has closed the link"));
    }

    fn end(&mut self, why: Error) {
        self.ending.get_or_insert(why);
        self.transfers.close();
    }

    /// Sends what the socket has room for. What a socket that has ended refuses is dropped: reading finds that end.
    fn flush(&mut self) {
        while let Some(message) = self.outbox.front() {
            match message.send(&self.connection) {
                Err(errno) if lacks_room(errno) => return,
                _ => self.frames_sent += u64::from(matches!(message, Message::Frame(..))),
            }
            self.outbox.pop_front();
            self.transfers.segment.ours().messages.fetch_add(1, Release);
        }
    }

    /// Its socket is readable.
    pub fn wake(&mut self) {
        self.messages_seen = None;
    }

    /// The peer has exited. The socket then ends after what it holds, whoever has inherited the other end.
    pub fn lose_peer(&mut self) {
        let _ = shutdown(&self.connection, Shutdown::Read);
        self.wake();
    }

    /// The count of the peer's messages, if there may be some to read.
    fn unread(&self) -> Option<u64> {
        let count = self.transfers.segment.theirs().messages.load(Acquire);
        (self.hung_up.is_none() && self.messages_seen != Some(count)).then_some(count)
    }

    fn read(&mut self, id: LinkId, events: &mut Events<'_>, lent: &mut Vec<Vec<u8>>) {
        let Some(count) = self.unread() else { return };
        for _ in 0..events.room().min(MESSAGES_PER_POLL) {
            match Message::receive(&self.connection) {
                Ok(None) => return self.messages_seen = Some(count),
                Ok(Some(Message::Frame(head, data))) if !self.is_closed => {
                    // SAFETY: the port keeps the data until its next poll.
                    unsafe { events.frame(id, head, Bytes::new(&data), 0) };
                    lent.push(data);
                }
                Ok(Some(Message::Share(identity, handle))) => {
                    self.transfers.imports.add(identity, handle).unwrap_or_else(|why| self.end(why));
                }
                Ok(Some(Message::Withdraw { id })) => self.transfers.imports.remove(id),
                Ok(Some(_)) => {}
                Err(why) => {
                    if why.code() == Code::LinkDown {
                        self.hung_up = Some(Instant::now());
                        self.outbox.clear();
                    }
                    return self.end(why);
                }
            }
        }
    }

    /// Says whether it has reported the link down. Frames' data goes into `lent`.
    pub fn poll(&mut self, id: LinkId, events: &mut Events<'_>, lent: &mut Vec<Vec<u8>>, thorough: bool) -> bool {
        if !self.is_announced && self.is_open() && events.room() > 0 {
            self.is_announced = true;
            if self.transfers.segment.has_connected {
                events.link_up(id);
            } else {
                events.accepted(id, 0, "this host");
            }
        }
        self.read(id, events, lent);
        if !self.transfers.is_idle() {
            self.transfers.advance(events, thorough);
        }
        if thorough && self.is_open() {
            self.transfers.exports.recheck(&mut self.outbox);
        }
        self.flush();
        if self.frames_sent > 0 && events.room() > 0 {
            events.sent(id, std::mem::take(&mut self.frames_sent));
        }
        let why = self.ending.as_ref().filter(|_| self.has_room() && self.is_quiet() && events.room() > 0);
        why.inspect(|why| events.link_down(id, why)).is_some()
    }

    /// Whether no GPU touches the memory of a link that is ending.
    fn is_quiet(&self) -> bool {
        let peer_is_gone =
            || self.connection.has_exited() || self.hung_up.is_some_and(|when| when.elapsed() >= AFTERLIFE);
        !self.transfers.has_batch() && (self.transfers.is_idle() || (self.transfers.is_copying() && peer_is_gone()))
    }

    /// Closes the link with no port to report to, and waits until it is quiet.
    pub fn abandon(&mut self) {
        self.close(false);
        while self.transfers.has_batch() || (self.transfers.is_copying() && !self.is_quiet()) {
            self.transfers.end_batch(true);
            if Message::receive(&self.connection).is_err_and(|why| why.code() == Code::LinkDown) {
                self.hung_up.get_or_insert_with(Instant::now);
            }
            std::thread::sleep(RETRY);
        }
    }

    pub fn arm(&mut self) -> Armed {
        self.flush();
        let has_news = self.frames_sent > 0 || self.unread().is_some() || (!self.is_announced && self.is_open());
        let Armed::Asleep(nap) = self.transfers.arm() else { return Armed::Busy };
        let retry = (!self.has_room() || !self.is_open()).then_some(RETRY);
        let recheck = (!self.transfers.exports.is_empty()).then_some(RECHECK);
        if has_news { Armed::Busy } else { Armed::Asleep([nap, retry, recheck].into_iter().flatten().min()) }
    }
}
