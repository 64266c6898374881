//! The messages on a link's socket, and on an exporter's. Each is four words, of which the first is its kind, and then any data.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use laneway_gpu::{Allocation, Driver, Handle, Opaque, Shareable};
use laneway_local::link::refusal;
use laneway_local::link::socket::{Received, receive, send};
use laneway_local::system::{decode, encode, failed};
use laneway_plugin_api::{Code, Head, Result};
use rustix::io::Errno;

use crate::remote::{Identity, this_process};

pub const MAX_FRAME: usize = 2048;

/// A listener's [refusal] starts with 1.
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

    pub fn send(&self, socket: impl AsFd) -> rustix::io::Result<()> {
        let encoded;
        let (header, data, file): (_, &[u8], _) = match *self {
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
        send(socket, &[&encode(&header), data].concat(), file.map(AsFd::as_fd).as_slice())
    }

    /// The next message, if one has arrived. Only the socket's end is [`Code::LinkDown`].
    pub fn receive(socket: impl AsFd) -> Result<Option<Message>> {
        let mut bytes = [0; 4 * 8 + MAX_FRAME];
        let Received { length, mut files, .. } = match receive(socket, &mut bytes) {
            Ok(Received { length: 0, .. }) => {
                return Err(Code::LinkDown.because("the peer has closed the link, or exited"));
            }
            Ok(received) => received,
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(failed("read from the peer", errno)),
        };
        if let Some(why) = refusal(&bytes[..length]) {
            return Err(why);
        }
        let damaged = || Code::Invalid.because("the peer has sent a damaged message");
        let (header, data) = words(&bytes[..length]).ok_or_else(damaged)?;
        Ok(Some(match header {
            [FRAME, first, second, _] => Message::Frame(Head(first, second), data.to_vec()),
            [SHARE, id, base, length] => {
                let ([owner, kind], data) = words(data).ok_or_else(damaged)?;
                Message::Share(Identity { owner, id, base, length }, decode_handle(kind, data, files.pop()))
            }
            [ASK, secret, ..] => Message::Ask(secret),
            [WITHDRAW, id, ..] => Message::Withdraw { id },
            [WAKE, ..] => Message::Wake,
            _ => return Err(damaged()),
        }))
    }
}

/// Splits `N` words off what a peer wrote.
fn words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (first, rest) = bytes.split_at_checked(N * 8)?;
    Some((decode(first)?, rest))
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
