//! A port's links, by number.

use std::os::fd::OwnedFd;
use std::time::Duration;

use laneway_gpu::Driver;
use laneway_local::link::{Connection, Host, Protocol, Sockets};
use laneway_plugin_api::{Armed, Code, Error, Events, LinkId, Result};
use rustix::net::SocketType;
use rustix::process::{Pid, getpid};
use slab::Slab;

use crate::link::Link;
use crate::segment::Segment;

/// Its version covers the notes of grants too.
pub const PROTOCOL: Protocol = Protocol {
    name: "GPU IPC",
    version: 2,
    kind: SocketType::SEQPACKET,
    across_namespaces: "GPU IPC needs both sides in one",
    note: |listener| is_elected(listener).into(),
};

/// Whether a listener does the copying on a GPU that it shares with this process. Going by pid elects the same side on
/// every link between the two.
fn is_elected(listener: Option<Pid>) -> bool {
    listener.is_some_and(|listener| listener.as_raw_nonzero() < getpid().as_raw_nonzero())
}

enum Entry {
    Dialling(Segment),
    Connected(Box<Link>),
    /// It never connected, and is to be reported down.
    Failed(Error),
    /// It has been reported down, and keeps its number until the next poll.
    Down,
}

pub struct Links {
    driver: Driver,
    all: Slab<Entry>,
    /// The data of the last poll's frames.
    lent: Vec<Vec<u8>>,
}

impl Links {
    pub fn new(driver: Driver) -> Links {
        Links { driver, all: Slab::new(), lent: Vec::new() }
    }

    pub fn connect(&mut self, sockets: &mut Sockets, address: &[u8]) -> Result<LinkId> {
        let (id, segment) = (self.next_link()?, Segment::create()?);
        let connection = sockets.connect(address, id, vec![segment.file.clone()])?;
        self.all.insert(Entry::Dialling(segment));
        if let Some(connection) = connection {
            self.end_dial(id, Ok(connection));
        }
        Ok(id)
    }

    pub fn close(&mut self, id: LinkId, graceful: bool) {
        match self.find(id) {
            Some(link) => link.close(graceful),
            None => self.end_dial(id, Err(Code::LinkDown.because("this side has closed the link"))),
        }
    }

    /// A link that has connected, and is not down.
    pub fn find(&mut self, id: LinkId) -> Option<&mut Link> {
        if let Some(Entry::Connected(link)) = self.all.get_mut(id as usize) { Some(link) } else { None }
    }

    /// A link that takes work, or `None` if it does not yet.
    pub fn get_open(&mut self, id: LinkId) -> Result<Option<&mut Link>> {
        match self.all.get_mut(id as usize) {
            Some(Entry::Connected(link)) if link.is_open() => Ok(Some(link)),
            Some(Entry::Dialling(_)) => Ok(None),
            _ => Err(Code::LinkDown.because("the link has ended")),
        }
    }

    /// Frees what the last poll's events referred to.
    pub fn begin_poll(&mut self) {
        self.lent.clear();
        self.all.retain(|_, entry| !matches!(entry, Entry::Down));
    }

    pub fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        for (id, entry) in &mut self.all {
            let is_down = match entry {
                Entry::Connected(link) => link.poll(id as LinkId, events, &mut self.lent, thorough),
                Entry::Failed(why) if events.room() > 0 => {
                    events.link_down(id as LinkId, why);
                    true
                }
                _ => false,
            };
            if is_down {
                *entry = Entry::Down;
            }
        }
    }

    /// Prepares every link to sleep, for no longer than `longest`.
    pub fn arm(&mut self, mut longest: Option<Duration>) -> Armed {
        for (_, entry) in &mut self.all {
            let armed = match entry {
                Entry::Connected(link) => link.arm(),
                Entry::Failed(_) => Armed::Busy,
                Entry::Dialling(_) | Entry::Down => continue,
            };
            let Armed::Asleep(wait) = armed else { return Armed::Busy };
            longest = longest.into_iter().chain(wait).min();
        }
        Armed::Asleep(longest)
    }

    /// Closes every link, and waits until it is quiet.
    pub fn abandon(&mut self) {
        for entry in self.all.drain() {
            if let Entry::Connected(mut link) = entry {
                link.abandon();
            }
        }
    }
}

impl Host<1> for Links {
    type Memory = Segment;

    fn next_link(&self) -> Result<LinkId> {
        Ok(self.all.vacant_key() as LinkId)
    }

    fn join(&self, _: LinkId, [file]: [OwnedFd; 1]) -> Result<Segment> {
        Segment::join(file)
    }

    fn admit(&mut self, segment: Segment, note: u64, connection: Connection) {
        self.all.insert(Entry::Connected(Box::new(Link::new(self.driver, connection, segment, note != 0))));
    }

    fn end_dial(&mut self, id: LinkId, outcome: Result<Connection>) {
        let Some(entry) = self.all.get_mut(id as usize) else { return };
        *entry = match (std::mem::replace(entry, Entry::Down), outcome) {
            (Entry::Dialling(segment), Ok(connection)) => {
                let this_side_is_elected = !is_elected(connection.pid());
                Entry::Connected(Box::new(Link::new(self.driver, connection, segment, this_side_is_elected)))
            }
            (Entry::Dialling(_), Err(why)) => Entry::Failed(why),
            (other, _) => other,
        };
    }

    fn on_readable(&mut self, id: LinkId) {
        if let Some(link) = self.find(id) {
            link.wake();
        }
    }

    fn on_exit(&mut self, id: LinkId) {
        if let Some(link) = self.find(id) {
            link.lose_peer();
        }
    }
}
