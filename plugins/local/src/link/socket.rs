//! Calls on a Unix socket. None blocks or raises a signal.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags,
};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const ROOM_FOR_FILES: usize = rustix::cmsg_space!(ScmRights(2));

/// A listener's next connection.
pub fn accept(listener: impl AsFd) -> Result<OwnedFd> {
    net::accept_with(listener, FLAGS)
}

/// Sends a few bytes, all or none, with up to two files.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); ROOM_FOR_FILES];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)).map(drop)
}

/// Whether a send that has failed so may succeed later.
pub fn lacks_room(errno: Errno) -> bool {
    // The last means that the user has too many files in transit.
    matches!(errno, Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::TOOMANYREFS)
}

/// What came from a socket.
pub struct Received {
    /// Zero at the socket's end.
    pub length: usize,
    /// The files that came with the bytes.
    pub files: Vec<OwnedFd>,
    /// Some were left out, for lack of descriptors or because there were too many.
    pub is_truncated: bool,
}

/// Receives one packet, or some bytes of a stream.
pub fn receive(socket: impl AsFd, into: &mut [u8]) -> Result<Received> {
    let mut room = [MaybeUninit::uninit(); ROOM_FOR_FILES];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut has_ended = false;
    let received = loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset is reported once, ahead of the packets that are still to be read.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            // Linux looks for a packet and then for the end, and misses a last packet that comes between the two.
            Ok(received) if received.bytes == 0 && !has_ended => has_ended = true,
            received => break received?,
        }
    };
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(some) = message {
            files.extend(some);
        }
    }
    Ok(Received { length: received.bytes, files, is_truncated: received.flags.contains(ReturnFlags::CTRUNC) })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    #[test]
    fn a_last_packet_comes_before_the_end() {
        let (hand_over, handed) = mpsc::channel::<OwnedFd>();
        thread::spawn(move || handed.iter().for_each(|socket| send(socket, b"last", &[]).unwrap()));
        for _ in 0..20_000 {
            let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
            hand_over.send(theirs).unwrap();
            let mut tries = (0..10_000_000)
                .inspect(|_| thread::yield_now())
                .map(|_| receive(&ours, &mut [0; 8]).map(|it| it.length));
            assert_eq!(tries.find(|it| *it != Err(Errno::AGAIN)), Some(Ok(4)));
        }
    }
}
