//! The side that connects.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_plugin_api::{LinkId, Result};
use rustix::io::Errno;

use super::connection::Process;
use super::socket::{lacks_room, receive, send};
use super::watch::{Epoll, Source};
use super::{Address, Connection, LONGEST_REFUSAL, refusal};
use crate::system::{encode, failed};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(128);

/// A link that the peer's kernel has yet to accept.
pub struct Dial {
    pub link: LinkId,
    pub retry_at: Instant,
    pause: Duration,
    peer: Address,
    path: Option<PathBuf>,
    files: Vec<Arc<OwnedFd>>,
}

impl Dial {
    pub fn new(link: LinkId, peer: Address, path: Option<PathBuf>, files: Vec<Arc<OwnedFd>>) -> Dial {
        Dial { link, retry_at: Instant::now(), pause: FIRST_PAUSE, peer, path, files }
    }

    /// Connects and greets, or answers `None` if that is worth trying again at `retry_at`.
    pub fn attempt(&mut self, epoll: &Arc<Epoll>) -> Result<Option<Connection>> {
        self.retry_at = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        let Some(socket) = self.peer.connect(self.path.as_deref())? else { return Ok(None) };
        let process = Process::of(socket.as_fd(), epoll, self.link)?;
        let connection = Connection { socket: epoll.watch(socket, Source::Socket(self.link))?, process };
        let greeting = encode(&[self.peer.secret, (self.peer.protocol.note)(connection.pid())]);
        match send(&connection, &greeting, &Vec::from_iter(self.files.iter().map(AsFd::as_fd))) {
            Ok(()) => Ok(Some(connection)),
            // The listener has refused this side, or taken it for a silent stranger.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                let mut answer = [0; LONGEST_REFUSAL];
                let length = receive(&connection, &mut answer).map_or(0, |received| received.length);
                refusal(&answer[..length]).map_or(Ok(None), Err)
            }
            Err(errno) if lacks_room(errno) => Ok(None),
            Err(errno) => Err(failed("greet the peer", errno)),
        }
    }
}
