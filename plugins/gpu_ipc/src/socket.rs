//! Addresses, and the Unix sockets that they lead to.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use laneway_local::system::{self, boot, encode, random};
use laneway_plugin_api::{Code, Error, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, geteuid};

/// Covers the address, the messages, the segment and the notes of grants.
pub const VERSION: u64 = 2;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Makes the error for a system call that failed while `doing` something.
pub fn failed(doing: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| system::failed(doing, errno)
}

/// Splits `N` words off what a peer wrote.
pub fn words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (first, rest) = bytes.split_at_checked(N * 8)?;
    Some((<[[u8; 8]; N]>::try_from(first.as_chunks().0).ok()?.map(u64::from_le_bytes), rest))
}

/// Where a port or an exporter listens.
#[derive(Clone, Copy)]
pub struct Address {
    /// Tells apart the spaces of abstract socket names: the boot and the network namespace. Zero if unknown.
    pub space: u64,
    pub name: u64,
    /// Anyone can list the name, so this shows that a peer was given the address.
    pub secret: u64,
}

impl Address {
    pub fn new() -> Result<Address> {
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net").ok().filter(|_| boot() != 0);
        Ok(Address { space: namespace.map_or(0, |it| boot() ^ it.st_ino), name: random()?, secret: random()? })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        encode(&[VERSION, self.space, self.name, self.secret])
    }

    /// Reads a peer's address, unless it is certain to be out of this one's reach.
    pub fn neighbour(&self, bytes: &[u8]) -> Result<Address> {
        match (words(bytes), words(bytes)) {
            (Some(([version], _)), _) if version != VERSION => Err(Code::Unreachable.because(format!(
                "the peer has version {version} of GPU IPC and this side {VERSION}; run one release on both"
            ))),
            (_, Some(([_, space, _, _], []))) if space != self.space && space != 0 && self.space != 0 => {
                Err(Code::Unreachable.because("the peer is on another host, or in another network namespace"))
            }
            (_, Some(([_, space, name, secret], []))) => Ok(Address { space, name, secret }),
            _ => Err(Code::Invalid.because(format!("the GPU IPC address of {} bytes is damaged", bytes.len()))),
        }
    }

    fn socket(&self) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
        let name = SocketAddrUnix::new_abstract_name(format!("laneway-gpu-{:016x}", self.name).as_bytes())?;
        Ok((net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?, name))
    }

    pub fn listen(&self) -> Result<OwnedFd> {
        let (socket, name) = self.socket().map_err(failed("make a socket"))?;
        net::bind(&socket, &name).and_then(|()| net::listen(&socket, i32::MAX)).map_err(failed("listen"))?;
        Ok(socket)
    }

    pub fn dial(&self) -> Result<OwnedFd> {
        let (socket, name) = self.socket().map_err(failed("make a socket"))?;
        net::connect(&socket, &name).map_err(|errno| Code::Unreachable.while_doing("connect to the peer", errno))?;
        Ok(socket)
    }
}

/// The process at the other end, which is `None` outside this pid namespace. Fails if it is another user's.
pub fn peer_of(socket: &OwnedFd) -> Result<Option<Pid>> {
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let (place, mut size) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes of integers. If it fails, the user stays one that cannot exist.
    unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut size) };
    if peer.uid != geteuid().as_raw() {
        return Err(Code::Unreachable.because(format!("the peer runs as another user ({})", peer.uid)));
    }
    Ok(Pid::from_raw(peer.pid))
}

/// Sends one packet, and perhaps a descriptor with it.
pub fn send(socket: impl AsFd, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> rustix::io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)).map(drop)
}

/// Receives one packet, and the descriptor that came with it. It is empty at the socket's end.
pub fn receive(socket: impl AsFd, into: &mut [u8]) -> rustix::io::Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut has_ended = false;
    let length = loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset is reported once, ahead of the packets that are still to be read.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            // Linux looks for a packet and then for the end, and misses a last packet that comes between the two.
            Ok(received) if received.bytes == 0 && !has_ended => has_ended = true,
            received => break received?.bytes,
        }
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((length, file))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn a_last_packet_comes_before_the_end() {
        let (hand_over, handed) = mpsc::channel::<OwnedFd>();
        thread::spawn(move || handed.iter().for_each(|socket| send(socket, b"last", None).unwrap()));
        for _ in 0..20_000 {
            let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
            hand_over.send(theirs).unwrap();
            let mut tries =
                (0..10_000_000).inspect(|_| thread::yield_now()).map(|_| receive(&ours, &mut [0; 8]).map(|it| it.0));
            assert_eq!(tries.find(|it| *it != Err(Errno::AGAIN)), Some(Ok(4)));
        }
    }
}
