//! The process at the other end of a link, and how to wake it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use laneway_local::link::socket::{receive, send};
use laneway_local::link::{Connection, LONGEST_REFUSAL, refusal};
use laneway_plugin_api::{Code, Error, Result};
use rustix::io::Errno;
use rustix::net::Shutdown;

use crate::doorbell::Doorbell;
use crate::segment::Notices;

/// A connected peer. After set-up, zeros on its socket only wake the other side, and may bring a doorbell along.
pub struct Peer {
    pub connection: Connection,
    doorbell: Option<Doorbell>,
}

impl Peer {
    pub fn new(connection: Connection, doorbell: Option<Doorbell>) -> Peer {
        Peer { connection, doorbell }
    }

    pub fn pid(&self) -> Option<libc::pid_t> {
        self.connection.pid().map(|pid| pid.as_raw_nonzero().get())
    }

    /// Makes the peer look at the link.
    pub fn ring(&self, theirs: &Notices) {
        if self.doorbell.as_ref().is_none_or(|doorbell| doorbell.ring(theirs.link.load(Relaxed))) {
            self.wake();
        }
    }

    /// Makes the peer's descriptor readable. If the socket is full, it is already.
    #[cold]
    pub fn wake(&self) {
        let _ = send(&self.connection, &[0], &[]);
    }

    /// Hands over this port's doorbell. Should that fail, the peer rings through the socket, which prompts another try.
    pub fn give_doorbell(&self, doorbell: BorrowedFd<'_>) {
        let _ = send(&self.connection, &[0], &[doorbell]);
    }

    /// Reads what the socket holds. Fails if the peer has hung up.
    pub fn listen(&mut self, ours: &Notices) -> Result<()> {
        let mut bytes = [0; LONGEST_REFUSAL];
        match receive(&self.connection, &mut bytes) {
            Ok(message) if message.length > 0 => {
                if let (None, Some(file)) = (&self.doorbell, message.files.first()) {
                    self.doorbell = Doorbell::open(file).ok();
                    ours.has_doorbell.store(self.doorbell.is_some().into(), Relaxed);
                }
                refusal(&bytes[..message.length]).map_or(Ok(()), Err)
            }
            Err(Errno::AGAIN | Errno::NOMEM) => Ok(()),
            Ok(_) | Err(_) => Err(gone()),
        }
    }

    /// Tells the peer that this side will send no more frames, and copy no more pieces.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.connection, Shutdown::Write);
    }
}

/// The error of a link whose peer has left it.
pub fn gone() -> Error {
    Code::LinkDown.because("the peer has closed the link or exited")
}
