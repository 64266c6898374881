//! The side that listens, and the connections that have yet to greet it.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Error, Level, LinkId, Result, log};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::{Address, SOCKET_FLAGS, greeting, receive, socket};
use crate::bell::Bell;
use crate::peer::{Identity, Peer};
use crate::segment::Segment;
use crate::system::{Epoll, Source, Watched, failed};

/// The most connections that wait, and the most that one poll accepts from a listener.
const MAX_GUESTS: usize = 64;
/// How long a connection may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to rest when the system is out of descriptors or memory.
const BACK_OFF: Duration = Duration::from_millis(100);

struct Guest {
    socket: Watched,
    deadline: Instant,
}

pub struct Lobby {
    listeners: Vec<Watched>,
    /// The socket file to remove.
    path: Option<PathBuf>,
    /// Oldest first.
    guests: VecDeque<Guest>,
    /// When to go on with work that was left undone.
    retry_at: Option<Instant>,
    warned: bool,
    greeting: Vec<u8>,
    epoll: Arc<Epoll>,
}

/// Whoever makes links of the lobby's connections.
pub trait Host {
    /// The number that the next link will have.
    fn next_link(&self) -> Result<LinkId>;
    fn admit(&mut self, segment: Segment, peer: Peer);
}

impl Lobby {
    pub fn open(address: &Address, directory: Option<&Path>, epoll: &Arc<Epoll>) -> Result<Lobby> {
        let mut lobby = Lobby {
            listeners: Vec::new(),
            path: directory.map(|directory| address.path_in(directory)),
            guests: VecDeque::new(),
            retry_at: None,
            warned: false,
            greeting: greeting(address.secret),
            epoll: epoll.clone(),
        };
        for path in [None].into_iter().chain(lobby.path.as_deref().map(Some)) {
            let listener = socket()?;
            net::bind(&listener, &address.socket(path)?).and_then(|()| net::listen(&listener, i32::MAX)).map_err(
                |errno| failed(&format!("listen on {}", path.unwrap_or("a socket".as_ref()).display()), errno),
            )?;
            lobby.listeners.push(epoll.watch(listener, Source::Lobby)?);
        }
        Ok(lobby)
    }

    /// When [`Lobby::serve`] is due even if no descriptor turns ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at.or(self.guests.front().map(|guest| guest.deadline))
    }

    /// Accepts connections, and hands over those that have greeted.
    pub fn serve(&mut self, host: &mut impl Host, now: Instant) {
        self.retry_at = None;
        if let Err(error) = self.receive_guests(host, now).and_then(|()| self.accept(host, now)) {
            self.retry_at = Some(now + BACK_OFF);
            if !std::mem::replace(&mut self.warned, true) {
                log(Level::WARN, &format!("peers are waiting to connect by mm: {error}"));
            }
        }
    }

    fn receive_guests(&mut self, host: &mut impl Host, now: Instant) -> Result<()> {
        let mut outcome = Ok(());
        for guest in std::mem::take(&mut self.guests) {
            outcome = outcome.and(self.receive(guest, host, now));
        }
        outcome
    }

    fn accept(&mut self, host: &mut impl Host, now: Instant) -> Result<()> {
        for index in 0..self.listeners.len() {
            for count in 1..=MAX_GUESTS {
                let socket = match net::accept_with(&self.listeners[index], SOCKET_FLAGS) {
                    Ok(socket) => socket,
                    Err(Errno::AGAIN) => break,
                    Err(Errno::CONNABORTED | Errno::INTR) => {
                        self.retry_at = Some(now);
                        break;
                    }
                    Err(errno) => return Err(failed("accept a link", errno)),
                };
                if count == MAX_GUESTS {
                    self.retry_at = Some(now);
                }
                if Identity::check_user(socket.as_fd()).is_ok() {
                    let guest = Guest { socket: self.epoll.watch(socket, Source::Lobby)?, deadline: now + PATIENCE };
                    self.receive(guest, host, now)?;
                }
                if self.guests.len() > MAX_GUESTS {
                    // Its last chance is now.
                    let Some(oldest) = self.guests.pop_front() else { break };
                    self.receive(Guest { deadline: now, ..oldest }, host, now)?;
                }
            }
        }
        Ok(())
    }

    /// Makes a link of a guest, keeps it waiting, or drops it. It fails only for lack of resources, and keeps it then.
    fn receive(&mut self, guest: Guest, host: &mut impl Host, now: Instant) -> Result<()> {
        match self.examine(&guest.socket, host) {
            Ok(Some((link, segment, identity, bell))) => {
                let _ = net::recv(&guest.socket, &mut self.greeting.clone(), RecvFlags::empty());
                guest.socket.reassign(Source::Socket(link));
                host.admit(segment, Peer::new(guest.socket, identity, Some(bell)));
            }
            Ok(None) if now < guest.deadline => self.guests.push_back(guest),
            Err(error) if error.code() == Code::Exhausted => {
                self.guests.push_back(guest);
                return Err(error);
            }
            Ok(None) | Err(_) => {}
        }
        Ok(())
    }

    /// Gathers what a link needs. The greeting is only peeked at, so that its files outlast a failure.
    fn examine(&self, socket: &Watched, host: &impl Host) -> Result<Option<(LinkId, Segment, Identity, Bell)>> {
        let stranger = || -> Error { Code::Invalid.because("the greeting is wrong") };
        let mut bytes = vec![0; self.greeting.len()];
        let message = match receive(socket.as_fd(), &mut bytes, RecvFlags::PEEK) {
            Ok(message) if message.length == bytes.len() && bytes == self.greeting => message,
            Ok(_) => return Err(stranger()),
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(failed("read a greeting", errno)),
        };
        if message.truncated && message.files.len() < 2 {
            return Err(failed("accept a link", Errno::MFILE));
        }
        let [segment, bell] = message.files.try_into().map_err(|_| stranger())?;
        let link = host.next_link()?;
        let (segment, bell) = (Segment::join(segment, link)?, Bell::open(bell)?);
        Ok(Some((link, segment, Identity::of(socket.as_fd(), &self.epoll, link)?, bell)))
    }
}

impl Drop for Lobby {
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
