//! The messages on a link's socket. Each is four words, of which the first is its kind, and then any data.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use laneway_cuda::Handle;
use laneway_plugin_api::Head;
use rustix::io::Errno;

use crate::socket::{self, words};

pub const MAX_FRAME: usize = 2048;

const HELLO: u64 = 1;
const FRAME: u64 = 2;
const SHARE: u64 = 3;
const WITHDRAW: u64 = 4;
const WAKE: u64 = 5;

pub enum Message {
    /// The first, from the side that connects.
    Hello {
        secret: u64,
        segment: OwnedFd,
        acceptor_is_elected: bool,
    },
    Frame(Head, Vec<u8>),
    /// How to map an allocation of the sender's. The handle is lost if the receiver is out of descriptors.
    Share {
        id: u64,
        base: u64,
        length: u64,
        handle: Option<Handle>,
    },
    /// An allocation is no longer shared, and must be unmapped.
    Withdraw {
        id: u64,
    },
    /// Makes the socket readable, and means nothing more.
    Wake,
}

impl Message {
    pub fn send(&self, socket: &OwnedFd) -> rustix::io::Result<()> {
        let (header, data, file): (_, &[u8], _) = match *self {
            Message::Hello { secret, ref segment, acceptor_is_elected } => {
                ([HELLO, secret, acceptor_is_elected.into(), 0], &[], Some(segment))
            }
            Message::Frame(head, ref data) => ([FRAME, head.0, head.1, 0], data, None),
            Message::Share { id, base, length, ref handle } => match handle {
                Some(Handle::Plain(bytes)) => ([SHARE, id, base, length], bytes, None),
                Some(Handle::Virtual(file)) => ([SHARE, id, base, length], &[], Some(file)),
                None => ([SHARE, id, base, length], &[], None),
            },
            Message::Withdraw { id } => ([WITHDRAW, id, 0, 0], &[], None),
            Message::Wake => ([WAKE, 0, 0, 0], &[], None),
        };
        socket::send(socket, &[header.map(u64::to_le_bytes).as_flattened(), data].concat(), file.map(AsFd::as_fd))
    }

    /// The next message, if one has arrived. The socket's end is [`Errno::PIPE`].
    pub fn receive(socket: &OwnedFd) -> rustix::io::Result<Option<Message>> {
        let mut bytes = [0; 4 * 8 + MAX_FRAME];
        let (length, file) = match socket::receive(socket, &mut bytes) {
            Err(Errno::AGAIN) => return Ok(None),
            Ok((0, _)) => return Err(Errno::PIPE),
            received => received?,
        };
        let (header, data) = bytes.get(..length).and_then(words).ok_or(Errno::BADMSG)?;
        Ok(Some(match (header, file) {
            ([HELLO, secret, elected, _], Some(segment)) => {
                Message::Hello { secret, segment, acceptor_is_elected: elected != 0 }
            }
            ([FRAME, first, second, _], _) => Message::Frame(Head(first, second), data.to_vec()),
            ([SHARE, id, base, length], file) => {
                let handle = file.map(Handle::Virtual).or(data.try_into().ok().map(Handle::Plain));
                Message::Share { id, base, length, handle }
            }
            ([WITHDRAW, id, ..], _) => Message::Withdraw { id },
            ([WAKE, ..], _) => Message::Wake,
            _ => return Err(Errno::BADMSG),
        }))
    }
}

/// Messages that wait for room in the socket. Those who add to it keep it short.
pub type Outbox = VecDeque<Message>;
