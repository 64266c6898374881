//! A link's socket, and the process at its other end.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use laneway_plugin_api::{Code, LinkId, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

use super::watch::{Epoll, Source, Watched};
use crate::system::{failed, last_errno};

/// A socket to a process of this user. Dropping it ends it, even if a forked child holds a copy.
pub struct Connection {
    pub(super) socket: Watched,
    pub(super) process: Process,
}

impl Connection {
    /// The peer's, unless it is outside this pid namespace.
    pub fn pid(&self) -> Option<Pid> {
        self.process.pid
    }

    /// Whether the peer was gone before it could be watched. [`Host::on_exit`](super::Host::on_exit) never follows then.
    pub fn was_gone(&self) -> bool {
        self.process.was_gone
    }

    /// Whether the peer is known to have exited. A child of it may still hold the socket open.
    pub fn has_exited(&self) -> bool {
        let is_ready = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        self.process.was_gone || self.process.pidfd.as_ref().is_some_and(is_ready)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) struct Process {
    pid: Option<Pid>,
    /// Turns readable when the process exits. Older kernels may have none to give.
    pidfd: Option<Watched>,
    was_gone: bool,
}

impl Process {
    /// Identifies the one at the other end of a socket, and has `epoll` report its exit.
    pub fn of(socket: BorrowedFd<'_>, epoll: &Arc<Epoll>, link: LinkId) -> Result<Process> {
        let pid = check_user(socket)?;
        let pidfd = match socket_option(socket, libc::SO_PEERPIDFD) {
            // SAFETY: the kernel has just made this descriptor for the caller.
            Ok([pidfd]) => Ok(unsafe { OwnedFd::from_raw_fd(pidfd) }),
            Err(Errno::INVAL | Errno::SRCH) => Err(Errno::SRCH),
            Err(errno) => pid.ok_or(errno).and_then(|pid| pidfd_open(pid, PidfdFlags::empty())),
        };
        match pidfd {
            Ok(pidfd) => Ok(Process { pid, pidfd: Some(epoll.watch(pidfd, Source::Process(link))?), was_gone: false }),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(failed("watch a peer", errno)),
            Err(errno) => Ok(Process { pid, pidfd: None, was_gone: errno == Errno::SRCH }),
        }
    }
}

/// Fails unless the process at the other end belongs to this user. Its pid is `None` outside this pid namespace.
pub fn check_user(socket: BorrowedFd<'_>) -> Result<Option<Pid>> {
    let [pid, user, _group] =
        socket_option(socket, libc::SO_PEERCRED).map_err(|errno| failed("identify a peer", errno))?;
    if user as u32 != geteuid().as_raw() {
        return Err(Code::Unreachable.because(format!("the peer runs as another user ({})", user as u32)));
    }
    Ok(Pid::from_raw(pid))
}

fn socket_option<const N: usize>(socket: BorrowedFd<'_>, name: libc::c_int) -> rustix::io::Result<[libc::c_int; N]> {
    let mut value = [0; N];
    let mut size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes of integers.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut size) };
    if status == 0 { Ok(value) } else { Err(last_errno()) }
}
