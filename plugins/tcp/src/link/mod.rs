//! One TCP connection as a link, from connecting to its last event.

mod attempt;
mod burst;
mod delivery;
mod input;
mod liveness;
mod outbox;
mod send;
mod serve;
mod strangers;
mod wire;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use attempt::Attempt;
use burst::Burst;
use delivery::{Flushes, Wait};
use input::{Inbox, Input};
use laneway_local::system::failure;
use laneway_plugin_api::{Code, Error, Result, Span, Token};
pub use liveness::Keepalive;
use liveness::Pulse;
use outbox::Outbox;
use rustix::event::epoll::{self, EventData, EventFlags};
pub use serve::{Served, Turn};
use strangers::Strangers;
use wire::Greeting;
pub use wire::{MAX_BODY, MAX_FRAME, MAX_LIST, Refusal};

use crate::net::{Path, canonical};
use crate::pool::Pool;
use crate::sys::{Descriptor, Socket};

/// What a port's links have in common.
pub struct Shared {
    pub epoll: Descriptor,
    pub keepalive: Keepalive,
    /// The number of the latest poll.
    pub polls: u64,
    strangers: Strangers,
    inboxes: Pool<Inbox>,
    outboxes: Pool<Outbox>,
    /// Emptied inboxes that the latest poll's frames point into.
    #[allow(clippy::vec_box, reason = "they move between links and the pool on the fast path")]
    lent: Vec<Box<Inbox>>,
}

impl Shared {
    pub fn new(epoll: Descriptor, keepalive: Keepalive) -> Shared {
        Shared {
            epoll,
            keepalive,
            polls: 0,
            strangers: Strangers::default(),
            inboxes: Pool::new(),
            outboxes: Pool::new(),
            lent: Vec::new(),
        }
    }

    #[inline]
    pub fn begin_poll(&mut self) {
        self.polls += 1;
        while let Some(inbox) = self.lent.pop() {
            self.inboxes.give(inbox);
        }
    }

    /// Frees the buffers that have not been needed since the last call.
    pub fn trim(&mut self) {
        self.inboxes.trim();
        self.outboxes.trim();
    }
}

enum Phase {
    Connecting(Box<Attempt>),
    Open,
    /// Closed gracefully: input is thrown away until the peer's kernel has all the output.
    Closing(Wait),
    /// Broken, but frames that arrived before are still to be reported.
    Failing(Error),
    /// Quiet, and to be reported down.
    Ended(Error),
    /// Reported down.
    Gone,
}

pub struct Link {
    socket: Socket,
    peer: SocketAddr,
    /// Whether the peer made the connection.
    is_accepted: bool,
    phase: Phase,
    input: Input,
    /// This side's, until it is queued.
    greeting: Option<Greeting>,
    outbox: Option<Box<Outbox>>,
    /// How many bytes the kernel has taken.
    written: u64,
    flushes: Option<Box<Flushes>>,
    /// Reports of output took most of the last turn, and input was left. No more bulk is taken until the next.
    is_input_waiting: bool,
    burst: Burst,
    pulse: Pulse,
    /// What the epoll set watches the socket for. If nothing, it is not in the set.
    watched: EventFlags,
}

impl Link {
    /// Starts a link by the first of `paths` that works. `is_direct` if they are a port's own addresses.
    pub fn connect(paths: Vec<Path>, is_direct: bool, timeout: Duration, shared: &Shared) -> Result<Link> {
        let mut attempt = Box::new(Attempt::new(paths, timeout));
        let (socket, peer) = attempt.start_next()?;
        Ok(Link::new(socket, peer, Phase::Connecting(attempt), is_direct, shared))
    }

    /// Takes a connection that a peer made. `is_direct` if it came by the port's own address.
    pub fn accept(socket: Socket, peer: SocketAddr, is_direct: bool, shared: &Shared) -> Link {
        let mut link = Link::new(socket, peer, Phase::Open, is_direct, shared);
        link.open(shared);
        link
    }

    fn new(socket: Socket, peer: SocketAddr, phase: Phase, is_direct: bool, shared: &Shared) -> Link {
        // A listener may be behind a proxy, which would not pass keepalive probes on.
        let greeting = Some(Greeting { beat: if is_direct { shared.keepalive.beat() } else { 0 } });
        let (input, outbox, written, flushes, is_input_waiting, burst, pulse) = Default::default();
        let watched = EventFlags::empty();
        let is_accepted = matches!(phase, Phase::Open);
        Link {
            socket,
            peer,
            is_accepted,
            phase,
            input,
            greeting,
            outbox,
            written,
            flushes,
            is_input_waiting,
            burst,
            pulse,
            watched,
        }
    }

    fn open(&mut self, shared: &Shared) {
        self.phase = Phase::Open;
        if let Err(cause) = self.socket.tune(self.peer.ip()).and_then(|()| shared.keepalive.apply(&self.socket)) {
            self.fail(Code::LinkDown.while_doing(format_args!("set up the link to {}", self.peer), cause));
        }
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        let address = self.socket.local_address();
        address.map(canonical).map_err(|cause| Code::Failed.while_doing("read the link's local address", cause))
    }

    pub fn close(&mut self, graceful: bool) {
        self.write();
        match self.phase {
            Phase::Open if graceful => self.phase = Phase::Closing(Wait::new()),
            Phase::Closing(_) if graceful => {}
            Phase::Ended(_) | Phase::Gone => {}
            Phase::Failing(ref why) => self.phase = Phase::Ended(why.clone()),
            _ => self.phase = Phase::Ended(closed()),
        }
        if !graceful || self.unsent() == 0 {
            self.socket.finish();
        }
    }

    #[cold]
    fn fail(&mut self, why: Error) {
        match self.phase {
            Phase::Open => {
                // If the peer can still be told, that ends its stream, which would otherwise put off the link's end.
                self.socket.finish();
                self.phase = Phase::Failing(why);
            }
            Phase::Connecting(_) | Phase::Closing(_) => self.phase = Phase::Ended(why),
            Phase::Failing(_) | Phase::Ended(_) | Phase::Gone => {}
        }
    }

    /// Fails if the link takes no more frames, and never will.
    #[inline]
    fn check_open(&self) -> Result<()> {
        match &self.phase {
            Phase::Connecting(_) | Phase::Open => Ok(()),
            Phase::Failing(why) | Phase::Ended(why) => Err(Code::LinkDown.because(why.text().to_owned())),
            Phase::Closing(_) | Phase::Gone => Err(ended()),
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether the link needs a turn whatever its socket does.
    #[inline]
    pub fn has_news(&self) -> bool {
        matches!(self.phase, Phase::Failing(_) | Phase::Ended(_))
            || self.outbox.as_ref().is_some_and(|outbox| outbox.has_news())
    }

    /// When the link needs a turn if nothing happens before.
    #[inline]
    pub fn due(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Connecting(attempt) => Some(attempt.deadline),
            Phase::Closing(wait) => wait.due,
            Phase::Open => self.flushes.as_ref().and_then(|flushes| flushes.wait.due),
            _ => None,
        }
    }

    /// See [`Transport::place`](laneway_plugin_api::Transport::place).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn place(&mut self, into: &[Span], token: Token, shared: &mut Shared) -> Result<()> {
        if !matches!(self.phase, Phase::Failing(_)) {
            self.check_open()?;
        }
        // SAFETY: the caller vouches for the memory, and a link that has ended receives no more.
        unsafe { self.input.place(into, token, shared) }
    }

    pub fn recall(&mut self, token: Token, shared: &Shared) -> Option<u64> {
        self.input.recall(token, shared.polls).or_else(|| self.outbox.as_mut()?.recall(token).map(|()| 0))
    }

    /// Fails the link if the peer's kernel has stopped answering. Due once a [period](Keepalive::period).
    pub fn examine(&mut self, keepalive: &Keepalive) {
        let beat = self.input.greeting.map_or(0, |greeting| greeting.beat);
        if self.pulse.is_cut(&self.socket, keepalive, beat) {
            self.fail(cut(self.peer));
        }
    }

    /// Has the epoll set report, under `name`, what the link waits for; or nothing while it `is_polled` directly.
    #[inline]
    pub fn watch(&mut self, name: u64, is_polled: bool, epoll: &Descriptor) {
        let wanted = match self.phase {
            Phase::Connecting(_) => EventFlags::OUT,
            Phase::Open | Phase::Closing(_) if is_polled => EventFlags::empty(),
            Phase::Open | Phase::Closing(_) if self.unsent() > 0 => EventFlags::IN | EventFlags::OUT,
            Phase::Open | Phase::Closing(_) => EventFlags::IN,
            Phase::Failing(_) | Phase::Ended(_) | Phase::Gone => EventFlags::empty(),
        };
        if wanted != self.watched {
            self.watch_for(wanted, name, epoll);
        }
    }

    fn watch_for(&mut self, wanted: EventFlags, name: u64, epoll: &Descriptor) {
        let changed = match (self.watched.is_empty(), wanted.is_empty()) {
            (true, true) => Ok(()),
            // Closing the socket would not be enough while a process that is being spawned shares it.
            (false, true) => epoll::delete(epoll, &self.socket),
            (true, false) => epoll::add(epoll, &self.socket, EventData::new_u64(name), wanted),
            (false, false) => epoll::modify(epoll, &self.socket, EventData::new_u64(name), wanted),
        };
        match changed {
            Ok(()) => self.watched = wanted,
            Err(cause) => self.fail(failure(Code::LinkDown, format_args!("watch the link to {}", self.peer), cause)),
        }
    }
}

/// What is left of `span` after its first `bytes`.
fn after(span: Span, bytes: usize) -> Span {
    Span { address: span.address.wrapping_add(bytes), length: span.length - bytes }
}

/// The error of a call on a link that is no more.
pub fn ended() -> Error {
    Code::LinkDown.because("the link has ended")
}

fn closed() -> Error {
    Code::LinkDown.because("the link was closed on this side")
}

fn cut(peer: SocketAddr) -> Error {
    Code::LinkDown.because(format!("{peer} has stopped answering: its host is down, or the network is cut"))
}
