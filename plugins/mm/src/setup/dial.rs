//! The side that connects.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::system::failed;
use laneway_plugin_api::{Code, LinkId, Result};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, connect};

use super::{LONGEST_MESSAGE, greeting, receive, refusal, send, socket};
use crate::peer::{Identity, Peer};
use crate::watch::{Epoll, Source};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(128);

/// A link that the peer's kernel has yet to accept.
pub struct Dial {
    pub link: LinkId,
    pub retry_at: Instant,
    pause: Duration,
    target: SocketAddrUnix,
    secret: u64,
    segment: OwnedFd,
}

impl Dial {
    pub fn new(link: LinkId, target: SocketAddrUnix, secret: u64, segment: OwnedFd) -> Dial {
        Dial { link, retry_at: Instant::now(), pause: FIRST_PAUSE, target, secret, segment }
    }

    /// Connects and greets, or answers `None` if that is worth trying again at `retry_at`.
    pub fn attempt(&mut self, epoll: &Arc<Epoll>, doorbell: BorrowedFd<'_>) -> Result<Option<Peer>> {
        self.retry_at = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        let socket = socket()?;
        match connect(&socket, &self.target) {
            Ok(()) => {}
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT) => {
                return Err(Code::Unreachable.because("the peer has exited or closed its worker"));
            }
            Err(errno) => return Err(Code::Unreachable.while_doing("connect to the peer's Unix socket", errno)),
        }
        let identity = Identity::of(socket.as_fd(), epoll, self.link)?;
        let socket = epoll.watch(socket, Source::Socket(self.link))?;
        match send(socket.as_fd(), IoSlice::new(&greeting(self.secret)), &[self.segment.as_fd(), doorbell]) {
            Ok(()) => Ok(Some(Peer::new(socket, identity, None))),
            // The listener has refused this side, or taken it for a silent stranger.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                let mut answer = [0; LONGEST_MESSAGE];
                let length = receive(socket.as_fd(), &mut answer).map_or(0, |message| message.length);
                refusal(&answer[..length]).map_or(Ok(None), Err)
            }
            // The first means that the user has too many files in transit.
            Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(errno) => Err(failed("greet the peer", errno)),
        }
    }
}
