//! How links come about.
//!
//! The side that connects makes the link's memory, and sends it and its own doorbell with a greeting. The link is then up
//! for that side, and what it sends waits in the memory, which the listener's queue keeps alive. A listener that
//! lacks the means to make a link answers with a refusal, and hangs up.

mod acceptor;
mod address;
mod dial;

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

pub use acceptor::{Acceptor, Host};
pub use address::{Address, check_directory};
pub use dial::Dial;
use laneway_local::system::{encode, failed};
use laneway_plugin_api::{Code, Error, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// The version of the address, the greeting and the layout of shared memory.
const VERSION: u64 = 2;
const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The first bytes on a socket. The secret comes from the listener's address.
fn greeting(secret: u64) -> Vec<u8> {
    encode(&[u64::from_le_bytes(*b"lanewymm"), VERSION, secret])
}

/// Leads a refusal, and is followed by its reason. Any other byte after the greeting is zero.
const REFUSAL: u8 = 1;
/// The most that one read takes from a socket.
pub const LONGEST_MESSAGE: usize = 256;

/// Tells the side that connects why it gets no link. It fails only if that side has gone.
fn refuse(socket: BorrowedFd<'_>, why: &Error) {
    let _ = send(socket, IoSlice::new(&[&[REFUSAL], why.text().as_bytes()].concat()), &[]);
}

/// The error that bytes from a socket stand for, if they are a refusal.
pub fn refusal(bytes: &[u8]) -> Option<Error> {
    let reason = bytes.strip_prefix(&[REFUSAL])?.escape_ascii();
    Some(Code::Exhausted.because(format!("the peer has refused the link, for a shortage on its side: {reason}")))
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)
        .map_err(|errno| failed("make a Unix socket", errno))
}

/// Sends a few bytes, all or none, with up to two files.
pub fn send(socket: BorrowedFd<'_>, bytes: IoSlice<'_>, files: &[BorrowedFd<'_>]) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    net::sendmsg(socket, &[bytes], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// What came from a socket.
pub struct Message {
    pub length: usize,
    pub files: Vec<OwnedFd>,
    /// Some files were left out, for lack of descriptors or because there were too many.
    pub truncated: bool,
}

pub fn receive(socket: BorrowedFd<'_>, into: &mut [u8]) -> rustix::io::Result<Message> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = net::recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(some) = message {
            files.extend(some);
        }
    }
    Ok(Message { length: got.bytes, files, truncated: got.flags.contains(ReturnFlags::CTRUNC) })
}
