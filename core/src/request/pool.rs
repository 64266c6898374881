//! The pool: requests for Rust and C, and the state of any request that a module holds by its key.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr;

use super::deadlines::Deadline;
use super::{Done, Op, RawRequest, Stage, State, Watcher};
use crate::Error;
use crate::collections::{Linked, List, Next, Ptr};
use crate::event::Interceptor;
use crate::key::{EndpointKey, RequestKey};

const VERSION: u64 = 1 << 32;

pub(crate) type Pooled = Ptr<Slot>;

/// Where a request's outcome goes.
#[derive(Clone, Copy, Default)]
pub(super) enum Outlet {
    /// It stays in the slot until it is collected.
    #[default]
    Slot,
    /// A module made the request for itself.
    Nowhere,
    Binding(Op),
}

/// A request of the pool's. The fields that every receive touches come first.
#[repr(C)]
pub(crate) struct Slot {
    request: RawRequest,
    /// The scope that lent its buffer, or zero.
    pub(super) scope: Cell<u64>,
    /// The endpoint whose flush reports its failure if nobody looks at it, and whether it is a remote access.
    pub(super) sender: Cell<Option<(EndpointKey, bool)>>,
    pub(super) is_unobserved: Cell<bool>,
    pub(super) state: Cell<State>,
    /// The flush that waits for it.
    pub(super) flush: Cell<Option<(EndpointKey, u64)>>,
    pub(super) interceptor: Cell<Option<Interceptor>>,
    pub(super) outlet: Cell<Outlet>,
    pub(super) deadline: Deadline,
    /// A cancel that has not ended it yet. One with another key is of the slot's earlier use.
    pub(super) cancel: Cell<Option<Box<(RequestKey, Error)>>>,
    /// What its `done` function needs, or a box with that.
    storage: UnsafeCell<MaybeUninit<Storage>>,
}

type Storage = [u64; 8];

const fn fits<T>() -> bool {
    size_of::<T>() <= size_of::<Storage>() && align_of::<T>() <= align_of::<Storage>()
}

impl Deref for Slot {
    type Target = RawRequest;

    #[inline]
    fn deref(&self) -> &RawRequest {
        &self.request
    }
}

impl Linked for Slot {
    #[inline]
    fn next(&self) -> &Next {
        self.request.next()
    }
}

impl Pooled {
    #[inline]
    pub fn op(self) -> Op {
        // SAFETY: a slot begins with its request.
        unsafe { self.cast() }
    }

    /// The flush that waits for it.
    pub fn flush(self) -> Option<(EndpointKey, u64)> {
        self.flush.get()
    }

    /// The endpoint that it was sent on, if that was noted, and whether it is a remote access.
    pub fn endpoint(self) -> Option<(EndpointKey, bool)> {
        self.flush.get().map(|(endpoint, _)| (endpoint, true)).or(self.sender.get())
    }

    /// Who holds it, unless it is a posted receive.
    #[inline]
    pub fn state(self) -> State {
        self.state.get()
    }

    /// Whether its outcome is for the user to collect.
    #[inline]
    pub fn is_users(self) -> bool {
        matches!(self.outlet.get(), Outlet::Slot)
    }

    /// Gives it a `done` function, and `value` for that. It must have none.
    ///
    /// # Safety
    /// `done` must [take](Pooled::unwatch) a `T`, which must be valid for as long as the pool, on any thread.
    #[inline]
    pub unsafe fn watch<T>(self, watcher: Watcher, done: Done, value: T) {
        let storage = self.storage.get();
        // SAFETY: nothing refers to the storage, and what is written fits it.
        unsafe {
            if fits::<T>() { storage.cast::<T>().write(value) } else { storage.cast::<Box<T>>().write(value.into()) }
        }
        self.node.watcher.set(watcher);
        self.done.set(done);
    }

    /// Takes its `done` function away, and returns the value that was given for it.
    ///
    /// # Safety
    /// It must be watched with a `T`.
    #[inline]
    pub unsafe fn unwatch<T>(self) -> T {
        self.node.watcher.set(Watcher::Nobody);
        let storage = self.storage.get();
        // SAFETY: `watch` wrote it in the same form, and nothing reads it again.
        unsafe { if fits::<T>() { storage.cast::<T>().read() } else { *storage.cast::<Box<T>>().read() } }
    }

    /// Drops its `done` function unused, if it has one.
    #[inline]
    pub fn drop_watcher(self) {
        if self.watcher() != Watcher::Nobody {
            // SAFETY: the function came with this request.
            unsafe { self.done.get()(self.op(), ptr::null()) };
        }
    }
}

/// As many slots as the worker has ever used at once. None moves or is freed before the pool.
pub(super) struct Pool {
    free: List<Slot>,
    slots: RefCell<Vec<Pooled>>,
    /// It differs between workers, so that one's key finds nothing on another.
    first_version: u64,
}

impl Pool {
    pub fn new(random: u32) -> Pool {
        Pool { free: List::default(), slots: RefCell::default(), first_version: u64::from(random) * VERSION }
    }

    pub fn len(&self) -> usize {
        self.slots.borrow().len()
    }

    #[inline]
    pub fn take(&self) -> Pooled {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    #[inline(never)]
    fn grow(&self) -> Pooled {
        let (scope, sender, is_unobserved, state, flush, interceptor, outlet, deadline, cancel) = Default::default();
        // SAFETY: the function does nothing.
        let (request, storage) = (unsafe { RawRequest::new(|_, _| ()) }, MaybeUninit::uninit().into());
        request.key.set(RequestKey(self.first_version + self.len() as u64 + 1));
        let slot = Slot {
            request,
            scope,
            sender,
            is_unobserved,
            state,
            flush,
            interceptor,
            outlet,
            deadline,
            cancel,
            storage,
        };
        let slot = Ptr::from_box(Box::new(slot));
        self.slots.borrow_mut().push(slot);
        slot
    }

    /// Makes a slot's key stale. If it is still among the upcalls, it is given back again when its turn comes.
    #[inline]
    pub fn give(&self, slot: Pooled) {
        slot.key.set(RequestKey(slot.key().0.wrapping_add(VERSION)));
        slot.node.stage.set(Stage::Free);
        slot.sender.set(None);
        if !slot.node.is_queued.get() {
            self.free.push_front(slot);
        }
    }

    #[inline]
    pub fn find(&self, key: RequestKey) -> Option<Pooled> {
        let slot = *self.slots.borrow().get((key.0 as u32).wrapping_sub(1) as usize)?;
        (slot.key() == key && slot.stage() != Stage::Free).then_some(slot)
    }

    pub fn select(&self, wanted: impl Fn(Pooled) -> bool) -> Vec<Pooled> {
        self.slots.borrow().iter().copied().filter(|&slot| slot.stage() != Stage::Free && wanted(slot)).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for slot in self.slots.take() {
            slot.drop_watcher();
            // SAFETY: it came from a box, and the worker that could use it is gone.
            drop(unsafe { slot.into_box() });
        }
    }
}
