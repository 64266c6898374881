//! The side that listens, and the connections that have yet to greet it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Error, Level, Result, SpareDescriptor, log};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::connection::Process;
use super::watch::{Epoll, Source, Watched};
use super::{Address, Connection, Host, check_user, refuse, socket};
use crate::system::{decode, failed};

/// The most connections that wait, and the most that one poll accepts from a listener.
const MAX_WAITING: usize = 64;
/// How long a connection may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to rest when a connection can be neither accepted nor refused.
const BACK_OFF: Duration = Duration::from_millis(100);

struct Waiting {
    socket: Watched,
    deadline: Instant,
}

pub struct Acceptor {
    listeners: Vec<Watched>,
    /// The socket file to remove.
    path: Option<PathBuf>,
    /// Oldest first.
    waiting: VecDeque<Waiting>,
    /// When to go on with work that was left undone.
    retry_at: Option<Instant>,
    spare: Arc<SpareDescriptor>,
    warned: bool,
    address: Address,
    epoll: Arc<Epoll>,
}

impl Acceptor {
    pub fn open(
        address: Address,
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
            address,
            epoll: epoll.clone(),
        };
        for path in [None].into_iter().chain(acceptor.path.as_deref().map(Some)) {
            acceptor.listeners.push(epoll.watch(address.listen(path)?, Source::Acceptor)?);
        }
        Ok(acceptor)
    }

    /// When [`Acceptor::serve`] is due even if no descriptor turns ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at.or(self.waiting.front().map(|connection| connection.deadline))
    }

    /// Accepts connections, and hands over those that have greeted.
    pub fn serve<const FILES: usize>(&mut self, host: &mut impl Host<FILES>, now: Instant) {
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
    fn accept<const FILES: usize>(
        &mut self,
        listener: usize,
        host: &mut impl Host<FILES>,
        now: Instant,
    ) -> rustix::io::Result<()> {
        let accept = || socket::accept(&self.listeners[listener]);
        match accept() {
            Ok(socket) => self.admit(socket, host, now),
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                let why = failed("accept a link", errno);
                self.spare.lend(|| accept().map(|socket| refuse(socket, &why))).unwrap_or(Err(errno))?;
                self.warn("are refused", &why);
            }
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    fn admit<const FILES: usize>(&mut self, socket: OwnedFd, host: &mut impl Host<FILES>, now: Instant) {
        if check_user(socket.as_fd()).is_err() {
            return;
        }
        match self.epoll.watch(socket, Source::Acceptor) {
            Ok(socket) => self.receive(Waiting { socket, deadline: now + PATIENCE }, host, now),
            Err(why) => self.warn("are refused", &why),
        }
        if self.waiting.len() > MAX_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            // Its last chance is now.
            self.receive(Waiting { deadline: now, ..oldest }, host, now);
        }
    }

    /// Makes a link of a connection, keeps it waiting, refuses it for lack of resources, or drops it.
    fn receive<const FILES: usize>(&mut self, waiting: Waiting, host: &mut impl Host<FILES>, now: Instant) {
        let (note, files) = match self.read_greeting(&waiting.socket) {
            Ok(Some(greeting)) => greeting,
            Ok(None) if now < waiting.deadline => return self.waiting.push_back(waiting),
            Ok(None) => return,
            Err(why) => return self.turn_away(&waiting.socket, &why),
        };
        let socket = waiting.socket;
        let prepare = |link| Ok((link, host.join(link, files)?, Process::of(socket.as_fd(), &self.epoll, link)?));
        match host.next_link().and_then(prepare) {
            Ok((link, memory, process)) => {
                socket.reassign(Source::Socket(link));
                host.admit(memory, note, Connection { socket, process });
            }
            Err(why) => self.turn_away(&socket, &why),
        }
    }

    /// A peer is told of a shortage, and of nothing else.
    fn turn_away(&mut self, socket: &Watched, why: &Error) {
        if why.code() == Code::Exhausted {
            refuse(socket, why);
            self.warn("are refused", why);
        }
    }

    fn warn(&mut self, fate: &str, why: &Error) {
        if !std::mem::replace(&mut self.warned, true) {
            log(Level::WARN, &format!("new {} links {fate}: {why}", self.address.protocol.name));
        }
    }

    /// A greeting's note and files, if it has come. It starts with the secret of this side's address.
    fn read_greeting<const FILES: usize>(&self, socket: &Watched) -> Result<Option<(u64, [OwnedFd; FILES])>> {
        let wrong = || Code::Invalid.because("the greeting is wrong");
        let mut bytes = [0; size_of::<[u64; 2]>()];
        let received = match socket::receive(socket, &mut bytes) {
            Ok(received) => received,
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(failed("read a greeting", errno)),
        };
        let words = bytes.get(..received.length).and_then(decode);
        let [_, note] = words.filter(|&[secret, _]| secret == self.address.secret).ok_or_else(wrong)?;
        if received.is_truncated && received.files.len() < FILES {
            return Err(failed("accept a link", Errno::MFILE));
        }
        Ok(Some((note, received.files.try_into().map_err(|_| wrong())?)))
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
            let _ = shutdown(listener, Shutdown::Both);
            while socket::accept(listener).is_ok() {}
        }
    }
}
