//! The one record of a request, which its owner provides: the pool, or a binding's own header.

use std::cell::Cell;
use std::sync::atomic::AtomicI8;

use crate::Error;
use crate::clock::Time;
use crate::collections::{Linked, Next, Ptr};
use crate::key::{EndpointId, RequestKey};
use crate::memory::Data;
use crate::message::Envelope;
use crate::node::{Node, Stage, Tags, Watcher};

/// Called with a request that has ended, and its worker. One of the pool's may get null, and then only drops what it holds.
pub type Done = unsafe fn(Op, *const ());

/// A pointer to a request, which stays in place until it has ended and its `done` function has been called.
pub type Op = Ptr<RawRequest>;

/// A request.
#[repr(C)]
pub struct RawRequest {
    pub(super) node: Node,
    pub(super) done: Cell<Done>,
    /// Its key. For one that a binding provides, the key finds something only while the pool holds a state for it.
    pub(super) key: Cell<RequestKey>,
    pub(super) error: Cell<Option<Box<Error>>>,
    /// A receive's tag. In the end that of its message, or an atomic's old value.
    pub word: Cell<u64>,
    /// How many bytes it has moved.
    pub length: Cell<usize>,
    pub(crate) mask: Cell<u64>,
    /// Whom a receive names, if its origin is not zero. In the end where its message came from, or a failed send's endpoint.
    pub(crate) source: Cell<EndpointId>,
    /// A receive's buffer. Any other request has its own here only after waiting for work on a device.
    pub(crate) data: Cell<Data>,
    /// The worker's last tick before it was posted, or matched.
    pub(crate) since: Cell<Time>,
}

/// What a request reports, whether or not it succeeded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub length: usize,
    pub word: u64,
    pub source: EndpointId,
}

impl RawRequest {
    /// A request that has yet to be posted, with a flag of one.
    ///
    /// # Safety
    /// It must be sound to call `done` with it, once, within a step of its worker's progress.
    #[inline]
    pub unsafe fn new(done: Done) -> RawRequest {
        RawRequest {
            node: Node { stage: Stage::Done.into(), flag: 1.into(), ..Node::default() },
            done: done.into(),
            key: Cell::default(),
            word: Cell::default(),
            mask: Cell::default(),
            source: Cell::default(),
            data: Data::EMPTY.into(),
            length: Cell::default(),
            error: Cell::default(),
            since: Cell::default(),
        }
    }

    /// The binding's own, for any thread to read. It is cleared in place of a call to `done`, if that was asked for.
    #[inline]
    pub fn flag(&self) -> &AtomicI8 {
        &self.node.flag
    }

    #[inline]
    pub(crate) fn stage(&self) -> Stage {
        self.node.stage.get()
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.stage() == Stage::Done
    }

    /// Whether it has a place among the upcalls.
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.node.is_queued.get()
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

    /// Has a binding's own request call its `done` function once it has ended, or `only_on_failure`.
    #[inline]
    pub fn watch(&self, only_on_failure: bool) {
        self.node.watcher.set(if only_on_failure { Watcher::Failure } else { Watcher::Callback });
    }

    /// Whether it has failed, and still has its error.
    #[inline]
    pub fn has_error(&self) -> bool {
        // SAFETY: nothing else refers to the cell's contents during the look.
        unsafe { &*self.error.as_ptr() }.is_some()
    }

    #[inline]
    pub(crate) fn ignore(&self) {
        self.node.watcher.set(Watcher::Nobody);
    }

    #[inline]
    pub(crate) fn set_posted(&self, tags: Tags, now: Time) {
        self.since.set(now);
        self.node.stage.set(Stage::Posted(tags));
    }

    #[inline]
    pub(crate) fn set_status(&self, Status { length, word, source }: Status) {
        self.length.set(length);
        self.word.set(word);
        self.source.set(source);
    }

    /// Makes a message the one that a receive reports, as far as it fits.
    #[inline]
    pub(crate) fn set_message(&self, message: &Envelope, capacity: usize) {
        self.set_status(Status { length: message.length.min(capacity), word: message.word, source: message.source });
        if message.length > capacity {
            self.error.set(Some(Box::new(Error::Truncated { length: message.length, capacity })));
        }
    }

    #[inline]
    pub(crate) fn take_outcome(&self) -> (Status, Option<Box<Error>>) {
        (Status { length: self.length.get(), word: self.word.get(), source: self.source.get() }, self.error.take())
    }
}

impl Linked for RawRequest {
    #[inline]
    fn next(&self) -> &Next {
        &self.node.next
    }
}
