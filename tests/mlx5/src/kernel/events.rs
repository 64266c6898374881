//! The files from which the library reads completion events and asynchronous ones.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;

use crate::fabric::Fabric;

/// Kinds of `ibv_event_type`.
pub mod event {
    /// A completion event has no kind.
    pub const COMPLETION: u32 = 0;
    pub const INVALID_REQUEST: u32 = 2;
    pub const ACCESS_ERROR: u32 = 3;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERROR: u32 = 10;
    pub const LAST_REQUEST_REACHED: u32 = 16;
}

/// An eventfd that is readable while there are events.
pub struct EventFile {
    descriptor: RawFd,
    /// Each event's subject, by the library's name for it, and its kind.
    unread: VecDeque<(u64, u32)>,
    read: BTreeMap<u64, u32>,
}

impl EventFile {
    pub fn raise(&mut self, subject: u64, kind: u32) {
        self.unread.push_back((subject, kind));
        // SAFETY: the descriptor is an eventfd until this is dropped.
        unsafe { libc::eventfd_write(self.descriptor, 1) };
    }

    /// The next event, as `struct ib_uverbs_async_event_desc`, which starts like a completion event.
    pub fn take(&mut self) -> Option<[u8; 16]> {
        let (subject, kind) = self.unread.pop_front()?;
        *self.read.entry(subject).or_default() += 1;
        self.settle();
        let mut event = [0; 16];
        event[..8].copy_from_slice(&subject.to_ne_bytes());
        event[8..12].copy_from_slice(&kind.to_ne_bytes());
        Some(event)
    }

    fn settle(&mut self) {
        if self.unread.is_empty() {
            // SAFETY: as in `raise`. It does not block.
            unsafe { libc::eventfd_read(self.descriptor, &mut 0) };
        }
    }
}

impl Fabric {
    pub(super) fn new_event_file(&mut self) -> RawFd {
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        self.event_files.insert(descriptor, EventFile { descriptor, unread: VecDeque::new(), read: BTreeMap::new() });
        crate::hooks::adopt(descriptor);
        descriptor
    }

    /// Drops a subject's unread events, and counts those that were read, which its destroyer must acknowledge.
    pub(super) fn forget_events(&mut self, descriptor: RawFd, subject: u64) -> u32 {
        let Some(file) = self.event_files.get_mut(&descriptor) else { return 0 };
        file.unread.retain(|&(about, _)| about != subject);
        file.settle();
        file.read.remove(&subject).unwrap_or(0)
    }
}
