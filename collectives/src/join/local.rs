//! Handing an invitation to the same user on one host, with no key: the kernel tells each side who the other is.
//!
//! The rank listens on an abstract Unix socket, and rank 0 connects, writes and leaves, so that it never waits.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Instant;

use hmac_sha256::HMAC;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

/// Anyone can list the names, but not work the request out from one. With the port in it, a request that is passed on
/// to another job's rank 0 leads nowhere.
fn name(request: &[u8], port: u16) -> String {
    let digits = HMAC::mac(port.to_le_bytes(), request).map(|byte| format!("{byte:02x}"));
    format!("laneway-join-{}", digits[..16].concat())
}

fn is_this_user(socket: &impl AsRawFd) -> bool {
    // rustix's own call takes the process id for nonzero, which it is not across pid namespaces.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the socket is open, and `peer` has this length.
    let failed = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    failed == 0 && peer.uid == geteuid().as_raw()
}

pub(super) enum Delivery {
    Done,
    /// The socket is not here: the caller is on another host, or in another network namespace.
    Elsewhere,
    OtherUser,
    /// Others have filled the socket's backlog, or used up this process's descriptors.
    Busy,
}

/// Rank 0's side.
pub(super) fn deliver(request: &[u8], port: u16, invitation: &[u8]) -> Delivery {
    let attempt = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name(request, port).as_bytes())?)?;
        if !is_this_user(&socket) {
            return Ok(Delivery::OtherUser);
        }
        net::send(&socket, invitation, SendFlags::NOSIGNAL).map(|_| Delivery::Done)
    };
    match attempt() {
        Ok(delivery) => delivery,
        Err(Errno::AGAIN | Errno::MFILE | Errno::NFILE) => Delivery::Busy,
        Err(_) => Delivery::Elsewhere,
    }
}

/// The other rank's side.
pub(super) struct Receiver(UnixListener);

impl Receiver {
    pub fn open(request: &[u8], port: u16) -> io::Result<Receiver> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(request, port))?)?;
        listener.set_nonblocking(true)?;
        Ok(Receiver(listener))
    }

    /// What this user has delivered by now.
    pub fn take(&self, deadline: Instant) -> Option<Vec<u8>> {
        let mut callers = self.0.incoming().map_while(Result::ok).take_while(|_| Instant::now() < deadline);
        let (mut socket, mut invitation) = (callers.find(is_this_user)?, Vec::new());
        socket.set_nonblocking(true).ok()?;
        // It ends in an error if a forked child of rank 0's has kept the socket open.
        let _ = socket.read_to_end(&mut invitation);
        Some(invitation)
    }
}
