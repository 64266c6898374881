//! The worker: who may enter it, its progress and its address.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hasher};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::*;
use crate::active::Active;
use crate::call::SHORT;
use crate::context::{self, Context};
use crate::endpoint::Endpoints;
use crate::listener::Listeners;
use crate::lock::{Guard, Lock};
use crate::packed::{self, ADDRESS};
use crate::request::Pool;
use crate::status::{Result, given, invalid, status};
use crate::wakeup::Wakeup;

/// One thread is in it at a time: by the client's word, or else by its lock.
pub struct Worker {
    pub inner: ManuallyDrop<laneway::Worker>,
    pub lock: Lock,
    /// How many reasons there are to take the lock: the thread mode, and each connection request that the client holds,
    /// since another worker's thread may answer that.
    sharers: AtomicUsize,
    /// The lock, if the step of progress under way has had to take it in the middle.
    late_lock: Cell<Option<Guard<'static>>>,
    has_late_lock: Cell<bool>,
    pub is_closing: Cell<bool>,
    /// Whether a buffer may be other than host memory.
    pub knows_devices: bool,
    pub pool: Pool,
    pub wakeup: Wakeup,
    pub active: Active,
    pub endpoints: Endpoints,
    pub listeners: Listeners,
    pub context: Context,
    pub client_id: u64,
    pub name: Name,
    thread_mode: u32,
}

/// Carries something through the worker's callbacks, which must be able to move with it.
struct AssertSend<T>(T);

// SAFETY: it is touched only by the thread that has entered the worker.
unsafe impl<T> Send for AssertSend<T> {}

impl<T> AssertSend<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

impl Worker {
    /// Keeps other threads out until the result is dropped, if the client does not.
    #[inline(always)]
    pub fn enter(&self) -> Option<Guard<'_>> {
        self.is_shared().then(|| self.lock.take())
    }

    /// The same for a put or a get.
    #[inline(always)]
    pub fn enter_to_access(&self) -> Option<Guard<'_>> {
        self.is_shared().then(|| self.lock.take_to_access())
    }

    /// The same to make progress or to arm.
    #[inline(always)]
    pub fn enter_to_poll(&self) -> Option<Guard<'_>> {
        self.is_shared().then(|| self.lock.take_to_poll())
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.sharers.load(Ordering::Acquire) > 0
    }

    /// Has every call take the lock until [`Worker::unshare`], and also the rest of the step of progress under way.
    pub fn share(&'static self) {
        self.late_lock.set(Some(self.lock.take()));
        self.has_late_lock.set(true);
        self.sharers.fetch_add(1, Ordering::Relaxed);
    }

    /// A thread that is not the worker's own must not touch it after this.
    pub fn unshare(&self) {
        self.sharers.fetch_sub(1, Ordering::Release);
    }

    /// Makes a callback for one of Laneway's requests. Once the worker is being destroyed, nothing of it runs.
    pub fn later<T>(
        &'static self,
        callback: impl FnOnce(&'static Worker, T) + 'static,
    ) -> impl FnOnce(&laneway::Worker, T) + Send + 'static {
        let carried = AssertSend((self, callback));
        move |_, outcome| {
            let (worker, callback) = carried.into_inner();
            if !worker.is_closing.get() {
                worker.handle_due();
                callback(worker, outcome)
            }
        }
    }

    #[inline(always)]
    pub fn progress(&'static self) -> bool {
        if self.is_shared() || self.wakeup.is_armed() { self.progress_with_care() } else { self.step() }
    }

    #[inline(never)]
    fn progress_with_care(&'static self) -> bool {
        let _entered = self.enter_to_poll();
        let was_armed = self.wakeup.disarm_others();
        let moved = self.step();
        if was_armed {
            self.stay_armed(moved);
        }
        moved
    }

    #[inline(always)]
    fn step(&'static self) -> bool {
        let moved = self.inner.progress_with(
            #[inline(always)]
            move |message| self.on_active_message(message),
        );
        if moved && self.has_late_lock.get() {
            self.release_late_lock();
        }
        moved
    }

    #[cold]
    fn release_late_lock(&self) {
        if !self.inner.is_in_upcall() {
            self.has_late_lock.set(false);
            self.late_lock.take();
        }
    }

    /// Whether a callback or a handler waits for its turn.
    #[inline(always)]
    pub fn has_due(&self) -> bool {
        self.inner.has_upcalls()
    }

    pub fn lend_address(&self, address: Place<Opaque>, length: Place<usize>) -> Result<()> {
        let _entered = self.enter();
        ADDRESS.wrap(&self.inner.address().to_bytes(), address, length)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: Option<&Context>,
    params: Masked<WorkerParams>,
    worker: Place<*mut Worker>,
) -> Status {
    status(|| {
        let context = given(context, "context")?;
        let thread_mode = params.thread_mode().get().unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(invalid(format_args!("there is no thread mode {thread_mode}")));
        }
        let (active, inner) = (Active::new(params)?, context.inner.worker()?);
        inner.prefetch_streams();
        inner.send_early();
        inner.flush_messages_locally();
        if !context.has_limit {
            inner.soften_unexpected_limit();
        }
        worker.set(Box::into_raw(Box::new(Worker {
            wakeup: Wakeup::new(&inner, params)?,
            inner: ManuallyDrop::new(inner),
            lock: Lock::default(),
            sharers: AtomicUsize::new((thread_mode == UCS_THREAD_MODE_MULTI).into()),
            late_lock: Cell::new(None),
            has_late_lock: Cell::new(false),
            is_closing: Cell::new(false),
            knows_devices: context.device_classes().next().is_some(),
            pool: Pool::new(context.area),
            active,
            endpoints: Endpoints::default(),
            listeners: Listeners::default(),
            context: context.clone(),
            client_id: params.client_id().get().unwrap_or(0),
            name: context::name(params.name(), &format!("laneway:{}", std::process::id())),
            thread_mode,
        })));
        Ok(())
    })
}

/// Unfinished requests are given up, and no callback runs.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(pointer: *mut Worker) {
    // SAFETY: a client uses a worker only until it destroys it.
    let Some(worker) = (unsafe { pointer.as_ref() }) else { return };
    worker.is_closing.set(true);
    worker.inner.forget_requests();
    worker.listeners.clear();
    worker.active.waiting.clear();
    worker.endpoints.clear();
    // SAFETY: it came from a box. Nothing borrows the inner worker any more, and its last callbacks run nothing of
    // the client's. The pool goes last, since requests point into it.
    unsafe {
        ManuallyDrop::drop(&mut (*pointer).inner);
        drop(Box::from_raw(pointer));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Option<&'static Worker>) -> u32 {
    worker.map_or(0, |worker| worker.progress().into())
}

/// The address is the same whatever its flags: one that also has the lanes within a host serves other hosts as well.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: Option<&'static Worker>, attributes: Masked<WorkerAttributes>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        attributes.thread_mode().set(worker.thread_mode);
        // MPICH takes it for its eager limit.
        attributes.max_am_header().set(SHORT);
        attributes.name().set(worker.name);
        attributes.max_debug_string().set(1);
        if attributes.address().exists() {
            worker.lend_address(attributes.address(), attributes.address_length())?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_: Opaque, address: Opaque) {
    // SAFETY: a client gives back only what it was lent, and once.
    unsafe { packed::release(address) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(address: Opaque, attributes: Masked<AddressAttributes>) -> Status {
    status(|| {
        // SAFETY: the client passes a whole address.
        attributes.worker_uid().set(id_of(unsafe { ADDRESS.open(address) }?));
        Ok(())
    })
}

/// A number for the worker that has this address.
pub fn id_of(address: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(address);
    hasher.finish()
}
