//! The head of whatever can wait in the queue of upcalls: a request, or an active message.

use std::cell::Cell;
use std::sync::atomic::AtomicI8;

use crate::collections::{Linked, Next};

/// The two sets of tags, which never match each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tags {
    Caller,
    Library,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In the pool.
    Free,
    /// Among the posted receives.
    Posted(Tags),
    /// With the module that its state in the pool names.
    Pending,
    Done,
    /// It is no request.
    #[default]
    Message,
}

/// Who has given a request its `done` function. Those from `Task` on are called once it has ended.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Watcher {
    #[default]
    Nobody,
    /// A binding that will ask for it by its key.
    Holder,
    /// A binding that reads a success from the request's flag, and is called only for a failure.
    Failure,
    Task,
    /// Another thread, which has to hear of the end however that comes.
    Thread,
    Token,
    Callback,
}

#[derive(Default)]
pub(crate) struct Node {
    pub next: Next,
    pub stage: Cell<Stage>,
    pub watcher: Cell<Watcher>,
    pub is_queued: Cell<bool>,
    /// See [`RawRequest::flag`](crate::request::RawRequest::flag).
    pub flag: AtomicI8,
}

impl Linked for Node {
    #[inline]
    fn next(&self) -> &Next {
        &self.next
    }
}
