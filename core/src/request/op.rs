//! The one record of a request, which its owner provides: the pool, or a binding's own header.

use std::cell::Cell;

use crate::Error;
use crate::collections::{Linked, Next, Ptr};
use crate::key::{EndpointId, RequestKey};
use crate::memory::Data;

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
    /// It is no request, but an active message that waits for its turn among them.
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
    Task,
    Token,
    Callback,
}

/// What waits in the queue of upcalls.
#[derive(Default)]
pub(crate) struct Node {
    next: Next,
    pub(super) stage: Cell<Stage>,
    pub(super) watcher: Cell<Watcher>,
    pub(super) is_queued: Cell<bool>,
}

/// Called with a request that has ended, and its worker. If that is null, it only drops what it holds.
pub type Done = unsafe fn(Op, *const ());

/// A pointer to a request, which stays in place until it has ended and its `done` function has been called.
pub type Op = Ptr<RawRequest>;

/// A request.
#[repr(C)]
pub struct RawRequest {
    pub(super) node: Node,
    pub(super) done: Cell<Done>,
    /// Its key. One that a binding provides has a key only while the pool holds a state for it.
    pub(super) key: Cell<RequestKey>,
    /// A receive's tag. In the end that of its message, or an atomic's old value.
    pub(crate) word: Cell<u64>,
    pub(crate) mask: Cell<u64>,
    /// Whom a receive names, if its origin is not zero. In the end where its message came from.
    pub(crate) source: Cell<EndpointId>,
    /// A receive's buffer. Any other request has its own here only after waiting for work on a device.
    pub(crate) data: Cell<Data>,
    pub(crate) length: Cell<usize>,
    pub(super) error: Cell<Option<Box<Error>>>,
}

/// What a request reports, whether or not it succeeded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub length: usize,
    pub word: u64,
    pub source: EndpointId,
}

impl RawRequest {
    /// A request that has yet to be posted, and calls `done` in its turn once it has ended.
    #[inline]
    pub fn new(done: Done) -> RawRequest {
        RawRequest {
            node: Node { stage: Stage::Done.into(), watcher: Watcher::Callback.into(), ..Node::default() },
            done: done.into(),
            key: Cell::default(),
            word: Cell::default(),
            mask: Cell::default(),
            source: Cell::default(),
            data: Data::EMPTY.into(),
            length: Cell::default(),
            error: Cell::default(),
        }
    }

    #[inline]
    pub(crate) fn stage(&self) -> Stage {
        self.node.stage.get()
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.stage() == Stage::Done
    }

    #[inline]
    pub(crate) fn key(&self) -> RequestKey {
        self.key.get()
    }

    #[inline]
    pub(crate) fn done(&self) -> Done {
        self.done.get()
    }

    #[inline]
    pub(crate) fn watcher(&self) -> Watcher {
        self.node.watcher.get()
    }

    #[inline]
    pub(crate) fn set_posted(&self, tags: Tags) {
        self.node.stage.set(Stage::Posted(tags));
    }

    #[inline]
    pub(crate) fn set_status(&self, Status { length, word, source }: Status) {
        self.length.set(length);
        self.word.set(word);
        self.source.set(source);
    }

    /// Makes a message the one that a receive reports, as far as it fits.
    pub(crate) fn set_message(&self, message: Status, capacity: usize) {
        self.set_status(Status { length: message.length.min(capacity), ..message });
        if message.length > capacity {
            self.error.set(Some(Box::new(Error::Truncated { length: message.length, capacity })));
        }
    }

    #[inline]
    pub(crate) fn take_outcome(&self) -> (Status, Option<Box<Error>>) {
        (Status { length: self.length.get(), word: self.word.get(), source: self.source.get() }, self.error.take())
    }
}

impl Linked for Node {
    #[inline]
    fn next(&self) -> &Next {
        &self.next
    }
}

impl Linked for RawRequest {
    #[inline]
    fn next(&self) -> &Next {
        &self.node.next
    }
}
