//! The messages on a link's socket, and on an exporter's. Each is four words, of which the first is its kind, and then any data.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use laneway_gpu::{Allocation, Driver, Handle, Opaque, Shareable};
use laneway_plugin_api::Head;
use rustix::io::Errno;

use crate::remote::{Identity, this_process};
use crate::socket::{self, words};

pub const MAX_FRAME: usize = 2048;

const HELLO: u64 = 1;
const FRAME: u64 = 2;
const SHARE: u64 = 3;
const WITHDRAW: u64 = 4;
const WAKE: u64 = 5;
const ASK: u64 = 6;

/// The kinds of handle. Zero stands for none.
const PLAIN: u64 = 1;
const VIRTUAL: u64 = 2;
const POOLED: u64 = 3;

pub enum Message {
    /// The first, from the side that connects.
    Hello {
        secret: u64,
        segment: OwnedFd,
        acceptor_is_elected: bool,
    },
    Frame(Head, Vec<u8>),
    /// How to map an allocation of the sender's. There is no handle if either side is out of descriptors.
    Share(Identity, Option<Handle>),
    /// Becomes a share as it is sent, so that it holds no descriptor while it waits.
    ShareLater(Driver, Allocation),
    /// Asks an exporter to share the memory that has this secret.
    Ask(u64),
    /// An allocation is no longer shared, and must be unmapped.
    Withdraw {
        id: u64,
    },
    /// Makes the socket readable, and means nothing more.
    Wake,
}

impl Message {
    pub fn share(allocation: &Allocation, handle: Option<Handle>) -> Message {
        let Allocation { id, base, length, .. } = *allocation;
        Message::Share(Identity { owner: this_process(), id, base, length }, handle)
    }

    pub fn send(&self, socket: &OwnedFd) -> rustix::io::Result<()> {
        let encoded;
        let (header, data, file): (_, &[u8], _) = match *self {
            Message::Hello { secret, ref segment, acceptor_is_elected } => {
                ([HELLO, secret, acceptor_is_elected.into(), 0], &[], Some(segment))
            }
            Message::Frame(head, ref data) => ([FRAME, head.0, head.1, 0], data, None),
            Message::Share(Identity { owner, id, base, length }, ref handle) => {
                encoded = encode_handle(owner, handle.as_ref());
                ([SHARE, id, base, length], &encoded.0, encoded.1)
            }
            Message::ShareLater(driver, ref allocation) => {
                return Message::share(allocation, driver.export(allocation).ok()).send(socket);
            }
            Message::Ask(secret) => ([ASK, secret, 0, 0], &[], None),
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
                let ([owner, kind], data) = words(data).ok_or(Errno::BADMSG)?;
                Message::Share(Identity { owner, id, base, length }, decode_handle(kind, data, file))
            }
            ([ASK, secret, ..], _) => Message::Ask(secret),
            ([WITHDRAW, id, ..], _) => Message::Withdraw { id },
            ([WAKE, ..], _) => Message::Wake,
            _ => return Err(Errno::BADMSG),
        }))
    }
}

/// Lays out the owner, the handle's kind, its own bytes if it has any, and a fabric handle if it has one.
fn encode_handle(owner: u64, handle: Option<&Handle>) -> (Vec<u8>, Option<&OwnedFd>) {
    let (kind, bytes, shareable): (_, &[u8], _) = match handle {
        None => (0, &[], None),
        Some(Handle::Plain(bytes)) => (PLAIN, bytes, None),
        Some(Handle::Virtual(chunk)) => (VIRTUAL, &[], Some(chunk)),
        Some(Handle::Pooled(pool, bytes)) => (POOLED, bytes, Some(pool)),
    };
    let (fabric, file): (&[u8], _) = match shareable {
        None => (&[], None),
        Some(Shareable::Descriptor(file)) => (&[], Some(file)),
        Some(Shareable::Fabric(bytes)) => (bytes, None),
    };
    ([&owner.to_le_bytes(), &kind.to_le_bytes(), bytes, fabric].concat(), file)
}

fn decode_handle(kind: u64, data: &[u8], file: Option<OwnedFd>) -> Option<Handle> {
    let shareable = |rest: &[u8]| file.map(Shareable::Descriptor).or(rest.try_into().ok().map(Shareable::Fabric));
    match (kind, data.split_first_chunk::<{ size_of::<Opaque>() }>()) {
        (PLAIN, Some((&bytes, _))) => Some(Handle::Plain(bytes)),
        (VIRTUAL, _) => shareable(data).map(Handle::Virtual),
        (POOLED, Some((&bytes, rest))) => shareable(rest).map(|pool| Handle::Pooled(pool, bytes)),
        _ => None,
    }
}

/// Messages that wait for room in the socket. Those who add to it keep it short.
pub type Outbox = VecDeque<Message>;
