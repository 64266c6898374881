//! A TCP socket. No call blocks or raises a signal.

use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use laneway_local::system::last_errno;
use laneway_plugin_api::Span;
use libc::c_int;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::Descriptor;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Caps the wait between retransmissions and between window probes. Linux has it from 6.15.
const TCP_RTO_MAX_MS: c_int = 44;
/// Linux answers `accept` with any error that is pending on the new connection.
const NOTHING_TO_ACCEPT: [Errno; 11] = [
    Errno::AGAIN,
    Errno::INTR,
    Errno::CONNABORTED,
    Errno::NETDOWN,
    Errno::NETUNREACH,
    Errno::NONET,
    Errno::HOSTDOWN,
    Errno::HOSTUNREACH,
    Errno::PROTO,
    Errno::NOPROTOOPT,
    Errno::OPNOTSUPP,
];

pub struct Socket(Descriptor);

/// What the kernel knows of whether the peer's kernel answers.
#[derive(Clone, Copy, Debug)]
pub struct TcpInfo {
    /// Whether a retransmission or a probe awaits its answer.
    pub is_asking: bool,
    /// The time since the last data or acknowledgement arrived.
    pub silence: Duration,
    /// Counts all segments that have arrived, the peer's keepalive probes too.
    pub segments: u32,
}

impl Socket {
    /// A socket of the same IP version as `address`.
    pub fn new(address: SocketAddr) -> Result<Socket> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Descriptor::new(|| net::socket_with(family, SocketType::STREAM, FLAGS, None)).map(Socket)
    }

    /// Listens on `address`. If `is_own`, the address is known to be an interface's, though perhaps still tentative.
    pub fn listen(address: SocketAddr, is_own: bool) -> Result<Socket> {
        let socket = Socket::for_listening(address, is_own)?;
        socket.listen_on(address).map(|()| socket)
    }

    pub(super) fn for_listening(address: SocketAddr, is_own: bool) -> Result<Socket> {
        let socket = Socket::new(address)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
            if is_own {
                socket.hint(libc::IPPROTO_IP, libc::IP_FREEBIND, 1);
            }
        }
        Ok(socket)
    }

    pub(super) fn listen_on(&self, address: SocketAddr) -> Result<()> {
        net::bind(self, &address)?;
        // The kernel lowers the backlog to the most that it allows.
        net::listen(self, i32::MAX)
    }

    /// The next connection to a listening socket, and where it came from. `None` if there is none, or it has failed.
    pub fn accept(&self) -> Result<Option<(Socket, SocketAddr)>> {
        let mut peer = None;
        let accepted = Descriptor::new(|| {
            let (socket, from) = net::acceptfrom_with(self, FLAGS)?;
            peer = from;
            Ok(socket)
        });
        match (accepted, peer) {
            (Ok(socket), Some(peer)) => Ok(Some((Socket(socket), peer.try_into()?))),
            (Err(error), _) if !NOTHING_TO_ACCEPT.contains(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Chooses where a connection will come from.
    pub fn bind(&self, from: SocketAddr) -> Result<()> {
        // Without the first, each link would take a local port for itself. The second frees a chosen one for reuse.
        self.hint(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        sockopt::set_socket_reuseaddr(self, from.port() != 0)?;
        net::bind(self, &from)
    }

    /// Starts to connect.
    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        match net::connect(self, &to) {
            Err(Errno::INPROGRESS | Errno::INTR) => Ok(()),
            outcome => outcome,
        }
    }

    /// Resets the connection, or gives up making it, so that its pair of addresses is free at once.
    pub fn abort(&self) {
        // It fails only where there is nothing to give up.
        let _ = net::connect_unspec(self);
    }

    /// Whether the peer's kernel has accepted the connection, even if it has ended since.
    pub fn is_connected(&self) -> Result<bool> {
        match (sockopt::socket_error(self)?, net::getpeername(self)) {
            (Err(Errno::CONNRESET | Errno::PIPE), _) => Ok(true),
            (Err(error), _) => Err(error),
            // A socket that is given the very port that it calls, where nothing listens, meets itself.
            (Ok(()), Ok(peer)) if peer == Some(net::getsockname(self)?) => Err(Errno::CONNREFUSED),
            (Ok(()), peer) => Ok(peer.is_ok()),
        }
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    /// Prepares a connection to `peer` for frames.
    pub fn tune(&self, peer: IpAddr) -> Result<()> {
        if peer.is_loopback() || self.local_address()?.ip().to_canonical() == peer {
            // Nothing is congested within a host, and the system's choice may pace. Reno is always built in.
            let _ = sockopt::set_tcp_congestion(self, "reno");
            // A short queue reuses pages while they are in the cache. Half of this starves a stream of long messages,
            // and twice as much slows traffic both ways by a quarter. The kernel doubles it.
            let _ = sockopt::set_socket_send_buffer_size(self, 256 << 10);
        }
        sockopt::set_tcp_nodelay(self, true)
    }

    /// Has the kernel probe after `idle`, then every `interval`, and fail the socket when `count` go unanswered.
    pub fn keep_alive(&self, idle: Duration, interval: Duration, count: u32) -> Result<()> {
        sockopt::set_tcp_keepidle(self, idle)?;
        sockopt::set_tcp_keepintvl(self, interval)?;
        sockopt::set_tcp_keepcnt(self, count)?;
        self.hint(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, interval.as_millis().min(120_000) as c_int);
        sockopt::set_socket_keepalive(self, true)
    }

    /// Sets an option that an older kernel may lack, and that the socket works without.
    pub(super) fn hint(&self, level: c_int, name: c_int, value: c_int) {
        // SAFETY: the value is an integer, which holds no pointer.
        let _ = unsafe { self.set_option(level, name, &value) };
    }

    /// # Safety
    /// Whatever the option takes for a pointer in `value` must be valid during the call.
    pub(super) unsafe fn set_option<T>(&self, level: c_int, name: c_int, value: &T) -> Result<()> {
        let (value, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the value has the stated size and is only read, and the caller vouches for what it points to.
        outcome(unsafe { libc::setsockopt(self.number(), level, name, value, size) } as isize).map(drop)
    }

    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        net::send(self, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
    }

    #[inline]
    pub fn read(&self, room: &mut [u8]) -> Result<usize> {
        net::recv(self, room, RecvFlags::DONTWAIT).map(|(length, _)| length)
    }

    /// Writes from as many of `spans` as one call takes.
    ///
    /// # Safety
    /// The spans must be readable.
    pub unsafe fn gather(&self, spans: impl Iterator<Item = Span>) -> Result<usize> {
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        // SAFETY: the message lists only the spans, for which the caller vouches.
        with_message(spans, |message| unsafe { libc::sendmsg(self.number(), message, flags) })
    }

    /// Reads into as many of `spans` as one call takes.
    ///
    /// # Safety
    /// The spans must be writable.
    pub unsafe fn scatter(&self, spans: impl Iterator<Item = Span>) -> Result<usize> {
        // SAFETY: the message lists only the spans, for which the caller vouches.
        with_message(spans, |message| unsafe { libc::recvmsg(self.number(), message, libc::MSG_DONTWAIT) })
    }

    /// Ends the output, after what has been written. It fails only on a socket that is broken, as a read will say.
    pub fn finish(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Bytes written that the peer's kernel has yet to acknowledge. The end of the output counts as one.
    pub fn unacknowledged(&self) -> Result<usize> {
        let mut bytes: c_int = 0;
        // SAFETY: this request writes one integer.
        outcome(unsafe { libc::ioctl(self.number(), libc::TIOCOUTQ, &mut bytes) } as isize)?;
        Ok(bytes as usize)
    }

    pub fn has_unread(&self) -> bool {
        rustix::io::ioctl_fionread(self).is_ok_and(|bytes| bytes > 0)
    }

    pub fn info(&self) -> Result<TcpInfo> {
        // Where `struct tcp_info` keeps these fields, in words. The C libraries' copies of it stop short.
        const LAST_DATA_RECV: usize = 13;
        const LAST_ACK_RECV: usize = 14;
        const SEGS_IN: usize = 35;
        let mut words = [0u32; SEGS_IN + 1];
        let (first, mut size) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
        // SAFETY: the kernel writes at most `size` bytes.
        let returned = unsafe { libc::getsockopt(self.number(), libc::IPPROTO_TCP, libc::TCP_INFO, first, &mut size) };
        outcome(returned as isize)?;
        let [_, _, retransmits, probes] = words[0].to_ne_bytes();
        Ok(TcpInfo {
            is_asking: retransmits > 0 || probes > 0,
            silence: Duration::from_millis(words[LAST_DATA_RECV].min(words[LAST_ACK_RECV]).into()),
            segments: words[SEGS_IN],
        })
    }

    fn number(&self) -> c_int {
        self.as_fd().as_raw_fd()
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether a read or a write that has failed so has moved nothing, and leaves the connection sound.
#[inline]
pub fn is_transient(error: Errno) -> bool {
    matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM)
}

fn with_message(spans: impl Iterator<Item = Span>, call: impl FnOnce(&mut libc::msghdr) -> isize) -> Result<usize> {
    let mut list = [const { MaybeUninit::<libc::iovec>::uninit() }; libc::UIO_MAXIOV as usize];
    // SAFETY: a message header is integers and pointers, for which zeros are valid.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    for (entry, span) in list.iter_mut().zip(spans) {
        entry.write(libc::iovec { iov_base: span.address.cast(), iov_len: span.length });
        message.msg_iovlen += 1;
    }
    message.msg_iov = list.as_mut_ptr().cast();
    outcome(call(&mut message))
}

fn outcome(returned: isize) -> Result<usize> {
    returned.try_into().map_err(|_| last_errno())
}
