//! The listener, and the connections that have yet to say hello.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use laneway_plugin_api::Result;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::message::Message;
use crate::socket::{self, Address, failed, peer_of};

/// Stands for the acceptor's descriptors in the port's epoll, where others stand for their link.
pub const ACCEPTOR: u64 = u64::MAX;
/// Beyond this many, the connection that has been silent for longest is dropped.
const MAX_SILENT: usize = 64;

pub struct Acceptor {
    listener: OwnedFd,
    secret: u64,
    silent: VecDeque<OwnedFd>,
    /// Its descriptors are reported once for each change, so this stays set until they have been read dry.
    pub is_due: bool,
}

/// A connection that has presented the secret.
pub struct Accepted {
    pub socket: OwnedFd,
    pub segment: OwnedFd,
    pub elects_this_side: bool,
}

fn watch(epoll: &OwnedFd, socket: &OwnedFd) -> Result<()> {
    let flags = EventFlags::IN | EventFlags::ET;
    epoll::add(epoll, socket, EventData::new_u64(ACCEPTOR), flags).map_err(failed("watch a socket"))
}

impl Acceptor {
    pub fn open(address: &Address, epoll: &OwnedFd) -> Result<Acceptor> {
        let listener = address.listen()?;
        watch(epoll, &listener)?;
        Ok(Acceptor { listener, secret: address.secret, silent: VecDeque::new(), is_due: false })
    }

    /// The next one that has, whose socket is no longer watched.
    pub fn admit(&mut self, epoll: &OwnedFd) -> Option<Accepted> {
        for _ in 0..MAX_SILENT {
            if let Some(accepted) = self.hear(epoll) {
                return Some(accepted);
            }
            let socket = rustix::net::accept_with(&self.listener, socket::FLAGS);
            let socket = socket.inspect_err(|&errno| self.is_due = errno != Errno::AGAIN).ok()?;
            if peer_of(&socket).and_then(|_| watch(epoll, &socket)).is_ok() {
                self.silent.truncate(MAX_SILENT - 1);
                self.silent.push_front(socket);
            }
        }
        None
    }

    fn hear(&mut self, epoll: &OwnedFd) -> Option<Accepted> {
        for at in (0..self.silent.len()).rev() {
            let Some(heard) = Message::receive(&self.silent[at]).transpose() else { continue };
            let socket = self.silent.remove(at)?;
            // It fails only if the socket is not watched.
            let _ = epoll::delete(epoll, &socket);
            if let Ok(Message::Hello { secret, segment, acceptor_is_elected }) = heard
                && secret == self.secret
            {
                return Some(Accepted { socket, segment, elects_this_side: acceptor_is_elected });
            }
        }
        None
    }
}
