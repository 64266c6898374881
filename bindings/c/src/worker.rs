//! Workers, which own everything that borrows them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Duration;

use laneway::{Error, Handle, Result};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::arguments::{Bytes, input, output, owned};
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::group;
use crate::request::Request;
use crate::running::Running;
use crate::status::{OK, PENDING, Status, guard, invalid};

/// One thread's way to its peers. Nothing happens, no message arrives and no callback runs, except in a call on it.
pub struct Worker {
    /// From a box. The tables borrow it, and are emptied before it is closed.
    inner: *mut laneway::Worker,
    /// All that other threads touch.
    handle: Handle,
    address: Vec<u8>,
    pub(crate) stage: Cell<Stage>,
    /// How many calls on it have not returned.
    depth: Cell<usize>,
    pub(crate) messages: Table<laneway::Message<'static>>,
    pub(crate) listeners: Table<(laneway::Listener<'static>, CString)>,
    pub(crate) incoming: Table<(Box<laneway::Incoming<'static>>, CString)>,
    pub(crate) groups: Table<Rc<group::Inner>>,
    pub(crate) running: Running,
    /// The caller's pointer for each endpoint that has one.
    pub(crate) users: RefCell<HashMap<Endpoint, *mut c_void>>,
    /// The endpoint of each request of `laneway_lost` that has no callback.
    pub(crate) watched: RefCell<HashMap<Request, Endpoint>>,
    /// What the last call that lends bytes returned.
    lent: RefCell<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Open,
    /// It is in a pack or unpack function.
    Packing,
    Closing,
}

/// Objects that C knows by number. No number is zero, and one that has been given up names nothing.
pub(crate) struct Table<T>(RefCell<SlotMap<DefaultKey, T>>);

impl<T> Default for Table<T> {
    fn default() -> Table<T> {
        Table(RefCell::default())
    }
}

impl<T> Table<T> {
    #[inline]
    pub fn insert(&self, object: T) -> u64 {
        self.0.borrow_mut().insert(object).data().as_ffi()
    }

    /// `look` must run no code of the caller's.
    #[inline]
    pub fn with<R>(&self, number: u64, name: &str, look: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.0.borrow_mut().get_mut(key(number)).map(look).ok_or_else(|| unknown(name))
    }

    #[inline]
    pub fn take(&self, number: u64) -> Option<T> {
        self.0.borrow_mut().remove(key(number))
    }

    #[inline]
    pub fn remove(&self, number: u64, name: &str) -> Result<T> {
        self.take(number).ok_or_else(|| unknown(name))
    }

    pub fn clear(&self) {
        drop(self.0.take());
    }
}

#[inline]
fn key(number: u64) -> DefaultKey {
    // A slot map would round a number that it never gave out to one that it did.
    Some(KeyData::from_ffi(number)).filter(|key| key.as_ffi() == number).unwrap_or_default().into()
}

#[cold]
pub(crate) fn unknown(name: &str) -> Error {
    invalid(format_args!("`{name}` names nothing of this worker's; it may have ended"))
}

impl Worker {
    /// The worker of the Rust API. What borrows it must be in a table, or gone, by the time that the call returns.
    #[inline(always)]
    pub(crate) fn inner(&self) -> &'static laneway::Worker {
        // SAFETY: the box is freed only by `laneway_worker_close`, which waits for no call, refuses later ones, and
        // empties the tables first.
        unsafe { &*self.inner }
    }

    /// Keeps bytes for the caller to read, until the next are lent.
    pub(crate) fn lend(&self, bytes: Vec<u8>) -> Bytes {
        self.lent.replace(bytes);
        Bytes::of(&self.lent.borrow())
    }

    /// Runs the body of a function on a worker.
    ///
    /// # Safety
    /// Unless it is null, `worker` must be open, and no other thread may be using it.
    #[inline(always)]
    pub(crate) unsafe fn call(worker: *mut Worker, body: impl FnOnce(&Worker) -> Result<Status>) -> Status {
        struct Return<'w>(&'w Cell<usize>);

        impl Drop for Return<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.set(self.0.get() - 1);
            }
        }

        guard(|| {
            // SAFETY: the caller vouches for the worker.
            let worker = unsafe { input(worker, "worker") }?;
            worker.check_stage()?;
            worker.depth.set(worker.depth.get() + 1);
            let _return = Return(&worker.depth);
            body(worker)
        })
    }

    #[inline(always)]
    fn check_stage(&self) -> Result<()> {
        match self.stage.get() {
            Stage::Open => Ok(()),
            Stage::Packing => Err(invalid("a pack or unpack function must not call its worker")),
            Stage::Closing => Err(Error::Closed),
        }
    }
}

/// A time limit that never passes.
pub const FOREVER: u64 = u64::MAX;

/// Opens a worker, with a port on every usable device. For the highest rate, give each thread its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_worker_open(context: *mut Context, worker: *mut *mut Worker) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for its pointers.
        let (context, worker) = unsafe { (input(context, "context")?, output(worker, "worker")?) };
        let inner = context.0.worker()?;
        let (handle, address) = (inner.handle(), inner.address().to_bytes());
        let (depth, messages, listeners, incoming, groups, running, users, watched, lent) = Default::default();
        let (inner, stage) = (Box::into_raw(Box::new(inner)), Cell::new(Stage::Open));
        let opened = Worker {
            inner,
            handle,
            address,
            stage,
            depth,
            messages,
            listeners,
            incoming,
            groups,
            running,
            users,
            watched,
            lent,
        };
        worker.write(Box::into_raw(Box::new(opened)));
        Ok(OK)
    })
}

/// Closes a worker with all its endpoints, listeners, groups, messages and requests. Do so before the process exits: it
/// waits until what was sent no longer depends on this process.
///
/// Receives are cancelled, and sends go on for at most the setting `close_timeout`; past that this answers
/// [`ERROR_TIMED_OUT`], and the worker is gone all the same. A peer that was stopped in mid-copy may then still touch
/// a request's buffer. Callbacks still run, but their calls on the worker fail with [`ERROR_CLOSED`]. A callback or a
/// handler cannot close its worker. A collective that is still under way may fail, and its group with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_worker_close(worker: *mut Worker) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the worker.
        let open = unsafe { input(worker, "worker") }?;
        open.check_stage()?;
        if open.depth.get() > 0 {
            return Err(invalid("a callback or a handler cannot close its worker"));
        }
        open.stage.set(Stage::Closing);
        open.running.clear();
        open.groups.clear();
        open.messages.clear();
        open.incoming.clear();
        open.listeners.clear();
        // SAFETY: nothing borrows the inner worker any more, and callbacks that run as it closes cannot reach it.
        let closed = unsafe { Box::from_raw(open.inner) }.close();
        // SAFETY: the caller gives the worker up, and no callback is left to name it.
        drop(unsafe { owned(worker, "worker") });
        closed.map(|()| OK)
    })
}

/// What a peer needs to connect to this worker, valid until it is closed. Whoever has it can send to the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_worker_address(worker: *mut Worker, address: *mut Bytes) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            output(address, "address")?.write(Bytes::of(&worker.address));
            Ok(OK)
        })
    }
}

/// Polls once, and runs the handlers and callbacks that are due. Answers 1 if anything happened, 0 if not, or an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_progress(worker: *mut Worker) -> i32 {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| Ok(worker.inner().progress().into())) }
}

/// Makes progress until anything happens, spinning briefly and then sleeping. Answers [`PENDING`] if nothing has
/// happened after `limit_ns`, which may be [`FOREVER`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_worker_wait(worker: *mut Worker, limit_ns: u64) -> Status {
    let limit = (limit_ns != FOREVER).then(|| Duration::from_nanos(limit_ns));
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| Ok(if worker.inner().wait(limit) { OK } else { PENDING })) }
}

/// The descriptor for an event loop to sleep on after [`laneway_arm`]. Never read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_descriptor(worker: *mut Worker, descriptor: *mut i32) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            output(descriptor, "descriptor")?.write(worker.inner().descriptor()?.as_raw_fd());
            Ok(OK)
        })
    }
}

/// Prepares to sleep. After [`OK`], the descriptor turns readable for whatever needs progress, so long as nothing
/// else is called on the worker in between. [`PENDING`] means that there is work: make progress first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_arm(worker: *mut Worker) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| Ok(if worker.inner().arm()? { OK } else { PENDING })) }
}

/// Ends the worker's sleep, or else keeps it from the next one. Any thread may call this while the worker is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_wake(worker: *mut Worker) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the worker, of which only the handle is read, and that never changes.
        unsafe { input(worker, "worker") }?.handle.wake();
        Ok(OK)
    })
}
