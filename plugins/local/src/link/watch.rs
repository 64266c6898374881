//! The descriptors that a port watches.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use laneway_plugin_api::{LinkId, Result};
use rustix::event::{Timespec, epoll};
use rustix::net::Shutdown;
use rustix::process::{Pid, getpid};

use crate::system::failed;

/// What a ready descriptor belongs to.
#[derive(Clone, Copy)]
pub enum Source {
    /// A listener, or a connection that is not yet a link. Reported once for each change.
    Acceptor,
    /// A link's socket.
    Socket(LinkId),
    /// The process at the other end of a link.
    Process(LinkId),
}

impl Source {
    fn interest(self) -> (epoll::EventData, epoll::EventFlags) {
        let (data, flags) = match self {
            Source::Acceptor => (0, epoll::EventFlags::ET),
            Source::Socket(link) => (1 << 32 | u64::from(link), epoll::EventFlags::empty()),
            Source::Process(link) => (2 << 32 | u64::from(link), epoll::EventFlags::empty()),
        };
        (epoll::EventData::new_u64(data), flags | epoll::EventFlags::IN)
    }

    fn of(event: &epoll::Event) -> Source {
        let data = { event.data }.u64();
        match data >> 32 {
            1 => Source::Socket(data as LinkId),
            2 => Source::Process(data as LinkId),
            _ => Source::Acceptor,
        }
    }
}

/// A port's set of descriptors.
pub struct Epoll {
    descriptor: OwnedFd,
    owner: Pid,
}

impl Epoll {
    pub fn new() -> Result<Arc<Epoll>> {
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|errno| failed("make an epoll", errno))?;
        Ok(Arc::new(Epoll { descriptor, owner: getpid() }))
    }

    pub fn is_inherited(&self) -> bool {
        getpid() != self.owner
    }

    pub fn watch(self: &Arc<Self>, descriptor: OwnedFd, source: Source) -> Result<Watched> {
        let (data, flags) = source.interest();
        epoll::add(&self.descriptor, &descriptor, data, flags).map_err(|errno| failed("watch a descriptor", errno))?;
        Ok(Watched { descriptor, epoll: self.clone() })
    }

    /// Some of what is ready now.
    pub fn ready(&self) -> Vec<Source> {
        let mut room = [const { std::mem::MaybeUninit::uninit() }; 256];
        let found = epoll::wait(&self.descriptor, &mut room, Some(&Timespec::default()));
        found.map(|(events, _)| events.iter().map(Source::of).collect()).unwrap_or_default()
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// A descriptor in an [`Epoll`]. Dropping it ends it even if a forked child holds a copy.
pub struct Watched {
    descriptor: OwnedFd,
    epoll: Arc<Epoll>,
}

impl Watched {
    pub fn reassign(&self, source: Source) {
        let (data, flags) = source.interest();
        // Changing a descriptor that is in the set allocates nothing, and cannot fail.
        let _ = epoll::modify(&self.epoll.descriptor, &self.descriptor, data, flags);
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if !self.epoll.is_inherited() {
            let _ = epoll::delete(&self.epoll.descriptor, &self.descriptor);
            let _ = rustix::net::shutdown(&self.descriptor, Shutdown::Both);
        }
    }
}
