//! The process at the other end of a link, as the kernel shows it.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use laneway_local::system::{failed, last_errno};
use laneway_plugin_api::{Code, Error, LinkId, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::Shutdown;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

use crate::doorbell::Doorbell;
use crate::segment::Notices;
use crate::setup::{LONGEST_MESSAGE, receive, refusal, send};
use crate::watch::{Epoll, Source, Watched};

/// Who is at the other end of a socket.
pub struct Identity {
    /// `None` if the process is outside this pid namespace.
    pid: Option<Pid>,
    /// Turns readable when the process exits. Older kernels may have none to give.
    pidfd: Option<Watched>,
    exited: bool,
}

impl Identity {
    /// Fails unless the process belongs to this user.
    pub fn check_user(socket: BorrowedFd<'_>) -> Result<Option<Pid>> {
        let [pid, user, _group] =
            socket_option(socket, libc::SO_PEERCRED).map_err(|errno| failed("identify a peer", errno))?;
        if user as u32 != geteuid().as_raw() {
            return Err(Code::Unreachable.because(format!("the peer runs as another user ({})", user as u32)));
        }
        Ok(Pid::from_raw(pid))
    }

    /// Identifies the process, and has `epoll` report its exit.
    pub fn of(socket: BorrowedFd<'_>, epoll: &Arc<Epoll>, link: LinkId) -> Result<Identity> {
        let pid = Identity::check_user(socket)?;
        let pidfd = match socket_option(socket, libc::SO_PEERPIDFD) {
            // SAFETY: the kernel has just made this descriptor for the caller.
            Ok([pidfd]) => Ok(unsafe { OwnedFd::from_raw_fd(pidfd) }),
            Err(Errno::INVAL | Errno::SRCH) => Err(Errno::SRCH),
            Err(errno) => pid.ok_or(errno).and_then(|pid| pidfd_open(pid, PidfdFlags::empty())),
        };
        match pidfd {
            Ok(pidfd) => Ok(Identity { pid, pidfd: Some(epoll.watch(pidfd, Source::Process(link))?), exited: false }),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(failed("watch a peer", errno)),
            Err(errno) => Ok(Identity { pid, pidfd: None, exited: errno == Errno::SRCH }),
        }
    }
}

fn socket_option<const N: usize>(socket: BorrowedFd<'_>, name: libc::c_int) -> rustix::io::Result<[libc::c_int; N]> {
    let mut value = [0; N];
    let mut size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes of integers.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut size) };
    if status == 0 { Ok(value) } else { Err(last_errno()) }
}

/// A connected peer. After set-up, bytes on its socket only wake the other side, and may bring a doorbell along.
pub struct Peer {
    socket: Watched,
    identity: Identity,
    doorbell: Option<Doorbell>,
}

impl Peer {
    pub fn new(socket: Watched, identity: Identity, doorbell: Option<Doorbell>) -> Peer {
        Peer { socket, identity, doorbell }
    }

    pub fn pid(&self) -> Option<libc::pid_t> {
        self.identity.pid.map(|pid| pid.as_raw_nonzero().get())
    }

    /// Whether the process was gone before it could be watched.
    pub fn was_gone(&self) -> bool {
        self.identity.exited
    }

    pub fn has_exited(&self) -> bool {
        let ready = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        self.identity.exited || self.identity.pidfd.as_ref().is_some_and(ready)
    }

    /// Makes the peer look at the link.
    pub fn ring(&self, theirs: &Notices) {
        if self.doorbell.as_ref().is_none_or(|doorbell| doorbell.ring(theirs.link.load(Relaxed))) {
            self.wake();
        }
    }

    /// Makes the peer's descriptor readable. If the socket is full, it is already.
    #[cold]
    pub fn wake(&self) {
        let _ = send(self.socket.as_fd(), IoSlice::new(&[0]), &[]);
    }

    /// Hands over this port's doorbell. Should that fail, the peer rings through the socket, which prompts another try.
    pub fn give_doorbell(&self, doorbell: BorrowedFd<'_>) {
        let _ = send(self.socket.as_fd(), IoSlice::new(&[0]), &[doorbell]);
    }

    /// Reads what the socket holds. Fails if the peer has hung up.
    pub fn listen(&mut self, ours: &Notices) -> Result<()> {
        let mut bytes = [0; LONGEST_MESSAGE];
        match receive(self.socket.as_fd(), &mut bytes) {
            Ok(message) if message.length > 0 => {
                if let (None, Some(file)) = (&self.doorbell, message.files.first()) {
                    self.doorbell = Doorbell::open(file).ok();
                    ours.has_doorbell.store(self.doorbell.is_some().into(), Relaxed);
                }
                refusal(&bytes[..message.length]).map_or(Ok(()), Err)
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => Ok(()),
            Ok(_) | Err(_) => Err(gone()),
        }
    }

    /// Tells the peer that this side will send no more frames, and copy no more pieces.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}

/// The error of a link whose peer has left it.
pub fn gone() -> Error {
    Code::LinkDown.because("the peer has closed the link or exited")
}
