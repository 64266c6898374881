//! How links between the processes of a host come about, and how their ends are noticed.
//!
//! The side that connects makes the link's memory, and sends its files with a greeting. The link is then up for that side,
//! and the listener's queue keeps the files alive. A listener that lacks the means to make a link answers with a refusal,
//! and hangs up.

mod acceptor;
mod address;
mod connection;
mod dial;
pub mod socket;
mod watch;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use laneway_plugin_api::{Code, Error, LinkId, Result, SpareDescriptor};
use rustix::net::SocketType;
use rustix::process::Pid;

use self::acceptor::Acceptor;
pub use self::address::{Address, MAX_DIRECTORY};
pub use self::connection::{Connection, check_user};
use self::dial::Dial;
use self::watch::{Epoll, Source};

/// What differs between transports.
pub struct Protocol {
    /// Its name in errors.
    pub name: &'static str,
    /// Covers its address, and all that its links carry or share.
    pub version: u8,
    /// The type of its sockets.
    pub kind: SocketType,
    /// What to tell a user whose peer is in another network namespace.
    pub across_namespaces: &'static str,
    /// A word for the greeting, given the listener's [pid](Connection::pid).
    pub note: fn(Option<Pid>) -> u64,
}

/// A port's links, each of which starts from `FILES` files.
pub trait Host<const FILES: usize> {
    /// What it makes of those.
    type Memory;

    /// The number that the next link will have.
    fn next_link(&self) -> Result<LinkId>;

    /// Opens the files of a greeting. The peer is told of an error that is [exhausted](Code::Exhausted).
    fn join(&self, link: LinkId, files: [OwnedFd; FILES]) -> Result<Self::Memory>;

    /// Makes the next link, for a peer that has connected with this [note](Protocol::note).
    fn admit(&mut self, memory: Self::Memory, note: u64, connection: Connection);

    /// Takes the outcome that [`Sockets::connect`] did not have yet.
    fn end_dial(&mut self, link: LinkId, outcome: Result<Connection>);

    /// A link's socket is readable.
    fn on_readable(&mut self, link: LinkId);

    /// A link's peer has exited.
    fn on_exit(&mut self, link: LinkId);
}

/// A port's listeners, its links that are not up yet, and the descriptor to sleep on.
pub struct Sockets {
    address: Address,
    address_bytes: Vec<u8>,
    directory: Option<PathBuf>,
    acceptor: Acceptor,
    dials: Vec<Dial>,
    epoll: Arc<Epoll>,
}

impl Sockets {
    /// Listens under an abstract name, and also in `directory` if there is one.
    pub fn open(
        protocol: &'static Protocol,
        directory: Option<PathBuf>,
        spare: Arc<SpareDescriptor>,
    ) -> Result<Sockets> {
        let (epoll, address) = (Epoll::new()?, Address::new(protocol)?);
        let acceptor = Acceptor::open(address, directory.as_deref(), &epoll, spare)?;
        Ok(Sockets { address, address_bytes: address.to_bytes(), directory, acceptor, dials: Vec::new(), epoll })
    }

    /// What peers connect to.
    pub fn address(&self) -> &[u8] {
        &self.address_bytes
    }

    /// Fails if a peer is certain to be out of reach.
    pub fn reaches(&self, address: &[u8]) -> Result<()> {
        self.way_to(address).map(drop)
    }

    fn way_to(&self, address: &[u8]) -> Result<(Address, Option<PathBuf>)> {
        let peer = Address::parse(self.address.protocol, address)?;
        Ok((peer, self.address.way_to(&peer, self.directory.as_deref())?))
    }

    /// Connects and greets. If the kernel has no room for that yet, it answers `None`, and [`Host::end_dial`] follows.
    pub fn connect(&mut self, address: &[u8], link: LinkId, files: Vec<Arc<OwnedFd>>) -> Result<Option<Connection>> {
        let (peer, path) = self.way_to(address)?;
        let mut dial = Dial::new(link, peer, path, files);
        let connection = dial.attempt(&self.epoll)?;
        if connection.is_none() {
            self.dials.push(dial);
        }
        Ok(connection)
    }

    /// Gives up connecting a link.
    pub fn cancel(&mut self, link: LinkId) {
        self.dials.retain(|dial| dial.link != link);
    }

    /// Tells `host` of new links, and of those whose descriptors are ready.
    pub fn poll<const FILES: usize>(&mut self, host: &mut impl Host<FILES>, now: Instant) {
        let mut has_connections = self.acceptor.deadline().is_some_and(|deadline| deadline <= now);
        for source in self.epoll.ready() {
            match source {
                Source::Acceptor => has_connections = true,
                Source::Socket(link) => host.on_readable(link),
                Source::Process(link) => host.on_exit(link),
            }
        }
        if has_connections {
            self.acceptor.serve(host, now);
        }
        self.dials.retain_mut(|dial| {
            if dial.retry_at > now {
                return true;
            }
            let Some(outcome) = dial.attempt(&self.epoll).transpose() else { return true };
            host.end_dial(dial.link, outcome);
            false
        });
    }

    /// When [`Sockets::poll`] is due even if no descriptor turns ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.dials.iter().map(|dial| dial.retry_at).chain(self.acceptor.deadline()).min()
    }

    /// Whether this is a forked child, which shares the sockets with their owner and must leave them be.
    pub fn is_inherited(&self) -> bool {
        self.epoll.is_inherited()
    }
}

impl AsFd for Sockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Leads a refusal, and is followed by its reason. Nothing that a transport sends may start with it.
const REFUSAL: u8 = 1;
/// The most of a refusal that is read.
pub const LONGEST_REFUSAL: usize = 256;

/// Tells the side that connects why it gets no link. It fails only if that side has gone.
fn refuse(socket: impl AsFd, why: &Error) {
    let _ = socket::send(socket, &[&[REFUSAL], why.text().as_bytes()].concat(), &[]);
}

/// The error that bytes from a socket stand for, if they are a refusal.
pub fn refusal(bytes: &[u8]) -> Option<Error> {
    let reason = bytes.strip_prefix(&[REFUSAL])?.escape_ascii();
    Some(Code::Exhausted.because(format!("the peer has refused the link, for a shortage on its side: {reason}")))
}
