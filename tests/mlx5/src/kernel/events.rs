//! The files from which the library reads completion events and asynchronous ones.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, RawFd};

use crate::devices::Device;
use crate::fabric::Fabric;

/// Kinds of `ibv_event_type`.
pub mod event {
    /// A completion event has no kind.
    pub const COMPLETION: u32 = 0;
    pub const INVALID_REQUEST: u32 = 2;
    pub const ACCESS_ERROR: u32 = 3;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERROR: u32 = 10;
    pub const LID_CHANGE: u32 = 11;
    pub const LAST_REQUEST_REACHED: u32 = 16;
}

/// A pipe that is readable while there are events.
pub struct EventFile {
    descriptor: RawFd,
    /// Closed once the device has been removed.
    pub writer: Option<File>,
    /// Each event's subject, by the library's name for it, and its kind.
    unread: VecDeque<(u64, u32)>,
    read: BTreeMap<u64, u32>,
}

impl EventFile {
    pub fn raise(&mut self, subject: u64, kind: u32) {
        if let Some(writer) = self.writer.as_mut().filter(|_| self.unread.is_empty()) {
            writer.write_all(&[0]).expect("the pipe is empty");
        }
        self.unread.push_back((subject, kind));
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
            // SAFETY: the pipe is open until this is dropped, and does not block.
            unsafe { libc::read(self.descriptor, [0_u8].as_mut_ptr().cast(), 1) };
        }
    }
}

impl Fabric {
    pub(super) fn new_event_file(&mut self) -> RawFd {
        let mut ends = [0; 2];
        // SAFETY: the call fills the array with new descriptors.
        let (descriptor, writer) = unsafe {
            assert_eq!(libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC | libc::O_NONBLOCK), 0);
            (ends[0], Some(File::from_raw_fd(ends[1])))
        };
        let (unread, read) = Default::default();
        self.event_files.insert(descriptor, EventFile { descriptor, writer, unread, read });
        crate::hooks::adopt(descriptor);
        descriptor
    }

    /// Tells every context of a device about the device or its port.
    pub(crate) fn announce(&mut self, device: Device, kind: u32) {
        for context in self.contexts.values().filter(|context| context.device == device) {
            self.event_files.entry(context.events).and_modify(|file| file.raise(1, kind));
        }
    }

    /// Drops a subject's unread events, and counts those that were read, which its destroyer must acknowledge.
    pub(super) fn forget_events(&mut self, descriptor: RawFd, subject: u64) -> u32 {
        let Some(file) = self.event_files.get_mut(&descriptor) else { return 0 };
        file.unread.retain(|&(about, _)| about != subject);
        file.settle();
        file.read.remove(&subject).unwrap_or(0)
    }
}
