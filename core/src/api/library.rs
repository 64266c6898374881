//! A second set of tags, for libraries that share a worker with their caller.

use super::{Endpoint, Request, Sink, Source, Worker};
use crate::request::Tags;
use crate::wire::Kind;

impl<'w> Endpoint<'w> {
    /// Like [`Endpoint::send`], with a library's tag.
    ///
    /// These tags are a set of their own, which no ordinary receive, probe or claim sees, whatever its mask. They are
    /// only ever matched exactly, so libraries that draw theirs at random stay out of each other's way too.
    #[inline]
    pub fn send_library<B: Source>(self, tag: u64, buffer: B) -> Request<'w, B> {
        self.worker.send(self.id, Kind::LIBRARY, tag, &[], buffer)
    }

    /// The same for a message of a group, which its receiver can [retire](Worker::retire_group).
    #[doc(hidden)]
    #[inline]
    pub fn send_in_group<B: Source>(self, group: u64, tag: u64, buffer: B) -> Request<'w, B> {
        self.worker.send(self.id, Kind::LIBRARY, tag, &group.to_le_bytes(), buffer)
    }

    /// Like [`Endpoint::receive`], for what [`Endpoint::send_library`] sent.
    #[inline]
    pub fn receive_library<B: Sink>(self, tag: u64, buffer: B) -> Request<'w, B> {
        self.worker.receive_from(Tags::Library, tag.into(), Some(self.id), buffer)
    }
}

impl Worker {
    /// Drops a group's messages that no receive waits for, now and as they come.
    #[doc(hidden)]
    pub fn retire_group(&self, group: u64) {
        let core = &mut *self.core();
        core.tags.retire_group(&mut core.transfers, group);
    }

    /// Like [`Worker::receive`], for what [`Endpoint::send_library`] sent.
    pub fn receive_library<B: Sink>(&self, tag: u64, buffer: B) -> Request<'_, B> {
        self.receive_from(Tags::Library, tag.into(), None, buffer)
    }
}
