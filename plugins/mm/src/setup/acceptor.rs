//! The side that listens, and the connections that have yet to greet it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::system::failed;
use laneway_plugin_api::{Code, Error, Level, LinkId, Result, SpareDescriptor, log};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::{Address, SOCKET_FLAGS, greeting, receive, refuse, socket};
use crate::doorbell::Doorbell;
use crate::peer::{Identity, Peer};
use crate::segment::Segment;
use crate::watch::{Epoll, Source, Watched};

/// The most connections that wait, and the most that one poll accepts from a listener.
const MAX_WAITING: usize = 64;
/// How long a connection may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to rest when a connection can be neither accepted nor refused.
const BACK_OFF: Duration = Duration::from_millis(100);

struct Connection {
    socket: Watched,
    deadline: Instant,
}

pub struct Acceptor {
    listeners: Vec<Watched>,
    /// The socket file to remove.
    path: Option<PathBuf>,
    /// Oldest first.
    waiting: VecDeque<Connection>,
    /// When to go on with work that was left undone.
    retry_at: Option<Instant>,
    spare: Arc<SpareDescriptor>,
    warned: bool,
    greeting: Vec<u8>,
    epoll: Arc<Epoll>,
}

/// Whoever makes links of the acceptor's connections.
pub trait Host {
    /// The number that the next link will have.
    fn next_link(&self) -> Result<LinkId>;
    fn admit(&mut self, segment: Segment, peer: Peer);
}

impl Acceptor {
    pub fn open(
        address: &Address,
        directory: Option<&Path>,
        epoll: &Arc<Epoll>,
        spare: Arc<SpareDescriptor>,
    ) -> Result<Acceptor> {
        spare.restock();
        let mut acceptor = Acceptor {
            listeners: Vec::new(),
            path: directory.map(|directory| address.path_in(directory)),
            waiting: VecDeque::new(),
            retry_at: None,
            spare,
            warned: false,
            greeting: greeting(address.secret),
            epoll: epoll.clone(),
        };
        for path in [None].into_iter().chain(acceptor.path.as_deref().map(Some)) {
            let listener = socket()?;
            net::bind(&listener, &address.socket(path)?).and_then(|()| net::listen(&listener, i32::MAX)).map_err(
                |errno| failed(&format!("listen on {}", path.unwrap_or("a socket".as_ref()).display()), errno),
            )?;
            acceptor.listeners.push(epoll.watch(listener, Source::Acceptor)?);
        }
        Ok(acceptor)
    }

    /// When [`Acceptor::serve`] is due even if no descriptor turns ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at.or(self.waiting.front().map(|connection| connection.deadline))
    }

    /// Accepts connections, and hands over those that have greeted.
    pub fn serve(&mut self, host: &mut impl Host, now: Instant) {
        self.retry_at = None;
        self.spare.restock();
        for connection in std::mem::take(&mut self.waiting) {
            self.receive(connection, host, now);
        }
        for listener in 0..self.listeners.len() {
            let pause = match (0..MAX_WAITING).try_for_each(|_| self.accept(listener, host, now)) {
                Err(Errno::AGAIN) => continue,
                Ok(()) | Err(Errno::CONNABORTED | Errno::INTR) => Duration::ZERO,
                Err(errno) => {
                    self.warn("have to wait", &failed("accept a link", errno));
                    BACK_OFF
                }
            };
            self.retry_at = Some(now + pause);
        }
    }

    /// Takes a listener's next connection, and has it wait for its greeting or refuses it.
    fn accept(&mut self, listener: usize, host: &mut impl Host, now: Instant) -> rustix::io::Result<()> {
        let accept = || net::accept_with(&self.listeners[listener], SOCKET_FLAGS);
        match accept() {
            Ok(socket) => self.admit(socket, host, now),
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                let why = failed("accept a link", errno);
                self.spare.lend(|| accept().map(|socket| refuse(socket.as_fd(), &why))).unwrap_or(Err(errno))?;
                self.warn("are refused", &why);
            }
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    fn admit(&mut self, socket: OwnedFd, host: &mut impl Host, now: Instant) {
        if Identity::check_user(socket.as_fd()).is_err() {
            return;
        }
        match self.epoll.watch(socket, Source::Acceptor) {
            Ok(socket) => self.receive(Connection { socket, deadline: now + PATIENCE }, host, now),
            Err(why) => self.warn("are refused", &why),
        }
        if self.waiting.len() > MAX_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            // Its last chance is now.
            self.receive(Connection { deadline: now, ..oldest }, host, now);
        }
    }

    /// Makes a link of a connection, keeps it waiting, refuses it for lack of resources, or drops it.
    fn receive(&mut self, connection: Connection, host: &mut impl Host, now: Instant) {
        match self.examine(&connection.socket, host) {
            Ok(Some((link, segment, identity, doorbell))) => {
                connection.socket.reassign(Source::Socket(link));
                host.admit(segment, Peer::new(connection.socket, identity, Some(doorbell)));
            }
            Ok(None) if now < connection.deadline => self.waiting.push_back(connection),
            Err(why) if why.code() == Code::Exhausted => {
                refuse(connection.socket.as_fd(), &why);
                self.warn("are refused", &why);
            }
            Ok(None) | Err(_) => {}
        }
    }

    fn warn(&mut self, fate: &str, why: &Error) {
        if !std::mem::replace(&mut self.warned, true) {
            log(Level::WARN, &format!("new mm links {fate}: {why}"));
        }
    }

    /// Reads a greeting, if it has come, and gathers what a link needs.
    fn examine(&self, socket: &Watched, host: &impl Host) -> Result<Option<(LinkId, Segment, Identity, Doorbell)>> {
        let wrong = || -> Error { Code::Invalid.because("the greeting is wrong") };
        let mut bytes = vec![0; self.greeting.len()];
        let message = match receive(socket.as_fd(), &mut bytes) {
            Ok(message) if message.length == bytes.len() && bytes == self.greeting => message,
            Ok(_) => return Err(wrong()),
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(failed("read a greeting", errno)),
        };
        if message.truncated && message.files.len() < 2 {
            return Err(failed("accept a link", Errno::MFILE));
        }
        let [segment, doorbell] = message.files.try_into().map_err(|_| wrong())?;
        let link = host.next_link()?;
        let (segment, doorbell) = (Segment::join(segment, link)?, Doorbell::open(doorbell)?);
        Ok(Some((link, segment, Identity::of(socket.as_fd(), &self.epoll, link)?, doorbell)))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if self.epoll.is_inherited() {
            return;
        }
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
        // A forked child would keep the queued connections waiting for good.
        for listener in &self.listeners {
            let _ = net::shutdown(listener, Shutdown::Both);
            while net::accept_with(listener, SOCKET_FLAGS).is_ok() {}
        }
    }
}
